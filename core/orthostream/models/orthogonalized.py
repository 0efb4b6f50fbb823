"""Orthogonalized SGD (Yu, Mehta, Luedtke and Harchaoui, 2025, Algorithm 2) for a loss ℓ(θ, g(w); z).

The nuisance g solves E[m | w] = 0 for some moment m, which is ∂ℓ/∂g where g minimises the loss. The
gradient S = ∇θℓ − γ(w)·m is then insensitive to g when γ = E[∂θ∂gℓ | w] / E[∂m/∂g | w]: the operator Γ.
Both g and γ are learned as regressions weighted by ∂m/∂g, the first by Newton steps.
"""

from typing import NamedTuple

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Rows
from orthostream.learners.predictor import Regress
from orthostream.models.base import Model, Nuisances, Tasks
from orthostream.numerics.arrays import Array
from orthostream.optim.tally import Score


class Derivatives(NamedTuple):
    """For q coefficients and k nuisances. The last axis counts rows."""

    gradient: Array  # ∇θℓ: q
    hessian: Array  # ∇θ∇θℓ: q × q
    cross: Array  # ∂g∇θℓ: k × q
    moment: Array  # m: k
    moment_by_theta: Array  # ∇θm: k × q
    moment_by_g: Array | None  # ∂m/∂g, or None where it is 1


class Orthogonalized(Model):
    quick_rounds = 1
    rounds = 2
    nuisance_count = 1

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.outcome_nuisance, self.assignment_nuisance = self.g_name(0), self.gamma_name(0)

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        raise NotImplementedError

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        tasks: Tasks = {"theta": theta}
        for outcome, coefficients in enumerate(theta[:, 0]):
            if g is None:
                start = self._best_constant(rows, outcome, coefficients)
            else:  # g was fitted at another θ, and −γ is its derivative in θ
                moved = coefficients - g["theta"][outcome, 0, :, 0]
                start = g[self.g_name(outcome)] - np.einsum("kqn,q->kn", self._gamma(g, outcome), moved)
            at = self.derivatives(rows, outcome, coefficients, start)
            weight = at.moment_by_g
            if weight is not None:
                weight = np.nan_to_num(weight, posinf=0)
                weight = np.maximum(weight, 1e-4 * weight.mean() + 1e-300)
            divisor = 1.0 if weight is None else weight
            for name, targets in (
                (self.g_name(outcome), start - at.moment / divisor),
                (self.gamma_name(outcome), at.cross.reshape(-1, len(rows)) / divisor),
            ):
                tasks[name] = Regress(np.nan_to_num(targets, posinf=0, neginf=0), weight=weight)
        return tasks

    def g_name(self, outcome: int) -> str:
        return "g" if len(self.spec.outcomes) == 1 else f"g of {self.spec.outcomes[outcome].name}"

    def gamma_name(self, outcome: int) -> str:
        return "gamma" + self.g_name(outcome)[1:]

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        return self._score(rows, g, theta, corrected=self.spec.gradient != "plain")

    def pilot_score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        return self._score(rows, g, theta, corrected=True)

    def _score(self, rows: Rows, g: Nuisances, theta: Array, corrected: bool) -> Score:
        gradients, jacobians = [], []
        for outcome, coefficients in enumerate(theta[:, 0]):
            at = self.derivatives(rows, outcome, coefficients, g[self.g_name(outcome)])
            gradient, jacobian = at.gradient, at.hessian
            for k, gamma in enumerate(self._gamma(g, outcome) if corrected else []):
                gradient = gradient - gamma * at.moment[k]
                jacobian = jacobian - gamma[:, None] * at.moment_by_theta[k]
            gradients.append(gradient)
            jacobians.append(jacobian)
        return Score(np.array(gradients)[:, None], np.array(jacobians)[:, None])

    def _gamma(self, g: Nuisances, outcome: int) -> Array:
        flat = g[self.gamma_name(outcome)]
        return flat.reshape(self.nuisance_count, -1, flat.shape[-1])

    def _best_constant(self, rows: Rows, outcome: int, theta: Array) -> Array:
        """Where Newton's method starts. Bisection finds it at any scale, since m grows with g."""
        sample = rows.take(slice(2048))
        low, high = np.full((2, self.nuisance_count, 1), [[[-40.0]], [[40.0]]])
        for _ in range(12):
            middle = (low + high) / 2
            g = np.repeat(np.sinh(middle), len(sample), axis=1)
            at = self.derivatives(sample, outcome, theta, g)
            if at.moment_by_g is None:  # m is linear in g, so any start will do
                break
            mean = at.moment.mean(axis=1, keepdims=True)
            above = np.where(np.isnan(mean), middle > 0, mean > 0)
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return np.repeat(np.sinh((low + high) / 2), len(rows), axis=1)
