"""The functions of DGL's ``tools/launch.py``, for tools that import them."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from launchlib import SSH, Host, Launcher, Process, SpecError
from launchlib.dgl import variables
from launchlib.dgl.job import DistDGL
from launchlib.parsing import locate_interpreter, read_dgl

_SHOWN_PORT = 1234
_SETTINGS = (
    *("ip_config", "part_config", "graph_format"),
    *("num_trainers", "num_servers", "num_samplers", "num_server_threads"),
)
_SSH_SETTINGS = ("ssh_username", "ssh_port", "ssh_config", "ssh_host_keys")


def wrap_udf_in_torch_dist_launcher(
    udf_command: str, num_trainers: int, num_nodes: int, node_rank: int, master_addr: str, master_port: int
) -> str:
    """Return the shell text ``udf_command`` with torchrun put into its training command.

    That starts ``num_trainers`` ranks on the node ``node_rank`` of ``num_nodes``, which meet at
    ``master_addr`` and ``master_port``.
    """
    if not (isinstance(num_nodes, int) and isinstance(node_rank, int) and 0 <= node_rank < num_nodes):
        raise SpecError(f"node_rank must be from 0 to num_nodes - 1; got {node_rank!r} and {num_nodes!r}")
    hosts = [Host(f"node{index}", num_trainers) for index in range(num_nodes)]
    launcher = Launcher(hosts, env={"MASTER_ADDR": master_addr, "MASTER_PORT": master_port}, backend=None)
    return _with_torchrun(udf_command, launcher.plan("python train.py").processes[node_rank])


def wrap_cmd_with_local_envvars(cmd: str, env_vars: str) -> str:
    """Return shell text that runs ``cmd`` in a subshell that exports ``env_vars``. Neither is quoted."""
    return f"(export {env_vars}; {cmd})"


def construct_dgl_server_env_vars(
    num_samplers: int,
    num_server_threads: int,
    tot_num_clients: int,
    part_config: str,
    ip_config: str,
    num_servers: int,
    graph_format: str,
    pythonpath: str | None = "",
) -> str:
    """Return a graph server's variables as shell assignments, each followed by a space.

    ``tot_num_clients`` counts all trainers and samplers, and ``pythonpath`` is left out if it is empty.
    ``num_samplers``, ``num_server_threads``, ``part_config``, ``ip_config``, ``num_servers`` and
    ``graph_format`` are as for ``DistDGL``.
    """
    both = variables.for_both(tot_num_clients, part_config, ip_config, num_servers, graph_format)
    own = variables.for_servers(both, num_samplers, num_server_threads)
    return _assignments(own | variables.python_path(pythonpath))


def construct_dgl_client_env_vars(
    num_samplers: int,
    tot_num_clients: int,
    part_config: str,
    ip_config: str,
    num_servers: int,
    graph_format: str,
    num_omp_threads: int | str,
    group_id: int,
    pythonpath: str | None = "",
) -> str:
    """Return a trainer's variables as shell assignments, each followed by a space.

    ``tot_num_clients`` counts all trainers and samplers, ``group_id`` becomes ``DGL_GROUP_ID``, and
    ``pythonpath`` is left out if it is empty. ``num_samplers``, ``part_config``, ``ip_config``,
    ``num_servers``, ``graph_format`` and ``num_omp_threads`` are as for ``DistDGL``.
    """
    both = variables.for_both(tot_num_clients, part_config, ip_config, num_servers, graph_format)
    own = variables.for_trainers(both, num_samplers, num_omp_threads, group_id)
    return _assignments(own | variables.python_path(pythonpath))


def submit_jobs(args: Any, udf_command: str, dry_run: bool = False) -> tuple[list[str], list[str]] | None:
    """Run ``udf_command`` as the job that ``args``, the parsed flags of DGL's launcher, describe.

    Raises JobFailed if it fails. A ``dry_run`` starts nothing, and returns two lists of shell text: the
    clients' and the servers'.
    """
    job = from_arguments(args)
    if not dry_run:
        job.run(udf_command)
        return None
    print("This is a dry run: nothing is started.")
    extra, launcher = job.launcher.env.vars, job.launcher
    job = attrs.evolve(job, launcher=launcher.replace(env={"MASTER_PORT": _SHOWN_PORT, **extra}))
    server, trainer, _ = job.roles(udf_command)

    def text(command: str, assignments: str) -> str:
        inner = wrap_cmd_with_local_envvars(command, assignments)
        outer = wrap_cmd_with_local_envvars(inner, _assignments(extra)[:-1]) if extra else inner
        return f"cd {_folder(job.workspace)}; {outer}"

    processes = job.plan(udf_command).processes
    clients = [
        text(_with_torchrun(udf_command, process), _assignments(trainer.env.vars))
        for process in processes
        if process.role == trainer.name
    ]
    servers = [
        text(udf_command, f"{_assignments(server.env.vars)} {_assignments(own)[:-1]}")
        for process in processes
        if process.role == server.name
        for own in process.rank_env
    ]
    return clients, servers


def from_arguments(args: Any) -> DistDGL:
    """The job that an object with the attributes of DGL's flags describes."""
    # DGL's launcher lets its own variable beat the flag.
    threads = os.environ.get("OMP_NUM_THREADS", "").strip()
    job = DistDGL(
        args.workspace,
        num_omp_threads=int(threads) if threads.isdecimal() else args.num_omp_threads,
        **{name: getattr(args, name) for name in _SETTINGS},
    )
    nodes = read_dgl(os.path.join(job.workspace, job.ip_config))
    user, port, config, host_keys = (getattr(args, name, None) for name in _SSH_SETTINGS)
    launcher = Launcher(
        [Host(name, user=user or None, port=port) for name, _ in nodes],
        env=_extra_variables(args.extra_envs or ()),
        backend=None,
        ssh=SSH(config_file=config, host_keys=host_keys),
    )
    return attrs.evolve(job, launcher=launcher)


def _extra_variables(items: Iterable[str]) -> dict[str, str]:
    pairs = [item.partition("=") for item in items]
    for number, (_, equals, _) in enumerate(pairs, 1):
        if not equals:
            raise SpecError(f"item {number} of extra_envs has no '='; write NAME=value")
    return {name: value for name, _, value in pairs}


def _with_torchrun(text: str, process: Process) -> str:
    python = locate_interpreter(text)
    torchrun = shlex.join(process.engine[1:])
    if python.has_options:
        # torchrun would take the interpreter's options for its own.
        torchrun += f" --no-python {text[python.start : python.end]}"
    return f"{text[: python.end]} {torchrun}{text[python.end :]}"


def _assignments(given: Mapping[str, object]) -> str:
    return "".join(f"{name}={shlex.quote(str(value))} " for name, value in given.items())


def _folder(path: str) -> str:
    """Quoted, but for a leading ``~/``, which the host expands."""
    if path == "~" or path.startswith("~/"):
        return path[:2] + (shlex.quote(path[2:]) if path[2:] else "")
    return shlex.quote(path)
