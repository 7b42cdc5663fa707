"""``run``, ``restart``, ``plan`` and ``check``."""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launchlib import HostSet, Job, JobInfo, SpecError
from launchlib.cli import rerun
from launchlib.cli.options import add_launcher_options, launcher_from
from launchlib.cli.signals import forwarding_to
from launchlib.cli.streams import drop_unwritable_output, say

if TYPE_CHECKING:
    from launchlib.cli.options import Subparsers

_ASSIGNMENT = re.compile(r"[A-Za-z_][A-Za-z0-9_]*=")
_COMMAND = "what one rank runs, after all of launchlib's flags; a single quoted argument is shell text"


def add_commands(subparsers: Subparsers) -> None:
    run = _add_parser(subparsers, "run", "run a command on every rank")
    run.add_argument("-d", "--detach", action="store_true", help="print the job's id and leave it running")
    run.add_argument("--name", help="what ls shows, and what the other commands take in place of the id")
    run.set_defaults(handler=_run)

    summary = "stop a job if it runs, and run the same `launchlib run` again"
    restart = subparsers.add_parser("restart", help=summary, description=summary)
    restart.add_argument("job", metavar="JOB", help="an id, its start or end, a name, or a job's folder")
    restart.add_argument("-d", "--detach", action="store_true", help="even if the job was not detached")
    restart.set_defaults(handler=lambda args: _restart(args, vars(run.parse_args([]))))

    plan = _add_parser(subparsers, "plan", "print what would run, and touch no host")
    plan.add_argument("--json", action="store_true", help="print data in place of shell text")
    plan.set_defaults(handler=_plan)

    check = _add_parser(subparsers, "check", "examine the hosts, and run one all_reduce", is_optional=True)
    check.add_argument("--json", action="store_true", help="print data in place of a table")
    check.set_defaults(handler=_check)


def _add_parser(
    subparsers: Subparsers, name: str, summary: str, is_optional: bool = False
) -> argparse.ArgumentParser:
    usage = "%(prog)s [FLAGS] " + ("[COMMAND [ARGUMENTS]]" if is_optional else "COMMAND [ARGUMENTS]")
    parser = subparsers.add_parser(name, help=summary, description=summary, usage=usage)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help=_COMMAND)
    add_launcher_options(parser)
    return parser


def _command(args: argparse.Namespace) -> str | list[str]:
    words: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not words:
        raise SpecError("there is no command; write one after the flags: launchlib run python train.py")
    if len(words) == 1:
        return words[0]
    # Only text can set variables, as in `launchlib run SEED=1 python train.py`.
    setters = [word.split("=", 1) for word in itertools.takewhile(_ASSIGNMENT.match, words)]
    if not setters:
        return words
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in setters)
    return f"{variables} {shlex.join(words[len(setters) :])}"


def _run(args: argparse.Namespace) -> int:
    launcher, command = launcher_from(args), _command(args)
    if args.detach:
        _require_that_the_hosts_stay(launcher.hosts)
        # A script takes the id from stdout, so the ranks' first output must not land there.
        with contextlib.redirect_stdout(sys.stderr):
            job = launcher.start(command, detach=True, name=args.name)
            rerun.save(args, launcher.env, job.log_dir)
            job.close()
        print(job.id)
        return 0
    with launcher.start(command, name=args.name) as job:
        rerun.save(args, launcher.env, job.log_dir)
        try:
            with forwarding_to(job):
                job.wait()
        except KeyboardInterrupt:
            say(f"stopping job {job.id}; its logs are in {job.log_dir}")
            raise
    drop_unwritable_output()  # The exit code is the job's, also if nobody read its output to the end.
    return 0


def _restart(args: argparse.Namespace, defaults: dict[str, Any]) -> int:
    old = JobInfo.find(args.job)
    flags, folder = rerun.load(old, defaults)
    flags.detach |= args.detach
    here = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
    try:
        os.chdir(folder)
        launcher = launcher_from(flags)
        launcher.plan(_command(flags))  # What can be refused is, while the old job still runs.
        if not old.has_ended:
            with Job.attach(old.log_dir) as job:
                say(f"job {job.id} {job.stop().state}")
        if launcher.env.sync and not launcher.env.keep:
            say(f"without --keep the job starts in a fresh copy; `launchlib download {old.id}` has the last")
        return _run(flags)
    finally:
        os.fchdir(here)
        os.close(here)


def _require_that_the_hosts_stay(hosts: HostSet) -> None:
    """Slurm ends an allocation or a step, with all that runs in it, when the command that it started ends."""
    if hosts.slurm:  # Those are of another allocation.
        return
    if "SLURM_JOB_ID" in os.environ and (hosts.srun or hosts.share or all(host.is_local for host in hosts)):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{os.getppid()}/comm").read_bytes().startswith((b"salloc", b"slurmstepd")):
                raise SpecError(
                    "Slurm takes the nodes back when this command ends, so a detached job would die at once. "
                    "Leave out --detach; to leave the job running, submit the command with sbatch"
                )


def _plan(args: argparse.Namespace) -> int:
    plan = launcher_from(args).plan(_command(args))
    if isinstance(sys.stdout, io.TextIOWrapper):  # The bytes that a launch sends, whatever the locale is.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    print(json.dumps(plan.to_dict(), indent=2) if args.json else plan)
    return 0


def _check(args: argparse.Namespace) -> int:
    limit = {} if args.timeout is None else {"timeout": args.timeout}
    report = launcher_from(args).check(_command(args) if args.command else None, **limit)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.ok else 1
