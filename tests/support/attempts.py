"""Plans and reports for driving an attempt's pure code."""

from launchlib.planning.process import Process
from launchlib.protocol import reports


def process(host, rank, role="worker", **fields):
    fields = {"via": "direct", "argv": ("train",), "cwd": "/", "env": {}, **fields}
    return Process(host=host, address=host, role=role, ranks=range(rank, rank + 1), **fields)


def exited(rank, code=0, traceback=None, *, run="run", at=0, stopped=False):
    fields = {"traceback": traceback, "stopped": stopped, "out_of_memory": None}
    return reports.Exited(run=run, role="worker", rank=rank, code=code, at=at, **fields)
