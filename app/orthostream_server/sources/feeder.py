"""What the worker that holds a source's lease does: feed its streams, keep its archive, and rebuild.

The projection is never saved. It is made again from the archive whenever a worker takes the source over or
a stream has to be built, while the old one goes on feeding.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress

from orthostream.errors import LimitError
from orthostream.result import Problem
from orthostream.sources.problems import stream_problems
from orthostream.sources.projection import Projector, paths_of, warm_up
from orthostream_server.errors import BrokenStream, NoSuchStream, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.archiving import Archivist
from orthostream_server.sources.log import Arrival, SourceLog
from orthostream_server.sources.notes import Fed, Seen, write_note
from orthostream_server.sources.outlet import Outlet
from orthostream_server.sources.replay import Replay
from orthostream_server.sources.state import Detached
from orthostream_server.sources.stretch import Portion, Stretch, stretches
from orthostream_server.streams.limits import limits_of
from orthostream_server.streams.replicas import Replicas

# Between rounds that feed events. A stream pays milliseconds for each, however few its rows.
_ROUND_SECONDS = 0.25
_EMPTY_ROUND_SECONDS = 0.03
_BUSY_SECONDS = 0.3  # spent on a backlog before its rows are sent
_IDLE_SECONDS = 1
_SEEN_SECONDS = 0.5
_RETRY_SECONDS = 2
_RESTING_SECONDS = 5
_CREATION_SECONDS = 60  # from attaching a stream to creating it
_SCRUB_SECONDS = 7  # after a removal, by when the streams' logs have been trimmed
# A stale stream is rebuilt after this many times the last rebuild's duration.
_BUSY_PAUSE, _QUIET_PAUSE, _AWAITED_PAUSE = 19, 2, 0.5
_QUIET_SECONDS, _BUSY_TURNS = 1.5, 2
_OVERTAKING_LAPS = 3  # in a backfill the old projection is as fast as the new, which would never catch up

log = logging.getLogger(__name__)


class LogRewound(Exception):
    """The store has lost entries that were read, as after a restore."""


class Feeder:
    def __init__(
        self, replicas: Replicas, source_log: SourceLog, archive: Archive, holder: str, settings: Settings
    ) -> None:
        self._settings = settings
        self._woken = asyncio.Event()
        self._outlets: dict[str, Outlet] = {}
        self._checked: dict[str, float] = {}  # when each unchanged stream was last looked at
        self._replicas, self._store, self._holder = replicas, replicas.store, holder
        self._log, self._archive = source_log, archive
        self._archivist = Archivist(self._store, source_log, archive, holder, self._catch_up)
        self._arrivals: list[Arrival] | None = None  # read, and not yet in a stretch
        self._stretches: list[Stretch] = []  # the log beyond the archive
        self._projected = 0  # how many of them the projection has had
        self._projection: Projector | None = None
        self._made_from = (0, 0)  # the version of the source's spec, and the archive's position in the log
        self._replay: Replay | None = None
        self._feeding, self._after_round = asyncio.Lock(), asyncio.Event()
        self._fed, self._seen = Fed(), (0, -math.inf)
        self._rebuilt, self._last_event, self._scrub_at = (0.0, 0.0), 0.0, math.inf

    def notice(self, name: str) -> None:
        """The log of this name in the store may have changed."""
        if name == self._log.ref.name or (self._log.cursor and name in self._log.state.streams):
            self._checked.pop(name, None)
            self._woken.set()

    async def feed(self) -> None:
        while True:
            start = time.monotonic()
            self._woken.clear()
            with suppress(StoreUnavailable):
                async with self._feeding:
                    await self._round()
                self._after_round.set()
            if self._projection is None or self._projected == len(self._stretches):
                with suppress(TimeoutError):
                    unseen = self._seen[0] < self._fed.position
                    await asyncio.wait_for(self._woken.wait(), _ROUND_SECONDS if unseen else _IDLE_SECONDS)
            pause = _ROUND_SECONDS if self._last_event >= start else _EMPTY_ROUND_SECONDS
            await asyncio.sleep(start + pause - time.monotonic())

    async def maintain(self) -> None:
        await asyncio.to_thread(warm_up)
        while True:
            self._after_round.clear()
            await self._after_round.wait()
            try:
                if self._needs_replay():
                    await self._rebuild()
                elif self._archivist.is_due(self._stretches[: self._projected]):
                    await self._archive_projected()
                if time.monotonic() > self._scrub_at:
                    await self._store.scrub()
                    self._scrub_at = math.inf
            except (StoreUnavailable, OSError) as error:
                log.warning("cannot keep a source's archive: %s", error, extra={"source": self._log.name})
                if self._projection is None and isinstance(error, OSError):
                    message = (
                        "The worker cannot read the archive, so no stream is fed. Its log has the cause."
                    )
                    with suppress(StoreUnavailable):
                        await self._note(Seen(problems=[Problem("archive_unreachable", message, True)]))
                await asyncio.sleep(_RETRY_SECONDS)

    async def _note(self, note: Fed | Seen) -> None:
        await write_note(self._store, self._log.ref, self._holder, note)

    async def _catch_up(self) -> None:
        def arrived(arrival: Arrival | None) -> None:
            if arrival and self._arrivals is not None:
                self._arrivals.append(arrival)
                self._last_event = time.monotonic() if arrival.posts else self._last_event
            elif self._arrivals is None:
                self._arrivals = []
            else:
                raise LogRewound

        await self._log.refresh(arrived)

    async def _round(self) -> None:
        await self._catch_up()
        state, count = self._log.state, len(self._arrivals or ())
        reached = await asyncio.gather(*(self._observe(*attached) for attached in state.streams.items()))
        assert self._arrivals is not None
        new = [
            arrival for arrival in self._arrivals[:count] if arrival.end.position > state.archived.position
        ]
        self._stretches += stretches(new, {outlet.fed.position for outlet in self._outlets.values()})
        del self._arrivals[:count]
        deadline = time.monotonic() + _BUSY_SECONDS
        while self._projection and self._projected < len(self._stretches) and time.monotonic() < deadline:
            await self._project(self._projection, self._stretches[self._projected])
        if await self._send() and all(reached) and self._projection:
            await self._publish(self._projection)

    async def _observe(self, name: str, attached: float) -> bool:
        """Whether the stream could be reached."""
        outlet, now = self._outlets.get(name), time.monotonic()
        try:
            # A source may have hundreds of finished tests, which should cost neither requests nor memory.
            if not (outlet and outlet.rests and now < self._checked.get(name, -math.inf) + _RESTING_SECONDS):
                self._checked[name] = now
                head = await self._store.head(name)
                if outlet is None or (head.ref, head.end) != (outlet.ref, outlet.progress.cursor):
                    replica = await self._replicas.at(head)
                    origin = replica.progress.activity.origin
                    if origin is None or origin.source != self._log.ref:
                        raise NoSuchStream(name)
                    if outlet is None or outlet.ref != head.ref:
                        outlet = self._outlets[name] = Outlet(self._store, head.ref)
                    outlet.progress, outlet.spec = replica.progress, replica.spec
                    outlet.limits = limits_of(replica, self._settings)
            outlet.observe(self._log)
        except NoSuchStream:
            self._outlets.pop(name, None)
            if self._store.now() > attached + _CREATION_SECONDS:
                await self._log.append([Detached(name, attached)], self._holder)
        except BrokenStream:
            self._outlets.pop(name, None)
        except StoreUnavailable:
            return False
        return True

    async def _project(self, projection: Projector, stretch: Stretch) -> None:
        fed = {name for name, outlet in self._outlets.items() if outlet.through is not None}
        for name in projection.cohorts.keys() - fed:
            del projection.cohorts[name]
        self._deliver(await asyncio.to_thread(stretch.project, projection))

    def _deliver(self, portions: dict[str, Portion]) -> None:
        """Of the next stretch."""
        end = self._stretches[self._projected].end
        for name, portion in portions.items():
            if outlet := self._outlets.get(name):
                outlet.queue(portion, end)
        self._projected += 1

    async def _send(self) -> bool:
        """Whether every stream took what it was sent."""

        async def send(outlet: Outlet) -> bool:
            waits = self._wants_replay(outlet) and (self._projection is not None or outlet.outdated)
            progress = min(round(self._replay.progress, 2), 0.99) if self._replay else 0
            try:
                await outlet.send(progress if waits else None)
            except (StoreUnavailable, NoSuchStream, BrokenStream):
                return False
            return True

        return all(await asyncio.gather(*map(send, self._outlets.values())))

    async def _publish(self, projection: Projector) -> None:
        last = self._stretches[self._projected - 1].end if self._projected else self._log.state.archived
        if last.position > self._fed.position:
            fed = Fed(last.position, projection.timeline.latest(), projection.timeline.end())
            await self._note(fed)
            self._fed = fed
        if self._seen[0] != last.position and time.monotonic() > self._seen[1] + _SEEN_SECONDS:
            await self._note(await asyncio.to_thread(Seen.of, projection, last.position))
            self._seen = last.position, time.monotonic()

    @staticmethod
    def _wants_replay(outlet: Outlet) -> bool:
        unfed = outlet.through is None and not outlet.closed
        return (outlet.can_rebuild and (outlet.outdated or unfed)) or (unfed and outlet.can_resume)

    def _needs_replay(self) -> bool:
        if self._projection is None:
            return True
        if any(outlet.is_replacing for outlet in self._outlets.values()):
            return False
        state, (version, position) = self._log.state, self._made_from
        if (
            version != state.version
            or position < state.removed
            or any(map(self._wants_replay, self._outlets.values()))
        ):
            return True
        kept = sum(file.events for file in state.files) + sum(stretch.events for stretch in self._stretches)
        needed = any(outlet.outlasts_retention for outlet in self._outlets.values())
        if (
            self._projection.survey.events > 1.5 * kept and not needed
        ):  # the rest have expired, and take memory
            return True
        stale = self._stale()
        pause: float = _QUIET_PAUSE if self._is_quiet else _BUSY_PAUSE
        pause = _AWAITED_PAUSE if any(outlet.awaited for outlet in stale) else pause
        return bool(stale) and time.monotonic() > self._rebuilt[0] + pause * self._rebuilt[1]

    @property
    def _is_quiet(self) -> bool:
        return time.monotonic() > self._last_event + _QUIET_SECONDS

    def _stale(self) -> list[Outlet]:
        """Those to build next for hindsight. Under traffic they take turns, since swapping in many holds up all."""
        stale = [
            outlet
            for outlet in self._outlets.values()
            if outlet.origin.awaits_hindsight and outlet.can_rebuild
        ]
        stale.sort(key=lambda outlet: outlet.origin.exact)
        return [
            outlet
            for turn, outlet in enumerate(stale)
            if turn < _BUSY_TURNS or outlet.awaited or self._is_quiet
        ]

    async def _archive_projected(self) -> None:
        async with self._feeding:
            done = self._stretches[: self._projected]
            for outlet in self._outlets.values() if done else ():
                outlet.mark(done[-1].end)
            await self._round()
        queries = [outlet.query for outlet in self._outlets.values() if outlet.query]
        try:
            await self._archivist.update(done, paths_of(self._log.source, queries))
        finally:
            async with self._feeding:
                archived = sum(stretch.end.position <= self._log.state.archived.position for stretch in done)
                del self._stretches[:archived]
                self._projected -= archived

    async def _rebuild(self) -> None:
        start = time.monotonic()
        await self._archive_projected()
        async with self._feeding:
            self._checked.clear()
            await self._round()
            state, source = self._log.state, self._log.source
            known = {state.archived, *(stretch.end for stretch in self._stretches)}
            complete = state.archived.position if any(s.events for s in self._stretches) else math.inf
            orders, outlets, stale = {}, {}, self._stale()
            for name, outlet in self._outlets.items():
                resumable = outlet.can_resume and outlet.fed in known
                outlet.lost |= outlet.frozen and not (resumable or outlet.closed)
                due = outlet.outdated or outlet in stale or not (resumable or outlet.closed)
                if due and outlet.can_rebuild and (outlet.origin.closed_at or 0) <= complete:
                    orders[name] = outlet.order(state)
                if name in orders or resumable:
                    outlets[name] = outlet
            queries = {name: outlet.query for name, outlet in outlets.items() if outlet.query}
            self._replay = replay = Replay(source, queries, orders, self._settings.max_stream_bytes)
        try:
            await asyncio.to_thread(replay.run, self._archive, state.files, self._store.now())
            ahead = await self._overtake(replay.projection)
        finally:
            replay.abandoned.set()
            self._replay = None
        async with self._feeding:
            self._swap(replay, outlets)
            for portions in ahead:
                self._deliver(portions)
        if self._made_from[1] < state.removed:
            self._scrub_at = min(self._scrub_at, time.monotonic() + _SCRUB_SECONDS)
        self._made_from = state.version, state.archived.position
        self._rebuilt = time.monotonic(), time.monotonic() - start
        times = {"seconds": round(self._rebuilt[1], 4), "reading_seconds": round(replay.reading_seconds, 4)}
        facts = {
            "source": self._log.name,
            "events": sum(file.events for file in state.files),
            "built": list(orders),
        }
        log.info("replayed a source", extra=facts | times)
        self._woken.set()

    async def _overtake(self, projection: Projector) -> list[dict[str, Portion]]:
        """Give a new projection what the old one has had meanwhile, so that no stream waits for that."""
        ahead: list[dict[str, Portion]] = []
        for _ in range(_OVERTAKING_LAPS):
            for stretch in self._stretches[len(ahead) : self._projected]:
                ahead.append(await asyncio.to_thread(stretch.project, projection))
        return ahead

    def _swap(self, replay: Replay, outlets: dict[str, Outlet]) -> None:
        at, projection = self._log.state.archived, replay.projection
        caught_up = self._stretches[-1].end.position if self._stretches else 0
        for name, outlet in self._outlets.items():
            built = replay.built.get(name)
            if outlets.get(name) is not outlet:
                outlet.disconnect()
            elif isinstance(built, Exception):
                cause = None if isinstance(built, LimitError) else built
                log.error("cannot build a stream", exc_info=cause, extra={"stream": name})
                outlet.fail(built)
            elif built:
                outlet.replace(replay.orders[name], built, at, caught_up)
            else:
                outlet.lost |= outlet.outlasts_retention
                outlet.resume(stream_problems(projection, projection.cohorts[name]))
        self._projection, self._projected, self._seen = projection, 0, (0, -math.inf)
