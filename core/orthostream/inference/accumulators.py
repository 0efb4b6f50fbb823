"""Everything that stepping through observations accumulates."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.inference.allowance import Doubt
from orthostream.inference.outcome_counts import Extremes, OutcomeCounts
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.optim.tally import Score, Tally
from orthostream.storage import stored

_FIRST_WINDOW, _WINDOW_GROWTH = 500, 1.3  # the older of two windows holds the latest 23-41% of the rows


@kernel()
def _count_arms(arm: Array, rows: Array, sizes: Array) -> None:
    for row in rows:
        sizes[arm[row]] += 1


@stored("accumulator")
@dataclass
class Accumulator:
    """The estimate on some of the rows."""

    tally: Tally
    outcome_counts: OutcomeCounts
    sizes: Array  # per arm
    cluster_arms: Array  # per cluster, a bit for each arm that it has had
    levels: list[OutcomeCounts] = field(default_factory=list)  # in the coordinates' order

    @classmethod
    def start(cls, model: Model, coordinates: Coordinates) -> "Accumulator":
        sizes, cluster_arms = np.zeros(model.layout.arms, np.int64), np.zeros(0, np.int32)
        return cls(Tally.start(model.shape(coordinates)), _outcome_counts(model.layout), sizes, cluster_arms)

    def step(self, rows: Rows, score: Score, which: Array, at_anchor: bool = False) -> None:
        clusters = rows.clusters
        self.tally.step(score, which, clusters, at_anchor)
        self.outcome_counts.add(rows.y, rows.sides, rows.probability, which)
        _count_arms(rows.arm, which, self.sizes)
        self.levels += [_outcome_counts(rows.layout) for _ in rows.coordinates.levels[len(self.levels) :]]
        for outcome_counts, (column, code) in zip(self.levels, rows.coordinates.levels, strict=True):
            outcome_counts.add(rows.y, rows.sides, None, which[rows.values[which, column] == code])
        if clusters is not None:
            arm = rows.sides[0] if rows.layout.arm is None else rows.arm
            self.cluster_arms = with_room(self.cluster_arms, self.tally.clusters.size)
            np.bitwise_or.at(
                self.cluster_arms, self.tally.clusters.find(clusters[which]), 1 << arm[which].astype(np.int32)
            )

    def fewest_clusters(self) -> int:
        """In any arm that has some."""
        counts = [np.count_nonzero(self.cluster_arms & (1 << arm)) for arm in range(max(len(self.sizes), 2))]
        return int(min(filter(None, counts), default=0))


def _outcome_counts(layout: Layout) -> OutcomeCounts:
    comparisons = layout.arms - 1 or layout.treatments.stop - layout.treatments.start
    return OutcomeCounts.start(comparisons, layout.outcomes.stop - layout.outcomes.start)


@stored("estimation")
@dataclass
class Estimation:
    coordinates: Coordinates
    anchor: Array
    overall: Accumulator
    unadjusted: Tally | None  # the same comparison without covariates
    extremes: Extremes
    capped: Array  # per outcome, how many values its cap has changed
    first_treatment: Array  # the mean treatments when the reservoir filled, to tell drift by
    drift: Array  # since the last refit: the rows, then the treatments' sums less what was expected
    segments: dict[int, dict[float, Accumulator]] = field(default_factory=dict)  # by column and level
    windows: list[Accumulator] = field(default_factory=list)
    next_window: int = _FIRST_WINDOW
    novel: int = 0  # rows since the last refit with values that the nuisances have not met
    at_last_refit: Tally | None = None  # from which a nonlinear model can step its latest rows again
    doubt: Doubt | None = None  # about the rows up to the last refit

    @classmethod
    def start(cls, model: Model, rows: Rows, anchor: Array) -> "Estimation":
        adjusts = isinstance(model, AverageEffect) and bool(model.spec.covariates)
        treatments = rows.assigned
        return cls(
            rows.coordinates,
            anchor,
            Accumulator.start(model, rows.coordinates),
            Tally.start(anchor.shape) if adjusts else None,
            Extremes.start(len(rows.y)),
            capped=np.zeros(len(model.spec.outcomes), np.int64),
            first_treatment=treatments.sum(axis=1) / max(len(rows), 1),
            drift=np.zeros(1 + len(treatments)),
        )

    @property
    def n(self) -> int:
        return self.overall.tally.count

    @property
    def tallies(self) -> list[Tally]:
        accumulators = [
            self.overall,
            *self.windows,
            *(a for levels in self.segments.values() for a in levels.values()),
        ]
        return [accumulator.tally for accumulator in accumulators] + (
            [self.unadjusted] if self.unadjusted else []
        )

    def advance(self, model: Model, rows: Rows, g: Nuisances, *, replay: bool, ordered: bool) -> None:
        """One step for each row. In a `replay` the anchor is the rows' solution; `ordered` rows have a "recent"."""
        self._make_room(model, rows)
        self.extremes.add(rows.y, self.n)
        for piece, nuisances in model.pieces(rows, g):
            score, every = model.score(piece, nuisances, self.anchor), np.arange(len(piece))
            if ordered and model.headline:
                self._step_windows(model, piece, score)
            self.overall.step(piece, score, every, replay)
            if self.unadjusted and isinstance(model, AverageEffect):
                self.unadjusted.step(model.unadjusted_score(piece, self.anchor), every, piece.clusters)
            self._step_segments(model, piece, score)
        self.capped += rows.capped()
        expected = rows.shares[1:] if model.spec.allocation else self.first_treatment[:, None]
        self.drift[0] += len(rows)
        self.drift[1:] += (rows.assigned - expected).sum(axis=1)

    def move_anchor(self, anchor: Array) -> None:
        for tally in self.tallies:
            tally.move_anchor(anchor - self.anchor)
        self.anchor = anchor

    def start_block(self, model: Model) -> None:
        self.drift[:], self.novel = 0, 0
        self.at_last_refit = None if model.linear else deepcopy(self.overall.tally)

    def _make_room(self, model: Model, rows: Rows) -> None:
        if model.layout.level_modifiers:
            self.coordinates.add_levels(model.layout, rows.values)
            extra = model.shape(self.coordinates)[2] - self.anchor.shape[2]
            if extra:
                self.anchor = np.pad(self.anchor, [(0, 0), (0, 0), (0, extra)])
                self.overall.tally.widen(self.anchor.shape[2])
                self.doubt = self.doubt and self.doubt.padded(extra)

    def _step_windows(self, model: Model, rows: Rows, score: Score) -> None:
        starts = [0] * len(self.windows)
        while self.next_window < self.n + len(rows):
            self.windows = [*self.windows[-1:], Accumulator.start(model, self.coordinates)]
            starts = [*starts[-1:], self.next_window - self.n]
            self.next_window = int(self.next_window * _WINDOW_GROWTH)
        for window, start in zip(self.windows, starts, strict=True):
            window.step(rows, score, np.arange(start, len(rows)))

    def _step_segments(self, model: Model, rows: Rows, score: Score) -> None:
        for column in range(model.layout.segments.start, model.layout.segments.stop):
            accumulators, codes = self.segments.setdefault(column, {}), rows.values[:, column].copy()
            for code in np.unique(codes[~np.isnan(codes)]).tolist():
                if code not in accumulators:
                    accumulators[code] = Accumulator.start(model, self.coordinates)
                accumulators[code].step(rows, score, np.flatnonzero(codes == code))
