"""Do the arms receive the shares that were planned? The test stays valid however often it is read."""

import math
from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.storage import stored

ALARM = math.log(1000)
_CONCENTRATION = 100.0
_PRIOR_ROWS = 200.0


@stored("sample_ratio_test")
@dataclass
class SampleRatioTest:
    """Lindon and Malek's sequential multinomial test. When the split changes, counts restart and odds carry on."""

    shares: Array
    counts: Array  # under the present split
    observed: Array  # under earlier ones
    expected: Array
    earlier_log_odds: float = 0.0

    @classmethod
    def start(cls, shares: Array) -> "SampleRatioTest":
        return cls(shares, *np.zeros((3, len(shares))))

    def add(self, arm: Array) -> None:
        self.counts += np.bincount(arm, minlength=len(self.shares))

    def change(self, shares: Array) -> None:
        self.observed, self.expected = self.totals()
        self.earlier_log_odds = self.log_odds()
        self.shares, self.counts = shares, np.zeros(len(shares))

    def totals(self) -> tuple[Array, Array]:
        return self.observed + self.counts, self.expected + self.counts.sum() * self.shares

    def log_odds(self) -> float:
        odds = math.lgamma(_CONCENTRATION) - math.lgamma(_CONCENTRATION + self.counts.sum())
        for share, count in zip(self.shares.tolist(), self.counts.tolist(), strict=True):
            if share > 0:
                prior = _CONCENTRATION * share
                odds += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(share)
        return self.earlier_log_odds + odds


@stored("propensity_test")
@dataclass
class PropensityTest:
    """Where each event brings its own probability p, 1[d = k]/p must average 1 for every running arm."""

    observed: Array
    surplus: Array  # Σ (1[d = k]/p − 1)
    squares: Array

    @classmethod
    def start(cls, arms: int) -> "PropensityTest":
        return cls(*np.zeros((3, arms)))

    def add(self, arm: Array, probability: Array, running: Array) -> None:
        counts, weights, squares = (
            np.bincount(arm, probability**-power, len(running)) for power in (0, 1, 2)
        )
        self.observed += counts
        self.surplus += weights - len(arm) * running
        self.squares += squares - 2 * weights + len(arm) * running

    def log_odds_by_arm(self) -> Array:
        """A normal mixture. A rare arm's long absences are expected, so its variance has a generous floor."""
        typical_weight = self.observed.sum() / np.maximum(self.observed, 1)
        variance = self.squares + _PRIOR_ROWS + 12 * typical_weight**2
        return self.surplus**2 / (2 * variance) - np.log(variance / _PRIOR_ROWS) / 2 - np.log(len(variance))
