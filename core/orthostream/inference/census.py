"""How much each arm's outcomes have varied. Normal approximations need enough values off the commonest."""

from dataclasses import dataclass

import numpy as np

from orthostream.arrays import Array, kernel
from orthostream.storage import stored

INFORMATIVE = 30
EXTREMES = 5
_CANDIDATES = 4  # for the commonest value: 0, and the first few others


@kernel()
def _count(
    y: Array,
    arm: Array,
    rows: Array,
    sizes: Array,
    values: Array,
    counts: Array,
    spread: Array,
    extremes: Array,
) -> None:
    seen = sizes.sum()
    for row in rows:
        sizes[arm[row]] += 1
        seen += 1
        share = 1 / seen
        for column in range(len(y)):
            value = y[column, row]
            for slot in range(_CANDIDATES):
                if values[arm[row], column, slot] == value or (slot and not counts[arm[row], column, slot]):
                    values[arm[row], column, slot] = value
                    counts[arm[row], column, slot] += 1
                    break
            deviation = value - spread[column, 0]
            square = deviation * deviation * (1 - share)
            spread[column, 0] += deviation * share
            spread[column, 1] += square
            for rank in range(EXTREMES if square > extremes[column, -1] else 0):
                if square > extremes[column, rank]:
                    square, extremes[column, rank] = extremes[column, rank], square


@stored
@dataclass
class Census:
    sizes: Array  # per arm
    values: Array  # arms × outcome columns × candidates
    counts: Array
    spread: Array  # per outcome column: the mean, and the sum of squares about it
    extremes: Array  # the largest terms of that sum

    @classmethod
    def start(cls, arms: int, columns: int) -> "Census":
        values, counts = np.zeros((2, arms, columns, _CANDIDATES))
        return cls(
            np.zeros(arms, np.int64), values, counts, np.zeros((columns, 2)), np.zeros((columns, EXTREMES))
        )

    def add(self, y: Array, arm: Array, rows: Array) -> None:
        _count(y, arm, rows, self.sizes, self.values, self.counts, self.spread, self.extremes)

    def informative(self) -> Array:
        """Arms × outcome columns: how many values differ from the commonest."""
        return self.sizes[:, None] - self.counts.max(axis=2)

    def supports(self) -> Array:
        """Arms but the control × outcome columns: whether the comparison can have an interval.

        An arm that shows nothing where the other's rate predicts plenty is informative too: it may be broken.
        """
        own = self.informative()
        if len(own) == 1:
            return own >= INFORMATIVE
        sizes = self.sizes[:, None]
        rate = np.where(own >= INFORMATIVE, own / np.maximum(sizes, 1), 0)
        arm_ready = (own[1:] >= INFORMATIVE) | (sizes[1:] * rate[:1] >= 2 * INFORMATIVE)
        control_ready = (own[:1] >= INFORMATIVE) | (sizes[:1] * rate[1:] >= 2 * INFORMATIVE)
        return arm_ready & control_ready
