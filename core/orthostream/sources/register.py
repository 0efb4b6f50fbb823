"""The events that some stream can use, in order of arrival and a few bytes each. All streams share them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.sources.identity import Identities
from orthostream.spec.filters import Condition
from orthostream.spec.query import Measure
from orthostream.spec.source import Series

Exclusion = tuple[tuple[Condition, ...], ...]
_VALUE, _COUNT, _FIRST = range(3)


class Columns(NamedTuple):
    """Measures, as the compiled loop takes them."""

    steps: Array  # columns × steps: the series' numbers, then -1
    kinds: Array
    opens: Array


@kernel()
def _measure(
    ends: Array,
    series: Array,
    values: Array,
    columns: Columns,
    events: Array,
    units: Array,
    ages: Array,
    progress: Array,
    measured: Array,
    useful: Array,
) -> None:
    for row, event in enumerate(events):
        for column, kind in enumerate(columns.kinds):
            step = progress[units[row], column] if kind == _FIRST else 0
            for fact in range(ends[event], ends[event + 1]):
                if series[fact] != columns.steps[column, step]:
                    continue
                value = values[fact]
                if kind == _FIRST and np.isfinite(value):
                    if value == 0 or ages[row] < columns.opens[column]:
                        break
                    progress[units[row], column] += 1
                    if columns.steps[column, step + 1] >= 0:
                        break
                measured[row, column] = value if kind == _VALUE or np.isinf(value) else 1
                useful[row] = True


class Register:
    """An event has an id, a time, and a fact for each series that it is in: its value there."""

    def __init__(self, series: Sequence[Series], exclusions: Sequence[Exclusion]) -> None:
        self.identities = Identities()
        self.numbers = {one: number for number, one in enumerate(dict.fromkeys(series))}
        self.size = 0
        self.ids, self.times = np.zeros(0, np.int32), np.zeros(0)
        self.excluded = {exclusion: np.zeros(0, np.bool_) for exclusion in exclusions if exclusion}
        self._ends = np.zeros(1, np.int64)  # where each event's facts start, and the last one's end
        self._series, self._values = np.zeros(0, np.int16), np.zeros(0)

    @property
    def nbytes(self) -> int:
        arrays: list[Array] = [self.ids, self.times, self._ends, self._series, self._values]
        arrays += self.excluded.values()
        return self.identities.nbytes + sum(array.nbytes for array in arrays)

    def append(
        self, rows: Array, ids: Array, times: Array, facts: Mapping[Series, tuple[Array, Array]]
    ) -> slice:
        """Keep some rows of a batch. `facts` has each series' rows, all among those, and its values."""
        span = slice(self.size, self.size + len(rows))
        self.ids, self.times = with_room(self.ids, span.stop), with_room(self.times, span.stop)
        self.ids[span], self.times[span] = ids[rows], times[rows]
        self.identities.list_events(span.start, self.ids[span], self.times[span])
        self.excluded = {key: with_room(marks, span.stop) for key, marks in self.excluded.items()}
        counts = np.zeros(len(ids), np.int64)
        for series in self.numbers:
            counts[facts[series][0]] += 1
        ends = self._ends[span.start] + np.cumsum(counts)
        self._ends = with_room(self._ends, span.stop + 1)
        self._ends[span.start + 1 : span.stop + 1] = ends[rows]
        total = self._ends[span.stop]
        self._series, self._values = with_room(self._series, total), with_room(self._values, total)
        for series, number in self.numbers.items():
            where, values = facts[series]
            ends[where] -= 1
            self._series[ends[where]], self._values[ends[where]] = number, values
        self.size = span.stop
        return span

    def columns(self, measures: Sequence[Measure]) -> Columns:
        steps = np.full((len(measures), max((len(m.steps) for m in measures), default=0) + 1), -1, np.int16)
        for row, measure in zip(steps, measures, strict=True):
            row[: len(measure.steps)] = [self.numbers[series] for series in measure.steps]
        kinds = [{"first": _FIRST, "count": _COUNT}.get(measure.aggregate, _VALUE) for measure in measures]
        return Columns(steps, np.array(kinds, np.int8), np.array([m.opens for m in measures], float))

    def measure(
        self, columns: Columns, events: Array, units: Array, ages: Array, progress: Array
    ) -> tuple[Array, Array]:
        """What events, in order of time, add to each column, and which add anything.

        An unreadable value is infinite. `progress` has the steps that each unit has taken, and moves on.
        """
        measured, useful = np.full((len(events), len(columns.kinds)), np.nan), np.zeros(len(events), np.bool_)
        facts = self._ends, self._series, self._values
        _measure(*facts, columns, events, units, ages, progress, measured, useful)
        return measured, useful
