"""Opens streams over SSH: through Fabric where Paramiko can do the login, else through the ssh program."""

from __future__ import annotations

import contextlib
import os
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from launchlib.errors import HostError
from launchlib.spec.ssh import SSH
from launchlib.transport.ssh_attempt import Attempt, Dropped, LoginFailed, NeedsOpenSSH
from launchlib.transport.ssh_config import Config, Target
from launchlib.transport.ssh_keys import Keys
from launchlib.transport.ssh_known_hosts import KnownHosts
from launchlib.transport.ssh_login import ChannelStream, Login, dial
from launchlib.transport.ssh_program import ProgramStream, needs_program
from launchlib.transport.stream import Stream

if TYPE_CHECKING:
    from launchlib.spec.hosts import Host

_jitter = random.SystemRandom()  # The caller's seeded generator must not advance.


@attrs.define(eq=False)
class _Jump:
    """One login to a jump host, shared by every host behind it."""

    lock: threading.Lock = attrs.Factory(threading.Lock)
    login: Login | None = None
    release: Callable[[], None] | None = None
    users: int = 0
    refusal: tuple[float, str] = (0.0, "")


class SSHTransport:
    """Thread-safe. Closing it closes every stream that it opened."""

    def __init__(self, ssh: SSH) -> None:
        self._ssh = ssh
        self._config = Config(ssh)
        self._known_hosts = KnownHosts(ssh.host_keys)
        self._keys = Keys(ssh.key)
        self._changed = threading.Condition()
        self._closed = False
        self._attempts: set[Attempt] = set()
        self._logins: dict[Login, None] = {}  # In order of arrival, so jump hosts come first.
        self._programs: set[ProgramStream] = set()
        self._jumps: dict[Target, _Jump] = {}

    def open(self, host: Host, command: str, *, timeout: float | None = None) -> Stream:
        """Log in anew, and have the login shell run ``command``.

        A dropped handshake is retried until ``connect_timeout``. With ``timeout``, there is a single try.
        """
        seconds = self._ssh.connect_timeout if timeout is None else timeout
        attempt = Attempt(seconds)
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
            attempts, logins = list(self._attempts), dict(self._logins)
        # Jump hosts go first: then nothing behind one can wait on a dead network.
        for login in logins:
            login.close()
        _in_parallel([attempt.abort for attempt in attempts])
        with self._changed:
            self._changed.wait_for(lambda: not self._attempts, timeout=5)  # A name look-up cannot be aborted.
            latecomers = [login for login in self._logins if login not in logins]
            programs = list(self._programs)
        _in_parallel([login.close for login in latecomers] + [stream.close for stream in programs])

    def _explain(self, error: Exception, host: Host, seconds: float) -> str:
        if self._closed:
            return "the SSH login was cancelled"
        if isinstance(error, TimeoutError):
            return (
                f"no SSH login within {seconds:g} s. Check that the host is up and `ssh {host.name}` works, "
                "or raise SSH(connect_timeout=...)"
            )
        if isinstance(error, Dropped):
            return f"{error}. Check that it runs sshd on that port, and its MaxStartups and log"
        return str(error) if isinstance(error, LoginFailed) else f"cannot start an SSH login: {error}"

    def _keep_trying(self, host: Host, command: str, attempt: Attempt, retry: bool) -> Stream:
        if self._ssh.key and not os.path.isfile(self._ssh.key):
            raise LoginFailed(f"the key file {self._ssh.key} does not exist. Check SSH(key=...)")
        user = host.user or self._ssh.user
        target = self._config.resolve(host.name, user, host.port, attempt)
        use_program = needs_program(target)
        pause = 0.05
        dropped = None
        while True:
            try:
                if use_program:
                    return self._run_program(host, self._config.arguments(user, host.port), command, attempt)
                return self._run_channel(target, command, attempt)
            except NeedsOpenSSH:
                use_program = True
            except TimeoutError as error:
                raise dropped or error from None
            except Dropped as error:
                dropped = error
                if not retry or attempt.aborted.wait(pause * _jitter.uniform(0.5, 1.5)):
                    raise
                pause = min(pause * 2, 2.0)

    def _run_program(self, host: Host, arguments: list[str], command: str, attempt: Attempt) -> Stream:
        def forget() -> None:
            with self._changed:
                self._programs.discard(stream)

        stream = ProgramStream(self._ssh, arguments, host.name, command, forget)
        with self._changed:
            self._programs.add(stream)
        try:
            stream.wait_for_login(attempt)
        except BaseException:
            stream.close()
            raise
        return stream

    def _run_channel(self, target: Target, command: str, attempt: Attempt) -> Stream:
        login, release = self._log_in(target, attempt)
        try:
            return ChannelStream(login.execute(command, attempt), release)
        except BaseException:
            release()
            raise

    def _log_in(self, target: Target, attempt: Attempt) -> tuple[Login, Callable[[], None]]:
        """A new login, and the function that gives it up with its share of the jump host."""
        with contextlib.ExitStack() as undo:
            if target.jump is None:
                login = Login(target, dial(target, attempt))
            else:
                jump = self._join(target.jump)
                undo.callback(self._leave, target.jump, jump)
                try:
                    login = Login(
                        target, self._jump_login(target.jump, jump, attempt).tunnel(target, attempt)
                    )
                except TimeoutError:
                    self._retire(
                        target.jump, jump
                    )  # It may be dead without knowing; the next try starts anew.
                    raise
            undo.callback(self._drop, login)
            with self._changed:
                self._logins[login] = None
            login.authenticate(self._known_hosts, self._keys, attempt)
            held = undo.pop_all()
        lock = threading.Lock()

        def release() -> None:
            with lock:
                held.close()

        return login, release

    def _drop(self, login: Login) -> None:
        login.close()
        with self._changed:
            self._logins.pop(login, None)

    def _join(self, target: Target) -> _Jump:
        with self._changed:
            jump = self._jumps.get(target)
            if jump is None or (jump.login is not None and not jump.login.alive):
                jump = self._jumps[target] = _Jump()
            jump.users += 1
            return jump

    def _jump_login(self, target: Target, jump: _Jump, attempt: Attempt) -> Login:
        with attempt.holding(jump.lock):
            if jump.login is None:
                until, reason = jump.refusal
                if time.monotonic() < until:  # One refusal for each host behind it could get us banned.
                    raise LoginFailed(reason)
                try:
                    jump.login, jump.release = self._log_in(target, attempt)
                except Dropped:
                    raise
                except LoginFailed as error:
                    jump.refusal = time.monotonic() + 1, f"at the jump host {target.alias}, {error}"
                    raise LoginFailed(jump.refusal[1]) from error
            return jump.login

    def _retire(self, target: Target, jump: _Jump) -> None:
        with self._changed:
            if self._jumps.get(target) is jump:
                del self._jumps[target]

    def _leave(self, target: Target, jump: _Jump) -> None:
        with self._changed:
            jump.users -= 1
            spent = jump.users == 0 and self._jumps.get(target) is not jump
        if spent and jump.release:
            jump.release()


def _in_parallel(actions: list[Callable[[], None]]) -> None:
    """Each may wait a moment for an ssh process to end."""
    threads = [threading.Thread(target=action, name="launchlib-ssh-close", daemon=True) for action in actions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
