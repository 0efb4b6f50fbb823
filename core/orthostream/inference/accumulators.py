"""Everything that stepping through observations accumulates."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.inference.allowance import Move
from orthostream.inference.outcome_counts import Extremes, OutcomeCounts
from orthostream.models.arms import ArmModel
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances, at_rows, weighted
from orthostream.models.conditional import ConditionalEffect
from orthostream.models.difference import MeanDifference
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.optim.score import Score
from orthostream.optim.sgd import Descent
from orthostream.optim.sums import ScoreSums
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

    sums: ScoreSums
    outcome_counts: OutcomeCounts
    sizes: Array  # per arm, the rows or units that are in any effect
    cluster_arms: Array  # per cluster, a bit for each arm that it has had
    levels: list[OutcomeCounts] = field(default_factory=list)  # in the coordinates' order
    closed_by_arm: Array | int = field(
        default=0, init=False
    )  # the sums' closed clusters that each arm has had

    @classmethod
    def start(cls, model: Model, coordinates: Coordinates) -> "Accumulator":
        sizes, cluster_arms = np.zeros(model.layout.arms, np.int64), np.zeros(0, np.int32)
        return cls(
            ScoreSums.start(model.shape(coordinates)), _outcome_counts(model.layout), sizes, cluster_arms
        )

    def add(self, rows: Rows, score: Score, which: Array) -> None:
        clusters = rows.clusters
        self.sums.add(score, which, clusters)
        self.outcome_counts.add(rows.y, rows.sides, rows.probability, which)
        _count_arms(rows.arm, which if rows.counted is None else which[rows.counted[which]], self.sizes)
        self.levels += [_outcome_counts(rows.layout) for _ in rows.coordinates.levels[len(self.levels) :]]
        for outcome_counts, (column, code) in zip(self.levels, rows.coordinates.levels, strict=True):
            outcome_counts.add(rows.y, rows.sides, None, which[rows.values[which, column] == code])
        if clusters is not None:
            arm = rows.sides[0] if rows.layout.arm is None else rows.arm
            self.cluster_arms = with_room(self.cluster_arms, self.sums.clusters.size)
            np.bitwise_or.at(
                self.cluster_arms, self.sums.clusters.find(clusters[which]), 1 << arm[which].astype(np.int32)
            )

    def merge(self, other: "Accumulator") -> None:
        self.sums.merge(other.sums)
        self.outcome_counts.merge(other.outcome_counts)
        self.sizes += other.sizes
        for own, theirs in zip(self.levels, other.levels, strict=False):
            own.merge(theirs)
        self.levels += deepcopy(other.levels[len(self.levels) :])
        places = self.sums.clusters.find(other.sums.clusters.keys[: other.sums.clusters.size])
        self.cluster_arms = with_room(self.cluster_arms, self.sums.clusters.size)
        self.cluster_arms[places] |= other.cluster_arms[: len(places)]
        self.closed_by_arm = self.closed_by_arm + other.closed_by_arm

    def close_clusters(self, still_open: KeyIndex) -> None:
        every = self._clusters_by_arm()
        kept = self.sums.close_clusters(still_open)
        self.cluster_arms = self.cluster_arms[: len(kept)][kept]
        self.closed_by_arm = self.closed_by_arm + every - self._clusters_by_arm()

    def rows_by_block(self, model: Model) -> Array:
        """How many rows, in all arms, have had each block's outcome."""
        sizes = self.outcome_counts.sizes
        rows = (
            sizes[0].sum(axis=0)
            if model.layout.arm is None
            else sizes[:, 0].max(axis=0) + sizes[:, 1].sum(axis=0)
        )
        return model.by_block(np.broadcast_to(rows, sizes[:, 0].shape), np.max).ravel()

    def sizes_by_block(self, model: Model) -> Array:
        """How many of those are in the block's effects."""
        if not isinstance(model, ArmModel):
            return self.rows_by_block(model)
        return model.by_block(self.outcome_counts.sizes.sum(axis=1), np.max).ravel()

    def fewest_clusters(self) -> int:
        """In any arm that has some."""
        return int(min(filter(None, self._clusters_by_arm()), default=0))

    def _clusters_by_arm(self) -> Array:
        counts = [np.count_nonzero(self.cluster_arms & (1 << arm)) for arm in range(max(len(self.sizes), 2))]
        return np.array(counts) + self.closed_by_arm


def _outcome_counts(layout: Layout) -> OutcomeCounts:
    comparisons = layout.arms - 1 or layout.treatments.stop - layout.treatments.start
    return OutcomeCounts.start(comparisons, layout.outcomes.stop - layout.outcomes.start)


@stored("estimation")
@dataclass
class Estimation:
    coordinates: Coordinates
    anchor: Array  # the θ at which scores are summed
    overall: Accumulator
    unadjusted: ScoreSums | None  # the same comparison without covariates
    extremes: Extremes
    capped: Array  # per outcome, how many values its cap has changed
    first_treatment: Array  # the mean treatments when the reservoir filled, to tell drift by
    drift: Array  # since the last refit: the rows, then the treatments' sums less what was expected
    segments: dict[int, dict[float, Accumulator]] = field(default_factory=dict)  # by column and level
    windows: list[Accumulator] = field(default_factory=list)
    next_window: int = _FIRST_WINDOW
    at_last_refit: ScoreSums | None = None  # to which the rows since can be added again, at another anchor
    unchecked: Move | None = None  # by rows before the last refit that no bias check has seen
    descent: Descent | None = None  # for any optimizer but Newton's method
    average: ScoreSums | None = None  # of an effect that varies, anchored at 0

    @classmethod
    def start(cls, model: Model, rows: Rows, anchor: Array) -> "Estimation":
        adjusts = isinstance(model, AverageEffect) and bool(model.spec.covariates)
        treatments = rows.assigned
        return cls(
            rows.coordinates,
            anchor,
            Accumulator.start(model, rows.coordinates),
            ScoreSums.start(anchor.shape) if adjusts else None,
            Extremes.start(len(rows.y)),
            capped=np.zeros(len(model.spec.outcomes), np.int64),
            first_treatment=treatments.sum(axis=1) / max(len(rows), 1),
            drift=np.zeros(1 + len(treatments)),
        )

    @property
    def n(self) -> int:
        return self.overall.sums.count

    @property
    def _accumulators(self) -> list[Accumulator]:
        return [
            self.overall,
            *self.windows,
            *(a for levels in self.segments.values() for a in levels.values()),
        ]

    @property
    def all_sums(self) -> list[ScoreSums]:
        return [accumulator.sums for accumulator in self._accumulators] + (
            [self.unadjusted] if self.unadjusted else []
        )

    def advance(self, model: Model, rows: Rows, g: Nuisances, *, ordered: bool) -> None:
        """One step for each row. Only `ordered` rows have a "recent"."""
        self._make_room(model, rows)
        self.extremes.add(rows.y)
        for piece, nuisances in model.pieces(rows, g):
            score, every = model.weighted_score(piece, nuisances, self.anchor), np.arange(len(piece))
            score = score.contiguous()  # once, for all the sums
            if ordered and model.headline:
                self._add_to_windows(model, piece, score)
            self.overall.add(piece, score, every)
            self._descend(model, piece, nuisances, score)
            if self.unadjusted and isinstance(model, AverageEffect):
                self.unadjusted.add(
                    weighted(model.unadjusted_score(piece, self.anchor), piece), every, piece.clusters
                )
            if isinstance(model, ConditionalEffect):
                self._add_to_average(model, piece, nuisances)
            self._add_to_segments(model, piece, score)
        self.capped += rows.capped()
        expected = rows.shares[1:] if model.spec.allocation else self.first_treatment[:, None]
        self.drift[0] += len(rows)
        # A unit whose window an arm's stop cut short is in that arm, though the arm has no share.
        self.drift[1:] += (rows.assigned - expected).sum(
            axis=1, where=True if rows.comparing is None else rows.comparing
        )

    def merge(self, other: "Estimation") -> None:
        """Add other rows, scored with the same nuisances, coordinates and caps. Their order is lost."""
        assert self.descent is None  # a first-order optimizer's path is no sum
        if not np.array_equal(other.anchor, self.anchor):
            other = deepcopy(other)
            other.move_anchor(self.anchor)
        self.extremes.merge(other.extremes)
        self.overall.merge(other.overall)
        if self.unadjusted and other.unadjusted:
            self.unadjusted.merge(other.unadjusted)
        if self.average and other.average:
            self.average.merge(other.average)
        self.average = self.average or deepcopy(other.average)
        for column, levels in other.segments.items():
            for code, theirs in levels.items():
                if code in (own := self.segments.setdefault(column, {})):
                    own[code].merge(theirs)
                else:
                    own[code] = deepcopy(theirs)
        self.capped += other.capped
        self.windows, self.at_last_refit = [], None

    def close_clusters(self, still_open: KeyIndex) -> None:
        """No rows will be added to any other cluster, so they need only be counted."""
        for accumulator in self._accumulators:
            accumulator.close_clusters(still_open)
        for sums in filter(None, [*self.all_sums, self.average]):
            sums.close_clusters(still_open)

    def move_anchor(self, anchor: Array) -> None:
        for sums in self.all_sums:
            sums.move_anchor(anchor - self.anchor)
        self.anchor = anchor

    def start_block(self) -> None:
        self.drift[:] = 0

    def mark_refit(self, model: Model) -> None:
        """With one coefficient to a linear equation, the sums are exact at any anchor."""
        exact = model.linear and self.anchor.shape[-1] == 1 and not model.layout.level_modifiers
        self.at_last_refit = None if exact else deepcopy(self.overall.sums)

    def _descend(self, model: Model, rows: Rows, g: Nuisances, at_anchor: Score) -> None:
        def score_of(some: slice, theta: Array) -> Score:
            return model.weighted_score(rows.take(some), at_rows(g, some), theta)

        if self.descent and model.linear:
            self.descent.step_linear(model.spec.optimizer, at_anchor, self.anchor)
        elif self.descent:
            self.descent.step_nonlinear(model.spec.optimizer, score_of, len(rows))

    def _make_room(self, model: Model, rows: Rows) -> None:
        if model.layout.level_modifiers:
            self.coordinates.add_levels(model.layout, rows.values)
            extra = model.shape(self.coordinates)[2] - self.anchor.shape[2]
            if extra:
                self.anchor = np.pad(self.anchor, [(0, 0), (0, 0), (0, extra)])
                self.overall.sums.widen(self.anchor.shape[2])
                if self.descent:
                    self.descent.widen(self.anchor.shape[2])
                self.unchecked = self.unchecked and self.unchecked.padded(extra)

    def _add_to_average(self, model: Model, rows: Rows, g: Nuisances) -> None:
        zero = np.zeros((len(self.anchor), 1, 1))
        self.average = self.average or ScoreSums.start(zero.shape)
        self.average.add(MeanDifference(model.layout).weighted_score(rows, g, zero), clusters=rows.clusters)

    def _add_to_windows(self, model: Model, rows: Rows, score: Score) -> None:
        starts = [0] * len(self.windows)
        while self.next_window < self.n + len(rows):
            self.windows = [*self.windows[-1:], Accumulator.start(model, self.coordinates)]
            starts = [*starts[-1:], self.next_window - self.n]
            self.next_window = int(self.next_window * _WINDOW_GROWTH)
        for window, start in zip(self.windows, starts, strict=True):
            window.add(rows, score, np.arange(start, len(rows)))

    def _add_to_segments(self, model: Model, rows: Rows, score: Score) -> None:
        for column in range(model.layout.segments.start, model.layout.segments.stop):
            accumulators, codes = self.segments.setdefault(column, {}), rows.values[:, column].copy()
            for code in np.unique(codes[~np.isnan(codes)]).tolist():
                if code not in accumulators:
                    accumulators[code] = Accumulator.start(model, self.coordinates)
                accumulators[code].add(rows, score, np.flatnonzero(codes == code))
