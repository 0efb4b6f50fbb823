import sys

import jax.numpy as jnp
import numpy as np
import pytest

import orthostream
from benchmarks.model_designs import CASES, COVARIATES, poisson_table
from orthostream import Estimator, InputError, Loss, check_model
from orthostream.conformance import ConformanceError
from tests.core.samples import OBSERVED, codes, confounded, errors_off, message, part, streamed

COUNTS = {"outcomes": ["y"], "treatment": "d", "covariates": COVARIATES}


def poisson(theta, g, z):
    log_mean = theta @ z.d + g
    return jnp.exp(log_mean) - z.y * log_mean


POISSON = Loss(poisson)


@pytest.mark.parametrize("name", CASES)
def test_every_model_conforms(name):
    case = CASES[name]
    assert check_model(case.table(32_000, 3), case.theta, **case.spec).standard_errors_off < 3.5


def test_the_checks_catch_a_score_that_is_not_orthogonal_and_a_wrong_truth():
    case = CASES["plm"]
    with pytest.raises(ConformanceError, match="not orthogonal"):
        check_model(case.table(6000, 0), case.theta, **case.spec, gradient="plain")
    with pytest.raises(ConformanceError, match="standard errors from"):
        check_model(case.table(6000, 0), [-0.5, 1.2], **case.spec)


def test_the_plain_gradient_has_an_estimate_and_no_interval():
    effect = streamed(confounded(3000), **OBSERVED, model="plm", gradient="plain").effects[0]
    assert effect.estimate == pytest.approx(1, abs=0.2)
    assert effect.ci is None
    assert "plain gradient" in effect.reason


def test_gamma_corrects_a_wrong_nuisance():
    wrong = {"g": lambda w: 2.5 * w["x"]}
    fields = OBSERVED | {"model": "plm", "nuisances": wrong}
    assert abs(streamed(confounded(8000), **fields, gradient="plain").theta[0] - 1) > 0.2
    assert errors_off(streamed(confounded(8000), **fields, gradient="orthogonalized"), 1) < 3


def test_a_users_poisson_loss_conforms_at_any_scale():
    table = poisson_table(30_000, 0)
    check_model(table, [0.3], model=POISSON, **COUNTS)
    scaled = part(table, slice(3000))
    assert errors_off(orthostream.fit(scaled | {"y": 1e4 * scaled["y"]}, model=POISSON, **COUNTS), 0.3) < 3


def test_a_users_loss_with_regressed_nuisances():
    robinson = Loss(
        lambda theta, g, z: (z.y - g[0] - theta[0] * (z.d[0] - g[1])) ** 2,
        target=lambda theta, z: jnp.array([z.y, z.d[0]]),
        terms=["slope"],
    )
    own, built_in = (
        orthostream.fit(confounded(3000), **OBSERVED, model=m).effects[0] for m in (robinson, "plm")
    )
    assert own.term == "slope"
    assert own.estimate == pytest.approx(built_in.estimate, abs=0.5 * built_in.std_error)
    assert own.std_error == pytest.approx(built_in.std_error, rel=0.2)


def test_a_loss_is_found_by_its_entry_point_and_never_by_import_path(tmp_path, monkeypatch):
    info = tmp_path / "counts-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: counts\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[orthostream.losses]\npoisson = counts:POISSON\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "counts", sys.modules[__name__])
    assert errors_off(orthostream.fit(poisson_table(2000, 1), model="poisson", **COUNTS), 0.3) < 3
    with pytest.raises(InputError, match="unknown model"):
        Estimator(model="counts:POISSON", **COUNTS)


def test_predictions_are_in_the_users_units_and_new_levels_join_late():
    case = CASES["cate"]
    table = case.table(45_000, 0)
    table = part(table, (table["region"] != "west") | (np.arange(45_000) > 35_000))
    table["w0"] = 1.7e9 + 100 * table["w0"]
    estimator = Estimator(**case.spec)
    estimator.update(table)
    result = estimator.estimate()
    assert [effect.term for effect in result.effects] == ["intercept", "w0", "region=north", "region=west"]
    assert errors_off(result, 0.005, at=1) < 3
    assert errors_off(result, -0.7, at=3) < 3
    rows = [{"w0": 1.7e9, "region": "east"}, {"w0": 1.7e9 + 200, "region": "West"}]
    for prediction, truth in zip(estimator.predict(rows), (1, 1.3), strict=True):
        assert errors_off(prediction, truth) < 3
        assert prediction.effects[0].std_error < 0.1
    with pytest.raises(InputError, match=r"row 1, column 'region'.*east, north, west"):
        estimator.predict({"w0": 0, "region": "south"})
    assert len(estimator.history().effects) == 4


@pytest.mark.parametrize("model", ["iv", "late"])
def test_a_weak_instrument_is_reported(model):
    table = confounded(4000) | {"z": np.random.default_rng(9).integers(2, size=4000)}
    result = streamed(table, **OBSERVED, model=model, instrument="z")
    assert result.status == "unreliable"
    assert "'z'" in message(result, "weak_instrument")


def test_a_negative_outcome_has_no_relative_risk():
    with pytest.raises(InputError, match=r"row \d+, column 'y'"):
        orthostream.fit(confounded(100), **OBSERVED, model="relative_risk")


@pytest.mark.parametrize(
    "fields",
    [{"model": "cate", "modifiers": ["x", "a", "b"]}, {"model": "plm", "treatment": ["d", "a", "b"]}],
)
def test_collinear_columns_are_named(fields):
    table = confounded(2000)
    a = np.random.default_rng(1).normal(size=2000)
    result = streamed(table | {"a": a, "b": 3 - 2 * a}, **OBSERVED | fields)
    assert result.status == "unreliable"
    assert "effects of 'a', 'b':" in message(result, "collinear")


@pytest.mark.parametrize("model", ["plm", "average_derivative"])
def test_a_treatment_that_the_covariates_determine_is_named(model):
    table = confounded(3000)
    result = streamed(table | {"d": 2 * table["x"] + 1}, **OBSERVED, model=model)
    assert result.status == "unreliable"
    assert "'x', determine the treatment 'd'" in message(result, "poor_overlap")


@pytest.mark.parametrize("lessons", [3000, 26_000])
def test_a_fixed_nuisance_learns_before_the_stream_and_never_after(lessons):
    estimator = Estimator(**OBSERVED, schedule="fixed")
    estimator.teach(confounded(lessons, seed=1))
    assert estimator.estimate().n == 0
    estimator.update(confounded(50_000))
    assert errors_off(estimator.estimate(), 1) < 3
    estimator.teach(confounded(500, seed=2))
    assert (estimator.estimate().n, codes(estimator.estimate())) == (50_000, {"fixed_nuisances"})
    assert {nuisance.trained_on for nuisance in estimator.diagnostics().nuisances} == {lessons}


def test_a_second_stream_feeds_only_the_nuisances():
    estimator = Estimator(**OBSERVED, schedule="separate")
    for seed in range(8):
        estimator.teach(confounded(2000, seed=100 + seed))
        estimator.update(confounded(4000, seed=seed))
    result = estimator.estimate()
    assert (result.n, result.counts["nuisance_events"], result.status) == (32_000, 16_000, "ready")
    assert errors_off(result, 1) < 3
    assert 12_000 < estimator.diagnostics().nuisances[0].trained_on <= 16_000
    assert "untrained_nuisances" in codes(streamed(confounded(500), **OBSERVED, schedule="separate"))
