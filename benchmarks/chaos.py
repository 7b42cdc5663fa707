"""Injects one fault into each of many jobs, at a random moment, and counts what launchlib got wrong.

Usage, as root: python benchmarks/chaos.py [--jobs 200] [--first 0] [--seed 0] [--verbose]

A job's fault, engine, place and moment follow from the seed and its number, so --first N --jobs 1 repeats
job N. The moment is a step of the launch plus a random delay. The ranks do not import torch.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import attrs

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import faults, hosts, leaks, namespaces, wait_until
from support.launching import engine

from launchlib import HostError, Job, JobFailed, JobTimeout, Launcher, Policy, Result

ENGINES = {"direct": 9, "openmpi4": 4, "openmpi5": 2, "mpich": 2, "torchrun": 3}
RANK_FAULTS = {
    "raise": "raised ValueError",
    "raise then block": "raised ValueError",
    "exit": "exited with code 3",
    "segfault": "SIGSEGV",
    "kill rank": "SIGKILL",
}
HOST_FAULTS = ["kill agent", "kill keeper", "kill engine", "kill host", "cut"]
CALLER_FAULTS = ["stop", "interrupt", "kill caller", "kill controller"]
HARMLESS = ["none", "blip", "detach"]
FAULTS = [*RANK_FAULTS, "hang", *HOST_FAULTS, *CALLER_FAULTS, *HARMLESS]
NEED_SSH = ("kill host", "cut", "blip")
MOMENTS = ["launch", "agent", "keeper", "first rank", "training", "training"]
PROBLEMS = ["survivor", "hang", "false success", "wrong cause"]
GRACE, SHORT_LEASE = 0.5, 5
PATIENCE = 90  # Far beyond every bound of the policy, so that a busy machine is not taken for a hang.


@attrs.frozen
class Case:
    number: int
    fault: str
    via: str
    is_local: bool
    rank: int
    moment: str
    delay: float
    habits: tuple[str, ...]
    may_finish: bool  # The ranks are free to end well right after the fault: the job must fail all the same.

    @classmethod
    def draw(cls, seed, number):
        dice = random.Random(f"{seed}/{number}")
        fault = dice.choice(FAULTS)
        vias = {name: share for name, share in ENGINES.items() if (name, fault) != ("direct", "kill engine")}
        return cls(
            number,
            fault,
            via=dice.choices(list(vias), list(vias.values()))[0],
            is_local=dice.random() < 0.25 and fault not in NEED_SSH,
            rank=dice.randrange(4),
            moment=dice.choice(MOMENTS),
            delay=round(dice.random() ** 2 * 0.4, 3),
            habits=tuple(habit for habit in ("litter", "stubborn") if dice.random() < 0.5),
            may_finish=dice.random() < 0.5 and fault in (*RANK_FAULTS, *HOST_FAULTS),
        )


class Trial:
    def __init__(self, case, network, folder):
        self.case = case
        self.host = None if case.is_local else network.hosts[case.rank // 2]
        self.victim = faults.Victim(folder, *case.habits)
        lease = SHORT_LEASE if case.fault == "cut" else 30
        launcher = Launcher(
            "localhost:4" if case.is_local else network.hostset(2, count=2),
            ssh=attrs.evolve(network.ssh, connect_timeout=10),
            via=engine(case.via),
            backend=None,
            echo=False,
            policy=Policy(grace=GRACE, lease=lease, stall_timeout=self._stall_timeout()),
        )
        self.caller = faults.Caller(launcher, self.victim.command, detach=case.fault == "detach")

    def run(self):
        """What the user got."""
        case, victim = self.case, self.victim
        steps = {
            "launch": lambda: True,
            "agent": lambda: faults.helpers(self.host),
            "keeper": lambda: "keeper" in faults.helpers(self.host),
            "first rank": lambda: any(map(victim.pid, range(4))),
            "training": victim.is_ready,
        }
        try:
            self._wait_for(steps["training" if case.fault == "hang" else case.moment])
            time.sleep(case.delay)
            if case.fault == "detach":
                return self._come_back()
            self._inject()
        except _EndedEarly:
            pass
        if case.may_finish or case.fault in HARMLESS:
            victim.finish()
        return self.caller.verdict(PATIENCE)

    def judge(self, verdict):
        """The problem with a verdict, if there is one."""
        fault = self.case.fault
        if isinstance(verdict, Result) and verdict.ok:
            is_true = fault in HARMLESS and all("done" in verdict.stdout(rank) for rank in range(4))
            return None if is_true else "false success"
        return None if self._names_the_cause(verdict) else "wrong cause"

    def _names_the_cause(self, verdict):
        fault, rank = self.case.fault, self.case.rank
        name = self.host.name if self.host else "localhost"
        cause = verdict.cause if isinstance(verdict, JobFailed) else None
        if fault in RANK_FAULTS:
            return cause and (cause.rank, cause.host) == (rank, name) and RANK_FAULTS[fault] in cause.reason
        if fault == "hang":
            return isinstance(verdict, JobTimeout) and f"rank {rank} in load_batch" in str(verdict)
        if fault in HOST_FAULTS and isinstance(verdict, HostError):
            return name in verdict.hosts
        if fault in HOST_FAULTS:
            return cause and (cause.rank, cause.host) == (None, name)
        return {
            "stop": getattr(getattr(verdict, "result", verdict), "state", None) == "stopped",
            "interrupt": isinstance(verdict, KeyboardInterrupt),
            "kill caller": verdict == -signal.SIGKILL,
            "kill controller": "controller" in str(verdict) and "SIGKILL" in str(verdict),
        }.get(fault)

    def _stall_timeout(self):
        # It also runs while the engine starts, and torchrun has to import torch.
        return None if self.case.fault != "hang" else 30 if self.case.via == "torchrun" else 8

    def _wait_for(self, find):
        found = wait_until(lambda: find() or self.caller.process.poll() is not None, PATIENCE)
        if self.case.fault != "detach" and self.caller.process.poll() is not None:
            raise _EndedEarly
        return found

    def _inject(self):
        fault, host = self.case.fault, self.host
        targets = {
            "kill rank": lambda: self.victim.pid(self.case.rank),
            "kill agent": lambda: faults.helpers(host).get("agent"),
            "kill keeper": lambda: faults.helpers(host).get("keeper"),
            "kill engine": lambda: faults.engine_pid(host),
            "kill controller": faults.controller_pid,
        }
        if fault in targets:
            faults.kill(self._wait_for(targets[fault]))
        elif fault in (*RANK_FAULTS, "hang"):
            self.victim.order(self.case.rank, fault)
        elif fault == "kill host":
            host.kill()
        elif fault == "cut":
            host.cut()
        elif fault == "blip":
            host.cut(management_only=True)
            time.sleep(0.5 + 10 * self.case.delay)
            host.heal()
        elif fault == "stop":
            self.caller.stop()
        elif fault != "none":
            self.caller.signal(signal.SIGINT if fault == "interrupt" else signal.SIGKILL)

    def _come_back(self):
        """The caller has left, and its machine is switched off."""
        job_id = self.caller.verdict(PATIENCE)
        if not isinstance(job_id, str):
            return job_id
        controller = faults.controller_pid()
        faults.kill(controller)
        os.waitpid(controller, 0)
        self.victim.finish()
        time.sleep(10 * self.case.delay)
        with Job.attach(job_id) as job:
            return job.wait(PATIENCE, check=False)


class _EndedEarly(Exception):
    """The job was over before its fault."""


def run_case(case, network, scratch):
    """The problems of one job, and what its user got."""
    check = leaks.LeakCheck(scratch, [network])
    folder = Path(tempfile.mkdtemp(dir=scratch))
    trial = Trial(case, network, network.share(folder))  # The victim takes its orders through files.
    try:
        verdict = trial.run()
        problems = [trial.judge(verdict)]
    except (subprocess.TimeoutExpired, TimeoutError, AssertionError) as error:
        verdict, problems = error, ["hang"]
    if case.fault == "kill host":  # Nothing was left to clear up, and a host that boots empties these.
        trial.host.revive()
        trial.host.disk.empty_temporary_folders()
    if case.fault == "cut":
        _dismiss_sshd(trial.host)
    left = check.finish(["processes", "folders"], timeout=SHORT_LEASE + GRACE + 10)
    for host in network.hosts:
        host.reset()
    left += faults.litter_on(network.hosts)
    problems.append("survivor" if left else None)
    return list(filter(None, problems)), "\n".join([f"{type(verdict).__name__}: {verdict}", *left])


def _dismiss_sshd(host):
    """sshd keeps a cut connection for hours. It goes last, so that its end tells the agent nothing."""

    def only_sshd():
        return all(faults.name_of(pid).startswith("sshd") for pid in host.pids())

    try:
        wait_until(only_sshd, SHORT_LEASE + GRACE + 10)
    except AssertionError:
        return
    faults.kill(*host.pids())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the number of the first job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every job's verdict")
    options = parser.parse_args()
    if reason := hosts.unavailable():
        sys.exit(f"the chaos run {reason}")
    namespaces.adopt_orphans()
    cases = [Case.draw(options.seed, options.first + index) for index in range(options.jobs)]
    counts = collections.Counter()
    with (
        tempfile.TemporaryDirectory(prefix="ll-", dir="/tmp") as scratch,
        hosts.Network(2, odd=[1]) as network,
    ):
        os.environ.update(TMPDIR=scratch, XDG_STATE_HOME=scratch)
        for case in cases:
            problems, story = run_case(case, network, Path(scratch))
            counts.update(problems)
            if problems or options.verbose:
                print(f"{', '.join(problems).upper() or 'ok'}: {case}\n{story}\n", flush=True)
    for field in ("fault", "via", "moment", "is_local"):
        mix = collections.Counter(getattr(case, field) for case in cases)
        print(f"{field}: {', '.join(f'{value} {count}' for value, count in mix.most_common())}")
    print(f"{len(cases)} jobs; {', '.join(f'{problem}: {counts[problem]}' for problem in PROBLEMS)}")
    sys.exit(1 if counts else 0)


if __name__ == "__main__":
    main()
