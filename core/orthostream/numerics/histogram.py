"""A weighted histogram of values that come in groups, such as a user's page loads. It merges, in bounded memory.

A bin is the values that share their leading bits, so bins are narrow in proportion to their values. Every distinct
value has its own until there are too many; then all bins double in width. That suits any origin and scale.
"""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.storage import stored

# For a group of weight w with N values, the rth smallest adds w, w²·(2r − 1) and w²·N to its bin. Summed up to any
# bin these give Σw·S, Σw²·S² and Σw²·S·N, where S is how many of a group's values lie that low.
LOW, HIGH, WEIGHT, SQUARES, PRODUCTS = range(5)
_ROUNDING = 1e-12


@stored("histogram")
@dataclass
class Histogram:
    most_bins: int
    dropped_bits: int = 0
    bins: Array = field(default_factory=lambda: np.zeros((5, 0)))  # in order
    unsorted: list[Array] = field(default_factory=list)  # more of them, which wait so that adding stays cheap

    def add(self, values: Array, groups: Array, weights: Array) -> None:
        """Each value's group, numbered from 0, and that group's weight. A group's values all come at once."""
        if not len(values):
            return
        sizes, ranks = np.bincount(groups), np.ones(len(values))
        if sizes.max() > 1:
            order = np.lexsort((values, groups))
            ranks[order] = np.arange(1, len(values) + 1) - (np.cumsum(sizes) - sizes)[groups[order]]
        values, squares = values + 0.0, weights**2  # adding 0 makes −0 the same as 0
        self._take([np.array([values, values, weights, squares * (2 * ranks - 1), squares * sizes[groups]])])

    def merge(self, other: "Histogram") -> None:
        self.dropped_bits = max(self.dropped_bits, other.dropped_bits)
        self._take([other.bins, *other.unsorted])

    def distribution(self) -> "Distribution":
        self._sort()
        return Distribution(self.bins)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.bins, *self.unsorted))

    def _take(self, parts: list[Array]) -> None:
        self.unsorted += parts
        if len(self.unsorted) > 256 or sum(part.shape[1] for part in self.unsorted) > self.most_bins:
            self._sort()

    def _sort(self) -> None:
        if not self.unsorted:
            return
        bins = np.hstack([self.bins, *self.unsorted])
        bins, self.unsorted = bins.take(np.argsort(bins[LOW]), axis=1), []
        bits = np.ascontiguousarray(bins[LOW]).view(np.uint64)
        differing = bits[1:] ^ bits[:-1]
        while np.count_nonzero(differing >> np.uint64(self.dropped_bits)) >= self.most_bins:
            self.dropped_bits += 1
        if len(bits):
            starts = np.r_[0, 1 + np.flatnonzero(differing >> np.uint64(self.dropped_bits))]
            highs, sums = (
                np.maximum.reduceat(bins[HIGH], starts),
                np.add.reduceat(bins[WEIGHT:], starts, axis=1),
            )
            self.bins = np.vstack([bins[LOW, starts], highs, sums])


class Distribution:
    """The empirical distribution function F of a histogram that has some values."""

    def __init__(self, bins: Array) -> None:
        self._bins = bins
        sums = np.cumsum(bins[WEIGHT:], axis=1)
        self.weight = float(sums[0, -1])
        self._shares, self._squares, self._products = sums / self.weight ** np.array([[1], [2], [2]])

    def quantile(self, levels: Array | float) -> Array:
        """The least value at which F reaches each level. A bin's values are taken to be evenly spread."""
        place = self._place(levels)
        low, high, weight = self._bins[: WEIGHT + 1, place]
        return high - (high - low) * np.clip((self._shares[place] - levels) * self.weight / weight, 0, 1)

    def resolution(self, level: float) -> float:
        """How far a quantile may be from the exact sample's. It is never quite 0."""
        low, high = self._bins[[LOW, HIGH], self._place(level)]
        return float(
            max(high - low, 1e-9 * (abs(high) or np.abs(self._bins[[LOW, HIGH], [0, -1]]).max() or 1))
        )

    def variance(self, level: float) -> float:
        """Of F at its quantile, with groups as the independent draws.

        With ties F jumps past the level, so the groups' effect is measured on each side of the jump.
        """
        place = int(self._place(level))
        edges = [edge for edge in (place - 1, place) if 0 <= edge < len(self._shares) - 1]
        shares, all_alike = self._shares[edges], self._products[-1]
        variances = self._squares[edges] - 2 * shares * self._products[edges] + shares**2 * all_alike
        return level * (1 - level) * float(max(variances / (shares * (1 - shares)), default=all_alike))

    def _place(self, levels: Array | float) -> Array:
        return np.minimum(np.searchsorted(self._shares, levels - _ROUNDING), len(self._shares) - 1)
