"""Dropping repeats of an event id, in bounded memory."""

import math
from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.ingest.problems import is_serious
from orthostream.ingest.stages import lateness_of
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.result import Problem
from orthostream.storage import stored

MIN_REMEMBERED = 1_000_000
MAX_REMEMBERED = 16_000_000
_RUN_EVENTS = 1 << 16
_RECENT_EVENTS = 31


@kernel()
def _sift(
    values: Array,
    width: int,
    earlier: Array,
    positions: Array,
    old: Array,
    new: Array,
    size: int,
    keep: Array,
) -> int:
    """Flag first sightings in `keep` and note their fingerprints; count the repeats that differ."""
    bits = values.view(np.uint64)
    conflicts = looked_up = 0
    for row in range(len(values)):
        mixed = np.uint64(0)
        for column in range(width):
            value = values[row, column]
            word = np.uint64(1) if np.isnan(value) else bits[row, column] if value else np.uint64(0)
            mixed = (mixed ^ word) * np.uint64(0x9E3779B97F4A7C15)
            mixed ^= mixed >> np.uint64(32)
        fingerprint = np.uint32(mixed)
        if earlier[row] >= 0:
            conflicts += old[earlier[row]] != fingerprint
            continue
        position = positions[looked_up]
        looked_up += 1
        if position == size:
            new[position], keep[row] = fingerprint, True
            size += 1
        conflicts += new[position] != fingerprint
    return conflicts


@stored("seen_ids")
@dataclass
class SeenIds:
    index: KeyIndex = field(default_factory=KeyIndex)
    fingerprints: Array = field(default_factory=lambda: np.zeros(0, np.uint32))
    since: float | None = None  # the stream's time once this generation had begun


@stored("deduplicator")
@dataclass
class Deduplicator:
    """Ids are kept in two generations. The older is dropped once the newer alone covers the retention."""

    finished: bool = False
    older: SeenIds = field(default_factory=SeenIds)
    newer: SeenIds = field(default_factory=SeenIds)
    recent_times: Array = field(default_factory=lambda: np.zeros(0))
    events: int = 0
    duplicates: int = 0
    conflicts: int = 0

    @classmethod
    def start(cls, layout: Layout, finished: bool = False) -> "Deduplicator":
        """For a `finished` table, which may be in any order, no id is forgotten."""
        return cls(finished)

    def admit(self, layout: Layout, values: Array) -> Array:
        """The events whose ids are new. Of an id's versions, the first to arrive stands."""
        keep = np.zeros(len(values), np.bool_)
        start = 0
        while start < len(values):
            # Generations turn at fixed counts of events, so what is forgotten does not depend on the batches.
            run = slice(start, min(len(values), start + _RUN_EVENTS - self.events % _RUN_EVENTS))
            self._sift(layout, np.ascontiguousarray(values[run]), keep[run])
            self.events += run.stop - start
            start = run.stop
            if self.events % _RUN_EVENTS == 0 and not self.finished:
                self._turn_generations(layout)
        admitted = values[keep]
        self.duplicates += len(values) - len(admitted)
        return admitted

    def merge(self, other: "Deduplicator") -> None:
        """Add the counts of one that had other ids."""
        self.events += other.events
        self.duplicates += other.duplicates
        self.conflicts += other.conflicts

    @property
    def skipped(self) -> int:
        return 0  # a repeat is no observation, so none is left out

    @property
    def nbytes(self) -> int:
        return sum(ids.index.nbytes + ids.fingerprints.nbytes for ids in (self.older, self.newer))

    def counts(self) -> dict[str, int]:
        return {"duplicates": self.duplicates, "conflicting_duplicates": self.conflicts}

    def problems(self, layout: Layout) -> list[Problem]:
        if not self.conflicts:
            return []
        message = (
            f"{self.conflicts:,} of {self.events:,} events repeated an earlier {layout.spec.event_id!r} with "
            "other values; the first version was kept. Give each distinct event its own id."
        )
        return [Problem("conflicting_duplicates", message, is_serious(self.conflicts, self.events))]

    def _sift(self, layout: Layout, values: Array, keep: Array) -> None:
        ids, older, newer = values[:, layout.event_id], self.older, self.newer
        earlier = older.index.find(ids)
        size = newer.index.size
        positions = newer.index.add(ids[earlier < 0])
        newer.fingerprints = with_room(newer.fingerprints, newer.index.size)
        self.conflicts += _sift(
            values, layout.width, earlier, positions, older.fingerprints, newer.fingerprints, size, keep
        )
        if math.isfinite(layout.window_ends[-1]):
            times = np.concatenate([self.recent_times, values[-_RECENT_EVENTS:, layout.time]])
            self.recent_times = times[-_RECENT_EVENTS:]

    def _turn_generations(self, layout: Layout) -> None:
        window, newer = layout.window_ends[-1], self.newer
        covered = math.inf
        if math.isfinite(window):  # a repeat matters for as long as its unit can be open
            now = float(np.median(self.recent_times))
            newer.since = now if newer.since is None else newer.since
            covered = (now - newer.since) / (window + 2 * lateness_of(layout))
        if newer.index.size >= (MIN_REMEMBERED if covered > 1 else MAX_REMEMBERED):
            self.older, self.newer = newer, SeenIds()
