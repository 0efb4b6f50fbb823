"""Decides which stream the worker attends to next."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress

from orthostream_server.errors import BrokenStream, LeaseLost, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.sources.feeders import Feeders
from orthostream_server.startup import open_store, prepare_process
from orthostream_server.store import make_store
from orthostream_server.streams.origin import is_source
from orthostream_server.streams.replicas import Replicas
from orthostream_server.worker.keeper import Keeper, Urgency

_VISITORS = 8
_TURN_SECONDS = 2
_VISIT_SPACING = 0.02  # between visits to one stream, so that each folds many small commits at once
_SWEEP_SECONDS = 5
_RETRY_SECONDS = 0.5
_BROKEN_SECONDS = 10
# A refit's place in the queue is a deadline, so urgent ones go first but cannot starve the others.
_PATIENCE: dict[Urgency, float] = {"urgent": 0, "routine": 5}

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(self, replicas: Replicas, keeper: Keeper, feeders: Feeders, settings: Settings) -> None:
        self._feeders = feeders
        self._replicas, self._store, self._keeper, self._settings = replicas, replicas.store, keeper, settings
        self._timers: dict[str, tuple[float, asyncio.Handle]] = {}
        self._not_before: dict[str, float] = {}
        self._to_visit: asyncio.Queue[str] = asyncio.Queue()
        self._queued: set[str] = set()
        self._visiting: dict[str, bool] = {}  # whether it has changed again meanwhile
        self._deadlines: dict[str, float] = {}
        self._refit_wanted = asyncio.Event()
        self._refitting: set[str] = set()
        self._refit_failed: dict[str, float] = {}
        self._complained = -math.inf

    async def run(self) -> None:
        jobs = [self._listen(), self._sweep_often(), self._renew(), self._replicas.keep_up(follow=False)]
        jobs += [self._visit_streams() for _ in range(_VISITORS)]
        async with asyncio.TaskGroup() as group:
            jobs += [self._refit_streams(group) for _ in range(self._settings.refit_threads)]
            for job in jobs:
                group.create_task(job)

    async def _listen(self) -> None:
        while True:
            with self._surviving():
                async with aclosing(self._store.changes()) as changes:
                    async for names in changes:
                        if not names:  # newly subscribed, so changes until now were missed
                            await self._sweep()
                        for name in names:
                            self._feeders.notice(name)
                            if not is_source(name):
                                self._visit_in(name, 0)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _sweep_often(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with self._surviving():
                await self._sweep()

    async def _sweep(self) -> None:
        """Find work whose announcement was missed. A stream with a visit coming soon is left to that."""
        for head, _ in await self._store.heads():
            name = head.ref.name
            if is_source(name):
                self._feeders.notice(name)
            elif head.trimmed < head.end.position and name not in self._visiting:
                self._visit_in(name, _SWEEP_SECONDS if name in self._timers else 0)
        now = time.monotonic()
        self._not_before = {name: when for name, when in self._not_before.items() if when > now}

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._settings.lease_seconds / 4)
            await self._keeper.renew({*self._visiting, *self._deadlines, *self._refitting})

    def _visit_in(self, name: str, seconds: float) -> None:
        if name in self._visiting:
            self._visiting[name] = True
        elif name not in self._queued and seconds < math.inf:
            when = max(time.monotonic() + seconds, self._not_before.get(name, 0))
            if timer := self._timers.get(name):
                if timer[0] <= when:
                    return
                timer[1].cancel()
            delay = when - time.monotonic()
            self._timers[name] = (when, asyncio.get_running_loop().call_later(delay, self._enqueue, name))

    def _enqueue(self, name: str) -> None:
        del self._timers[name]
        self._queued.add(name)
        self._to_visit.put_nowait(name)

    async def _visit_streams(self) -> None:
        while True:
            name = await self._to_visit.get()
            self._queued.remove(name)
            self._visiting[name] = False
            again = _RETRY_SECONDS
            self._not_before[name] = time.monotonic() + _VISIT_SPACING
            with self._surviving(name, self._not_before):
                try:
                    visit = await self._keeper.visit(name)
                except BrokenStream:
                    await self._keeper.note_broken(name)
                    raise
                again = visit.again
                if visit.elsewhere:
                    self._not_before[name] = time.monotonic() + again
                self._want_refit(name, visit.refit)
                if visit.refit and name in self._refit_failed:
                    again = min(again, _RETRY_SECONDS)
            self._visit_in(name, 0 if self._visiting.pop(name) else again)

    def _want_refit(self, name: str, urgency: Urgency | None) -> None:
        now = time.monotonic()
        if urgency and name not in self._refitting and self._refit_failed.get(name, 0) <= now:
            self._refit_failed.pop(name, None)
            self._deadlines[name] = min(self._deadlines.get(name, math.inf), now + _PATIENCE[urgency])
            self._refit_wanted.set()

    async def _refit_streams(self, group: asyncio.TaskGroup) -> None:
        while True:
            while not self._deadlines:
                self._refit_wanted.clear()
                await self._refit_wanted.wait()
            name = min(self._deadlines, key=self._deadlines.__getitem__)
            del self._deadlines[name]
            self._refitting.add(name)
            # One that is costly, or turns out slow, goes on without keeping its place from the others.
            done = asyncio.Event()
            group.create_task(self._refit(name, done))
            with suppress(TimeoutError):
                async with asyncio.timeout(_TURN_SECONDS):
                    await done.wait()

    async def _refit(self, name: str, done: asyncio.Event) -> None:
        urgency = None
        with self._surviving(name, self._refit_failed):
            urgency = await self._keeper.refit(name, done.set)
        self._refitting.remove(name)
        self._want_refit(name, urgency)
        self._visit_in(name, 0)
        done.set()

    @contextmanager
    def _surviving(self, name: str = "", held_off: dict[str, float] | None = None) -> Iterator[None]:
        """Neither one stream's failure nor the store's stops the worker. `held_off` notes when to retry."""
        held_off, start = {} if held_off is None else held_off, time.monotonic()
        try:
            yield
        except NoSuchStream:
            self._keeper.forget(name, unload=True)
        except LeaseLost:
            log.info("another worker has taken over a stream", extra={"stream": name})
            self._keeper.forget(name)
        except StoreUnavailable as error:
            held_off[name] = time.monotonic() + _RETRY_SECONDS
            if time.monotonic() - self._complained > _SWEEP_SECONDS:
                self._complained = time.monotonic()
                log.warning("%s", error)
        except Exception as error:
            held_off[name] = time.monotonic() + max(_BROKEN_SECONDS, 4 * (time.monotonic() - start))
            if not isinstance(error, BrokenStream):  # logged where it broke
                log.exception("work on a stream failed, and will be retried", extra={"stream": name})


async def work(settings: Settings) -> None:
    notifier = None
    if settings.webhook_urls:
        from orthostream_server.alerts import Notifier

        notifier = Notifier(settings.webhook_urls, settings.webhook_secret or "")
    store = make_store(settings)
    try:
        await open_store(store)
        prepare_process()
        replicas = Replicas(store, settings.cache_bytes)
        keeper = Keeper(replicas, settings, notifier)
        feeders = Feeders(replicas, settings)
        running = asyncio.create_task(Scheduler(replicas, keeper, feeders, settings).run())
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, running.cancel)
        log.info("the worker is ready")
        with suppress(asyncio.CancelledError):
            await running
        await feeders.stop()
        if notifier:
            await notifier.aclose()
        with suppress(StoreUnavailable):
            await keeper.resign()
    finally:
        await store.close()
