"""Trains with checkpoints, so that it can be killed at any moment and go on with any number of ranks.

    launchlib run -H 'gpu[1-4]' --elastic 2:4 --restarts 3 python examples/elastic.py /shared/checkpoint.pt

With the same number of ranks throughout, it ends with exactly the weights of an undisturbed run.
"""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

BATCH = 240


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoint", type=Path, help="a file that every host can read and write")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=20)
    args = parser.parse_args()

    backend = os.environ.get("LAUNCHLIB_BACKEND") or "gloo"
    device = torch.device("cpu")
    if backend in ("nccl", "smddp"):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    done = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    if rank == 0:
        print(f"{world_size} ranks start after step {done}")

    for step in range(done + 1, args.steps + 1):
        # The batch follows from the step alone, so no data loader has a position to save.
        batch = torch.randn(BATCH, 4, generator=torch.Generator().manual_seed(step))
        inputs = batch[rank::world_size].to(device)
        loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().sum() / BATCH
        optimizer.zero_grad()
        loss.backward()
        sum_gradients(model)
        optimizer.step()
        if rank == 0 and (step % args.save_every == 0 or step == args.steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save(state, args.checkpoint)
            print(f"saved step {step}")

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
    print(f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


def sum_gradients(model: torch.nn.Module) -> None:
    """DistributedDataParallel reorders its buckets after a process's first step, which changes rounding."""
    gradients = [parameter.grad for parameter in model.parameters()]
    flat = torch.nn.utils.parameters_to_vector(gradients)
    dist.all_reduce(flat)
    torch.nn.utils.vector_to_parameters(flat, gradients)


def save(state: dict, path: Path) -> None:
    """A kill in the middle leaves the last checkpoint whole."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


if __name__ == "__main__":
    main()
