"""What the log's entries and a checkpoint mean. Folding the same entries gives every process one state."""

import math
import struct
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from orthostream import storage
from orthostream.data.changes import Change
from orthostream.data.layout import Batch
from orthostream.errors import FormatError
from orthostream.stream import Stream
from orthostream_server.store.base import Chunks, Cursor, Entry, in_chunks
from orthostream_server.streams.migrations import upgrade_activity
from orthostream_server.streams.origin import EDITS, Origin
from orthostream_server.streams.positions import Position, Positions, Span, advanced, reached

PAUSE_SECONDS = 1.5  # a stream that has been quiet this long is due its settling refit
# Until then, adding events may fit a starting model: slow, and dependent on how they are grouped.
YOUNG_STREAM = 64
_RACE_SECONDS = 60
_RATE_SECONDS = 5.0  # the event rate forgets with this time constant
_JOIN_SECONDS = 0.2  # events this close together are added as one batch, and so share a time in the history


class Kind(IntEnum):
    EVENTS = 0
    NUISANCE_EVENTS = 1
    ALLOCATION = 2  # of formats 1 and 2: a split for every later event, whatever its time
    END_WINDOWS = 3  # of formats 1 and 2: every open unit steps, and the stream goes on
    REFIT = 4
    WAITING = 5  # someone is waiting for the stream to settle
    POSITIONED = 6  # records that apply only if their spans start where the stream has got to
    CHANGE = 7  # of the split, or of how the estimates are read
    CLOSE = 8
    ORIGIN = 9  # new values for some fields of the stream's `Origin`
    REPLACE = 10  # the whole stream, built again from its source
    ARCHIVE = 11  # whether the stream is put away


Record = tuple[Kind, bytes]
_ENTRY_START, _RECORD_START = struct.Struct(">BBdBI"), struct.Struct(">BBBI")
_decode_entry = msgspec.msgpack.Decoder(tuple[float, list[tuple[Kind, memoryview]]]).decode
_decode_positioned = msgspec.msgpack.Decoder(tuple[list[Span], list[tuple[Kind, memoryview]]]).decode


def encode_entry(time: float, records: Sequence[Record]) -> bytes:
    """MessagePack of (time, records). It is framed by hand because `join` lets other threads run as it copies."""
    parts = [_ENTRY_START.pack(0x92, 0xCB, time, 0xDD, len(records))]
    for kind, payload in records:
        parts += _RECORD_START.pack(0x92, kind, 0xC6, len(payload)), payload
    return b"".join(parts)


def positioned(spans: Sequence[Span], records: Sequence[Record]) -> Record:
    """One record that applies all of these and moves the positions, or else does nothing."""
    return Kind.POSITIONED, msgspec.msgpack.encode((spans, records))


def origin_change(fields: dict[str, Any]) -> Record:
    return Kind.ORIGIN, msgspec.json.encode(fields)


def as_chunks(header: bytes, stream: memoryview) -> Chunks:
    return [header, *in_chunks(stream)]


class Activity(msgspec.Struct):
    """What the service tracks beside the estimator. Times are the store's, in seconds since 1970."""

    changed: float = 0  # by a user, not a refit
    last_event: float | None = None
    rate: float = 0  # as of the last event
    due_since: float | None = None  # when the next refit became due, if it has
    awaited: bool = False
    origin: Origin | None = None
    archived: bool = False
    request_hash: str = "xxh3"  # a quick one: a receipt only tells a retry from a sender's slip

    def in_order(self, time: float) -> float:
        """Writers race, so an entry's time may be a little before the last one's. Far before, a clock was mended."""
        return self.changed if 0 < self.changed - time < _RACE_SECONDS else time

    def event_rate(self, now: float) -> float:
        return self.rate * math.exp(-(self.last_event_age(now) or 0) / _RATE_SECONDS)

    def last_event_age(self, now: float) -> float | None:
        return None if self.last_event is None else max(now - self.last_event, 0)

    def worker_lag(self, now: float) -> float:
        return 0 if self.due_since is None else max(now - self.due_since, 0)


class Progress(NamedTuple):
    """The cheap facts about a state, which stay readable while a thread changes it."""

    cursor: Cursor
    n: int
    pending: int
    theta: list[float | None]
    backlog: int
    refit_due: bool  # even if events keep coming
    settled: bool
    nbytes: int
    activity: Activity
    positions: Positions
    closed: bool
    revision: int


def _lost_as_late(stream: Stream) -> int:
    ledger = stream.state.admission.ledger
    return sum(count for name, count in ledger.counts().items() if name.startswith("late_")) if ledger else 0


class State:
    """A stream as of one place in its log."""

    def __init__(self, stream: Stream, activity: Activity, cursor: Cursor) -> None:
        self.stream = stream
        self.activity = activity
        self.cursor = cursor
        self.positions: Positions = {}
        self._set_origin(activity.origin)

    def header(self) -> bytes:
        """The service's own part of a checkpoint."""
        return msgspec.json.encode(msgspec.structs.asdict(self.activity) | {"positions": self.positions})

    def to_chunks(self) -> Chunks:
        return as_chunks(self.header(), memoryview(self.stream.to_bytes()))

    @classmethod
    def from_chunks(cls, chunks: Chunks, cursor: Cursor) -> "State":
        stream = Stream.from_bytes(saved := b"".join(chunks[1:]))
        try:
            header = upgrade_activity(msgspec.json.decode(chunks[0], type=dict), saved)
            state = cls(stream, msgspec.convert(header, Activity), cursor)
            state.positions = msgspec.convert(header["positions"], dict[str, Position])
            return state
        except msgspec.DecodeError as error:
            raise FormatError("the saved data is damaged; restore it from a backup") from error

    def progress(self) -> Progress:
        stream = self.stream
        counts = (stream.n, stream.pending, stream.theta, stream.backlog)
        activity = msgspec.structs.replace(self.activity)
        facts = (stream.refit_due(False), stream.settled, stream.nbytes)
        return Progress(
            self.cursor, *counts, *facts, activity, self.positions, stream.closed, stream.state.revision
        )

    def fold(self, entries: Sequence[Entry]) -> None:
        events: list[memoryview] = []
        first = latest = 0.0
        for entry in entries:
            time, records = _decode_entry(entry.data)
            for kind, payload in self._in_force(records):
                if events and (kind is not Kind.EVENTS or time - first > _JOIN_SECONDS):
                    self._add(events, latest)
                    events = []
                if kind is Kind.EVENTS:
                    first, latest = first if events else time, time
                    events.append(payload)
                else:
                    self._apply(kind, payload, time)
            if events and self.stream.n < YOUNG_STREAM:
                self._add(events, latest)
                events = []
        if events:
            self._add(events, latest)
        self.cursor = entries[-1].end

    def _in_force(self, records: list[tuple[Kind, memoryview]]) -> Iterator[tuple[Kind, memoryview]]:
        for record in records:
            if record[0] is not Kind.POSITIONED:
                yield record
                continue
            spans, held = _decode_positioned(record[1])
            if (moved := advanced(self.positions, spans)) is not None:
                self.positions = moved
                yield from held

    def _add(self, parts: list[memoryview], time: float) -> None:
        batch = Batch.from_bytes(parts, self.stream.layout.width)
        time = self.activity.in_order(time)
        self.stream.add(batch, time)
        if (origin := self.activity.origin) and not origin.stale and _lost_as_late(self.stream) > origin.late:
            self._set_origin(replace(origin, stale=True))
        self.activity.rate = self.activity.event_rate(time) + len(batch) / _RATE_SECONDS
        self.activity.last_event = time
        self._note_change(time)

    def _apply(self, kind: Kind, payload: memoryview, time: float) -> None:
        time = self.activity.in_order(time)
        origin = self.activity.origin
        if kind is Kind.WAITING:
            self.activity.awaited = not self.stream.settled or bool(origin and origin.awaits_hindsight)
            return
        if kind is Kind.ORIGIN:
            changes, rows = msgspec.json.decode(payload), self.stream.state.reservoir.end
            self._set_origin(origin and origin.changed(changes))
            if changes.get("time") is not None:
                self.stream.pass_time(changes["time"], time)
            if self.stream.state.reservoir.end > rows:
                self._note_change(time)
            return
        if kind is Kind.ARCHIVE:
            self.activity.archived = msgspec.json.decode(payload)
            return
        if kind is Kind.REFIT:
            self.stream.install(storage.loads(payload), time)
            self.activity.awaited = False
            self.activity.due_since = None if self.stream.settled else time
            return
        if kind is Kind.NUISANCE_EVENTS:
            self.stream.teach(Batch.from_bytes([payload], self.stream.layout.width))
        elif kind is Kind.ALLOCATION:
            self.stream.set_allocation(msgspec.json.decode(payload), time, at=-math.inf)
        elif kind is Kind.END_WINDOWS:
            self.stream.end_windows(math.inf, time)
        elif kind is Kind.CHANGE:
            self.stream.apply(msgspec.json.decode(payload, type=Change), time)
        elif kind is Kind.REPLACE:
            assert origin
            self.stream, self.activity.awaited = Stream.from_bytes(payload), False
            self.positions = {name: self.positions[name] for name in (EDITS, origin.build)}
            self._set_origin(replace(origin, late=_lost_as_late(self.stream)))
        else:
            self.stream.close(time, until=msgspec.json.decode(payload))
            if origin:
                closed_at = max(origin.closed_at or 0, reached(self.positions, origin.build))
                self._set_origin(
                    replace(origin, closed_at=closed_at, until=self.stream.state.admission.until)
                )
        self._note_change(time)

    def _set_origin(self, origin: Origin | None) -> None:
        self.activity.origin = origin
        if origin:
            self.stream.upstream, self.stream.rebuilding = origin.reported_problems, origin.rebuilding

    def _note_change(self, time: float) -> None:
        activity = self.activity
        activity.changed = time
        if self.stream.refit_due(False):
            activity.due_since = min(activity.due_since or time, time)
        else:
            activity.due_since = None if self.stream.settled else time + PAUSE_SECONDS
