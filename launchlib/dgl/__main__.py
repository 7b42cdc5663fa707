"""``python -m launchlib.dgl``, with the flags of DGL's ``tools/launch.py``."""

from __future__ import annotations

import argparse
import shlex
import sys
from collections.abc import Sequence

import attrs

from launchlib import Plan, SpecError
from launchlib.cli import exit_code_of
from launchlib.dgl.compat import from_arguments
from launchlib.parsing import locate_interpreter


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if args.command is None and args.extra_envs and _is_command(args.extra_envs[-1]):
        args.command = args.extra_envs.pop()  # That flag takes every word after it.
    if rest or args.command is None:
        unknown = f"cannot place {shlex.join(rest)}; " if rest else ""
        parser.error(f"{unknown}give the command as one quoted argument, such as 'python3 train.py --lr 1'")

    def launch() -> int:
        job = from_arguments(args)
        if args.dry_run:
            print(_without_sweeper(job.plan(args.command)))
        else:
            job.run(args.command)
        return 0

    return exit_code_of(launch)


def _without_sweeper(plan: Plan) -> Plan:
    """Its command holds a whole program, which would bury the user's own on every host."""
    note = "A launch also runs a sweeper on each host, for the shared memory that killed servers leave."
    kept = tuple(process for process in plan.processes if process.role != "sweeper")
    return attrs.evolve(plan, processes=kept, notes=(*plan.notes, note))


def _is_command(text: str) -> bool:
    try:
        locate_interpreter(text)
    except SpecError:
        return False
    return True


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m launchlib.dgl", description="Launch a DistDGL job.")
    add = parser.add_argument
    add("command", nargs="?", help="what servers and trainers run, as one quoted argument")
    add("--workspace", required=True, help="the job's folder, here and on every host")
    add("--ip_config", required=True, help="the file of hosts, from the workspace")
    add("--part_config", required=True, help="the partitions' JSON file, from the workspace")
    add("--num_trainers", type=int, required=True, help="per host")
    add("--num_servers", type=int, required=True, help="per host")
    add("--num_samplers", type=int, default=0, help="per trainer (default: 0)")
    add("--num_omp_threads", type=int, help="per trainer (default: its share of half of the CPUs here)")
    add("--num_server_threads", type=int, default=1, help="per server (default: 1)")
    add("--graph_format", default="csc", help="csc (the default), csr, coo, or several joined by commas")
    add("--extra_envs", nargs="+", default=[], metavar="NAME=VALUE", help="for servers and trainers")
    add("--ssh_port", type=int, help="default: from the ssh configuration")
    add("--ssh_username", help="default: from the ssh configuration")
    add("--ssh_config", metavar="FILE", help="read this ssh configuration alone")
    add("--ssh_host_keys", choices=["strict", "accept-new", "off"], help="how to treat unknown hosts")
    add("--dry_run", action="store_true", help="print what would run, and touch no host")
    return parser


if __name__ == "__main__":
    sys.exit(main())
