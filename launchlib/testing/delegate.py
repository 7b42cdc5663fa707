"""Has the ranks run each phase of a distributed test, and reports their outcome as the test's own."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
import sys
from collections.abc import Generator
from typing import Any, NoReturn

import attrs
import pytest

from launchlib import JobFailed, LaunchError, Output, Session
from launchlib.testing import marker
from launchlib.testing.marker import Shape
from launchlib.testing.onrank import Phase, Verdict, file_of, key_of
from launchlib.testing.worlds import Worlds

_ADVICE = re.compile(
    r"The session (is still usable|must be restarted|cannot go on)[.:] ?"
    r"|(Call restart\(\) on the session|Idle ranks still answer).*"
)
_PATH_OPTIONS = ("-c", "--config-file", "--rootdir", "--confcutdir")
_MOST_OUTPUT = 1 << 20  # For each rank and stream in a report. The job's logs have it all.


@attrs.define
class _Run:
    """One test on its ranks. ``longrepr`` and ``sections`` wait for the report of the current phase."""

    item: pytest.Item
    session: Session | None = None
    has_group: bool = False
    is_spoiled: bool = False
    longrepr: Any = None
    sections: list[tuple[str, str]] = attrs.Factory(list)


class Delegate:
    def __init__(self, session: pytest.Session) -> None:
        self._config, self._items = session.config, session.items
        self._worlds = Worlds(session.config)
        self._numbers = itertools.count()
        self._run: _Run | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """pytest's own protocol goes on, with its marks and plugins; only the work moves to the ranks."""
        run = self._run = _Run(item) if marker.needs_ranks(item) else None
        if run:
            vars(item).update(
                setup=functools.partial(self._set_up, run),
                runtest=functools.partial(self._step, run, "call"),
                teardown=functools.partial(self._tear_down, run),
            )
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, nextitem: pytest.Item | None) -> Generator[None, None, None]:
        """As in pytest itself, the last test answers for the tear-down of session fixtures."""
        yield
        if nextitem is None and (unclean := self._worlds.close_all()):
            told = (
                f"Tearing down the class, module and session fixtures of {shape}: {_without_advice(error)}"
                for shape, error in unclean.items()
            )
            pytest.fail("\n\n".join(told), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if run := self._run:
            report.sections += run.sections
            if report.failed and run.longrepr:
                report.longrepr = run.longrepr
            elif isinstance(report.longrepr, tuple):  # A skip, which would point at this file.
                report.longrepr = (str(run.item.path), (run.item.location[1] or 0) + 1, report.longrepr[2])
            run.longrepr = None
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        self._worlds.close_all()

    def _set_up(self, run: _Run) -> None:
        shape = marker.shape_of(run.item)
        marker.timeout_of(run.item)
        try:
            run.session = self._worlds.find(shape) or self._begin(shape)
        except LaunchError as error:
            self._worlds.close(shape, is_spoiled=True)
            raise pytest.fail.Exception(_without_advice(error), pytrace=False) from None
        self._step(run, "setup")

    def _begin(self, shape: Shape) -> Session:
        session, config = self._worlds.open(shape), self._config
        args = _arguments_for_ranks(config, self._worlds.shipped)
        args += ["--no-cov"] if config.pluginmanager.has_plugin("_cov") else []
        files = list(dict.fromkeys(file_of(item) for item in self._items if _may_have(item, shape)))
        # As xdist does for its workers. Another host may have no such folder, and its pytest chooses one.
        basetemp = config._tmp_path_factory.getbasetemp() / f"world{next(self._numbers)}"  # type: ignore[attr-defined]
        arguments = (args, files, str(basetemp) if self._worlds.are_local else None)
        session.execute(f"from launchlib.testing.onrank import runner; runner.begin(*{arguments!r})")
        return session

    def _tear_down(self, run: _Run) -> None:
        try:
            if run.session and run.session.is_usable:
                self._step(run, "teardown")
        finally:
            if run.is_spoiled:  # A message that nobody received would reach a later test.
                self._worlds.close(marker.shape_of(run.item), is_spoiled=True)

    def _step(self, run: _Run, phase: Phase) -> None:
        assert run.session
        output: dict[tuple[int, str], bytearray] = collections.defaultdict(bytearray)
        is_live = self._config.getoption("capture") == "no"

        def keep(piece: Output) -> None:
            if is_live:
                (sys.stderr if piece.stream == "stderr" else sys.stdout).write(piece.text)
            elif piece.rank is not None:
                kept = output[piece.rank, piece.stream]
                kept += piece.data
                del kept[:-_MOST_OUTPUT]

        source, seconds = f"runner.step({key_of(run.item)!r}, {phase!r})", marker.timeout_of(run.item)
        try:
            answers = run.session.execute(source, on_output=keep, timeout=seconds)
        except LaunchError as error:
            failure = error
        else:
            self._accept(run, phase, answers)
            return
        finally:
            run.sections += [
                (f"Captured {stream} {phase}, rank {rank}", data.decode(errors="replace"))
                for (rank, stream), data in sorted(output.items())
            ]
        self._conclude(run, failure)

    def _accept(self, run: _Run, phase: Phase, answers: list[dict[str, Any]]) -> None:
        if phase == "setup":
            run.has_group = answers[0]["has_group"]
        elif phase == "teardown":
            run.is_spoiled |= run.has_group and not all(answer["has_group"] for answer in answers)
            run.item.user_properties += answers[0]["properties"]
            run.sections += answers[0]["sections"]

    def _conclude(self, run: _Run, error: LaunchError) -> NoReturn:
        """A failure on any rank outweighs a skip on another."""
        assert run.session
        config = self._config
        failures = [error.cause, *error.others] if isinstance(error, JobFailed) else []
        reports = [
            config.hook.pytest_report_from_serializable(config=config, data=failure.exception.args[0])
            for failure in failures
            if isinstance(failure.exception, Verdict)
        ]
        everyone = run.session.world_size
        run.is_spoiled |= len(reports) < everyone or any(not isinstance(r.longrepr, tuple) for r in reports)
        if not reports or len(reports) < len(failures):  # A crash, a hang, or a lost host.
            pytest.fail(_without_advice(error), pytrace=False)
        pairs = list(zip(failures, reports, strict=True))
        failure, report = next((pair for pair in pairs if pair[1].failed), pairs[0])
        if hasattr(report, "wasxfail"):
            pytest.xfail(report.wasxfail)
        if report.skipped:
            reason = report.longrepr[2].removeprefix("Skipped: ")
            pytest.skip(reason if len(reports) == everyone else f"rank {failure.rank}: {reason}")
        assert isinstance(error, JobFailed)
        lines = [f"Failed on rank {failure.rank} of {everyone}, on {failure.host}."]
        if others := sorted(f.rank or 0 for f, r in pairs if r.failed and f is not failure):
            lines.append(f"Ranks that failed after it: {', '.join(map(str, others))}.")
        lines += [f"Still running: {error.stacks}"] if len(error.stacks) else []
        run.sections += report.sections
        if getattr(report.longrepr, "reprcrash", None):
            crash = report.longrepr.reprcrash
            crash.message = f"rank {failure.rank}: {crash.message}"
            report.longrepr.addsection("ranks", "\n".join(lines))
            run.longrepr = report.longrepr
        pytest.fail("\n".join([report.longreprtext, *lines]), pytrace=False)


def _arguments_for_ranks(config: pytest.Config, shipped: str | None) -> list[str]:
    """Editors name pytest's own files by absolute paths, and the hosts have a shipped folder elsewhere."""
    args, here = [*map(str, config.invocation_params.args)], config.invocation_params.dir
    for index, (previous, word) in enumerate(itertools.pairwise(["", *args])):
        flag, equals, value = word.partition("=") if word.startswith("--") else (previous, "", word)
        if shipped and value and flag in _PATH_OPTIONS and (here / value).resolve().is_relative_to(shipped):
            args[index] = (flag + equals if equals else "") + os.path.relpath((here / value).resolve(), here)
    return args


def _without_advice(error: LaunchError) -> str:
    """What a session tells its user to do next, the plugin does by itself."""
    return _ADVICE.sub("", str(error)).strip()


def _may_have(item: pytest.Item, shape: Shape) -> bool:
    try:
        return marker.needs_ranks(item) and marker.shape_of(item) == shape
    except pytest.fail.Exception:
        return False  # Its own set-up will say what is wrong with its marker.
