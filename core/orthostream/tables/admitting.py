"""From a table's parts to observations. Each part has an admission of its own, and their counts are merged."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orthostream.data.layout import Batch
from orthostream.data.ordering import drawing_column
from orthostream.engine.early import EarlyResults
from orthostream.engine.refits.surrogacy import Surrogacy, is_taught
from orthostream.engine.reservoir import joined
from orthostream.experiment.periods import Periods
from orthostream.inference.quantile_sums import QuantileSums
from orthostream.ingest.admission import Admission, Admitted
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.numerics.draws import drawn, draws_of
from orthostream.tables.grouping import EventParts, Notes
from orthostream.tables.parts import FOR_DRIVER, Parts, copied
from orthostream.tables.sampling import PART_ROWS

_MOST_PARTS = 1 << 30
_FOLLOWED_PARTS = (
    8  # each is a random sample of the units, and these have events enough to show where the log ends
)


@dataclass
class Admitter:
    """How every part admits its rows."""

    model: Model
    periods: Periods | None
    blank: Admission  # it knows the table's levels, and has counted nothing
    surrogacy: Surrogacy | None = None  # with the index that stands in for the events' outcomes

    def start(self) -> Admission:
        return copied(self.blank)

    def admit(self, admission: Admission, values: Array) -> list[Admitted]:
        values = self.periods.added_to(values) if self.periods else values
        if self.surrogacy:
            values = self.surrogacy.imputed(self.model.layout, values[~is_taught(self.model.layout, values)])
        return admission.admit(self.model.layout, Batch(values))

    def observations(self, admission: Admission, values: Array) -> Array:
        """Where each row is an observation of its own."""
        return joined([admitted.complete.values for admitted in self.admit(admission, values)])


@dataclass
class Observed:
    """Some observations of a table that has been admitted."""

    first: int  # the number of the first
    values: Array
    id_column: int | None  # if they draw by it, rather than by their numbers

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def drawn(self, seed: int, share: float) -> tuple[Array, Array]:
        if self.id_column is None:
            return drawn(self.first, len(self), seed, share)
        draws = draws_of(self.values[:, self.id_column], seed)
        return np.flatnonzero(draws <= share), draws[draws <= share]

    def read(self, rows: slice | Array) -> Array:
        return self.values[rows].copy() if isinstance(rows, slice) else self.values.take(rows, axis=0)


@dataclass
class Table:
    """Rows to learn from and to score. The items of its parts are pieces, or what is `Observed`."""

    parts: Parts
    rows: int
    read: Callable[[Any, Any], Array]  # some of an item's rows, by a slice or by their places
    observations: Callable[[Admission, Array], Array]  # of those, the ones that take a step
    unchecked: Callable[[Any], list[Array]] | None = (
        None  # all of a piece, by column and without `read`'s checks
    )


@dataclass
class Counts:
    """All that admitting some events adds up."""

    admission: Admission
    early: EarlyResults = field(default_factory=EarlyResults)
    quantiles: QuantileSums = field(default_factory=QuantileSums)

    @property
    def nbytes(self) -> int:
        return sum(sums.nbytes for sums in (self.quantiles, *self.early.quantiles.values()))

    def merge(self, other: "Counts") -> None:
        self.admission.merge(other.admission)
        self.early.merge(other.early)
        self.quantiles.merge(other.quantiles)


def admitted(events: EventParts, admitter: Admitter, until: float | None) -> tuple[Table, Counts]:
    """Admit all the events ahead of the learning, and keep their observations. Windows end at `until`."""
    layout, blank, counts = admitter.model.layout, Counts(admitter.start()), Counts(admitter.start())
    work = partial(_admit, events.read, admitter, math.inf if until is None else until)
    if layout.spec.quantiles:  # a first pass finds the thresholds at which every part then scores its rows
        first, found = partial(work, copied(blank)), copied(blank)
        for own in events.parts.map(lambda part, items: deque(first(part, items), maxlen=1)[0][1], "Ranking"):
            found.merge(own)
        blank.quantiles = found.quantiles.with_fixed_thresholds(layout)
        blank.early.quantiles = {
            at: sums.with_fixed_thresholds(layout) for at, sums in found.early.quantiles.items()
        }
    buckets = events.parts.deal(partial(work, blank), None, "Counting")
    for own in buckets.for_driver():
        counts.merge(own)
    parts = buckets.parts(range(_MOST_PARTS))
    return Table(parts, counts.admission.observations, Observed.read, lambda _, values: values), counts


def _admit(
    read: Callable[[Iterator[Any], Notes], Iterator[Array]],
    admitter: Admitter,
    until: float,
    blank: Counts,
    part: int,
    items: Iterator[Any],
) -> Iterator[tuple[int, Any]]:
    """Gives the part's observations, and last of all its counts."""
    model, layout, notes, counts = admitter.model, admitter.model.layout, Notes(), copied(blank)
    admission = replace(admitter.start(), deduplicator=None)  # `read` has dropped the repeats
    allocations = admission.assignment.allocations
    if admission.ledger and part >= _FOLLOWED_PARTS:
        admission.ledger.follow_up = None

    def all_admitted() -> Iterator[Admitted]:
        for values in read(items, notes):
            yield from admitter.admit(admission, values)
        yield from admission.end_windows(layout, until)

    done = 0
    for complete, early in all_admitted():
        if early and isinstance(model, AverageEffect):
            counts.early.add(model, early, allocations, family=0)
        if len(complete) and layout.spec.quantiles:
            counts.quantiles.admit(layout, complete.values, complete.listed, ordered=False)
            if blank.quantiles.thresholds:  # the first pass needs only those
                counts.quantiles.catch_up(layout, done + len(complete), allocations)
            counts.quantiles.waiting.clear()
        if len(complete):
            values = np.ascontiguousarray(complete.values)
            yield part, Observed(part * PART_ROWS + done, values, drawing_column(layout))
            done += len(complete)
    # Merging leaves the units and clusters themselves behind.
    counts.admission.merge(
        replace(admission, deduplicator=blank.admission.deduplicator and notes.deduplicator)
    )
    yield FOR_DRIVER, counts
