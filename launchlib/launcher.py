"""The launcher: holds the values that describe a launch, and hands them down."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

import attrs

from launchlib import backends
from launchlib.backends import Backend
from launchlib.backends.registry import to_instance
from launchlib.display import jupyter
from launchlib.errors import SpecError
from launchlib.spec.elastic import Elastic
from launchlib.spec.env import EnvSpec, Value
from launchlib.spec.exec import Exec
from launchlib.spec.hosts import HostSet, HostsLike
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.policy import Policy
from launchlib.spec.slurm import Slurm
from launchlib.spec.ssh import SSH
from launchlib.spec.state import restorable
from launchlib.spec.text import require_passable
from launchlib.spec.via import Via, to_via

# What plans and runs a job is imported by the first method that needs it.
if TYPE_CHECKING:
    from typing_extensions import Unpack

    from launchlib.client.changes import Changes
    from launchlib.client.cluster import Cluster
    from launchlib.client.job import Job
    from launchlib.client.result import Result
    from launchlib.client.session import Session
    from launchlib.client.starter import Runnable, Starter
    from launchlib.planning.plan import Plan
    from launchlib.planning.request import Request
    from launchlib.report import Report
    from launchlib.spec.role import Work

P = ParamSpec("P")
T = TypeVar("T")


@restorable
@attrs.frozen(init=False)
class Launcher:
    """Says where and how to run. ``run``, ``start`` and ``call`` then launch work there.

    Making a launcher starts nothing, and it can be used any number of times.

    Args:
        hosts: Text such as ``"gpu[01-04]:8"``, where 8 is the ranks on each host, a list, a ``HostSet``, or a
            ``Slurm`` that asks for nodes. None means the allocation that this program runs in, or else
            this machine.
        env: The ranks' variables, folder and Python, as an ``EnvSpec`` or a mapping of variables.
        backend: That of torch's process group, as a name or a ``Backend``. ``"auto"`` is nccl where every
            host has GPUs, and gloo otherwise. None means no process group.
        via: What starts the ranks: ``"torchrun"``, ``"mpirun"``, ``Torchrun(...)``, ``Mpirun(...)``, or
            ``"direct"``, which needs neither torch nor MPI.
        ssh: An ``SSH`` that overrides your ssh configuration. None logs in as ``ssh HOST`` would.
        transport: An ``Exec``, to reach the hosts through a program such as kubectl. None means SSH.
        policy: A ``Policy`` with timeouts and restarts. None means no time limit and no restart.
        elastic: An ``Elastic``, to let a job go on while hosts come and go. None needs every host.
        warm: Whether to fork the ranks from a Python that has imported torch already; a list of modules
            imports those too. None does so for functions, but not for commands.
        log_dir: The folder under which each job gets one for its logs. None means
            ``$XDG_STATE_HOME/launchlib/jobs``, by default under ``~/.local/state``.
        echo: Whether to show the ranks' output as it comes. The logs have it either way.

    Raises:
        SpecError: An argument is wrong.

    Example:
        >>> Launcher("gpu[01-04]:8").plan("python train.py").world_size
        32
    """

    hosts: HostSet
    env: EnvSpec
    backend: Backend | Literal["auto"] | None
    via: Via
    ssh: SSH
    policy: Policy
    elastic: Elastic | None
    warm: bool | tuple[str, ...] | None
    log_dir: str | None
    echo: bool
    transport: Exec | None

    def __init__(
        self,
        hosts: HostsLike | Slurm | None = None,
        *,
        env: EnvSpec | Mapping[str, Value] | None = None,
        backend: Backend | str | None = "auto",
        via: Via | str = "torchrun",
        ssh: SSH | None = None,
        transport: Exec | None = None,
        policy: Policy | None = None,
        elastic: Elastic | None = None,
        warm: bool | Iterable[str] | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        echo: bool = True,
    ) -> None:
        for name, value, kind in (
            ("ssh", ssh, SSH),
            ("transport", transport, Exec),
            ("policy", policy, Policy),
            ("elastic", elastic, Elastic),
        ):
            if not isinstance(value, kind | None):
                raise SpecError(f"{name} must be {kind.__name__}(...) or None, not {type(value).__name__}")
        if not isinstance(log_dir, str | os.PathLike | None):
            raise SpecError(f"log_dir must be a path, not {log_dir!r}")
        require_passable("log_dir", os.fsdecode(log_dir or ""))
        self.__attrs_init__(
            _detect(elastic) if hosts is None else HostSet.parse(hosts),
            EnvSpec._of(env),
            _to_backend(backend),
            to_via(via),
            ssh or SSH(),
            policy or Policy(),
            elastic,
            _to_warm(warm),
            None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir)),
            bool(echo),
            transport,
        )
        if transport and not (elastic and elastic.discover):
            transport._require_use(self.hosts)

    def replace(self, **changes: Unpack[Changes]) -> Launcher:
        """Return a copy with ``changes`` to the arguments, as in ``launcher.replace(backend="gloo")``."""
        return attrs.evolve(self, **changes)

    def plan(self, command: Work) -> Plan:
        """Return the ``Plan`` of what ``run(command)`` would start. Print it to see each host's shell text.

        No host is touched, so what only the hosts can tell is assumed. ``command`` cannot be a function.
        """
        from launchlib.planning import planner

        return planner.preview(self._request(command, job_id="plan"))

    def run(self, command: Runnable, *, check: bool = True, name: str | None = None) -> Result:
        """Run a command on every rank, and wait for its end. Ctrl-C stops all ranks.

        Args:
            command: What one rank runs, as shell text or a list of words; a line that names torchrun or
                mpirun works too. It may also be a function with no arguments, or a list of ``Role``.
            check: Whether a job that does not succeed raises. If not, look at ``Result.ok``.
            name: A name for ``Job.attach`` and the command line, beside the job's id.

        Returns:
            The ``Result``, with each rank's output, and its value if the command is a function.

        Raises:
            HostError: A host could not be reached or prepared, and no rank started.
            JobFailed: The job ran and failed. The message begins with what failed first.

        Example:
            >>> launcher.run("echo I am rank $RANK").stdout(1).strip()
            'I am rank 1'
        """
        return self._starter().run(command, check=check, name=name)

    def start(self, command: Runnable, *, detach: bool = False, name: str | None = None) -> Job:
        """Launch a job as ``run`` does, but return its ``Job`` without waiting for the end.

        Args:
            command: Shell text, a list of words, a function with no arguments, or a list of ``Role``.
            detach: Whether the job outlives this process. ``Job.attach`` finds it again.
            name: A name for ``Job.attach`` and the command line, beside the job's id.

        Raises:
            HostError: A host could not be reached or prepared, and no rank started.

        Example:
            >>> with launcher.start("sleep 600", name="nap") as job:
            ...     job.stop().state
            'stopped'
        """
        return self._starter().start(command, detach=detach, name=name)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run ``fn(*args, **kwargs)`` on every rank, with the process group ready.

        The function, its arguments and the local modules that it imports are sent to the hosts. Installed
        packages are not, and the hosts need this minor version of Python.

        Returns:
            A list of what each rank returned, in the order of the ranks.

        Raises:
            SpecError: The function or an argument cannot be pickled.
            HostError: A host could not be reached or prepared, and no rank started.
            JobFailed: A rank raised or died. ``error.cause`` has its traceback and exception.

        Example:
            >>> launcher.call(pow, 2, 10)
            [1024, 1024]
        """
        return self._starter().call(fn, *args, **kwargs)

    def connect(self) -> Cluster:
        """Connect to the hosts and return a ``Cluster``, whose jobs skip the login and the import of torch.

        Use it in a ``with`` block, or close it. Raises HostError if a host cannot be reached.
        """
        from launchlib.client.cluster import Cluster

        return Cluster(self)

    def session(self) -> Session:
        """Start ranks that keep their variables from call to call, and return their ``Session``.

        Use it in a ``with`` block, or close it. Raises HostError if a host cannot be reached or prepared.
        """
        from launchlib.client.session import Session

        return Session(self)

    def check(self, command: Work | None = None, *, timeout: float = 120) -> Report:
        """Examine every host, run one all_reduce, and return a ``Report`` to print.

        A bad host raises nothing: it makes ``report.ok`` false, and the report says what to mend.

        Args:
            command: If given, see too that the hosts have its program or script. It is not run.
            timeout: The seconds allowed for examining a host, and again for the all_reduce.
        """
        from launchlib.client.preflight import check

        return check(self, command, timeout)

    def _starter(self) -> Starter:
        from launchlib.client.starter import Starter

        return Starter(self)

    def _request(self, work: Work, **changes: Any) -> Request:
        from launchlib.jobstore import records
        from launchlib.planning.adoption import adopted
        from launchlib.planning.request import Caller, Request
        from launchlib.spec.role import to_roles

        version = ".".join(map(str, sys.version_info[:3]))
        try:
            caller = Caller(sys.executable, version, os.getcwd(), FrozenMap(jupyter.environment()))
        except FileNotFoundError:
            raise SpecError("this process's working folder has been deleted; change to another") from None
        own = {
            name: getattr(self, name)
            for name in ("hosts", "env", "backend", "via", "ssh", "transport", "policy", "elastic", "warm")
        }
        fields = {"job_id": records.new_job_id(), **own, **changes}
        return adopted(Request(caller=caller, roles=to_roles(work), **fields))


def _detect(elastic: Elastic | None) -> HostSet:
    try:
        return HostSet.detect()
    except SpecError:
        if elastic and elastic.etcd:  # The nodes find each other there, so none needs a list of them.
            return HostSet.local()
        raise


def _to_backend(given: object) -> Backend | Literal["auto"] | None:
    if given is None:
        return None
    if isinstance(given, Backend):
        return to_instance(given, repr(given))
    if not isinstance(given, str):
        raise SpecError(f"backend must be a name, a Backend instance, 'auto' or None, not {given!r}")
    return "auto" if given == "auto" else backends.get(given)


def _to_warm(given: object) -> bool | tuple[str, ...] | None:
    if given is None or isinstance(given, bool):
        return given
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names):
        raise SpecError(
            f"warm must be True, False, None or a list of modules such as ['transformers'], not {given!r}"
        )
    return names or True
