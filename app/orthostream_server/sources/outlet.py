"""The worker's end of one stream that reads a source: what the stream needs, and what is on its way to it."""

import secrets

from orthostream.errors import InputError, LimitError
from orthostream.result import Problem
from orthostream.spec import Spec
from orthostream.spec.query import Query
from orthostream_server.sources.log import SourceLog, Writer
from orthostream_server.sources.replay import Built, Order, recipe_of
from orthostream_server.sources.state import SourceState
from orthostream_server.sources.stretch import Portion
from orthostream_server.store.base import Cursor, Ref, Store
from orthostream_server.streams.limits import StreamLimits
from orthostream_server.streams.origin import EDITS, Origin
from orthostream_server.streams.positions import Span, reached
from orthostream_server.streams.state import Kind, Progress, Record, origin_change, positioned

_EXPIRED = "Some of this stream's events have passed the source's retention, so it cannot be built again. "


class Outlet:
    """Set `progress`, `spec` and `limits` from the stream, and then call `observe`."""

    progress: Progress
    spec: Spec
    limits: StreamLimits
    origin: Origin
    query: Query | None  # None if the stream's spec no longer fits the source's

    def __init__(self, store: Store, ref: Ref) -> None:
        self.ref = ref
        self.through: int | None = None  # how far in the source's log it has its rows, if it is being fed
        self.failure: Problem | None = None
        self.lost = False  # it can be neither fed in full nor built again
        self.stale, self.problems = False, list[Problem]()  # as its cohort has them
        self._writer = Writer(store, ref)
        self._build, self._queued = "", 0  # its input, and the position there once the outbox is in
        self._outbox: list[tuple[Span, Record]] = []
        self._unchecked: list[bytes] = []  # its batches that have not been held to the limits
        self._replacement: Record | None = None
        self._replacing = False  # until the stream is next seen with its replacement, or without
        self._held_until = 0
        self._time: float | None = None
        self._parsed: object = None

    def observe(self, log: SourceLog) -> None:
        progress = self.progress
        assert progress.activity.origin
        self.origin, self.awaited = progress.activity.origin, progress.activity.awaited
        self.edits, self.revision = reached(progress.positions, EDITS), progress.revision
        position = progress.positions.get(self.origin.build)
        self.fed = Cursor(position.at, position.note.decode()) if position else Cursor(0, "")
        if self._parsed != (log.state.version, self.edits):
            self._parsed, self.failure = (log.state.version, self.edits), None
            try:
                self.query = Query.parse(log.source, self.origin.fields)
                self.recipe = recipe_of(log.source, self.query)
            except InputError as error:
                self.query, self.recipe = None, ""
                self.failure = Problem(
                    "source_changed", f"The source no longer fits this stream's {error}.", True
                )
        self.frozen = self.query is not None and self.query.experiment in log.state.expired
        longest = max(self.spec.window_of(outcome)[1] for outcome in self.spec.outcomes)
        # Only the projection in memory still knows the units whose exposures expired while their windows were open.
        self.outlasts_retention = self.frozen and bool(progress.pending) and longest > log.source.retention
        self.outdated = self.recipe != self.origin.recipe or self.origin.exact < log.state.removed
        self.outdated |= self.query is not None and self.query.spec != self.spec
        if self.origin.build == self._build:
            self._replacement = None
            self._outbox = [(span, record) for span, record in self._outbox if span.end > self.fed.position]
        self._replacing = self._replacement is not None
        expected = self._build, self._outbox[0][0].start if self._outbox else self._queued
        if not self._replacement and (self.closed or (self.origin.build, self.fed.position) != expected):
            self.disconnect()

    @property
    def closed(self) -> bool:
        return self.origin.closed_at is not None

    @property
    def rests(self) -> bool:
        due = (self.outdated or self.origin.awaits_hindsight) and self.can_rebuild
        return self.closed and not self._replacing and self.origin.rebuilding is None and not due

    @property
    def can_rebuild(self) -> bool:
        return not (self.failure or self.frozen or self._replacing)

    @property
    def can_resume(self) -> bool:
        return not (self.failure or self.closed or self.lost) and self.recipe == self.origin.recipe

    @property
    def is_replacing(self) -> bool:
        return self._replacing

    def order(self, state: SourceState) -> Order:
        assert self.query
        removed = self.origin.exact < state.removed <= state.archived.position
        revised = self.origin.build and (self.recipe != self.origin.recipe or removed)
        return Order(
            self.origin, self.revision + bool(revised), self.edits, self.recipe, self.query.to_dict()
        )

    def disconnect(self) -> None:
        self.through, self._outbox, self._unchecked, self._replacement = None, [], [], None

    def resume(self, problems: list[Problem]) -> None:
        """Go on from where the stream has got to."""
        if self.through is None:
            self._build, self._queued, self.through = self.origin.build, self.fed.position, self.fed.position
            self.stale, self.problems = False, problems

    def fail(self, error: Exception) -> None:
        if isinstance(error, LimitError):
            message = f"This stream is no longer fed, though its source keeps the events: {error}."
            self.failure = Problem("too_large", message, True)
        else:
            cause = error if isinstance(error, InputError) else "see the worker's log"
            self.failure = Problem("rebuild_failed", f"This stream could not be built: {cause}.", True)
        self.disconnect()

    def replace(self, order: Order, built: Built, at: Cursor, held_until: int) -> None:
        """Swap in a stream that was built up to `at`, once its rows up to `held_until` can go with it."""
        self._build, self._outbox, self._unchecked = secrets.token_hex(8), [], []
        self._queued = self.through = at.position
        self.stale, self.problems, self._time = False, built.problems, None
        self._held_until = held_until if order.origin.closed_at is None else 0
        made = {"build": self._build, "recipe": order.recipe, "exact": at.position}
        made |= {"spec": order.spec, "stale": False, "problems": built.problems}
        spans = [
            Span(EDITS, order.edits, order.edits + 1),
            Span(self._build, 0, at.position, at.token.encode()),
        ]
        self._replacing = True
        self._replacement = positioned(spans, [origin_change(made), (Kind.REPLACE, built.stream)])

    def queue(self, portion: Portion, end: Cursor) -> None:
        """The rows of the log up to `end`, unless it has them. A stream with none is left in peace."""
        batches, stale, time, self.problems = portion
        if self.through is None or self.through >= end.position:
            return
        records = [(Kind.EVENTS, batch.to_bytes()) for batch in batches]
        self._unchecked += [packed for _, packed in records]
        records += [origin_change({"stale": True})] if stale and not self.stale else []
        if time != self._time and (records or self._outbox or self._replacing or self.progress.pending):
            records.append(origin_change({"time": time}))
            self._time = time
        self.through, self.stale = end.position, self.stale or stale
        if records:
            self._queue(records, end)

    def mark(self, end: Cursor) -> None:
        """Record in the stream that it has its rows up to `end`, so that the log can be trimmed that far."""
        if self.through is not None and self._queued < end.position <= self.through:
            self._queue([], end)

    def _queue(self, records: list[Record], end: Cursor) -> None:
        span = Span(self._build, self._queued, end.position, end.token.encode())
        self._outbox.append((span, positioned([span], records)))
        self._queued = end.position

    async def send(self, rebuilding: float | None) -> None:
        """Append what waits. Sent twice, it applies once."""
        if self._replacement and (self.through or 0) < self._held_until:
            return
        if self._unchecked and not self._replacing:
            try:
                await self.limits.check_size(self._unchecked)
            except LimitError as error:
                self.fail(error)
                rebuilding = None
        self._unchecked = []
        records = [*filter(None, [self._replacement]), *(record for _, record in self._outbox)]
        status = {"rebuilding": rebuilding, "frozen": self.frozen, "problems": self._all_problems()}
        if not self._replacing and any(getattr(self.origin, name) != value for name, value in status.items()):
            records.append(positioned([Span(EDITS, self.edits, self.edits)], [origin_change(status)]))
        if records:
            await self._writer.append(records)
            self._replacement = None

    def _all_problems(self) -> list[Problem]:
        if self.failure and not self.closed:
            return [self.failure]
        kept = [problem for problem in self.origin.problems if problem.code != "events_expired"]
        problems = kept if self.through is None else self.problems
        if self.frozen and not self.closed and not self.can_resume:
            return [*problems, Problem("events_expired", _EXPIRED + "It misses later events.", True)]
        if self.frozen and (self.outdated or self.origin.stale):
            message = "It does not reflect later erasures, retractions, or events that revise earlier ones."
            return [*problems, Problem("events_expired", _EXPIRED + message)]
        return problems
