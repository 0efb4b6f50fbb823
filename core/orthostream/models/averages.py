"""`ate` and `att`. A block holds the control's mean and one arm's; effects, lifts and ratios follow from them."""

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.models.arms import ArmModel, while_comparing
from orthostream.models.base import Nuisances, Tasks, where_observed
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score


class AverageEffect(ArmModel):
    compares_means = headline = True

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.pools_arms = bool(self.spec.covariates)
        self.is_ratio = layout.outcome_columns[:, 0] != layout.outcome_columns[:, 1]
        # The equations are the control's and the arm's; with any ratio, both again for the denominator.
        equations = 4 if self.is_ratio.any() else 2
        self._columns = layout.outcome_columns[:, None, [0, 0, 1, 1][:equations]]
        self._arms = np.arange(1, layout.arms)[:, None] * [0, 1, 0, 1][:equations]

    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes) * (self.layout.arms - 1), self._arms.shape[1], 1

    def start(self, rows: Rows) -> Array:
        """Each outcome's mean over all arms, so that an arm which has no rows yet starts near its own."""
        seen = np.isfinite(rows.y)
        means = np.where(seen, rows.y, 0).sum(axis=1) / np.maximum(seen.sum(axis=1), 1)
        return np.repeat(means[self._columns], self.layout.arms - 1, axis=1).reshape(
            self.shape(rows.coordinates)
        )

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        return super().tasks(rows, g, theta) if self.spec.covariates else {}

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        if not g:
            return self.unadjusted_score(rows, theta)
        phi = self.pseudo_outcomes(rows, g)[self._columns, self._arms]
        return self._weighted_means(rows, phi, None, theta)

    def unadjusted_score(self, rows: Rows, theta: Array) -> Score:
        """Each arm's own mean, weighted by the inverse of any known probability (Hájek's estimator)."""
        weights = rows.in_arm / (1.0 if rows.probability is None else rows.probability)
        return self._weighted_means(rows, rows.y[self._columns], weights[self._arms], theta)

    def _weighted_means(self, rows: Rows, values: Array, weights: Array | None, theta: Array) -> Score:
        gradient = theta.reshape(-1, *self._arms.shape, 1) - values
        curvature = while_comparing(
            rows, np.ones((1, theta.shape[1], len(rows))) if weights is None else weights
        )
        if weights is not None or rows.comparing is not None:
            gradient *= curvature
        score = Score(gradient.reshape(*theta.shape, -1), curvature[:, :, None, None])
        return where_observed(score, rows.observed)


class EffectOnTreated(AverageEffect):
    """Both means are over the rows that received the arm."""

    headline = False

    def balancing_weights(self, rows: Rows, g: Nuisances) -> Array:
        weights = self.weights(rows, g)
        if "propensity" not in g:
            return weights
        return np.vstack([weights[:1] * (1 - self.propensities(g)[0]), rows.in_arm[1:]])

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        if not g:
            return self.unadjusted_score(rows, theta)
        treated = rows.in_arm[1:]
        untreated_mean = g["outcome"][0][:, None]
        control_weights = (
            self.weights(rows, g)[0] * (rows.shares if self.spec.randomised else self.propensities(g))[1:]
        )
        control, arm = theta.reshape(-1, len(treated), 2, 1).transpose(2, 0, 1, 3)
        y = rows.y[:, None]
        for_control = treated * (control - untreated_mean) - control_weights * (y - untreated_mean)
        gradient = np.stack([for_control, treated * (arm - y)], axis=2)
        if rows.comparing is not None:
            gradient *= rows.comparing[:, None]
        curvature = while_comparing(rows, np.stack([treated, treated], axis=1).astype(float))
        score = Score(gradient.reshape(*theta.shape, -1), curvature[:, :, None, None])
        return where_observed(score, rows.observed)
