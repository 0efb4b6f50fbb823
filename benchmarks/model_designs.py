"""For each model, a simulation with a known truth, confounding, and noise whose variance is unequal."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from benchmarks.designs import sigmoid

COVARIATES = [f"w{j}" for j in range(6)]


@dataclass(frozen=True)
class Case:
    simulate: Callable[["World"], dict]
    truth: Callable[[], list[float]] | list[float]
    fields: dict

    def table(self, n: int, seed: int) -> dict:
        world = World(n, np.random.default_rng(seed))
        return dict(zip(COVARIATES, world.w, strict=True)) | self.simulate(world)

    @property
    def spec(self) -> dict:
        return {"outcomes": ["y"], "treatment": "d", "covariates": COVARIATES} | self.fields

    @property
    def theta(self) -> list[float]:
        return self.truth() if callable(self.truth) else self.truth


class World:
    def __init__(self, n: int, rng: np.random.Generator, w: np.ndarray | None = None) -> None:
        self.n, self.rng = n, rng
        self.w = w = rng.standard_normal((len(COVARIATES), n)) if w is None else w
        self.pull = 0.7 * w[0] + 0.5 * np.tanh(2 * w[1])  # drives the treatment, and the outcome too
        self.baseline = np.sin(w[0]) + np.tanh(2 * w[1]) + 0.3 * w[2] ** 2

    def normal(self) -> np.ndarray:
        return self.rng.standard_normal(self.n)

    def chance(self, probability) -> np.ndarray:
        return (self.rng.random(self.n) < probability).astype(int)

    def noise(self, d) -> np.ndarray:
        return (0.5 + 0.5 * np.abs(self.w[0]) + 0.3 * np.abs(d)) * self.normal()


def _binary(world: World) -> dict:
    d = world.chance(sigmoid(world.pull))
    region = np.array(["east", "north", "west"])[world.rng.integers(3, size=world.n)]
    return {"d": d, "y": world.baseline + d * (1 + 0.5 * world.w[0]) + world.noise(d), "region": region}


def _by_region(world: World) -> dict:
    table = _binary(world)
    return table | {"y": table["y"] - 0.7 * table["d"] * (table["region"] == "west")}


@cache
def _effect_on_treated() -> list[float]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    treated = np.outer(weights, weights) * sigmoid(0.7 * nodes[:, None] + 0.5 * np.tanh(2 * nodes))
    return [1 + 0.5 * float((treated * nodes[:, None]).sum() / treated.sum())]


def _counts(world: World) -> dict:
    d = world.chance(sigmoid(world.pull))
    return {"d": d, "y": world.rng.poisson(np.exp(0.4 * world.baseline + d * (0.4 - 0.2 * world.w[0])))}


def _two_doses(world: World) -> dict:
    d = 3 + world.pull + world.normal()
    d2 = 0.5 * d + np.abs(world.w[2]) + world.normal()
    return {"d": d, "d2": d2, "y": -0.5 * d + d2 + world.baseline + world.noise(d - 3)}


def _logistic(world: World) -> dict:
    d = 2 + world.pull + world.normal()
    return {"d": d, "y": world.chance(sigmoid(0.6 * d + world.baseline - 2))}


def _instrumented(world: World, first_stage: float = 0.8) -> dict:
    z, hidden = world.pull + world.normal(), world.normal()
    d = first_stage * z + world.baseline + hidden + world.normal()
    return {"z": z, "d": d, "y": 1.5 * d + world.baseline + hidden + world.noise(z)}


def _encouraged(world: World) -> dict:
    z, kind = world.chance(sigmoid(world.pull)), world.rng.random(world.n)
    complier, always = kind < 0.6, kind > 0.85
    d = np.where(complier, z, always)
    return {"z": z, "d": d, "y": world.baseline + d * np.where(complier, 2, 0.5) + always + world.noise(d)}


def _curved_dose(world: World) -> dict:
    d = 1 + world.pull + (0.8 + 0.2 * np.tanh(world.w[3])) * world.normal()
    return {"d": d, "y": 0.5 * d + 0.25 * d**2 + world.baseline + world.noise(d - 1)}  # E d = 1


def _skewed(world: World) -> dict:
    d = 2 * world.rng.random(world.n)
    return {"d": d, "y": 1 + 2 * d + (0.3 + d) * (world.chance(0.2) * 2 + world.rng.random(world.n))}


@cache
def _robust_minimiser(nu_multiple: float = 1.0) -> list[float]:
    """From the dual objective, by quadrature and a general-purpose optimizer: nothing of the product's."""
    from scipy.optimize import minimize

    grid = (np.arange(300) + 0.5) / 300
    d, jump, jitter = np.meshgrid(2 * grid, [0, 2], grid, indexing="ij")
    mass = np.where(jump, 0.2, 0.8) / 300**2
    y = 1 + 2 * d + (0.3 + d) * (jump + jitter)
    nu = nu_multiple * np.sum(mass * ((0.3 + d) * (jump + jitter - 0.9)) ** 2)

    def objective(point):
        intercept, slope, level = point
        loss = (intercept + slope * d - y) ** 2 / 2
        return level + nu / 2 * np.sum(mass * (np.maximum(1 + (loss - level) / nu, 0) ** 2 - 1))

    return [float(minimize(objective, [1, 3, 0], tol=1e-9).x[1])]


def _even_effect(world: World) -> dict:
    d = world.chance(sigmoid(world.pull))
    return {"d": d, "y": world.baseline + d + world.noise(d)}


def _thin_overlap(world: World) -> dict:
    """Propensities are symmetric about w0 = 0, so the overlap weights leave the effect at 1."""
    d = world.chance(sigmoid(5 * world.pull))
    return {"d": d, "y": world.baseline + d * (1 + 0.5 * world.w[0]) + world.noise(d)}


def _oversampled(world: World) -> dict:
    """Rows with w0 above 0 were sampled three times as often, so the plain mean effect is 1.2."""
    flipped = np.where(world.chance(0.75), 1, -1) * np.abs(world.w[0])
    world = World(world.n, world.rng, np.vstack([flipped, world.w[1:]]))
    return _binary(world) | {"w0": flipped, "weight": np.where(flipped > 0, 1.0, 3.0)}


def _skewed_dose(world: World) -> dict:
    d = np.exp(0.2 * world.pull) * world.rng.gamma(6, 1 / 3, world.n)
    return {"d": d, "y": 2 * np.log(d) + world.baseline + world.noise(0)}


def _discounts(world: World) -> dict:
    d = world.pull + world.rng.choice([0.5, 0, -1.5, -3.5], world.n, p=[0.65, 0.2, 0.1, 0.05])
    return {"d": d, "y": 3 * d + world.baseline + world.noise(0)}


def _early_signs(world: World) -> dict:
    """A fifth of the rows are old ones, with an outcome and no arm. The arm adds 0.5 to s0 and 0.3 to s1."""
    taught, d = world.chance(0.2) == 1, world.chance(sigmoid(world.pull))
    s0, s1 = 0.5 * d + world.pull + world.normal(), 0.3 * d + world.normal()
    y = s0 + 0.5 * s1**2 + world.baseline + 2 * world.noise(0)
    return {"d": np.where(taught, np.nan, d), "y": np.where(taught, y, np.nan), "s0": s0, "s1": s1}


_PLM = {"model": "plm", "treatment": ["d", "d2"]}
_MODIFIED = {"model": "cate", "modifiers": ["w0", "region"], "categorical": ["region"]}
CASES = {
    "ate": Case(_binary, [1.0], {}),
    "att": Case(_binary, _effect_on_treated, {"model": "att"}),
    "cate": Case(_by_region, [1, 0.5, 0, -0.7], _MODIFIED),
    "cate, R-loss": Case(_by_region, [1, 0.5, 0, -0.7], _MODIFIED | {"loss": "r"}),
    "relative_risk": Case(_counts, [0.4, -0.2], {"model": "relative_risk", "modifiers": ["w0"]}),
    "plm": Case(_two_doses, [-0.5, 1], _PLM),
    "plm, orthogonalized": Case(_two_doses, [-0.5, 1], _PLM | {"gradient": "orthogonalized"}),
    "logistic_plm": Case(_logistic, [0.6], {"model": "logistic_plm"}),
    "iv": Case(_instrumented, [1.5], {"model": "iv", "instrument": "z"}),
    "iv, negative first stage": Case(
        lambda w: _instrumented(w, -0.8), [1.5], {"model": "iv", "instrument": "z"}
    ),
    "late": Case(_encouraged, [2.0], {"model": "late", "instrument": "z"}),
    "average_derivative": Case(_curved_dose, [1.0], {"model": "average_derivative"}),
    "shift": Case(_curved_dose, [0.5625], {"model": "shift", "by": 0.5}),
    "shift, by a share": Case(_skewed_dose, [2 * np.log(1.1)], {"model": "shift", "by": "10%"}),
    "plm, second order": Case(_discounts, [3.0], {"model": "plm", "gradient": "second_order"}),
    "ato": Case(_thin_overlap, [1.0], {"model": "ato"}),
    "ate, weighted": Case(_oversampled, [1.0], {"weights": "weight"}),
    "surrogate": Case(_early_signs, [0.545], {"model": "surrogate", "surrogates": ["s0", "s1"]}),
    "uplift": Case(_even_effect, [1.0] * 7, {"model": "uplift"}),
    "robust_regression": Case(_skewed, _robust_minimiser, {"model": "robust_regression", "covariates": []}),
}


def poisson_table(n: int, seed: int) -> dict:
    """For a user's own loss: the log of the mean count is 0.3·d + g(w)."""
    world = World(n, np.random.default_rng(seed))
    d = 1 + world.pull + world.normal()
    y = world.rng.poisson(np.exp(0.3 * d + 0.5 * np.sin(world.w[0]) + 0.5 * np.tanh(2 * world.w[1])))
    return dict(zip(COVARIATES, world.w, strict=True)) | {"d": d, "y": y}
