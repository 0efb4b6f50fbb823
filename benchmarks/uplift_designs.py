"""Simulations in which every row's true effect is known: five from the literature, and some of our own."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from benchmarks.designs import sigmoid

Function = Callable[[np.ndarray], np.ndarray | float]


@dataclass(frozen=True)
class Design:
    """y = baseline + (d − ½)·effect + standard normal noise."""

    baseline: Function
    propensity: Function
    effect: Function
    uniform: bool = False  # the covariates are uniform on [0, 1], and otherwise standard normal
    width: int = 6

    @property
    def names(self) -> list[str]:
        return [f"x{j}" for j in range(self.width)]

    @property
    def spec(self) -> dict:
        return {"model": "uplift", "outcomes": ["y"], "treatment": "d", "covariates": self.names}

    def sample(self, n: int, seed: int) -> dict:
        rng = np.random.default_rng(seed)
        x = rng.random((self.width, n)) if self.uniform else rng.standard_normal((self.width, n))
        d = (rng.random(n) < self.propensity(x)).astype(int)
        effect = self.effect(x) + np.zeros(n)
        y = self.baseline(x) + (d - 0.5) * effect + rng.standard_normal(n)
        return dict(zip(self.names, x, strict=True)) | {"d": d, "y": y, "effect": effect}


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(0, x)


def _positive(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


# Setups A to D of Nie and Wager (Biometrika, 2021), and the design with both confounding and a varying effect
# of Athey, Tibshirani and Wager (Annals of Statistics, 2019).
PUBLISHED = {
    "Nie and Wager A": Design(
        lambda x: np.sin(np.pi * x[0] * x[1]) + 2 * (x[2] - 0.5) ** 2 + x[3] + 0.5 * x[4],
        lambda x: np.clip(np.sin(np.pi * x[0] * x[1]), 0.1, 0.9),
        lambda x: (x[0] + x[1]) / 2,
        uniform=True,
    ),
    "Nie and Wager B": Design(
        lambda x: _positive(np.maximum(x[0] + x[1], x[2])) + _positive(x[3] + x[4]),
        lambda x: 0.5,
        lambda x: x[0] + _softplus(x[1]),
    ),
    "Nie and Wager C": Design(
        lambda x: 2 * _softplus(x[0] + x[1] + x[2]), lambda x: sigmoid(-x[1] - x[2]), lambda x: 1.0
    ),
    "Nie and Wager D": Design(
        lambda x: (_positive(x[0] + x[1] + x[2]) + _positive(x[3] + x[4])) / 2,
        lambda x: 1 / (1 + np.exp(-x[0]) + np.exp(-x[1])),
        lambda x: _positive(x[0] + x[1] + x[2]) - _positive(x[3] + x[4]),
    ),
    "Athey, Tibshirani and Wager": Design(
        lambda x: 2 * x[2] - 1,
        lambda x: (1 + 20 * x[2] * (1 - x[2]) ** 3) / 4,
        lambda x: (1 + sigmoid(20 * (x[0] - 1 / 3))) * (1 + sigmoid(20 * (x[1] - 1 / 3))),
        uniform=True,
        width=10,
    ),
}


def _baseline(x: np.ndarray) -> np.ndarray:
    return np.sin(x[0]) + np.tanh(2 * x[1]) + 0.3 * x[2] ** 2


def _confounded(x: np.ndarray) -> np.ndarray:
    return sigmoid(0.7 * x[0] + 0.5 * np.tanh(2 * x[1]))


OWN = {
    "none": Design(_baseline, _confounded, lambda x: 0.0),
    "constant": Design(_baseline, _confounded, lambda x: 0.5),
    "faint slope": Design(_baseline, _confounded, lambda x: 0.1 + 0.15 * x[3]),
    "square": Design(_baseline, _confounded, lambda x: x[0] ** 2 - 1),
    "corner": Design(_baseline, _confounded, lambda x: 1.5 * (x[1] > 0.3) * (x[4] < 0.5) - 0.4),
    "wave": Design(_baseline, _confounded, lambda x: np.sin(x[0] + x[3]) + 0.3 * x[1] * x[2]),
}
