"""A pytest inside each rank, which runs one phase of one test at a time, as it is told."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any, Literal

import pytest
from _pytest.config import _prepareconfig  # pytest.main() would keep the thread until the last test.

from launchlib.testing.marker import ON_RANK

Phase = Literal["setup", "call", "teardown"]

# What the outer pytest does for all ranks. Options that a plugin has not defined do no harm.
_LEFT_TO_THE_CALLER = {
    **dict.fromkeys(["xmlpath", "htmlpath", "report_log", "numprocesses", "log_cli_level"]),
    **dict.fromkeys(["usepdb", "trace", "lf", "failedfirst", "stepwise", "cacheclear", "pyargs"], False),
    "dist": "no",
    "log_file": os.devnull,
    "maxfail": 0,
}


class Verdict(Exception):
    """Raised, so that the session stops waiting for the other ranks. Its one argument is a pytest report."""


class _Runner:
    def __init__(self) -> None:
        self.items: dict[str, pytest.Item] = {}
        self._phase: Phase = "setup"
        self._reports: list[pytest.TestReport | pytest.CollectReport] = []
        self._last: pytest.TestReport | None = None

    def begin(self, args: list[str], files: list[str], basetemp: str | None) -> None:
        quiet = ["--capture=no", "-W", "ignore::pytest.PytestAssertRewriteWarning"]
        cut = args.index("--") if "--" in args else len(args)
        config = self.config = _prepareconfig([*args[:cut], *quiet, *args[cut:]])
        config.pluginmanager.register(self, ON_RANK)
        own_folder = basetemp and f"{basetemp}-rank{os.environ['RANK']}"
        vars(config.option).update(_LEFT_TO_THE_CALLER, basetemp=own_folder)
        self.session = pytest.Session.from_config(config)
        config._do_configure()
        config.hook.pytest_sessionstart(session=self.session)
        self.items = {key_of(item): item for item in self.session.perform_collect(files)}
        self._collection_failures = self._reports
        config.pluginmanager.unregister(name="terminalreporter")

    def step(self, key: str, phase: Phase) -> dict[str, Any]:
        if key not in self.items:
            why = "\n".join(report.longreprtext for report in self._collection_failures)
            raise LookupError(
                f"this rank did not collect {key}\n{why or 'Is its id the same in every process?'}"
            )
        item, self._phase, self._reports = self.items[key], phase, []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        hook = self.config.hook
        for report in self._reports:
            raise Verdict(hook.pytest_report_to_serializable(config=self.config, report=report))
        assert self._last
        dist = sys.modules.get("torch.distributed")
        return {
            "sections": self._last.sections,
            "properties": [(name, _plain(value)) for name, value in item.user_properties],
            "has_group": bool(dist and dist.is_initialized()),
        }

    def end(self) -> None:
        self.session._setupstate.teardown_exact(None)
        self.config._ensure_unconfigure()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """Through the hook, because its wrappers bring assertion details and warning filters."""
        hook = item.ihook

        def run() -> None:
            if self._phase == "setup":
                item.session._setupstate.teardown_exact(item)  # Only now is it known what comes next.
                hook.pytest_runtest_setup(item=item)
            elif self._phase == "call":
                hook.pytest_runtest_call(item=item)
            else:
                hook.pytest_runtest_teardown(item=item, nextitem=item.parent)

        call = pytest.CallInfo.from_call(run, self._phase, reraise=KeyboardInterrupt)
        report = self._last = hook.pytest_runtest_makereport(item=item, call=call)
        if call.excinfo:  # A strict xfail that passes is for the outer pytest to judge, over all ranks.
            report.user_properties = []
            self._reports.append(report)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:  # A subtest.
            self._reports.append(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._reports.append(report)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            found = warning_message
            sys.stderr.write(
                warnings.formatwarning(found.message, found.category, found.filename, found.lineno)
            )


def key_of(item: pytest.Item) -> str:
    """The same on every host, wherever the project lies, and free of what xdist adds to a node id."""
    inside = [node.name for node in item.listchain() if not isinstance(node, _OUTSIDE_A_FILE)]
    return "::".join([file_of(item), *inside])


def file_of(item: pytest.Item) -> str:
    return os.path.relpath(item.path, item.config.invocation_params.dir)


def _plain(value: object) -> object:
    return value if isinstance(value, str | int | float | None) else str(value)


_OUTSIDE_A_FILE = (pytest.Session, pytest.Directory, pytest.File)
runner = _Runner()
