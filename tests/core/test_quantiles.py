"""Effects on quantiles, against the exact sample's and against known truths."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.quantiles import SPEC, page_loads, true_effect
from orthostream import Estimator, InputError, fit
from orthostream.inference.quantiles import QuantileEffect
from orthostream.numerics.histogram import Histogram
from tests.core.samples import part

ROWS = {"outcomes": [{"name": "ms", "quantile": 0.95}], "treatment": "arm", "control": "A"}
ROWS |= {"allocation": {"A": 0.5, "B": 0.5}}


def exact(values, level=0.95):
    return np.quantile(values, level, method="inverted_cdf")


def exact_effect(table, rows=True):
    return exact(table["ms"][(table["arm"] == "B") & rows]) - exact(table["ms"][(table["arm"] == "A") & rows])


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), origin=st.sampled_from([0, -3, 1e9]), scale=st.sampled_from([1e-3, 1, 1e4]))
def test_merged_histograms_are_one_pass_and_near_the_exact_quantile_at_any_origin(seed, origin, scale):
    rng = np.random.default_rng(seed)
    values, cut = origin + scale * rng.normal(size=6_000), rng.integers(1, 6_000)
    whole, first, second = (Histogram(2_048) for _ in range(3))
    for histogram, own in ((whole, values), (first, values[:cut]), (second, values[cut:])):
        histogram.add(own, np.arange(len(own)), np.ones(len(own)))
    first.merge(second)
    merged, level = first.distribution(), rng.uniform(0.05, 0.95)
    assert merged.quantile(level) == whole.distribution().quantile(level)
    assert np.mean(values <= merged.quantile(level)) == pytest.approx(level, abs=0.002)
    assert first.bins.shape[1] <= 2_048


def test_the_variance_sums_over_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(500), rng.integers(1, 9, 500))
    values, weights = rng.normal(size=500)[groups] + rng.normal(size=len(groups)), rng.choice([1.0, 5.0], 500)
    histogram = Histogram(10_000)
    histogram.add(values, groups, weights[groups])
    distribution = histogram.distribution()
    scores = weights * np.bincount(groups, (values <= distribution.quantile(0.8)) - 0.8)
    assert distribution.variance(0.8) == pytest.approx(scores @ scores / weights[groups].sum() ** 2, rel=0.03)


def test_a_large_table_is_near_the_exact_sample_and_its_state_stays_small():
    table = page_loads(150_000, seed=0, loads=1, slower=1.1)
    estimator = Estimator(**ROWS)
    estimator.update(table)
    effect = estimator.estimate().effects[0]
    assert effect.estimate == pytest.approx(exact_effect(table), abs=0.1 * effect.std_error)
    assert effect.lift.cs[0] < 0.1 < effect.lift.cs[1]
    assert estimator._stream.state.quantiles.nbytes < 6e6


def test_events_within_units_give_the_events_quantile_and_a_wider_interval_in_segments_too():
    table = page_loads(4_000, seed=1, slower=1.3)
    result = fit(table, **SPEC, segments=["device"])
    effect = result.effects[0]
    assert (effect.estimate, effect.n) == (pytest.approx(exact_effect(table)), 4_000)
    assert effect.cs[0] < true_effect(1.3) < effect.cs[1]
    assert effect.std_error > 1.2 * fit(table, **ROWS).effects[0].std_error
    assert fit(table, **ROWS, cluster="user").effects[0].std_error == pytest.approx(effect.std_error, rel=0.1)
    for segment in result.segments:
        assert segment.effects[0].estimate == pytest.approx(
            exact_effect(table, table["device"] == segment.level)
        )


def test_a_covariate_narrows_the_interval():
    table = page_loads(8_000, seed=2, slower=1.1)
    plain, adjusted = (fit(table, **SPEC, covariates=names).effects[0] for names in ([], ["past"]))
    assert adjusted.std_error < 0.85 * plain.std_error
    assert adjusted.unadjusted == plain.estimate
    assert adjusted.ci[0] < true_effect(1.1) < adjusted.ci[1]


def test_sampling_weights_count_as_repeated_rows():
    table = page_loads(3_000, seed=5, loads=1)
    copies = np.where(table["past"] > 0, 3, table["device"] == "desk")
    repeated = {name: np.repeat(column, copies) for name, column in table.items()}
    assert fit(table | {"w": copies}, **ROWS, weights="w").theta == [pytest.approx(exact_effect(repeated))]


def test_a_ramp_over_a_rising_load_shows_no_effect():
    table = page_loads(12_000, seed=6, loads=1)
    late = table["at"] > np.median(table["at"])
    in_b = np.random.default_rng(0).random(12_000) < np.where(late, 0.5, 0.1)
    table |= {"arm": np.where(in_b, "B", "A"), "ms": table["ms"] * np.where(late, 2, 1)}
    result = fit(table, **ROWS, time="at")
    assert result.status == "unreliable" or result.effects[0].ci[0] < 0 < result.effects[0].ci[1]
    estimator = Estimator(**ROWS | {"allocation": {"A": 0.9, "B": 0.1}})
    estimator.update(part(table, ~late))
    estimator.set_allocation(ROWS["allocation"])
    estimator.update(part(table, late))
    effect = estimator.estimate().effects[0]
    assert effect.ci[0] < 0 < effect.ci[1] < exact_effect(table)


def test_under_a_strong_trend_a_lagging_threshold_does_not_narrow_the_interval():
    table = page_loads(4_000, seed=7, loads=1)
    table["ms"] = table["ms"] * np.exp(np.linspace(0, 3, 4_000))
    effects = []
    for names in ([], ["past", "at"]):
        estimator = Estimator(**ROWS, covariates=names)
        estimator.update(table)
        effects.append(estimator.estimate().effects[0])
    assert effects[1].ci == pytest.approx(effects[0].ci)


def test_a_quantile_inside_a_tie_is_known_and_one_at_its_edge_is_not_called():
    rng = np.random.default_rng(0)
    arm = rng.choice(["A", "B"], 4_000)
    inside = fit({"arm": arm, "ms": 1.0 * (rng.random(4_000) < 0.01)}, **ROWS)
    assert (inside.status, inside.effects[0].cs) == ("ready", pytest.approx([0, 0], abs=1e-6))
    edge = fit({"arm": arm, "ms": 1.0 * (rng.random(4_000) < np.where(arm == "B", 0.053, 0.047))}, **ROWS)
    assert edge.effects[0].cs[0] <= 0 <= edge.effects[0].cs[1]
    assert edge.effects[0].p_value > 0.5


@pytest.mark.parametrize(
    ("values", "lowest", "highest"),
    [
        (lambda share, side: np.ceil(share * 100), 0.93, 0.97),
        (lambda share, side: np.ceil(share * 4 + (-0.99, 0.99)[side]), 0.93, 1),
        (lambda share, side: share + 5 * (share > 0.5 + (1e-3, -1e-3)[side]), 0.93, 1),
    ],
    ids=["fine ties", "at opposite edges of coarse ties", "on opposite sides of a gap"],
)
def test_intervals_cover_the_effect_on_a_median(values, lowest, highest):
    rng, covered = np.random.default_rng(0), []
    truth = values(0.5, 1) - values(0.5, 0)
    for _ in range(1_500):
        histograms = Histogram(1_000), Histogram(1_000)
        for side, histogram in enumerate(histograms):
            histogram.add(values(rng.random(400), side), np.arange(400), np.ones(400))
        effect = QuantileEffect(
            [own.distribution() for own in histograms], np.full(2, 0.5), np.eye(2) / 1_600
        )
        low, high = effect.interval("effect", 1.96)
        covered.append(low <= truth <= high)
    assert lowest <= np.mean(covered) <= highest


def test_batches_and_a_restart_change_neither_the_result_nor_the_history(tmp_path):
    table, spec = page_loads(3_000, seed=3, loads=1), ROWS | {"covariates": ["past"], "time": "at"}
    whole, pieces = Estimator(**spec), Estimator(**spec)
    whole.update(table)
    for start in range(0, 3_000, 701):
        pieces.update(part(table, slice(start, start + 701)))
        pieces.save(tmp_path / "state")
        pieces = Estimator.load(tmp_path / "state")
    assert pieces.estimate().effects[0].cs == pytest.approx(whole.estimate().effects[0].cs)
    paths = [estimator.history().effects[0].estimate for estimator in (pieces, whole)]
    assert paths[0] == pytest.approx(paths[1])


def test_a_doubled_p95_is_rolled_back_on_the_first_day():
    guardrail = {"name": "ms", "quantile": 0.95, "role": "guardrail", "direction": "down", "margin": "10%"}
    estimator = Estimator(**SPEC | {"outcomes": [guardrail], "time": "at", "window": "14d"})
    estimator.update(page_loads(2_000, seed=4, slower=2))
    result = estimator.estimate()
    assert (result.verdict.decision, result.effects[0].n) == ("roll_back", 0)
    assert result.effects[0].early.cs[0] < true_effect(2) < result.effects[0].early.cs[1]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"outcomes": [{"name": "ms", "quantile": 95}]}, "less than 1"),
        ({"outcomes": [{"name": "ms", "quantile": 0.5, "cap": 9}]}, "single values"),
        ({"allocation": None, "arms": ["A", "B"], "covariates": ["past"]}, "only in an experiment"),
        ({"model": "cate"}, "only model 'ate' uses quantile"),
    ],
)
def test_what_a_quantile_cannot_do_is_refused(fields, words):
    with pytest.raises(InputError, match=words):
        Estimator(**ROWS | fields)
