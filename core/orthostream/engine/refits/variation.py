"""How the error in an arm's effect varies from row to row, where each arm has a mean of its own.

A regression with one slope for each arm weighs a row by how far its assignment could have gone either way. An average
effect weighs all rows alike. The two differ only as far as the slope varies with what sets those weights.
"""

from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised

_CLEAR = 2.5  # in multiples of its noise
_ROWS_PER_COLUMN = 25
_PRIOR_ROWS = 50  # they say that no slope varies, which steadies it where few cells have both arms
_KNOT, _FARTHEST = 0.7, 4  # in standard deviations. Beyond the latter a slope stays level
_RAREST = 0.02


class Variation(NamedTuple):
    slopes: Array  # outcomes × arms × rows
    variance: float  # of their mean, as a share of a constant slope's sampling variance


def slope_variation(
    left: Array, assigned: Array, fits: Array, errors: Array, weight: Array
) -> Variation | None:
    """It regresses `left` on `assigned` times the modifiers, and gives None if chance explains the result.

    The modifiers are the `fits` of the control's outcome and of each arm's probability, and the `errors` that were
    found in the latter.
    """
    arms, count = assigned.shape
    chances = np.clip(np.vstack([1 - fits[1:].sum(axis=0), fits[1:]]), _RAREST, 1 - _RAREST)
    in_each = np.vstack([-errors.sum(axis=0), errors])
    bases = [_basis(fits[0], chances[[0, arm]], in_each[[0, arm]]) for arm in range(1, arms + 1)]
    if arms * len(bases[0]) * _ROWS_PER_COLUMN > count:
        return None
    root, sizes = np.sqrt(weight), assigned.std(axis=1, keepdims=True) + 1e-150
    own = (assigned * root / sizes).astype(np.float32)
    columns = np.concatenate([own, *(basis * each for basis, each in zip(bases, own, strict=True))])
    gram = (columns @ columns.T).astype(float) + np.eye(len(columns)) * _PRIOR_ROWS
    # Orthonormal, with the constant slopes first, so that the others hold only what those leave.
    whitening = np.linalg.inv(np.linalg.cholesky(gram))[arms:]
    directions = whitening.astype(np.float32) @ columns
    scale = left.std(axis=1, keepdims=True) + 1e-150
    y = (left * root / scale).astype(np.float32)
    # A small cell's own mean has taken a part of each row's noise, as it has of its assignment.
    inflation = np.max(np.var(assigned + errors, axis=1) / sizes[:, 0] ** 2)
    sums, noise = y @ directions.T, y**2 @ (directions**2).T * inflation
    differs = (sums**2 - noise).sum(axis=1) > _CLEAR * 2**0.5 * np.linalg.norm(noise, axis=1)
    if not differs.any():
        return None
    coefficients = (differs[:, None] * sums * scale) @ whitening
    slopes, variance = np.empty((len(left), arms, count)), 0.0
    for arm, basis in enumerate(bases):
        span = slice(arms + arm * len(basis), arms + (arm + 1) * len(basis))
        slopes[:, arm] = (coefficients[:, arm, None] + coefficients[:, span] @ basis) / sizes[arm]
        # Inverse probabilities give some rows their due already. The slopes must speak for the rest.
        heard = own[arm] ** 2 * (1 / chances[0] + 1 / chances[arm + 1])
        lacking = whitening[:, span] @ (basis @ (weight / weight.sum() - heard / (heard.sum() + 1e-150)))
        variance = max(variance, count * float(np.max(noise[differs] @ lacking**2)))
    return Variation(slopes, variance)


def _basis(outcome: Array, chances: Array, errors: Array) -> Array:
    """Bent lines in the fits, and straight ones in the errors, since those are extended to cells that lack an arm."""
    lines = standardised(np.vstack([outcome, np.log(chances), errors, errors / chances]))
    lines = np.clip(lines, -_FARTHEST, _FARTHEST)
    return np.concatenate([lines, np.maximum(lines[:3] - _KNOT, 0), np.maximum(-lines[:3] - _KNOT, 0)])
