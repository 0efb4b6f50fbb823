"""The sandwich variance, ∇fᵀ·J⁻¹·ΣSSᵀ·J⁻ᵀ·∇f, of functions f of θ."""

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.numerics.matrices import diagonals
from orthostream.optim.sums import ScoreSums


def influence(gradients: Array, inverse: Array) -> Array:
    """∇fᵀ·J⁻¹: how an event's score moves each f. It and `gradients` are blocks × functions × a block's θ."""
    blocks, equations, coefficients, _ = inverse.shape
    by_equation = gradients.reshape(blocks, -1, equations, 1, coefficients) @ inverse[:, None]
    return by_equation.reshape(blocks, -1, equations * coefficients)


def variance(influence: Array, sums: ScoreSums) -> Array:
    """Blocks × functions, with 0 where it is only rounding error."""
    total = (influence @ sums.score_squares() * influence).sum(axis=-1)
    at_anchor = diagonals(sums.products)[:, None, : influence.shape[-1]]
    return np.where(total > 1e-11 * (influence**2 * at_anchor).sum(axis=-1), total, 0)
