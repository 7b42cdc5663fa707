"""PaddlePaddle: fit a line with DataParallel, and go on from the checkpoint after a restart.

python -m launchlib.paddle --nproc_per_node 2 train_paddle.py
"""

import argparse
import os

import paddle
import paddle.distributed as dist

WEIGHTS = [1.0, -2.0, 3.0, 0.5]


def train(steps, checkpoint):
    dist.init_parallel_env()
    rank = dist.get_rank()
    layer, done = paddle.nn.Linear(len(WEIGHTS), 1, bias_attr=False), 0
    if checkpoint and os.path.exists(checkpoint):
        state = paddle.load(checkpoint)
        layer.set_state_dict(state["layer"])
        done = state["done"]
    print(f"rank {rank} starts at step {done}")
    model = paddle.DataParallel(layer)
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    for step in range(done, steps):
        paddle.seed(step * dist.get_world_size() + rank)
        inputs = paddle.randn([32, len(WEIGHTS)])
        targets = inputs @ paddle.to_tensor(WEIGHTS).unsqueeze(1)
        optimizer.clear_grad()
        paddle.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
        if checkpoint and rank == 0 and step % 10 == 9:
            paddle.save({"layer": layer.state_dict(), "done": step + 1}, f"{checkpoint}.new")
            os.replace(f"{checkpoint}.new", checkpoint)
    learned = [round(weight, 2) for weight in layer.weight.flatten().tolist()]
    print(f"rank {rank} of {dist.get_world_size()} learned {learned}")
    dist.barrier()  # Rank 0 holds the store, so it must not leave first.


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", help="a file that every node can read")
    args = parser.parse_args()
    train(args.steps, args.checkpoint)
