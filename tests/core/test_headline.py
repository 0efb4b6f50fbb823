"""What leads a result, and its words."""

from dataclasses import replace

import numpy as np
import pytest

from orthostream import Estimator, fit
from orthostream.result.headline import headline as headline_of
from orthostream.result.wording import number, percent

THIRDS = {"A": 1 / 3, "B": 1 / 3, "C": 1 / 3}
TEST = {"treatment": "arm", "control": "A", "allocation": THIRDS}


def rows(n, gains, harms=None, arms="ABC", seed=0):
    rng = np.random.default_rng(seed)
    arm, age = rng.choice(list(arms), n), rng.integers(18, 71, n)
    shift = lambda by: np.array([(by or {}).get(label, 0) for label in arm])  # noqa: E731
    sales, delay = 10 + shift(gains) + rng.normal(size=n), 5 + shift(harms) + rng.normal(size=n)
    return {"arm": arm, "age": age, "sales": sales, "delay": delay}


@pytest.mark.parametrize(("direction", "promising"), [("up", "C"), ("down", "B")])
def test_an_undecided_test_leads_with_its_most_promising_arm_and_that_arms_wait(direction, promising):
    table = rows(1_500, {"B": -0.2, "C": 0.1})
    result = fit(table, outcomes=[{"name": "sales", "direction": direction}], **TEST)
    headline = result.headline
    assert (headline.standing, headline.effect.arm, headline.attention) == ("undecided", promising, None)
    assert f"The most promising arm is {promising}." in headline.details
    assert (
        f"About {float(f'{headline.effect.needed.events:.2g}'):,.0f} more observations"
        in headline.details[-1]
    )


def test_the_wait_is_for_the_goal_that_is_nearest_to_deciding():
    headline = fit(rows(1_500, {"C": 0.12}), outcomes=["delay", "sales"], **TEST).headline
    assert (headline.standing, headline.effect.arm, headline.effect.outcome) == ("undecided", "C", "sales")
    assert headline.details[-1].endswith("in sales.")


def test_a_rebuild_leads_with_how_far_it_has_got():
    estimator = Estimator(outcomes=["sales"], **TEST)
    estimator.update(rows(900, {"B": 2}))
    told = headline_of(estimator.spec, replace(estimator.estimate(), rebuilding=0.625))
    assert (told.standing, told.details[0]) == ("rebuilding", "It is 62% done.")
    assert told.details[1].endswith("Ship B.")


def test_once_a_harmful_arm_is_stopped_the_other_leads_and_the_guardrail_is_recalled():
    stream = Estimator(
        outcomes=["sales", {"name": "delay", "role": "guardrail", "direction": "down"}], **TEST
    )
    stream.update(rows(900, {"B": 2}, harms={"B": 1}))
    before = stream.estimate().headline
    assert (before.text, before.effect.arm, before.effect.outcome) == ("Roll back B.", "B", "delay")
    assert before.attention.startswith("Roll back B. Against A, it raises delay")

    stream.set_allocation({"A": 0.5, "C": 0.5})
    stream.update(rows(200, {}, arms="AC", seed=1))
    after = stream.estimate().headline
    assert (after.standing, after.effect.arm, after.attention) == ("keep_running", "C", None)
    assert "B crossed the guardrail on delay, and has been stopped." in after.details


def test_a_roll_back_that_was_followed_needs_no_more_attention():
    stream = Estimator(outcomes=["sales"], **TEST | {"allocation": {"A": 0.5, "B": 0.5}})
    stream.update(rows(600, {"B": -1}, arms="AB"))
    stream.set_allocation({"A": 1})
    headline = stream.estimate().headline
    assert (headline.standing, headline.text, headline.attention) == (
        "rolled_back",
        "B has been rolled back.",
        None,
    )


def test_an_effect_that_varies_leads_with_its_average_in_every_arm():
    table = rows(4_000, {"C": -0.5})
    table["sales"] += (table["arm"] == "B") * (table["age"] - 24) / 10  # −2.4 at age 0, and 2 on average
    headline = fit(table, model="cate", outcomes=["sales"], modifiers=["age"], **TEST).headline
    assert (headline.effect.term, headline.effect.estimate) == ("average", pytest.approx(2, abs=0.15))
    assert headline.text.startswith("On average, B raises sales by")
    assert headline.details[1].startswith("The effect of B on sales varies with age. It changes by +0.")
    assert headline.details[-1].startswith("On average, C lowers sales by 0.")


def test_every_arm_is_told_where_there_is_no_verdict():
    table = rows(3_000, {"B": 0.5, "C": -2})
    headline = fit(table, outcomes=["sales"], treatment="arm", control="A").headline
    assert headline.text.startswith("C lowers sales by")
    assert headline.details[-1].startswith("B raises sales by 0.")
    assert headline.caveat.startswith("Nothing is adjusted for")


def test_every_treatment_is_told_where_there_are_several():
    rng = np.random.default_rng(0)
    price, adverts, noise = rng.normal(size=(3, 2_000))
    table = {"price": price, "adverts": adverts, "sales": adverts - 2 * price + noise}
    headline = fit(table, model="plm", outcomes=["sales"], treatment=["price", "adverts"]).headline
    assert headline.text.startswith("One more unit of price lowers sales by")
    assert headline.details[-1].startswith("One more unit of adverts raises sales by")


def test_a_ratio_that_varies_leads_with_its_average_in_every_arm():
    table = rows(6_000, {})
    logs = (table["arm"] == "B") * (table["age"] - 24) / 40 - 0.3 * (table["arm"] == "C")  # −0.6 at age 0
    table["sales"] = np.random.default_rng(1).poisson(4 * np.exp(logs))
    result = fit(table, model="relative_risk", outcomes=["sales"], modifiers=["age"], **TEST)
    pooled = np.log(np.exp(logs[table["arm"] == "B"]).mean())
    assert [effect.estimate for effect in result.averages] == pytest.approx([pooled, -0.3], abs=0.08)
    assert result.headline.text.startswith("On average, B multiplies sales by 1.")


@pytest.mark.parametrize(("margin", "told"), [(None, "too near 0"), (0.01, "a change of 0.010 in sales")])
def test_no_wait_is_worked_out_from_an_estimate_of_almost_nothing(margin, told):
    sales = np.random.default_rng(0).normal(10, 1, 400)
    table = {"arm": np.repeat(list("ABC"), 400), "sales": np.r_[sales, sales + 0.002, sales + 0.001]}
    assert told in fit(table, outcomes=[{"name": "sales", "margin": margin}], **TEST).headline.details[-1]


def test_a_closed_test_does_not_ask_for_events():
    for size in (0, 20):
        stream = Estimator(outcomes=["sales"], **TEST)
        stream.update(rows(size, {}) if size else [])
        stream.close()
        assert "send" not in " ".join(stream.estimate().headline.details).lower()


def test_events_that_were_all_skipped_are_not_taken_for_none():
    stream = Estimator(outcomes=["sales"], **TEST)
    assert stream.estimate().headline.standing == "empty"
    stream.update([{"arm": arm, "sales": None} for arm in "ABC" * 20])
    headline = stream.estimate().headline
    assert headline.standing == "nothing_counted"
    assert "missing outcome (60)" in headline.attention


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (percent(0.021 / 99.9), "0.021%"),
        (percent(0.341), "34.1%"),
        (percent(-0.0049, "+"), "−0.49%"),
        (percent(0), "0.0%"),
        (number(1234.567, 12, "+"), "+1,235"),
        (number(-0.0004, 0.2), "0.00"),
        (number(3e-14), "3.00e−14"),
    ],
)
def test_a_number_keeps_the_digits_that_matter(written, expected):
    assert written == expected


def test_a_verdict_names_bare_arms_by_their_column_and_keeps_a_small_lifts_digits():
    rng = np.random.default_rng(0)
    new = rng.integers(0, 2, 2_000)
    table = {"new": new, "uptime": 99.9 + 0.021 * new + rng.normal(0, 0.005, 2_000)}
    headline = fit(table, outcomes=["uptime"], treatment="new", allocation={"0": 0.5, "1": 0.5}).headline
    assert (headline.text, headline.details) == (
        "Ship new = 1.",
        ["Against new = 0, it raises uptime by 0.021%."],
    )


def test_a_verdict_on_a_quantile_names_it():
    outcomes = [{"name": "delay", "quantile": 0.9, "direction": "down"}]
    headline = fit(rows(1_500, {}, harms={"C": -1}), outcomes=outcomes, **TEST).headline
    assert headline.details[0].startswith("Against A, it lowers p90 of delay by")
