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
    """Where and how to run. ``hosts=None`` detects them: a scheduler's allocation, else this machine.

    ``backend="auto"`` is nccl where every host has GPUs, else gloo; ``None`` means no process group.
    ``warm`` forks ranks from an interpreter that has imported torch, and any modules listed; ``None`` does so
    for functions only. Each job gets a folder under ``log_dir``. ``echo`` shows the output as it comes.
    ``transport`` reaches the hosts through a program, in place of SSH.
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
        """A copy with some arguments changed."""
        return attrs.evolve(self, **changes)

    def plan(self, command: Work) -> Plan:
        """What would run. No host is touched, so what only the hosts can tell is assumed."""
        from launchlib.planning import planner

        return planner.preview(self._request(command, job_id="plan"))

    def run(self, command: Runnable, *, check: bool = True, name: str | None = None) -> Result:
        """Run a command, or a function of no arguments, on every rank. With ``check``, raises JobFailed."""
        return self._starter().run(command, check=check, name=name)

    def start(self, command: Runnable, *, detach: bool = False, name: str | None = None) -> Job:
        """As ``run``, but return once the job is launched. With ``detach`` it outlives this process."""
        return self._starter().start(command, detach=detach, name=name)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Run a function on every rank, with the process group ready, and return its values by rank."""
        return self._starter().call(fn, *args, **kwargs)

    def connect(self) -> Cluster:
        """Stay connected to the hosts, so that later jobs start at once."""
        from launchlib.client.cluster import Cluster

        return Cluster(self)

    def session(self) -> Session:
        """Start ranks that keep their state between calls."""
        from launchlib.client.session import Session

        return Session(self)

    def check(self, command: Work | None = None, *, timeout: float = 120) -> Report:
        """Examine every host, then run one all_reduce. A bad host is reported, and raises nothing.

        With a ``command``, see too that the hosts have its program or script; it is not run.
        ``timeout`` is the seconds allowed for examining a host, and again for the all_reduce.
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
