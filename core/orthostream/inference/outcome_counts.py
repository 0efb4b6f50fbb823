"""How the outcomes have varied on each side of each comparison, which says how far a sandwich can be trusted."""

from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

INFORMATIVE = 30
EXTREMES = 5
_CANDIDATES = 4  # for the commonest value; a new value takes the place of the rarest


@kernel()
def _count(
    y: Array, sides: Array, rows: Array, sizes: Array, values: Array, counts: Array, settled: bool
) -> None:
    for comparison in range(len(sides)):
        for row in rows:
            side = sides[comparison, row]
            if side < 0:
                continue
            for column in range(len(y)):
                if np.isnan(y[column, row]):
                    continue
                sizes[comparison, side, column] += 1
                if settled:
                    continue
                known, seen = values[comparison, side, column], counts[comparison, side, column]
                place = 0
                for slot in range(_CANDIDATES):
                    if known[slot] == y[column, row]:
                        place = slot
                        break
                    if seen[slot] < seen[place]:
                        place = slot
                seen[place] = seen[place] + 1 if known[place] == y[column, row] else 1
                known[place] = y[column, row]


@kernel()
def _weigh(y: Array, origin: Array, sides: Array, probability: Array, rows: Array, sums: Array) -> None:
    for comparison in range(len(sides)):
        for row in rows:
            side = sides[comparison, row]
            if side >= 0:
                weight = probability[row] ** -2
                for column in range(len(y)):
                    if np.isnan(y[column, row]):
                        continue
                    if np.isnan(origin[column]):
                        origin[column] = y[column, row]
                    value, own = y[column, row] - origin[column], sums[comparison, side, column]
                    own[0] += value
                    own[1] += value * value
                    own[2] += weight
                    own[3] += weight * value
                    own[4] += weight * value * value


@kernel()
def _spread(y: Array, spread: Array, extremes: Array) -> None:
    for column in range(len(y)):
        mean, total, seen = spread[column]
        for row in range(y.shape[1]):
            if np.isnan(y[column, row]):
                continue
            seen += 1
            share, deviation = 1 / seen, y[column, row] - mean
            square = deviation * deviation * (1 - share)
            mean += deviation * share
            total += square
            for rank in range(EXTREMES if square > extremes[column, -1] else 0):
                if square > extremes[column, rank]:
                    square, extremes[column, rank] = extremes[column, rank], square
        spread[column, 0], spread[column, 1], spread[column, 2] = mean, total, seen


@stored("outcome_counts")
@dataclass
class OutcomeCounts:
    """Arrays are comparisons × their two sides × outcome columns × …"""

    sizes: Array
    values: Array
    counts: Array
    origin: Array  # each column's first value, which keeps the sums small
    sums: Array  # of y and y², and with w = 1/probability², of w, w·y and w·y²

    @classmethod
    def start(cls, comparisons: int, columns: int) -> "OutcomeCounts":
        shape = comparisons, 2, columns
        values, counts = np.zeros((2, *shape, _CANDIDATES))
        return cls(np.zeros(shape, np.int64), values, counts, np.full(columns, np.nan), np.zeros((*shape, 5)))

    def add(self, y: Array, sides: Array, probability: Array | None, rows: Array) -> None:
        """`sides` are comparisons × rows, and −1 for a row outside a comparison."""
        # Once every side has enough informative values it always will, and only its size matters.
        settled = len(rows) > 1000 and self.informative().min() >= INFORMATIVE
        _count(y, sides, rows, self.sizes, self.values, self.counts, bool(settled))
        if probability is not None:
            _weigh(y, self.origin, sides, probability, rows, self.sums)

    def merge(self, other: "OutcomeCounts") -> None:
        self.sizes += other.sizes
        values = np.concatenate([self.values, other.values], axis=-1)
        counts = np.concatenate([self.counts, other.counts], axis=-1)
        same = values[..., None] == values[..., None, :]
        counts = (same * counts[..., None, :]).sum(axis=-1) * ~np.tril(same, -1).any(axis=-1)
        commonest = np.argsort(-counts, axis=-1, kind="stable")[..., :_CANDIDATES]
        self.values, self.counts = (np.take_along_axis(array, commonest, -1) for array in (values, counts))
        self.origin = np.where(np.isnan(self.origin), other.origin, self.origin)
        if not np.isnan(other.origin).all():
            gap, count = np.nan_to_num(other.origin - self.origin), other.sizes
            total, _, weight, weighted, _ = np.moveaxis(other.sums, -1, 0)
            moved = [gap * count, gap * (2 * total + gap * count), 0 * weight, gap * weight]
            self.sums += other.sums + np.stack([*moved, gap * (2 * weighted + gap * weight)], axis=-1)

    def informative(self) -> Array:
        """How many values differ from the commonest."""
        return self.sizes - self.counts.max(axis=3)

    def constant(self) -> Array:
        return ((self.informative() == 0) & (self.sizes >= INFORMATIVE)).min(axis=1)

    def supports(self) -> Array:
        """Whether each comparison has enough informative values for a normal approximation.

        A side that shows nothing where the other's rate predicts plenty is informative too: it may be broken.
        """
        own, sizes = self.informative(), self.sizes
        rate = np.where(own >= INFORMATIVE, own / np.maximum(sizes, 1), 0)
        return np.asarray(((own >= INFORMATIVE) | (sizes * rate[:, ::-1] >= 2 * INFORMATIVE)).all(axis=1))

    def inflation(self) -> Array:
        """How much the variance would be understated by heavily weighted rows that happen to be quiet.

        At a 1% share, a hundred rows stand for ten thousand and may hold no purchase. They then pull the mean
        down and show no variance, so each side's is floored at what its weights and all of its rows imply.
        """
        total, squares, weight, weighted, weighted_squares = np.moveaxis(self.sums, -1, 0)
        count = np.maximum(self.sizes, 1)
        mean = total / count
        implied = (squares / count - mean**2) * weight
        seen = weighted_squares - 2 * mean * weighted + mean**2 * weight
        return 1 + np.maximum(implied - seen, 0).sum(axis=1) / np.maximum(seen.sum(axis=1), 1e-300)


@stored("extremes")
@dataclass
class Extremes:
    """Whether a handful of rows carries an outcome's variance."""

    spread: Array  # per outcome column: the mean, the sum of squares about it, and the count
    largest: Array  # terms of that sum

    @classmethod
    def start(cls, columns: int) -> "Extremes":
        return cls(np.zeros((columns, 3)), np.zeros((columns, EXTREMES)))

    def add(self, y: Array) -> None:
        _spread(y, self.spread, self.largest)

    def merge(self, other: "Extremes") -> None:
        own_rows, other_rows = self.spread[:, 2].copy(), other.spread[:, 2]
        gap, share = other.spread[:, 0] - self.spread[:, 0], other_rows / np.maximum(own_rows + other_rows, 1)
        self.spread[:, 2] += other_rows
        self.spread[:, 0] += gap * share
        self.spread[:, 1] += other.spread[:, 1] + gap**2 * share * own_rows
        self.largest = -np.sort(-np.hstack([self.largest, other.largest]))[:, :EXTREMES]

    def shares(self) -> Array:
        return self.largest.sum(axis=1) / (self.spread[:, 1] + 1e-300)
