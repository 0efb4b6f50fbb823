"""Do the arms receive the shares that were planned? The test stays valid however often it is read."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from orthostream.numerics.arrays import Array, with_room
from orthostream.storage import stored

ALARM = math.log(1000)
_CONCENTRATION = 100.0
_PRIOR_ROWS = 200.0


@stored("sample_ratio_test")
@dataclass
class SampleRatioTest:
    """Lindon and Malek's sequential multinomial test. Each split has its own counts, and their odds multiply."""

    counts: Array  # versions of the allocation × arms
    # What came under splits whose counts are no longer told apart.
    observed: Array
    expected: Array
    earlier_log_odds: float = 0.0

    @classmethod
    def start(cls, arms: int) -> "SampleRatioTest":
        return cls(np.zeros((1, arms)), *np.zeros((2, arms)))

    def add(self, arm: Array, version: Array, sign: int = 1) -> None:
        versions, arms = max(len(self.counts), version.max(initial=0) + 1), self.counts.shape[1]
        added = np.bincount(version * arms + arm, minlength=versions * arms).reshape(versions, arms)
        self.counts = np.maximum(with_room(self.counts, versions)[:versions] + sign * added, 0)

    def merge(self, other: Self) -> None:
        """Add a test of other rows of a finished table, which has one split."""
        self.counts = self.counts + other.counts

    def totals(self, allocations: Array) -> tuple[Array, Array]:
        expected = self.counts.sum(axis=1) @ allocations[: len(self.counts)]
        return self.observed + self.counts.sum(axis=0), self.expected + expected

    def log_odds(self, allocations: Array) -> float:
        odds = self.earlier_log_odds
        for shares, counts in zip(allocations.tolist(), self.counts.tolist(), strict=False):
            odds += math.lgamma(_CONCENTRATION) - math.lgamma(_CONCENTRATION + sum(counts))
            for share, count in zip(shares, counts, strict=True):
                if share > 0:
                    prior = _CONCENTRATION * share
                    odds += math.lgamma(prior + count) - math.lgamma(prior) - count * math.log(share)
        return odds


@stored("propensity_test")
@dataclass
class PropensityTest:
    """Where each event brings its own probability p, 1[d = k]/p must average 1 for every running arm."""

    observed: Array
    surplus: Array  # Σ (1[d = k]/p − 1)
    squares: Array
    # Were p the chance of the last arm in every row: the sums of its residuals and their variances, plain and
    # weighted by p − ½.
    as_treated: Array = field(default_factory=lambda: np.zeros((2, 2)))

    @classmethod
    def start(cls, arms: int) -> "PropensityTest":
        return cls(*np.zeros((3, arms)))

    def add(self, arm: Array, probability: Array, running: Array) -> None:
        """`running` is rows × arms."""
        arms, chances = len(self.observed), running.sum(axis=0)
        counts, weights, squares = (np.bincount(arm, probability**-power, arms) for power in (0, 1, 2))
        self.observed += counts
        self.surplus += weights - chances
        self.squares += squares - 2 * weights + chances
        residual, variance = (arm == arms - 1) - probability, probability * (1 - probability)
        tilt = probability - 0.5
        self.as_treated += [[residual.sum(), variance.sum()], [tilt @ residual, tilt**2 @ variance]]

    def merge(self, other: Self) -> None:
        self.observed += other.observed
        self.surplus += other.surplus
        self.squares += other.squares
        self.as_treated += other.as_treated

    def fits_as_treated(self) -> bool:
        """Whether the column would make sense as the chance of treatment, rather than of the arm received."""
        sums, variances = self.as_treated.T
        return len(self.observed) == 2 and bool(variances[0] > 0 and (sums**2 <= 16 * variances).all())

    def log_odds_by_arm(self) -> Array:
        """A normal mixture. A rare arm's long absences are expected, so its variance has a generous floor."""
        typical_weight = self.observed.sum() / np.maximum(self.observed, 1)
        variance = self.squares + _PRIOR_ROWS + 12 * typical_weight**2
        return self.surplus**2 / (2 * variance) - np.log(variance / _PRIOR_ROWS) / 2 - np.log(len(variance))
