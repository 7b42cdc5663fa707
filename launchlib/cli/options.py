"""The flags that describe a Launcher, shared by all commands that need one."""

from __future__ import annotations

import argparse
import os
import re
from typing import TYPE_CHECKING, Any, TypeAlias

from launchlib import (
    SSH,
    Elastic,
    EnvSpec,
    Etcd,
    Exec,
    HostSet,
    Launcher,
    Mpirun,
    Policy,
    Slurm,
    SpecError,
    Torchrun,
)

if TYPE_CHECKING:
    Subparsers: TypeAlias = argparse._SubParsersAction[argparse.ArgumentParser]

_PASSWORD_VARIABLE = "LAUNCHLIB_ETCD_PASSWORD"
_OF_SLURM = "nodes login gpus_per_node cpus_per_node memory time partition account options job_id requeues"
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    """A time such as ``90``, ``1.5m``, ``12h`` or ``7d``."""
    if found := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)([smhd]?)", text.strip().lower()):
        return float(found[1]) * _UNITS[found[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is not a time; write seconds such as 90, or 5m, 12h or 7d")


def add_launcher_options(parser: argparse.ArgumentParser) -> None:
    """Add the flags of ``launchlib run``, such as ``--hosts``, to your ``parser``, for ``launcher_from``."""

    def group(title: str) -> Any:
        return parser.add_argument_group(title).add_argument

    many: dict[str, Any] = {"action": "append", "default": []}
    time: dict[str, Any] = {"type": seconds, "metavar": "TIME"}

    add = group("hosts (by default a scheduler's allocation, else this machine)")
    add("-H", "--hosts", **many, help="such as 'gpu[01-04]:8,me@other:2'; the number is slots")
    add("--hostfile", metavar="FILE", help="an Open MPI, MPICH, DeepSpeed, Horovod, PBS or DGL host file")
    add("--hostfile-format", metavar="NAME", help="settles what the file leaves open, as in 'host 8'")
    add("--slots", type=int, metavar="N", help="ranks on each host (default: its GPUs, else 1)")
    add("--srun-options", metavar="TEXT", help="in a Slurm job, as in --srun-options='--network=job_vni'")

    add = group("nodes from Slurm's queue, in place of hosts (the values are as sbatch takes them)")
    add("--slurm-nodes", type=int, metavar="N", help="queue for so many, and give them back at the end")
    add("--slurm-login", metavar="HOST", help="reach Slurm over SSH (default: its commands are here)")
    add("--slurm-gpus-per-node", metavar="N", help="such as 8 or a100:8")
    add("--slurm-cpus-per-node", type=int, metavar="N", help="for all of a node's ranks together")
    add("--slurm-memory", metavar="SIZE", help="on each node, such as 64G")
    add("--slurm-time", metavar="LIMIT", help="such as 4:00:00; a plain number is minutes")
    add("--slurm-partition", metavar="NAME", help="the queue to wait in")
    add("--slurm-account", metavar="NAME", help="who pays")
    add("--slurm-requeues", type=int, metavar="N", help="of a detached job, at its time limit (default: 3)")
    add("--slurm-options", metavar="TEXT", help="for sbatch, as in --slurm-options='--qos=high --exclusive'")
    add("--slurm-job-id", metavar="ID", help="use the nodes of this job, and leave it running")

    add = group("engine and backend")
    add("--via", choices=["torchrun", "mpirun", "direct"], help="what starts the ranks (default: torchrun)")
    add("--mpirun", metavar="PROGRAM", help="mpirun's name or path on the hosts; implies --via mpirun")
    add("--mpirun-options", metavar="TEXT", help="as in --mpirun-options='--bind-to numa'")
    add("--torchrun-options", metavar="TEXT", help="as in --torchrun-options='--monitor-interval 1'")
    add("--backend", default="auto", metavar="NAME", help="auto, none, gloo, nccl, smddp, ucc or a plugin")
    add("--warm", action="store_true", default=None, help="fork ranks from a process that imported torch")
    add("--warm-import", **many, metavar="MODULE", help="import this before the fork too; implies --warm")

    add = group("environment")
    add("-e", "--env", **many, metavar="NAME=VALUE", help="set a variable; wins over --env-file")
    add("--env-file", **many, metavar="FILE", help="read variables from a dotenv file")
    add("--forward", **many, metavar="PATTERN", help="pass on variables of this shell, such as 'WANDB_*'")
    add("--secret", "--secrets", **many, metavar="PATTERN", help="as --forward, and never show the values")
    add("--unset", **many, metavar="PATTERN", help="remove variables")
    add("--prepend", **many, metavar="NAME=FOLDER", help="put a folder in front of a host's path variable")
    add("--cwd", metavar="FOLDER", help="the working folder on the hosts")
    add("--python", metavar="PATH", help="the interpreter on the hosts")
    add("--activate", metavar="TEXT", help="shell text to run first, such as 'conda activate train'")
    add("--sync", metavar="FOLDER", help="ship this local folder to the hosts, and run in the copy")
    add("--keep", **many, metavar="PATH", help="a folder or file in that copy, which the next job gets too")
    add("--uv", action="store_true", help="build the shipped project's locked environment, and run in it")
    add("--uv-options", metavar="TEXT", help="as in --uv-options='--extra cu128'; implies --uv")
    add("--container", metavar="TEXT", help="words that enter one, such as 'apptainer exec --nv image.sif'")

    add = group("SSH (by default as `ssh HOST` would log in)")
    add("--ssh-config", metavar="FILE", help="as ssh -F")
    add("--ssh-user", metavar="NAME", help="for hosts that name no user")
    add("--ssh-key", metavar="FILE", help="as ssh -i")
    add("--ssh-host-keys", choices=["strict", "accept-new", "off"], help="how host keys are checked")
    add("--ssh-timeout", **time, help="for logging in to one host (default: 30)")

    add = group("a program in place of SSH")
    add("--exec", metavar="TEXT", help="such as 'kubectl exec -i {host} --' or 'docker exec -i {host}'")
    add("--exec-timeout", **time, help="for reaching one host (default: 30)")

    add = group("policy (a TIME is seconds, or such as 5m, 12h, 7d)")
    add("--timeout", **time, help="for the whole job")
    add("--stall-timeout", **time, help="without output from any rank")
    add("--hang-timeout", **time, help="for a collective that waits; the error says for whom")
    add("--group-timeout", **time, help="for each collective, unless the script sets one (default: torch's)")
    add("--grace", **time, help="between SIGTERM and SIGKILL (default: 10)")
    add("--lease", **time, help="a host may be out of touch for so long (default: 30)")
    add("--join-timeout", **time, help="for the other hosts, where each runs this command (default: 900)")
    add("--restarts", type=int, metavar="N", help="how often a failed job starts again")

    add = group("elastic jobs")
    add("--elastic", metavar="MIN[:MAX]", help="run on so many nodes, as they come and go")
    add("--settle", **time, help="the nodes must stay the same for so long before the job grows (default: 5)")
    add("--wait", **time, help="for enough nodes (default: no limit)")
    add("--etcd", metavar="ENDPOINTS", help="nodes meet here, and each runs this same command")
    add("--job-id", metavar="ID", help="the same on every node, and new for every job")
    add("--address", help="how the other nodes reach this one")
    add("--etcd-ca", metavar="FILE", help="verify etcd with this certificate")
    add("--etcd-cert", metavar="FILE", help="a client certificate")
    add("--etcd-key", metavar="FILE", help="its private key")
    add("--etcd-user", metavar="NAME", help=f"log in, with the password in ${_PASSWORD_VARIABLE}")

    add = group("output")
    add("--log-dir", metavar="FOLDER", help="each job gets a folder in it")
    add("-q", "--quiet", action="store_true", help="keep the ranks' output in the logs only")


def launcher_from(args: argparse.Namespace) -> Launcher:
    """Return the Launcher that ``args`` describe, from a parser that went through ``add_launcher_options``.

    Raises SpecError for flags that are wrong or do not go together.
    """
    limits = ("timeout", "stall_timeout", "hang_timeout", "group_timeout", "join_timeout")
    policy = given_flags(args, *limits, "grace", "lease", "restarts")
    ssh = {"config_file": args.ssh_config, "user": args.ssh_user, "key": args.ssh_key}
    ssh.update(host_keys=args.ssh_host_keys, connect_timeout=args.ssh_timeout)
    return Launcher(
        _hosts(args),
        env=_env(args),
        backend=None if args.backend.lower() == "none" else args.backend,
        via=_via(args),
        ssh=SSH(**{name: value for name, value in ssh.items() if value is not None}),
        transport=_transport(args),
        policy=Policy(**policy),
        elastic=_elastic(args),
        warm=args.warm_import or args.warm,
        log_dir=args.log_dir,
        echo=not args.quiet,
    )


def given_flags(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def _require(args: argparse.Namespace, needed: str, *dependents: str) -> None:
    if getattr(args, needed) is None and (given := given_flags(args, *dependents)):
        raise SpecError(f"--{next(iter(given))} has no effect without --{needed}".replace("_", "-"))


def _hosts(args: argparse.Namespace) -> HostSet:
    _require(args, "hostfile", "hostfile_format")
    if asked := given_flags(args, *(f"slurm_{name}" for name in _OF_SLURM.split())):
        if args.hosts or args.hostfile is not None:
            raise SpecError("Slurm chooses the nodes, so leave out --hosts; the login host is --slurm-login")
        asked = {name.removeprefix("slurm_"): value for name, value in asked.items()}
        return HostSet.parse(Slurm(**asked, **given_flags(args, "slots", "srun_options")))
    if args.hostfile is not None and args.hosts:
        raise SpecError("give --hosts or --hostfile, not both")
    if args.hostfile is not None:
        hosts = HostSet.from_file(args.hostfile, args.hostfile_format)
    elif args.hosts:
        hosts = HostSet.parse(args.hosts)
    else:
        # With etcd a process answers for its own node, whatever a scheduler has allotted.
        hosts = HostSet.detect() if args.etcd is None else HostSet.local()
    hosts = hosts.with_srun_options(args.srun_options or ())
    return hosts if args.slots is None else hosts.with_slots(args.slots)


def _transport(args: argparse.Namespace) -> Exec | None:
    _require(args, "exec", "exec_timeout")
    limit = {} if args.exec_timeout is None else {"connect_timeout": args.exec_timeout}
    return None if args.exec is None else Exec(args.exec, **limit)


def _env(args: argparse.Namespace) -> EnvSpec:
    env = EnvSpec()
    for path in args.env_file:
        env |= EnvSpec.from_file(path)
    for name, folder in _assignments("--prepend", args.prepend):
        env |= EnvSpec(prepend={name: folder})
    return env | EnvSpec(
        dict(_assignments("--env", args.env)),
        forward=args.forward,
        secrets=args.secret,
        unset=args.unset,
        keep=args.keep,
        uv=args.uv_options or args.uv,
        **given_flags(args, "cwd", "python", "activate", "sync", "container"),
    )


def _assignments(flag: str, texts: list[str]) -> list[tuple[str, str]]:
    if not all("=" in text for text in texts):  # The text is not shown: it may be a secret.
        raise SpecError(f"{flag} takes NAME=VALUE; to pass on a variable of this shell, use --forward NAME")
    return [(name, value) for name, _, value in (text.partition("=") for text in texts)]


def _via(args: argparse.Namespace) -> Mpirun | Torchrun | str:
    for_mpirun = given_flags(args, "mpirun", "mpirun_options")
    via: str = args.via or ("mpirun" if for_mpirun else "torchrun")
    for engine, given in (("mpirun", for_mpirun), ("torchrun", given_flags(args, "torchrun_options"))):
        if given and via != engine:
            raise SpecError(f"--{next(iter(given))} is for --via {engine}, not {via}".replace("_", "-"))
    if via == "mpirun":
        return Mpirun(args.mpirun_options or (), program=args.mpirun or "mpirun")
    return Torchrun(args.torchrun_options or ()) if via == "torchrun" else via


def _elastic(args: argparse.Namespace) -> Elastic | None:
    _require(args, "elastic", "etcd", "settle", "wait")
    _require(args, "etcd", "job_id", "address", "etcd_ca", "etcd_cert", "etcd_key", "etcd_user")
    if args.elastic is None:
        return None
    return Elastic(args.elastic, etcd=_etcd(args), **given_flags(args, "job_id", "address", "settle", "wait"))


def _etcd(args: argparse.Namespace) -> Etcd | None:
    if args.etcd is None:
        return None
    if args.job_id is None:
        raise SpecError("--etcd needs --job-id, the same on every node and new for every job")
    password = None
    if args.etcd_user is not None:
        if ":" in args.etcd_user:  # etcdctl takes user:password, which anyone could read in ps.
            raise SpecError(f"--etcd-user takes the name alone; put the password in ${_PASSWORD_VARIABLE}")
        if not (password := os.environ.get(_PASSWORD_VARIABLE)):
            raise SpecError(f"--etcd-user needs the password in ${_PASSWORD_VARIABLE}")
    tls = {"ca": args.etcd_ca, "cert": args.etcd_cert, "key": args.etcd_key}
    return Etcd(args.etcd, **tls, user=args.etcd_user, password=password)
