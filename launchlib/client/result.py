"""How a job ended, and its logs."""

from __future__ import annotations

import functools
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import attrs

from launchlib.client.connection import Connection
from launchlib.display import markup
from launchlib.errors import LaunchError, SpecError
from launchlib.failure import Failure
from launchlib.failure.diagnosis import Diagnosis
from launchlib.jobstore.events import Metrics, State
from launchlib.jobstore.logs import JournalReader, output_path
from launchlib.jobstore.records import Record
from launchlib.planning.plan import Plan
from launchlib.protocol import control
from launchlib.spec import signals
from launchlib.spec.access import Access
from launchlib.spec.ranges import counted, fold_names
from launchlib.spec.state import restorable
from launchlib.stacks import Stack, Stacks

_TIMEOUT_CODE = 124  # As timeout(1) has it.


@restorable
@attrs.frozen(repr=False)
class Result:
    """How a job ended, with its output, values and metrics. ``run`` and ``Job.wait`` return one.

    Attributes:
        values: A list of what the job's function returned, by rank. Reading it raises JobFailed unless the
            job succeeded, and SpecError if the job ran a command.
        log_dir: The job's folder on this machine, from which all this is read.
    """

    _record: Record
    log_dir: Path

    @property
    def id(self) -> str:
        """The job's unique id, for ``Job.attach`` and the command line."""
        return self._record.id

    @property
    def name(self) -> str | None:
        """The name that ``start`` or ``run`` gave the job, or None."""
        return self._record.name

    @functools.cached_property
    def values(self) -> list[Any]:
        from launchlib.client.calls import stored_value

        if not self._record.has_values:
            raise SpecError(f"job {self.id} has no values: only a function given to run() or start() does")
        if error := self.error():
            raise error
        return [stored_value(self.log_dir, self._record.attempt, rank) for rank in self._own_ranks()]

    @property
    def state(self) -> State:
        """``"succeeded"``, ``"failed"``, ``"stopped"``, or ``"inconclusive"`` if a host's end is unknown."""
        return self._record.state

    @property
    def ok(self) -> bool:
        """Whether the job succeeded."""
        return self.state == "succeeded"

    @property
    def returncode(self) -> int:
        """The exit code for a shell: 0 for success, 124 for a timeout, and 143 if the job was stopped.

        For a failure it is the code of the rank that failed first, or 128 plus its signal, or else 1.
        """
        if self.ok or self._record.timed_out:
            return 0 if self.ok else _TIMEOUT_CODE
        cause = self.failures[0] if self.failures else Failure(reason="")
        number = signal.SIGTERM if self.state == "stopped" else cause.signal
        return 128 + signals.to_linux(number) if number else cause.exit_code or 1

    @property
    def plan(self) -> Plan:
        """The ``Plan`` of the last attempt. It is empty if the job never got as far as one."""
        return Plan._from_dict(self._record.plan) if self._record.plan else Plan((), None)

    @property
    def attempts(self) -> int:
        """How often the ranks were started: 1, and one more for each restart or change of hosts."""
        return self._record.attempt + 1 if self._record.plan else 0

    @property
    def failures(self) -> tuple[Failure, ...]:
        """Each ``Failure`` of the job, with the cause first."""
        return tuple(map(Failure._from_dict, self._record.failures))

    @property
    def stacks(self) -> Stacks:
        """Where the remaining ranks were when a failure or a timeout stopped them."""
        return Stacks(tuple(Stack(**stack) for stack in self._record.stacks))

    @property
    def notices(self) -> tuple[str, ...]:
        """What launchlib itself said about the job, warnings included."""
        return tuple(self._record.notices)

    @property
    def metrics(self) -> list[Metrics]:
        """A ``Metrics`` event for each call of ``log_metrics``, in every attempt. It reads the disk anew."""
        events = JournalReader(self.log_dir, kind=Metrics).read()
        return [event for event in events if isinstance(event, Metrics)]

    def stdout(self, rank: int | str = 0, *, role: str | None = None, attempt: int | None = None) -> str:
        """Return all that one rank wrote to its standard output.

        Args:
            rank: Its number. A host's name gives the output of the shell text around that host's ranks.
            role: None means the first role that is no service.
            attempt: Counted from 0. None means the last.
        """
        return self._read("stdout", rank, role, attempt)

    def stderr(self, rank: int | str = 0, *, role: str | None = None, attempt: int | None = None) -> str:
        """Return what ``rank`` wrote to standard error. ``role`` and ``attempt`` are as for ``stdout``."""
        return self._read("stderr", rank, role, attempt)

    def download(self, pattern: str, to: str | os.PathLike[str]) -> list[Path]:
        """Copy files from the job's working folder on each host, and return their local paths.

        Args:
            pattern: A relative path or a glob, such as ``"checkpoints"`` or ``"**/*.pt"``.
            to: The local folder. Files of the same name in it are replaced.

        Raises:
            SpecError: Nothing matches.
            HostError: A host could not be reached. The others' files have arrived.
        """
        folders = {p.host: p.cwd for p in self.plan.processes if p.host in self._record.agents}
        ask = control.DownloadFiles(
            folders=folders, pattern=pattern, to=os.path.abspath(os.path.expanduser(to))
        )
        with closing(Connection.to_new_controller(Access.from_dict(self._record.access))) as connection:
            return connection.ask(ask)

    def error(self) -> JobFailed | None:
        """Return the JobFailed that ``check=True`` raises for this result, or None if nothing failed."""
        return self._error({})

    def _own_ranks(self) -> dict[int, str]:
        """With their hosts. Where every host runs the caller's program, the other ranks are theirs."""
        return {
            rank: p.host for p in self.plan.processes if p.host in self._record.agents for rank in p.ranks
        }

    def _error(self, exceptions: Mapping[Any, BaseException]) -> JobFailed | None:
        """The exceptions are by role and rank."""
        if not self.failures:
            return None
        cause, *others = (attrs.evolve(f, exception=exceptions.get((f.role, f.rank))) for f in self.failures)
        kind = JobTimeout if self._record.timed_out else JobFailed
        return kind(self._record.message, cause, others, self.stacks, self, self._diagnosis())

    def _diagnosis(self) -> Diagnosis | None:
        return Diagnosis._from_dict(self._record.diagnosis) if self._record.diagnosis else None

    def _read(self, stream: str, rank: int | str, role: str | None, attempt: int | None) -> str:
        processes = self.plan.processes
        role = role or next((process.role for process in processes if not process.service), "")
        own = [process for process in processes if process.role == role]
        last = self._record.attempt
        if attempt is not None and attempt not in range(last + 1):
            raise SpecError(f"there is no attempt {attempt!r}; the last is {last}")
        if attempt in (None, last) and not any(rank == p.host or rank in p.ranks for p in own):
            have = f"ranks 0 to {own[-1].ranks[-1]}" if own else "no such role"
            raise SpecError(f"there is no output of {rank!r} in role {role!r}; the job has {have}")
        number, host = (None, rank) if isinstance(rank, str) else (rank, "")
        path = output_path(self.log_dir, last if attempt is None else attempt, role, number, host, stream)
        return path.read_bytes().decode(errors="replace") if path.exists() else ""

    def __repr__(self) -> str:
        return f"<Result of {self.id}: {self._summary()}>"

    def _summary(self) -> str:
        record, plan = self._record, self.plan
        ranks = counted(plan.world_size, "rank")
        seconds = f" after {record.ended - record.created:.1f} s" if record.ended else ""
        return f"{self.state}{seconds}, {ranks} on {fold_names(plan.hosts) or 'no host'}"

    def _repr_html_(self) -> str:
        detail = (
            markup.pre(self._record.message) if self._record.message else markup.note(f"Logs: {self.log_dir}")
        )
        tone = {"succeeded": "good", "failed": "bad"}.get(self.state, "plain")
        return markup.panel(f"Job {self._summary()}", detail, tone=tone)


class JobFailed(LaunchError):
    """The job ran and failed. The message begins with what failed first, on any host.

    Attributes:
        cause: The ``Failure`` that came first, with its rank, host and traceback.
        others: What failed besides, often as a consequence.
        stacks: Where the remaining ranks were before they were stopped.
        result: The ``Result``, which has the logs.
        diagnosis: After a timeout, launchlib's or the backend's, what the ranks waited for; else None.
    """

    __module__ = "launchlib.errors"  # Where pickles and tracebacks have it.

    def __init__(
        self,
        message: str,
        cause: Failure,
        others: Sequence[Failure],
        stacks: Stacks,
        result: Result,
        diagnosis: Diagnosis | None = None,
    ) -> None:
        super().__init__(message)
        self.cause, self.others, self.stacks, self.result = cause, tuple(others), stacks, result
        self.diagnosis = diagnosis

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.cause, self.others, self.stacks, self.result, self.diagnosis)

    def _repr_html_(self) -> str:
        headline, _, rest = str(self).partition("\n")
        return markup.panel(headline, markup.pre(rest), tone="bad")


class JobTimeout(JobFailed):
    """``Policy.timeout``, ``stall_timeout`` or ``hang_timeout`` ran out.

    ``diagnosis`` says what the ranks were waiting for. The other attributes are those of JobFailed.
    """

    __module__ = "launchlib.errors"
