import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import orthostream
from benchmarks.model_designs import CASES
from orthostream import Estimator, InputError
from tests.core.samples import EXPERIMENT, OBSERVED, confounded, errors_off, experiment, message, streamed


def test_weights_give_the_weighted_means_and_their_sandwich_in_any_units():
    table = experiment(2000, 0.3)
    w, y, treated = np.exp(table["x"] / 2), table["y"], table["arm"] == "B"
    means = [np.average(y[rows], weights=w[rows]) for rows in (~treated, treated)]
    variance = sum(
        np.sum((w * (y - m))[rows] ** 2) / w[rows].sum() ** 2
        for rows, m in zip((~treated, treated), means, strict=True)
    )
    for unit in (1e-6, 1e6):
        effect = orthostream.fit(table | {"w": w * unit}, **EXPERIMENT, weights="w").effects[0]
        assert effect.estimate == pytest.approx(means[1] - means[0])
        assert effect.std_error == pytest.approx(variance**0.5, rel=0.01)


@pytest.mark.parametrize("fields", [{}, {"model": "plm", "gradient": "orthogonalized"}, {"model": "uplift"}])
def test_weights_undo_sampling_on_the_outcome(fields):
    table = pd.DataFrame(confounded(12_000))
    table["w"] = np.where(table.y > 1, 6.0, 1.0)
    sample = table[np.random.default_rng(1).random(len(table)) < 1 / table.w]
    assert errors_off(orthostream.fit(sample, **OBSERVED, **fields, weights="w"), 1) < 3
    assert errors_off(orthostream.fit(sample, **OBSERVED, **fields), 1) > 3


def test_bad_weights_name_their_column():
    table = confounded(200)
    with pytest.raises(InputError, match=r"row 3, column 'w'.*sampling weight"):
        orthostream.fit(table | {"w": np.r_[1, 1, -1, np.ones(197)]}, **OBSERVED, weights="w")
    with pytest.raises(InputError, match=r"column 'w'.*every weight is 0"):
        orthostream.fit(table | {"w": np.zeros(200)}, **OBSERVED, weights="w")
    with pytest.raises(InputError, match=r"column 'w'.*missing"):
        Estimator(**OBSERVED, weights="w").update({"y": 1, "d": 0, "x": 0})
    result = streamed(table | {"w": np.zeros(200)}, **OBSERVED, weights="w")
    assert (result.status, result.skipped) == ("unreliable", 200)
    assert "'w'" in message(result, "zero_weights")


def test_scores_are_the_doubly_robust_ones_in_the_tables_order():
    table = pd.DataFrame(confounded(3000), index=np.arange(3000)[::-1]).sort_values("d")
    table.iloc[5, table.columns.get_loc("y")] = np.nan
    found = orthostream.scores(table, **OBSERVED)
    assert list(found) == ["score", "propensity", "outcome:0", "outcome:1"]
    assert found.index.equals(table.index)
    assert np.flatnonzero(found.score.isna()).tolist() == [5]
    assert (found.propensity - 1 / (1 + np.exp(-table.x))).abs().mean() < 0.03
    e, m0, m1 = found.propensity, found["outcome:0"], found["outcome:1"]
    by_hand = m1 - m0 + table.d * (table.y - m1) / e - (1 - table.d) * (table.y - m0) / (1 - e)
    assert np.nanmax(np.abs(by_hand - found.score)) < 1e-9
    effect = orthostream.fit(table, **OBSERVED).effects[0]
    assert found.score.mean() == pytest.approx(effect.estimate, abs=0.5 * effect.std_error)
    assert found.score.sem() == pytest.approx(effect.std_error, rel=0.1)


@pytest.mark.parametrize(
    "kind", [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, lambda t: pa.table(t).to_pylist()]
)
def test_scores_come_back_in_the_kind_of_table_given(kind):
    table = kind(experiment(100))
    assert type(orthostream.scores(table, **EXPERIMENT)) is type(table)


@pytest.mark.parametrize("name", ["att", "ato", "plm", "late", "shift", "logistic_plm", "relative_risk"])
def test_every_models_scores_average_to_its_estimate(name):
    table, spec = CASES[name].table(1500, 0), CASES[name].spec | {"learner": "linear"}
    result, found = orthostream.fit(table, **spec), orthostream.scores(table, **spec)
    means = [column.mean() for title, column in found.items() if title.startswith("score")]
    corrections = [health.bias_correction for health in streamed_health(table, spec)]
    assert np.add(means, corrections) == pytest.approx(result.theta, abs=2e-3)


def test_scores_adjust_for_a_ramp_as_fit_does():
    rng, late = np.random.default_rng(0), np.arange(3000) >= 1500
    d = rng.random(3000) < np.where(late, 0.5, 0.1)
    table = {"t": np.arange(3000), "d": d, "y": d + 3 * late + rng.normal(size=3000)}
    rows = orthostream.scores(table, outcomes="y", treatment="d", time="t", learner="linear")
    assert rows["score"].mean() == pytest.approx(1, abs=0.15)
    assert rows["propensity"][~late].mean() == pytest.approx(0.1, abs=0.03)


def test_scores_do_not_pass_off_a_mean_as_a_quantile():
    with pytest.raises(InputError, match="quantile"):
        orthostream.scores(
            {"d": [0, 1] * 100, "y": np.arange(200)}, treatment="d", outcomes=[{"name": "y", "quantile": 0.9}]
        )


def streamed_health(table, spec):
    estimator = Estimator(**spec)
    estimator.update(table)
    return estimator.diagnostics().effects
