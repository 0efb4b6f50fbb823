"""The learners through their task interface, against functions that are known."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

from orthostream.learners.encoder import Encoder
from orthostream.learners.predictor import LEARNERS, Regress, held_out_losses, learn, scikit_learner


@pytest.mark.parametrize("name", [*LEARNERS, "scikit-learn"])
def test_a_missing_target_is_ignored_for_that_target_alone(name):
    rng, n = np.random.default_rng(0), 3000
    x, shop, arm = rng.normal(size=n), rng.integers(60, size=n), rng.integers(2, size=n)
    values = np.stack([x, rng.random(60)[shop]], axis=1)
    truth = np.array([100 + x, 50 - 2 * x, x, x])
    targets = truth + arm + 0.3 * rng.normal(size=(4, n))
    targets[1, rng.random(n) < np.where(x > 0, 0.9, 0.4)] = np.nan
    targets[2] = np.nan
    features = Encoder().extended(values, [False, True]).encode(values)
    task, learner = (
        Regress(targets, by=arm, groups=2),
        LEARNERS.get(name) or scikit_learner(LinearRegression()),
    )
    predictor = None
    for _ in range(2):
        predictor = learn(task, features, learner, predictor, rng)
        predicted = predictor.predict(features)
        assert np.isfinite(predicted).all()
        assert np.abs(predicted[1] - truth - 1)[[0, 1, 3]].mean(axis=1).max() < 0.15
    assert held_out_losses(task, predicted)[0] == pytest.approx([0.09, 0.09, 0, 0.09], abs=0.03)
