"""Linear algebra on stacks of small matrices, any of which may be singular."""

import numpy as np

from orthostream.numerics.arrays import Array, kernel


def inverses_of(matrices: Array) -> tuple[Array, Array]:
    """Generalised inverses over the last two axes, and the matrices' ranks."""
    size = matrices.shape[-1]
    inverses, ranks = _invert_each(np.ascontiguousarray(matrices).reshape(-1, size, size))
    return inverses.reshape(matrices.shape), ranks.reshape(matrices.shape[:-2])


def diagonals(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


@kernel()
def _invert(matrix: Array, inverse: Array) -> int:
    """Gauss–Jordan elimination. Returns the rank; a column that earlier ones explain is left at zero."""
    size = len(matrix)
    work = np.zeros((size, 2 * size))
    scale = np.ones(size)
    for row in range(size):
        if matrix[row, row] != 0:
            scale[row] = abs(matrix[row, row]) ** -0.5
    for row in range(size):
        work[row, size + row] = 1
        for column in range(size):
            work[row, column] = matrix[row, column] * scale[row] * scale[column]
    rank = 0
    for pivot in range(size):
        height = work[pivot, pivot]
        usable = abs(height) > 1e-9
        rank += usable
        for column in range(2 * size):
            work[pivot, column] = work[pivot, column] / height if usable else 0.0
        for row in range(size):
            factor = work[row, pivot] if row != pivot else 0.0
            for column in range(2 * size):
                work[row, column] -= factor * work[pivot, column]
    for row in range(size):
        for column in range(size):
            inverse[row, column] = work[row, size + column] * scale[row] * scale[column]
    return rank


@kernel()
def _invert_each(matrices: Array) -> tuple[Array, Array]:
    inverses, ranks = np.empty_like(matrices), np.empty(len(matrices), np.int64)
    for index in range(len(matrices)):
        ranks[index] = _invert(matrices[index], inverses[index])
    return inverses, ranks
