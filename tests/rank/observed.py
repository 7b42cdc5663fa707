"""Prints all that a program can see of how it was started, then ends in many ways at once."""

import atexit
import ctypes
import gc
import json
import locale
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time


class Last:
    def __del__(self, write=os.write):
        write(1, b"finaliser\n")  # It may run when there is no sys.stdout any more.


def square(x):
    return x * x


def observe():
    main = vars(sys.modules["__main__"])
    streams = (sys.stdin, sys.stdout, sys.stderr)
    return {
        "argv": [sys.argv, getattr(sys, "orig_argv", None), sys.executable],
        "path": sys.path,
        "main": [sorted(main), main.get("__file__"), main["__package__"], type(main["__loader__"]).__name__],
        "spec": main["__spec__"] and main["__spec__"].name,
        "flags": [str(sys.flags), sys.warnoptions, sys.getrecursionlimit(), gc.isenabled()],
        "env": dict(os.environ),
        "place": [os.getcwd(), os.umask(0o22), tempfile.gettempdir(), time.tzname, locale.setlocale(0)],
        "streams": [[s.name, s.encoding, s.errors, s.line_buffering, s.seekable()] for s in streams],
        **{f"signal {number}": str(signal.getsignal(number)).split(" at ")[0] for number in range(1, 32)},
        "blocked": [sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])), signal.set_wakeup_fd(-1)],
        "threads": [thread.name for thread in threading.enumerate()],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "process": [multiprocessing.current_process().name, multiprocessing.get_start_method(True)],
    }


def observe_torch():
    import torch
    from torch.utils.data import DataLoader

    torch.distributed.init_process_group("gloo")
    draws = [torch.rand(1).item()]
    if "numpy" in sys.modules:
        draws.append(sys.modules["numpy"].random.rand())
    batches = [batch.tolist() for batch in DataLoader(range(8), batch_size=2, num_workers=2)]
    torch.manual_seed(0)
    total = torch.rand(300, 300).square().sum()
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    counts = [torch.get_num_threads(), torch.get_num_interop_threads()]
    return {"torch": [counts, batches, total.item()], "draws": draws}


if __name__ == "__main__":
    is_warm = "_launchlib.rank.warm" in sys.modules
    seen = {**observe(), "draws": [], **(observe_torch() if "torch" in sys.argv else {})}
    seen["draws"].append(random.random())
    if "spawn" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            seen["spawned"] = pool.map(square, [3])
    sys.stdout.reconfigure(encoding="latin-1")
    print(json.dumps({**seen, "is_warm": is_warm}))
    unclosed = open(f"unclosed-{is_warm}-{os.environ['RANK']}", "w")  # noqa: SIM115
    unclosed.write("flushed")
    last = Last()
    if "spawn" in sys.argv:
        os.held_for_good = square  # And with it this module's globals, which must be finalised all the same.
    atexit.register(print, "exit hook")
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
    ctypes.CDLL(None).printf(b"C's buffer")
