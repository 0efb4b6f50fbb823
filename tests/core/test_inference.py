import numpy as np
import pytest

from orthostream.experiment.sample_ratio import SampleRatioTest
from orthostream.inference.confidence_sequence import Boundary
from tests.core.samples import EXPERIMENT, codes, experiment, streamed


def test_the_sequence_has_its_published_multiplier_and_is_tightest_where_planned():
    assert Boundary(0.05, 5000, 5000).sequence == pytest.approx(3.035, abs=1e-3)
    assert Boundary(0.05, 5000, 4000).sequence > Boundary(0.05, 5000, 5000).sequence
    assert Boundary(0.05, 5000, 6000).sequence > Boundary(0.05, 5000, 5000).sequence


def test_the_p_value_reaches_alpha_just_where_the_sequence_leaves_zero():
    boundary = Boundary(0.01, 700, 12_345, family=8)
    assert boundary.p_values(np.array(boundary.sequence))[0] == pytest.approx(0.01)
    assert boundary.p_values(np.array(boundary.adjusted))[1] == pytest.approx(0.01)


def test_the_size_needed_gives_its_power():
    size = Boundary(0.05, 5000, 1000).size_to_detect(np.array([1.0]))[0]
    assert (size / 1000) ** 0.5 - Boundary(0.05, 5000, round(size)).sequence == pytest.approx(
        0.8416, abs=0.01
    )


@pytest.mark.parametrize(("counts", "log_odds"), [((5200, 4800), 5.6136), ((100, 0), 25.959)])
def test_sample_ratio_odds(counts, log_odds):
    test = SampleRatioTest.start(2)
    test.add(np.repeat([0, 1], counts), np.zeros(sum(counts), int))
    assert test.log_odds(np.array([[0.5, 0.5]])) == pytest.approx(log_odds, abs=1e-3)


def test_one_event_in_each_arm_has_no_interval():
    result = streamed([{"arm": "A", "y": 1}, {"arm": "B", "y": 3}], **EXPERIMENT)
    effect = result.effects[0]
    assert (effect.estimate, effect.std_error, effect.ci, effect.cs, effect.p_value) == (
        2,
        None,
        None,
        None,
        None,
    )
    assert (result.status, codes(result)) == ("warming_up", {"too_few_events"})


@pytest.mark.parametrize("covariates", [[], ["x"]])
def test_an_arm_without_events_has_no_estimate(covariates):
    assert streamed(
        experiment(100, share=0),
        **EXPERIMENT | {"allocation": None, "arms": ["A", "B"]},
        covariates=covariates,
    ).theta == [None]


@pytest.mark.parametrize("covariates", [[], ["x"]])
def test_outcomes_that_are_all_zero_have_no_interval(covariates):
    result = streamed(experiment(200) | {"y": np.zeros(200)}, **EXPERIMENT, covariates=covariates)
    assert result.effects[0].ci is None
    assert codes(result) == {"no_variation"}


@pytest.mark.parametrize(("purchases", "shown"), [(20, False), (30, True)])
def test_intervals_wait_for_informative_values(purchases, shown):
    y = np.tile(np.arange(5000) < purchases, 2) * 1.0
    assert (
        streamed({"arm": np.repeat(["A", "B"], 5000), "y": y}, **EXPERIMENT).effects[0].cs is not None
    ) == shown


def test_an_arm_that_never_converts_is_still_judged():
    table = experiment(4000)
    table["y"] = (table["x"] > 1.3) & (table["arm"] == "A")
    assert streamed(table, **EXPERIMENT).verdict.decision == "roll_back"


def clustered(clusters, rows, seed=0):
    rng = np.random.default_rng(seed)
    cluster = rng.integers(clusters, size=rows)
    y = rng.normal(size=clusters)[cluster] + rng.normal(size=rows)
    return {"house": cluster, "arm": np.where(cluster % 2, "B", "A"), "y": y}


@pytest.mark.parametrize("rows", [3000, 60_000])
def test_cluster_errors_match_the_textbook_formula(rows):
    table = clustered(400, rows)
    result = streamed(table, **EXPERIMENT, cluster="house")
    variance = 0
    for arm in "AB":
        own = table["arm"] == arm
        variance += (
            np.sum(np.bincount(table["house"][own], table["y"][own] - table["y"][own].mean()) ** 2)
            / own.sum() ** 2
        )
    assert result.effects[0].std_error == pytest.approx(variance**0.5, rel=0.02)
    assert result.counts["clusters"] == len(set(table["house"]))


def test_too_few_clusters_are_reported():
    result = streamed(clustered(20, 5000), **EXPERIMENT, cluster="house")
    assert result.effects[0].cs is None
    assert "too_few_clusters" in codes(result)


def test_the_sample_ratio_counts_whatever_was_randomised():
    table = clustered(400, 20_000)
    table["house"] = np.where((table["house"] % 10 == 0), 0, table["house"])
    table = {name: np.concatenate([column, column[table["house"] == 0]]) for name, column in table.items()}
    assert "sample_ratio_mismatch" in codes(streamed(table, **EXPERIMENT))
    assert "sample_ratio_mismatch" not in codes(streamed(table, **EXPERIMENT, cluster="house"))
    by_row = experiment(20_000, share=0.55) | {"house": np.arange(20_000) % 50}
    assert "sample_ratio_mismatch" in codes(streamed(by_row, **EXPERIMENT, cluster="house"))
