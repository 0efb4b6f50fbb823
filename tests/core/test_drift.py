"""A long observational stream whose world changes. The true effect is 1 unless a test says otherwise."""

import numpy as np
import pytest

from orthostream import Estimator
from orthostream.engine.reservoir import Reservoir
from tests.core.samples import codes, errors_off, message, part

SPEC = {"outcomes": ["y"], "treatment": "d", "covariates": ["a", "b", "c"]}
NEW_CONFOUNDERS = {
    "line": lambda a, b, c: b,
    "bend": lambda a, b, c: 1.5 * (np.abs(b) > 0.7) - 0.75,
    "product": lambda a, b, c: np.sign(b * c),
    "level": lambda a, b, c: 0.8,
}


def world(n, seed, confounder=lambda a, b, c: 0, effect=1):
    rng = np.random.default_rng(seed)
    a, b, c = rng.normal(size=(3, n))
    d = (rng.random(n) < 1 / (1 + np.exp(-0.8 * a - confounder(a, b, c)))).astype(int)
    return {"a": a, "b": b, "c": c, "d": d, "y": effect * d + a + confounder(a, b, c) + rng.normal(size=n)}


def long_stream(**fields):
    estimator = Estimator(**SPEC | fields)
    estimator.update(world(20_000, 0))
    return estimator


@pytest.mark.parametrize(
    ("model", "shape"), [*(("ate", shape) for shape in NEW_CONFOUNDERS), ("plm", "product"), ("att", "line")]
)
def test_new_confounding_stays_inside_the_interval_before_and_after_refits(model, shape):
    estimator = long_stream(model=model)
    for seed, count in enumerate([1_000, 8_000, 3_000, 30_000], start=1):
        estimator.update(world(count, seed, NEW_CONFOUNDERS[shape]))
        result = estimator.estimate()
        assert errors_off(result, 1) < 2.5
    assert "unlearned_confounding" in codes(result)


def test_treatment_that_comes_to_be_decided_by_a_new_confounder():
    estimator, later = long_stream(), world(9_000, 1)
    decided = later["a"] > 0
    estimator.update(later | {"d": decided, "y": later["y"] - later["d"] + 3 * decided})
    result = estimator.estimate()
    assert result.status == "unreliable"
    assert "'a' is from" in message(result, "poor_overlap")


def test_an_effect_that_changes_under_the_same_assignment_is_averaged_with_a_narrow_interval():
    estimator = long_stream()
    estimator.update(world(20_000, 1, effect=1.5))
    result = estimator.estimate()
    assert errors_off(result, 1.25) < 3
    assert (result.effects[0].std_error < 0.016, result.problems) == (True, [])


@pytest.mark.parametrize("kind", ["clusters", "rare"])
def test_chance_patterns_in_clustered_or_rare_assignment_are_no_change(kind):
    n, rng = 44_000, np.random.default_rng(0)
    size = 10 if kind == "clusters" else 1
    a, b, c = np.repeat([rng.normal(size=n // size), *rng.integers(20, size=(2, n // size))], size, axis=1)
    d = np.repeat(rng.random(n // size), size) < (0.4 if kind == "clusters" else 0.02) * (1 + np.tanh(a) / 2)
    y = d * (1 + (np.arange(n) >= 20_000)) + a + rng.normal(size=n)
    fields = {"cluster": "home", "learner": "linear"} if kind == "clusters" else {"categorical": ["b", "c"]}
    estimator = Estimator(**SPEC | fields)
    estimator.update({"a": a, "b": b, "c": c, "d": d, "y": y, "home": np.arange(n) // size})
    result = estimator.estimate()
    assert "unlearned_confounding" not in codes(result)
    assert result.effects[0].std_error < 0.1


def test_a_segment_or_a_window_that_holds_all_the_new_confounding_covers_too():
    estimator, later = Estimator(**SPEC, segments=["region"]), world(9_000, 1, NEW_CONFOUNDERS["line"])
    estimator.update(world(20_000, 0) | {"region": np.arange(20_000) % 4})
    estimator.update(later | {"region": np.zeros(9_000, int)})
    result = estimator.estimate()
    for low, high in (result.effects[0].recent.ci, result.segments[0].effects[0].ci):
        assert low < 1 < high


def test_the_wider_interval_does_not_depend_on_batches_looks_or_restarts(tmp_path):
    fields, later = (
        {"model": "cate", "modifiers": ["kind"], "categorical": ["kind"]},
        world(16_000, 1, NEW_CONFOUNDERS["line"]),
    )
    later["kind"] = np.arange(16_000) % np.where(
        np.arange(16_000) < 12_000, 2, 3
    )  # a new level, after the refit
    whole, pieces = Estimator(**SPEC | fields), Estimator(**SPEC | fields)
    for estimator in (whole, pieces):
        estimator.update(world(20_000, 0) | {"kind": np.arange(20_000) % 2})
    whole.update(later)
    for start in range(0, 16_000, 777):
        pieces.update(part(later, slice(start, start + 777)))
        pieces.estimate()
        if start == 777 * 14:
            pieces.save(tmp_path / "state")
            pieces = Estimator.load(tmp_path / "state")
    assert "unlearned_confounding" in codes(whole.estimate())
    errors = [[effect.std_error for effect in each.estimate().effects] for each in (whole, pieces)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-6)


def test_rows_spread_over_chunks_are_every_so_many_of_the_whole():
    reservoir, rows = Reservoir(), np.arange(3000.0)[:, None]
    for chunk in np.split(rows, [300, 301, 1000, 2222]):
        reservoir.append(chunk)
    assert reservoir.spread(17, 2900, 10).tolist() == rows[17:2900:289].tolist()
