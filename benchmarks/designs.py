"""Simulated designs with a known truth: y = b(w) + (d − ½)·τ(w) + unit Gaussian noise.

`smooth` and `softplus` follow Nie and Wager (2021). The last three were invented after the learners were built.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array

Truth = tuple[Array, Array, Array]  # the propensity, the baseline b and the effect τ


def sigmoid(logit: Array) -> Array:
    return 1 / (1 + np.exp(-logit))


@dataclass(frozen=True)
class Design:
    truth: Callable[[Array], Truth]
    effect: float
    uniform: bool = False

    def covariates(self, n: int, count: int, rng: np.random.Generator) -> Array:
        return rng.random((count, n)) if self.uniform else rng.standard_normal((count, n))

    def sample(
        self, n: int, covariates: int = 20, seed: int = 0, randomised: bool = False
    ) -> dict[str, Array]:
        rng = np.random.default_rng(seed)
        w = self.covariates(n, covariates, rng)
        propensity, baseline, effect = self.truth(w)
        d = (rng.random(n) < (0.5 if randomised else propensity)).astype(np.int64)
        y = baseline + (d - 0.5) * effect + rng.standard_normal(n)
        return {"y": y, "d": d} | {f"w{index}": column for index, column in enumerate(w)}


def spec_for(covariates: int, **fields: object) -> dict[str, object]:
    return {"outcomes": ["y"], "treatment": "d", "covariates": [f"w{j}" for j in range(covariates)], **fields}


def _smooth(w: Array) -> Truth:
    wave = np.sin(np.pi * w[0] * w[1])
    return np.clip(wave, 0.1, 0.9), wave + 2 * (w[2] - 0.5) ** 2 + w[3] + w[4] / 2, (w[0] + w[1]) / 2


def _softplus(w: Array) -> Truth:
    return sigmoid(-w[1] - w[2]), 2 * np.logaddexp(0, w[0] + w[1] + w[2]), np.ones_like(w[0])


def _dense(w: Array) -> Truth:
    weights = np.arange(1, len(w) + 1) ** -0.5
    index = weights @ w / np.linalg.norm(weights)
    return sigmoid(index), 2 * index, np.ones_like(index)


def _steps(w: Array) -> Truth:
    a, b, c = w[0] > 0.5, (w[1] > 0) & (w[2] < 0.3), np.abs(w[3]) > 1
    return sigmoid(-1 + 1.2 * a + b + 0.8 * c), 2 * a + 1.5 * b + c + 0.3 * w[4], (1 + b) / 2


def _crossing(w: Array) -> Truth:
    """Both nuisances share one sharp, off-centre interaction."""
    side = np.tanh(6 * (w[0] - 0.3) * (w[1] + 0.2))
    return sigmoid(0.9 * side + 0.4 * w[2]), 1.2 * side + 0.5 * w[2] + 0.3 * w[3] ** 2, 1 + 0.5 * w[4]


def _spending(w: Array) -> Truth:
    """A skewed amount that saturates, a flag that changes its worth, and the better of two offers."""
    amount, member, offer = np.exp(w[0]), w[1] > 0.4, np.maximum(w[2], w[3])
    propensity = sigmoid(-1.2 + 1.5 * amount / (1 + amount) + 0.6 * member + 0.5 * offer)
    return propensity, np.sqrt(amount) * (1 + member) + offer, 0.5 + 0.5 * np.tanh(w[4])


def _rivals(w: Array) -> Truth:
    """A sharp interaction of another kind: it matters only whether one covariate outweighs another."""
    ahead = np.abs(w[0]) > 0.3 + 0.5 * w[1]
    return (
        sigmoid(1.3 * ahead - 0.7 + 0.3 * w[2]),
        1.5 * ahead + np.tanh(w[2]) + 0.5 * w[3],
        0.8 + 0.4 * np.sign(w[4]),
    )


DESIGNS = {
    "smooth": Design(_smooth, 0.5, uniform=True),
    "softplus": Design(_softplus, 1.0),
    "dense": Design(_dense, 1.0),
    "steps": Design(_steps, 0.5 + 0.25 * 0.6179114221889526),  # the last factor is Φ(0.3)
    "crossing": Design(_crossing, 1.0),
    "spending": Design(_spending, 0.5),
    "rivals": Design(_rivals, 0.8),
}
