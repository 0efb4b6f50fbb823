"""`plm` by the second-order orthogonal moment of Mackey, Syrgkanis and Zadik (2018).

The treatment's residual η gives way, as the instrument, to η³ − 3·E[η²]·η less its mean. Errors in the two
regressions then bias θ at the fourth order, where they bias Robinson's loss at the second. That mean is learned as a
function of the covariates, so the score stays orthogonal where the residual's shape varies with them.
"""

from collections.abc import Iterator

import numpy as np

from orthostream.data.observations import Rows
from orthostream.learners.predictor import Regress
from orthostream.models.base import Findings, Nuisances, Tasks, linear_score
from orthostream.models.partially_linear import PartialledOut
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.result import Problem

_CLEAR_KURTOSIS = 4.0  # standard errors, as for any other instrument's first stage
_LEAST_KURTOSIS = 0.1  # the nuisances' own errors can leave this much in a Gaussian residual


class SecondOrder(PartialledOut):
    rounds = 2
    builds_up = True

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        tasks = super().tasks(rows, g, theta)
        if g is None:
            return tasks | {"variance": np.ones(len(rows.d))}
        residual = _residual(rows, g)
        variance = np.mean(residual**2, axis=1)
        return tasks | {"variance": variance, "skew": Regress(_cubic(residual, variance[:, None]))}

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        z = _cubic(_residual(rows, g), g["variance"]) - g["skew"]
        return linear_score(z[None], (rows.d - g["treatment"])[None], (rows.y - g["outcome"])[:, None], theta)

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        """The Jacobian is the residual's fourth cumulant, which is 0 for a Gaussian."""
        centred = _residual(rows, g)
        centred -= centred.mean(axis=1, keepdims=True)
        unit = centred / (centred.std(axis=1, keepdims=True) + 1e-150)
        influence = unit**4 - 6 * unit**2 + 3 - 4 * np.mean(unit**3, axis=1, keepdims=True) * unit
        return {
            "kurtosis": len(rows)
            * np.array([np.ones(len(unit)), influence.mean(axis=1), influence.var(axis=1)])
        }

    def problems(self, findings: Findings) -> Iterator[Problem]:
        for name, (count, total, variance) in zip(self.spec.treatments, findings["kurtosis"].T, strict=False):
            if abs(total) < max(_CLEAR_KURTOSIS * variance**0.5, _LEAST_KURTOSIS * count):
                seen = f"What the covariates leave of {name!r} cannot be told from a Gaussian residual"
                why = f"(excess kurtosis {total / count:.2f}), and the second-order moment then says nothing of θ"
                yield Problem("weak_instrument", f"{seen} {why}. Use gradient 'orthogonal'.", True)


def _residual(rows: Rows, g: Nuisances) -> Array:
    """In the treatment's standard deviations, so that its powers stay in range."""
    return (rows.d - g["treatment"]) / rows.coordinates.treatments[1, :, None]


def _cubic(residual: Array, variance: Array) -> Array:
    return residual * (residual**2 - 3 * variance)
