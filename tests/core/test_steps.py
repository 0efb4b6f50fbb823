"""The step and its sums, against solutions worked out by hand."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orthostream
from benchmarks.model_designs import CASES
from orthostream.optim.score import Score
from orthostream.optim.sgd import Descent
from orthostream.optim.sums import ScoreSums
from orthostream.spec import Optimizer
from tests.core.samples import EXPERIMENT, codes, experiment, streamed

OPTIMIZERS = ["sgd", "averaged", "momentum", "adam"]
LOGISTIC = {"model": "logistic_plm", "outcomes": ["y"], "treatment": "d", "covariates": ["w"]}


def regression(n, q, seed, scales=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(q, n)) * np.reshape(scales, (-1, 1))
    z = x + 0.5 * rng.normal(size=(q, n)) * np.reshape(scales, (-1, 1))
    b = (x / np.reshape(scales, (-1, 1))).sum(axis=0) + rng.normal(size=n)
    return z, x, b, Score((-z * b)[None, None], (z[:, None] * x)[None, None])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def logistic(n, seed, theta=1):
    rng = np.random.default_rng(seed)
    w = rng.normal(size=n)
    d = 0.5 * w + rng.normal(size=n)
    return {"w": w, "d": d, "y": 1.0 * (rng.random(n) < sigmoid(theta * d + np.sin(w)))}


def textbook_path(name, rate, decay, theta, gradient, steps):
    """The estimate after each step, where `gradient(t, theta)` is event t's at the current θ."""
    first, second, iterates, path = 0, 0, [], []
    for t in range(1, steps + 1):
        direction = gradient(t - 1, theta)
        if name == "momentum":
            direction = first = 0.9 * first + direction
        elif name == "adam":
            first, second = 0.9 * first + 0.1 * direction, 0.999 * second + 0.001 * direction**2
            direction = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.999**t)) + 1e-8)
        theta = theta - rate * (1 + rate * t) ** -decay * direction
        iterates.append(theta)
    path, forgotten = np.array(iterates), round(5 / rate)
    if name == "averaged":
        path[forgotten:] = (path[forgotten:].cumsum(axis=0).T / np.arange(1, steps - forgotten + 1)).T
    return path


@settings(max_examples=30, deadline=None, derandomize=True)
@given(q=st.integers(1, 6), seed=st.integers(0, 1000), cut=st.integers(0, 300))
def test_newton_is_the_batch_solution_in_any_units_and_batches(q, seed, cut):
    z, x, b, score = regression(300, q, seed, [1, 12, 30_000, 0.01, 1e-6, 1e7][:q])
    sums = ScoreSums.start((1, 1, q))
    sums.add(score, np.arange(cut))
    sums.add(score, np.arange(cut, 300))
    assert sums.solution().shift[0, 0] == pytest.approx(np.linalg.solve(z @ x.T, z @ b), rel=1e-7)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_first_order_steps_follow_their_textbook_recursions(name):
    z, x, b, score = regression(900, 3, 0)
    optimizer, zero = Optimizer(name=name, learning_rate=0.02, decay=0.5), np.zeros((1, 1, 3))
    descent = Descent.start(zero, ScoreSums.start(zero.shape))
    descent.step_linear(optimizer, score, zero)
    path = textbook_path(
        name, 0.02, 0.5, np.zeros(3), lambda t, theta: z[:, t] * (x[:, t] @ theta - b[t]), 900
    )
    assert descent.estimate(optimizer)[0, 0] == pytest.approx(path[-1], rel=1e-9)


@pytest.mark.parametrize(("name", "rate"), [*zip(OPTIMIZERS, [0.01, 0.01, 0.001, 0.004], strict=True)])
def test_a_nonlinear_loss_under_drift_takes_the_path_of_the_papers_loop(name, rate):
    """The nuisances are given, so that the loop can use the same ones. The effect moves from 1 to 3."""
    nuisances = {"g": lambda w: np.sin(w["w"]), "gamma": lambda w: 0.5 * w["w"]}
    optimizer = {"name": name, "learning_rate": rate}
    estimator = orthostream.Estimator(**LOGISTIC, optimizer=optimizer, nuisances=nuisances, schedule="fixed")
    estimator.teach(logistic(20_000, 0))
    estimator.estimate()
    descent = estimator._stream.state.estimation.descent
    start, gain, unit = (float(array.ravel()[0]) for array in (descent.theta, descent.gain, descent.unit))
    table, seen = logistic(6_000, 1, theta=np.repeat([1, 3], [1_000, 5_000])), []
    for end in range(250, 6_001, 250):
        estimator.update({column: values[end - 250 : end] for column, values in table.items()})
        seen.append(estimator.estimate().theta[0])
    w, d, y = table.values()

    def gradient(t, standardised):
        return gain * (d[t] - 0.5 * w[t]) * (sigmoid(unit * standardised * d[t] + np.sin(w[t])) - y[t])

    path = unit * textbook_path(name, rate, 0, start / unit, gradient, 6_000)
    assert seen == pytest.approx(path[249::250], abs=0.005)
    assert path[-1] > 2


def test_newton_solves_a_long_nonlinear_stream_whose_effect_has_moved():
    nuisances = {"g": lambda w: np.sin(w["w"]), "gamma": lambda w: 0.5 * w["w"]}
    estimator = orthostream.Estimator(**LOGISTIC, nuisances=nuisances, schedule="fixed")
    estimator.teach(logistic(20_000, 0))
    table = logistic(8_000, 1, theta=3)
    estimator.update(table)
    w, d, y = table.values()
    grid = np.linspace(2.5, 3.5, 501)
    solution = grid[np.argmin([abs((d - 0.5 * w) @ (sigmoid(t * d + np.sin(w)) - y)) for t in grid])]
    assert estimator.estimate().theta[0] == pytest.approx(solution, abs=0.003)


@pytest.mark.parametrize("taught", [19_995, 19_950, 20_000, 29_998])
def test_where_taught_rows_end_does_not_matter(taught):
    estimates = []
    for optimizer in ("newton", "averaged"):
        estimator = orthostream.Estimator(**LOGISTIC, schedule="fixed", learner="linear", optimizer=optimizer)
        estimator.teach(logistic(taught, 11))
        estimator.update(logistic(5_000, 1))
        result = estimator.estimate()
        assert (result.status, result.theta[0]) == ("ready", pytest.approx(1, abs=0.15))
        estimates.append(result.theta[0])
    assert estimates[0] != estimates[1]


def test_an_optimizer_that_is_far_from_the_solution_gets_no_interval():
    result = streamed(logistic(2_000, 0), **LOGISTIC, optimizer={"name": "sgd", "learning_rate": 200})
    assert (result.status, result.effects[0].cs) == ("unreliable", None)


def test_a_level_that_comes_late_and_far_from_the_rest_leaves_their_errors_alone():
    table = experiment(26_000, effect=1)
    late = (np.arange(26_000) > 21_000) & (np.arange(26_000) % 5 == 0)
    errors = []
    for effect in (0, 1_000):
        shifted = table | {"y": table["y"] + effect * late * np.where(table["arm"] == "B", 1, -1) * 0.5}
        spec = EXPERIMENT | {"model": "cate", "loss": "r", "modifiers": ["kind"], "categorical": ["kind"]}
        errors.append(streamed(shifted | {"kind": late * 1}, **spec).effects[0].std_error)
    assert errors[1] == pytest.approx(errors[0], rel=0.02)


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
    # At a constant rate η, SGD's iterates have a variance of η/2 in units of one event's, which is 4 here.
    assert np.sqrt(np.mean((np.array(result.theta) - 1) ** 2)) < 1.3 * np.sqrt(4 * 0.01 / 2)


@pytest.mark.parametrize("case", CASES)
def test_every_model_runs_with_every_first_order_optimizer(case):
    """Newton's standard error is the measure, since an optimizer's own includes its distance from Newton."""
    case, rows = CASES[case], 3000
    table, spec = case.table(rows, 0), case.spec | ({"learner": "linear"} if case.spec["covariates"] else {})
    newton = orthostream.fit(table, **spec).effects[0]
    for name in OPTIMIZERS:
        result = orthostream.fit(table, **spec, optimizer=name)
        wander = 1 if name == "averaged" else np.sqrt(rows * 0.01 / 2)
        assert result.status == "ready"
        assert 0 < abs(result.theta[0] - newton.estimate) < 3 * wander * newton.std_error


def test_a_rate_that_diverges_is_reported_and_leaves_no_nan():
    estimator = orthostream.Estimator(**EXPERIMENT, optimizer={"name": "sgd", "learning_rate": 50})
    estimator.update(experiment(25_000, effect=1))
    result = estimator.estimate()
    assert (result.status, result.theta, result.verdict) == ("unreliable", [None], None)
    assert "diverged" in codes(result)
    assert np.isfinite(estimator._stream.state.estimation.descent.theta).all()
