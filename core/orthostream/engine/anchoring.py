"""Keeping the anchor, the θ at which scores are summed, close enough to their solution.

A nonlinear score is known only along its tangent at the anchor. Once the solution has strayed, the rows since the
last refit are solved and summed again. A refit keeps that; between refits it is done for each report.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import Rows
from orthostream.inference.accumulators import Estimation
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import diagonals, times
from orthostream.optim import newton
from orthostream.optim.score import Score
from orthostream.optim.sums import ScoreSums

FEWEST_TO_SOLVE = 60  # the solution on fewer events may be anywhere
_FEWEST_EFFECTIVE = 10  # a coefficient on fewer rows gets no interval
_TANGENT_ERROR = 0.05  # about twice the error that is allowed, in standard errors
_LOG_SHIFT = 0.1
_VARIANCE_ERROR = 0.02


class Anchored(NamedTuple):
    anchor: Array
    sums: ScoreSums
    converged: bool


def has_strayed(model: Model, estimation: Estimation, fewest_rows: int = _FEWEST_EFFECTIVE) -> bool:
    """Whether it has, in any coefficient that rests on at least `fewest_rows`."""
    sums = estimation.overall.sums
    if estimation.at_last_refit is None or sums.count < FEWEST_TO_SOLVE:
        return False
    shift, inverse, _ = sums.solution()
    sizes, squares = sums.effective_sizes(), diagonals(sums.score_squares()).reshape(shift.shape)
    with np.errstate(all="ignore"):
        # The sandwich follows each coefficient's own shift, but not what the others' shifts do to its score.
        curvatures = sums.curvature_squares() * (1 - np.eye(shift[0].size))
        excess = times(curvatures, shift.reshape(len(shift), -1) ** 2).reshape(shift.shape)
        strayed = (excess > _VARIANCE_ERROR * squares) & (shift.shape[-1] > 1)
        if not model.linear:
            # After a shift of t standard errors, a tangent is off by about t²/√n of them.
            strayed |= shift**2 > _TANGENT_ERROR * np.sqrt(sizes) * times(inverse**2, squares)
            strayed |= (np.abs(shift) > _LOG_SHIFT) & (model.bound < np.inf)
    held = (np.abs(estimation.anchor) >= model.bound) & (estimation.anchor * sums.gradient < 0)
    return bool(np.any(strayed & ~held & (sizes >= fewest_rows)))


def reanchor(model: Model, anchor: Array, at_last_refit: ScoreSums, rows: Rows, g: Nuisances) -> Anchored:
    """Solve the `rows` since the last refit, together with the tangents of those before it."""
    sums = deepcopy(at_last_refit)
    sums.widen(anchor.shape[-1])

    def scores(theta: Array) -> Iterator[Score]:
        yield Score(
            (sums.gradient + times(sums.jacobian, theta - anchor))[..., None], sums.jacobian[..., None]
        )
        yield from model.summed_scores(rows, g, theta)

    theta, converged = newton.solve(scores, anchor, model.linear, model.bound)
    theta = theta if converged else anchor
    sums.move_anchor(theta - anchor)
    for piece, nuisances in model.pieces(rows, g):
        sums.add(model.weighted_score(piece, nuisances, theta), clusters=piece.clusters)
    return Anchored(theta, sums, converged)
