"""The work on one part of a table: drawing its share of the sample, scoring its other rows, and checking for bias."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.check import audit_unseen
from orthostream.engine.refits.refit import Fit, Job
from orthostream.engine.refits.training import Trainer
from orthostream.engine.reservoir import LONGEST_BLOCK
from orthostream.inference.accumulators import Estimation
from orthostream.ingest.admission import Admission
from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex
from orthostream.tables.admitting import Admitter
from orthostream.tables.sampling import Drawn, by_bucket, checksum, drawn, split_off

Read = Callable[[Any, Any], Array]
_BATCH_VALUES = 1 << 17  # they stay in the cache from reading to summing


def draw_sample(
    read: Read, seed: int, share: float, per_bucket: float, part: int, items: Iterator[Any]
) -> Iterator[tuple[int, Drawn]]:
    """The rows that draw up to `share`. Each bucket takes the next `per_bucket` of the draws."""
    for item in items:
        places, draws = drawn(item.first, len(item), seed, share)
        if len(places):
            order, stretches = by_bucket((draws / per_bucket).astype(np.int64))
            sample = Drawn(read(item, places).take(order, axis=0), draws[order])
            yield from ((bucket, sample[stretch]) for bucket, stretch in stretches)


@dataclass
class Scored:
    admission: Admission  # of all the part's rows
    estimation: Estimation  # of those outside the sample
    sampled: int  # the checksum of the others
    unplaced: list[Array]  # observations with a level that θ has no coefficient for yet


@dataclass
class Scorer:
    """All that a part needs from the stream that learned on the sample."""

    read: Read
    observations: Callable[[Admission, Array], Array]
    admitter: Admitter
    trainer: Trainer
    fit: Fit
    coordinates: Coordinates
    anchor: Array
    sampled_share: float  # the stream has scored the rows that drew up to this
    sampled_clusters: KeyIndex

    def score(self, part: int, items: Iterator[Any]) -> Scored:
        model, admission = self.trainer.model, self.admitter.start()
        nothing = np.zeros((0, model.layout.width + model.layout.stamps))
        scored = Scored(admission, Estimation.start(model, self._rows(nothing), self.anchor), 0, [])
        size, sampled = max(_BATCH_VALUES // model.layout.width, 2_048), []
        for item in items:
            places = drawn(item.first, len(item), model.spec.seed, self.sampled_share)[0]
            for start in range(0, len(item), size):
                low, high = np.searchsorted(places, [start, start + size])
                learned, values = split_off(
                    self.read(item, slice(start, start + size)), places[low:high] - start
                )
                sampled.append(learned)
                self._add(scored, self.observations(admission, values))
            if sampled:
                scored.sampled += checksum(learned := np.concatenate(sampled))
                self.observations(admission, learned)
                sampled = []
        scored.estimation.close_clusters(self.sampled_clusters)
        return scored

    def audit(self, part: int, items: Iterator[Drawn]) -> list[Audit]:
        """Of a bucket of the sample that the nuisances have not learned from."""
        sample = Drawn.in_order(list(items))
        values = self.observations(self.admitter.start(), sample.values[sample.draws > self.sampled_share])
        values = values[self._is_placed(values)]
        blocks = np.array_split(values, max(round(len(values) / LONGEST_BLOCK), 1))
        return [audit_unseen(self.job(block), self.fit, self.coordinates, self.anchor) for block in blocks]

    def _add(self, scored: Scored, values: Array) -> None:
        if self.coordinates.levels and not (placed := self._is_placed(values)).all():
            scored.unplaced.append(values[~placed])
            values = values[placed]
        if len(values):
            rows, g = self.job(values).scored(self.fit, self.coordinates)
            scored.estimation.advance(self.trainer.model, rows, g, ordered=False)

    def _is_placed(self, values: Array) -> Array:
        placed = np.ones(len(values), bool)
        for column in self.trainer.model.layout.level_modifiers:
            placed &= np.isin(
                values[:, column], [code for at, code in self.coordinates.levels if at == column]
            )
        return placed

    def job(self, values: Array) -> Job:
        return Job(
            self.trainer, [values], self.fit.rows, self.admitter.blank.assignment.allocations, ordered=False
        )

    def _rows(self, values: Array) -> Rows:
        layout, allocations = self.trainer.model.layout, self.admitter.blank.assignment.allocations
        return Rows(layout, values, self.coordinates, self.fit.caps.limits, allocations)
