"""From units that have passed a stage to rows: one for each window that ends, and one for each early horizon."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import FIRST_VALUE
from orthostream.ingest.books import JUST_BEFORE_SECONDS, Passages
from orthostream.ingest.stages import Stages
from orthostream.ingest.unit_arrays import COLUMN, JOINED, LAST, NEWEST, OLDER, STAGE, START, VALUE
from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored


@stored("unit_rows")
@dataclass
class UnitRows:
    """Exposures with their units' totals. The outcomes that a row is not for are missing in it."""

    values: Array
    ends: Array  # of each row's window or horizon, in seconds after its exposure
    # The single values behind the totals, for the outcomes that list them: row, outcome column and value.
    listed: Array = field(default_factory=lambda: np.zeros((0, 3)))

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def joined(cls, parts: list["UnitRows"]) -> "UnitRows":
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *map(len, parts)])
        listed = [part.listed + np.array([start, 0, 0]) for part, start in zip(parts, starts, strict=False)]
        values, ends = [part.values for part in parts], [part.ends for part in parts]
        return cls(*map(np.concatenate, (values, ends, listed)))

    def times(self, layout: Layout) -> Array:
        """When each row became complete, if that is known."""
        if layout.time is None:
            return np.full(len(self), np.nan)
        return self.values[:, layout.time] + np.nan_to_num(self.ends, posinf=0)

    def reordered(self, order: Array) -> "UnitRows":
        listed = self.listed.copy()
        if len(listed):
            listed[:, 0] = np.argsort(order)[listed[:, 0].astype(np.int64)]
        return UnitRows(self.values.take(order, axis=0), self.ends[order], listed)

    def where(self, kept: Array) -> "UnitRows":
        if kept.all():
            return self
        listed = self.listed[kept[self.listed[:, 0].astype(np.int64)]]
        listed[:, 0] = (np.cumsum(kept) - 1)[listed[:, 0].astype(np.int64)]
        return UnitRows(self.values[kept], self.ends[kept], listed)


@dataclass
class Rollup:
    complete: UnitRows
    is_first: Array  # per complete row: whether it is its unit's first
    had_outcome: Array  # and whether its unit had an outcome just before the exposure
    early: UnitRows


def roll_up(layout: Layout, stages: Stages, empty: Array, passages: Passages, listed: Array) -> Rollup:
    """`empty` is each outcome column's total for a unit with no value."""
    stage = passages.marks[:, STAGE]
    ending = _taken(passages, stages.is_final[stage])
    complete = _rows(layout, stages.ends, stages.final, empty, ending, listed)
    is_first: Array = np.ones(len(complete), bool)
    if len(layout.window_ends) > 1:
        earlier = (ending.marks[:, [JOINED]] <= stages.of_columns) & (
            stages.of_columns < ending.marks[:, [STAGE]]
        )
        is_first = earlier.sum(axis=1) == 0
        had_value = (earlier & ((ending.tallies[:, : len(empty)] > 0) | (empty == 0))).any(axis=1)
        complete.values[:, FIRST_VALUE] = ~had_value
    had_outcome = ending.times[:, LAST] >= ending.times[:, START] - JUST_BEFORE_SECONDS
    on_the_way = _taken(passages, np.take(stages.early.any(axis=1), stage))
    early = _rows(layout, stages.ends, stages.early, empty, on_the_way, listed)
    return Rollup(complete, is_first, had_outcome, early)


def _taken(passages: Passages, chosen: Array) -> Passages:
    places = np.flatnonzero(chosen)
    return Passages(*(part.take(places, axis=0) for part in passages))


def _rows(
    layout: Layout, ends: Array, shown: Array, empty: Array, units: Passages, listed: Array
) -> UnitRows:
    stage, counts = units.marks[:, STAGE], units.tallies[:, : len(empty)]
    shown = shown[stage]
    totals = np.where(counts > 0, units.rows[:, layout.outcomes], empty)
    units.rows[:, layout.outcomes] = np.where(shown, totals, np.nan)
    rows = UnitRows(units.rows, ends[stage])
    if len(listed):
        values = np.empty(((counts * shown).sum(), 3))
        rows.listed = values[: _follow_chains(listed, units.tallies[:, NEWEST].copy(), shown, values)]
    return rows


@kernel()
def _follow_chains(listed: Array, newest: Array, shown: Array, values: Array) -> int:
    count = 0
    for row, place in enumerate(newest):
        while place:
            column = int(listed[place - 1, COLUMN])
            if column >= 0 and shown[row, column]:
                values[count, 0], values[count, 1], values[count, 2] = row, column, listed[place - 1, VALUE]
                count += 1
            place = int(listed[place - 1, OLDER])
    return count
