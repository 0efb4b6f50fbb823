"""`average_derivative`: the mean slope of E[y | d, w] in d, taken by a central difference."""

from collections.abc import Iterator

import numpy as np

from orthostream.data.observations import Rows
from orthostream.models.base import Findings, Nuisances
from orthostream.models.riesz import Contrast, RieszModel, stranded, unseen_problems
from orthostream.numerics.arrays import Array
from orthostream.result import Problem

_NUDGE = 0.05  # in the treatment's standard deviations


class AverageDerivative(RieszModel):
    def contrast(self, rows: Rows, dose: Array) -> Contrast:
        return Contrast(dose - _NUDGE, dose + _NUDGE, 1 / (2 * _NUDGE))

    def unit(self, rows: Rows) -> float:
        return float(rows.coordinates.treatments[1, 0])

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        """The slope at a dose that many rows share can only be learned from the rows to one side of it."""
        doses, nudge = rows.d[0], _NUDGE * self.unit(rows)
        unseen = stranded(doses - nudge, doses) & stranded(doses + nudge, doses)
        return {"unseen doses": np.array([len(rows), unseen.sum()])}

    def problems(self, findings: Findings) -> Iterator[Problem]:
        why = "share a value that few others come near, so the slope there is a guess"
        mend = "Leave those rows out, or use model 'shift' or 'plm'."
        return unseen_problems(findings, f"In {self.spec.treatments[0]!r},", f"{why}. {mend}")
