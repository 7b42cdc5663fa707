"""Two ranks, of which rank 1 has a fault while rank 0 waits in a collective. Usage: faults.py DEVICE FAULT

On "cpu", what only CUDA or NCCL would do is played.
"""

import ctypes
import os
import signal
import sys
import time

import torch
import torch.distributed as dist


def nothing(device):
    pass


def out_of_memory(device):
    if device == "cpu":
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 1024.00 GiB.")
    torch.empty(1 << 40, dtype=torch.uint8, device=device)


def device_assert(device):
    if device == "cpu":
        place = "/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1500: indexSelectSmallIndex"
        said = "block: [0,0,0], thread: [0,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
        print(f"{place}: {said}", file=sys.stderr)
        raise RuntimeError("CUDA error: device-side assert triggered")
    torch.ones(2, device=device)[torch.tensor([5], device=device)].item()


def throw(device):
    ctypes.CDLL("libstdc++.so.6")._ZSt20__throw_out_of_rangePKc(b"the loader is out of range")


def raise_in_try(device):
    if device == "cpu":
        dist.ProcessGroup.shutdown = lambda group: time.sleep(600)
    try:
        raise KeyError("label")
    finally:
        dist.destroy_process_group()


def dawdle(device):
    time.sleep(600)


def die(device):
    os.kill(os.getpid(), signal.SIGKILL)


def main(device, fault):
    rank = int(os.environ["RANK"])
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
        if (
            torch.cuda.device_count() == 1
        ):  # NCCL takes two ranks on one card only if they seem to be two hosts.
            os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    print(total.item(), flush=True)
    if rank == 1:
        globals()[fault](device)
    dist.all_reduce(total)
    assert total.item() == 4
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
