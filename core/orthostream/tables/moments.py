"""A short cut for the commonest large table: a test with an arm, some outcomes and a few numeric covariates.

Within an arm, all that such rows add to an admission and an estimation is quadratic in their values and
predictions. So a part only takes their means and covariances. A few made-up rows with the same ones then go the
usual way, and their sums are doubled until they stand for all.
"""

from dataclasses import dataclass

import numpy as np

from orthostream.data.readers.cells import MAX_NUMBER
from orthostream.engine.refits.training import leans_on_nuisances
from orthostream.inference.accumulators import Estimation
from orthostream.inference.outcome_counts import INFORMATIVE
from orthostream.learners.encoder import Encoder
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array, kernel

_MOST_SERIES = 24  # the cost grows as their square
_BEYOND_EXTREMES = 1.5
_TILE, _LANES = 1_024, 32  # rows that stay in the cache, and sums that grow side by side


@kernel(_nrt=False)
def _place_by_arm(
    columns: Array, start: int, origin: Array, reach: Array, places: Array, ends: Array
) -> None:
    """Give each row the next place in its arm's stretch of a tile. Those to leave out count as one more arm."""
    arms, assigned = np.uint32(len(ends) - 1), columns[-1, start:]
    for row in range(len(places)):
        places[row] = assigned[row] if assigned[row] < arms else arms
    for at in range(len(columns) - 1):
        values, centre, most = columns[at, start:], origin[at], reach[at]
        for row in range(len(places)):
            places[row] = places[row] if abs(values[row] - centre) <= most else arms
    for arm in range(arms + 1):
        ends[arm] = arm * _TILE
    for row in range(len(places)):
        arm = places[row]
        places[row] = ends[arm]
        ends[arm] += 1


@kernel(_nrt=False)
def _add_products(one: Array, other: Array, lanes: Array) -> None:
    for start in range(np.uint64(0), np.uint64(len(one)), np.uint64(_LANES)):
        for lane in range(np.uint64(len(lanes))):
            lanes[lane] += one[start + lane] * other[start + lane]


@kernel()
def _add(columns: Array, predicted: Array, origin: Array, reach: Array, sums: Array) -> Array:
    """Returns the rows that it leaves out. The arm is the last column."""
    (width, length), arms, size = columns.shape, len(sums), len(origin) + 1
    left_out, count = np.empty(length, np.intp), 0
    tile, lanes = np.ones((size, (arms + 1) * _TILE + _LANES)), np.zeros((arms, size, size, _LANES))
    room, ends = np.empty(_TILE, np.uint32), np.empty(arms + 1, np.uint32)
    for start in range(0, length, _TILE):
        places = room[: length - start]
        _place_by_arm(columns, start, origin, reach, places, ends)
        for at in range(size - 1):
            series = columns[at, start:] if at < width - 1 else predicted[at + 1 - width, start:]
            placed, centre = tile[at], origin[at]
            for row in range(len(places)):
                placed[places[row]] = series[row] - centre
        for arm in range(arms):
            first, end = arm * _TILE, np.int64(ends[arm])
            padded = end + -end % _LANES
            tile[:-1, end:padded] = 0
            sums[arm, -1, -1] += end - first
            for one in range(size):
                for other in range(min(one + 1, size - 1)):
                    _add_products(tile[one, first:padded], tile[other, first:padded], lanes[arm, one, other])
        for row in range(len(places) if ends[arms] > arms * _TILE else 0):
            left_out[count] = start + row
            count += places[row] >= arms * _TILE
    sums += lanes.sum(axis=3)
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
        own = np.delete(encoder.recipes, list(encoder.subtracted), axis=0)
        centres[own[:, 0].astype(int)] = own[:, 2]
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
        # Rows that may be among the most extreme go the usual way, as do those with a missing or a bad value.
        reach = np.r_[
            np.full(covariates, MAX_NUMBER / 2), _BEYOND_EXTREMES * np.sqrt(sampled.extremes.largest[:, -1])
        ]
        return (
            cls(origin, reach, np.zeros((layout.arms, len(origin) + 1, len(origin) + 1))) if applies else None
        )

    def add(self, values: Array, g: Nuisances) -> Array:
        """Returns the places of the events that must go the usual way. `values` are in column order."""
        predicted = g["outcome"].reshape(-1, len(values)) if g else np.zeros((0, 0))
        return _add(values.T, np.ascontiguousarray(predicted, float), self.origin, self.reach, self.sums)

    @property
    def doublings(self) -> int:
        """So many that the made-up rows are about the square root of the real ones."""
        return int(self.sums[:, -1, -1].max()).bit_length() // 2

    def stand_ins(self) -> list[tuple[Array, Nuisances]]:
        """Events with their predictions: those whose sums are to be doubled, and those that count once."""
        doublings = self.doublings
        many, single, columns = [], [], len(self.reach)
        for arm, lower in enumerate(self.sums):
            sums, count = lower + np.tril(lower, -1).T, int(lower[-1, -1])
            mean = sums[-1, :-1] / max(count, 1)
            scatter, copied = sums[:-1, :-1] - count * np.outer(mean, mean), count >> doublings
            copied *= copied > len(mean)  # fewer rows cannot have every covariance
            rest = count - (copied << doublings)
            many.append(_rows_with(copied, self.origin + mean, scatter / 2**doublings, arm))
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
