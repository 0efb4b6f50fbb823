"""Packaging and units do not matter, no row is scored by a model that saw it, and saved state opens."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import BaseEstimator, RegressorMixin

import orthostream
from orthostream import Estimator, InputError
from tests.core.samples import EXPERIMENT, OBSERVED, confounded, errors_off, experiment, part, streamed

LONG = confounded(33_000) | {"group": np.arange(33_000) * 7919 % 900}


@pytest.mark.parametrize(
    "fields",
    [{}, {"model": "plm", "gradient": "orthogonalized", "optimizer": "averaged"}, {"cluster": "group"}],
    ids=["ate", "osgd", "clusters"],
)
def test_the_estimate_does_not_depend_on_batches_looks_or_restarts(fields, tmp_path):
    whole = streamed(LONG, **OBSERVED, **fields).effects[0]

    @settings(max_examples=2, deadline=None, derandomize=True)
    @given(cuts=st.lists(st.integers(1, 32_999), min_size=3, max_size=3, unique=True))
    def check(cuts):
        estimator = Estimator(**OBSERVED, **fields)
        for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), 33_000], strict=True):
            for row in range(start, min(start + 3, stop)):
                estimator.update({name: column[row].item() for name, column in LONG.items()})
            estimator.update(part(LONG, slice(start + 3, stop)))
            estimator.estimate()
            estimator.save(tmp_path / "state")
            estimator = Estimator.load(tmp_path / "state")
        pieces = estimator.estimate().effects[0]
        assert pieces.estimate == pytest.approx(whole.estimate, abs=1e-6 * whole.std_error)
        assert pieces.std_error == pytest.approx(whole.std_error, rel=1e-6)

    check()


@pytest.mark.parametrize("model", ["ate", "plm"])
@pytest.mark.parametrize("n", [1500, 33_000])
def test_units_and_origins_do_not_matter(model, n):
    table = part(LONG, slice(n))
    before = orthostream.fit(table, **OBSERVED, model=model).effects[0]
    moved = {"x": 1.7e9 + 3600 * table["x"], "other": 1e-9 * table["other"], "y": 1e6 + 1e3 * table["y"]}
    after = orthostream.fit(table | moved, **OBSERVED, model=model).effects[0]
    assert after.estimate / 1e3 == pytest.approx(before.estimate, abs=0.2 * before.std_error)


@pytest.mark.parametrize("n", [3000, 33_000])
def test_a_finished_table_may_be_sorted(n):
    table = part(LONG, slice(n))
    result = orthostream.fit(part(table, np.argsort(table["d"] * 100 + table["y"])), **OBSERVED)
    assert result.status == "ready"
    assert errors_off(result, 1) < 3


class Telltale(RegressorMixin, BaseEstimator):
    """Predicts an absurd value wherever the last feature is one that it was trained on."""

    def fit(self, x, y):
        self.seen_, self.mean_ = x[:, -1], y.mean()
        return self

    def predict(self, x):
        return self.mean_ + 1e4 * np.isin(x[:, -1], self.seen_)


@pytest.mark.parametrize(("n", "cluster"), [(2000, None), (50_000, None), (50_000, "x")])
def test_no_row_is_scored_by_a_model_that_saw_it_or_its_cluster(n, cluster):
    table = experiment(n)
    table["x"] = np.random.default_rng(0).permutation(n) % (500 if cluster else n)
    fields = EXPERIMENT | {"covariates": ["x"], "learner": Telltale()}
    assert streamed(table, **fields, cluster=cluster).effects[0].std_error < 0.1
    if cluster:  # the trap does spring when the repeats are not declared
        assert streamed(table, **fields).effects[0].std_error > 10


def test_bad_input_changes_nothing():
    estimator = Estimator(**EXPERIMENT)
    estimator.update(experiment(100))
    before = estimator.estimate().to_dict()
    for bad in ([{"arm": "A", "y": 1}, {"arm": "C", "y": 1}], {"arm": "A", "y": float("inf")}, {"x": 1}):
        with pytest.raises(InputError, match="row"):
            estimator.update(bad)
    assert (estimator.estimate().n, estimator.estimate().theta) == (before["n"], before["theta"])


def test_memory_is_bounded_by_the_reservoir(tmp_path):
    estimator = Estimator(**EXPERIMENT)
    for seed in range(10):
        estimator.update(experiment(100_000, seed=seed))
    estimator.save(tmp_path / "state")
    assert (tmp_path / "state").stat().st_size < 65_000 * 4 * 8 + 100_000
    assert len(estimator.history().n) < 500


def test_a_saved_stream_can_step_before_anything_has_been_compiled(tmp_path):
    estimator = Estimator(**EXPERIMENT)
    estimator.update(experiment(200))
    estimator.save(tmp_path / "state")
    row = {name: np.asarray(column)[0].item() for name, column in experiment(1).items()}
    program = f"import orthostream; orthostream.Estimator.load('state').update({row!r})"
    cold = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    ran = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=cold, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
