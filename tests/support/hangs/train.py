"""A training script that knows nothing of launchlib. Its argument says which fault to have, and where."""

import ctypes
import json
import os
import random
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch import nn

case = json.loads(sys.argv[1])
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
chance = random.Random(f"{case['number']} {rank}")
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
groups = []
if case["model"] == "ddp":
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1e-4)
elif case["model"] == "fsdp2":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (size,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
else:  # As in tensor and data parallelism, most ranks wait for one that is waiting itself.
    pairs = [[first, first + 1] for first in range(0, size, 2)]
    for layout in (pairs, [list(range(first, size, 2)) for first in (0, 1)]):
        groups.append(dist.new_subgroups_by_enumeration(layout)[0])
spare = dist.new_group() if case["fault"] == "other group" else None


def load_batch(fault):
    if case["fault"] == "none":
        time.sleep(chance.uniform(0, 0.1))
    elif case["fault"] == "slow" and rank == case["culprit"]:
        time.sleep(0.4)
    elif fault == "sleeps":
        time.sleep(600)
    elif fault == "holds the GIL":
        mutex = ctypes.create_string_buffer(64)
        for _ in range(2):
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
    elif fault == "is stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif fault == "exits":
        # gloo would notice the closed sockets. A loader's worker keeps them open, and NCCL never notices.
        time.sleep(600) if os.fork() == 0 else os._exit(0)
    while fault == "prints":
        print("trying the file server again", flush=True)
        time.sleep(0.1)
    return torch.randn(4, 8)


def report(loss, fault):
    if fault == "other collective":
        dist.barrier()
    else:
        total = loss.detach().repeat(0 if fault == "other shape" else 1)  # gloo aborts on most other sizes.
        dist.all_reduce(total, group=spare if fault == "other group" else None)


def save_checkpoint():
    time.sleep(case["checkpoint"])


for step in range(30 if case["fault"] == "none" else 10**6):
    fault = case["fault"] if (rank, step) == (case["culprit"], case["step"]) else None
    if fault:
        print("planted", flush=True)
    loss = model(load_batch(fault)).sum()
    loss.backward()
    for group in groups:
        dist.all_reduce(model[0].weight.grad, group=group)
    report(loss, fault)
    if case["fault"] == "none" and rank == 0 and step in case["saves"]:
        save_checkpoint()
dist.barrier()
del model  # Or it keeps the group, and gloo's threads, until Python ends.
dist.destroy_process_group()
