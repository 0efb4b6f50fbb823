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


def three_arms_by_shop(n, shops, seed):
    """Each arm's effect follows what makes a shop choose it. Returns the table, and each row's effects."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(shops, size=n)
    size, taste = rng.normal(size=(2, shops))[:, shop]
    odds = np.exp([0 * size, -0.9 * size - 0.3, 0.9 * size + 0.5 * taste - 0.3])
    d = (rng.random(n) > (0.05 + 0.85 * odds / odds.sum(axis=0)).cumsum(axis=0)).sum(axis=0)
    gains = np.array([0 * size, 1 + 1.5 * np.tanh(size), 2 + 1.5 * np.tanh(taste - size)])
    return {"shop": shop, "d": d, "y": size + gains[d, np.arange(n)] + rng.normal(size=n)}, gains


BY_SHOP = SPEC | {"covariates": ["shop"], "categorical": ["shop"], "arms": [0, 1, 2], "control": 0}


@pytest.mark.parametrize(("model", "n", "shops"), [("ate", 60_000, 2000), ("att", 15_000, 1500)])
def test_effects_that_differ_among_small_shops_of_which_many_lack_an_arm(model, n, shops):
    table, gains = three_arms_by_shop(n, shops, seed=0)
    result = orthostream.fit(table, **BY_SHOP, model=model)
    for arm, effect in enumerate(result.effects, start=1):
        truth = gains[arm, (table["d"] == arm) | (model == "ate")].mean()
        assert abs(effect.estimate - truth) < 2.5 * effect.std_error < 0.15


def test_varying_slopes_do_not_depend_on_the_units():
    table, _ = three_arms_by_shop(6000, 100, seed=1)
    usual, huge = (orthostream.fit(table | {"y": unit * table["y"]}, **BY_SHOP) for unit in (1, 1e40))
    assert huge.effects[0].estimate == pytest.approx(1e40 * usual.effects[0].estimate, rel=1e-6)


def test_an_effect_that_begins_to_differ_by_shop_is_learned_beside_one_that_always_did():
    n, rng = 150_000, np.random.default_rng(0)
    shop = rng.integers(300, size=n)
    size, first, second = rng.normal(size=(3, 300))[:, shop]
    odds = np.exp([0 * size, 0 * size, 0.8 * second])
    d = (rng.random(n) > (0.05 + 0.85 * odds / odds.sum(axis=0)).cumsum(axis=0)).sum(axis=0)
    gains = np.array([0 * size, 1.5 * first, 2 * second * (np.arange(n) > 20_000)])
    estimator = Estimator(**BY_SHOP)
    estimator.update({"shop": shop, "d": d, "y": size + gains[d, np.arange(n)] + rng.normal(size=n)})
    assert abs(estimator.estimate().effects[0].estimate - gains[1].mean()) < 0.02
    assert estimator.diagnostics().nuisances[0].held_out_fit > 0.7
