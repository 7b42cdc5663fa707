"""A DistDGL job as roles."""

from __future__ import annotations

import ipaddress
import json
import os
from collections.abc import Sequence
from importlib import resources
from typing import Any

import attrs

from launchlib import EnvSpec, Host, HostError, HostSet, Job, JobInfo, Launcher, Plan, Result, Role, SpecError
from launchlib.dgl import variables
from launchlib.parsing import read_dgl, read_text

Command = str | Sequence[str]
_SERVER_PORT = 30050
_FORMATS = {"coo", "csc", "csr"}


def _to_path(given: str | os.PathLike[str]) -> str:
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise SpecError(f"workspace, ip_config and part_config must be paths, not {given!r}")
    return os.fspath(given)


@attrs.frozen
class DistDGL:
    """A DistDGL job, with graph servers and trainers on each host. ``run(command)`` launches it.

    Args:
        workspace: The job's folder, here and on every host. The two files are named from it.
        ip_config: The file that lists the hosts' addresses, one for each partition.
        part_config: The JSON file that ``partition_graph`` wrote.
        num_trainers, num_servers: On each host.
        num_samplers: For each trainer.
        num_omp_threads: For each trainer. None divides half of this machine's CPUs among them.
        num_server_threads: For each server.
        graph_format: ``"csc"``, ``"csr"``, ``"coo"``, or several joined by commas.
        launcher: Gives SSH, environment, policy and logs. One of its hosts that has a name or an ``address``
            from ``ip_config`` says how to log in there.
    """

    workspace: str = attrs.field(converter=_to_path)
    ip_config: str = attrs.field(kw_only=True, converter=_to_path)
    part_config: str = attrs.field(kw_only=True, converter=_to_path)
    num_trainers: int = attrs.field(default=1, kw_only=True)
    num_servers: int = attrs.field(default=1, kw_only=True)
    num_samplers: int = attrs.field(default=0, kw_only=True)
    num_omp_threads: int | None = attrs.field(default=None, kw_only=True)
    num_server_threads: int = attrs.field(default=1, kw_only=True)
    graph_format: str = attrs.field(default="csc", kw_only=True)
    launcher: Launcher = attrs.field(factory=lambda: Launcher("localhost", backend=None), kw_only=True)

    def __attrs_post_init__(self) -> None:
        for name in ("num_trainers", "num_servers", "num_samplers", "num_omp_threads", "num_server_threads"):
            value, least = getattr(self, name), 0 if name == "num_samplers" else 1
            if (type(value) is not int or value < least) and (name, value) != ("num_omp_threads", None):
                raise SpecError(f"{name} must be a whole number, {least} or more; got {value!r}")
        if not _FORMATS.issuperset(name.strip() for name in str(self.graph_format).split(",")):
            raise SpecError(
                f"graph_format must be csc, csr, coo or several joined by commas, not {self.graph_format!r}"
            )
        if not isinstance(self.launcher, Launcher):
            raise SpecError(f"launcher must be a Launcher, not {type(self.launcher).__name__}")
        if self.launcher.elastic:
            raise SpecError("each DGL host serves its own partition, so hosts cannot change; drop elastic")
        if self.launcher.hosts.share and len(self.launcher.hosts) > 1:
            raise SpecError(
                "every host runs this program, so each would launch the whole DGL job; "
                "run it on one host, with a launcher whose hosts have no share"
            )

    def roles(self, command: Command) -> list[Role]:
        """Return the servers and trainers, which both run ``command``, and a sweeper of shared memory."""
        clients = self.num_trainers * (1 + self.num_samplers) * len(self._nodes())
        both = variables.for_both(
            clients, self.part_config, self.ip_config, self.num_servers, self.graph_format
        )
        threads = self.num_omp_threads or max(1, (os.cpu_count() or 1) // 2 // self.num_trainers)
        path = variables.python_path(os.environ.get("PYTHONPATH"))
        server = variables.for_servers(both, self.num_samplers, self.num_server_threads) | path
        trainer = variables.for_trainers(both, self.num_samplers, threads) | path
        return [
            Role(
                "server",
                command,
                per_host=self.num_servers,
                env=server,
                service=True,
                rank_env=variables.server_id,
            ),
            Role("trainer", command, per_host=self.num_trainers, env=trainer),
            Role("sweeper", _on_host("sweeper.py", str(self._parts().get("graph_name", ""))), service=True),
        ]

    def plan(self, command: Command) -> Plan:
        """Return the ``Plan`` of what ``run(command)`` would start. It reads the two files, but no host."""
        return self._launcher().plan(self.roles(command))

    def check(self) -> None:
        """Raises HostError if a host lacks one of the two files, or its servers could not listen."""
        nodes = self._nodes()
        for name, _ in nodes:
            try:
                ipaddress.IPv4Address(name)
            except ValueError:
                raise SpecError(
                    f"{self.ip_config} lists {name}, but DGL's servers and clients take IPv4 addresses only; "
                    "write the host's address"
                ) from None
        question = [self.ip_config, self.part_config, self.num_servers, nodes, _SERVER_PORT]
        probe = Role("dgl-check", _on_host("probe.py", json.dumps(question)), per_host=1, via="direct")
        launcher = self._launcher().replace(backend=None, warm=None, echo=False)
        result = launcher.run(probe)
        found = {host: result.stdout(rank).strip() for rank, host in enumerate(launcher.hosts.names)}
        record = JobInfo.find(result.log_dir)
        record.remove_copies()
        record.remove_logs()
        if any(found.values()):
            raise HostError({host: why for host, why in found.items() if why})

    def start(self, command: Command, *, detach: bool = False) -> Job:
        """Check the hosts, start ``command`` as servers and trainers, and return the ``Job``.

        With ``detach`` it outlives this process.
        """
        roles = self.roles(command)
        self.check()
        return self._launcher().start(roles, detach=detach)

    def run(self, command: Command, *, check: bool = True) -> Result:
        """Check the hosts, run ``command`` as servers and trainers, and return the ``Result``.

        With ``check``, a job that fails raises JobFailed.
        """
        with self.start(command) as job:
            return job.wait(check=check)

    def _launcher(self) -> Launcher:
        given = self.launcher.hosts
        known = {key: host for host in given for key in (host.name, host.address)}
        hosts = [attrs.evolve(known.get(name) or Host(name), address=name) for name, _ in self._nodes()]
        is_allotted = given.srun and all(host.name in given.names for host in hosts)
        return self.launcher.replace(
            hosts=attrs.evolve(given, hosts=hosts) if is_allotted else HostSet(hosts),
            # Without DGLBACKEND, a host's first processes race to write DGL's settings file.
            env={"DGLBACKEND": "pytorch"} | self.launcher.env | EnvSpec(cwd=self.workspace),
        )

    def _nodes(self) -> list[tuple[str, int]]:
        """Each host's address and first server port, by partition."""
        path = os.path.join(self.workspace, self.ip_config)
        nodes = [(name, port or _SERVER_PORT) for name, port in read_dgl(path)]
        names = [name for name, _ in nodes]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise SpecError(
                f"{path} lists {twice} twice; DGL tells hosts apart by address, so list each once"
            )
        if (highest := max(port for _, port in nodes)) + self.num_servers > 65536:
            raise SpecError(f"{path}: {self.num_servers} servers from port {highest} go past 65535; lower it")
        if (parts := self._parts()["num_parts"]) != len(nodes):
            raise SpecError(
                f"num_parts is {parts} in {self.part_config}, but {path} lists {len(nodes)} host(s); "
                "DGL needs one host for each partition. Partition the graph again, or change the hosts"
            )
        return nodes

    def _parts(self) -> dict[str, Any]:
        path = os.path.join(self.workspace, self.part_config)
        remedy = "name the file that partition_graph wrote"
        text = read_text(path, "part_config")
        try:
            config = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise SpecError(f"{path} is not JSON ({error}); {remedy}") from None
        if not (isinstance(config, dict) and type(config.get("num_parts")) is int):
            raise SpecError(f"{path} has no whole number in num_parts; {remedy}")
        return config


def _on_host(name: str, argument: str) -> list[str]:
    """The command that runs one of this package's files on a host that lacks launchlib."""
    return ["python", "-I", "-S", "-c", resources.files(__package__).joinpath(name).read_text(), argument]
