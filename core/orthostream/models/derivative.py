"""`average_derivative`: the mean slope of E[y | d, w] in d, taken by a central difference."""

from orthostream.data.observations import Rows
from orthostream.models.riesz import Contrast, RieszModel
from orthostream.numerics.arrays import Array

_NUDGE = 0.05  # in the treatment's standard deviations


class AverageDerivative(RieszModel):
    def contrast(self, rows: Rows, dose: Array) -> Contrast:
        return Contrast(dose - _NUDGE, dose + _NUDGE, 1 / (2 * _NUDGE))

    def unit(self, rows: Rows) -> float:
        return float(rows.coordinates.treatments[1, 0])
