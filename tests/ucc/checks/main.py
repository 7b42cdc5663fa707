"""A rank program that knows nothing of launchlib: `main.py CHECK...` runs checks in one "ucc" group."""

import ctypes
import sys
import warnings

import failures
import lifetimes
import results
import torch.distributed as dist
from common import PATIENCE

warnings.simplefilter("ignore", FutureWarning)  # the older names of calls work on more releases
dist.init_process_group("ucc", timeout=PATIENCE)
for check in sys.argv[1:]:
    {**vars(results), **vars(lifetimes), **vars(failures)}[check]()
    ctypes.CDLL(None).fflush(None)  # UCC's trace goes through C's buffer
    print(f"passed {check}", flush=True)
