"""The arrays that hold a ledger's units: what their columns mean, what they tell, and how they grow and shrink."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.ingest.heap import UNIT
from orthostream.ingest.stages import Stages
from orthostream.numerics.arrays import Array, with_room
from orthostream.numerics.keys import KeyIndex

# A unit's row of `marks`, and its states. A waiting unit has had outcomes and no exposure.
# STAGE is the next that it will pass, and JOINED the first: a late exposure has missed some.
STATE, ARM, IN_SEVERAL_ARMS, STAGE, JOINED = range(5)
NEW, WAITING, OPEN, CLOSED = range(4)
# A unit's row of `times`: its exposure (while waiting, its first outcome), and when it was last heard of.
# Until it closes, LAST is the time of its latest outcome that no exposure had preceded.
START, LAST = range(2)
# A unit's row of `tallies` counts the values of each outcome column, and ends with these two.
EVENTS, NEWEST = -2, -1
# A row of `listed`. A unit's values form a chain from its NEWEST. Places count from 1, and 0 ends a chain.
OWNER, COLUMN, VALUE, OLDER = range(4)
# `held` and `deadlines` are heaps. A held outcome's values start here.
VALUES = UNIT + 1
# The used lengths of the growing arrays.
ROWS, HELD, DEADLINES, LISTED = range(4)


@dataclass(kw_only=True)
class UnitArrays:
    """A closed unit gives up its entries in `rows` and `tallies`."""

    stages: Stages
    rows: Array  # exposures, with outcomes so far
    tallies: Array
    held: Array
    index: KeyIndex = field(default_factory=KeyIndex)
    marks: Array = field(default_factory=lambda: np.zeros((0, 5), np.int8))
    times: Array = field(default_factory=lambda: np.zeros((0, 2)))
    row_of: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    listed: Array = field(default_factory=lambda: np.zeros((0, 4)))
    deadlines: Array = field(default_factory=lambda: np.zeros((0, 2)))
    sizes: Array = field(default_factory=lambda: np.zeros(4, np.int64))

    @property
    def nbytes(self) -> int:
        arrays = (self.marks, self.times, self.row_of, self.rows, self.tallies, self.held, self.deadlines)
        return self.index.nbytes + self.listed.nbytes + sum(array.nbytes for array in arrays)

    def exposed_between(self, start: float, end: float) -> tuple[Array, int]:
        """Of the units exposed then: the places in `rows` of the pending ones, and how many others there are."""
        times = self.times[:, START]
        units = np.flatnonzero((self.marks[:, STATE] >= OPEN) & (start <= times) & (times <= end))
        pending = (self.marks[units, STATE] == OPEN) & (
            self.marks[units, STAGE] <= self.stages.of_columns.min()
        )
        return self.row_of[units[pending]], int((~pending).sum())

    def completed_since(self, time: float) -> int:
        """The units that have given a row for a window which ended after `time`."""
        ends = np.r_[
            -np.inf, np.maximum.accumulate(np.where(self.stages.is_final, self.stages.ends, -np.inf))
        ]
        exposed = self.marks[:, STATE] >= OPEN
        return int((self.times[exposed, START] + ends[self.marks[exposed, STAGE]] > time).sum())

    def windows_ending(self, time: float) -> int:
        """The most of one stage that would end if the watermark were to reach `time`."""
        is_open = self.marks[:, STATE] == OPEN
        waited, reached = time - self.times[is_open, START], self.marks[is_open, STAGE]
        return max(
            int(((reached <= stage) & (waited > end)).sum()) for stage, end in enumerate(self.stages.ends)
        )

    def make_room(self, events: int) -> None:
        size, rows = self.index.size, self.sizes[ROWS] + events
        self.marks, self.times = with_room(self.marks, size), with_room(self.times, size)
        self.row_of = with_room(self.row_of, size)
        self.rows, self.tallies = with_room(self.rows, rows), with_room(self.tallies, rows)
        self.held = with_room(self.held, self.sizes[HELD] + events)
        self.deadlines = with_room(self.deadlines, self.sizes[DEADLINES] + events)

    def sweep(self, watermark: float, retention: float, window: float) -> None:
        """Forget closed units past their retention, and outcomes that no exposure can claim any more."""
        size = self.index.size
        state, last = self.marks[:size, STATE], self.times[:size, LAST]
        kept = (state != CLOSED) | (last >= watermark - retention)
        kept &= (state != WAITING) | (last >= watermark - window)
        heaps = self.held[: self.sizes[HELD]], self.deadlines[: self.sizes[DEADLINES]]
        if not kept.all():
            for heap in heaps:
                kept[heap[:, UNIT].astype(np.int64)] = True
        if size - kept.sum() > size // 16:  # rebuilding the index for a few would cost more than they do
            self._forget_listed(kept & (state != CLOSED))
            renumbered = np.cumsum(kept) - 1  # keeps the order, so the heaps stay heaps
            for units in (heaps[0][:, UNIT], heaps[1][:, UNIT], self.listed[:, OWNER]):
                units[:] = renumbered[units.astype(np.int64)]
            self.index = KeyIndex(self.index.keys[:size][kept], int(kept.sum()))
            self.marks, self.times = self.marks[:size][kept], self.times[:size][kept]
            self.row_of = self.row_of[:size][kept]
        self.free_rows()

    def free_rows(self) -> None:
        state = self.marks[: self.index.size, STATE]
        is_live = (state == WAITING) | (state == OPEN)
        live = np.flatnonzero(is_live)
        if 8 * len(live) < 7 * self.sizes[ROWS]:
            self._forget_listed(is_live)
            self.rows, self.tallies = self.rows[self.row_of[live]], self.tallies[self.row_of[live]]
            self.row_of[live] = np.arange(len(live))
            self.sizes[ROWS] = len(live)
            self.held = self.held[: self.sizes[HELD]].copy()
            self.deadlines = self.deadlines[: self.sizes[DEADLINES]].copy()

    def _forget_listed(self, is_live: Array) -> None:
        listed = self.listed[: self.sizes[LISTED]]
        kept = is_live[listed[:, OWNER].astype(np.int64)]
        places = np.r_[0, np.cumsum(kept) * kept]
        self.listed, self.sizes[LISTED] = listed[kept], kept.sum()
        self.listed[:, OLDER] = places[self.listed[:, OLDER].astype(np.int64)]
        self.tallies[:, NEWEST] = places[self.tallies[:, NEWEST]]
