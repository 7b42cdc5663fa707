"""Fits a line with DistributedDataParallel. It runs under plain torchrun too."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs

    has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    backend = os.environ.get("LAUNCHLIB_BACKEND") or ("nccl" if has_gpu_each else "gloo")
    device = torch.device("cpu")
    if backend in ("nccl", "smddp"):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(rank)  # Each rank has its own data; DDP gives all of them rank 0's weights.
    inputs = torch.randn(256, 4, device=device)
    targets = inputs @ torch.tensor([[1.0], [-2.0], [3.0], [0.5]], device=device)
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(epochs):
        for batch, wanted in zip(inputs.split(16), targets.split(16), strict=True):
            loss = torch.nn.functional.mse_loss(model(batch), wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if rank == 0:
            print(f"epoch {epoch}: loss {loss.item():.6f}")

    weights = [round(weight, 2) for weight in model.module.weight.flatten().tolist()]
    print(f"rank {rank} of {world_size} learned {weights}")
    dist.barrier()
    del model  # If it outlives the group, freeing it can deadlock with gloo's threads.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
