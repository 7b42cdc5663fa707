"""Runs one case, and judges what its user got."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import attrs

from launchlib import Elastic, HostError, Job, JobFailed, JobInfo, JobTimeout, Launcher, Policy, Result, Role
from launchlib.agent import processes

from .. import alive, faults, leaks, outages, wait_until
from ..launching import engine
from .case import DETACHED, HOST_FAULTS, NEIGHBOURS, OUTAGES, PASSING, RANK_FAULTS

PROBLEMS = ["survivor", "hang", "overlap", "false success", "wrong cause", "needless death"]
GRACE, SHORT_LEASE, LEASE = 0.5, 8, 20
PATIENCE = 90  # Far beyond every bound of the policy, so that a busy machine is not taken for a hang.
AT_ONCE = 20


class Trial:
    def __init__(self, case, network, folder):
        self.case, self.files = case, contextlib.ExitStack()
        self.hosts, self.jump = network.hosts[:2], network.hosts[2]
        habits = [*case.habits, "ledger", *(["torch"] if case.has_torch else [])]
        self.victim = faults.Victim(folder, *habits, size=case.size)
        is_short = case.has("cut", "close laptop") or (case.fault == "detach" and case.kind != "plain")
        self.outlasts_the_lease = case.fault == "stall log" and not case.second
        self.lease = SHORT_LEASE if is_short or self.outlasts_the_lease else LEASE
        ssh = network.ssh
        for fault, rank in case.faults:
            if fault == "jump host down":
                ssh = outages.through(self.jump, self.host_of(rank), folder)
            elif fault == "full disk":
                outages.give_a_small_disk(self.host_of(rank))
        launcher = Launcher(
            "localhost:4" if case.is_local else network.hostset(case.size // 2, count=2),
            ssh=attrs.evolve(ssh, connect_timeout=10),
            via=engine(case.via),
            backend="gloo" if case.has_torch else None,
            echo=False,
            elastic=Elastic("1:2", settle=1) if case.kind == "elastic" else None,
            policy=Policy(
                grace=GRACE,
                lease=self.lease,
                restarts=0 if case.kind == "plain" else 2,
                stall_timeout=self._stall_timeout(),
            ),
        )
        command = self.victim.command
        if case.fault == "return at once":
            command = os.getpid
        elif case.fault == "interrupt a service":
            slow = f"touch {folder}/service; sleep 600; python -c pass"
            command = [Role("service", slow, service=True), Role("worker", command)]
        self.caller = faults.Caller(launcher, command, case.fault in DETACHED, case.has(*NEIGHBOURS))

    def run(self):
        """What the user got."""
        case, victim, host = self.case, self.victim, self.host_of(self.case.rank)
        steps = {
            "launch": lambda: True,
            "agent": lambda: faults.helpers(host),
            "keeper": lambda: "keeper" in faults.helpers(host),
            "first rank": lambda: any(map(victim.pid, range(case.size))),
            "training": victim.is_ready,
        }
        if case.fault in DETACHED:
            return self._come_back()
        if case.fault == "return at once":
            return self.caller.verdict(PATIENCE)
        if case.fault == "interrupt a service":
            return self._interrupt_a_service()
        with contextlib.suppress(_EndedEarly):
            self._wait_for(steps[case.moment])
            time.sleep(case.delay)
            with contextlib.ExitStack() as lasting:
                for fault, rank in sorted(case.faults, key=lambda each: each[0] not in PASSING):
                    if fault in PASSING:
                        lasting.enter_context(self._passing(fault, rank))
                    else:
                        self._strike(fault, rank)
                time.sleep(self._seconds() if case.has(*PASSING) else 0)
                if case.fault in NEIGHBOURS and not case.second:
                    self._wait_for(self.caller.neighbour_s_verdict)
            if case.has_to_recover:
                self._wait_for(lambda: any(victim.ledger()))
                time.sleep(0.5)  # For a rank of the first attempt to give itself away.
        if case.may_finish or case.is_harmless or case.has_to_recover:
            victim.finish()
        return self.caller.verdict(PATIENCE)

    def judge(self, verdict):
        """The problem with a verdict, if there is one."""
        case = self.case
        result = getattr(verdict, "result", verdict)
        if isinstance(result, Result) and result.ok:
            if not (
                self._is_done(result) and (case.is_harmless or (case.has_to_recover and result.attempts > 1))
            ):
                return "false success"
            if case.fault in NEIGHBOURS and not case.second:
                said = self.caller.neighbour_s_verdict()
                if said != "succeeded" and NEIGHBOURS[case.fault] not in said:
                    return "wrong cause"
            return "needless death" if case.is_harmless and result.attempts > 1 else None
        if case.fault == "reboot" and getattr(result, "state", None) == "inconclusive":
            return None
        if case.is_harmless or case.has_to_recover:
            return "needless death"
        return None if any(self._names_the_cause(verdict, *each) for each in case.faults) else "wrong cause"

    def _is_done(self, result):
        if self.case.fault == "return at once":
            return len(result.values) == result.plan.world_size
        return all("done" in result.stdout(rank) for rank in range(result.plan.world_size))

    def _names_the_cause(self, verdict, fault, rank):
        name = "localhost" if self.case.is_local else self.host_of(rank).name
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
            "interrupt a service": isinstance(verdict, KeyboardInterrupt),
            "kill caller": verdict == -signal.SIGKILL,
            "kill controller": "controller" in str(verdict) and "SIGKILL" in str(verdict),
        }.get(fault)

    def host_of(self, rank):
        return None if self.case.is_local else self.hosts[2 * rank // self.case.size]

    def _seconds(self):
        """For which a fault lasts."""
        return self.lease + 2 if self.outlasts_the_lease else 0.5 + self.case.delay * self.lease / 2

    def _stall_timeout(self):
        # It also runs while the engine starts, and while torch is imported.
        return None if self.case.fault != "hang" else 30 if self.case.has_torch else 8

    def _wait_for(self, find):
        found = wait_until(lambda: find() or self.caller.process.poll() is not None, PATIENCE)
        if self.caller.process.poll() is not None:
            raise _EndedEarly
        return found

    def _strike(self, fault, rank):
        host = self.host_of(rank)
        targets = {
            "kill rank": lambda: self.victim.pid(rank),
            "kill agent": lambda: faults.helpers(host).get("agent"),
            "kill keeper": lambda: faults.helpers(host).get("keeper"),
            "kill engine": lambda: faults.engine_pid(host),
            "kill controller": faults.controller_pid,
        }
        if fault in targets:
            faults.kill(self._wait_for(targets[fault]))
        elif fault in (*RANK_FAULTS, "hang"):
            self.victim.order(rank, fault)
        elif fault == "kill host":
            host.kill()
        elif fault == "cut":
            host.cut()
        elif fault == "stop":
            self.caller.stop()
        elif fault != "none":
            self.caller.signal(signal.SIGINT if fault == "interrupt" else signal.SIGKILL)

    @contextlib.contextmanager
    def _passing(self, fault, rank):
        host = self.host_of(rank)
        states = {
            "blip": lambda: outages.unplugged(host),
            "sshd away": lambda: outages.sshd_away(host),
            "handshakes dropped": lambda: outages.handshakes_dropped(host),
            "jump host down": lambda: outages.switched_off(self.jump),
            "stall agent": lambda: _paused(faults.helpers(host)["agent"]),
            "stall controller": lambda: _paused(faults.controller_pid()),
            "stall log": lambda: self._stalled_log(rank),
            "remove socket": self._without_socket,
            "greedy neighbour": lambda: self._beside_a_neighbour(host),
            "full disk": lambda: self._on_a_full_disk(host),
        }
        # A reset is the answer to a packet, which another fault may hold back.
        is_held_back = self.case.fault in PASSING and self.case.second
        with states.get(fault, contextlib.nullcontext)():
            if fault in ("reset controller", "reset host", "sshd away", "handshakes dropped"):
                end = "host" if fault == "reset host" else "controller"
                with contextlib.suppress(*[AssertionError] if is_held_back else []):
                    outages.reset(host, end, 3 if is_held_back else PATIENCE)
            yield

    def _log_dir(self):
        return wait_until(lambda: [info for info in JobInfo.all() if not info.has_ended], PATIENCE)[0].log_dir

    @contextlib.contextmanager
    def _stalled_log(self, rank):
        """The rank's first line on stderr has to wait for a reader."""
        self.victim.wait()
        log = self._log_dir() / "attempt-0" / f"worker-{rank}.stderr"
        log.parent.mkdir(exist_ok=True)
        log.unlink(missing_ok=True)
        os.mkfifo(log)
        faults.kill(self.victim.pid(rank), number=signal.SIGUSR1)
        try:
            yield
        finally:
            self.files.enter_context(log.open("rb+", buffering=0))
            log.unlink()

    @contextlib.contextmanager
    def _without_socket(self):
        self.victim.wait()
        folder = self._log_dir()
        (folder / "control").unlink()
        if not self.case.has("stall controller", "stall log"):  # Until it is back, attach refuses.
            Job.attach(folder).close()
        yield

    @contextlib.contextmanager
    def _beside_a_neighbour(self, host):
        """A second job of the same cluster runs out of descriptors."""
        self.victim.wait()
        agent = faults.helpers(host)["agent"]
        most = len(os.listdir(f"/proc/{agent}/fd")) + 48
        host.run(["prlimit", f"--nofile={most}", "--pid", processes.status(agent)["NSpid"].split()[-1]])
        self.caller.start_a_neighbour()
        yield

    @contextlib.contextmanager
    def _on_a_full_disk(self, host):
        """A second job of the same cluster finds no room."""
        self.victim.wait()
        with outages.small_disk_full(host):
            self.caller.start_a_neighbour()
            yield

    def _interrupt_a_service(self):
        with contextlib.suppress(_EndedEarly):
            self._wait_for((self.victim.folder / "service").exists)
            time.sleep(self.case.delay)
            self.caller.signal(signal.SIGINT)
        return self.caller.verdict(AT_ONCE)

    def _come_back(self):
        """The caller has left, and its machine is closed or switched off."""
        case, victim, host = self.case, self.victim, self.host_of(self.case.rank)
        job_id = self.caller.verdict(PATIENCE)
        if not isinstance(job_id, str):
            return job_id
        if case.moment == "training" or case.fault != "detach":
            victim.wait()
        if case.second:
            with self._passing(case.second, case.second_rank):
                time.sleep(0.5)
        absence = SHORT_LEASE + 2 if self.lease == SHORT_LEASE else 10 * case.delay
        controller = faults.controller_pid()
        if case.fault == "close laptop":
            with _paused(controller), outages.unplugged(*self.hosts):
                time.sleep(absence)
        else:
            faults.kill(controller)
            wait_until(lambda: not alive(controller))
            if case.fault.startswith("delete"):
                host.run(f"rm -r /tmp/launchlib-*{'/_launchlib' * (case.fault == 'delete files')}")
            if case.fault == "reboot" or (case.kind == "plain" and case.second_rank % 2):
                victim.finish()
            if case.fault == "reboot":
                wait_until(lambda: not any(map(faults.helpers, self.hosts)), PATIENCE)
                outages.reboot(host)
            time.sleep(absence)
        with Job.attach(job_id) as job:
            victim.finish()
            return job.wait(PATIENCE, check=False)


class _EndedEarly(Exception):
    """The job was over before its fault."""


@contextlib.contextmanager
def _paused(pid):
    faults.kill(pid, number=signal.SIGSTOP)
    try:
        yield
    finally:
        faults.kill(pid, number=signal.SIGCONT)


def run_case(case, network, scratch):
    """The problems of one job, and what its user got."""
    check = leaks.LeakCheck(scratch, [network])
    folder = Path(tempfile.mkdtemp(dir=scratch))
    os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(dir=scratch)
    trial = Trial(case, network, network.share(folder))  # The victim takes its orders through files.
    try:
        with trial.files:
            verdict = trial.run()
        problems = [trial.judge(verdict)]
    except (subprocess.TimeoutExpired, TimeoutError, AssertionError) as error:
        verdict, problems = error, ["hang"]
    if case.fault == "kill host":  # Nothing was left to clear up, and a host that boots empties these.
        outages.reboot(trial.host_of(case.rank))
    # Only a host that cannot be told may take the lease to become clean.
    is_cut_off = case.has("cut", "close laptop", *OUTAGES)
    seconds = GRACE + 10 + (trial.lease if is_cut_off else 0)
    if is_cut_off:
        _dismiss_sshd(network.hosts, seconds)
    left = check.finish(["processes", "folders"], timeout=seconds)
    for host in network.hosts:
        host.reset()
    left += faults.litter_on(network.hosts)
    attempts = trial.victim.ledger()
    problems += ["survivor" if left else None, "overlap" if attempts != sorted(attempts) else None]
    story = verdict.error() or verdict if isinstance(verdict, Result) else verdict
    neighbour = [f"Its neighbour: {trial.caller.neighbour_s_verdict()}"] if case.has(*NEIGHBOURS) else []
    return list(filter(None, problems)), "\n".join([f"{type(verdict).__name__}: {story}", *neighbour, *left])


def _dismiss_sshd(hosts, seconds):
    """It goes last, so that its end tells the agent nothing."""

    def only_sshd():
        return all(faults.name_of(pid).startswith("sshd") for host in hosts for pid in host.pids())

    with contextlib.suppress(AssertionError):
        wait_until(only_sshd, seconds)
        outages.dismiss_sshd(*hosts)
