"""`ato`: the effect averaged with weights e·(1 − e), which vanish where an arm has no comparison.

Li, Morgan and Zaslavsky (2018) propose the weights. The score is the R-loss's with no modifiers, which never divides
by a propensity.
"""

from collections.abc import Iterator

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.models.arms import ArmModel
from orthostream.models.base import Findings, Nuisances
from orthostream.models.conditional import r_score
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.result import Problem

_LEAST_OVERLAP = 0.03  # of the variation in assignment; what is left below this is the propensity's own error


class OverlapEffect(ArmModel):
    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes) * (self.layout.arms - 1), 1, 1

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        return r_score(self, rows, g, theta)

    def balancing_weights(self, rows: Rows, g: Nuisances) -> Array:
        if "propensity" not in g:
            return self.weights(rows, g)
        inverses = 1 / np.maximum(self.propensities(g), 1e-6)
        return rows.in_arm * inverses / inverses.sum(axis=0)

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        """Per arm, the variation in who had it rather than the control: what the covariates leave, and all of it."""
        if "propensity" not in g:
            return {}
        in_pair, found = rows.in_arm[1:] | rows.in_arm[0], []
        for chances in (self.propensities(g), rows.in_arm.mean(axis=1, keepdims=True) + 1e-12):
            found.append(
                (in_pair * (rows.in_arm[1:] - chances[1:] / (chances[1:] + chances[0])) ** 2).sum(axis=1)
            )
        return {"overlap": np.array(found)}

    def problems(self, findings: Findings) -> Iterator[Problem]:
        for arm, left, whole in zip((self.spec.arms or [])[1:], *findings["overlap"], strict=True):
            if left < _LEAST_OVERLAP * whole:
                seen = f"The covariates all but determine who had arm {arm!r} of {self.spec.treatments[0]!r}"
                mend = "Drop any covariate that merely restates the treatment."
                yield Problem("poor_overlap", f"{seen}, so hardly any rows can be compared. {mend}", True)
