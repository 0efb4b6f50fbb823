"""The work on one part of a table: drawing its share of the sample, scoring its other rows, and checking for bias."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.check import audit_unseen
from orthostream.engine.refits.refit import Fit, Job
from orthostream.engine.refits.training import Trainer
from orthostream.engine.reservoir import LONGEST_BLOCK, joined
from orthostream.inference.accumulators import Estimation
from orthostream.ingest.admission import Admission
from orthostream.learners.predictor import Predictor
from orthostream.models.base import Nuisances
from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex
from orthostream.tables.admitting import Admitter
from orthostream.tables.moments import Moments
from orthostream.tables.parts import copied, gathered
from orthostream.tables.sampling import Drawn, by_bucket, checksum, split_off

Read = Callable[[Any, Any], Array]
_DEALT_VALUES = 1 << 21  # at once, so that no bucket is made of very many small items
_NEGLIGIBLE_LOSS = 0.003  # of the variance, which widens an interval by half as much
_BATCH_VALUES = 1 << 17  # they stay in the cache from reading to summing


def draw_sample(
    read: Read, seed: int, share: float, per_bucket: float, part: int, items: Iterator[Any]
) -> Iterator[tuple[int, Drawn]]:
    """The rows that draw up to `share`. Each bucket takes the next `per_bucket` of the draws."""

    def samples() -> Iterator[Drawn]:
        for item in items:
            places, draws = item.drawn(seed, share)
            if len(places):
                yield Drawn(read(item, places), draws)

    for some in gathered(samples(), lambda sample: sample.values.size, _DEALT_VALUES):
        draws = np.concatenate([sample.draws for sample in some])
        order, stretches = by_bucket((draws / per_bucket).astype(np.int64))
        sample = Drawn(joined([sample.values for sample in some]).take(order, axis=0), draws[order])
        yield from ((bucket, sample[stretch]) for bucket, stretch in stretches)


@dataclass
class Scored:
    admission: Admission  # of all the part's rows
    estimation: Estimation  # of those outside the sample
    moments: Moments | None  # of the rows that took the short cut, which are in neither
    sampled: int = 0  # the checksum of the sample's rows
    unplaced: list[Array] = field(default_factory=list)  # with a level that θ has no coefficient for yet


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
    moments: Moments | None  # of no rows yet, if the short cut applies
    unchecked: Callable[[Any], list[Array]] | None  # which it reads by

    def without_idle_networks(self, unseen: Array) -> "Scorer":
        """Networks double the cost of a row, and often explain no more of a test's outcomes than its terms do."""
        job = self.job(unseen[self._is_placed(unseen)])
        folds = [
            {name: own.simplified() if isinstance(own, Predictor) else own for name, own in fold.items()}
            for fold in self.fit.folds
        ]

        def unexplained(fit: Fit) -> Array:
            rows, g = job.scored(fit, self.coordinates)
            return job.audit(rows, fit.encoder.encode(rows.values), g, self.anchor, len(rows)).unexplained

        simpler = replace(self.fit, folds=folds)
        as_good = np.all(unexplained(simpler) <= (1 + _NEGLIGIBLE_LOSS) * unexplained(self.fit))
        return replace(self, fit=simpler) if as_good else self

    def start(self) -> Scored:
        model = self.trainer.model
        nothing = self._rows(np.zeros((0, model.layout.width + model.layout.stamps)))
        return Scored(
            self.admitter.start(), Estimation.start(model, nothing, self.anchor), copied(self.moments)
        )

    def score(self, part: int, items: Iterator[Any]) -> Scored:
        model, scored = self.trainer.model, self.start()
        size = max(_BATCH_VALUES // model.layout.width, 2_048)

        batches = (pair for item in items for pair in self._batches(item, scored.moments, size))
        for some in gathered(batches, lambda pair: sum(map(len, pair)), size // 2):
            learned, values = (joined(list(side)) for side in zip(*some, strict=True))
            self._add(scored, self.observations(scored.admission, values))
            scored.sampled += checksum(learned)
            self.observations(scored.admission, learned)  # counted here, and scored by the stream
        scored.estimation.close_clusters(self.sampled_clusters)
        return scored

    def _batches(self, item: Any, moments: Moments | None, size: int) -> Iterator[tuple[Array, Array]]:
        """Rows of the sample, and others that are still to be scored."""
        sampled = item.drawn(self.trainer.model.spec.seed, self.sampled_share)[0]
        rows = self._beyond_moments(moments, item, sampled, size) if moments else None
        places = sampled if rows is None else np.searchsorted(rows, sampled)
        for start in range(0, len(item if rows is None else rows), size):
            some = slice(start, start + size)
            low, high = np.searchsorted(places, [some.start, some.stop])
            yield split_off(self.read(item, some if rows is None else rows[some]), places[low:high] - start)

    def _beyond_moments(self, moments: Moments, item: Any, sampled: Array, size: int) -> Array:
        """Add an item's usual rows to the moments. Returns the places of the others, and of the sample's."""
        assert self.unchecked
        columns, left_out = self.unchecked(item), [sampled[:0]]
        for start in range(0, len(item), size):
            values = np.stack([column[start : start + size] for column in columns], dtype=float).T
            low, high = np.searchsorted(sampled, [start, start + size])
            values[sampled[low:high] - start, -1] = np.nan  # a row without an arm is left out
            left_out.append(start + moments.add(values, self._predicted(values)))
        return np.concatenate(left_out)

    def score_moments(self, moments: Moments) -> Scored:
        """What the rows behind them would have given."""
        scored = self.start()
        for (values, g), doublings in zip(moments.stand_ins(), (moments.doublings, 0), strict=True):
            if len(values):
                rows = self._rows(self.observations(scored.admission, values))
                scored.estimation.advance(self.trainer.model, rows, g, ordered=False)
                for _ in range(doublings):
                    scored.estimation.merge(copied(scored.estimation))
                    scored.admission.merge(copied(scored.admission))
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

    def _predicted(self, values: Array) -> Nuisances:
        if not self.trainer.model.layout.covariates.stop:
            return {}
        return self.trainer.predict(self.fit.folds[0], self._rows(values), self.fit.encoder.encode(values))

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
