"""The robustness value and the bounds, against a confounder that is really hidden."""

import numpy as np
import pytest

from orthostream import Estimator

SPEC = {"outcomes": ["y"], "treatment": "d"}


def health(table, **spec):
    estimator = Estimator(**SPEC, **spec)
    estimator.update(table)
    return estimator.estimate().effects[0], estimator.diagnostics().effects[0]


def test_the_robustness_value_is_the_share_that_a_confounder_of_a_null_effect_explains():
    rng, n = np.random.default_rng(1), 12_000
    x, hidden = rng.normal(size=(2, n))
    spread = np.where(
        x > 0, 1.5, 0.3
    )  # the treatment is noisy where the outcome is quiet, which a t statistic mistakes
    d, y = 0.5 * hidden + np.array([spread, 1.8 - spread]) * rng.normal(size=(2, n))
    found = health({"x": x, "d": d, "y": y}, model="plm", covariates=["x"])[1]
    # It explains 0.25/1.42 of the treatment, and 0.15 of what the treatment leaves of the outcome.
    assert found.robustness_value == pytest.approx((0.176 * 0.15) ** 0.5, abs=0.02)


def test_for_arms_it_weighs_the_noise_by_the_inverse_propensities():
    rng, n = np.random.default_rng(2), 12_000
    rare = rng.random(n) < 0.5
    chance = np.where(rare, 0.1, 0.5)
    d, noise = rng.random(n) < chance, np.where(rare, 0.2, 2)
    effect, found = health({"rare": rare, "d": d, "y": d + noise * rng.normal(size=n)}, covariates=["rare"])
    scale = np.sqrt(np.mean(noise**2) * np.mean(1 / (chance * (1 - chance))))
    value = found.robustness_value
    assert scale * value / (1 - value) ** 0.5 == pytest.approx(effect.estimate, rel=0.06)


@pytest.mark.parametrize("twin", ["income", "plan"])
def test_a_hidden_twin_of_a_covariate_puts_the_truth_at_its_bound(twin):
    rng, n = np.random.default_rng(3), 8_000
    age, own, hidden, idle = rng.normal(size=(4, n))
    plan = rng.integers(2, size=n)
    known = own if twin == "income" else 2 * plan - 1  # the part of it that age does not tell
    d = age + 0.5 * (known + hidden) + rng.normal(size=n)
    table = {"age": age, "income": own + age, "plan": plan, "idle": idle, "d": d}
    table["y"] = d + age + 0.6 * (known + hidden) + rng.normal(size=n)
    effect, found = health(
        table, model="plm", covariates=["age", "income", "plan", "idle"], categorical=["plan"]
    )
    bounds = {each.covariate: each.bounds for each in found.confounders}
    assert effect.estimate == pytest.approx(1.24, abs=0.04)
    assert bounds[twin][0] == pytest.approx(1, abs=0.1)
    assert bounds["idle"] == pytest.approx([effect.estimate] * 2, abs=0.01)
