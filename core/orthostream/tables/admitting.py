"""From a table's parts to observations. Each part has an admission of its own, and their counts are merged."""

import math
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from orthostream.data.layout import Batch
from orthostream.engine.early import EarlyResults
from orthostream.engine.reservoir import joined
from orthostream.experiment.periods import Periods
from orthostream.ingest.admission import Admission, Admitted
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.tables.grouping import EventParts, Notes
from orthostream.tables.parts import FOR_DRIVER, Parts
from orthostream.tables.sampling import PART_ROWS

_MOST_PARTS = 1 << 30


@dataclass
class Admitter:
    """How every part admits its rows."""

    model: Model
    periods: Periods | None
    blank: Admission  # it knows the table's levels, and has counted nothing

    def start(self) -> Admission:
        return deepcopy(self.blank)

    def admit(self, admission: Admission, values: Array) -> list[Admitted]:
        values = self.periods.added_to(values) if self.periods else values
        return admission.admit(self.model.layout, Batch(values))

    def observations(self, admission: Admission, values: Array) -> Array:
        """Where each row is an observation of its own."""
        return joined([admitted.complete.values for admitted in self.admit(admission, values)])


@dataclass
class Observed:
    """Some observations of a table that has been admitted."""

    first: int  # the number of the first
    values: Array

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def read(self, rows: slice | Array) -> Array:
        return self.values[rows].copy() if isinstance(rows, slice) else self.values.take(rows, axis=0)


@dataclass
class Table:
    """Rows to learn from and to score. The items of its parts are pieces, or what is `Observed`."""

    parts: Parts
    rows: int
    read: Callable[[Any, Any], Array]  # some of an item's rows, by a slice or by their places
    observations: Callable[[Admission, Array], Array]  # of those, the ones that take a step


def admitted(
    events: EventParts, admitter: Admitter, until: float | None
) -> tuple[Table, Admission, EarlyResults]:
    """Admit all the events ahead of the learning, and keep their observations. Windows end at `until`."""
    work = partial(_admit, events.read, admitter, math.inf if until is None else until)
    buckets = events.parts.deal(work, None, "Counting")
    admission, early = admitter.start(), EarlyResults()
    for own_admission, own_early in buckets.for_driver():
        admission.merge(own_admission)
        early.merge(own_early)
    parts = buckets.parts(range(_MOST_PARTS))
    return Table(parts, admission.observations, Observed.read, lambda _, values: values), admission, early


def _admit(
    read: Callable[[Iterator[Any], Notes], Iterator[Array]],
    admitter: Admitter,
    until: float,
    part: int,
    items: Iterator[Any],
) -> Iterator[tuple[int, Any]]:
    model, notes, early = admitter.model, Notes(), EarlyResults()
    admission = replace(admitter.start(), deduplicator=None)  # `read` has dropped the repeats

    def all_admitted() -> Iterator[Admitted]:
        for values in read(items, notes):
            yield from admitter.admit(admission, values)
        yield from admission.end_windows(model.layout, until)

    first = part * PART_ROWS
    for complete, on_the_way in all_admitted():
        if on_the_way and isinstance(model, AverageEffect):
            early.add(model, on_the_way, admission.assignment.allocations, family=0)
        if len(complete):
            yield part, Observed(first, np.ascontiguousarray(complete.values))
            first += len(complete)
    counts = admitter.start()  # without the units and clusters themselves
    counts.merge(replace(admission, deduplicator=counts.deduplicator and notes.deduplicator))
    yield FOR_DRIVER, (counts, early)
