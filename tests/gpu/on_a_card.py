"""What only a GPU can show. A program, since a machine with a card need not have pytest."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

try:
    import cloudpickle  # noqa: F401 - launchlib would miss it only at the first call
    import torch
    import torch.distributed as dist

    from launchlib import JobFailed, Launcher, Policy, SessionBroken, backends
except ImportError as error:
    sys.exit(f"{sys.executable} lacks {error.name}. Name another Python with PYTHON, or extend PYTHONPATH.")

BUDGET_SECONDS, JOB_SECONDS = 420, 50
SLACK_BYTES = 64 << 20  # Far less than one context.
FAULTS = str(Path(__file__).with_name("faults.py"))
CHECKS = []


class NotRun(Exception):
    pass


class NcclOnAnyCards(backends.Nccl):
    """launchlib refuses two NCCL ranks on one card, which faults.py knows how to share."""

    needs_gpus = False


class Bench:
    def __init__(self, is_rehearsal):
        self.device, self.backend = ("cpu", "gloo") if is_rehearsal else ("cuda", "nccl")
        self.cards = 0 if is_rehearsal else torch.cuda.device_count()
        self.policy = {"timeout": JOB_SECONDS, "grace": 2}
        self.launcher = Launcher(
            "localhost:1", backend=self.backend, echo=False, policy=Policy(**self.policy)
        )
        self.cluster = self.launcher.connect()
        self.has_pair = True

    def start_pair(self, fault, **policy):
        if not self.has_pair:
            raise NotRun("two ranks do not work here")
        policy = Policy(**self.policy, **policy)
        pair = self.cluster.replace(
            hosts="localhost:2", via="direct", backend=NcclOnAnyCards(), policy=policy
        )
        return pair.replace(warm=["torch"]).start([sys.executable, FAULTS, self.device, fault])

    def expect(self, fault, *words, **policy):
        """Rank 1 is to blame, and the first line has the words."""
        error = self.start_pair(fault, **policy).wait(check=False).error()
        assert error, "the job did not fail"
        assert error.cause.rank == 1 and all(word in str(error).splitlines()[0] for word in words), str(error)
        return error

    def free_bytes(self):
        return sum(torch.cuda.mem_get_info(card)[0] for card in range(min(self.cards, 2)))


def check(name, *, stand_in=False):
    """``stand_in``: in a rehearsal, the fault is only played."""
    return lambda function: CHECKS.append((name, stand_in, function))


def describe_rank(device):
    totals = [torch.ones(1), torch.ones(1, device=device)]
    for total in totals:
        dist.all_reduce(total)
    if device == "cuda":
        assert dist.group.WORLD.bound_device_id == torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return [total.item() for total in totals], "_launchlib.rank.warm" in sys.modules


@check("cold start, CPU and CUDA collectives")
def _(bench):
    assert bench.launcher.replace(warm=False).call(describe_rank, bench.device) == [([1, 1], False)]


@check("warm start")
def _(bench):
    assert bench.cluster.call(describe_rank, bench.device) == [([1, 1], True)]


@check("tensors both ways")
def _(bench):
    given = torch.arange(3.0, device=bench.device)
    [(place, doubled)] = bench.cluster.call(lambda: (given.device.type, given * 2))
    assert (place, doubled.device.type, doubled.tolist()) == (bench.device, "cpu", [0, 2, 4])


@check("a session outlives out of memory", stand_in=True)
def _(bench):
    with bench.cluster.session() as session:
        session.execute(f"import runpy; faults = runpy.run_path({FAULTS!r}); device = {bench.device!r}")
        session.execute("import torch; kept = torch.ones(2, device=device)")
        error = raised_by(JobFailed, session.execute, "faults['out_of_memory'](device)")
        assert "CUDA out of memory" in error.cause.reason, str(error)
        assert session.execute("torch.distributed.all_reduce(kept); kept.sum().item()") == [2]


@check("a device-side assert breaks a session", stand_in=True)
def _(bench):
    with bench.cluster.session() as session:
        source = f"import runpy; runpy.run_path({FAULTS!r})['device_assert']({bench.device!r})"
        error = raised_by(JobFailed, session.execute, source)
        assert "device-side assert" in error.cause.reason, str(error)
        raised_by(SessionBroken, session.execute, "1")
        session.restart()
        assert session.execute(f"import torch; torch.ones(1, device={bench.device!r}).item()") == [1]


@check("two ranks")
def _(bench):
    try:
        error = bench.start_pair("nothing").wait(check=False).error()
        assert not error, str(error)
    except Exception:
        bench.has_pair = False
        raise


@check("out of memory", stand_in=True)
def _(bench):
    bench.expect("out_of_memory", "CUDA out of memory")


@check("device-side assert", stand_in=True)
def _(bench):
    bench.expect("device_assert", "device-side assert", "Assertion `")


@check("uncaught C++ exception")
def _(bench):
    bench.expect("throw", "SIGABRT", "the loader is out of range")


@check("exception behind a blocked clean-up", stand_in=True)
def _(bench):
    bench.expect("raise_in_try", "raised KeyError: 'label'")


@check("timeout of the rank that waited")
def _(bench):
    seconds = 10 if bench.cards else 2  # It also bounds the rendezvous, while the ranks load their kernels.
    error = bench.expect("dawdle", "did not come", "dawdle (faults.py:", group_timeout=seconds)
    assert [other.rank for other in error.others if other.is_consequence] == [0], str(error)


@check("a waiting rank names its collective")
def _(bench):
    with bench.start_pair("dawdle") as job:
        deadline = time.monotonic() + JOB_SECONDS - 10  # While there are still ranks to show.
        while time.monotonic() < deadline:
            stacks = job.stacks()
            if len(stacks) == 2 and "dawdle" in stacks[1].where and stacks[0].collectives:
                [collective] = stacks[0].collectives
                if (collective.name, collective.number, collective.is_open) == ("all_reduce", 2, True):
                    break
            time.sleep(0.1)
        else:
            raise AssertionError(f"{stacks}; {[stack.collectives for stack in stacks]}")
        assert stacks[0].where.startswith("in all_reduce (faults.py:"), str(stacks)
        job.stop()


@check("lost peer")
def _(bench):
    error = bench.expect("die", "SIGKILL")
    assert all(other.is_consequence for other in error.others), str(error)


def raised_by(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def attempt(bench, function):
    """What became of a check, and of the cards' memory."""
    before = bench.free_bytes()
    try:
        function(bench)
        outcome = "ok"
    except NotRun as why:
        return f"not run: {why}", "-"
    except Exception:
        traceback.print_exc()
        outcome = "FAILED"
    deadline = time.monotonic() + 5
    while (held := before - bench.free_bytes()) > SLACK_BYTES and time.monotonic() < deadline:
        time.sleep(0.1)
    return outcome, f"{held >> 20} MiB HELD" if held > SLACK_BYTES else "free" if bench.cards else "-"


def main():
    parser = argparse.ArgumentParser(prog="scripts/test-gpu", description="Tries launchlib on NVIDIA GPUs.")
    parser.add_argument(
        "--rehearse", action="store_true", help="on CPUs with gloo, which tries only this script"
    )
    parser.add_argument("words", nargs="*", metavar="WORD", help="run the checks that have one in their name")
    args = parser.parse_args()
    chosen = [row for row in CHECKS if any(word in row[0] for word in args.words or [""])]
    if not chosen:
        parser.error("no check has such a name")
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no GPU; --rehearse runs without one")
    deadline, is_sound = time.monotonic() + BUDGET_SECONDS, True
    bench = Bench(args.rehearse)
    cards = f"{bench.cards} x {torch.cuda.get_device_name()}" if bench.cards else "a rehearsal, with no GPU"
    print(f"torch {torch.__version__}, {bench.backend}, {cards}")
    print(f"{'check':40}{'seconds':>7}  {'memory':14}result")
    torch.arange(3.0, device=bench.device).tolist()  # This process's own share of the card is not a leak.
    with bench.cluster:
        for name, stand_in, function in chosen:
            began = time.monotonic()
            outcome, memory = attempt(bench, function) if began < deadline else ("not run: out of time", "-")
            is_sound &= outcome == "ok" and "HELD" not in memory
            note = " (played)" if stand_in and args.rehearse else ""
            print(f"{name:40}{time.monotonic() - began:7.1f}  {memory:14}{outcome}{note}", flush=True)
    return 0 if is_sound else 1


if __name__ == "__main__":
    sys.exit(main())
