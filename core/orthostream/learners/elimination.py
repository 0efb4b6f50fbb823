"""Backward elimination from a least-squares fit, without fitting again."""

import numpy as np

from orthostream.numerics.arrays import Array, kernel


@kernel()
def eliminate(coefficients: Array, inverse: Array, noise: Array, hurdles: Array, most: int) -> Array:
    """Drop the weakest column until each has a χ² above its hurdle for some target, and at most `most` are left.

    `coefficients` and `noise` are columns × targets, and `inverse` is the inverse Gram matrix. The first and the
    last are updated in place. A column whose hurdle is −∞ always stays, and is not counted.
    Returns by how much each column clears its hurdle, or NaN if it was dropped.
    """
    margins = np.zeros(len(inverse))
    while True:
        weakest, count = -1, 0
        for at in range(len(margins)):
            if not np.isnan(margins[at]):
                evidence = np.max(coefficients[at] ** 2 / noise[at]) / inverse[at, at]
                margins[at] = (evidence if evidence > 0 else 0.0) - hurdles[at]
                count += hurdles[at] > -np.inf
                weakest = at if weakest < 0 or margins[at] < margins[weakest] else weakest
        if not count or (margins[weakest] > 0 and count <= most):
            return margins
        margins[weakest] = np.nan
        for at in range(len(margins)):
            if not np.isnan(margins[at]):
                share = inverse[at, weakest] / inverse[weakest, weakest]
                for target in range(coefficients.shape[1]):
                    coefficients[at, target] -= share * coefficients[weakest, target]
                for other in range(len(margins)):
                    inverse[at, other] -= share * inverse[weakest, other]
        coefficients[weakest] = 0
