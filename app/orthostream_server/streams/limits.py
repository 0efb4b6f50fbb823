"""Refuses a spec, or events, that would make one stream too large to share a server."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from orthostream.data.layout import Batch
from orthostream.engine.footprint import Footprint, footprint
from orthostream.errors import LimitError
from orthostream.ingest.levels import MAX_LEVELS
from orthostream.numerics.arrays import Array
from orthostream.stream import Stream
from orthostream_server.settings import MIB, Settings
from orthostream_server.streams.backpressure import check_room
from orthostream_server.streams.replica import Replica
from orthostream_server.streams.state import Kind, State

MAX_EFFECTS = 5_000
MAX_SEGMENT_EFFECTS = 20_000
MAX_REFIT_BYTES = 128 * MIB  # it is one entry of the log, which the store writes at one go
_STATE_COPIES = 3  # the API's, the worker's and a checkpoint
_REFIT_COPIES = 6  # made, packed, logged, read, unpacked and installed
_UNCHECKED_GROWTH = 32 * MIB  # in case a stream grows in a way that was not foreseen
_ALLOWANCES = (2**20, 2**17, 2**14, 2**11, 2**8)  # rows


def measure(stream: Stream, more: Array | int = 0) -> Footprint:
    return footprint(stream.state, stream.model, stream.nbytes, more)


def peak_bytes(size: Footprint) -> int:
    """In one API process and the worker together."""
    return _STATE_COPIES * size.state_bytes + _REFIT_COPIES * size.refit_bytes + size.working_bytes


def check_new(stream: Stream, fed: bool = False) -> None:
    """A stream that a source feeds cannot refuse events later, so it must have room for every level now."""
    if excess := _excess(measure(stream, MAX_LEVELS if fed else 0), None, math.inf):
        raise LimitError(f"this spec {'may come to need' if fed else 'needs'} {excess}")


def check_growth(stream: Stream, rows: Array, most_bytes: float) -> None:
    if not _excess(measure(stream, len(rows)), None, most_bytes):  # quick, and usually enough
        return
    if excess := _excess(measure(stream, rows), measure(stream, rows[:0]), most_bytes):
        raise LimitError(f"with these events the stream would need {excess}")


def _excess(size: Footprint, before: Footprint | None, most_bytes: float) -> str | None:
    """A stream that is already past a limit, as an imported one may be, can take what does not add to that."""
    fewer = "use fewer arms, outcomes, modifiers or segments, or share them among several streams"
    if size.effects > max(MAX_EFFECTS, before.effects if before else 0):
        return f"{size.effects:,} effects, and a stream may have {MAX_EFFECTS:,}; {fewer}"
    if size.segment_effects > max(MAX_SEGMENT_EFFECTS, before.segment_effects if before else 0):
        return (
            f"{size.segment_effects:,} effects over all the levels of its segments, and a stream may have"
            f" {MAX_SEGMENT_EFFECTS:,}; {fewer}"
        )
    if size.refit_bytes > max(MAX_REFIT_BYTES, before.refit_bytes if before else 0):
        return (
            f"{size.refit_bytes // MIB:,} MiB of sums, and a stream may have {MAX_REFIT_BYTES // MIB} in its first"
            f" 20,000 rows; each cluster has sums for every effect, so {fewer}"
        )
    if peak_bytes(size) > max(most_bytes, peak_bytes(before) if before else 0):
        return (
            f"{peak_bytes(size) // MIB:,} MiB of memory, and a stream may take {most_bytes // MIB:,.0f};"
            " use fewer covariates, outcomes, segments or clusters, or raise ORTHOSTREAM_MAX_STREAM_BYTES"
        )
    return None


class Events(NamedTuple):
    kind: Kind
    packed: Sequence[bytes]


class StreamLimits:
    """Of one replica. A check of its size also finds how much more is safe in any case, so few are needed."""

    def __init__(self, replica: Replica, settings: Settings) -> None:
        self._replica, self._settings = replica, settings
        self._safe_until = 0  # a position in the log, which counts bytes
        self._spec, self._safe_bytes = replica.spec, 0

    async def check(self, requests: Sequence[Events]) -> None:
        """Raises `Overloaded` or `LimitError` unless the stream can take all of these, in order."""
        replica, ahead = self._replica, 0
        for kind, batches in requests:
            check_room(replica, kind, self._settings, ahead)
            ahead += sum(map(len, batches))
        await self.check_size([batch for request in requests for batch in request.packed])

    async def check_size(self, packed: Sequence[bytes]) -> None:
        """Raises `LimitError` if these batches would make the stream too large."""
        replica = self._replica
        end = replica.progress.cursor.position + sum(map(len, packed))
        if (
            end > self._safe_until
            or replica.spec is not self._spec
            or replica.progress.nbytes > self._safe_bytes
        ):
            self._spec, self._safe_bytes = replica.spec, replica.progress.nbytes + _UNCHECKED_GROWTH
            await replica.use(lambda state: self._check(state, packed))

    def _check(self, state: State, packed: Sequence[bytes]) -> None:
        stream, row_bytes = state.stream, 8 * state.stream.layout.width
        most = sum(map(len, packed)) // row_bytes
        most_bytes, self._safe_until = self._settings.max_stream_bytes, 0
        for spare in _ALLOWANCES:
            if not _excess(measure(stream, most + spare), None, most_bytes):
                self._safe_until = state.cursor.position + (most + spare) * row_bytes
                return
        check_growth(stream, Batch.from_bytes(packed, stream.layout.width).values, most_bytes)


def limits_of(replica: Replica, settings: Settings) -> StreamLimits:
    if StreamLimits not in replica.attached:
        replica.attached[StreamLimits] = StreamLimits(replica, settings)
    return replica.attached[StreamLimits]
