"""`robust_regression`: least squares against the worst reweighting that a χ² penalty ν allows.

With ℓ = (⟨θ, x⟩ − y)²/2 the worst weights are q = max(0, 1 + (ℓ − λ)/ν), where the nuisance λ makes E q = 1.
ν is a multiple of the least-squares residual variance, so it is a nuisance too, and is corrected for.
"""

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.models.base import Model, Nuisances, Tasks, index, where_observed
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score


class RobustRegression(Model):
    linear = False
    rounds = 3

    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes), 1, 1 + coordinates.treatments.shape[1]

    def to_effects(self, coordinates: Coordinates) -> Array:
        return (
            np.eye(self.shape(coordinates)[2])[1:] / coordinates.treatments[1, :, None]
        )  # the intercept is no effect

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        x, observed = _design(rows), ~np.isnan(rows.y)
        y, count = np.nan_to_num(rows.y), np.maximum(observed.sum(axis=1), 1)
        ordinary = self.start(rows)[:, 0]
        nu = self.spec.nu * np.sum(observed * (ordinary @ x - y) ** 2, axis=1) / count + 1e-100
        residual = observed * (theta[:, 0] @ x - y)
        loss = residual**2 / 2
        level = loss.sum(axis=1) / count
        for _ in range(20):  # E q is convex and piecewise linear in λ, so Newton's steps end quickly
            weight = observed * np.maximum(1 + (loss - level[:, None]) / nu[:, None], 0)
            active = weight > 0
            change = nu * (weight.sum(axis=1) - observed.sum(axis=1)) / np.maximum(active.sum(axis=1), 1)
            level += change
            if np.all(change < 1e-6 * nu):
                break
        mean_gradient = (residual * active) @ x.T / np.maximum(active.sum(axis=1, keepdims=True), 1)
        excess = (weight - 1) * active
        by_nu = (mean_gradient * excess.sum(axis=1, keepdims=True) - (excess * residual) @ x.T) / nu[:, None]
        return {
            "ordinary": ordinary,
            "nu": nu,
            "lambda": level,
            "gamma": mean_gradient,
            "by nu": by_nu / count[:, None],
        }

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        x = _design(rows)
        residual = index(x[None], theta, (len(theta), 1)) - rows.y[:, None]
        nu = g["nu"][:, None]
        weight = np.maximum(1 + (residual**2 / 2 - g["lambda"][:, None]) / nu, 0)
        slope = x * residual
        gradient, weighted = weight * slope, slope
        if self.spec.gradient != "plain":
            variance = ((g["ordinary"] * x).sum(axis=1) - rows.y)[:, None] ** 2
            gradient = gradient + (1 - weight) * g["gamma"] + g["by nu"] * (self.spec.nu * variance - nu)
            weighted = slope - g["gamma"]
        jacobian = (weight * x)[:, :, None] * x + (weighted * ((weight > 0) / nu))[:, :, None] * slope[
            :, None
        ]
        return where_observed(Score(gradient[:, None], jacobian[:, None]), rows.observed)

    def start(self, rows: Rows) -> Array:
        x = _design(rows)
        fits = [np.linalg.lstsq(x * (y == y) @ x.T, x @ np.nan_to_num(y), rcond=1e-10)[0] for y in rows.y]
        return np.array(fits)[:, None]


def _design(rows: Rows) -> Array:
    return np.vstack([np.ones(len(rows)), rows.centred_d / rows.coordinates.treatments[1, :, None]])
