"""`average_derivative`: the mean of ∂m/∂d, corrected by a learned Riesz representer α.

α is a flexible function of the treatment's standardised residual r = (d − μ(w))/s(w), over s(w). Its
coefficients minimise the Riesz loss E[α² − 2·∂α/∂d], so no density is assumed or estimated.
"""

from collections.abc import Mapping

import numpy as np

from orthostream.data.observations import Rows
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress
from orthostream.models.base import Model, Nuisances, Predicts, Tasks
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score

_NUDGE = 0.05  # the half-width of the central difference, in the treatment's standard deviations
_WIDEST_DOSE = 12.0  # an absurd value would otherwise swamp the networks and the representer
_KNOTS = np.linspace(-2, 2, 5)[:, None]


class AverageDerivative(Model):
    quick_rounds = 1
    rounds = 2
    takes_nuisances = False
    bias_pairs: Mapping[str, tuple[str, ...]] = {"treatment": ("outcome",)}
    treatment_nuisance = "treatment"

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        dose = _dose(rows)
        residual = dose if g is None else dose - g["treatment"]
        standardised, spread = (dose, 1.0) if g is None else _standardised(dose, g)
        basis, slopes = _basis(standardised)
        basis, slopes = basis / spread, slopes / spread**2
        # A mild pull towards the Gaussian representer, r/s, steadies small samples.
        gaussian = np.eye(len(basis))[1]
        gram = basis @ basis.T
        prior = 20 * np.diag(gram).mean() / len(rows) + 1e-12
        shape = np.linalg.solve(gram + prior * np.eye(len(basis)), slopes.sum(axis=1) + prior * gaussian)
        size = np.abs(residual) * np.sqrt(np.pi / 2)
        return {
            "outcome": Regress(rows.y, inputs=dose),
            "treatment": Regress(dose),
            "treatment spread": Regress(size),
            "least spread": np.array(0.25 * size.mean() + 1e-6),
            "riesz": shape,
        }

    def predict(self, predictors: Mapping[str, Predicts], rows: Rows, features: Features) -> Nuisances:
        g = {name: predictor.predict(features) for name, predictor in predictors.items() if name != "outcome"}
        dose = _dose(rows)
        above, below = (predictors["outcome"].predict(features.led_by(dose + by)) for by in (_NUDGE, -_NUDGE))
        return g | {"outcome": (above + below) / 2, "slope": (above - below) / (2 * _NUDGE)}

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        standardised, spread = _standardised(_dose(rows), g)
        alpha = (_basis(standardised)[0] * g["riesz"]).sum(axis=0) / spread
        derivative = (g["slope"] + alpha * (rows.y - g["outcome"])) / rows.coordinates.treatments[1, 0]
        return Score(theta[..., None] - derivative[:, None, None], np.ones((1, 1, 1, 1, len(rows))))


def _dose(rows: Rows) -> Array:
    return np.clip(rows.centred_d / rows.coordinates.treatments[1, 0], -_WIDEST_DOSE, _WIDEST_DOSE)


def _standardised(dose: Array, g: Nuisances) -> tuple[Array, Array]:
    spread = np.maximum(g["treatment spread"], g["least spread"])
    return (dose - g["treatment"]) / spread, spread


def _basis(residual: Array) -> tuple[Array, Array]:
    """Functions of the residual, and their derivatives: 1, the residual, and a few smooth steps."""
    steps = np.tanh(residual - _KNOTS)
    ones = np.ones_like(residual)
    return np.vstack([ones, residual, steps]), np.vstack([0 * ones, ones, 1 - steps**2])
