"""A log ends where its units fall silent, whatever rows are dated after that."""

import numpy as np
import pytest

import orthostream
from orthostream import Estimator
from orthostream.data.readers import Reader
from orthostream.spec import Spec
from orthostream.stream import Stream
from tests.core.lives import DAY, END, HOUR, SPEC, START, acts, complete, enrolled, export, log_of, misdated
from tests.core.samples import codes, errors_off


@pytest.mark.parametrize("fault", ["scattered", "rows", "outcomes", "users", "outcomes cut short"])
def test_rows_that_follow_with_no_silence_close_no_window(fault):
    log, estimator = misdated(fault), Estimator(**SPEC)
    estimator.update(log)
    running = estimator.estimate()
    estimator.close()
    closed, fitted = estimator.estimate(), orthostream.fit(log, **SPEC)
    # A running stream needs a few hours of silence to go by.
    assert complete(log, END - 6 * HOUR) <= running.effects[0].n <= complete(log, END + 4 * HOUR)
    assert complete(log, END - 6 * HOUR) <= fitted.effects[0].n <= complete(log, END)
    assert closed.theta == pytest.approx(fitted.theta)
    right = orthostream.fit(log, **SPEC, until=END).theta[0]
    for result in (running, closed, fitted):
        assert (errors_off(result, right) < 1, "misdated_events" in codes(result)) == (True, True)
    assert errors_off(orthostream.fit(log, **SPEC, until=END + 2 * DAY), right) > 2


@pytest.mark.parametrize("kind", ["stopped", "ramped down", "a broken arm", "quiet weekends"])
def test_a_log_whose_units_are_still_heard_from_loses_none(kind):
    users = enrolled(6_000, 13.9, share=0.93 if kind == "a broken arm" else 0.5)
    is_early = users["at"] < START + 9 * DAY
    users = {"stopped": users[is_early], "ramped down": users[is_early | (users["user"] % 20 == 0)]}.get(
        kind, users
    )
    log = export(users, START + 13.9 * DAY)
    if kind == "a broken arm":
        log = log[
            log["y"].isna()
            | (log["at"] < START + 12 * DAY)
            | log["user"].isin(users.query("arm == 'A'")["user"])
        ]
    if kind == "quiet weekends":
        log = log[((log["at"] - START) // DAY % 7 < 5) | (log.index % 10 == 0)]
    result = orthostream.fit(log, **SPEC)
    assert (result.effects[0].n, "misdated_events" in codes(result)) == (
        complete(log, log["at"].max()),
        False,
    )


@pytest.mark.parametrize("live", [False, True])
def test_a_goal_that_was_exported_before_the_other_outcomes_ends_the_log(live):
    views = acts(enrolled(5_333, 8), "views", 6, 3 * DAY, seed=2)
    log = log_of(misdated("outcomes cut short"), views, until=END + 2 * DAY).fillna({"y": 0})
    spec = SPEC | {"outcomes": ["y", {"name": "views", "role": "secondary"}]}
    if live:
        estimator = Estimator(**spec)
        estimator.update(log)
    result = estimator.estimate() if live else orthostream.fit(log, **spec)
    assert complete(log, END - 6 * HOUR) <= result.effects[0].n <= complete(log, END + live * 4 * HOUR)


@pytest.mark.parametrize("live", [False, True])
def test_rows_that_came_out_of_turn_close_no_window_of_a_mailing(live):
    log = export(enrolled(3_000, 0.01), START + 2 * DAY)
    draw = np.random.default_rng(0).random(len(log))
    log["at"] += (log["y"] == 1) * (draw < 0.1) * draw * 50 * DAY
    spec = SPEC | {"min_duration": "3d"}
    if live:
        estimator = Estimator(**spec)
        estimator.update(log)
        assert "of at least 3 days" in estimator.estimate().verdict.reason
        estimator.close()
    result = estimator.estimate() if live else orthostream.fit(log, **spec)
    assert (result.effects[0].n, "misdated_events" in codes(result)) == (0, True)


def test_rows_that_came_out_of_turn_after_a_long_silence_cost_no_window():
    log, estimator = export(), Estimator(**SPEC)
    end = log["at"].max()
    log["at"] += (log.index % 50 == 1) * 365 * DAY
    estimator.update(log)
    estimator.close()
    assert (
        estimator.estimate().effects[0].n == orthostream.fit(log, **SPEC).effects[0].n == complete(log, end)
    )


@pytest.mark.parametrize("order", [["user", "at"], ["y", "user"]])
def test_a_table_in_another_order_has_no_rows_out_of_turn(order):
    log = export(enrolled(2_000, 5), np.inf)
    assert orthostream.fit(log.sort_values(order), **SPEC).effects[0].n == complete(log, log["at"].max())


@pytest.mark.parametrize(("days", "last_complete"), [(4.3, 0), (5, 1)])
def test_a_last_date_that_had_only_begun_closes_no_window(days, last_complete):
    log = export(enrolled(20_000, days), START + days * DAY)
    log["at"] = START + (log["at"] - START) // DAY * DAY
    assert orthostream.fit(log, **SPEC).effects[0].n == complete(log, START + (3 + last_complete) * DAY)


@pytest.mark.parametrize(("late_arms", "status"), [("A", "unreliable"), ("AB", "ready")])
def test_a_few_late_outcomes_are_serious_if_they_are_one_arms(late_arms, status):
    users = enrolled(4_000, 6)
    events = acts(users, "y", 2, HOUR)
    is_late = events["user"].isin(users[users["arm"].isin(list(late_arms))]["user"]) & (
        events["user"] < 3_000
    )
    is_late &= np.random.default_rng(0).random(len(events)) < 0.1 / len(late_arms)
    estimator = Estimator(**SPEC | {"window": "1d"})
    estimator.update(log_of(users, events[~is_late]))
    estimator.update(events[is_late])
    assert (estimator.estimate().status, codes(estimator.estimate())) == (status, {"late_outcomes"})


def test_a_hold_ends_when_the_outcomes_come_and_they_count():
    log, estimator = export(enrolled(6_000, 9), START + 9 * DAY), Estimator(**SPEC)
    is_delayed = (log["y"] == 1) & (log["at"] > END)
    estimator.update(log[~is_delayed])
    assert estimator.estimate().effects[0].n < complete(log, END + 4 * HOUR)
    estimator.update(log[is_delayed])
    result = estimator.estimate()
    assert result.effects[0].n > complete(log, START + 8.8 * DAY)
    assert (result.status, "misdated_events" in codes(result)) == ("ready", False)


def test_a_hold_does_not_depend_on_the_batches(tmp_path):
    log, whole, pieces = misdated("rows"), Estimator(**SPEC), Estimator(**SPEC)
    whole.update(log)
    for start in range(0, len(log), 997):
        pieces.update(log[start : start + 997])
        pieces.save(tmp_path / "state")
        pieces = Estimator.load(tmp_path / "state")
    assert pieces.estimate().problems == whole.estimate().problems
    assert pieces.estimate().counts == whole.estimate().counts


def test_events_that_arrive_as_they_happen_are_never_held():
    log, stream = misdated("rows"), Stream(Spec.parse(SPEC))
    for _, events in log.groupby(log["at"] // (6 * HOUR)):
        stream.add(Reader(stream.layout).read(events), now=events["at"].max() + 5)
    stream.close()
    stream.settle()
    assert stream.result().effects[0].n >= complete(log, log["at"].max() - 2 * HOUR)  # the clock is a median


def thinned(log, chance):
    """`chance` of each event being kept, given its day."""
    return log[np.random.default_rng(1).random(len(log)) < chance((log["at"] - START) / DAY)]


def at_work(days):
    return np.where((days % 7 < 5) & (days % 1 < 0.4), 1, 0.05)


@pytest.mark.parametrize(
    "kind", ["a sale ends", "a campaign fades", "a mailing at work", "enrolment stops at work"]
)
def test_a_real_fall_in_outcomes_costs_no_window(kind):
    if kind == "a sale ends":
        log = thinned(export(enrolled(9_000, 8), START + 8 * DAY), lambda days: np.where(days < 4.5, 1, 0.3))
    elif kind == "a campaign fades":
        log = thinned(export(enrolled(9_000, 9), START + 9 * DAY), lambda days: np.exp(-0.7 * days))
    elif kind == "a mailing at work":
        users = enrolled(9_000, 0.2, first_day=3)
        log = log_of(users, thinned(acts(users, "y", 2, 4.5 * DAY), at_work))
    else:
        users = thinned(enrolled(9_000, 2.4, first_day=2), at_work)
        log = log_of(users, thinned(acts(users, "y", 4, 4.5 * DAY), at_work))
    estimator = Estimator(**SPEC)
    estimator.update(log)
    assert estimator.estimate().effects[0].n >= complete(log, log["at"].iloc[-31] - 2 * HOUR)
    assert orthostream.fit(log, **SPEC).effects[0].n == complete(log, log["at"].max())


@pytest.mark.parametrize("how", ["fit", "sorted", "as it came"])
@pytest.mark.parametrize(("share", "days"), [(0.3, 4), (0.3, 400), (0.1, 2), (0.02, 2)])
def test_nothing_ships_on_a_log_of_which_much_is_misdated(how, share, days):
    log = export(enrolled(8_000, 8), START + 8 * DAY)
    log["at"] += (np.random.default_rng(0).random(len(log)) < share) * days * DAY
    estimator = Estimator(**SPEC)
    if how != "fit":
        estimator.update(log_of(log) if how == "sorted" else log)
        if share != 0.3 or (how, days) == ("sorted", 400):  # there the clock has followed them
            estimator.close()
    result = orthostream.fit(log, **SPEC) if how == "fit" else estimator.estimate()
    assert any(p.serious and p.code == "misdated_events" for p in result.problems) == (share > 0.05)


@pytest.mark.parametrize("unit", [None, "user"])
@pytest.mark.parametrize("fault", ["ahead", "back", "scattered ahead", "scattered back", "none"])
def test_misdated_rows_do_not_meet_a_minimum_duration(fault, unit):
    log, rng = enrolled(6_000, 7.1 if fault == "none" else 5), np.random.default_rng(0)
    log["y"] = rng.normal(log["arm"] == "B")
    moves = (rng.random(len(log)) < 0.05) * DAY * (40 * rng.random(len(log)) if "scattered" in fault else 4)
    log["at"] += moves * (("ahead" in fault) - ("back" in fault))
    log = log_of(log) if "scattered" in fault else log
    result = orthostream.fit(log, **SPEC | {"unit": unit, "window": unit and "1h", "min_duration": "7d"})
    assert result.verdict.decision == ("ship" if fault == "none" else "keep_running")


@pytest.mark.parametrize(
    ("crashes", "zeros", "ships"), [(0.02, False, False), (0.02, True, True), (0.001, False, True)]
)
def test_a_guardrail_that_one_arm_never_logs_blocks_shipping(crashes, zeros, ships):
    users = enrolled(6_000, 6).assign(crashes=0 if zeros else np.nan)
    events = acts(users, "y", 1, HOUR, extra=0.5), acts(users[users["arm"] == "A"], "crashes", crashes, HOUR)
    guardrail = {"name": "crashes", "role": "guardrail", "direction": "down", "margin": 0.02}
    result = orthostream.fit(log_of(users, *events), **SPEC | {"outcomes": ["y", guardrail], "window": "1h"})
    assert (result.verdict.decision == "ship", "empty_outcome" in codes(result)) == (ships, not ships)
    assert ships or "no unit of B has had a value for it" in result.verdict.reason


def test_a_first_weekend_does_not_end_the_log_of_a_mailing():
    users = enrolled(3_000, 0.1, first_day=1.5)  # on a Thursday morning
    log = log_of(users, acts(users, "y", 1, 4.3 * DAY))
    log = log[~log["at"].between(START + 2.8 * DAY, START + 5.4 * DAY)]
    log = thinned(log, lambda days: np.where(days > 5, 0.2, 1))
    assert orthostream.fit(log, **SPEC).effects[0].n == 3_000


def test_a_soft_launch_counts_towards_a_minimum_duration():
    log = log_of(enrolled(60, 3), enrolled(9_000, 4.5, seed=1, first_day=3))
    log["y"] = np.random.default_rng(0).normal(log["arm"] == "B")
    assert orthostream.fit(log, **SPEC | {"window": "1h", "min_duration": "7d"}).verdict.decision == "ship"


def test_a_monday_that_has_yet_to_move_the_clock_is_not_out_of_turn():
    users = enrolled(40_000, 7.4)
    log = log_of(users, acts(users, "y", 0.3, DAY), until=START + 7.4 * DAY)
    log = thinned(log, lambda days: np.where(at_work(days) == 1, 1, 0.03 * (days % 7 < 5) + 0.005))
    estimator, monday = Estimator(**SPEC | {"window": "1d"}), int((log["at"] < START + 7 * DAY).sum())
    estimator.update(log[:monday])
    for start in range(monday, monday + 1_200, 100):
        estimator.update(log[start : start + 100])
        assert estimator.estimate().status == "ready"
