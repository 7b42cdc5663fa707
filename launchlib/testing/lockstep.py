"""Under ``mpirun pytest``: keeps the ranks at the same test, and ends the run when one cannot follow."""

from __future__ import annotations

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator
from typing import Any

import pytest

from launchlib.testing import groups, marker

_SECONDS_AFTER_FAILURE = 5.0


class Lockstep:
    """The ranks meet before a test, and after each of its phases. Each meeting is a barrier."""

    def __init__(self, world: Any) -> None:
        self._comm = world.Dup()  # Apart from whatever a test leaves unfinished on COMM_WORLD.
        self._stderr = os.dup(2)  # The real one: between tests pytest does not capture.
        self._alarm: threading.Timer | None = None
        self._has_failed = False

    @classmethod
    def join(cls, config: pytest.Config) -> None:
        try:
            world = groups.world()
        except pytest.skip.Exception:
            return  # The fixture will skip each test for the same reason.
        told = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("PMI_SIZE") or world.size)
        if told != world.size:
            raise pytest.UsageError(
                f"mpirun started {told} ranks, and mpi4py sees {world.size}: it has loaded another MPI. "
                "Set MPI4PY_LIBMPI to this mpirun's libmpi, or use `launchlib run --via mpirun pytest`"
            )
        config.pluginmanager.register(cls(world))
        for plugin in config.pluginmanager.get_plugins():
            # Rank 0 is in every group and hears of every failure, so its file is the one to keep.
            if world.rank and type(plugin).__name__ == "LogXML":
                vars(plugin)["logfile"] = os.devnull

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._meet(item.nodeid)
        self._has_failed, size = False, self._size(item)
        if groups.uses_group(item):
            seconds = marker.timeout_of(item)
            self._set_alarm(seconds, self._time_out, f"{item.nodeid} did not end within {seconds:g} s")
            if self._comm.rank < size <= self._comm.size:
                groups.first_ranks(size)  # Here, where no fixture can have failed on some of its ranks.
        try:
            return (yield)
        finally:
            self._clear_alarm()
            if self._has_failed:
                groups.free_all()  # A message that nobody received would reach a later test.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        is_member = self._comm.rank < self._size(item)
        if report.failed:
            told = "\n".join(
                [report.longreprtext, *(f"--- {name}\n{text}" for name, text in report.sections)]
            )
            why = f"{item.nodeid} failed, and other ranks still wait for this one:\n{told}"
            # In a test without a group, the others may well be at work on their own.
            seconds = (
                _SECONDS_AFTER_FAILURE if groups.uses_group(item) else item.config.option.launchlib_timeout
            )
            self._set_alarm(seconds, self._end_run, why)
        self._share(item, report.when or "", report, is_member)
        if report.when == "setup" and not report.passed:
            self._share(item, "call", report, is_member)  # The others may have one, and this rank has none.
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
            self._meet("the end of the run")
            self._comm.Free()
        os.close(self._stderr)

    def _size(self, item: pytest.Item) -> int:
        return groups.wanted_size(item) or int(self._comm.size)

    def _share(self, item: pytest.Item, phase: str, report: pytest.TestReport, is_member: bool) -> None:
        """Every rank takes over another's failure, so that -x and the exit code agree everywhere."""
        own = (report.outcome, report.longrepr if report.skipped else report.longreprtext)
        is_skip = is_member and groups.uses_group(item) and isinstance(report.longrepr, tuple)
        is_news = report.failed or is_skip
        heard = enumerate(self._meet(f"the {phase} of {item.nodeid}", own if is_news else None))
        news = sorted((told[0], rank, told[1]) for rank, told in heard if told)  # "failed" sorts first.
        if not news:
            return
        outcome, rank, detail = news[0]
        if outcome == "failed":
            self._has_failed = True
            self._clear_alarm()
            if not report.failed:
                vars(report).pop("wasxfail", None)
                report.outcome, report.longrepr = "failed", f"Failed on rank {rank}:\n\n{detail}"
        elif report.passed:  # After a skip in set-up, the test would hang without that rank.
            path, line, reason = detail
            report.outcome, report.longrepr = "skipped", (path, line, f"rank {rank}: {reason}")

    def _meet(self, place: str, news: object = None) -> list[Any]:
        arrival, pause = self._comm.Ibarrier(), 0.0001
        while not arrival.Test():  # MPI's own wait spins, and would slow the ranks that are at work.
            time.sleep(pause)
            pause = min(2 * pause, 0.005)
        heard = self._comm.allgather((place, news))
        for rank, (elsewhere, _) in enumerate(heard):
            if elsewhere != place:
                self._end_run(f"this rank is at {place}, and rank {rank} at {elsewhere}")
        return [told for _, told in heard]

    def _set_alarm(self, seconds: float, ring: Callable[[str], None], why: str) -> None:
        self._clear_alarm()
        self._alarm = threading.Timer(seconds, ring, [why])
        self._alarm.start()

    def _clear_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
            self._alarm.join()

    def _time_out(self, why: str) -> None:
        frames = traceback.format_stack(sys._current_frames()[threading.main_thread().ident or 0])
        own = [frame for frame in frames if "/_pytest/" not in frame and "/pluggy/" not in frame]
        os.write(self._stderr, f"\nRank {self._comm.rank} is at:\n{''.join(own)}".encode(errors="replace"))
        time.sleep(1)  # The other ranks' alarms ring at the same moment; let them print their stacks.
        self._end_run(f"{why} (--launchlib-timeout)")

    def _end_run(self, why: str) -> None:
        os.write(self._stderr, f"\nRank {self._comm.rank} ends the run: {why}\n".encode(errors="replace"))
        os._exit(pytest.ExitCode.TESTS_FAILED)  # mpirun then ends the other ranks.
