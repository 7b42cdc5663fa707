"""``run`` and ``plan``."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from typing import TYPE_CHECKING

from launchlib import SpecError
from launchlib.cli.options import add_launcher_options, launcher_from
from launchlib.cli.signals import forwarding_to

if TYPE_CHECKING:
    from launchlib.cli.options import Subparsers

_COMMAND = "what one rank runs, after all of launchlib's flags; a single quoted argument is shell text"


def add_commands(subparsers: Subparsers) -> None:
    run = _add_parser(subparsers, "run", "run a command on every rank")
    run.add_argument("-d", "--detach", action="store_true", help="print the job's id and leave it running")
    run.set_defaults(handler=_run)

    plan = _add_parser(subparsers, "plan", "print what would run, and touch no host")
    plan.add_argument("--json", action="store_true", help="print data in place of shell text")
    plan.set_defaults(handler=_plan)


def command_from(args: argparse.Namespace) -> str | list[str]:
    words: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise SpecError(
            "there is no command; write one after the flags, as in: launchlib run python train.py"
        )
    return words[0] if len(words) == 1 else words


def _add_parser(subparsers: Subparsers, name: str, summary: str) -> argparse.ArgumentParser:
    usage = "%(prog)s [FLAGS] COMMAND [ARGUMENTS]"
    parser = subparsers.add_parser(name, help=summary, description=summary, usage=usage)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=_COMMAND)
    add_launcher_options(parser)
    return parser


def _run(args: argparse.Namespace) -> int:
    with launcher_from(args).start(command_from(args), detach=args.detach) as job:
        if args.detach:
            print(job.id)
            return 0
        try:
            with forwarding_to(job):
                result = job.wait()
        except KeyboardInterrupt:
            with contextlib.suppress(OSError):
                print(f"[launchlib] stopping job {job.id}; its logs are in {job.log_dir}", file=sys.stderr)
            raise
    return result.returncode


def _plan(args: argparse.Namespace) -> int:
    plan = launcher_from(args).plan(command_from(args))
    print(json.dumps(plan.to_dict(), indent=2) if args.json else plan)
    return 0
