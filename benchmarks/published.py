"""Designs from the literature, written as `benchmarks.tables.Table`s. Each gives a seed's table at any size."""

import numpy as np

from benchmarks.designs import sigmoid
from benchmarks.tables import Table


def _table(x, d, y, effect, influence, model, name):
    columns = {f"x{at}": column for at, column in enumerate(x)}
    spec = {"outcomes": ["y"], "treatment": "d", "model": model, "covariates": list(columns)}
    ideal = effect + influence.mean(), np.linalg.norm(influence) / len(d)
    return Table(columns | {"d": d, "y": y}, spec, effect, *ideal, False, [name])


def _partially_linear(x, mean, baseline, rng, name):
    shock, noise = rng.normal(size=(2, x.shape[1]))
    d = mean + shock
    return _table(x, d, 0.5 * d + baseline + noise, 0.5, shock * noise, "plm", name)


def _two_arms(x, chance, baseline, effect, rng, name):
    d, noise = rng.random(len(chance)) < chance, rng.normal(size=len(chance))
    influence = effect - np.mean(effect) + (d / chance - ~d / (1 - chance)) * noise
    return _table(x, d, baseline + d * effect + noise, float(np.mean(effect)), influence, "ate", name)


def _correlated(rng, n, count, correlation):
    distance = np.abs(np.subtract.outer(np.arange(count), np.arange(count)))
    return np.linalg.cholesky(correlation**distance) @ rng.normal(size=(count, n))


def chernozhukov(rng, n):
    """Chernozhukov et al. (2018), Figure 1."""
    x = _correlated(rng, n, 20, 0.7)
    return _partially_linear(
        x, x[0] + sigmoid(x[2]) / 4, sigmoid(x[0]) + x[2] / 4, rng, "Chernozhukov et al."
    )


def belloni(rng, n):
    """Belloni, Chernozhukov and Hansen (2014): 200 covariates, whose slopes fall as 1/j²."""
    x = _correlated(rng, n, 200, 0.5)
    index = np.arange(1, 201) ** -2.0 @ x
    return _partially_linear(x, index, index, rng, "Belloni et al.")


def turrell(rng, n):
    """Turrell (2018): waves along an index. Here the covariates have a fixed correlation."""
    x = _correlated(rng, n, 20, 0.5)
    index = 1 / np.arange(1, 21) @ x
    mean = np.sinh(1) / (np.cosh(1) - np.cos(index)) / (2 * np.pi)
    return _partially_linear(x, mean, np.sin(index) ** 2, rng, "Turrell")


def kang_schafer(rng, n):
    """Kang and Schafer (2007): only nonlinear mixtures of the four confounders are recorded."""
    z = rng.normal(size=(4, n))
    x = (
        np.exp(z[0] / 2),
        z[1] / (1 + np.exp(z[0])) + 10,
        (z[0] * z[2] / 25 + 0.6) ** 3,
        (z[1] + z[3] + 20) ** 2,
    )
    chance, baseline = sigmoid([-1, 0.5, -0.25, -0.1] @ z), 210 + [27.4, 13.7, 13.7, 13.7] @ z
    return _two_arms(np.array(x), chance, baseline, 0.0, rng, "Kang and Schafer")


def nie_wager(rng, n):
    """Nie and Wager (2021), setup D: the two arms' outcomes are unrelated."""
    x = rng.normal(size=(12, n))
    first, second = np.maximum(x[:3].sum(axis=0), 0), np.maximum(x[3] + x[4], 0)
    return _two_arms(x, 1 / (1 + np.exp(-x[0]) + np.exp(-x[1])), second, first - second, rng, "Nie and Wager")


PUBLISHED = chernozhukov, belloni, turrell, kang_schafer, nie_wager


def published_table(seed: int) -> Table:
    size, design = divmod(seed, len(PUBLISHED))
    return PUBLISHED[design](np.random.default_rng(seed), (1_000, 3_000, 10_000)[size % 3])
