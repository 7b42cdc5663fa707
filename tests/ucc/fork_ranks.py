"""`fork_ranks.py FIRST COUNT LOG_DIR SCRIPT ARG...`: import torch once, then fork ranks that run SCRIPT."""

import gc
import os
import runpy
import sys
from pathlib import Path

from launchlib.rank.ucc import register

register()
gc.freeze()  # or each rank copies all of torch as it exits
first, count, log_dir, *sys.argv = sys.argv[1:]
children = {}
for rank in range(int(first), int(first) + int(count)):
    pid = os.fork()
    if pid == 0:
        os.environ["RANK"] = str(rank)
        log = os.open(Path(log_dir, f"{rank}.log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    children[pid] = rank
while children:
    pid, status = os.wait()
    Path(log_dir, f"{children.pop(pid)}.code").write_text(str(os.waitstatus_to_exitcode(status)))
    if status:
        for survivor in children:
            os.kill(survivor, 9)
