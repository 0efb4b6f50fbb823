"""A randomised stream rests from training once that no longer helps, and resumes when its outcomes change."""

import numpy as np

from orthostream import Estimator

SPEC = {"outcomes": ["y"], "treatment": "d", "covariates": ["w"], "learner": "linear"}
RANDOMISED = SPEC | {"allocation": {"0": 0.5, "1": 0.5}}


def events(n, slope, seed):
    rng = np.random.default_rng(seed)
    w, d = rng.normal(size=n), rng.integers(0, 2, n)
    return {"w": w, "d": d, "y": slope * w + 0.1 * d + rng.normal(size=n)}


def trained_on(estimator):
    return next(iter(estimator.diagnostics().nuisances)).trained_on


def test_a_randomised_stream_rests_and_keeps_its_variance_reduction():
    resting, observational = Estimator(**RANDOMISED), Estimator(**SPEC)
    for estimator in (resting, observational):
        estimator.update(events(700_000, 1, seed=0))
    assert trained_on(resting) < 300_000 < 600_000 < trained_on(observational)
    assert abs(resting.estimate().effects[0].variance_removed - 0.5) < 0.01


def test_it_resumes_when_the_fit_gets_worse():
    estimator = Estimator(**RANDOMISED)
    estimator.update(events(420_000, 1, seed=0))
    before = trained_on(estimator)
    estimator.update(events(130_000, -1, seed=1))
    assert trained_on(estimator) == before + 130_000
