"""The compiled step against solutions worked out by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orthostream
from benchmarks.model_designs import CASES
from orthostream.optim.tally import Score, Tally, Totals
from orthostream.spec import Optimizer
from tests.core.samples import EXPERIMENT, codes, errors_off, experiment, streamed

OPTIMIZERS = ["sgd", "averaged", "momentum", "adam"]


def regression(n, q, seed, scales=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(q, n)) * np.reshape(scales, (-1, 1))
    z = x + 0.5 * rng.normal(size=(q, n)) * np.reshape(scales, (-1, 1))
    b = (x / np.reshape(scales, (-1, 1))).sum(axis=0) + rng.normal(size=n)
    return z, x, b, Score((-z * b)[None, None], (z[:, None] * x)[None, None])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(q=st.integers(1, 6), seed=st.integers(0, 1000), cut=st.integers(0, 300))
def test_newton_is_the_batch_solution_in_any_units_and_batches(q, seed, cut):
    z, x, b, score = regression(300, q, seed, [1, 12, 30_000, 0.01, 1e-6, 1e7][:q])
    tally = Tally.start((1, 1, q))
    tally.step(score, np.arange(cut))
    tally.step(score, np.arange(cut, 300))
    expected = np.linalg.solve(z @ x.T, z @ b)
    assert tally.solution()[0][0, 0] == pytest.approx(expected, rel=1e-7)
    assert tally.shift[0, 0] == pytest.approx(expected, rel=0.01)  # the iterate itself, not only its polish


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_first_order_steps_follow_their_textbook_recursions(name):
    z, x, b, score = regression(900, 3, 0)
    tally, rate, decay = Tally.start((1, 1, 3)), 0.02, 0.5
    unit_totals = Totals(
        np.zeros((1, 1, 3)), np.eye(3)[None, None], np.ones((1, 1, 3)), np.ones((1, 1, 3)), 1
    )
    tally.start_walk(Optimizer(name=name, learning_rate=rate, decay=decay), np.zeros((1, 1, 3)), unit_totals)
    tally.step(score, np.arange(900))
    theta, first, second, path = np.zeros(3), 0, 0, []
    for t in range(1, 901):
        direction = z[:, t - 1] * (x[:, t - 1] @ theta - b[t - 1])
        if name == "momentum":
            direction = first = 0.9 * first + direction
        elif name == "adam":
            first, second = 0.9 * first + 0.1 * direction, 0.999 * second + 0.001 * direction**2
            direction = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        theta = theta - rate * (1 + rate * t) ** -decay * direction
        path.append(theta)
    expected = np.mean(path[250:], axis=0) if name == "averaged" else theta
    assert tally.walked()[0, 0] == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("n", [800, 30_000])
def test_the_interval_is_the_sandwich_even_far_from_the_origin(n):
    rng = np.random.default_rng(n)
    d = rng.normal(size=(2, n)) + 1e4
    y = 1e8 + d[0] - 2 * d[1] + (1 + np.abs(d[0] - 1e4)) * rng.normal(size=n)
    truth = {
        "outcome": lambda w: 1e8 - 1e4 + 0 * w["x"],
        "treatment": lambda w: 1e4 + 0 * np.array([w["x"]] * 2),
    }
    table = {"y": y, "a": d[0], "b": d[1], "x": rng.normal(size=n)}
    result = streamed(
        table, model="plm", outcomes=["y"], treatment=["a", "b"], covariates=["x"], nuisances=truth
    )
    x, b = d - 1e4, y - (1e8 - 1e4)
    theta, bread = np.linalg.solve(x @ x.T, x @ b), np.linalg.inv(x @ x.T)
    scores = x * (b - theta @ x)
    assert result.theta == pytest.approx(theta, rel=1e-9)
    errors = np.sqrt(np.diag(bread @ scores @ scores.T @ bread))
    assert [effect.std_error for effect in result.effects] == pytest.approx(errors, rel=1e-3)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("decay", [0, 0.6])
def test_each_optimizer_has_an_interval_for_its_own_estimate(name, decay):
    outcomes = [f"y{k}" for k in range(50)]  # independent noise, so each is a run of its own
    rng = np.random.default_rng(1)
    table = experiment(6000)
    table |= {name: 100 + (table["arm"] == "B") + rng.normal(size=6000) for name in outcomes}
    result = streamed(table, **EXPERIMENT | {"outcomes": outcomes}, optimizer={"name": name, "decay": decay})
    assert sum(effect.ci[0] < 1 < effect.ci[1] for effect in result.effects) >= 44
    assert result.theta != streamed(table, **EXPERIMENT | {"outcomes": outcomes}).theta
    assert np.median([effect.std_error for effect in result.effects]) < 0.2


@pytest.mark.parametrize("case", CASES)
def test_every_model_runs_with_every_first_order_optimizer(case):
    case = CASES[case]
    for name in OPTIMIZERS:
        result = orthostream.fit(
            case.table(3000, 0),
            **case.spec,
            optimizer=name,
            **({"learner": "linear"} if case.spec["covariates"] else {}),
        )
        assert result.status == "ready"
        assert errors_off(result, case.theta[0]) < 4
        assert result.effects[0].std_error < 0.6


def test_a_rate_that_diverges_is_reported_and_leaves_no_nan():
    estimator = orthostream.Estimator(**EXPERIMENT, optimizer={"name": "sgd", "learning_rate": 50})
    estimator.update(experiment(25_000, effect=1))
    result = estimator.estimate()
    assert (result.status, result.theta, result.verdict) == ("unreliable", [None], None)
    assert "diverged" in codes(result)
    tally = estimator._stream.state.estimation.overall.tally
    assert np.isfinite(tally.walk).all()
    assert np.isfinite(tally.shift).all()
