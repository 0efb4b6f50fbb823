"""One observation per unit: its first exposure, and the outcomes within its window."""

import math
from dataclasses import dataclass, field
from operator import attrgetter

import numpy as np

from orthostream.data.layout import Layout
from orthostream.errors import SpecError
from orthostream.ingest import windows
from orthostream.ingest.problems import unit_problems
from orthostream.ingest.windows import CLOSED, DEADLINES, HELD, LAST, ROWS, START, STATE, UNIT, WAITING
from orthostream.numerics.arrays import Array, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.result import Problem
from orthostream.spec import Spec
from orthostream.storage import stored

DEFAULT_LATENESS = 3_600.0
DEFAULT_RETENTION = 90 * 86_400.0
_RUN_EVENTS = 1 << 14  # the most events in one call of the loop, and the fewest between sweeps
_BOOKS = attrgetter(*windows.Books._fields)
# What a model needs of a rolled-up outcome; single events are free to be refunds.


def lateness_of(spec: Spec) -> float:
    return min(spec.window or 0, DEFAULT_LATENESS) if spec.lateness is None else spec.lateness


@stored("unit_ledger")
@dataclass
class UnitLedger:
    """`windows` describes the arrays. A closed unit keeps only its entries in the first four."""

    window: float
    lateness: float
    retention: float
    columns: Array
    aggregates: Array
    until_sweep: int
    index: KeyIndex = field(default_factory=KeyIndex)
    marks: Array = field(default_factory=lambda: np.zeros((0, 3), np.int8))
    times: Array = field(default_factory=lambda: np.zeros((0, 2)))
    row_of: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    rows: Array = field(default_factory=lambda: np.zeros((0, 0)))  # exposures, with outcomes so far
    tallies: Array = field(default_factory=lambda: np.zeros((0, 0), np.int32))  # values per outcome; events
    held: Array = field(default_factory=lambda: np.zeros((0, 0)))
    deadlines: Array = field(default_factory=lambda: np.zeros((0, 2)))
    witnesses: Array = field(default_factory=lambda: np.full((3, windows.WITNESSES), -np.inf))
    sizes: Array = field(default_factory=lambda: np.zeros(4, np.int64))
    counters: Array = field(default_factory=lambda: np.zeros(len(windows.COUNTERS), np.int64))
    closed_units: int = 0
    closed_early: int = 0
    out_of_range: int = 0
    events: int = 0
    empty_events: int = 0  # with neither a treatment nor an outcome

    @classmethod
    def start(cls, layout: Layout, finished: bool) -> "UnitLedger":
        """For a `finished` table, nothing is late and no unit closes before `close`."""
        spec = layout.spec
        if not finished and (spec.time is None or spec.window is None):
            raise SpecError(
                "spec: a stream with unit needs time (a column) and window (the seconds after exposure in "
                "which outcomes count), to know when a unit is complete; for a finished table, use fit"
            )
        treatment = layout.treatments.start if layout.arm is None else layout.arm
        columns = [layout.outcomes.start, treatment, layout.arm, layout.unit, layout.time]
        aggregates = [windows.AGGREGATES.index(o.aggregate) for o in spec.outcomes for _ in o.columns]
        return cls(
            window=spec.window or math.inf,
            lateness=math.inf if finished else lateness_of(spec),
            retention=spec.retention or DEFAULT_RETENTION,
            columns=np.array([-1 if column is None else column for column in columns], np.int64),
            aggregates=np.array(aggregates, np.int64),
            until_sweep=_RUN_EVENTS,
            rows=np.zeros((0, layout.width + 2)),
            tallies=np.zeros((0, len(aggregates) + 1), np.int32),
            held=np.zeros((0, windows.VALUES + len(aggregates))),
        )

    def add(self, layout: Layout, values: Array) -> tuple[Array, Array]:
        """The rows of the units that close, in order of exposure; and the events that opened a unit.

        `values` has the layout's columns, then the arm's probability and the allocation's version.
        """
        if values.shape[1] != self.rows.shape[1]:
            raise ValueError(f"events must have {self.rows.shape[1]} columns, not {values.shape[1]}")
        untreated = np.isnan(values[:, self.columns[windows.TREATMENT_AT]])
        self.empty_events += int((untreated & np.isnan(values[:, layout.outcomes]).all(axis=1)).sum())
        self.events += len(values)
        closed, exposed = [values[:0]], np.zeros(len(values), np.bool_)
        start = 0
        while start < len(values):
            # Sweeps come at fixed counts of events, so what is forgotten does not depend on the batches.
            run = slice(start, start + min(len(values) - start, _RUN_EVENTS, self.until_sweep))
            closed.append(self._advance(layout, values[run], exposed[run]))
            self.until_sweep -= run.stop - start
            start = run.stop
            if not self.until_sweep:
                self._sweep()
                self.until_sweep = max(_RUN_EVENTS, self.index.size // 4)
        return np.concatenate(closed), values[exposed]

    def close(self, layout: Layout) -> Array:
        """The rows of all open units, with the outcomes that they have had so far."""
        if math.isfinite(self.lateness):
            is_open = self.marks[:, STATE] == windows.OPEN
            self.closed_early += int((self.times[is_open, START] + self.window > self.witnesses[2, -1]).sum())
        closed = self._advance(layout, self.rows[:0], np.zeros(0, np.bool_))
        self._free_rows()
        return closed

    @property
    def open_units(self) -> int:
        return int(self.counters[windows.UNITS]) - self.closed_units

    @property
    def skipped(self) -> int:
        return int(self.counters[windows.LATE_UNITS])

    @property
    def nbytes(self) -> int:
        arrays = (self.marks, self.times, self.row_of, self.rows, self.tallies, self.held, self.deadlines)
        return self.index.nbytes + sum(array.nbytes for array in arrays)

    def counts(self) -> dict[str, int]:
        counts = dict(zip(windows.COUNTERS, self.counters.tolist(), strict=True))
        waiting = {"open_units": self.open_units, "held_outcomes": int(self.sizes[HELD])}
        return counts | waiting | {"closed_early": self.closed_early, "empty_events": self.empty_events}

    def problems(self, layout: Layout) -> list[Problem]:
        return unit_problems(layout.spec, self.counts(), self.lateness, self.out_of_range, self.events)

    def _advance(self, layout: Layout, events: Array, exposed: Array) -> Array:
        known = self.index.size
        units = self.index.add(events[:, layout.unit])
        size, rows = self.index.size, self.sizes[ROWS] + self.index.size - known
        self.marks, self.times = with_room(self.marks, size), with_room(self.times, size)
        self.row_of = with_room(self.row_of, size)
        self.rows, self.tallies = with_room(self.rows, rows), with_room(self.tallies, rows)
        self.held = with_room(self.held, self.sizes[HELD] + len(events))
        self.deadlines = with_room(self.deadlines, self.sizes[DEADLINES] + len(events))
        closing = np.empty(self.open_units + len(events), np.int32)  # untouched pages cost nothing
        books = windows.Books(*_BOOKS(self))
        count = windows.advance(books, np.ascontiguousarray(events), units, exposed, closing)
        self.closed_units += count
        closed = self.rows[self.row_of[closing[:count]]]
        if layout.spec.declaration.outcome != "number":
            low, high = layout.spec.declaration.outcome_range
            outcomes = closed[:, layout.outcomes]
            outside = (outcomes < low) | (outcomes > high)
            outcomes[outside] = np.nan
            self.out_of_range += int(outside.any(axis=1).sum())
        return closed

    def _sweep(self) -> None:
        """Forget closed units past their retention, and outcomes that no exposure can claim any more."""
        size = self.index.size
        state = self.marks[:size, STATE]
        watermark = self.witnesses[2, windows.WITNESSES // 2] - self.lateness
        last = self.times[:size, LAST]
        kept = (state != CLOSED) | (last >= watermark - self.retention)
        kept &= (state != WAITING) | (last >= watermark - self.window)
        heaps = self.held[: self.sizes[HELD]], self.deadlines[: self.sizes[DEADLINES]]
        if not kept.all():
            for heap in heaps:
                kept[heap[:, UNIT].astype(np.int64)] = True
        if size - kept.sum() > size // 16:  # rebuilding the index for a few would cost more than they do
            renumbered = np.cumsum(kept) - 1  # keeps the order, so the heaps stay heaps
            for heap in heaps:
                heap[:, UNIT] = renumbered[heap[:, UNIT].astype(np.int64)]
            self.index = KeyIndex(self.index.keys[:size][kept], int(kept.sum()))
            self.marks, self.times = self.marks[:size][kept], self.times[:size][kept]
            self.row_of = self.row_of[:size][kept]
        self._free_rows()

    def _free_rows(self) -> None:
        live = np.flatnonzero(self.marks[: self.index.size, STATE] != CLOSED)
        if 8 * len(live) < 7 * self.sizes[ROWS]:
            self.rows, self.tallies = self.rows[self.row_of[live]], self.tallies[self.row_of[live]]
            self.row_of[live] = np.arange(len(live))
            self.sizes[ROWS] = len(live)
            self.held = self.held[: self.sizes[HELD]].copy()
            self.deadlines = self.deadlines[: self.sizes[DEADLINES]].copy()
