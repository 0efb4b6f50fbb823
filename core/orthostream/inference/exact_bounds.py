"""Bounds on a difference of rates that need no normal approximation, and hold however often you look.

Robbins (1970): with chance 1 − α, the true p always satisfies Binomial(k; n, p) ≥ α/(n + 1).
"""

import math

import numpy as np

from orthostream.inference.outcome_counts import OutcomeCounts
from orthostream.numerics.arrays import Array, kernel


@kernel()
def _highest_rates(events: Array, sizes: Array, alpha: float) -> Array:
    rates = np.ones(len(events))
    for at in range(len(events)):
        k, n = events[at], sizes[at]
        if k >= n:
            continue
        floor = math.log(alpha) + math.lgamma(k + 1) + math.lgamma(n - k + 1) - math.lgamma(n + 2)
        low = k / n
        for _ in range(48):
            middle = (low + rates[at]) / 2
            if k * math.log(middle) + (n - k) * math.log1p(-middle) >= floor:
                low = middle
            else:
                rates[at] = middle
    return rates


def rate_differences(counts: OutcomeCounts, alpha: float) -> Array:
    """The lowest and highest difference, as 2 × comparisons × outcome columns. NaN unless every value is 0 or 1."""
    ones, zeros = ((counts.counts * (counts.values == value)).sum(axis=-1) for value in (1, 0))
    sizes = counts.sizes.astype(float)
    highest, highest_of_zeros = (
        _highest_rates(events.ravel(), sizes.ravel(), alpha / 2).reshape(sizes.shape)
        for events in (ones, zeros)
    )
    lowest = 1 - highest_of_zeros
    bounds = np.array([lowest[:, 1] - highest[:, 0], highest[:, 1] - lowest[:, 0]])
    return np.where((ones + zeros == sizes).all(axis=1), bounds, np.nan)
