"""Lets concurrent requests share one piece of work."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

from orthostream_server.errors import StoreUnavailable

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class Batcher(Generic[Item, Answer]):
    """Handles what is submitted in batches, one batch at a time and in order.

    The work runs in a task of its own, so a caller that is cancelled never leaves it half done.
    An answer that is an exception is raised to its own caller alone.
    """

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Answer | Exception]]],
        max_size: float = math.inf,
        pause: Callable[[], float] = lambda: 0,
    ) -> None:
        self._handle, self._max_size, self._pause = handle, max_size, pause
        self._queue: list[tuple[Item, int, asyncio.Future[Answer]]] = []
        self._task: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return self._task is not None

    @property
    def queued(self) -> int:
        """The size of what waits for a batch."""
        return sum(size for _, size, _ in self._queue)

    def submit(self, item: Item, size: int = 0) -> asyncio.Future[Answer]:
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._queue.append((item, size, future))
        if self._task is None:
            self._task = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        while self._queue:
            if (seconds := self._pause()) > 0:
                await asyncio.sleep(seconds)
            batch = self._take()
            try:
                answers = await self._handle([item for item, _, _ in batch])
            except Exception as error:
                if isinstance(error, StoreUnavailable):  # those behind should not wait to hear the same
                    batch, self._queue = batch + self._queue, []
                for _, _, future in batch:
                    if not future.done():
                        future.set_exception(error)
            else:
                for (_, _, future), answer in zip(batch, answers, strict=True):
                    if future.done():
                        continue
                    if isinstance(answer, Exception):
                        future.set_exception(answer)
                    else:
                        future.set_result(answer)
        self._task = None

    def _take(self) -> list[tuple[Item, int, asyncio.Future[Answer]]]:
        count = total = 0
        for _, size, _ in self._queue:
            total += size
            if count and total > self._max_size:
                break
            count += 1
        batch, self._queue = self._queue[:count], self._queue[count:]
        return batch


class Shared(Generic[Answer]):
    """Callers share one run of `job`, which starts after they call: none gets an answer older than that."""

    def __init__(self, job: Callable[[], Awaitable[Answer]], pause: Callable[[], float] = lambda: 0) -> None:
        async def handle(callers: list[None]) -> list[Answer]:
            return [await job()] * len(callers)

        self._batcher: Batcher[None, Answer] = Batcher(handle, pause=pause)

    @property
    def busy(self) -> bool:
        return self._batcher.busy

    def __call__(self) -> asyncio.Future[Answer]:
        return self._batcher.submit(None)
