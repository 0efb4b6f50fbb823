"""What a stream keeps for its quantile outcomes: a histogram for each side of each comparison.

The rest of the stream sees a quantile outcome as a mean. Its column is replaced by the quantile's score at a running
threshold, Σ(1[value ≤ threshold] − level) over the row's values, from which covariates and clusters are measured.
"""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.numerics.arrays import Array
from orthostream.numerics.histogram import Histogram
from orthostream.storage import stored

MOST_BINS = 32_768  # which keeps a quantile within about 0.03 standard errors of the exact sample's
MOST_SEGMENT_BINS = 4_096
_THRESHOLD_BINS = 1_024
_FIRST_THRESHOLD, _THRESHOLD_GROWTH = 32, 1.25
_NEVER = -1  # as a threshold's next move
OVERALL = "overall"
ROW, COLUMN, VALUE = range(3)  # of a list of the single values behind some rows


def segment_key(column: int, code: float) -> str:
    return f"{column}={code!r}"


def _numbered(rows: Array) -> tuple[Array, Array]:
    """What `np.unique` gives with its inverse, for rows that are in order already."""
    is_first = np.ones(len(rows), bool)
    is_first[1:] = rows[1:] != rows[:-1]
    return rows[is_first], np.cumsum(is_first) - 1


@stored("quantile_threshold")
@dataclass
class Threshold:
    """One arm's quantile so far. It moves at fixed counts of rows, so batching cannot matter."""

    histogram: Histogram = field(default_factory=lambda: Histogram(_THRESHOLD_BINS))
    value: float | None = None
    rows: int = 0
    next_move: int = _FIRST_THRESHOLD

    def scores(self, level: float, rows: Array, values: Array, ordered: bool) -> Array:
        """For each of `values`, which belong to `rows` numbered from 0. Rows in no order are all seen first."""
        if self.next_move == _NEVER and self.value is not None:
            return (values <= self.value) - level
        scores, done, count = np.zeros(len(values)), 0, int(rows[-1]) + 1
        while done < count:
            stop = min(count, done + self.next_move - self.rows) if ordered else count
            own, before = slice(*np.searchsorted(rows, [done, stop])), self.value
            self.histogram.add(values[own], rows[own] - done, np.ones(own.stop - own.start))
            self.rows, done = self.rows + stop - done, stop
            if self.rows >= self.next_move:
                self.value = float(self.histogram.distribution().quantile(level))
                self.next_move = int(self.rows * _THRESHOLD_GROWTH)
            if (threshold := before if ordered else self.value) is not None:
                scores[own] = (values[own] <= threshold) - level
        return scores


@stored("quantile_side")
@dataclass
class Side:
    histogram: Histogram
    sums: Array = field(default_factory=lambda: np.zeros(6))  # over rows, of 1, w, w·y, w², w²·y and w²·y²

    def add(self, rows: Array, values: Array, weights: Array, scores: Array) -> None:
        """`weights` and `scores` are indexed by `rows`, which say whose each value is."""
        distinct, groups = _numbered(rows)
        self.histogram.add(values, groups, weights[rows])
        w, y = weights[distinct], scores[distinct]
        self.sums += [len(w), w.sum(), w @ y, w @ w, w**2 @ y, w**2 @ y**2]

    def score_variance(self) -> float:
        """Of the mean score, if rows were independent."""
        _, weight, total, squares, products, both_squared = self.sums.tolist()
        mean = total / weight
        return (both_squared - 2 * mean * products + mean**2 * squares) / weight**2


@stored("quantile_sums")
@dataclass
class QuantileSums:
    thresholds: dict[int, Threshold] = field(default_factory=dict)  # by outcome × arms + arm
    # For all rows and for each segment: the control's side and the arm's, by block.
    sides: dict[str, dict[int, list[Side]]] = field(default_factory=dict)
    waiting: list[list[Array]] = field(default_factory=list)  # rows that have not stepped, and their values
    rows: int = 0

    def admit(self, layout: Layout, rows: Array, listed: Array, ordered: bool) -> None:
        """Put the scores in the rows' quantile columns, and hold their values until the rows have stepped."""
        columns = layout.outcome_columns[list(layout.spec.quantiles), 0]
        outcomes = rows[:, layout.outcomes]
        if layout.unit is None:
            places, which = np.nonzero(~np.isnan(outcomes[:, columns]))
            listed = np.column_stack([places, columns[which], outcomes[places, columns[which]]])
        listed = listed.take(np.argsort(listed[:, ROW], kind="stable"), axis=0)
        owners = listed[:, ROW].astype(np.int64)
        arms = rows[:, layout.arm].take(owners)
        for (outcome, level), column in zip(layout.spec.quantiles.items(), columns, strict=True):
            for arm in range(layout.arms):
                if len(own := np.flatnonzero((listed[:, COLUMN] == column) & (arms == arm))):
                    distinct, groups = _numbered(owners[own])
                    threshold = self.thresholds.setdefault(outcome * layout.arms + arm, Threshold())
                    scores = threshold.scores(level, groups, listed[:, VALUE].take(own), ordered)
                    outcomes[distinct, column] = np.bincount(groups, scores)
        listed[:, ROW] += self.rows + sum(len(earlier) for earlier, _ in self.waiting)
        self.waiting.append([rows, listed])

    def catch_up(self, layout: Layout, stepped: int, allocations: Array, segments: bool = True) -> None:
        """Take in the waiting rows until there are as many as have `stepped`."""
        while self.waiting and self.rows < stepped:
            values, listed = self.waiting.pop(0)
            count, cut = stepped - self.rows, np.searchsorted(listed[:, ROW], stepped)
            if count < len(values):
                self.waiting.insert(0, [values[count:], listed[cut:]])
            no_caps = np.full(len(layout.spec.outcomes), np.inf)
            rows = Rows(
                layout, values[:count], Coordinates.measure(layout, values[:0], {}), no_caps, allocations
            )
            listed = listed[:cut] - [self.rows, 0, 0]
            self._add(OVERALL, rows, listed)
            for column in range(layout.width)[layout.segments] if segments else []:
                codes = rows.values[listed[:, ROW].astype(np.int64), column]
                for code in np.unique(codes[~np.isnan(codes)]).tolist():
                    self._add(segment_key(column, code), rows, listed[codes == code])
            self.rows += len(rows)

    def merge(self, other: "QuantileSums") -> None:
        """Add other rows. Neither has any waiting."""
        for key, blocks in other.sides.items():
            for block, pair in blocks.items():
                for own, theirs in zip(self._pair(key, block), pair, strict=True):
                    own.histogram.merge(theirs.histogram)
                    own.sums += theirs.sums
        self.rows += other.rows
        for side, threshold in other.thresholds.items():
            self.thresholds.setdefault(side, Threshold()).histogram.merge(threshold.histogram)

    def with_fixed_thresholds(self, layout: Layout) -> "QuantileSums":
        """Empty sums whose thresholds stay at the quantiles of these rows. A table's parts must share theirs."""
        fixed = QuantileSums()
        for key, threshold in self.thresholds.items():
            value = threshold.histogram.distribution().quantile(layout.spec.quantiles[key // layout.arms])
            fixed.thresholds[key] = Threshold(value=float(value), next_move=_NEVER)
        return fixed

    @property
    def nbytes(self) -> int:
        pairs = [pair for blocks in self.sides.values() for pair in blocks.values()]
        waiting = sum(listed.nbytes for _, listed in self.waiting)
        return waiting + sum(side.histogram.nbytes for pair in pairs for side in pair)

    def _pair(self, key: str, block: int) -> list[Side]:
        blocks, bins = self.sides.setdefault(key, {}), MOST_BINS if key == OVERALL else MOST_SEGMENT_BINS
        if block not in blocks:
            blocks[block] = [Side(Histogram(bins)), Side(Histogram(bins))]
        return blocks[block]

    def _add(self, key: str, rows: Rows, listed: Array) -> None:
        layout, owners = rows.layout, listed[:, ROW].astype(np.int64)
        weights = np.ones(len(rows)) if rows.probability is None else 1 / rows.probability
        weights = weights if rows.weight is None else weights * rows.weight
        for outcome in layout.spec.quantiles:
            column = layout.outcome_columns[outcome, 0]
            for block, sides in enumerate(rows.sides, start=outcome * len(rows.sides)):
                for which, side in enumerate(self._pair(key, block)):
                    own = (listed[:, COLUMN] == column) & (sides[owners] == which) & (weights[owners] > 0)
                    own = np.flatnonzero(own)  # places select faster than a mask that changes at random
                    side.add(owners[own], listed[:, VALUE].take(own), weights, rows.y[column])
