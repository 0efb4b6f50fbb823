"""Newton's method, the default optimizer: θ ← θ − (ΣJ)⁻¹·ΣS.

For a score that is linear in θ, one such step from anywhere solves ΣS = 0. It lands where a step for each event
would, with (ΣJ)⁻¹ as the learning rate, so a stream only keeps the sums. Other scores need the step repeated.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import diagonals, inverses_of, times
from orthostream.optim.score import Score, Totals

_MOST_STEPS, _MOST_HALVINGS = 20, 12


class Step(NamedTuple):
    shift: Array  # the solution, less the θ at which the scores were taken
    inverse: Array  # (ΣJ)⁻¹
    identified: Array  # per coefficient


def step(gradient: Array, jacobian: Array) -> Step:
    inverse, ranks = inverses_of(jacobian)
    seen = diagonals(jacobian) != 0  # a coefficient that no row has touched leaves the others as they are
    return Step(-times(inverse, gradient), inverse, seen & (ranks == seen.sum(axis=-1))[..., None])


class Solution(NamedTuple):
    theta: Array
    converged: bool


def solve(
    scores: Callable[[Array], Iterable[Score]],
    theta: Array,
    linear: bool,
    bound: float,
    tolerance: float = 0.01,
) -> Solution:
    """The θ at which a batch of scores sums to zero, by damped steps, to within `tolerance` standard errors.

    Given a `bound`, a coefficient that the rows push past it, or give no upward curvature, is held still.
    """
    totals = Totals.of(scores(theta), theta.shape)
    for _ in range(_MOST_STEPS):
        pushed_out = (np.abs(theta) >= bound) & (theta * totals.gradient < 0)
        free = ~(pushed_out | ((diagonals(totals.jacobian) <= 0) & (bound < np.inf)))
        shift, inverse, _ = step(totals.gradient, totals.jacobian * free[..., None] * free[..., None, :])
        finite = np.isfinite(shift)
        shift = np.where(finite, shift, 0)
        error = np.sqrt(times(inverse**2, totals.gradient_squares))
        if linear or np.all(np.abs(shift) <= tolerance * error + 1e-12 * np.abs(theta)):
            return Solution(theta + shift, linear or bool(finite.all()))
        shift = np.clip(shift, -bound / 3, bound / 3)
        scale = free / (np.sqrt(totals.gradient_squares) + 1e-300)
        distance = np.sum((totals.gradient * scale) ** 2)
        for _ in range(_MOST_HALVINGS):
            tried = np.clip(theta + shift, -bound, bound)
            totals = Totals.of(scores(tried), theta.shape)
            if np.sum((totals.gradient * scale) ** 2) < distance:
                break
            shift /= 2
        else:
            break
        theta = tried
    return Solution(theta, False)
