"""A training script to have faults done to it. Usage: victim.py FOLDER [HABIT...]

The ranks step in time with each other over sockets, so the loss of one breaks the rest. A rank does what
FOLDER/order-RANK says, and all end well once FOLDER/finish exists. The habits:

litter: leave grandchildren in sessions of their own, which ignore SIGTERM and hold stdout open.
stubborn: ignore SIGTERM.   alone: talk to no peer.   quiet: do not print the steps.
torch: step with gloo's all_reduce.   ledger: keep noting the attempt in FOLDER/ledger; only the first obeys.
"""

import atexit
import ctypes
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

FOLDER, HABITS = Path(sys.argv[1]), sys.argv[2:]
RANK, WORLD_SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ATTEMPT = int(os.environ["LAUNCHLIB_ATTEMPT"]) if "ledger" in HABITS else 0
OWN = FOLDER / f"attempt-{ATTEMPT}" if ATTEMPT else FOLDER


def publish(name, value):
    (OWN / f"draft-{RANK}").write_text(str(value))
    (OWN / f"draft-{RANK}").rename(OWN / name)


def keep_the_ledger():
    with open(FOLDER / "ledger", "ab", buffering=0) as ledger:
        while ledger.write(bytes([ATTEMPT])):
            time.sleep(0.05)


def load_batch():
    order = OWN / f"order-{RANK}"
    order = order.read_text() if order.exists() else ""
    if order.endswith("then block"):
        atexit.register(time.sleep, 600)
    if order.startswith("raise"):
        raise ValueError(f"bad batch {os.environ.get('VICTIM_TOKEN', 'number 7')}")
    if order.startswith("exit"):
        sys.exit(3)
    if order == "leave":
        sys.exit(0)
    if order == "segfault":
        ctypes.string_at(0)
    while order == "hang":
        ctypes.PyDLL(None).sleep(600)  # With the GIL held.


def meet():
    if "torch" in HABITS:
        dist.init_process_group("gloo")
    if "alone" in HABITS or "torch" in HABITS:
        return []
    if RANK == 0:
        server = socket.create_server(("", 0))
        publish("port", server.getsockname()[1])
        return [server.accept()[0] for _ in range(WORLD_SIZE - 1)]
    while not (OWN / "port").exists():
        time.sleep(0.01)
    return [socket.create_connection((os.environ["MASTER_ADDR"], int((OWN / "port").read_text())))]


def all_reduce(peers, is_done):
    """Rank 0 decides for all whether this step was the last."""
    if "torch" in HABITS:
        dist.all_reduce(vote := torch.tensor(int(is_done and RANK == 0)))
        return bool(vote)
    for peer in peers:
        answer = peer.sendall(b"%d" % is_done) or peer.recv(1)
        if not answer:
            raise ConnectionResetError("Connection closed by peer")
    return answer == b"1" if RANK and peers else is_done


signal.signal(signal.SIGUSR1, lambda *_: os.write(2, b"got SIGUSR1\n"))
if "stubborn" in HABITS:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "litter" in HABITS:
    subprocess.run(
        ["sh", "-c", "trap '' TERM HUP INT; sleep 600 & setsid sleep 600 &"], start_new_session=True
    )
OWN.mkdir(exist_ok=True)
if "ledger" in HABITS:
    threading.Thread(target=keep_the_ledger, daemon=True).start()
publish(f"pid-{RANK}", f"{os.readlink('/proc/self/ns/pid')} {os.getpid()}")
load_batch()
if "torch" in HABITS:
    import torch
    import torch.distributed as dist
peers = meet()
publish(f"ready-{RANK}", "")
for step in itertools.count():
    is_done = (FOLDER / "finish").exists()
    load_batch()
    if all_reduce(peers, is_done):
        break
    if "quiet" not in HABITS:
        print("step", step, flush=True)
    time.sleep(0.05)
load_batch()
print("done", step, flush=True)
if "torch" in HABITS:
    dist.destroy_process_group()
