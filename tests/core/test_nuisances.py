"""Learners, the bias that they leave, and columns as they really come."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, SGDRegressor

import orthostream
from benchmarks.designs import DESIGNS, spec_for
from benchmarks.oracle import watching
from orthostream import Estimator, InputError
from orthostream.learners.design import Design
from orthostream.learners.network import Network
from orthostream.learners.passes import AVERAGE, BATCH, MOMENTUM, WEIGHTS, Hidden, forward
from orthostream.learners.sample import Sample
from orthostream.learners.terms import DROP, FALL, LINE, RISE, STEP, Factor, as_array, as_products, evaluate
from tests.core.samples import OBSERVED, codes, confounded, errors_off, message, part, streamed


@pytest.mark.parametrize("rows", [1, 127, 300])
def test_the_compiled_product_is_numpys(rows):
    rng = np.random.default_rng(0)
    shapes = (5, rows), (3, 10), (7, 3), (6, 8), (3, 7)
    x, linear, first, second, last = (4 * rng.normal(size=shape).astype(np.float32) for shape in shapes)
    x[0, ::3] = 0.25  # a drop includes its knot
    terms = [
        (Factor(0, LINE), Factor(1, STEP, 0.5)),
        (Factor(2, RISE, -1), Factor(3, FALL, 2)),
        (Factor(4, LINE),),
        (Factor(0, DROP, 0.25), Factor(1, STEP, -1), Factor(2, DROP, -0.5)),
    ]
    made = [np.clip(x[0], -5, 5) * (x[1] > 0.5), np.maximum(x[2] + 1, 0) * np.maximum(2 - x[3], 0), x[4]]
    made.append((x[0] <= 0.25) & (x[1] > -1) & (x[2] <= -0.5))
    inputs, used = np.vstack([made, x]).astype(float), np.array([1, 6])

    def through(layer, values):
        return layer[:, :1] + layer[:, 1:] @ values

    top = np.maximum(through(second, np.maximum(through(first, inputs[used]), 0)), 0)
    found = forward(linear, x, as_products(as_array(terms)), Hidden(first, second, last, used))
    assert found == pytest.approx(through(linear, inputs) + through(last, top), rel=1e-4, abs=1e-4)


def random_network(rng, rows, logistic=False):
    x, y = rng.normal(size=(5, rows)).astype(np.float32), rng.random((3, rows)).astype(np.float32)
    weight, group = rng.random(rows).astype(np.float32), rng.integers(2, size=rows)
    sample = Sample(x, y, weight, y / 3, group, 2, logistic)
    network = Network.start(sample, rng.normal(size=(2, 3, 6)), np.ones(5), rng)
    network.spread[:] = 1
    network.layers[2][[WEIGHTS, AVERAGE]] = rng.normal(size=network.layers[2].shape[1:])
    return network, sample


@pytest.mark.parametrize("logistic", [False, True])
def test_training_follows_the_losss_numerical_gradient(logistic):
    network, sample = random_network(np.random.default_rng(0), BATCH, logistic)
    start = [layer[WEIGHTS].astype(float) for layer in network.layers]

    def loss(layers):
        def through(layer, inputs):
            return layer[0, :, None] + layer[1:].T @ inputs

        top = np.maximum(through(layers[1], np.maximum(through(layers[0], sample.x), 0)), 0)
        heads = (through(layers[2], top) + through(layers[3], sample.x)).reshape(2, 3, BATCH)
        return sample.loss(sample.offset + sample.own(heads)).sum() * BATCH

    network.train(sample, passes=1)
    for depth, layer in enumerate(network.layers):
        direction = np.random.default_rng(depth).normal(size=start[depth].shape)
        moved = [*start[:depth], start[depth] + 1e-8 * direction, *start[depth + 1 :]]
        gradient = 10 * layer[MOMENTUM]  # after one step, a tenth of it
        assert np.sum(gradient * direction) == pytest.approx((loss(moved) - loss(start)) / 1e-8, rel=1e-3)


def test_idle_units_sit_out_without_changing_the_fit_and_return_when_rows_wake_them():
    network, sample = random_network(np.random.default_rng(1), 4000)
    network.layers[0][[WEIGHTS, AVERAGE], 0, :40] = -3
    before = network.fit_of(sample)
    network.train(sample, passes=0, sparing=True)
    assert len(network.hidden_path().first) == 24
    assert network.fit_of(sample) == pytest.approx(before, abs=1e-5)
    far = replace(sample, x=100 * sample.x)
    network.train(far, passes=1, sparing=True)
    assert len(network.hidden_path().first) == 64


@pytest.mark.parametrize("with_features", [False, True])
def test_a_design_that_is_never_held_gives_the_whole_matrixs_sums(with_features):
    rng = np.random.default_rng(3)
    sample, terms = (
        random_network(rng, 300)[1],
        as_array([(Factor(0, RISE), Factor(j, STEP)) for j in (1, 2, 4)]),
    )
    matrix = np.vstack([np.ones(300), sample.group, evaluate(terms, sample.x), sample.x[: 5 * with_features]])
    if not with_features:
        matrix[1:] -= matrix[1:].mean(axis=1, keepdims=True)
    design, coefficients = (
        Design(sample, terms, with_features=with_features, centred=not with_features),
        rng.normal(size=(3, len(matrix))),
    )
    gram, moments = design.sums(sample.weight, sample.y)
    assert gram == pytest.approx(matrix * sample.weight @ matrix.T, abs=1e-3)
    assert moments == pytest.approx(matrix @ sample.y.T, abs=1e-3)
    assert design.squares_times(sample.y) == pytest.approx(matrix**2 @ sample.y.T, abs=1e-3)
    assert design.fit(coefficients) == pytest.approx(coefficients @ matrix, abs=1e-4)


def bent(n, seed=0):
    """Confounding that no line can see. The effect is 1."""
    rng = np.random.default_rng(seed)
    x, other = rng.normal(size=(2, n))
    d = (rng.random(n) < 0.25 + 0.5 * np.tanh(x**2)).astype(int)
    return {"x": x, "other": other, "d": d, "y": d + 2 * np.tanh(x**2) + rng.normal(size=n)}


@pytest.mark.parametrize("learner", ["auto", "trees", "network", "rff"])
def test_each_flexible_learner_removes_nonlinear_confounding_in_a_long_stream(learner):
    estimator = Estimator(**OBSERVED, learner=learner)
    estimator.update(table := bent(50_000))
    result, outcome = estimator.estimate(), estimator.diagnostics().nuisances[0]
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 0.014
    assert result.effects[0].unadjusted > 1.4
    assert (outcome.learner, outcome.age) == (learner, 5000)
    assert outcome.trained_on > 40_000
    within_arms = np.var(table["y"] - np.polyval(np.polyfit(table["d"], table["y"], 1), table["d"]))
    assert outcome.held_out_fit == pytest.approx(1 - 1 / within_arms, abs=0.02)


def test_a_learner_that_cannot_fit_is_corrected_and_widened_rather_than_trusted():
    estimator = Estimator(**OBSERVED, learner="linear")
    estimator.update(bent(60_000))
    effect, health = estimator.estimate().effects[0], estimator.diagnostics().effects[0]
    assert effect.estimate - health.bias_correction > 1.4
    assert effect.ci[0] < 1 < effect.ci[1]
    assert effect.std_error == pytest.approx(np.hypot(health.sampling_error, health.bias_allowance))


@pytest.mark.parametrize("design", DESIGNS)
def test_the_true_bias_stays_inside_the_interval(design):
    with watching(DESIGNS[design]) as oracle:
        estimator = Estimator(**spec_for(10))
        estimator.update(DESIGNS[design].sample(150_000, 10, seed=1))
        effect, health = estimator.estimate().effects[0], estimator.diagnostics().effects[0]
    assert abs(oracle.bias + health.bias_correction) < 1.96 * effect.std_error - 1.1 * health.sampling_error
    assert effect.std_error < 2.5 * oracle.std_error


@pytest.mark.parametrize(
    ("learner", "n"),
    [
        (LinearRegression(), 2000),
        (SGDRegressor(), 32_000),
        (
            [
                HistGradientBoostingRegressor(max_iter=40, learning_rate=0.4, max_depth=2),
                HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3, max_depth=2),
            ],
            2000,
        ),
    ],
)
def test_scikit_learn_estimators_are_learners(learner, n, tmp_path):
    estimator = Estimator(**OBSERVED, learner=learner)
    estimator.update(confounded(n))
    assert errors_off(estimator.estimate(), 1) < 3
    assert estimator.estimate().effects[0].std_error < 0.15
    with pytest.raises(InputError, match="cannot be saved"):
        estimator.save(tmp_path / "state")


@pytest.mark.parametrize("n", [4000, 40_000])
def test_real_columns(n):
    rng = np.random.default_rng(3)
    money, gap, country = rng.lognormal(8, 1.5, n), rng.random(n) < 0.2, rng.integers(5, size=n)
    pull = (np.log(money) - 8) / 2 + gap - (country == 2)
    d = rng.random(n) < 1 / (1 + np.exp(-pull))
    table = {
        "money": money,
        "age": np.where(gap, np.nan, rng.normal(40, 10, n)),
        "country": np.array(["de", "fr", "us", "jp", "br"])[country],
        "constant": np.ones(n),
        "signed_up": 1.7e9 + 60.0 * np.arange(n),
        "absurd": np.r_[1e30, rng.normal(size=n - 1)],
    }
    y = d + 2 * pull + rng.normal(size=n)
    result = streamed(
        table | {"d": d, "y": y},
        outcomes=["y"],
        treatment="d",
        covariates=list(table),
        categorical=["country"],
    )
    assert result.status == "ready"
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 3.4 / n**0.5


@pytest.mark.parametrize("levels", [300, 100_000])
def test_a_category_with_many_levels_that_keep_arriving(levels):
    n, rng = 120_000, np.random.default_rng(0)
    shop = (rng.random(n) ** 3 * levels * np.linspace(0.5, 1, n)).astype(int)
    quality = rng.normal(size=levels)[shop]
    d = rng.random(n) < 1 / (1 + np.exp(-0.5 * quality))
    table = {
        "shop": shop.astype(str),
        "d": d,
        "y": d + quality * (0.8 if levels == 300 else 0) + rng.normal(size=n),
    }
    result = streamed(table, outcomes=["y"], treatment="d", covariates=["shop"], categorical=["shop"])
    assert errors_off(result, 1) < 3
    assert result.effects[0].std_error < 0.012


@pytest.mark.parametrize(("quiet", "n"), [(500, 3000), (25_000, 100_000)])
def test_a_covariate_that_comes_to_life(quiet, n):
    table = confounded(n)
    table["other"] = (np.arange(n) >= quiet) * 1.0
    table["y"] += table["other"]
    result = streamed(table, **OBSERVED)
    assert result.status == "ready"
    assert errors_off(result, 1) < 3


def test_one_absurd_outcome_is_pointed_out_and_spoils_no_other_row():
    table = confounded(4000)
    table["y"][7] = 4e4
    result = streamed(table, **OBSERVED)
    assert "few_events_dominate" in codes(result)
    assert result.effects[0].std_error == pytest.approx(abs(result.theta[0] - 1), rel=0.2)


def test_treatment_decided_by_a_covariate_is_unreliable():
    table = confounded(3000)
    result = streamed(table | {"d": table["x"] > 0}, **OBSERVED)
    assert (result.status, result.verdict) == ("unreliable", None)
    assert "att" not in message(result, "poor_overlap")
    assert "poor_overlap" in codes(streamed(table | {"d": table["x"] > 0}, **OBSERVED, model="att"))


def test_rare_and_unusual_treated_rows_are_offered_att():
    table, rng = confounded(40_000), np.random.default_rng(5)
    d = rng.random(40_000) < 1 / (1 + np.exp(6.4 - 2 * table["x"]))
    table |= {"d": d, "y": table["y"] - table["d"] + d}
    result = orthostream.fit(table, **OBSERVED)
    assert result.status == "unreliable"
    assert "'att'" in message(result, "poor_overlap")
    result = orthostream.fit(table, **OBSERVED, model="att")
    assert result.status == "ready"
    assert errors_off(result, 1) < 3


def test_rare_treatment_alone_is_no_problem():
    table = confounded(15_000)
    assert streamed(table | {"d": np.arange(15_000) % 100 == 0}, **OBSERVED).problems == []


@pytest.mark.parametrize("n", [22_000, 60_000])
@pytest.mark.parametrize("model", ["ate", "plm"])
def test_a_long_stream_sorted_by_treatment_is_right_or_says_so(n, model):
    table = confounded(n)
    result = streamed(part(table, np.argsort(table["d"], kind="stable")), **OBSERVED, model=model)
    assert result.status == "unreliable"
    assert "sorted_or_drifting" in codes(result)


def test_a_misspelt_covariate_is_named():
    events = [{"x ": 1.0, "othr": row, "d": row % 2, "y": row, "x": row % 7} for row in range(40)]
    result = streamed(events, **OBSERVED)
    assert result.status == "unreliable"
    assert "'other'" in message(result, "empty_covariate")


@pytest.mark.parametrize("model", ["ate", "plm"])
def test_outcomes_missing_in_one_arm_are_reported(model):
    table = confounded(2000)
    lost = np.arange(2000) % 5 == 0
    evenly = streamed(table | {"y": np.where(lost, np.nan, table["y"])}, **OBSERVED, model=model)
    assert (evenly.n, evenly.skipped, evenly.problems) == (1600, 400, [])
    unevenly = streamed(
        table | {"y": np.where(lost & (table["d"] == 1), np.nan, table["y"])}, **OBSERVED, model=model
    )
    assert "uneven_missingness" in codes(unevenly)


def test_diagnostics_show_overlap_and_balance():
    table = confounded(10_000)
    estimator = Estimator(**OBSERVED)
    estimator.update(table)
    found, treated = estimator.diagnostics(), table["d"] == 1
    assert found.balance[0].before == pytest.approx(
        table["x"][treated].mean() - table["x"][~treated].mean(), rel=0.03
    )
    assert found.balance[0].after < 0.05
    assert sum(found.overlap[1].histogram) == 10_000
    assert found.overlap[1].clipped_share < 0.001
