"""DDP + AdamW. As a script it takes one step, or prints the median time of the steps it is asked for."""

import statistics
import sys
import time


def train(steps=1, width=8):
    import torch

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(width, width))
    optimizer = torch.optim.AdamW(model.parameters())
    batch, seconds = torch.randn(width, width), []
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main(*sizes):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    seconds = train(*sizes)
    if sizes and dist.get_rank() == 0:
        print(seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
