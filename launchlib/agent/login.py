"""The agent's duty on Slurm's login host: it runs commands, relays steps, and gives the nodes back."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import subprocess
import sys
import threading
import time

from ..protocol import orders
from ..protocol.reports import RelayEnded, RelayOutput
from ..protocol.wire import WINDOW_BYTES
from .environment import HostProblem, ask_python, probe_script, quote_all, shell_argv, which

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from .context import AgentContext

_COMMAND_SECONDS = 240  # sbatch keeps trying for minutes while slurmctld is busy.
_CANCEL_PAUSES = (1, 3, 10, 30, *[60] * 14, 0)  # slurmctld can take minutes to start again.
_MANY_RELAYS = 200  # Each takes three descriptors, and the usual limit is 1,024.
_PIECE_BYTES = 1 << 16
_FOR_EVER = float("inf")


class LoginDuty:
    def __init__(self, context: AgentContext, grace: float) -> None:
        self._context, self._grace = context, grace
        self._relays: dict[str, Relay] = {}
        self._programs: list[subprocess.Popen[bytes]] = []
        self._owned: list[tuple[str, dict[str, str]]] = []
        self._submitting: list[threading.Event] = []

    @orders.DescribeLogin.handler
    def _describe(self, order: orders.DescribeLogin) -> None:
        self._context.loop.in_thread(
            lambda: (os.uname().nodename, _variables(order.is_local)),
            lambda found: self._context.uplink.answer(order, found),
        )

    @orders.RunCommand.handler
    def _run(self, order: orders.RunCommand) -> None:
        self._context.loop.in_thread(
            lambda: _run(order.argv, order.env, order.input),
            lambda ended: self._context.uplink.answer(order, ended),
        )

    @orders.Submit.handler
    def _submit(self, order: orders.Submit) -> None:
        def submit() -> tuple[str, str, str]:
            try:
                code, output, errors = _run(order.argv, order.env, order.script)
                # A site's wrapper may print more.
                job, cluster = [("", ""), *re.findall(r"^([0-9]+)(?:;(\S+))?$", output, re.M)][-1]
                if code or not job:
                    return "", "", f"{output}\n{errors}".strip()
                if order.is_owned:
                    self._owned.append(
                        (job, {**order.env, "SLURM_CLUSTERS": cluster} if cluster else order.env)
                    )
                return job, cluster, errors.strip()
            finally:
                is_done.set()

        is_done = threading.Event()
        self._context.loop.in_thread(submit, lambda answer: self._context.uplink.answer(order, answer))
        self._submitting.append(is_done)

    @orders.OpenRelay.handler
    def _open(self, order: orders.OpenRelay) -> None:
        if len(self._relays) == _MANY_RELAYS:
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        try:
            program = _start(order.argv, order.env)
        except OSError as error:
            why = f"cannot run {order.argv[0]}: {error.strerror}"
            self._context.uplink.send(RelayOutput(relay=order.relay, is_error=True, blob=os.fsencode(why)))
            self._context.uplink.send(RelayEnded(relay=order.relay))
            return
        self._programs.append(program)
        self._relays[order.relay] = Relay(self._context, order.relay, program)

    @orders.WriteRelay.handler
    def _write(self, order: orders.WriteRelay) -> None:
        if relay := self._relays.get(order.relay):
            relay.write(order.blob)

    @orders.CloseRelay.handler
    def _close_relay(self, order: orders.CloseRelay) -> None:
        if relay := self._relays.pop(order.relay, None):
            relay.close()

    def close(self) -> None:
        """The nodes' agents go first, by themselves: a signal to srun kills them before they clean up."""
        for relay in self._relays.values():
            relay.close()
        deadline = time.monotonic() + self._grace + 3
        while any(program.poll() is None for program in self._programs) and time.monotonic() < deadline:
            time.sleep(0.005)
        for is_done in self._submitting:
            is_done.wait()
        for job, env in self._owned:
            for pause in _CANCEL_PAUSES:
                if not _run(["scancel", "--quiet", job], env)[0]:
                    break
                time.sleep(pause)


class Relay:
    """A program's three streams, carried over the agent's own connection."""

    def __init__(self, context: AgentContext, name: str, program: subprocess.Popen[bytes]) -> None:
        assert program.stdin and program.stdout and program.stderr
        self._loop, self._uplink, self._name, self._program = context.loop, context.uplink, name, program
        self._files = program.stdin, program.stdout, program.stderr
        self._input, self._output, self._errors = (file.fileno() for file in self._files)
        self._unwritten = bytearray()
        self._is_closed = False
        for file in self._files:
            os.set_blocking(file.fileno(), False)
        self._listen(self._output)
        self._listen(self._errors)

    def write(self, data: bytes = b"") -> None:
        self._unwritten += data
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self._input, self._unwritten)]
        except BlockingIOError:
            pass
        except OSError:
            self._unwritten.clear()  # The reading side reports the end.
        self._loop.on_writable(self._input, self.write if self._unwritten else None)

    def close(self) -> None:
        self._is_closed = True
        self._loop.on_writable(self._input, None)
        for file in self._files:
            self._loop.on_readable(file.fileno(), None)
            file.close()
        self._once_ended(_FOR_EVER, lambda: None)

    def _once_ended(self, seconds: float, callback: Callable[[], object]) -> None:
        self._loop.when(lambda: self._program.poll() is not None, seconds, callback, pause=1)

    def _listen(self, descriptor: int) -> None:
        if not self._is_closed:
            self._loop.on_readable(descriptor, lambda: self._read(descriptor))

    def _read(self, descriptor: int) -> None:
        """One piece, so that no node's heartbeats stand behind all of another's output."""
        if self._pass_on(descriptor) == 0:
            self._loop.on_readable(descriptor, None)
            if descriptor == self._output:  # srun says why only afterwards.
                self._once_ended(2, self._report_end)
        elif not self._has_room():
            self._loop.on_readable(descriptor, None)
            self._loop.when(self._has_room, _FOR_EVER, lambda: self._listen(descriptor))

    def _has_room(self) -> bool:
        return self._uplink.channel.backlog < WINDOW_BYTES // 2

    def _pass_on(self, descriptor: int) -> int | None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(descriptor, _PIECE_BYTES):
                self._uplink.send(
                    RelayOutput(relay=self._name, is_error=descriptor == self._errors, blob=data)
                )
            return len(data)
        return None

    def _report_end(self) -> None:
        if not self._is_closed:
            self._pass_on(self._errors)
            self._uplink.send(RelayEnded(relay=self._name))


def _variables(is_local: bool) -> dict[str, str]:
    """Many sites put Slurm on the PATH in /etc/profile.d, which `ssh HOST COMMAND` does not read."""
    variables = dict(os.environ)
    if not (is_local or which("sbatch", variables)):
        argv = [shell_argv("")[0], "-lc", quote_all([sys.executable, "-I", "-S", probe_script()])]
        variables = ask_python(argv, variables, _home(), "a login shell")["env"]
    if not which("sbatch", variables):
        raise HostProblem("there is no sbatch on PATH. Name a host that has it: Slurm(login='me@cluster')")
    return variables


def _home() -> str:
    home = os.path.expanduser("~")
    return home if os.path.isdir(home) else "/"


def _start(argv: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen(
        argv, env=env, cwd=_home(), stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True
    )


def _run(argv: list[str], env: dict[str, str], text: str = "") -> tuple[int, str, str]:
    try:
        program = _start(argv, env)
    except OSError as error:
        return 127, "", f"cannot run {argv[0]}: {error.strerror}"
    with program:
        try:
            output, errors = program.communicate(os.fsencode(text), _COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            program.kill()
            return 124, "", f"{argv[0]} gave no answer within {_COMMAND_SECONDS} s"
    return program.returncode, os.fsdecode(output), os.fsdecode(errors)
