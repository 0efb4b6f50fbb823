"""What a model gives an optimizer.

θ is a set of blocks (say, an outcome and an arm), each of a few equations with a few coefficients.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array


class Score(NamedTuple):
    """Each event's gradient S at some θ, and its derivative J in θ."""

    gradient: Array  # blocks × equations × coefficients × rows
    jacobian: Array  # the same with coefficients twice; fewer blocks are reused in rotation

    def contiguous(self) -> "Score":
        """In the one memory layout that the kernels are compiled for."""
        return Score(
            *(np.array(array, float, order="C", copy=not array.flags.writeable or None) for array in self)
        )


class Totals(NamedTuple):
    """A batch of scores, summed over its rows."""

    gradient: Array
    jacobian: Array
    gradient_squares: Array

    @classmethod
    def of(cls, scores: Iterable[Score], shape: tuple[int, ...]) -> "Totals":
        gradient, squares = np.zeros((2, *shape))
        jacobian = np.zeros((*shape, shape[-1]))
        for score in scores:
            gradient += score.gradient.sum(axis=-1)
            squares += np.einsum("...n,...n", score.gradient, score.gradient)
            jacobian += np.resize(score.jacobian.sum(axis=-1), jacobian.shape)
        return cls(gradient, jacobian, squares)
