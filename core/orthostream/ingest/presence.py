"""Whether every arm logs each outcome. A unit's total of no values is 0, so an arm that logs none would look clean."""

from dataclasses import dataclass

import numpy as np

from orthostream.data.layout import Layout
from orthostream.ingest.books import Passages
from orthostream.ingest.stages import Stages
from orthostream.ingest.unit_arrays import ARM, STAGE
from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

_UNLIKELY = 1e-4  # that all the units with a value are in other arms


@kernel(_nrt=False)
def _count(counts: Array, final: Array, marks: Array, tallies: Array) -> None:
    for unit in range(len(marks)):
        for column in range(final.shape[1]):
            if final[marks[unit, STAGE], column]:
                counts[0, marks[unit, ARM], column] += 1
                counts[1, marks[unit, ARM], column] += tallies[unit, column] > 0


@stored("presence")
@dataclass
class Presence:
    counts: Array  # the units with a complete window, and those of them with a value; each is arms × outcome columns

    def add(self, stages: Stages, passages: Passages) -> None:
        _count(self.counts, stages.final, passages.marks, passages.tallies)

    def merge(self, other: "Presence") -> None:
        self.counts += other.counts

    def unlogged(self, layout: Layout) -> Array:
        """Arms × outcomes: whether an arm has had no value, where the others have had too many for chance."""
        units, logged = self.counts
        chance = (1 - units / np.maximum(units.sum(axis=0), 1)) ** logged.sum(axis=0)
        return np.asarray(((logged == 0) & (chance < _UNLIKELY))[:, layout.outcome_columns].any(axis=2))
