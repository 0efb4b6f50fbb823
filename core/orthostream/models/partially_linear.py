"""`plm` and `logistic_plm`: the outcome's mean is h(⟨θ, d⟩ + g(w))."""

from collections.abc import Mapping

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Rows
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor, Regress
from orthostream.learners.sample import sigmoid
from orthostream.models.base import Model, Nuisances, Predicts, Tasks, index, linear_score
from orthostream.models.orthogonalized import Orthogonalized
from orthostream.numerics.arrays import Array
from orthostream.optim.orthogonalized_gradient import Derivatives
from orthostream.optim.score import Score


class PartialledOut(Model):
    """Robinson's orthogonal loss: least squares on what the covariates leave of y and of d."""

    treatment_nuisance = "treatment"

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        return {"outcome": Regress(rows.y, follows="treatment"), "treatment": Regress(rows.d)}

    def predict(self, predictors: Mapping[str, Predicts], rows: Rows, features: Features) -> Nuisances:
        g, outcome = super().predict(predictors, rows, features), predictors.get("outcome")
        if isinstance(outcome, Predictor) and outcome.slopes is not None:
            for slope, treatment in zip(outcome.slopes.T, g["treatment"], strict=True):
                g["outcome"] = g["outcome"] + slope[:, None] * treatment
        return g

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        x = (rows.d - g["treatment"])[None]
        return linear_score(x, x, (rows.y - g["outcome"])[:, None], theta)


class LeastSquares(Orthogonalized):
    """ℓ = (⟨θ, d⟩ + g − y)²/2, which is not orthogonal."""

    treatment_nuisance = "gamma"

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        d = rows.centred_d
        residual = index(d[None], theta, (1, 1))[0] + g - rows.y[outcome]
        return Derivatives(d * residual, d[None], residual, d[None], None)

    def hessian(self, rows: Rows, outcome: int, theta: Array, g: Array, summed: bool) -> Array:
        return rows.centred_d[:, None] * rows.centred_d

    def gamma_name(self, outcome: int) -> str:
        return "gamma"  # E[d | w], for every outcome


class Logistic(Orthogonalized):
    """ℓ is the negative log likelihood of y given p = σ(⟨θ, d⟩ + g)."""

    linear = False
    quick_rounds = 3

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.treatment_nuisance = self.gamma_name(0)

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        d = rows.centred_d
        chance = sigmoid(index(d[None], theta, (1, 1))[0] + g)
        residual, curvature = chance - rows.y[outcome], chance * (1 - chance)
        cross = d * curvature
        return Derivatives(d * residual, cross[None], residual, cross[None], np.ravel(curvature))

    def hessian(self, rows: Rows, outcome: int, theta: Array, g: Array, summed: bool) -> Array:
        return self.derivatives(rows, outcome, theta, g).cross[0, :, None] * rows.centred_d
