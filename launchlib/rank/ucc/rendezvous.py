"""How the ranks of a new group find each other: all-gathers through torch's store."""

from __future__ import annotations

import ctypes
import json
import os
import time
from typing import Any

from . import abi
from .library import UccError, timed_out


def pause(since: float) -> None:
    """Rest between polls: yield at first, then sleep. Pure spinning starves ranks that share a core."""
    waited = time.monotonic() - since
    if waited < 0.002:
        os.sched_yield()
    else:
        time.sleep(min(waited / 20, 0.001))


class Rendezvous:
    """Serves the creation of one group, to Python through `exchange` and to libucc through `oob`."""

    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size = rank, size
        self._store, self._timeout = store, timeout
        # torchrun's store outlives destroy_process_group, and torch then uses the same group names again.
        self._generation = (store.add("ucc/joined", 1) - 1) // size
        self._round = 0
        self._started = time.monotonic()
        self._receivers: dict[int, int] = {}
        self._error: BaseException | None = None
        self.oob = abi.Oob(
            abi.OobAllgather(self._oob_start),
            abi.OobRequestCall(self._oob_test),
            abi.OobRequestCall(lambda request: abi.OK),
            None,
            size,
            rank,
        )

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's JSON `value`, by rank."""
        number = self._publish(json.dumps(value).encode())
        while True:
            values = self._collect(number)
            if values is not None:
                return [json.loads(value) for value in values]

    def raise_if_failed(self) -> None:
        """Raise what went wrong inside a call from libucc, or that time is up."""
        if self._error is not None:
            raise self._error
        if time.monotonic() - self._started > self._timeout:
            absent = [rank for rank, key in enumerate(self._keys(1)) if not self._store.check([key])]
            hint = (
                f"Ranks {absent} of the group never joined."
                if absent
                else "Check that UCX_TLS and UCX_NET_DEVICES name a network that every host is on."
            )
            raise UccError(f"ucc: {timed_out('creating a group', self._timeout)}. {hint}")

    def _keys(self, number: int) -> list[str]:
        return [f"ucc/{self._generation}/{number}/{rank}" for rank in range(self.size)]

    def _publish(self, data: bytes) -> int:
        self._round += 1
        self._store.set(self._keys(self._round)[self.rank], data)
        return self._round

    def _collect(self, number: int) -> list[bytes] | None:
        keys = self._keys(number)
        if self._store.check(keys):
            return list(self._store.multi_get(keys))
        self.raise_if_failed()
        pause(self._started)
        return None

    # An exception cannot cross libucc, so these two keep it for raise_if_failed.

    def _oob_start(self, source: int, receiver: int, size: int, _info: int, request: Any) -> int:
        try:
            request[0] = number = self._publish(ctypes.string_at(source, size))
            self._receivers[number] = receiver
        except BaseException as error:
            self._error = error
            return abi.ERR_NO_MESSAGE
        return abi.OK

    def _oob_test(self, number: int) -> int:
        try:
            if number in self._receivers:
                parts = self._collect(number)
                if parts is None:
                    return abi.IN_PROGRESS
                data = b"".join(parts)
                ctypes.memmove(self._receivers.pop(number), data, len(data))
        except BaseException as error:
            self._error = error
            return abi.ERR_NO_MESSAGE
        return abi.OK
