import numpy as np
import pandas as pd
import pytest
import tea_tasting

import orthostream
from orthostream import Estimator, InputError
from tests.core.samples import EVEN, EXPERIMENT, codes, errors_off, experiment, message, part, streamed

PER_ORDER = {"name": "per order", "numerator": "revenue", "denominator": "orders"}


def shop(n, seed=0):
    table, rng = experiment(n, seed=seed), np.random.default_rng(seed + 1)
    orders = rng.poisson(np.exp(table["x"] / 2))
    return table | {"orders": orders, "revenue": orders * rng.gamma(4, 5 + (table["arm"] == "B"))}


@pytest.mark.parametrize("n", [3000, 50_000])
def test_means_ratios_and_lifts_agree_with_tea_tasting(n):
    table = pd.DataFrame(shop(n))
    metrics = {
        "revenue": tea_tasting.Mean("revenue"),
        "per order": tea_tasting.RatioOfMeans("revenue", "orders"),
    }
    theirs = tea_tasting.Experiment(metrics, variant="arm").analyze(table, control="A")
    for effect in orthostream.fit(table, **EXPERIMENT | {"outcomes": ["revenue", PER_ORDER]}).effects:
        other = theirs[effect.outcome]
        assert (effect.control_mean, effect.arm_mean) == pytest.approx((other.control, other.treatment))
        assert effect.ci == pytest.approx([other.effect_size_ci_lower, other.effect_size_ci_upper], rel=2e-3)
        assert effect.lift.estimate == pytest.approx(other.rel_effect_size)
        width = other.rel_effect_size_ci_upper - other.rel_effect_size_ci_lower
        assert effect.lift.ci[1] - effect.lift.ci[0] == pytest.approx(width, rel=0.01)


def test_lift_is_over_the_size_of_a_negative_mean():
    table = experiment(400)
    result = streamed(table | {"y": np.where(table["arm"] == "B", -3.0, -4.0)}, **EXPERIMENT)
    assert result.effects[0].lift.estimate == pytest.approx(0.25)
    assert streamed(experiment(20_000, 1, mean=-4), **EXPERIMENT).effects[0].lift.ci == pytest.approx(
        [0.25] * 2, abs=0.02
    )


def test_nothing_is_divided_by_what_may_be_zero():
    table = experiment(2000, effect=1) | {"revenue": np.arange(2000.0)}
    effects = streamed(table | {"orders": table["y"]}, **EXPERIMENT | {"outcomes": ["y", PER_ORDER]}).effects
    assert effects[0].ci
    assert effects[0].lift is None
    assert "control's mean" in effects[0].reason
    assert effects[1].estimate is None
    assert "denominator" in effects[1].reason


def test_a_percentile_cap_does_not_erase_a_rare_outcome():
    table = {"arm": np.tile(["A", "B"], 500), "y": np.r_[np.zeros(995), 10, 20, 30, 40, 50]}
    result = streamed(table, **EXPERIMENT | {"outcomes": [{"name": "y", "cap": {"percentile": 99}}]})
    assert result.theta == pytest.approx([(90 - 60) / 500])


def test_caps_are_reported_with_what_they_changed():
    table = shop(5000)
    outcomes = [
        {"name": "revenue", "cap": {"percentile": 95}},
        {"name": "fixed", "column": "revenue", "cap": 100},
    ]
    result = streamed(table, **EXPERIMENT | {"outcomes": outcomes})
    limits = np.percentile(table["revenue"][table["revenue"] > 0], 95), 100
    for report, effect, limit in zip(result.caps, result.effects, limits, strict=True):
        assert (report.cap, report.changed) == (pytest.approx(limit), np.sum(table["revenue"] > limit))
        assert effect.control_mean == pytest.approx(
            np.minimum(table["revenue"], limit)[table["arm"] == "A"].mean()
        )


@pytest.mark.parametrize(("n", "covariates"), [(3000, []), (3000, ["x"]), (32_000, ["x"])])
def test_a_capped_ratio_of_equal_orders_is_their_value(n, covariates):
    table = shop(n)
    outcomes = [PER_ORDER | {"cap": {"percentile": 90}}]
    result = streamed(
        table | {"revenue": 7.0 * table["orders"]},
        **EXPERIMENT | {"outcomes": outcomes},
        covariates=covariates,
    )
    assert result.caps[0].changed > 0
    assert [arm.means["per order"] for arm in result.arms] == pytest.approx([7, 7], rel=1e-9)
    assert result.effects[0].ci is None


def ramp(declare, covariates=()):
    """From 90/10 to 50/50 as the baseline rises, with no effect."""
    first = {"A": 0.9, "B": 0.1}
    how = (
        {"propensity": "p", "arms": ["A", "B"], "allocation": None}
        if declare == "propensity"
        else {"allocation": first}
    )
    estimator = Estimator(**EXPERIMENT | how, covariates=list(covariates))
    for day, share in enumerate([0.1, 0.1, 0.5, 0.5]):
        if day == 2 and declare == "allocation":
            estimator.set_allocation(EVEN)
        table = experiment(8000, seed=day, share=share, mean=day)
        estimator.update(table | {"p": np.where(table["arm"] == "B", share, 1 - share)})
    return estimator.estimate()


@pytest.mark.parametrize("covariates", [[], ["x"]])
@pytest.mark.parametrize("declare", ["allocation", "propensity"])
def test_a_declared_ramp_is_unbiased_and_raises_no_alarm(declare, covariates):
    result = ramp(declare, covariates)
    assert (result.problems, result.verdict.decision) == ([], "keep_running")
    assert errors_off(result, 0) < 2.5
    assert result.effects[0].std_error < 0.04


def test_an_undeclared_ramp_has_no_verdict():
    result = ramp(None)
    assert (result.status, result.verdict, codes(result)) == ("unreliable", None, {"sample_ratio_mismatch"})


def test_wrong_propensities_are_caught():
    table = experiment(5000) | {"p": np.full(5000, 0.5)}
    fields = EXPERIMENT | {"allocation": None, "arms": ["A", "B"], "propensity": "p"}
    assert codes(streamed(table, **fields)) == set()
    assert codes(streamed(table | {"p": np.where(table["arm"] == "B", 0.4, 0.6)}, **fields)) == {
        "sample_ratio_mismatch"
    }


def three_arms(n, seed, shares, mean=0.0):
    rng = np.random.default_rng(seed)
    arm = rng.choice(["A", "B", "C"], n, p=shares)
    return {"arm": arm, "x": rng.normal(size=n), "y": mean + (arm == "C") + rng.normal(size=n)}


THIRDS = EXPERIMENT | {"allocation": dict.fromkeys("ABC", 1 / 3)}


@pytest.mark.parametrize("covariates", [[], ["x"]])
def test_a_stopped_arms_comparison_ends_and_stragglers_are_counted(covariates):
    estimator = Estimator(**THIRDS, covariates=covariates)
    estimator.update(three_arms(21_000, 0, [1 / 3] * 3))
    before = estimator.estimate().effects[1]
    estimator.set_allocation(EVEN)
    estimator.update({"arm": "C", "y": 100, "x": 0})
    estimator.update(three_arms(9000, 1, [0.5, 0.5, 0], mean=5))
    result = estimator.estimate()
    assert (result.skipped, result.counts, result.problems) == (1, {"stopped_arm": 1}, [])
    assert (result.effects[1].estimate, result.effects[1].std_error) == pytest.approx(
        (before.estimate, before.std_error)
    )
    assert errors_off(result, 0) < 3
    assert [arm.allocation for arm in result.arms] == [0.5, 0.5, 0]
    estimator.update(three_arms(1000, 2, [0, 0, 1]))
    assert codes(estimator.estimate()) == {"stopped_arm"}


def test_an_empty_arm_is_named():
    result = streamed({"arm": np.tile(["A", "C"], 200), "y": np.arange(400.0)}, **THIRDS)
    assert "Arm 'B' has 0 rows" in message(result, "sample_ratio_mismatch")


def test_the_control_is_never_guessed():
    with pytest.raises(InputError, match=r"'A'.*'B'"):
        orthostream.fit(experiment(100), outcomes=["y"], treatment="arm")


def test_the_recent_effect_stands_beside_the_average():
    estimator = Estimator(**EXPERIMENT)
    estimator.update(experiment(30_000, effect=1))
    estimator.update(experiment(30_000, effect=0, seed=1))
    effect = estimator.estimate().effects[0]
    assert effect.cs[0] < 0.5 < effect.cs[1]
    assert effect.recent.ci[0] < 0 < effect.recent.ci[1]
    assert 12_000 < effect.recent.n < 26_000


def test_segments_are_the_estimates_on_their_own_rows():
    table = experiment(25_000, effect=1)
    table["device"] = np.where(table["x"] > 0.5, "phone", np.where(table["x"] > -2, "Desktop", ""))
    segments = streamed(table, **EXPERIMENT, segments=["device"]).segments
    assert [segment.level for segment in segments] == ["(missing)", "Desktop", "phone"]
    alone = streamed(part(table, table["device"] == "phone"), **EXPERIMENT)
    assert segments[2].n == alone.n
    assert segments[2].effects[0].ci == pytest.approx(alone.effects[0].ci)


def test_levels_past_the_limit_still_count_overall():
    result = streamed(experiment(6000) | {"city": np.arange(6000) % 60}, **EXPERIMENT, segments=["city"])
    assert (result.n, len(result.segments), codes(result), result.status) == (
        6000,
        50,
        {"too_many_levels"},
        "ready",
    )


GUARDRAIL = {"name": "wait", "role": "guardrail", "direction": "down", "margin": 0.2}


@pytest.mark.parametrize(
    ("goal", "harm", "fields", "decision", "words"),
    [
        (0.3, 0, {}, "ship", "raises y"),
        (-0.3, 0, {}, "roll_back", "lowers y"),
        (0.3, 0.5, {}, "roll_back", "crosses a guardrail"),
        (0.3, 0.2, {}, "keep_running", "harm to wait is not ruled out"),
        (0, 0, {}, "keep_running", "told from chance"),
        (0, 0, {"outcomes": [{"name": "y", "margin": 0.15}]}, "no_effect", "within ±0.15"),
        (-0.3, 0, {"outcomes": [{"name": "y", "direction": "down"}]}, "ship", "lowers y"),
        (0.3, 0, {"min_size": 50_000}, "keep_running", "10,000 of the 50,000"),
        (0.3, 0, {"min_duration": 7 * 86400, "time": "at"}, "keep_running", "at least 7 days"),
        (0.3, 0, {"min_duration": 3600, "time": "at"}, "ship", "raises y"),
    ],
)
def test_verdicts(goal, harm, fields, decision, words):
    table = experiment(10_000, goal, mean=5) | {"at": 1.7e9 + np.arange(10_000)}
    table["wait"] = harm * (table["arm"] == "B") + np.random.default_rng(7).normal(size=10_000)
    verdict = streamed(table, **EXPERIMENT | {"outcomes": ["y", GUARDRAIL]} | fields).verdict
    assert verdict.decision == decision
    assert words in verdict.reason


def test_verdicts_are_corrected_for_the_family():
    table = experiment(5000)
    table["y"] = np.resize([1.0, -1.0], 5000)
    rng = np.random.default_rng(0)
    noise = {f"n{k}": rng.normal(size=5000) for k in range(19)}
    for arm, mean in (("A", 0), ("B", 0.095)):  # about 3.35 standard errors apart
        own = table["arm"] == arm
        table["y"][own] += mean - table["y"][own].mean()
    fields = EXPERIMENT | {"outcomes": ["y", *noise]}
    assert streamed(table | noise, **fields).verdict.decision == "keep_running"
    assert streamed(table | noise, **fields, correction="none").verdict.decision == "ship"


def test_adjustment_reports_its_gain_and_what_is_still_needed():
    outcomes = [{"name": "y", "detect": 0.05}]
    table = experiment(8000) | {"at": 1.7e9 + 10.0 * np.arange(8000)}
    effect = streamed(table, **EXPERIMENT | {"outcomes": outcomes}, covariates=["x"], time="at").effects[0]
    assert effect.variance_removed == pytest.approx(0.363 / 1.363, abs=0.03)  # Var|x| of the whole
    assert effect.needed.events + 8000 == pytest.approx(4 * ((3.13 + 0.84) / 0.05) ** 2, rel=0.06)
    assert effect.needed.seconds == pytest.approx(10 * effect.needed.events, rel=0.01)


def test_twenty_arms_and_fifty_outcomes():
    rng = np.random.default_rng(0)
    arm, x = rng.integers(20, size=4000), rng.normal(size=4000)
    outcomes = {f"y{k}": x + (arm == 7) * (k == 3) + rng.normal(size=4000) for k in range(50)}
    fields = {
        "treatment": "arm",
        "control": 0,
        "allocation": dict.fromkeys(range(20), 0.05),
        "covariates": ["x"],
    }
    result = streamed(outcomes | {"arm": arm, "x": x}, outcomes=list(outcomes), **fields)
    assert len(result.effects) == 950
    assert [(e.outcome, e.arm) for e in result.effects if e.adjusted_p_value < 0.05] == [("y3", "7")]
    assert (result.verdict.decision, result.verdict.arm) == ("ship", "7")
