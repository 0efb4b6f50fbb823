"""Whether the rows that lack an outcome differ in treatment from those that have it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import VERSION, treatments_of
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

_CLEAR, _FEWEST_MISSING = 4.5, 8
_MATERIAL_SHARE = 0.002


class Unevenness(NamedTuple):
    outcome: int
    treatment: int  # the arm that lacks it most, or the numeric treatment that foretells it best
    rate: float  # at which that arm lacks it
    other_rate: float
    material: bool


@stored("missingness")
@dataclass
class Missingness:
    # Outcomes × the rows with and without a value: their number, then the sums of each treatment or arm, of its
    # square, and of its planned share.
    sums: Array = field(default_factory=lambda: np.zeros(0))

    def add(
        self, layout: Layout, values: Array, missing: Array, due: Array | None, allocations: Array
    ) -> None:
        """`missing` and `due` are rows × outcomes. A unit's row is due only the outcomes of its own window."""
        if not len(values):
            return
        if due is None and not missing.any():
            sums = np.zeros((missing.shape[1], 1, 1)) + np.outer([1, 0], _sums(layout, values, allocations))
        else:
            sides = np.stack([~missing.T, missing.T], axis=1) & (True if due is None else due.T[:, None])
            sums = sides.astype(float) @ _terms(layout, values, allocations).T
        self.sums = sums + (self.sums if self.sums.size else 0)

    def merge(self, other: "Missingness") -> None:
        if other.sums.size:
            self.sums = other.sums + (self.sums if self.sums.size else 0)

    def uneven(self, layout: Layout) -> Iterator[Unevenness]:
        for outcome, sums in enumerate(self.sums):
            counts, (totals, squares, planned) = sums[:, :1], np.split(sums[:, 1:], 3, axis=1)
            if not counts[0, 0] or counts[1, 0] < _FEWEST_MISSING:
                continue
            everyone = counts.sum()
            variance = squares.sum(axis=0) / everyone - (totals.sum(axis=0) / everyone) ** 2
            # Less the planned shares, so that a ramp is no evidence where missingness changes over time.
            means = (totals - planned) / counts
            evidence = (means[1] - means[0]) / np.sqrt(np.maximum(variance, 1e-300) * (1 / counts).sum())
            worst = int(evidence.argmax() if layout.arm is not None else np.abs(evidence).argmax())
            if abs(evidence[worst]) >= _CLEAR:
                own = totals[:, worst].sum()
                rates = np.array([totals[1, worst], counts[1, 0] - totals[1, worst]])
                rates /= np.maximum([own, everyone - own], 1)
                yield Unevenness(
                    outcome, worst, rates[0], rates[1], bool(counts[1, 0] > _MATERIAL_SHARE * everyone)
                )

    def lacking(self, outcome: int, arm: int) -> bool:
        """Whether this arm clearly lacks the outcome more often than the control does."""
        sums, pair = self.sums[outcome], [0, arm]
        counts, (totals, _, planned) = sums[:, :1], np.split(sums[:, 1:], 3, axis=1)
        shares = totals.sum(axis=0)[pair] / counts.sum()
        if not shares.all():
            return False
        control, own = np.diff((totals - planned) / counts, axis=0)[0, pair] / shares
        return bool(own - control >= _CLEAR * np.sqrt((1 / shares).sum() * (1 / counts).sum()))


def _terms(layout: Layout, values: Array, allocations: Array) -> Array:
    if layout.arm is None:
        doses = treatments_of(layout, values)
        return np.vstack([np.ones(len(values)), doses, doses * doses, 0 * doses])
    in_arm = values[:, layout.arm] == np.arange(layout.arms)[:, None]
    return np.vstack([np.ones(len(values)), in_arm, in_arm, allocations.T[:, values[:, VERSION].astype(int)]])


def _sums(layout: Layout, values: Array, allocations: Array) -> Array:
    """`_terms` summed over all rows, which for arms is a count."""
    if layout.arm is None:
        return _terms(layout, values, allocations).sum(axis=1)
    arms = np.bincount(values[:, layout.arm].astype(int), minlength=layout.arms)
    versions = np.bincount(values[:, VERSION].astype(int), minlength=len(allocations))
    return np.concatenate([[len(values)], arms, arms, versions @ allocations])
