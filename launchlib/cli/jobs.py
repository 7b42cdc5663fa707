"""``ls``, ``logs``, ``stacks``, ``diagnose``, ``debug``, ``stop``, ``download`` and ``clean``."""

from __future__ import annotations

import argparse
import datetime
import json
import sys
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

import attrs

from launchlib import Job, JobInfo, LaunchError, Notice, Output, SpecError
from launchlib.cli.options import seconds
from launchlib.cli.streams import BAD_ARGUMENTS, COULD_NOT_RUN, say
from launchlib.display import markup

if TYPE_CHECKING:
    from launchlib.cli.options import Subparsers

T = TypeVar("T")

_JOB = "an id, its start or end, a name, or a job's folder"
_WIDEST_COMMAND = 60


def add_commands(subparsers: Subparsers) -> None:
    def command(
        name: str, handler: Callable[[argparse.Namespace], int], summary: str
    ) -> Callable[..., object]:
        parser = subparsers.add_parser(name, help=summary, description=summary)
        parser.set_defaults(handler=handler)
        return parser.add_argument

    add = command("ls", _ls, "list your jobs, oldest first")
    add("--active", action="store_true", help="only those that have not ended")
    add("--json", action="store_true", help="print data in place of a table")

    add = command("logs", _logs, "print a job's output, and why it failed")
    add("job", nargs="?", metavar="JOB", help=f"{_JOB} (default: the newest)")
    add("-f", "--follow", action="store_true", help="go on to the job's end, and exit with its code")
    add("--rank", type=int, metavar="N", help="only this rank's, byte for byte")
    add("--role", metavar="NAME", help="only this role's")
    add("--attempt", type=int, metavar="N", help="only this attempt's; the first is 0")

    add = command("stacks", _stacks, "show where each rank is, or was when the job failed")
    add("job", nargs="?", metavar="JOB", help=f"{_JOB} (default: the newest)")
    add("--rank", type=int, metavar="N", help="every thread of this rank")

    add = command("diagnose", _diagnose, "say which rank the others wait for, and where it is")
    add("job", nargs="?", metavar="JOB", help=f"{_JOB} (default: the newest)")

    add = command("debug", _debug, "open pdb on a rank: one that waits at a breakpoint, or one that runs")
    add("job", nargs="?", metavar="JOB", help=f"{_JOB} (default: the newest)")
    add("--rank", type=int, metavar="N", help="(default: each that waits, or else the first)")
    add("--role", metavar="NAME", help="that rank's role")

    add = command("stop", _stop, "stop jobs, and wait until they are gone")
    add("jobs", nargs="+", metavar="JOB", help=_JOB)

    add = command("download", _download, "copy files from a job's folder on its hosts")
    add("job", metavar="JOB", help=_JOB)
    add("patterns", nargs="+", metavar="PATTERN", help="such as checkpoints or '**/*.pt'")
    add("--to", default=".", metavar="FOLDER", help="where they go (default: this folder)")

    add = command("clean", _clean, "remove the shipped folders of ended jobs, with the outputs in them")
    add("jobs", nargs="*", metavar="JOB", help=_JOB)
    add("--all", action="store_true", help="every job that has ended")
    add("--older-than", type=seconds, metavar="TIME", help="those that ended so long ago, such as 7d")
    add("--logs", action="store_true", help="remove their logs and records too")
    add("-n", "--dry-run", action="store_true", help="only say what would be removed")


def _refresh() -> None:
    try:
        JobInfo.refresh()
    except LaunchError as error:
        say(error)


def _ls(args: argparse.Namespace) -> int:
    _refresh()
    jobs = [job for job in JobInfo.all() if not (args.active and job.has_ended)]
    if args.json:
        print(json.dumps([attrs.asdict(job) for job in jobs], indent=2, default=str))
        return 0
    rows = [("ID", "STATE", "EXIT", "TIME", "HOSTS", "COMMAND"), *map(_row, jobs)]
    for title, values in (("SLURM", [job.slurm_job for job in jobs]), ("NAME", [job.name for job in jobs])):
        if any(values):
            cells = [title, *(value or "-" for value in values)]
            rows = [(*row[:-1], cell, row[-1]) for row, cell in zip(rows, cells, strict=True)]
    print(markup.columns(rows))
    return 0


def _row(job: JobInfo) -> tuple[str, ...]:
    took = datetime.timedelta(seconds=round(max(0, (job.ended or time.time()) - job.created)))
    command = " ".join("".join(c if c.isprintable() else " " for c in job.command).split())
    return (
        job.id,
        job.state,
        "-" if job.returncode is None else str(job.returncode),
        "-" if job.state == "unknown" else str(took),
        job.hosts,
        command if len(command) <= _WIDEST_COMMAND else f"{command[: _WIDEST_COMMAND - 3]}...",
    )


def _attach(name: str | None) -> Job:
    if name is not None:
        return Job.attach(name)
    if not (jobs := JobInfo.all()):
        raise SpecError("you have no jobs; start one with `launchlib run`")
    return Job.attach(jobs[-1].log_dir)


def _logs(args: argparse.Namespace) -> int:
    with _attach(args.job) as job:
        wanted = _wanted_output(args, job)
        if (info := JobInfo.find(job.log_dir)).state == "waiting" and info.hosts.startswith("("):
            say(f"Slurm job {info.slurm_job} is pending {info.hosts}")
        printer = _Printer(has_labels=args.rank is None)
        for event in job.events(follow=args.follow):
            if isinstance(event, Output) and all(getattr(event, k) == value for k, value in wanted.items()):
                printer.show(event)
            elif isinstance(event, Notice) and not wanted:
                printer.finish()
                say(event.text)
        printer.finish()
        if not (args.follow or JobInfo.find(job.log_dir).has_ended):
            return 0
        result = job.wait(check=False)
    if error := result.error():
        say(error)
    return result.returncode if args.follow else 0


def _wanted_output(args: argparse.Namespace, job: Job) -> dict[str, object]:
    """A filter that can match nothing is a mistake, unless more attempts may follow."""
    info, processes = JobInfo.find(job.log_dir), job.plan.processes
    role = args.role
    if role is None and args.rank is not None:
        role = next((process.role for process in processes if not process.service), None)
    ranks = [rank for process in processes if process.role == role for rank in process.ranks]
    if processes and role and not ranks:
        roles = ", ".join(dict.fromkeys(process.role for process in processes))
        raise SpecError(f"job {job.id} has no role {role!r}, only {roles}")
    attempts = job.wait(check=False).attempts if info.has_ended else None
    if args.attempt is not None and attempts is not None and args.attempt not in range(attempts):
        raise SpecError(f"job {job.id} has no attempt {args.attempt}; it made {attempts}, counted from 0")
    # An earlier attempt may have had more ranks than the last, whose plan this is.
    if args.rank is not None and ranks and args.rank not in ranks and args.attempt is None:
        raise SpecError(f"job {job.id} has no rank {args.rank}, only 0 to {max(ranks)}")
    wanted = {"role": role, "rank": args.rank, "attempt": args.attempt}
    return {name: value for name, value in wanted.items() if value is not None}


class _Printer:
    """Puts each rank's stdout and stderr on ours, as bytes. Labelled lines never cut into each other."""

    _LONGEST_HELD = 1 << 16

    def __init__(self, has_labels: bool) -> None:
        self._has_labels = has_labels
        self._held: dict[tuple[str, str], bytes] = {}

    def show(self, event: Output) -> None:
        if not self._has_labels:
            _write(event.stream, event.data)
            return
        noun = "rank" if event.role == "worker" else event.role
        source = (event.stream, event.host if event.rank is None else f"{noun} {event.rank}")
        *lines, rest = (self._held.pop(source, b"") + event.data).split(b"\n")
        if len(rest) > self._LONGEST_HELD:
            lines.append(rest)
        elif rest:
            self._held[source] = rest
        _write_lines(*source, lines)

    def finish(self) -> None:
        for source in list(self._held):
            _write_lines(*source, [self._held.pop(source)])


def _write_lines(stream: str, label: str, lines: Iterable[bytes]) -> None:
    # Of a progress bar, only what a terminal would still show.
    shown = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in lines)
    _write(stream, b"".join(b"[%s] %s\n" % (label.encode(), line) for line in shown))


def _write(stream: str, data: bytes) -> None:
    if file := sys.stdout if stream == "stdout" else sys.stderr:
        file.buffer.write(data)
        file.buffer.flush()


def _stacks(args: argparse.Namespace) -> int:
    with _attach(args.job) as job:
        stacks = job.stacks()
        if not stacks:
            say(f"job {job.id} has no stacks to show; its state is {job.state}")
            return 1
    if args.rank is None:
        print(markup.inert(stacks.details()))
        return 0
    try:
        stack = stacks[args.rank]
    except KeyError:
        raise SpecError(f"job {job.id} has no stack of rank {args.rank}, only: {stacks}") from None
    print(markup.inert(stack.text.rstrip() or stack.where))
    return 0


def _diagnose(args: argparse.Namespace) -> int:
    with _attach(args.job) as job:
        diagnosis = job.diagnose()
    print(f"{diagnosis.kind}: {diagnosis}")
    if diagnosis.kind != "running" and diagnosis.stacks:
        print(f"\n{markup.inert(diagnosis.stacks.details())}")
    return 0


def _debug(args: argparse.Namespace) -> int:
    with _attach(args.job) as job:
        job.debug(args.rank, role=args.role)
    return 0


def _for_each(items: Iterable[T], act: Callable[[T], object]) -> int:
    """One job's trouble does not keep the others waiting."""
    code = 0
    for item in items:
        try:
            act(item)
        except LaunchError as error:
            say(error)
            code = max(code, BAD_ARGUMENTS if isinstance(error, SpecError) else COULD_NOT_RUN)
    return code


def _stop(args: argparse.Namespace) -> int:
    def stop(name: str) -> None:
        with Job.attach(name) as job:
            print(f"{job.id} {job.stop().state}", flush=True)

    return _for_each(args.jobs, stop)


def _download(args: argparse.Namespace) -> int:
    def download(pattern: str) -> None:
        for path in job.download(pattern, args.to):
            print(path, flush=True)

    with Job.attach(args.job) as job:
        return _for_each(args.patterns, download)


def _clean(args: argparse.Namespace) -> int:
    if bool(args.jobs) == (args.all or args.older_than is not None):
        raise SpecError("say which jobs to clean: either by id, or with --all or --older-than")
    _refresh()
    jobs = [JobInfo.find(name) for name in args.jobs]
    if not jobs:
        latest = time.time() - (args.older_than or 0)
        jobs = [job for job in JobInfo.all() if job.has_ended and (job.ended or job.created) <= latest]
    verb = "would remove" if args.dry_run else "removed"

    def clean(job: JobInfo) -> None:
        if not job.has_ended:
            raise SpecError(f"job {job.id} has not ended; run `launchlib stop {job.id}` first")
        if job.has_copies:
            if not args.dry_run:
                _remove_copies(job)
            print(f"{job.id}: {verb} its copies on {job.hosts}", flush=True)
        if args.logs:
            if not args.dry_run:
                job.remove_logs()
            print(f"{job.id}: {verb} {job.log_dir}", flush=True)

    if not args.logs and all(job.has_ended and not job.has_copies for job in jobs):
        say("there are no shipped folders to remove; logs go only with --logs")
    return _for_each(dict.fromkeys(jobs), clean)


def _remove_copies(job: JobInfo) -> None:
    try:
        job.remove_copies()
    except LaunchError as error:
        raise LaunchError(
            f"job {job.id} still has copies, so its record stays. If a host is gone for good, "
            f"remove {job.log_dir} yourself.\n{error}"
        ) from None
