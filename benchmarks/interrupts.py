"""Interrupts real training loops in a session at random moments, and counts what became of the model.

Usage: python benchmarks/interrupts.py [--interrupts 50] [--ranks 2] [--seed 0] [ddp] [fsdp2]

The same model trains on after each interrupt. Its weights must then equal, bit for bit, those of a twin that
made as many steps undisturbed. The seed fixes the delays, though not what the ranks are doing by then.
"""

import argparse
import collections
import contextlib
import io
import random
import signal
import statistics
import sys
import threading
import time

from launchlib import Launcher

KINDS = ("ddp", "fsdp2")
OUTCOMES = ("whole", "warned", "lost", "spoiled in silence")
TRAINING = """
import torch, torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

class Trainee:
    def __init__(self, kind):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 9), nn.Tanh(), nn.Linear(9, 64), nn.Tanh(), nn.Linear(64, 4))
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for module in (*self.model[::2], self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.003)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.losses = []

    def train_to(self, steps):
        while len(self.losses) < steps:
            data = torch.Generator().manual_seed(len(self.losses) * 100 + dist.get_rank())
            for inputs in torch.randn(2, 32, 8, generator=data):  # Gradients add up over two passes.
                loss = nn.functional.mse_loss(self.model(inputs), inputs[:, :4].sin())
                loss.backward()
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()
            self.losses.append(loss.item())

    def weights(self):
        whole = (getattr(part, "full_tensor", part.detach)() for part in self.model.parameters())
        return b"".join(part.detach().numpy().tobytes() for part in whole)
"""


def interrupt(session, delay):
    """Gives what the user was told, and the seconds from Ctrl-C until the call was over."""
    timer = threading.Timer(delay, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])

    def start_once(_):
        nonlocal began
        if not began:
            began = time.monotonic()
            timer.start()

    began = None
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.suppress(KeyboardInterrupt):
        session.execute("print(); model.train_to(float('inf'))", on_output=start_once)
    timer.join()
    return said.getvalue(), time.monotonic() - began - delay


def is_whole(session):
    steps = session.execute("len(model.losses)")
    if len(set(steps)) > 1:
        return False
    for target in (steps[0], steps[0] + 2):  # As it was left, and after training on.
        session.execute(f"model.train_to({target}); twin.train_to({target})")
        weights = session.execute("model.weights(), twin.weights()")
        if len({one for pair in weights for one in pair}) > 1:
            return False
    return all(session.execute("model.losses == twin.losses"))


def outcome_of(session, said):
    if not session.is_usable:
        return "lost"
    if "may be spoiled" in said:
        return "warned"
    return "whole" if is_whole(session) else "spoiled in silence"


def try_often(session, kind, delays):
    counts, seconds, outcome = collections.Counter(), [], None
    for delay in delays:
        if outcome != "whole":
            if outcome:
                session.restart()
            session.execute(f"{TRAINING}\nmodel, twin = Trainee({kind!r}), Trainee({kind!r})")
            session.execute("model.train_to(1)")
        said, took = interrupt(session, delay)
        outcome = outcome_of(session, said)
        counts[outcome] += 1
        seconds.append(took)
    return counts, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="ddp or fsdp2; both by default")
    parser.add_argument("--interrupts", type=int, default=50, help="of each kind")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if not set(options.kinds) <= set(KINDS) or options.interrupts < 1:
        parser.error(f"the kinds are {' and '.join(KINDS)}, and --interrupts must be 1 or more")
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
    chance, is_good = random.Random(options.seed), True
    launcher = Launcher(f"localhost:{options.ranks}", via="direct", backend="gloo")
    with launcher.connect() as cluster:
        for kind in options.kinds or KINDS:
            with cluster.session() as session:
                delays = [chance.uniform(0, 0.2) for _ in range(options.interrupts)]
                counts, seconds = try_often(session, kind, delays)
            is_good &= counts["whole"] == options.interrupts
            print(f"{kind}: {', '.join(f'{counts[outcome]} {outcome}' for outcome in OUTCOMES)}", end="; ")
            print(f"stopped in {statistics.median(seconds):.3f} s, at most {max(seconds):.3f} s", flush=True)
    sys.exit(0 if is_good else 1)


if __name__ == "__main__":
    main()
