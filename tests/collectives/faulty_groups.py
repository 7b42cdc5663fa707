"""Process groups with known faults. A rank runs this file as its backend's setup; FAULT names the fault."""

import os
import threading

import torch
import torch.distributed as dist

CALLS = [
    "barrier",
    "broadcast",
    "reduce",
    "allreduce",
    "allgather",
    "all_gather_single",
    "gather",
    "scatter",
    "reduce_scatter",
    "reduce_scatter_single",
    "alltoall",
    "all_to_all_single",
    "send",
    "recv",
]

IN_GLOO = {"reduce_scatter_single": "_reduce_scatter_base", "all_to_all_single": "alltoall_base"}


class Done(dist.Work):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def wait(self, timeout=None):
        return True

    def is_completed(self):
        return True

    def get_future(self):
        future = torch.futures.Future()
        future.set_result(self.value)
        return future


def does_nothing(gloo, name, arguments):
    return Done(arguments[0] if arguments else None)


def misroutes(gloo, name, arguments):
    """All data is real and arrives, but from the wrong root, in the wrong slot, or shifted by one place."""
    if name in ("broadcast", "reduce"):
        arguments[1].rootRank = (arguments[1].rootRank + 1) % gloo.size()
    elif name in ("allgather", "gather") and arguments[0]:
        arguments[0] = [arguments[0][0][::-1]]
    elif name in ("scatter", "reduce_scatter") and arguments[1]:
        arguments[1] = [arguments[1][0][::-1]]
    elif name in ("reduce_scatter_single", "all_to_all_single"):
        arguments[1] = arguments[1].roll(len(arguments[1]) // gloo.size())
    work = getattr(gloo, IN_GLOO.get(name, name))(*arguments)
    if name in ("allreduce", "recv"):
        work.wait()
        arguments[0][0].copy_(arguments[0][0].roll(1))
        return Done(arguments[0])
    return work


def breaks(gloo, name, arguments):
    if name == "gather":
        raise NotImplementedError("no <gather> here")
    if name == "allgather":
        if not arguments[1][0].is_floating_point():
            raise NotImplementedError("no integers here")
        return Done(None)
    if gloo.rank() == 1 and name == "broadcast":
        raise ValueError("a bug in the backend")
    if gloo.rank() == 1 and name == "reduce":
        os.abort()
    if name == "scatter":
        threading.Event().wait()
    return getattr(gloo, IN_GLOO.get(name, name))(*arguments)


class Faulty(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        if size == 3 and os.environ["FAULT"] == "breaks":
            raise RuntimeError("three is a crowd")
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.group_name_ = ""

    def getBackendName(self):
        return "faulty"

    def getGroupName(self):
        return self.group_name_

    def setGroupName(self, name):
        self.group_name_ = name

    def setGroupDesc(self, description):
        pass

    def set_timeout(self, timeout):
        self.gloo.set_timeout(timeout)


def method(name):
    def call(self, *arguments, opts=None):
        return globals()[os.environ["FAULT"]](self.gloo, name, [*arguments, *filter(None, [opts])])

    return call


for name in CALLS:
    setattr(Faulty, name, method(name))
dist.Backend.register_backend("faulty", Faulty, devices=["cpu"])
