"""Opens streams over SSH: through Fabric for a direct login with plain keys, else through the ssh program."""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from launchlib.errors import HostError
from launchlib.spec.ssh import SSH
from launchlib.transport.ssh.config import Config, Destination
from launchlib.transport.ssh.keys import Keys, agent_of
from launchlib.transport.ssh.known_hosts import KnownHost
from launchlib.transport.ssh.login import ChannelStream, Login, dial
from launchlib.transport.ssh.login_try import Dropped, LoginFailed, LoginTry, NeedsOpenSSH, Refusals
from launchlib.transport.ssh.program import ProgramStream, beyond_paramiko, is_listening
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.spec.hosts import Host

_jitter = random.SystemRandom()  # The caller's seeded generator must not advance.


@attrs.define(eq=False)
class _Jump:
    """One login to a jump host, shared by every host behind it."""

    lock: threading.Lock = attrs.Factory(threading.Lock)
    master: ProgramStream | None = None
    users: int = 0


class SSHTransport:
    """Thread-safe. Closing it closes every stream that it opened."""

    def __init__(self, ssh: SSH) -> None:
        self._ssh = ssh
        self._config = Config(ssh.config_file)
        self._changed = threading.Condition()
        self._closed = False
        self._attempts: set[LoginTry] = set()
        self._open: set[Login | ProgramStream] = set()
        self._masters: set[ProgramStream] = set()
        self._jumps: dict[Destination, _Jump] = {}
        self._for_program: dict[Destination, str] = {}  # With what stood in Paramiko's way.
        self._refusals = Refusals()

    def open(
        self, host: Host, command: str, *, timeout: float | None = None, is_urgent: bool = False
    ) -> Stream:
        """Log in anew, and have the login shell run ``command``.

        A dropped handshake is retried until ``connect_timeout``. With ``timeout``, there is a single try.
        One that ``is_urgent`` does not wait out a refusal.
        """
        seconds = self._ssh.connect_timeout if timeout is None else timeout
        attempt = LoginTry(seconds, is_urgent)
        with self._changed:
            self._attempts.add(attempt)
            if self._closed:
                attempt.abort()
        try:
            with attempt:
                return self._keep_trying(host, command, attempt, retry=timeout is None)
        except (LoginFailed, OSError) as error:
            raise HostError({host.name: self._explain(error, host, seconds)}) from None
        finally:
            with self._changed:
                self._attempts.remove(attempt)
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            attempts = list(self._attempts)
        _in_parallel([attempt.abort for attempt in attempts])
        with self._changed:
            self._changed.wait_for(lambda: not self._attempts, timeout=5)  # A name look-up cannot be aborted.
        for group in (self._open, self._masters):
            _in_parallel([each.close for each in group.copy()])

    def _explain(self, error: Exception, host: Host, seconds: float) -> str:
        if self._closed:
            return "the SSH login was cancelled"
        if isinstance(error, TimeoutError):
            return (
                f"no SSH login within {seconds:g} s. Check that the host is up and `ssh {host.name}` works, "
                "or raise SSH(connect_timeout=...)"
            )
        if isinstance(error, Dropped):
            return f"{error}. Check that it runs sshd on that port, and its log for MaxStartups and penalties"
        return str(error) if isinstance(error, LoginFailed) else f"cannot start an SSH login: {error}"

    def _keep_trying(self, host: Host, command: str, attempt: LoginTry, retry: bool) -> Stream:
        if self._ssh.key and not os.path.isfile(self._ssh.key):
            raise LoginFailed(f"the key file {self._ssh.key} does not exist. Check SSH(key=...)")
        target = self._config.resolve(host.name, host.user or self._ssh.user, host.port, attempt)
        pause = 0.05
        dropped = None
        while True:
            try:
                with self._refusals.minding(target, attempt.is_urgent):
                    stream = self._try_fabric(target, command, attempt)
                    return stream or self._run_program(target, command, attempt)
            except TimeoutError as error:
                raise dropped or error from None
            except Dropped as error:
                dropped = error
                if not retry or attempt.aborted.wait(pause * _jitter.uniform(0.5, 1.5)):
                    raise
                pause = min(pause * 2, 2.0)

    def _try_fabric(self, target: Destination, command: str, attempt: LoginTry) -> Stream | None:
        """None where Paramiko cannot do it, or fails with no verdict on the host. That is remembered."""
        if target not in self._for_program:
            try:
                return self._run_channel(target, command, attempt)
            except (LoginFailed, TimeoutError):
                raise
            except Exception as error:
                self._for_program[target] = str(error) if isinstance(error, NeedsOpenSSH) else repr(error)
        if not shutil.which("ssh"):
            reason = self._for_program.pop(target, "this login")  # Paramiko is the only hope next time.
            raise LoginFailed(f"install openssh-client: only ssh can handle {reason}")
        return None

    def _run_channel(self, target: Destination, command: str, attempt: LoginTry) -> Stream:
        def release() -> None:
            login.close()
            self._open.discard(login)

        if reason := beyond_paramiko(target, attempt):
            raise NeedsOpenSSH(reason)
        known = KnownHost(target, self._ssh.host_keys)
        with contextlib.ExitStack() as undo:
            with agent_of(target, attempt) as agent:
                keys = Keys(target, self._ssh.key, agent)
                self._open.add(login := Login(target, dial(target, attempt)))
                undo.callback(release)
                login.authenticate(known, keys, attempt)
            stream = ChannelStream(login.execute(command, attempt), release)
            undo.pop_all()
        return stream

    def _run_program(self, target: Destination, command: str | None, attempt: LoginTry) -> ProgramStream:
        with contextlib.ExitStack() as undo:
            through = None
            if target.jump and not is_listening(target.option("controlpath")):
                through = undo.enter_context(self._sharing(target.jump, attempt))
            held = contextlib.ExitStack()
            stream = ProgramStream(self._ssh, target, command, through, held.close)
            group = self._masters if command is None else self._open
            group.add(stream)
            held.callback(group.discard, stream)
            try:
                stream.wait_for_login(attempt)
            except BaseException:
                stream.close()
                raise
            held.push(undo.pop_all())
        return stream

    @contextlib.contextmanager
    def _sharing(self, target: Destination, attempt: LoginTry) -> Iterator[str | None]:
        """The socket of a master on this jump host: the user's own if one runs, else ours."""
        if is_listening(target.option("controlpath")):
            yield target.option("controlpath")
            return
        with self._changed:
            jump = self._jumps.setdefault(target, _Jump())
            jump.users += 1
        try:
            with attempt.holding(jump.lock):
                if jump.master and not is_listening(jump.master.socket):
                    jump.master.close()
                    jump.master = None
                jump.master = master = jump.master or self._start_master(target, attempt)
            yield master.socket
        except TimeoutError:
            with self._changed:  # It may be dead without knowing, so the next try starts anew.
                if self._jumps.get(target) is jump:
                    del self._jumps[target]
            raise
        finally:
            with self._changed:
                jump.users -= 1
                spent = jump.users == 0 and self._jumps.get(target) is not jump
            if spent and jump.master:
                jump.master.close()

    def _start_master(self, target: Destination, attempt: LoginTry) -> ProgramStream:
        try:
            with self._refusals.minding(target, attempt.is_urgent):
                return self._run_program(target, None, attempt)
        except LoginFailed as error:
            kind = Dropped if isinstance(error, Dropped) else LoginFailed
            raise kind(f"at the jump host {target.alias}, {error}") from error


def _in_parallel(actions: list[Callable[[], None]]) -> None:
    """Each may wait a moment for an ssh process to end."""
    threads = [threading.Thread(target=action, name="launchlib-ssh-close", daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
