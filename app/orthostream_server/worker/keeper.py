"""What a worker does for a stream: follow its log, refit, report, and keep the log short."""

import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from orthostream.engine.footprint import Footprint
from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.result import Result
from orthostream_server.errors import LeaseLost, NoSuchStream, ServiceError
from orthostream_server.settings import MIB, Settings
from orthostream_server.store.base import Head, Ref
from orthostream_server.streams.limits import measure
from orthostream_server.streams.origin import EDITS
from orthostream_server.streams.positions import Span, reached
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import PAUSE_SECONDS, Kind, Record, State, positioned
from orthostream_server.streams.summary import SUMMARY_NOTE, Summary, summarise
from orthostream_server.worker.refits import SMALL_STREAM, Job, RefitFailed, RefitProcess, RefitThreads

if TYPE_CHECKING:
    from orthostream_server.alerts import Notifier

Urgency = Literal["urgent", "routine"]

_ALERTS_NOTE = "alerts"
_REPORT_SECONDS = 1
_REPORT_SHARE = 0.1  # of the time, which reports on one large stream may take
_LONGEST_LEASE = 2.5  # times the setting
_TRIM_SECONDS = 5  # entries outlive their checkpoint this long, for replicas that are a little behind
_KEPT_BYTES = 16 * MIB  # but no more of them than this, or than the checkpoint's size
_COSTLY_BYTES, _COSTLY_FEATURES, _SLOW_REFIT_SECONDS = 256 * MIB, 300, 5
_CROWD = 100  # streams with work in hand, which repay the seconds that the process takes to start
_BURST_GAP_SECONDS, _LONGEST_BURST_SECONDS = 0.1, 0.3
_IDLE_SAVING_RATE = MIB  # bytes a second: a large stream stays idle longer before it is worth compacting

log = logging.getLogger(__name__)


class Visit(NamedTuple):
    """What a stream needs next."""

    again: float = math.inf  # seconds until another visit, even if nothing changes
    refit: Urgency | None = None
    elsewhere: bool = False  # another worker has it until then


@dataclass
class _Tenure:
    ref: Ref
    leased_until: float = 0  # the times here are this process's monotonic ones
    changed: tuple[float, float] = (-1, 0)  # the last change's time in the log, and when it was seen here
    reported: tuple[int, float] = (0, 0)  # a position, and when the next report may follow
    saved_build: str = ""
    slow: bool = False  # its last refit was
    saved_at: float = field(default_factory=time.monotonic)


def _is_costly(size: Footprint) -> bool:
    return size.working_bytes + 3 * size.refit_bytes > _COSTLY_BYTES or size.features > _COSTLY_FEATURES


class Keeper:
    def __init__(self, replicas: Replicas, settings: Settings, notifier: "Notifier | None") -> None:
        self._replicas, self._store, self._settings = replicas, replicas.store, settings
        self._notifier = notifier
        self._holder = secrets.token_hex(8)
        self._tenures: dict[str, _Tenure] = {}
        self._threads, self._process = RefitThreads(settings.refit_threads), RefitProcess()

    async def visit(self, name: str) -> Visit:
        try:
            head = await self._store.head(name)
        except NoSuchStream:
            self.forget(name, unload=True)
            return Visit()
        if head.trimmed == head.end.position:  # compact, which only a stream with nothing left to do is
            self.forget(name)
            return Visit()
        if wait := await self._lease(head.ref):
            return Visit(wait, elsewhere=True)
        tenure = self._tenures[name]
        replica = await self._replicas.at(head)
        again = await self._report(tenure, replica)
        finished = again == math.inf and replica.progress.settled and not self._has_alerts(name)
        again = min(again, await self._compact(tenure, replica, head, finished))
        urgency = self._urgency(tenure, replica)
        if urgency and (wait := self._until_burst_ends(tenure, replica)) > 0:
            return Visit(min(again, wait))
        if not (replica.progress.settled or urgency):
            again = min(again, PAUSE_SECONDS - self._idle(tenure, replica))
        return Visit(again, urgency)

    async def refit(self, name: str, step_aside: Callable[[], object] = lambda: None) -> Urgency | None:
        """Make and publish one refit, and say whether another is due. A costly one first calls `step_aside`."""
        tenure = self._tenures.get(name)
        if tenure is None or await self._lease(tenure.ref):
            return None
        replica = self._replicas.held(name) or await self._replicas.fresh(name)
        if tenure.slow or _is_costly(await replica.use(lambda state: measure(state.stream))):
            step_aside()
            async with self._process.turn:
                return await self._refit(tenure, replica, costly=True)
        return await self._refit(tenure, replica, costly=False)

    async def _refit(self, tenure: _Tenure, replica: Replica, costly: bool) -> Urgency | None:
        name, settle = tenure.ref.name, self._should_settle(tenure, replica)
        if self._tenures.get(name) is not tenure:  # deleted or taken over while it waited
            return None
        job, positions = await replica.use(lambda state: (state.stream.plan_refit(settle), state.positions))
        if job is None:
            return None
        start, cpu = time.monotonic(), time.process_time()
        try:
            refit = await self._run(job, replica, costly)
        except RefitFailed:
            if self._tenures.get(name) is not tenure:  # `forget` ended it
                return None
            raise
        seconds = time.monotonic() - start
        tenure.slow = min(seconds, math.inf if costly else time.process_time() - cpu) > _SLOW_REFIT_SECONDS
        record: Record = Kind.REFIT, refit
        if replica.progress.activity.origin:  # a rebuild may have replaced the stream that this is for
            record = positioned([Span(EDITS, edits := reached(positions, EDITS), edits)], [record])
        await replica.append([record], {}, self._holder)
        log.debug("refitted", extra={"stream": name, "seconds": round(seconds, 3)})
        return self._urgency(tenure, replica)

    async def _run(self, job: Job, replica: Replica, costly: bool) -> bytes:
        name, rows = replica.ref.name, replica.progress.n + replica.progress.backlog
        if costly:
            return await self._process.run(job, name)
        in_a_crowd = rows < SMALL_STREAM and len(self._tenures) >= _CROWD
        if in_a_crowd and (refit := await self._process.run_unless_busy(job, name)):
            return refit
        return await self._threads.run(job, rows)

    async def note_broken(self, name: str) -> None:
        """So that the list can say so without loading the stream."""
        if tenure := self._tenures.get(name):
            with suppress(ServiceError):
                note = msgspec.json.encode(Summary(0, None, "broken"))
                await self._store.set_note(tenure.ref, self._holder, SUMMARY_NOTE, note)
                tenure.reported = (0, 0)

    def forget(self, name: str, *, unload: bool = False) -> None:
        self._tenures.pop(name, None)
        if self._process.stream == name:
            self._process.stop()
        if self._notifier:
            self._notifier.release(name)
        if unload:
            self._replicas.drop(self._replicas.held(name))

    async def renew(self, working_on: set[str]) -> None:
        """Keep the leases of streams with work in hand. The others lapse, which costs nothing."""
        for name, tenure in list(self._tenures.items()):
            if name in working_on or self._has_alerts(name):
                try:
                    await self._lease(tenure.ref)
                except NoSuchStream:
                    if self._tenures.get(name) is tenure:
                        self.forget(name, unload=True)
                except ServiceError:
                    continue

    async def resign(self) -> None:
        self._process.stop()
        for tenure in list(self._tenures.values()):
            if tenure.leased_until > time.monotonic():
                with suppress(NoSuchStream):
                    await self._store.lease(tenure.ref, self._holder, 0)

    async def _lease(self, ref: Ref) -> float:
        """0 if this worker holds the lease, or else the seconds until it may."""
        tenure, now = self._tenures.get(ref.name), time.monotonic()
        # Short leases pass on quickly after a crash, but renewing many of them would crowd out the work.
        seconds = self._settings.lease_seconds * min(1 + len(self._tenures) / 200, _LONGEST_LEASE)
        if tenure and tenure.ref == ref and tenure.leased_until - now > seconds / 2:
            return 0
        if self._notifier and tenure and tenure.leased_until < now:
            self._notifier.release(ref.name)  # another worker may have sent alerts meanwhile
            tenure.reported = (0, 0)
        if wait := await self._store.lease(ref, self._holder, seconds):
            self.forget(ref.name)
            return wait
        tenure = self._tenures.get(ref.name)
        if tenure is None or tenure.ref != ref:
            self.forget(ref.name)  # any earlier stream of this name
            tenure = self._tenures[ref.name] = _Tenure(ref)
        tenure.leased_until = now + seconds
        return 0

    def _idle(self, tenure: _Tenure, replica: Replica) -> float:
        """Seconds since a user changed the stream, even if the store's clock has since been set back."""
        changed = replica.progress.activity.changed
        if changed != tenure.changed[0]:
            tenure.changed = (changed, time.monotonic() - max(replica.now() - changed, 0))
        return time.monotonic() - tenure.changed[1]

    def _should_settle(self, tenure: _Tenure, replica: Replica) -> bool:
        return replica.progress.activity.awaited or self._idle(tenure, replica) >= PAUSE_SECONDS

    def _urgency(self, tenure: _Tenure, replica: Replica) -> Urgency | None:
        progress = replica.progress
        if progress.settled or not (progress.refit_due or self._should_settle(tenure, replica)):
            return None
        return "urgent" if progress.backlog or progress.activity.awaited else "routine"

    def _until_burst_ends(self, tenure: _Tenure, replica: Replica) -> float:
        """A large batch is often the first of many, and the next may call for a refit that replaces this one."""
        progress = replica.progress
        if (
            progress.activity.awaited
            or progress.backlog < SMALL_STREAM
            or progress.n + progress.backlog >= SHORT_STREAM
        ):
            return 0
        lag = progress.activity.worker_lag(replica.now())
        return min(_BURST_GAP_SECONDS - self._idle(tenure, replica), _LONGEST_BURST_SECONDS - lag)

    def _has_alerts(self, name: str) -> bool:
        return bool(self._notifier and self._notifier.undelivered(name))

    async def _report(self, tenure: _Tenure, replica: Replica) -> float:
        """Note the stream's summary and raise its alerts. Returns the seconds until that is due again."""
        position, when = tenure.reported
        if position == replica.progress.cursor.position:
            return math.inf
        if (wait := when - time.monotonic()) > 0:
            return wait

        def report(state: State) -> tuple[Result, Summary, float]:
            start, result = time.thread_time(), state.stream.result()
            return result, summarise(state, result), time.thread_time() - start

        ref, (result, summary, cost) = tenure.ref, await replica.use(report)
        await self._store.set_note(ref, self._holder, SUMMARY_NOTE, msgspec.json.encode(summary))
        if self._notifier:
            load = partial(self._store.note, ref, _ALERTS_NOTE)
            await self._notifier.observe(*ref, result, load, partial(self._save_alerts, ref))
        tenure.reported = (summary.position, time.monotonic() + max(_REPORT_SECONDS, cost / _REPORT_SHARE))
        return math.inf

    async def _save_alerts(self, ref: Ref, ledger: bytes) -> bool:
        try:
            await self._store.set_note(ref, self._holder, _ALERTS_NOTE, ledger)
        except (LeaseLost, NoSuchStream):
            return False
        return True

    async def _compact(self, tenure: _Tenure, replica: Replica, head: Head, finished: bool) -> float:
        """Checkpoint and trim as needed. Returns the seconds until there may be more of that to do."""
        settings, size, end = self._settings, replica.progress.nbytes, head.end.position
        until_idle = settings.compact_seconds + size / _IDLE_SAVING_RATE - self._idle(tenure, replica)
        # A checkpoint costs its size, so it waits for at least as much log: a constant cost per event.
        longest_log = min(max(min(8 * size, size + 96 * MIB), MIB), settings.max_log_bytes // 2)
        saved, trimmed = head.saved, head.trimmed
        # What a rebuild has replaced may hold an erased user, so it does not wait.
        build = origin.build if (origin := replica.progress.activity.origin) else ""
        if end - saved >= longest_log or (end > saved and (until_idle <= 0 or build != tenure.saved_build)):
            at, chunks = await replica.use(lambda state: (state.cursor, state.to_chunks()))
            await self._store.trim(head.ref, self._holder, saved)  # first, to make room
            await self._store.save(head.ref, self._holder, at, chunks)
            # A replica that is further behind than the checkpoint's size does better to load it.
            trimmed = max(saved, at.position - max(size, _KEPT_BYTES))
            await self._store.trim(head.ref, self._holder, trimmed)
            saved, tenure.saved_at, tenure.saved_build = at.position, time.monotonic(), build
        if until_idle <= 0 and finished and tenure.reported[0] == saved == end:
            await self._store.trim(head.ref, self._holder, end)
            self.forget(head.ref.name)
            return math.inf
        again = until_idle if until_idle > 0 else settings.compact_seconds
        if trimmed < saved - 1:
            until_trim = min(tenure.saved_at + _TRIM_SECONDS - time.monotonic(), until_idle)
            if until_trim > 0:
                return min(again, until_trim)
            await self._store.trim(head.ref, self._holder, saved - 1)  # not compact: there is more to do
        return again
