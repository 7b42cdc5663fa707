"""A line to a submitted job's controller, through one more step on its node."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable
from typing import Any

from launchlib.controller.agents.login_host import LoginHost
from launchlib.controller.batch import layout
from launchlib.controller.waiting import within
from launchlib.errors import LaunchError
from launchlib.protocol import control
from launchlib.protocol.wire import Decoder

_OPEN_SECONDS = 120.0


class Tunnel:
    """``hear`` gets the controller's news."""

    def __init__(
        self, login: LoginHost, job: str, node: str, origin: str, hear: Callable[[control.News], object]
    ) -> None:
        step = [f"--jobid={job}", "--job-name=launchlib-visit", "--overlap", f"--nodelist={node}"]
        step += ["--nodes=1", "--ntasks=1", "--gres=none", "--cpu-bind=none", "--mpi=none", "--unbuffered"]
        self._stream = login.open(["srun", *step, "/bin/sh", f"{origin}/{layout.START}", "visit", origin])
        self._loop, self._hear = asyncio.get_running_loop(), hear
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[control.Answer]] = {}
        self._greeted, self.ended = asyncio.Event(), asyncio.Event()
        self._stream.write(control.greeting())
        threading.Thread(target=self._read, daemon=True).start()

    async def ask(self, question: control.Question[Any]) -> Any:
        number = next(self._numbers)
        future = self._answers[number] = self._loop.create_future()
        try:
            if await within(self._greeted.wait(), _OPEN_SECONDS, self.ended):
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._stream.write, control.encode(question, number))
                if answer := await within(future, float("inf"), self.ended):
                    if answer.error:
                        raise answer.error
                    return answer.value
        finally:
            del self._answers[number]
        self.close()
        said = self._stream.errors().strip()[-500:] or "it has just ended, or is of another version"
        raise LaunchError(f"the job's controller cannot be reached in its allocation: {said}")

    def close(self) -> None:
        self.ended.set()
        self._stream.close()

    def _read(self) -> None:
        seen, decoder = b"", Decoder(bytes)
        while control.HELLO not in seen[:-1] and (data := self._stream.read()):
            seen += data  # A site's prolog may print first.
        _, greeting, data = seen.partition(control.greeting())
        with contextlib.suppress(RuntimeError):  # This process is exiting.
            if greeting:
                self._loop.call_soon_threadsafe(self._greeted.set)
            while greeting and (data := data or self._stream.read()):
                for head, blob in decoder.feed(data):
                    self._loop.call_soon_threadsafe(self._take, *control.decode(head, blob))
                data = b""
            self._loop.call_soon_threadsafe(self.close)

    def _take(self, number: int | None, message: object) -> None:
        if isinstance(message, control.News):
            self._hear(message)
        elif number in self._answers and not self._answers[number].done():
            is_answer = isinstance(message, control.Answer)
            answer: Any = message if is_answer else control.Answer(error=LaunchError(str(message)))
            self._answers[number].set_result(answer)
