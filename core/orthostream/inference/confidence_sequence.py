"""The asymptotic confidence sequence of Waudby-Smith, Arbour, Sinha, Kennedy and Ramdas (arXiv 2103.06476)."""

import math
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from orthostream.numerics.arrays import Array


@lru_cache(maxsize=64)
def _tightest(alpha: float) -> float:
    """The u at which the boundary is lowest: the root of u = ln((1 + u)/α²)."""
    u = 1.0
    for _ in range(40):
        u = math.log((1 + u) / alpha**2)
    return u


class Boundary:
    """Multipliers of the standard error for `family` comparisons at once, after `n` observations in each."""

    def __init__(self, alpha: float, planned_size: int, n: int | Array, family: int = 1) -> None:
        self.n = np.maximum(n, 1.0)
        self._family, self.alpha_each = family, alpha / family
        self._per_event = _tightest(alpha) / planned_size
        self.one_look = NormalDist().inv_cdf(1 - alpha / 2)
        self.sequence = self._multiplier(self.n, alpha)
        self.adjusted = self._multiplier(self.n, self.alpha_each)

    def _multiplier(self, n: Array, alpha: float) -> Array:
        u = n * self._per_event
        return np.sqrt((1 + 1 / u) * np.log((1 + u) / alpha**2))

    def p_values(self, t: Array) -> tuple[Array, Array]:
        """Always-valid p-values, alone and with Bonferroni's correction."""
        u = self.n * self._per_event
        p = np.maximum(np.sqrt(1 + u) * np.exp(-u * t**2 / (2 * (1 + u))), 1e-300)
        return np.minimum(p, 1), np.minimum(p * self._family, 1)

    def size_to_detect(self, t: Array, power: float = 0.8) -> Array:
        """The n by which effects that are now `t` standard errors have that chance of being detected."""
        size = np.zeros(t.shape) + self.n
        for _ in range(12):  # the boundary changes slowly with n, so this settles quickly
            multiplier = self._multiplier(size, self.alpha_each)
            size = np.sqrt(size * self.n) * (multiplier + NormalDist().inv_cdf(power)) / np.abs(t)
        return size
