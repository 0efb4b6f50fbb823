"""Reading a stream's result: now, once it is settled, or as it changes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from orthostream_server.errors import ServiceError, StoreUnavailable
from orthostream_server.store.base import Ref
from orthostream_server.streams.committer import Write, committer
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Kind
from orthostream_server.streams.views import result_view

_BACKFILL_PATIENCE = 0.004
_LIVE_SECONDS = 0.2
_PING_SECONDS = 10


@dataclass
class _Feed:
    """One stream's latest result, fetched once for all who watch it."""

    result: bytes | None  # None once the feed has ended
    watchers: int = 0
    next_ping: float = 0
    ticked: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None

    def publish(self, result: bytes | None) -> None:
        self.result, self.next_ping = result, time.monotonic() + _PING_SECONDS
        self.ticked.set()
        self.ticked = asyncio.Event()


class Watching:
    def __init__(self, replicas: Replicas) -> None:
        self.draining = False  # ends every wait and every feed
        self._replicas = replicas
        self._feeds: dict[Ref, _Feed] = {}

    async def result(self, name: str) -> bytes:
        """The current result. During a backfill through this process, the last one if that would be slow."""
        if replica := self._replicas.held(name):
            result_view(replica).asked = time.monotonic()
            if recent := committer(replica).recent_result():
                if not replica.busy:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_BACKFILL_PATIENCE):
                            return await self._current(name)
                return recent
        return await self._current(name)

    async def _current(self, name: str) -> bytes:
        return await result_view(await self._replicas.fresh(name)).get()

    async def settled_result(self, name: str, seconds: float, gone: Callable[[], Awaitable[bool]]) -> bytes:
        start = time.monotonic()
        while True:
            replica = await self._replicas.fresh(name)
            waited = time.monotonic() - start
            if replica.progress.settled or waited >= seconds or self.draining or await gone():
                return await result_view(replica).get()
            if not replica.progress.activity.awaited:
                with suppress(StoreUnavailable):  # a full store can still be read
                    await committer(replica).submit(Write((Kind.WAITING, b"")))
            await asyncio.sleep(min(0.005 + waited / 20, 0.1, seconds - waited))

    async def live(self, name: str) -> AsyncIterator[bytes]:
        """Server-sent events, until the stream is deleted or cannot be read."""
        replica = await self._replicas.fresh(name)
        return self._events(replica.ref, await result_view(replica).get())

    async def _events(self, ref: Ref, first: bytes) -> AsyncIterator[bytes]:
        if ref not in self._feeds:
            self._feeds[ref] = _Feed(first)
            self._feeds[ref].task = asyncio.create_task(self._fetch(ref, self._feeds[ref]))
        feed = self._feeds[ref]
        feed.watchers += 1
        feed.next_ping = 0  # the feed may have moved on since `first`
        try:
            result: bytes | None = first
            sent = None
            while result is not None:
                ticked = feed.ticked
                yield b": ping\n\n" if result == sent else b"data: %b\n\n" % result
                sent = result
                await ticked.wait()
                result = feed.result
        finally:
            feed.watchers -= 1

    async def _fetch(self, ref: Ref, feed: _Feed) -> None:
        try:
            with suppress(ServiceError):
                await asyncio.sleep(_LIVE_SECONDS)
                while feed.watchers and not self.draining:
                    replica = await self._replicas.fresh(ref.name)
                    if replica.ref != ref:
                        break
                    result = await result_view(replica).get()
                    if result != feed.result or time.monotonic() > feed.next_ping:
                        feed.publish(result)
                    # Each change is a write to every watcher, so a crowd is told less often.
                    await asyncio.sleep(_LIVE_SECONDS * min(1 + feed.watchers / 40, 3.5))
        finally:
            del self._feeds[ref]
            feed.publish(None)
