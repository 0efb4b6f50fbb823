"""Data that would fool a plain sandwich: the interval must hold, or be withheld."""

import numpy as np
import pytest

from orthostream import Estimator
from tests.core.samples import (
    EVEN,
    EXPERIMENT,
    OBSERVED,
    codes,
    confounded,
    errors_off,
    message,
    part,
    streamed,
)

RUNS = [f"y{k}" for k in range(50)]  # independent outcomes, so each is a run of its own


def misses(result):
    return sum(not effect.cs[0] < 0 < effect.cs[1] for effect in result.effects if effect.cs)


@pytest.mark.parametrize("shares", [(0.01, 0.5), (0.5, 0.99)], ids=["canary", "holdback"])
def test_a_lopsided_phase_without_conversions_raises_no_false_alarm(shares):
    rng = np.random.default_rng(0)
    estimator = Estimator(**EXPERIMENT | {"outcomes": RUNS})
    for share in shares:
        estimator.set_allocation({"A": 1 - share, "B": share})
        arm = np.where(rng.random(10_000) < share, "B", "A")
        estimator.update({name: rng.random(10_000) < 0.01 for name in RUNS} | {"arm": arm})
    result = estimator.estimate()
    assert sum(effect.cs is not None for effect in result.effects) > 45
    assert misses(result) <= 1


def test_an_arm_that_starts_late_is_judged_on_the_controls_beside_it():
    rng = np.random.default_rng(0)
    estimator = Estimator(**EXPERIMENT | {"allocation": EVEN | {"C": 0}})
    estimator.update({"arm": rng.choice(["A", "B"], 12_000), "y": rng.random(12_000) < 0.01})
    estimator.set_allocation({"A": 0.02, "C": 0.98})
    estimator.update({"arm": rng.choice(["A", "C"], 5000, p=[0.02, 0.98]), "y": rng.random(5000) < 0.01})
    assert [effect.cs is None for effect in estimator.estimate().effects] == [False, True]


def test_a_confounder_that_comes_to_life_between_refits_widens_the_interval():
    table, rng = confounded(29_000), np.random.default_rng(1)
    table["other"][:20_000] = 0
    d = rng.random(29_000) < 1 / (1 + np.exp(-table["other"]))
    result = streamed(table | {"d": d, "y": d + table["other"] + rng.normal(size=29_000)}, **OBSERVED)
    assert result.effects[0].ci[0] < 1 < result.effects[0].ci[1]
    assert codes(result) == {"unlearned_confounding"}


@pytest.mark.parametrize("early_rows", [0, 1, 10])
def test_a_level_that_grows_late_gets_its_true_risk_ratio(early_rows):
    rng, n = np.random.default_rng(early_rows), 70_000
    late, d = (rng.random(n) < 0.3) & (np.arange(n) > 31_000), rng.integers(2, size=n)
    late[rng.integers(30_000 if early_rows > 1 else 20_000, size=early_rows)] = True
    table = {"kind": np.where(late, "late", "first"), "d": d, "y": rng.random(n) < 0.05 * 8.0 ** (d * late)}
    fields = {"modifiers": ["kind"], "categorical": ["kind"], "allocation": {0: 0.5, 1: 0.5}}
    estimator = Estimator(model="relative_risk", outcomes=["y"], treatment="d", **fields)
    estimator.update(part(table, slice(44_000)))
    effect = estimator.estimate().effects[1]
    assert effect.cs is None or effect.cs[0] < np.log(8) < effect.cs[1]
    estimator.update(part(table, slice(44_000, None)))
    result = estimator.estimate()
    assert result.status == "ready"
    assert errors_off(result, np.log(8), at=1) < 3
    assert result.effects[1].std_error < 0.15


@pytest.mark.parametrize(
    ("fields", "column"), [({"model": "plm"}, "d"), ({"model": "cate", "modifiers": ["x"]}, "x")]
)
def test_one_absurd_treatment_or_modifier_is_named(fields, column):
    table = confounded(2000)
    result = streamed(table | {column: np.r_[99_999, table[column][1:]]}, **OBSERVED, **fields)
    assert (result.status, result.effects[-1].cs) == ("unreliable", None)
    assert repr(column) in message(result, "few_events_dominate")


def test_an_absurd_dose_does_not_break_the_average_derivative():
    rng = np.random.default_rng(0)
    x, other, noise = rng.normal(size=(3, 2000))
    d = x + rng.normal(size=2000)
    table = {"x": x, "other": other, "d": np.r_[1e40, d[1:]], "y": d + x + noise}
    assert errors_off(streamed(table, **OBSERVED, model="average_derivative"), 1) < 3


@pytest.mark.parametrize("optimizer", ["newton", "sgd"])
def test_a_rare_level_waits_for_its_own_events(optimizer):
    table = confounded(6000) | {"kind": np.where(np.arange(6000) % 400 == 7, "rare", "common")}
    estimator = Estimator(
        **OBSERVED, model="cate", modifiers=["kind"], categorical=["kind"], optimizer=optimizer
    )
    estimator.update(table)
    result = estimator.estimate()
    assert (result.status, [effect.cs is None for effect in result.effects]) == ("ready", [False, True])
    predictions = estimator.predict([{"kind": "common"}, {"kind": "rare"}])
    assert [prediction.effects[0].cs is None for prediction in predictions] == [False, True]


def test_a_level_that_a_stopped_arm_never_met_is_null_alone():
    rng = np.random.default_rng(0)
    fields = {"allocation": dict.fromkeys("ABC", 1 / 3), "modifiers": ["kind"], "categorical": ["kind"]}
    estimator = Estimator(**EXPERIMENT | fields, model="cate")
    for arms, kinds in (("ABC", ["a"]), ("AB", ["a", "b"])):
        estimator.set_allocation(dict.fromkeys(arms, 1 / len(arms)))
        estimator.update(
            {"arm": rng.choice(list(arms), 900), "kind": rng.choice(kinds, 900), "y": rng.normal(size=900)}
        )
    result = estimator.estimate()
    assert (result.status, [value is None for value in result.theta]) == (
        "ready",
        [False, False, False, True],
    )


def test_a_rare_numeric_treatment_needs_outcomes_of_its_own_but_is_no_fault():
    table = confounded(25_000)
    table["d"] = np.arange(25_000) % 600 == 0
    assert streamed(table, **OBSERVED, model="plm").problems == []
    rare = part(table, slice(5000)) | {"y": table["x"][:5000] > 2.3, "d": np.arange(5000) % 100 == 0}
    assert streamed(rare, **OBSERVED, model="plm").effects[0].cs is None


def test_clusters_of_very_unequal_size_are_allowed_for():
    rng, sizes = np.random.default_rng(0), 1 / np.arange(1, 201)
    shown = missed = 0
    for _ in range(8):
        cluster = rng.choice(200, 8000, p=sizes / sizes.sum())
        table = {name: rng.normal(size=200)[cluster] + rng.normal(size=8000) for name in RUNS}
        table |= {"arm": rng.choice(["A", "B"], 200)[cluster], "c": cluster}
        intervals = [
            e.ci for e in streamed(table, **EXPERIMENT | {"outcomes": RUNS}, cluster="c").effects if e.ci
        ]
        shown, missed = shown + len(intervals), missed + sum(not low < 0 < high for low, high in intervals)
    assert shown >= 100
    assert missed / shown < 0.09


def test_an_instrument_is_as_weak_as_its_clusters_make_it():
    rng, cluster = np.random.default_rng(3), np.arange(3000) // 50
    z, hidden = 60**0.5 * np.linalg.qr(rng.normal(size=(60, 2)))[0].T[:, cluster]  # exactly uncorrelated
    table = {"c": cluster, "z": z + 0.15 * hidden, "d": hidden + rng.normal(size=3000), "y": hidden}
    spec = {"model": "iv", "outcomes": ["y"], "treatment": "d", "instrument": "z"}
    assert "weak_instrument" not in codes(streamed(table, **spec))
    assert "weak_instrument" in codes(streamed(table, **spec, cluster="c"))


def test_a_cluster_keeps_the_allocation_that_assigned_it():
    """Old clusters, which differ from new ones, could never have had the arm that was added."""
    rng = np.random.default_rng(0)
    estimator = Estimator(**EXPERIMENT | {"allocation": EVEN | {"C": 0}}, cluster="c")
    arms = np.r_[rng.choice(["A", "B"], 600), rng.choice(["A", "B", "C"], 600)]
    for clusters in (600, 1200):
        cluster = np.arange(6000) % clusters
        estimator.update({"c": cluster, "arm": arms[cluster], "y": (cluster < 600) + rng.normal(size=6000)})
        estimator.set_allocation(dict.fromkeys("ABC", 1 / 3))
    assert errors_off(estimator.estimate(), 0, at=1) < 3


def test_checks_run_as_soon_as_intervals_could_appear():
    table = confounded(95)
    assert streamed(table | {"d": table["x"] > 0}, **OBSERVED).status == "unreliable"


def test_a_determined_treatment_is_found_with_several_outcomes():
    table = confounded(2000)
    table |= {"d": table["x"], "a": table["y"] > 1, "b": table["y"] > 2}
    assert "poor_overlap" in codes(
        streamed(table, **OBSERVED | {"outcomes": ["a", "b"]}, model="logistic_plm")
    )


def test_a_tiny_propensity_explains_an_absent_arm():
    table = {"arm": np.full(1700, "A"), "p": np.full(1700, 0.999), "y": np.arange(1700.0)}
    fields = EXPERIMENT | {"allocation": None, "arms": ["A", "B"], "propensity": "p"}
    assert "sample_ratio_mismatch" not in codes(streamed(table, **fields))
    assert "sample_ratio_mismatch" in codes(streamed(table | {"p": np.full(1700, 0.5)}, **fields))
