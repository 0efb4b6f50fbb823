"""Confounding as business tables hold it, the bias check that backs the learners up, and overlap. The effect is 1."""

import numpy as np
import pytest

import orthostream
from orthostream import Estimator
from orthostream.engine.refits.projection import Projection
from orthostream.learners.axes import Axis, Catalogue, Grouping, labels_on
from orthostream.learners.encoder import Encoder
from orthostream.learners.predictor import LEARNERS, Regress, learn
from orthostream.learners.screening import Screen
from tests.core.samples import codes, errors_off, message, part

SPEC = {"outcomes": ["y"], "treatment": "d"}
DAY = 86_400


def business(n, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        "at": 1.7e9 + rng.integers(500 * DAY, size=n),
        "shop": rng.integers(150, size=n),
        "plan": rng.integers(12, size=n),
        "country": rng.integers(10, size=n),
        "code": rng.integers(40, size=n),
        "size": rng.lognormal(0, 1.4, n),
        "age": rng.normal(size=n),
    }
    columns["done"] = columns["at"] + rng.lognormal(7, 0.8, n)
    return columns, {**SPEC, "covariates": list(columns), "categorical": ["shop", "plan", "country"]}


def effects(codes):
    return np.random.default_rng(1).normal(size=int(codes.max()) + 1)[codes.astype(int)]


def months(seconds):
    counts = seconds.astype("M8[s]").astype("M8[M]").astype(int)
    return counts - counts.min()


def confounded_by(columns, confounder, model, effect=1):
    rng, n = np.random.default_rng(2), len(confounder)
    confounder = (confounder - confounder.mean()) / confounder.std()
    d = confounder + rng.normal(size=n) if model == "plm" else rng.random(n) < 0.5 + 0.3 * np.tanh(confounder)
    return columns | {"d": d, "y": effect * d + 2 * confounder + rng.normal(size=n)}


CONFOUNDERS = {
    "weekday": lambda t: effects(t["at"] // DAY % 7),
    "night": lambda t: 1.0 * (t["at"] % DAY < 6 * 3600),
    "four crews' rota": lambda t: effects(
        (t["at"] - 6 * 3600) // (DAY / 2) % 2 + 2 * ((t["at"] - 6 * 3600) // (3 * DAY) % 2)
    ),
    "two large categories": lambda t: effects(t["shop"]) + effects(t["at"] // DAY % 500),
    "cells": lambda t: effects(t["plan"] * 10 + t["country"]),
    "slopes": lambda t: effects(t["plan"]) * t["age"],
    "numbered levels": lambda t: effects(t["code"]),
    "skewed line": lambda t: t["size"],
    "time taken": lambda t: np.log(t["done"] - t["at"]),
    "a slope at weekends": lambda t: ((t["at"] // DAY + 3) % 7 > 4) * t["age"],
    "each country's months": lambda t: effects(t["country"] * 20 + months(t["at"])),
}


def test_an_invoice_that_differs_from_quantity_times_price_is_seen():
    n, rng = 3000, np.random.default_rng(0)
    quantity, price = rng.integers(1, 9, n), rng.lognormal(3, 1, n)
    error = rng.normal(0, 0.3, n) * (rng.random(n) < 0.35)
    columns = {"total": (quantity * price * np.exp(error)).round(2), "quantity": quantity, "price": price}
    columns["price"][:20] = np.nan
    table = confounded_by(columns, (np.abs(error) > 0.05) & (np.arange(n) >= 20), "plm")
    result = orthostream.fit(table, **SPEC, covariates=list(columns), model="plm")
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 1.5 / n**0.5


def test_a_rule_of_four_conditions_is_learned():
    n, rng = 8000, np.random.default_rng(0)
    x = rng.normal(size=(8, n))
    inner = np.where(x[1] > 0.2, np.where(x[2] < 0.4, x[3] > -0.3, -1), x[4] > 0.1)
    rule = np.where(x[0] > -0.4, inner, 2 * ((x[5] < 0) & (x[2] > -0.5) & (x[6] < 0.6)))
    columns = {f"x{at}": column for at, column in enumerate(x)}
    result = orthostream.fit(
        confounded_by(columns, rule, "plm"), **SPEC, covariates=list(columns), model="plm"
    )
    assert errors_off(result, 1) < 2.5
    assert result.effects[0].std_error < 1.4 / n**0.5


@pytest.mark.parametrize("model", ["ate", "plm"])
def test_customers_with_two_rows_each_give_what_fixed_effects_do(model):
    customer = np.repeat(np.arange(4000), 2)
    table = confounded_by({"customer": customer}, effects(customer), model)
    result = orthostream.fit(table, **SPEC, covariates=["customer"], categorical=["customer"], model=model)
    d, y = (np.diff(table[name].reshape(-1, 2).astype(float))[:, 0] for name in "dy")
    assert result.effects[0].estimate == pytest.approx(d @ y / (d @ d), abs=0.1)


def test_a_covariate_that_drifts_out_of_range_is_not_extrapolated():
    """The last few rows bend sharply, and later dates must not be taken to follow that bend."""
    rng, day = np.random.default_rng(0), np.linspace(0, 100, 4000)
    values = np.r_[day, 130.0][:, None]
    features = Encoder().extended(values[:-1], [False]).encode(values, np.r_[rng.permutation(4000), 4000])
    features.catalogue = Catalogue(values, [False])
    taught = features.take(slice(4000))
    y = np.maximum(taught.column(0) - 93, 0) + rng.normal(size=4000)
    predictor = learn(Regress(y[None]), taught, LEARNERS["auto"], None, rng)
    assert 5 < predictor.predict(features)[0, -1] < 11  # 7 at the edge, and 37 along the bend


@pytest.mark.parametrize("model", ["ate", "plm"])
def test_a_live_stream_whose_date_decides_the_treatment_is_unreliable(model):
    n, rng = 30_000, np.random.default_rng(0)
    day = np.arange(n) * 28 // n
    dose = rng.normal(size=28)[day]
    d = dose if model == "plm" else dose > 0
    estimator = Estimator(**SPEC, covariates=["at"], model=model)
    estimator.update({"at": (19_700.0 + day) * DAY, "d": d, "y": d + 2 * dose + rng.normal(size=n)})
    result = estimator.estimate()
    assert (result.status, "poor_overlap" in codes(result)) == ("unreliable", True)


@pytest.mark.parametrize("name", CONFOUNDERS)
@pytest.mark.parametrize("model", ["ate", "plm"])
def test_the_learners_see_it_and_the_interval_stays_narrow(name, model):
    columns, spec = business(5000)
    result = orthostream.fit(confounded_by(columns, CONFOUNDERS[name](columns), model), **spec, model=model)
    assert result.status == "ready"
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 1.5 * (1 if model == "plm" else 2.2) / 5000**0.5


def test_a_shock_to_each_store_in_each_week_is_seen_when_the_week_is_a_date():
    rng = np.random.default_rng(3)
    store, week = rng.integers(40, size=6000), rng.integers(30, size=6000)
    columns = {"store": store, "week": np.datetime64("2025-01-06") + 7 * week}
    table = confounded_by(columns, effects(store * 30 + week), "plm")
    result = orthostream.fit(table, **SPEC, model="plm", covariates=list(columns), categorical=["store"])
    assert (result.status, result.theta[0]) == ("ready", pytest.approx(1, abs=0.06))


@pytest.mark.parametrize("name", ["weekday", "cells", "slopes"])
def test_the_check_corrects_a_learner_that_is_blind_to_it_and_names_the_columns(name):
    columns, spec = business(5000)
    estimator = Estimator(**spec, model="plm", learner="linear")
    estimator.update(confounded_by(columns, CONFOUNDERS[name](columns), "plm"))
    result, health = estimator.estimate(), estimator.diagnostics().effects[0]
    assert result.theta[0] - health.bias_correction > 1.5
    assert result.theta[0] == pytest.approx(1, abs=0.06)
    assert ("'at'" if name == "weekday" else "'plan'") in message(result, "unlearned_confounding")


def test_what_faint_terms_leave_is_mostly_taken_out():
    """Of sixty small steps, a search finds only some. The error is measured from what the true nuisances give."""
    errors = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        x, (shock, noise) = rng.normal(size=(20, 2000)), rng.normal(size=(2, 2000))
        steps = rng.laplace(size=60) @ (x[rng.integers(20, size=60)] > rng.normal(0, 0.8, (60, 1)))
        confounder, columns = steps / steps.std(), {f"x{at}": column for at, column in enumerate(x)}
        table = columns | {"d": confounder + shock, "y": 3 * confounder + shock + noise}
        result = orthostream.fit(table, **SPEC, covariates=list(columns), model="plm")
        errors.append((result.theta[0] - 1 - shock @ noise / (shock @ shock)) * 2000**0.5)
    assert abs(np.mean(errors)) < 0.5  # in standard errors


@pytest.mark.parametrize("sign", [1, -1])
def test_what_is_left_is_taken_to_lie_the_way_that_the_two_sides_agree(sign, monkeypatch):
    """A thousand rows show only part of six rules, and the rest biases the effect by `sign`."""
    rng = np.random.default_rng(0)
    x, (shock, noise) = rng.normal(size=(12, 1000)), rng.normal(size=(2, 1000))
    rules = sum(
        (x[rng.choice(12, 3, replace=False)] > rng.normal(-0.3, 0.3, (3, 1))).all(0) for _ in range(6)
    )
    confounder, columns = rules / rules.std(), {f"x{at}": column for at, column in enumerate(x)}
    table = columns | {"d": confounder + shock, "y": 2 * sign * confounder + shock + noise}

    def error():
        result = orthostream.fit(table, **SPEC, covariates=list(columns), model="plm")
        return sign * (result.theta[0] - 1 - shock @ noise / (shock @ shock)) * 1000**0.5

    with_agreement = error()
    monkeypatch.setattr("orthostream.engine.refits.stages.direction", np.zeros_like)
    assert abs(with_agreement) < error() - 0.25


def test_a_corrected_effect_is_still_the_difference_of_its_arms_means():
    columns, spec = business(2000)
    (effect,) = orthostream.fit(confounded_by(columns, CONFOUNDERS["cells"](columns), "ate"), **spec).effects
    assert effect.estimate == pytest.approx(effect.arm_mean - effect.control_mean, abs=1e-9)


def test_a_large_effect_is_not_shrunk_by_learners_that_chase_its_noise_unequally():
    columns, spec = business(3000)
    table = confounded_by(columns, columns["age"], "plm", effect=20)
    table["y"] += 10 * effects(columns["shop"])
    assert errors_off(orthostream.fit(table, **spec, model="plm"), 20) < 3


def test_an_outcome_that_many_rows_lack_is_corrected_in_full():
    columns, spec = business(6000)
    table = confounded_by(columns, CONFOUNDERS["weekday"](columns), "plm")
    table["partial"] = np.where(columns["plan"] < 4, table["y"], np.nan)
    result = orthostream.fit(table, **spec | {"outcomes": ["y", "partial"]}, model="plm", learner="linear")
    assert result.theta == pytest.approx([1, 1], abs=0.08)


@pytest.mark.parametrize("categorical", [["shop"], []])
def test_a_covariate_that_is_the_cluster_is_adjusted_for(categorical):
    shop = np.random.default_rng(0).integers(50, size=3000)
    table = confounded_by({"shop": shop}, effects(shop), "ate")
    result = orthostream.fit(table, **SPEC, covariates=["shop"], categorical=categorical, cluster="shop")
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 0.06


@pytest.mark.parametrize("seed", [0, 9, 21, 22])  # in the last three, chance seems to explain the assignment
def test_covariates_that_are_constant_within_clusters_are_not_learned_by_heart(seed):
    rng = np.random.default_rng(seed)
    shop = np.repeat(np.arange(120), 15)
    table = {f"x{at}": column[shop] for at, column in enumerate(rng.normal(size=(4, 120)))}
    d = (rng.random(120) < 0.5)[shop]
    y = d + table["x0"] + rng.normal(size=120)[shop] + rng.normal(size=len(shop))
    result = orthostream.fit(
        table | {"d": d, "y": y, "shop": shop}, **SPEC, covariates=list(table), cluster="shop"
    )
    assert (result.status, errors_off(result, 1) < 3) == ("ready", True)
    assert result.effects[0].std_error < 0.3  # the true nuisances give 0.19


def test_taught_rows_that_lack_the_events_confounder():
    columns, spec = business(8000)
    taught, events = part(columns, slice(5000)), part(columns, slice(5000, None))
    estimator = Estimator(**spec, schedule="fixed")
    estimator.teach(confounded_by(taught, taught["age"], "ate"))
    estimator.update(confounded_by(events, events["age"] + 2 * CONFOUNDERS["night"](events), "ate"))
    assert estimator.estimate().theta[0] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("where", "words"),
    [
        (lambda t: t["code"] == 7, "'code' is 7"),
        (lambda t: t["size"] > 15.5, "'size' is from 15."),
        (lambda t: np.abs(t["age"]) < 0.03, "'age' is from -0.0"),
        (lambda t: t["plan"] == 3, "'plan'"),
        (lambda t: (t["at"] // DAY + 3) % 7 == 6, "the weekday of 'at' is Sunday"),
    ],
)
def test_a_group_that_is_never_treated_is_named_unless_only_the_treated_matter(where, words):
    columns, spec = business(4000)
    d = (np.random.default_rng(3).random(4000) < 0.5) & ~where(columns)
    table = columns | {"d": d, "y": d + np.random.default_rng(4).normal(size=4000)}
    (problem,) = orthostream.fit(table, **spec, learner="linear").problems
    assert words in problem.message
    assert problem.serious == (where(columns).sum() > 150)
    assert not codes(orthostream.fit(table, **spec, learner="linear", model="att"))


def test_a_day_of_a_rota_that_is_never_treated_is_named():
    columns, spec = business(4000)
    d = (np.random.default_rng(3).random(4000) < 0.5) & (columns["at"] // DAY % 8 > 0)
    table = columns | {"d": d, "y": d + np.random.default_rng(4).normal(size=4000)}
    assert "'at' has the same day in a cycle of 8 days as 2023-11-" in message(
        orthostream.fit(table, **spec), "poor_overlap"
    )


def test_the_projection_is_least_squares():
    rng, n = np.random.default_rng(0), 3000
    x, weight, (first, second) = rng.normal(size=(4, n)), rng.uniform(0.5, 2, n), rng.integers(9, size=(2, n))
    design = np.vstack([x[:3], first == np.arange(9)[:, None], (second == np.arange(9)[:, None]) * x[3]])
    series = rng.normal(size=(2, len(design))) @ design + rng.normal(size=(2, n))
    projection = Projection(series, x[:3].astype(np.float32), weight)
    projection.add(first)
    projection.add(second, x[3].astype(np.float32))
    fit = np.linalg.lstsq((design * weight**0.5).T, (series * weight**0.5).T)[0].T @ design
    assert np.std(projection.settle() - (series - fit)) < 0.02


@pytest.mark.parametrize("clustered", [False, True])
def test_the_search_finds_a_pattern_but_not_unequal_or_clustered_noise(clustered):
    rng, n = np.random.default_rng(0), 4000
    cluster = rng.integers(200, size=n) if clustered else np.arange(n)
    values = np.column_stack([*rng.normal(size=(6, n))[:, cluster], rng.random(n)[rng.integers(20, size=n)]])
    catalogue = Catalogue(values, [False] * 6 + [True], rng.random(n)[cluster] if clustered else None)
    noise = rng.normal(size=(2, n))[:, cluster] * np.exp(values[:, 0] / 2) + rng.normal(size=(2, n))

    def found(series):
        screen = Screen(catalogue, np.arange(n), series, np.ones(n), false_finds=0.05)
        return screen.singles() + screen.crossed([], np.zeros(7))

    assert found(noise) == []
    assert Grouping((Axis(6, "category"),)) in found(noise + np.sin(99 * values[:, 6]))


def test_the_calendar_is_numpys_and_bins_are_a_sorted_search():
    moment = np.array([np.datetime64("2024-02-29T17:40:00").astype(float)])
    views = {"weekday": 3, "hour": 17, "month": 1, "day of the month": 28, "day of the year": 59}
    assert {view: labels_on(Axis(0, view, 1000), moment * 1000, np.zeros(0))[0] for view in views} == views
    values, edges = (
        np.r_[np.random.default_rng(0).normal(size=1500).round(1), np.nan],
        np.linspace(-1.5, 1.5, 31),
    )
    assert labels_on(Axis(0, "bins", 32), values, edges).tolist() == [
        *np.searchsorted(edges, values[:-1]),
        32,
    ]
