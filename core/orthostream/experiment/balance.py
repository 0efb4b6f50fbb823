"""Does anything that came before assignment foretell the arm? Under randomisation nothing does.

With r = 1[d = k] − eₖ, the sum of r·(z − z̄) has mean 0 for any feature z, whatever the split was at the time.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

_LEVELS, _PROBES = 64, 8  # a label with no place of its own after so many tries shares one
_NO_LABEL = 1e-200  # no label hashes to this
_CLEAR = 5.0  # standard errors, for one feature that is looked at continuously
# With v = eₖ·(1 − eₖ), the sums of z, z·r, z·v, z²·v, z·r² and z²·r².
_Z, _R, _V, _ZV, _RR, _ZRR = range(6)


class BalanceColumns(NamedTuple):
    """Which columns to test: numbers by their value and their absence, and labels by level."""

    numbers: Array
    labels: Array
    periods: Array  # per label: for a time, the seconds that make one level, and otherwise 0


class Imbalance(NamedTuple):
    column: int
    level: (
        float | None
    )  # a label's code, or when a period starts; NaN for the rows with no value; None for a trend
    period: float
    arm: int
    errors: float  # standard errors, signed
    rows: int  # at this level
    surplus: float  # of the arm's rows among them


@kernel(_nrt=False, inline="always")
def _enter(sums: Array, feature: int, z: float, arm: int, shares: Array) -> None:
    for at in range(sums.shape[1]):
        tested = len(shares) - 1 - at
        share = shares[tested]
        residual, variance = (arm == tested) - share, share * (1 - share)
        sums[feature, at, _Z] += z
        sums[feature, at, _R] += z * residual
        sums[feature, at, _V] += z * variance
        sums[feature, at, _ZV] += z * z * variance
        sums[feature, at, _RR] += z * residual * residual
        sums[feature, at, _ZRR] += z * z * residual * residual


@kernel(_nrt=False)
def _add(
    values: Array,
    arms: Array,
    shares: Array,
    features: BalanceColumns,
    origins: Array,
    codes: Array,
    sums: Array,
) -> None:
    for row in range(len(values)):
        arm, planned = arms[row], shares[row]
        _enter(sums, 0, 1.0, arm, planned)
        for at, column in enumerate(features.numbers):
            value = values[row, column]
            if np.isnan(value):
                _enter(sums, 2 + 2 * at, 1.0, arm, planned)
                continue
            if np.isnan(origins[at]):
                origins[at] = value
            _enter(sums, 1 + 2 * at, value - origins[at], arm, planned)
        for at, column in enumerate(features.labels):
            code, period = values[row, column], features.periods[at]
            if np.isnan(code):
                continue
            if period:
                slot = int(min(max(code / period, 0), 1e15)) % _LEVELS
                code = np.floor(code / period) * period
            else:
                slot = int(np.float64(code).view(np.int64) >> 8) % _LEVELS
                for _ in range(_PROBES):
                    if codes[at, slot] == code or np.isnan(codes[at, slot]):
                        break
                    slot = (slot + 1) % _LEVELS
            if np.isnan(codes[at, slot]):
                codes[at, slot] = code
            _enter(sums, 1 + 2 * len(origins) + at * _LEVELS + slot, 1.0, arm, planned)


@stored("balance_test")
@dataclass
class BalanceTest:
    origins: Array = field(default_factory=lambda: np.zeros(0))  # each number's first value
    codes: Array = field(default_factory=lambda: np.zeros((0, _LEVELS)))  # each label's levels
    # Features × arms from the last, without the control if there are two. The first feature is 1.
    sums: Array = field(default_factory=lambda: np.zeros((0, 0, 6)))

    def add(self, features: BalanceColumns, values: Array, arms: Array, shares: Array) -> None:
        """`shares` are rows × arms: the chances that each row had."""
        numbers, labels, count = len(features.numbers), len(features.labels), shares.shape[1]
        if not len(self.sums):
            self.origins, self.codes = np.full(numbers, np.nan), np.full((labels, _LEVELS), np.nan)
            self.sums = np.zeros((1 + 2 * numbers + _LEVELS * labels, count if count > 2 else 1, 6))
        _add(np.ascontiguousarray(values), arms, shares, features, self.origins, self.codes, self.sums)

    def expect(self, features: BalanceColumns, values: Array, arms: int) -> None:
        """Give the labels of `values` their places, and no later one its own, so that copies of this test merge."""
        self.add(features, values, np.zeros(len(values), np.int64), np.zeros((len(values), arms)))
        self.sums[:] = 0
        self.codes[np.isnan(self.codes) & (features.periods == 0)[:, None]] = _NO_LABEL

    def merge(self, other: "BalanceTest") -> None:
        if not len(other.sums):
            return
        if not len(self.sums):
            self.origins, self.codes, self.sums = other.origins, other.codes, np.zeros_like(other.sums)
        self.origins = np.where(np.isnan(self.origins), other.origins, self.origins)
        self.codes = np.where(np.isnan(self.codes), other.codes, self.codes)
        # The other's numbers are moved to these origins, by its sums of 1 over the rows that have them.
        end, gap = 1 + 2 * len(self.origins), np.nan_to_num(other.origins - self.origins)[:, None, None]
        theirs, ones = other.sums[1:end:2], other.sums[0] - other.sums[2:end:2]
        self.sums += other.sums
        self.sums[1:end:2, :, [_Z, _R, _V, _RR]] += gap * ones[..., [_Z, _R, _V, _RR]]
        self.sums[1:end:2, :, [_ZV, _ZRR]] += gap * (2 * theirs + gap * ones)[..., [_V, _RR]]

    def imbalances(self, features: BalanceColumns, arms: int) -> list[Imbalance]:
        """Those that are far beyond chance, the clearest first."""
        if not len(self.sums):
            return []
        timed = np.flatnonzero(features.periods).tolist()
        whole, sums = self.sums[0], np.concatenate([self.sums[1:], *(self._trend(label) for label in timed)])
        mean = sums[..., _Z] / np.maximum(whole[:, _Z], 1)
        surplus = sums[..., _R] - mean * whole[:, _R]
        # The planned variance is too small where a rare arm turns up, and the observed one where it does not.
        with np.errstate(all="ignore"):
            planned, observed = (
                sums[..., second] - 2 * mean * sums[..., first] + mean**2 * whole[:, first]
                for first, second in ((_V, _ZV), (_RR, _ZRR))
            )
            variance = np.maximum(planned, observed)
            errors = np.where(variance > 1e-9 * sums[..., _ZRR], surplus / np.sqrt(variance), 0)
        limit = math.sqrt(_CLEAR**2 + 2 * math.log(max(int(np.count_nonzero(errors)), 1)))
        found = []
        for at, tested in np.argwhere(np.abs(errors) > limit).tolist():
            figures = arms - 1 - tested, errors[at, tested], int(sums[at, tested, _Z]), sums[at, tested, _R]
            if at >= len(self.sums) - 1:
                label = timed[at + 1 - len(self.sums)]
                found.append(Imbalance(features.labels[label], None, features.periods[label], *figures))
            elif at < 2 * len(self.origins):
                found.append(Imbalance(features.numbers[at // 2], math.nan if at % 2 else None, 0, *figures))
            else:
                label, slot = divmod(at - 2 * len(self.origins), _LEVELS)
                level = self.codes[label, slot], features.periods[label]
                found.append(Imbalance(features.labels[label], *level, *figures))
        return sorted(found, key=lambda imbalance: -abs(imbalance.errors))

    def _trend(self, label: int) -> Array:
        """The sums for a row's rank in time, from −1 to 1. Unlike the time, it gives misdated rows no leverage."""
        first = 1 + 2 * len(self.origins) + label * _LEVELS
        sums = self.sums[first : first + _LEVELS][self.codes[label].argsort()]
        rows = sums[:, 0, _Z]
        ranks = (2 * rows.cumsum() - rows) / max(rows.sum(), 1) - 1
        return (sums * ranks[:, None, None] ** np.array([1, 1, 1, 2, 1, 2])).sum(axis=0, keepdims=True)
