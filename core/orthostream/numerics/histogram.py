"""A weighted histogram of values that come in groups, such as a user's page loads. It merges, in bounded memory.

A bin is the values that share their leading bits, so bins are narrow in proportion to their values. Every distinct
value has its own until there are too many; then all bins double in width. That suits any origin and scale.
"""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

# For a group of weight w with N values, the rth smallest adds w, w²·(2r − 1) and w²·N to its bin. Summed up to any
# bin these give Σw·S, Σw²·S² and Σw²·S·N, where S is how many of a group's values lie that low.
LOW, HIGH, WEIGHT, SQUARES, PRODUCTS = range(5)
_ROUNDING = 1e-12


@kernel()
def _ranks(groups: Array, order: Array, count: int) -> Array:
    """Each value's rank within its group, from 1, given the `order` that sorts all the values."""
    ranks, seen = np.empty(len(groups)), np.zeros(count)
    for at in order:
        seen[groups[at]] += 1
        ranks[at] = seen[groups[at]]
    return ranks


@kernel()
def _pooled(bins: Array, more: Array, order: Array, dropped_bits: int) -> Array:
    """`bins`, which are in order, and `more` in the given one. Neighbours that share their leading bits become one."""
    pooled = np.empty((len(bins), bins.shape[1] + len(order)))
    bits, own, other, end = pooled[LOW].view(np.uint64), 0, 0, 0
    for _ in range(pooled.shape[1]):
        if other == len(order) or (own < bins.shape[1] and bins[LOW, own] <= more[LOW, order[other]]):
            for row in range(PRODUCTS + 1):
                pooled[row, end] = bins[row, own]
            own += 1
        else:
            for row in range(PRODUCTS + 1):
                pooled[row, end] = more[row, order[other]]
            other += 1
        if end and not (bits[end] ^ bits[end - 1]) >> np.uint64(dropped_bits):
            pooled[HIGH, end - 1] = max(pooled[HIGH, end - 1], pooled[HIGH, end])
            for row in range(WEIGHT, PRODUCTS + 1):
                pooled[row, end - 1] += pooled[row, end]
        else:
            end += 1
    return pooled[:, :end].copy()


@kernel()
def _running_sums(bins: Array) -> Array:
    """Side by side, which is three times faster than `np.cumsum`. Every answer to a sender reads them."""
    sums, weight, squares, products = np.empty((3, bins.shape[1])), 0.0, 0.0, 0.0
    for at in range(bins.shape[1]):
        weight, squares, products = (
            weight + bins[WEIGHT, at],
            squares + bins[SQUARES, at],
            products + bins[PRODUCTS, at],
        )
        sums[0, at], sums[1, at], sums[2, at] = weight, squares, products
    return sums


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
        sizes = np.bincount(groups)
        ranks = _ranks(groups, values.argsort(), len(sizes)) if sizes.max() > 1 else 1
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
        more, self.unsorted = np.hstack(self.unsorted), []
        bins = _pooled(self.bins, more, more[LOW].argsort(), self.dropped_bits)
        if bins.shape[1] > self.most_bins:
            bits = bins[LOW].view(np.uint64)
            differing = bits[1:] ^ bits[:-1]
            while np.count_nonzero(differing >> np.uint64(self.dropped_bits)) >= self.most_bins:
                self.dropped_bits += 1
            bins = _pooled(bins, more, np.zeros(0, np.intp), self.dropped_bits)
        self.bins = bins


class Distribution:
    """The empirical distribution function F of a histogram that has some values."""

    def __init__(self, bins: Array) -> None:
        self._bins = bins
        sums = _running_sums(bins)
        self.weight = float(sums[0, -1])
        sums /= self.weight ** np.array([[1], [2], [2]])
        self._shares, self._squares, self._products = sums

    def quantile(self, levels: Array | float) -> Array:
        """The least value at which F reaches each level. A bin's values are taken to be evenly spread."""
        place = self._place(levels)
        low, high, weight = self._bins[: WEIGHT + 1, place]
        return high - (high - low) * np.clip((self._shares[place] - levels) * self.weight / weight, 0, 1)

    def smooth_quantile(self, levels: Array) -> Array:
        """As if each value's share were spread evenly down to the value before."""
        return np.asarray(np.interp(levels, self._shares, self._bins[HIGH]))

    def grain(self, level: float, reach: float) -> tuple[float, float]:
        """Within `reach` of the level: the share that a typical value holds, and the widest gap between values.

        The gap is given as the share that so wide a stretch holds on average there.
        """
        first, last = self._place(level + reach * np.array([-1, 1]))
        shares, values = (
            self._bins[WEIGHT, first : last + 1] / self.weight,
            self._bins[HIGH, max(first - 1, 0) : last + 1],
        )
        gap = np.diff(values).max() / (values[-1] - values[0]) if len(values) > 1 else 1
        return float(shares @ shares / shares.sum()), float(gap * shares.sum())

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
