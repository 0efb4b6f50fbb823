"""A model given by a loss ℓ(θ, g(w); z) that is not orthogonal. It learns ĝ and Γ̂, and corrects the gradient."""

from collections.abc import Iterator

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Rows
from orthostream.learners.predictor import Regress
from orthostream.models.base import Model, Nuisances, Tasks, weighted, where_observed
from orthostream.numerics.arrays import Array
from orthostream.optim import orthogonalized_gradient as orthogonalized
from orthostream.optim.orthogonalized_gradient import Derivatives
from orthostream.optim.score import Score

SUMMED_ROWS = 1_024  # at a time


class Orthogonalized(Model):
    quick_rounds = 1
    rounds = 2
    nuisance_count = 1

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        outcomes = range(len(self.spec.outcomes))
        self.bias_pairs = {
            gamma: tuple(self.g_name(at) for at in outcomes if self.gamma_name(at) == gamma)
            for gamma in map(self.gamma_name, outcomes)
        }

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        raise NotImplementedError

    def hessian(self, rows: Rows, outcome: int, theta: Array, g: Array, summed: bool) -> Array:
        """∇θ∇θℓ as q × q × rows. If it is wanted `summed` over the rows, it may come as one row."""
        raise NotImplementedError

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        tasks: Tasks = {"theta": theta}
        for outcome, coefficients in enumerate(theta[:, 0]):
            start = self.g_at(rows, outcome, coefficients, g)
            targets = orthogonalized.targets(self.derivatives(rows, outcome, coefficients, start), start)
            g_target, gamma, weight = targets.g, targets.gamma, targets.weight
            if rows.observed is not None:
                seen = rows.observed[outcome]
                g_target, weight = (
                    np.where(seen, g_target, np.nan),
                    weight if weight is None else np.where(seen, weight, 0),
                )
                is_shared = self.gamma_name(outcome) == self.gamma_name(outcome - 1)
                gamma = gamma if is_shared else np.where(seen, gamma, np.nan)
            tasks[self.g_name(outcome)] = Regress(g_target, weight=weight)
            tasks[self.gamma_name(outcome)] = Regress(gamma, weight=weight)
        return tasks

    def g_at(self, rows: Rows, outcome: int, theta: Array, g: Nuisances | None) -> Array:
        """A guess at the g that minimises the loss at θ. The last was fitted at another θ, and −γ is its slope."""
        if g is None:
            return self._best_constant(rows, outcome, theta)
        moved = theta - g["theta"][outcome, 0, :, 0]
        return g[self.g_name(outcome)] - np.einsum("kqn,q->kn", self._gamma(g, outcome), moved)

    def g_name(self, outcome: int) -> str:
        return "g" if len(self.spec.outcomes) == 1 else f"g of {self.spec.outcomes[outcome].name}"

    def gamma_name(self, outcome: int) -> str:
        return "gamma" + self.g_name(outcome)[1:]

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        return self._score(rows, g, theta, self.spec.gradient != "plain", summed=False)

    def summed_scores(self, rows: Rows, g: Nuisances, theta: Array, pilot: bool = False) -> Iterator[Score]:
        corrected = pilot or self.spec.gradient != "plain"
        size = max(self.piece_size(rows.coordinates), SUMMED_ROWS)
        return (
            weighted(self._score(own, nuisances, theta, corrected, summed=own.weight is None), own)
            for own, nuisances in self.pieces(rows, g, size)
        )

    def _score(self, rows: Rows, g: Nuisances, theta: Array, corrected: bool, summed: bool) -> Score:
        gradients, jacobians, summed = [], [], summed and rows.observed is None
        for outcome, coefficients in enumerate(theta[:, 0]):
            own, gamma = g[self.g_name(outcome)], self._gamma(g, outcome)
            at = self.derivatives(rows, outcome, coefficients, own)
            hessian = self.hessian(rows, outcome, coefficients, own, summed)
            gradients.append(orthogonalized.gradient(at, gamma) if corrected else at.gradient)
            jacobians.append(orthogonalized.jacobian(hessian, at, gamma) if corrected else hessian)
        return where_observed(
            Score(np.array(gradients)[:, None], np.array(jacobians)[:, None]), rows.observed
        )

    def _gamma(self, g: Nuisances, outcome: int) -> Array:
        flat = g[self.gamma_name(outcome)]
        return flat.reshape(self.nuisance_count, -1, flat.shape[-1])

    def _best_constant(self, rows: Rows, outcome: int, theta: Array) -> Array:
        """Where Newton's method starts. Bisection finds it at any scale, since m grows with g."""
        sample = rows.take(np.flatnonzero(~np.isnan(rows.y[outcome]))[:2048])
        if not len(sample):
            return np.zeros((self.nuisance_count, len(rows)))
        low, high = np.full((2, self.nuisance_count, 1), [[[-40.0]], [[40.0]]])
        for _ in range(12):
            middle = (low + high) / 2
            g = np.repeat(np.sinh(middle), len(sample), axis=1)
            at = self.derivatives(sample, outcome, theta, g)
            if at.moment_by_g is None:  # m is g less a target, whose mean is the answer
                return np.repeat((g - at.moment).mean(axis=1, keepdims=True), len(rows), axis=1)
            mean = at.moment.mean(axis=1, keepdims=True)
            above = np.where(np.isnan(mean), middle > 0, mean > 0)
            low, high = np.where(above, low, middle), np.where(above, middle, high)
        return np.repeat(np.sinh((low + high) / 2), len(rows), axis=1)
