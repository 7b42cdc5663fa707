"""The command lines of torchrun and mpirun."""

from __future__ import annotations

import posixpath
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

import attrs

from launchlib.planning import script
from launchlib.planning.process import Process
from launchlib.planning.program import BASH, Program
from launchlib.spec.command import python_call
from launchlib.spec.facts import HostFacts, Mpi
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.options import MCA_OPTIONS, Option, local_ranks_filter, read_options
from launchlib.spec.via import Mpirun, Torchrun

RANK_VARIABLES = {"openmpi": "OMPI_COMM_WORLD_RANK", "mpich": "PMI_RANK"}
# Open MPI's ways to choose each thing: options, and parameters.
_PLACING = ("rankfile", "rf", "cpu-set", "cpu-list", "cpus-per-proc", "cpus-per-rank")
_BINDING = (
    *_PLACING,
    "bind-to",
    "bindto",
    "bind-to-core",
    "bind-to-socket",
    "hwloc_base_binding_policy",
    "hwloc_default_binding_policy",
)
_MAPPING = ("rankfile", "rf", "map-by", "mapby", "rmaps_base_mapping_policy", "rmaps_default_mapping_policy")
_CONTROL_NETWORK = ("oob_tcp_if_include", "oob_tcp_if_exclude", "prte_if_include", "prte_if_exclude")
_DATA_NETWORK = ("btl_tcp_if_include", "btl_tcp_if_exclude")
# How mpirun starts its daemons: Open MPI's parameters, and Hydra's options.
_DAEMON_PARAMETERS = (
    "plm_rsh_agent",
    "plm_ssh_agent",
    "plm_rsh_no_tree_spawn",
    "plm_ssh_no_tree_spawn",
)
_DAEMON_OPTIONS = ("launcher", "launcher-exec", "bootstrap", "bootstrap-exec")


def with_direct(process: Process) -> Process:
    if process.shell is None:
        return attrs.evolve(process, argv=process.program)
    # By hand, too, the text runs once and only the training command once per rank.
    starts = [
        f'{" ".join(script.assignments(process.variables_of(rank)))} "$@" & pids="$pids $!"'
        for rank in process.ranks
    ]
    fan_out = shlex.join(["sh", "-c", "; ".join([*starts, script.WAIT_FOR_ALL, 'exit "$failed"']), "ranks"])
    return attrs.evolve(process, argv=(*BASH, f"{process.shell[0]}{fan_out} {process.shell[1]}"))


def with_torchrun(process: Process, program: Program, via: Torchrun, nodes: int) -> Process:
    env = process.env
    # Underscores, because every release of torch knows that spelling.
    flags = (
        *("-m", "torch.distributed.run", f"--nproc_per_node={len(process.ranks)}", f"--nnodes={nodes}"),
        f"--node_rank={env['NODE_RANK']}",
        f"--master_addr={env['MASTER_ADDR']}",
        f"--master_port={env['MASTER_PORT']}",
        *via.options,
    )
    own_variables = script.rank_variables(process)
    wrapper: tuple[str, ...] = (
        ("sh", "-c", "\n".join([*own_variables, 'exec "$@"']), "rank") if own_variables else ()
    )
    call = python_call(process.program)
    argv: tuple[str, ...]
    if process.shell:
        words = shlex.join([*flags, "--no-python", "--", *_literal(wrapper)])
        argv = (*BASH, f"{process.shell[0]}{program.python} {words} {process.shell[1]}")
    elif call and not wrapper and not call.options and call.kind != "code" and call.args[:1] != ("--",):
        module = ("-m",) if call.kind == "module" else ()
        argv = (program.python, *flags, *module, "--", *_literal((call.target, *call.args)))
    else:
        first, *rest = [*wrapper, *process.program]
        argv = (program.python, *flags, "--no-python", "--", first, *_literal(rest))
    return attrs.evolve(process, argv=argv, engine=(program.python, *flags))


def added_variables(process: Process, rank: int) -> dict[str, str]:
    """What a rank gets over its engine's variables. torchrun may have been told to hide the local rank."""
    variables = process.variables_of(rank)
    if process.via == "torchrun" and variables["LOCAL_RANK"] == str(rank - process.ranks.start):
        del variables["LOCAL_RANK"]
    return variables


def unechoed_ranks(processes: Iterable[Process]) -> set[tuple[str, int | None]]:
    """By role and rank. torchrun cannot apply its own filter, since it sees only the stand-ins."""
    return {
        (process.role, rank)
        for process in processes
        if process.via == "torchrun" and (shown := local_ranks_filter(process.engine))
        for local_rank, rank in enumerate(process.ranks)
        if local_rank not in shown
    }


def _literal(words: Sequence[str]) -> list[str]:
    """torchrun fills in ``${local_rank}`` and turns ``$$`` into ``$``."""
    return [word.replace("$", "$$") for word in words]


def assumed_mpi(via: Mpirun) -> Mpi:
    is_mpich = any(hint in via.program for hint in ("mpich", "hydra"))
    return Mpi(via.program, "mpich" if is_mpich else "openmpi", "4")


def with_mpirun(
    processes: Sequence[Process],
    program: Program,
    leader: HostFacts,
    options: Sequence[str],
    subnets: Sequence[str],
) -> list[Process]:
    """Only the first host runs mpirun. ``options`` are the backend's and the user's."""
    assert leader.mpi
    options = _without_daemon_settings(options)
    parsed = read_options(options)
    if exported := _exported(parsed):  # Else a host's own value, or a default of ours, would win.
        processes = [attrs.evolve(p, env=FrozenMap({**p.env, **exported})) for p in processes]
    first, mpi = processes[0], leader.mpi
    names = ["localhost"] if len(processes) == 1 else [process.address for process in processes]
    hosts = ",".join(f"{name}:{len(p.ranks)}" for name, p in zip(names, processes, strict=True))
    total = str(processes[-1].ranks.stop)
    passed_on = list(dict.fromkeys([*first.secrets, *program.assigned]))
    chosen = _chosen(parsed, [*leader.variables, *first.env])
    if mpi.flavor == "mpich":
        flags = ["-n", total, "-hosts", hosts, "-launcher", "ssh"]
        if mpi.is_intel:  # It knows no HOST:SLOTS, and joins the ranks of a host that is named repeatedly.
            hosts = ",".join(name for name, p in zip(names, processes, strict=True) for _ in p.ranks)
            flags = ["-n", total, "-hosts", hosts, "-ppn", "1", "-launcher", "ssh"]
        flags += ["-localhost", first.address] if len(processes) > 1 else []
        by_hand = ["-genvlist", ",".join(passed_on)] if passed_on else ["-genvnone"]
    else:
        flags = ["-np", total, "--host", hosts, "--allow-run-as-root"]
        flags += _unless(chosen, _BINDING, "--bind-to", "none")
        flags += _unless(chosen, _MAPPING, "--map-by", "slot")
        flags += _open_mpi_network(mpi, chosen, ",".join(subnets)) if len(processes) > 1 else []
        by_hand = [word for name in passed_on for word in ("-x", name)]
    engine = (mpi.path, *flags, *options)
    words = (*engine, *by_hand, "bash", "-c", _rank_script(processes, RANK_VARIABLES[mpi.flavor]), "rank")
    argv = (*BASH, f"{first.shell[0]}{shlex.join(words)} {first.shell[1]}") if first.shell else words
    # Only stand-ins start in that folder, and the first host's own may be missing on the others.
    launched = (*engine, *(["-genvnone"] if mpi.flavor == "mpich" else []), "-wdir", "/")
    return [attrs.evolve(first, argv=argv, engine=launched), *processes[1:]]


def _without_daemon_settings(words: Sequence[str]) -> list[str]:
    """Lines that people copy have them. The agents start the daemons, and mpirun refuses a second setting."""
    kept, rest = [], list(words)
    while rest:
        name = rest[0].lstrip("-") if rest[0].startswith("-") else None
        if name in MCA_OPTIONS and "".join(rest[1:2]) in _DAEMON_PARAMETERS:
            del rest[:3]
        elif name in _DAEMON_OPTIONS:
            del rest[:2]
        else:
            kept.append(rest.pop(0))
    return kept


def _exported(options: Sequence[Option]) -> dict[str, str]:
    """The variables that ``-x NAME=VALUE``, ``--mca NAME VALUE`` and MPICH's ``-genv NAME VALUE`` set."""
    exported = {}
    for option in options:
        name, equals, value = "=".join(option.values[:2]).partition("=")
        if equals and name.isidentifier() and option.name in ("x", "genv", "env"):
            exported[name] = value
        elif equals and name.isidentifier() and option.name in ("mca", "gmca", "omca", "gomca"):
            exported[f"OMPI_MCA_{name}"] = value
    return exported


def _chosen(options: Sequence[Option], variables: Iterable[str]) -> set[str]:
    """The names of the options and the parameters that are set already."""
    chosen = {name.partition("_MCA_")[2] for name in variables if name.startswith(("OMPI_", "PRTE_"))}
    for option in filter(lambda option: option.values or option.name not in MCA_OPTIONS, options):
        name = option.values[0] if option.name in MCA_OPTIONS else option.name
        chosen.add(name)
        qualifiers = "".join(option.values[-1:]).upper().replace(",", ":").split(":")
        if name in _MAPPING and any(word.startswith(("PE=", "PE-LIST=", "RANKFILE")) for word in qualifiers):
            chosen.add("bind-to")  # Such a mapping binds.
    return chosen


def remote_shell_option(mpi: Mpi) -> list[str]:
    """The option whose value is the program that mpirun takes for ssh."""
    if mpi.flavor == "mpich":
        return ["-launcher-exec"]
    return ["--prtemca", "plm_ssh_agent"] if mpi.major >= 5 else ["--mca", "plm_rsh_agent"]


def _open_mpi_network(mpi: Mpi, chosen: Collection[str], subnets: str) -> list[str]:
    # Subnets, because interface names differ between hosts and these options reach them all.
    option, launcher, control = (
        ("--prtemca", "ssh", "prte") if mpi.major >= 5 else ("--mca", "rsh", "oob_tcp")
    )
    flags = [option, f"plm_{launcher}_no_tree_spawn", "1"]
    if subnets:
        flags += _unless(chosen, _CONTROL_NETWORK, option, f"{control}_if_include", subnets)
        flags += _unless(chosen, _DATA_NETWORK, "--mca", "btl_tcp_if_include", subnets)
    return flags


def _unless(chosen: Collection[str], ways: Sequence[str], *flags: str) -> list[str]:
    """The user's own choice wins, and Open MPI refuses a setting that is made twice."""
    return [] if any(way in chosen for way in ways) else list(flags)


def _rank_script(processes: Sequence[Process], rank_variable: str) -> str:
    """What the agents do for each rank in a launch: its host's settings, and torchrun's variables."""
    lines = [f"export RANK=${rank_variable}"]
    for index, process in enumerate(processes):
        lines.append(f"{'elif' if index else 'if'} [ $RANK -lt {process.ranks.stop} ]; then")
        if index:  # The first host's ranks inherit all of this from mpirun.
            lines += script.setup(process, change_folder=process.shell is None)
        lines += [f"export LOCAL_RANK=$((RANK - {process.ranks.start}))", *script.rank_variables(process)]
        # Inside the script, where mpirun cannot take a lone ":" for the start of another program.
        lines.append('exec "$@"' if process.shell else f"exec {shlex.join(process.program)}")
    return "\n".join([*lines, "fi"])


def mpi_variables(mpi: Mpi, interface: str | None) -> Mapping[str, str]:
    # mpi4py loads the first MPI that it finds; under another one's mpirun each rank is alone in its world.
    variables = {"MPI4PY_LIBMPI": mpi.library} if mpi.library else {}
    if mpi.is_intel:
        variables["I_MPI_HYDRA_BRANCH_COUNT"] = "0"  # Or from 17 hosts on, daemons would start daemons.
        # Its mpirun sets this on the first host only. The folders are pip's and conda's, then oneAPI's.
        prefix = posixpath.dirname(posixpath.dirname(mpi.path))
        folders = ("lib/libfabric", "opt/mpi/libfabric/lib/prov", "libfabric/lib/prov")
        variables["FI_PROVIDER_PATH"] = ":".join(f"{prefix}/{folder}" for folder in folders)
    if interface and mpi.flavor == "mpich":
        names = ("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE")
        variables.update(dict.fromkeys(names, interface))
    return variables
