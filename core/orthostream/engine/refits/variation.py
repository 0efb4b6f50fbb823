"""How the error in an arm's effect varies from row to row, where each arm has a mean of its own.

A regression with one slope for each arm weighs a row by how far its assignment could have gone either way. An average
effect weighs all rows alike. The two differ only as far as the slope varies with what sets those weights.
"""

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised

_CLEAR = 2.5  # in multiples of its noise
_ROWS_PER_COLUMN = 25
_KNOT, _FARTHEST = 0.7, 4  # in standard deviations. Beyond the latter a slope stays level
_RAREST = 0.02


def slope_variation(left: Array, assigned: Array, fits: Array, errors: Array, weight: Array) -> Array | None:
    """Outcomes × arms × rows, or None if chance explains it. It regresses `left` on `assigned` times the modifiers.

    These are the `fits` of the control's outcome and of each arm's probability, and the `errors` found in the latter.
    """
    bases = [_basis(fits, errors, arm) for arm in range(len(assigned))]
    if sum(map(len, bases)) * _ROWS_PER_COLUMN > left.shape[1]:
        return None
    root = np.sqrt(weight).astype(np.float32)
    own = (assigned * root / (assigned.std(axis=1, keepdims=True) + 1e-150)).astype(np.float32)
    columns = np.concatenate([own, *(basis * each for basis, each in zip(bases, own, strict=True))])
    gram = (columns @ columns.T).astype(float)
    # Orthonormal, with the constant slopes first, so that the others hold only what those leave.
    whitening = np.linalg.inv(np.linalg.cholesky(gram + 1e-5 * len(root) * np.eye(len(gram))))[len(own) :]
    directions = whitening.astype(np.float32) @ columns
    scale = left.std(axis=1, keepdims=True) + 1e-150
    y = (left * root / scale).astype(np.float32)
    sums, noise = y @ directions.T, y**2 @ (directions**2).T
    differs = (sums**2 - noise).sum(axis=1) > _CLEAR * 2**0.5 * np.linalg.norm(noise, axis=1)
    if not differs.any():
        return None
    coefficients = (differs[:, None] * sums * scale) @ whitening
    varying = np.split(coefficients[:, len(own) :], len(own), axis=1)
    slopes = np.stack([each @ basis for each, basis in zip(varying, bases, strict=True)], axis=1)
    slopes += coefficients[:, : len(own), None]
    slopes /= assigned.std(axis=1, keepdims=True) + 1e-150
    return slopes


def _basis(fits: Array, errors: Array, arm: int) -> Array:
    """Bent lines in the fits, and straight ones in the errors, for this arm and for the control.

    The lines in the errors must stay straight, since they are extended to cells in which only one arm occurs.
    """
    chances = np.clip([fits[1 + arm], 1 - fits[1:].sum(axis=0)], _RAREST, 1 - _RAREST)
    own = np.array([errors[arm], -errors.sum(axis=0)])
    lines = standardised(np.vstack([fits[0], np.log(chances), own, own / chances]))
    lines = np.clip(lines, -_FARTHEST, _FARTHEST)
    return np.concatenate([lines, np.maximum(lines[:3] - _KNOT, 0), np.maximum(-lines[:3] - _KNOT, 0)])
