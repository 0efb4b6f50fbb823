"""Confounding that is finer than the learners can follow, which the bias check must remove. The effect is 1."""

import numpy as np
import pytest

import orthostream
from orthostream import Estimator
from tests.core.test_confounding import DAY, SPEC, confounded_by, effects


def off_least_squares(table, confounder, **spec):
    """In the standard errors of a regression that is given the confounder."""
    result = orthostream.fit(table, **SPEC, **spec, model="plm")
    design = np.c_[table["d"], confounder, np.ones(len(confounder))]
    return abs(result.theta[0] - np.linalg.lstsq(design, table["y"], rcond=None)[0][0]) * len(design) ** 0.5


@pytest.mark.parametrize("days_early", [1, 4])
def test_weeks_need_not_start_on_monday(days_early):
    rng = np.random.default_rng(0)
    region, day = rng.integers(8, size=12_000), rng.integers(420, size=12_000)
    columns = {"region": region, "at": np.datetime64("2024-01-01") + day}
    shock = effects((day + days_early) // 7 * 8 + region)
    table = confounded_by(columns, shock, "plm")
    assert off_least_squares(table, shock, covariates=list(columns), categorical=["region"]) < 1


def test_a_term_that_comes_round_again_and_again_is_allowed_for():
    rng = np.random.default_rng(0)
    columns = {"tenure": rng.lognormal(0, 0.9, 16_000), "age": rng.normal(size=16_000)}
    is_due = 1.0 * (columns["tenure"] % 0.8 > 0.55)
    result = orthostream.fit(
        confounded_by(columns, is_due, "plm"), **SPEC, model="plm", covariates=list(columns)
    )
    assert abs(result.theta[0] - 1) < 2 * result.effects[0].std_error


def test_an_effect_that_varies_with_the_days_that_decide_the_treatment():
    n, rng = 60_000, np.random.default_rng(0)
    day = rng.integers(1000, size=n)
    shock = effects(day)
    chance, effect = 0.05 + 0.9 / (1 + np.exp(1 - 1.2 * shock)), 1 + 1.5 * np.tanh(shock)
    d, noise = rng.random(n) < chance, rng.normal(size=n)
    table = {"at": (19_000.0 + day) * DAY, "d": d, "y": effect * d + shock + noise}
    ideal = effect + (d / chance - ~d / (1 - chance)) * noise
    result = orthostream.fit(table, **SPEC, covariates=["at"])
    assert abs(result.theta[0] - ideal.mean()) < 1.5 * ideal.std() / n**0.5


@pytest.mark.parametrize("slope", [0, 1])
def test_the_arm_is_no_part_of_what_the_covariates_predict(slope):
    rng = np.random.default_rng(0)
    d, w, noise = rng.random(3000) < 0.5, *rng.normal(size=(2, 3000))
    estimator = Estimator(**SPEC, covariates=["w"], allocation={"0": 0.5, "1": 0.5})
    estimator.update({"d": d, "w": w, "y": 3 * d + slope * w + noise})
    assert estimator.diagnostics().nuisances[0].held_out_fit == pytest.approx(slope / 2, abs=0.04)
