"""Confounding along a weighted sum of covariates, and what is allowed for when a boundary can only be blurred."""

import numpy as np
import pytest

import orthostream
from benchmarks.designs import DESIGNS, spec_for
from orthostream import Estimator
from orthostream.engine.refits.indexes import with_indexes_turned
from orthostream.learners.elimination import eliminate
from orthostream.learners.pursuit import Offer, find_index
from orthostream.learners.sample import Sample
from orthostream.learners.sharpening import REACH, turn
from orthostream.learners.terms import as_array, evaluate
from tests.core.samples import errors_off
from tests.core.test_confounding import DAY, SPEC, confounded_by

N = 4000
CONFOUNDERS = {
    "a score past a bar": lambda x: x[0] - 0.7 * x[1] + 0.5 * x[2] + 0.8 * x[3] > 0.3,
    "amounts past a bar": lambda x: np.exp(x[5:]).sum(axis=0) > 4,
    "close to each other": lambda x: np.abs(x[0] - x[1]) < 0.6,
    "a product of three": lambda x: np.tanh(x[0] * x[1] * x[2]),
}


def table_of(confounder, n=N, seed=0):
    x = np.random.default_rng(seed).normal(size=(8, n))
    columns = {f"x{at}": np.exp(column) if at >= 5 else column for at, column in enumerate(x)}
    spec = SPEC | {"covariates": list(columns), "model": "plm"}
    return confounded_by(columns, 1.0 * confounder(x), "plm"), spec


def off_the_ideal(result, table, confounder, seed=0):
    """In the standard errors of least squares that is given the confounder."""
    n = len(table["y"])
    design = np.c_[table["d"], confounder(np.random.default_rng(seed).normal(size=(8, n))), np.ones(n)]
    return abs(result.theta[0] - np.linalg.lstsq(design, table["y"], rcond=None)[0][0]) * n**0.5


@pytest.mark.parametrize("name", CONFOUNDERS)
def test_the_estimate_is_close_to_one_that_knows_the_confounder(name):
    table, spec = table_of(CONFOUNDERS[name])
    result = orthostream.fit(table, **spec)
    assert result.status == "ready"
    assert off_the_ideal(result, table, CONFOUNDERS[name]) < 1.5
    assert result.effects[0].std_error < 1.7 / N**0.5


def test_an_index_is_saved_and_is_no_covariate_of_its_own(tmp_path):
    table, spec = table_of(CONFOUNDERS["a score past a bar"], 24_000)
    first, rest = (
        {name: column[part] for name, column in table.items()}
        for part in np.split(np.arange(24_000), [21_000])
    )
    estimator = Estimator(**spec)
    estimator.update(first)
    estimator.save(tmp_path / "saved")
    loaded = Estimator.load(tmp_path / "saved")
    for each in (estimator, loaded):
        each.update(rest)
    result = loaded.estimate()
    assert result.theta == estimator.estimate().theta
    assert off_the_ideal(result, table, CONFOUNDERS["a score past a bar"]) < 1.5
    before = {each.covariate: each.before for each in loaded.diagnostics().balance}
    for name in spec["covariates"][:5]:
        assert before[name] == pytest.approx(abs(np.corrcoef(table[name], table["d"])[0, 1]), abs=0.02)


def test_the_time_between_two_dates_is_seen():
    rng = np.random.default_rng(0)
    ordered, tenure = rng.integers(19_000, 20_000, N), rng.integers(1000, size=N)
    columns = {"ordered": ordered * float(DAY), "joined": (ordered - tenure) * float(DAY)}
    table = confounded_by(columns, 1.0 * (tenure % 365 > 300), "plm")
    result = orthostream.fit(table, **SPEC, covariates=list(columns), model="plm")
    assert errors_off(result, 1) < 2.5
    assert result.effects[0].std_error < 1.6 / N**0.5


def test_the_interval_widens_where_a_boundary_can_only_be_blurred():
    def nearest_branch(x):
        rng = np.random.default_rng(3)
        return rng.normal(size=6)[((x[:3] - rng.normal(size=(6, 3, 1))) ** 2).sum(axis=1).argmin(axis=0)]

    table, spec = table_of(nearest_branch, 7000)
    assert errors_off(orthostream.fit(table, **spec), 1) < 2.5


@pytest.mark.parametrize("signal", [0, 1])
def test_pursuit_finds_the_direction_and_nothing_in_noise(signal):
    offer, direction = Offer(np.ones(10, bool), {}), np.array([0.6, 0, -0.8, *[0] * 7])
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(10, 2000)).astype(np.float32)
        y = signal * (direction @ x > 0.5) + rng.standard_t(4, 2000) * np.exp(0.3 * x[1]) / 2
        index = find_index(Sample.plain(x, (y - y.mean())[None], np.ones(2000)), [], np.zeros(0), offer, [])
        assert (index is not None) == signal
        if index:
            found = direction[[term[0].feature for term in index.terms]] @ index.weights
            assert abs(found) / np.linalg.norm(index.weights) > 0.995


def test_elimination_leaves_the_least_squares_fit_on_the_columns_that_matter():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 6)) + rng.normal(size=(500, 1))
    y = x[:, [1, 4]].sum(axis=1, keepdims=True) + rng.normal(size=(500, 1))
    inverse = np.linalg.inv(x.T @ x)
    coefficients = inverse @ x.T @ y
    margins = eliminate(coefficients, inverse, np.ones((6, 1)), np.r_[-np.inf, [12.0] * 5], 6)
    kept = np.flatnonzero(~np.isnan(margins))
    assert kept.tolist() == [0, 1, 4]
    assert coefficients[kept] == pytest.approx(np.linalg.lstsq(x[:, kept], y, rcond=None)[0])
    assert not np.delete(coefficients, kept).any()


@pytest.mark.parametrize("model", ["ato", "logistic_plm"])
def test_balance_is_judged_under_the_weights_that_the_model_uses(model):
    rng = np.random.default_rng(0)
    w = rng.normal(size=N)
    d = rng.random(N) < 1 / (1 + np.exp(-3 * w)) if model == "ato" else w + rng.normal(size=N)
    y = rng.random(N) < 1 / (1 + np.exp(2 - d - w))
    estimator = Estimator(**SPEC, covariates=["w"], model=model, learner="linear")
    estimator.update({"w": w, "d": d, "y": y})
    balance = estimator.diagnostics().balance[0]
    assert balance.before > 0.5
    assert balance.after < 0.06


def test_an_outcome_that_was_constant_in_training_stops_no_refit():
    n, rng = 68_000, np.random.default_rng(0)
    x, z = rng.normal(size=(2, n))
    table = confounded_by({"x": x, "z": z}, x, "ate") | {"refund": (np.arange(n) > 55_000) * rng.random(n)}
    estimator = Estimator(outcomes=["y", "refund"], treatment="d", covariates=["x", "z"])
    estimator.update(table)
    assert estimator.estimate().theta == pytest.approx([1, 0], abs=0.05)


def test_a_span_neither_hides_a_confounding_date_nor_blames_the_other():
    rng = np.random.default_rng(0)
    dates = dict(zip(["joined", "renewed"], rng.integers(19_000, 20_000, (2, N)) * float(DAY), strict=True))
    estimator = Estimator(**SPEC, covariates=list(dates), model="plm")
    estimator.update(confounded_by(dates, dates["joined"], "plm"))
    diagnostics = estimator.diagnostics()
    assert [each.before > 0.1 for each in diagnostics.balance] == [True, False]
    strongest = diagnostics.effects[0].confounders[0]
    assert (strongest.covariate, strongest.outcome_share > 0.5) == ("joined", True)


@pytest.mark.parametrize("stand_in", ["1970-01-01", "9999-12-31"])
def test_stand_ins_for_missing_dates_do_not_hide_the_calendar(stand_in):
    rng = np.random.default_rng(0)
    days = np.datetime64("2024-01-01") + rng.integers(600, size=N)
    days[rng.random(N) < 0.2] = stand_in
    weekend = ~np.is_busday(days) & (days != np.datetime64(stand_in))
    table = confounded_by({"at": days.astype("M8[s]").astype(float)}, 1.0 * weekend, "plm")
    assert orthostream.fit(table, **SPEC, covariates=["at"], model="plm").theta[0] == pytest.approx(
        1, abs=0.05
    )


def test_rows_past_a_bar_that_were_all_treated_are_named():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(5, N))
    past = x[:3].sum(axis=0) > 2.4
    columns, d = {f"x{at}": column for at, column in enumerate(x)}, past | (rng.random(N) < 0.4)
    table = columns | {"d": d, "y": d + 3 * past + rng.normal(size=N)}
    result = orthostream.fit(table, **SPEC, covariates=list(columns))
    assert "a combination of 'x0', 'x1'" in " ".join(problem.message for problem in result.problems)


def test_a_weekend_that_happens_to_be_all_treated_is_no_lack_of_overlap():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        day = rng.integers(19_000, 19_300, N)
        d = rng.random(N) < np.where((day + 3) % 7 > 4, 0.8, 0.2)
        table = {"at": day * float(DAY), "d": d, "y": d + rng.normal(size=N)}
        assert not orthostream.fit(table, **SPEC, covariates=["at"]).problems


def test_pursuit_follows_a_jump_that_holds_along_only_part_of_its_line():
    sides = np.array([[0.6, 0.8], [0.96, -0.28]])
    angles = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(5, 10_000)).astype(np.float32)
        y = (sides @ x[:2] > -0.3).all(axis=0) + rng.normal(size=10_000) / 2
        sample = Sample.plain(x, (y - y.mean())[None], np.ones(10_000))
        index = find_index(sample, [], np.zeros(0), Offer(np.ones(5, bool), {}), [])
        found = index.weights @ evaluate(as_array(index.terms), x)
        angles.append(np.arccos(np.abs(np.corrcoef(found, sides @ x[:2])[0, 1:]).max()))
    assert np.median(angles) < 0.01


def test_a_bent_edge_is_straightened_though_its_jump_holds_along_only_part_of_it():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 50_000))
    coordinates, weights = np.array([a, b, a * b]), np.array([1, -0.57, 0.12])
    distances = weights @ coordinates - 0.3
    near = np.abs(distances) < REACH
    gains = np.where(a - 0.5 * b > 0.3, 1, -1) * (b > 0.3)
    change = turn(coordinates[:, near], distances[near], gains[near] * 2.0)
    before, after = (
        np.sum(each * gains < 0) for each in (distances, distances + change[0] + change[1:] @ coordinates)
    )
    assert after < before / 10


def test_a_long_stream_turns_an_index_that_started_askew(monkeypatch):
    def askew(*arguments):
        index = find_index(*arguments)
        return index and index._replace(weights=index.weights * np.r_[1.04, np.ones(len(index.weights) - 1)])

    monkeypatch.setattr("orthostream.engine.refits.indexes.find_index", askew)
    confounder = CONFOUNDERS["a score past a bar"]
    table, spec = table_of(lambda x: 2 * confounder(x), 300_000)
    estimator = Estimator(**spec)
    estimator.update(table)
    assert off_the_ideal(estimator.estimate(), table, confounder) < 1.5


def test_steps_that_stand_in_for_a_curve_do_not_lead_its_index_astray(monkeypatch):
    weights = []

    def watched(*arguments):
        encoder = with_indexes_turned(*arguments)
        weights.extend(each[1].ravel()[1:] for each in encoder.indexes.values())
        return encoder

    monkeypatch.setattr("orthostream.engine.refits.long.with_indexes_turned", watched)
    estimator = Estimator(**spec_for(20))
    for seed in range(10**14, 10**14 + 3):
        estimator.update(DESIGNS["softplus"].sample(100_000, seed=seed))
    assert np.abs(np.array(weights) - 3**-0.5).max() < 0.03
