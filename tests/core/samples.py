"""Small simulated tables, and ways of reading a result."""

import numpy as np

import orthostream

EVEN = {"A": 0.5, "B": 0.5}
EXPERIMENT = {"outcomes": ["y"], "treatment": "arm", "control": "A", "allocation": EVEN}
OBSERVED = {"outcomes": ["y"], "treatment": "d", "covariates": ["x", "other"]}


def confounded(n, seed=0):
    """The effect is 1, and the difference in means about 2.6."""
    rng = np.random.default_rng(seed)
    x, other = rng.normal(size=(2, n))
    d = (rng.random(n) < 1 / (1 + np.exp(-x))).astype(int)
    return {"x": x, "other": other, "d": d, "y": d + 2 * x + np.cos(x) + rng.normal(size=n)}


def experiment(n, effect=0.0, seed=0, share=0.5, mean=0.0):
    rng = np.random.default_rng(seed)
    treated, x = rng.random(n) < share, rng.normal(size=n)
    y = mean + effect * treated + np.abs(x) - np.sqrt(2 / np.pi) + rng.normal(size=n)
    return {"arm": np.where(treated, "B", "A"), "x": x, "y": y}


def part(table, rows):
    return {name: column[rows] for name, column in table.items()}


def streamed(table, **spec):
    estimator = orthostream.Estimator(**spec)
    estimator.update(table)
    return estimator.estimate()


def codes(result):
    return {problem.code for problem in result.problems}


def message(result, code):
    return next(problem.message for problem in result.problems if problem.code == code)


def errors_off(result, truth, at=0):
    effect = result.effects[at]
    return abs(effect.estimate - truth) / effect.std_error
