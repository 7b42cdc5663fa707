"""Calls ``Elastic.discover`` in the caller, where it can use the caller's clients and credentials."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any

import attrs

from launchlib.client.tracker import Tracker
from launchlib.display.echo import Silence
from launchlib.errors import SpecError
from launchlib.jobstore.events import Notice
from launchlib.planning.request import Request
from launchlib.protocol import control
from launchlib.spec.hosts import Host, HostSet

_PAUSE_SECONDS = 1.0


class Discovery:
    """Makes the first call at once, so that a mistake in ``discover`` fails the launch."""

    def __init__(self, discover: Callable[[], Any]) -> None:
        self._discover = discover
        self._hosts = self._ask()

    def stand_in(self, request: Request) -> Request:
        assert request.elastic
        elastic = attrs.evolve(request.elastic, discover=control.Discovered(self._hosts))
        return attrs.evolve(request, elastic=elastic)

    def follow(self, tracker: Tracker) -> None:
        """Pass on each new answer, until the job ends."""
        done = threading.Event()
        tracker.when_done(done.set)
        threading.Thread(
            target=self._run, args=[tracker, done], name="launchlib-discover", daemon=True
        ).start()

    def _run(self, tracker: Tracker, done: threading.Event) -> None:
        assert tracker.connection
        is_failing = False
        while not done.wait(_PAUSE_SECONDS):
            try:
                hosts = self._ask()
            except SpecError as error:
                if not is_failing:
                    Silence().show(Notice(f"{error}. The job keeps the hosts that it has", warning=True))
                is_failing = True
                continue
            is_failing = False
            if hosts != self._hosts:
                self._hosts = hosts
                tracker.connection.send(
                    control.ChangeHosts(job=tracker.record.id, change="discover", hosts=hosts)
                )

    def _ask(self) -> tuple[Host, ...]:
        try:
            answer = self._discover()
            if isinstance(answer, str):
                answer = answer.strip()
            elif hasattr(answer, "__next__"):
                answer = list(answer)
            return () if isinstance(answer, Collection) and not answer else tuple(HostSet.parse(answer))
        except Exception as error:
            raise SpecError(f"Elastic: discover gave no hosts: {type(error).__name__}: {error}") from error
