"""Answers computed from a stream's state: once for each place in the log, however many ask."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import msgspec

from orthostream_server.store.base import Cursor
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.sharing import Shared
from orthostream_server.streams.state import State

T = TypeVar("T")

_PACED_SHARE = 0.02  # of the time, which a paced view of a changing stream may take
_LONGEST_PAUSE = 1.0


class View(Generic[T]):
    """A `paced` view that is asked for very often makes its callers wait for each other, not take turns."""

    def __init__(self, replica: Replica, render: Callable[[State], T], paced: bool) -> None:
        self.latest: tuple[Cursor, T] | None = None
        self.asked = 0.0
        self._replica, self._render = replica, render
        self._next_free = 0.0
        self._compute = Shared(self._run, lambda: self._next_free - time.monotonic() if paced else 0)

    async def get(self) -> T:
        if self.latest and self.latest[0] == self._replica.progress.cursor:
            return self.latest[1]
        return await self._compute()

    async def _run(self) -> T:
        if not self.latest or self.latest[0] != self._replica.progress.cursor:
            self.latest = await self._replica.use(self._timed)
        return self.latest[1]

    def _timed(self, state: State) -> tuple[Cursor, T]:
        start = time.thread_time()
        value = self._render(state)
        now, cost = time.monotonic(), (time.thread_time() - start) / _PACED_SHARE
        self._next_free = min(max(self._next_free, now - 2 * _LONGEST_PAUSE) + cost, now + _LONGEST_PAUSE)
        return state.cursor, value


def view(replica: Replica, key: Hashable, render: Callable[[State], T], paced: bool = True) -> View[T]:
    if key not in replica.attached:
        replica.attached[key] = View(replica, render, paced)
    return replica.attached[key]


def result_view(replica: Replica) -> View[bytes]:
    return view(replica, "result", _render_result, paced=False)


def _render_result(state: State) -> bytes:
    return msgspec.json.encode(state.stream.result())
