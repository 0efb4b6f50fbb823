"""A short cut for the commonest large table: a test with an arm, some outcomes and a few numeric covariates.

Within an arm, all that such rows add to an admission and an estimation is quadratic in their values and
predictions. So a part only takes their means and covariances. A few made-up rows with the same ones then go the
usual way, and their sums are doubled until they stand for all.
"""

from dataclasses import dataclass

import numpy as np

from orthostream.engine.refits.training import leans_on_nuisances
from orthostream.inference.accumulators import Estimation
from orthostream.inference.outcome_counts import INFORMATIVE
from orthostream.learners.encoder import Encoder
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array, kernel

DOUBLINGS = 9
_MOST_SERIES = 24  # the cost grows as their square
_BEYOND_EXTREMES = 1.5


@kernel()
def _add(values: Array, predicted: Array, origin: Array, reach: Array, sums: Array) -> Array:
    """Returns the rows that it leaves out. The arm is the last column."""
    columns, size = values.shape[1] - 1, len(origin) + 1
    left_out, count, row_terms = np.empty(len(values), np.intp), 0, np.ones(size)
    for row in range(len(values)):
        is_usual = not np.isnan(values[row, columns])
        for at in range(columns):
            row_terms[at] = values[row, at] - origin[at]
            is_usual &= abs(row_terms[at]) <= reach[at]
        if not is_usual:
            left_out[count] = row
            count += 1
            continue
        for at in range(len(predicted)):
            row_terms[columns + at] = predicted[at, row] - origin[columns + at]
        arm = np.uint64(values[row, columns])
        for one in range(size):
            for other in range(one + 1):
                sums[arm, one, other] += row_terms[one] * row_terms[other]
    return left_out[:count]


@dataclass
class Moments:
    """The series are the covariates, the outcome columns, and each arm's predictions of those."""

    origin: Array
    reach: Array  # per column, how far from the origin a value may be
    sums: Array  # per arm, the products of (the series less the origin, 1), below the diagonal

    @classmethod
    def start(cls, model: Model, sampled: Estimation, encoder: Encoder) -> "Moments | None":
        """None unless the short cut gives the same result."""
        layout, outcomes = model.layout, model.spec.outcomes
        means, covariates = sampled.extremes.spread[:, 0], layout.covariates.stop
        centres = np.zeros(covariates)
        centres[encoder.sources] = encoder.recipes[:, 2]
        origin = np.r_[centres, np.tile(means, 1 + layout.arms * bool(covariates))]
        applies = (
            type(model) is AverageEffect
            and not leans_on_nuisances(model)
            and layout.width == covariates + len(means) + 1
            and all(column.kind == "number" for column in layout.columns[layout.covariates])
            and not any(outcome.cap or outcome.quantile for outcome in outcomes)
            and all((model.spec.allocation or {}).values())
            and len(origin) <= _MOST_SERIES
            and sampled.overall.outcome_counts.informative().min()
            >= INFORMATIVE  # so no value need be counted
        )
        # Rows that may be among the most extreme go the usual way, as do those with a missing value.
        reach = np.r_[
            np.full(covariates, np.inf), _BEYOND_EXTREMES * np.sqrt(sampled.extremes.largest[:, -1])
        ]
        return (
            cls(origin, reach, np.zeros((layout.arms, len(origin) + 1, len(origin) + 1))) if applies else None
        )

    def add(self, values: Array, g: Nuisances) -> Array:
        """Returns the events that must go the usual way."""
        predicted = g["outcome"].reshape(-1, len(values)) if g else np.zeros((0, 0))
        left_out = _add(values, np.ascontiguousarray(predicted, float), self.origin, self.reach, self.sums)
        return values.take(left_out, axis=0)

    def stand_ins(self) -> list[tuple[Array, Nuisances]]:
        """Events with their predictions: those that count 2**DOUBLINGS times, and those that count once."""
        many, single, columns = [], [], len(self.reach)
        for arm, lower in enumerate(self.sums):
            sums, count = lower + np.tril(lower, -1).T, int(lower[-1, -1])
            mean = sums[-1, :-1] / max(count, 1)
            scatter, copied = sums[:-1, :-1] - count * np.outer(mean, mean), count >> DOUBLINGS
            copied *= copied > len(mean)  # fewer rows cannot have every covariance
            rest = count - (copied << DOUBLINGS)
            many.append(_rows_with(copied, self.origin + mean, scatter / 2**DOUBLINGS, arm))
            single.append(_rows_with(rest, self.origin + mean, scatter * (not copied), arm))
        found = []
        for rows in np.concatenate(many), np.concatenate(single):
            predicted = rows[:, columns:-1].T
            g = {"outcome": predicted.reshape(len(self.sums), -1, len(rows))} if predicted.size else {}
            found.append((np.column_stack([rows[:, :columns], rows[:, -1]]), g))
        return found


def _rows_with(count: int, mean: Array, scatter: Array, arm: int) -> Array:
    """Rows with this mean and this sum of squares and products about it, and then the arm."""
    scale = np.sqrt(np.maximum(np.diag(scatter), 1e-300))
    sizes, directions = np.linalg.eigh(scatter / scale / scale[:, None])
    roots = (directions * np.sqrt(np.maximum(sizes, 0))).T[::-1][: max(count - 1, 0)] * scale
    # Cosines of whole half-periods sum to 0, and are orthogonal.
    waves = np.cos(np.pi / max(count, 1) * np.outer(np.arange(count) + 0.5, np.arange(1, len(roots) + 1)))
    return np.column_stack([mean + np.sqrt(2 / max(count, 1)) * waves @ roots, np.full(count, arm)])
