"""The mean of the doubly robust difference: `cate`'s average, and `surrogate`'s effect on its index."""

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.models.arms import ArmModel, while_comparing
from orthostream.models.base import Nuisances, linear_score
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score


class MeanDifference(ArmModel):
    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes) * (self.layout.arms - 1), 1, 1

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        ones = np.ones((1, 1, len(rows)))
        return linear_score(while_comparing(rows, ones), ones, self.differences(rows, g), theta)
