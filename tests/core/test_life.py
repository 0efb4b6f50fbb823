"""A test's life: outcomes that stand alone, early results, ramps, stops, the end, and the history."""

import msgspec
import numpy as np
import pandas as pd
import pytest

import orthostream
from orthostream import Estimator, InputError
from orthostream.data.ordering import table_order
from orthostream.data.readers import Reader
from orthostream.estimator import fit_stream
from orthostream.spec import Spec
from orthostream.stream import Stream
from tests.core.lives import AB, DAY, HOUR, START, UNITS, acts, enrolled, log_of
from tests.core.samples import codes, errors_off

ERRORS = {"name": "errors", "role": "guardrail", "direction": "down", "margin": 0.1}


def difference(users, events, name, window, until):
    """The size and the difference in means among the users whose window had ended, by pandas."""
    done = users[users["at"] + window <= until].set_index("user")
    delay = events["at"] - events["user"].map(done["at"])
    totals = events[delay.between(0, window)].groupby("user")[name].sum().reindex(done.index, fill_value=0)
    return len(done), totals.groupby(done["arm"]).mean().diff().iloc[-1]


@pytest.mark.parametrize("live", [False, True])
def test_each_outcome_has_its_own_window_and_size(live):
    users, until = enrolled(3_000, 6), START + 6 * DAY
    events = acts(users, "y", 2, 4 * DAY, extra=0.5)
    spec = UNITS | {"outcomes": [{"name": "day", "column": "y", "window": "1d"}, "y"], "window": "4d"}
    if live:
        estimator = Estimator(**spec)
        estimator.update(log_of(users, events, until=until))
        running = estimator.estimate()
        assert running.n == running.effects[0].n == 3_000 - running.pending
        estimator.close(until)
    result = estimator.estimate() if live else orthostream.fit(log_of(users, events), until=until, **spec)
    for effect, window in zip(result.effects, (DAY, 4 * DAY), strict=True):
        assert (effect.n, effect.estimate) == pytest.approx(difference(users, events, "y", window, until))
    early = result.effects[1].early
    assert (early.n, early.estimate) == pytest.approx(difference(users, events, "y", early.horizon, until))
    assert (early.horizon, result.n, result.pending, result.closed) == (3 * DAY, 3_000, 0, True)
    assert msgspec.convert(result.to_dict(), type(result)) == result


def test_a_unit_is_never_scored_by_a_model_that_saw_its_other_window():
    users = enrolled(600, 6)
    outcomes = [{"name": "day", "column": "y", "window": "1d"}, "y"]
    spec = UNITS | {"outcomes": outcomes, "window": "2d", "covariates": ["x"], "learner": "linear"}
    stream = fit_stream(log_of(users, acts(users, "y", 2, DAY)), spec)
    assert (len(stream.state.fit.folds), stream.layout.fold_key) == (3, stream.layout.unit)


def test_a_second_window_is_no_sign_of_confounding():
    users = enrolled(1_000, 1)
    users["y"] = users["x"] + np.random.default_rng(1).normal(size=1_000)
    spec = UNITS | {"allocation": None, "window": "2d", "covariates": ["x"], "until": START + 9 * DAY}
    alone, both = (
        orthostream.fit(users, **spec, outcomes=["y", *more])
        for more in ([], [{"name": "day", "column": "y", "window": "1d"}])
    )
    assert both.effects[0].std_error == pytest.approx(alone.effects[0].std_error, rel=0.2)
    assert not both.problems


@pytest.mark.parametrize(
    "fields",
    [
        {"allocation": {"0": 0.5, "1": 0.5}},
        {},
        {"model": "att"},
        {"model": "plm"},
        {"model": "plm", "gradient": "orthogonalized"},
        {"model": "logistic_plm"},
        {"model": "cate", "modifiers": ["x"]},
        {"model": "relative_risk", "modifiers": ["x"]},
        {"model": "robust_regression", "covariates": [], "learner": None},
    ],
    ids=lambda fields: "-".join(map(str, fields.values())),
)
def test_a_sparse_outcome_leaves_the_others_alone(fields):
    rng, n = np.random.default_rng(0), 3_000
    x, d, pays = rng.normal(size=n), rng.integers(2, size=n), rng.random(n) < 0.4
    y, z = (
        rng.random(n) < 0.3 + 0.1 * np.tanh(x) + effect * d for effect in (np.where(pays, 0.3, -0.1), 0.2)
    )
    table = {"x": x, "d": d, "y": y, "z": np.where(pays, z, np.nan)}
    spec = {"treatment": "d", "covariates": ["x"], "learner": "linear"} | fields
    both = orthostream.fit(table, outcomes=["y", "z"], **spec)
    for name, size in (("y", n), ("z", pays.sum())):
        alone = orthostream.fit(table, outcomes=[name], **spec).effects[0]
        own = next(effect for effect in both.effects if effect.outcome == name)
        assert own.n == alone.n == size
        assert own.estimate == pytest.approx(alone.estimate, abs=0.3 * alone.std_error)
        assert own.std_error == pytest.approx(alone.std_error, rel=0.05)


def test_a_goal_that_one_arm_lacks_more_cannot_win():
    users, rng = enrolled(6_000, 1), np.random.default_rng(1)
    basket = rng.normal(50, 10, 6_000)
    buys = basket > np.where(users["arm"] == "B", 55, 50)  # B only drives off the small baskets
    table = users.assign(basket=np.where(buys, basket, np.nan), noise=rng.normal(size=6_000))
    result = orthostream.fit(table, outcomes=["basket", "noise"], **AB)
    assert (result.status, result.verdict.decision) == ("ready", "keep_running")
    assert codes(result) == {"uneven_missingness"}
    assert orthostream.fit(table, outcomes=["basket"], **AB).status == "unreliable"


def harmful(days, goal=0.3, **fields):
    """B raises the goal, and adds an error within an hour."""
    users = enrolled(1_000 * days, days)
    parts = users, acts(users, "y", 1, HOUR, goal), acts(users, "errors", 0.5, HOUR, extra=1, seed=1)
    return Estimator(**UNITS | {"outcomes": ["y", ERRORS], "window": "2d"} | fields), log_of(*parts)


def test_early_results_come_within_the_first_hour_and_ship_nothing():
    users = enrolled(3_000, 1 / 24)
    estimator = Estimator(**UNITS, outcomes=["y"], window="14d")
    events = acts(users, "y", 1, 600, extra=1)
    estimator.update(log_of(users, events, until=START + HOUR))
    result = estimator.estimate()
    early = result.effects[0].early
    expected = difference(users[: early.n], events, "y", 600, np.inf)[1]
    assert (early.horizon, early.estimate) == (600, pytest.approx(expected))
    assert 1_900 < early.n < 2_100
    assert early.cs[0] > 0.5
    assert (result.n, result.effects[0].estimate, result.verdict.decision) == (0, None, "keep_running")


def test_an_early_breach_rolls_back_despite_minimums_and_follows_edits():
    estimator, log = harmful(1, min_duration="14d", min_size=10**6)
    estimator.update(log)
    verdict = estimator.estimate().verdict
    assert (verdict.decision, "early result" in verdict.reason) == ("roll_back", True)
    for change in ({"margin": 5}, {"margin": "900%"}, {"role": "secondary"}, {"direction": "up"}):
        estimator.revise(outcomes=["y", ERRORS | change])
        assert estimator.estimate().verdict.guardrails_crossed == []
    estimator.revise(outcomes=["y", ERRORS | {"margin": "20%"}])
    result = estimator.estimate()
    assert (result.verdict.decision, result.revision) == ("roll_back", 5)
    with pytest.raises(InputError, match="changing window needs the events again"):
        estimator.revise(window="1d")


def test_a_crossed_guardrail_stays_on_record_when_the_harm_fades():
    estimator, rng = Estimator(**AB, outcomes=["y", ERRORS]), np.random.default_rng(0)
    for n, harm in ((1_000, 1), (19_000, 0)):
        is_b = rng.random(n) < 0.5
        estimator.update(
            {"arm": np.where(is_b, "B", "A"), "y": rng.normal(is_b), "errors": rng.normal(harm * is_b)}
        )
    result = estimator.estimate()
    assert result.effects[1].estimate < 0.1
    assert (result.verdict.decision, "was seen to raise errors" in result.verdict.reason) == (
        "roll_back",
        True,
    )


def test_a_stop_ends_one_comparison_with_the_windows_complete_by_then():
    users, rng, stop = enrolled(4_500, 6), np.random.default_rng(1), START + 4 * DAY
    before = users["at"] < stop
    users["arm"] = np.where(before & (rng.random(4_500) < 1 / 3), "C", users["arm"])
    events = acts(users, "y", 2, 2 * DAY)
    log = log_of(users, events)
    estimator = Estimator(**UNITS | {"allocation": dict.fromkeys("ABC", 1 / 3)}, outcomes=["y"], window="2d")
    estimator.update(log[log["at"] < stop])
    estimator.set_allocation({"A": 0.5, "B": 0.5}, at=stop)
    estimator.update(log[log["at"] >= stop])
    estimator.close(START + 9 * DAY)
    result = estimator.estimate()
    expected = difference(users[users["arm"] != "B"], events, "y", 2 * DAY, stop)
    assert (result.effects[1].n, result.effects[1].estimate) == pytest.approx(expected)
    assert (result.effects[0].n, result.n, result.problems) == ((users["arm"] != "C").sum(), 4_500, [])


def test_units_that_a_stop_cut_short_are_no_sign_of_drift():
    users = enrolled(24_000, 6)
    estimator = Estimator(**UNITS, outcomes=["y"], window="1d", covariates=["x"], learner="linear")
    estimator.update(users.assign(y=users["x"]))
    estimator.set_allocation({"A": 1})
    estimator.close(START + 9 * DAY)
    assert estimator.estimate().problems == []


def ramped():
    """No effect, as the share goes from 10% to 50% and the outcome rises."""
    parts = [enrolled(4_000, 1, seed, share, first_day=seed) for seed, share in enumerate([0.1, 0.5])]
    table = pd.concat(parts, ignore_index=True)
    return table.assign(y=table["x"] + 3 * (table.index >= 4_000))


@pytest.mark.parametrize("units", [False, True])
def test_the_split_applies_by_event_time_in_any_order_of_arrival(units):
    fields = {"unit": "user", "window": "1h", "lateness": "3d"} if units else {}
    estimator = Estimator(**AB | {"allocation": {"A": 1, "B": 0}} | fields, outcomes=["y"], time="at")
    estimator.set_allocation({"A": 0.5, "B": 0.5}, at=pd.Timestamp(START + DAY, unit="s"))
    estimator.set_allocation({"A": 0.9, "B": 0.1}, at=START)
    estimator.update(ramped().sample(frac=1, random_state=0))
    estimator.close(START + 3 * DAY)
    result = estimator.estimate()
    assert (result.problems, result.n) == ([], 8_000)
    assert errors_off(result, 0) < 2.5


@pytest.mark.parametrize("declared", [False, True])
def test_rows_with_no_time_take_no_split_in_a_ramp(declared):
    table, spec = ramped(), {"outcomes": ["y"], "treatment": "arm", "control": "A", "time": "at"}
    table.loc[::4, "at"] = np.nan
    if declared:
        estimator = Estimator(**spec, allocation={"A": 0.9, "B": 0.1})
        estimator.set_allocation({"A": 0.5, "B": 0.5}, at=START + DAY)
        estimator.update(table)
    result = estimator.estimate() if declared else orthostream.fit(table, **spec)
    assert (result.status, result.n, result.counts) == ("ready", 6_000, {"missing_time": 2_000})
    assert (errors_off(result, 0) < 2.5, "missing_time" in codes(result)) == (True, True)
    assert orthostream.fit(table[4_000:], **spec).n == 4_000  # one split needs no time


def test_a_ramp_that_is_declared_late_is_mended_while_windows_are_open():
    for fields, found in (({"unit": "user", "window": "3d"}, set()), ({}, {"late_allocation"})):
        estimator = Estimator(**AB | {"allocation": {"A": 0.9, "B": 0.1}} | fields, outcomes=["y"], time="at")
        estimator.update(ramped())
        assert "split_changed" in codes(estimator.estimate())
        estimator.set_allocation({"A": 0.5, "B": 0.5}, at=START + DAY)
        estimator.close(START + 9 * DAY)
        result = estimator.estimate()
        assert codes(result) & {"late_allocation"} == found
        assert result.status == ("unreliable" if found else "ready")
        assert found or errors_off(result, 0) < 2.5


def test_a_stop_that_is_declared_after_later_windows_were_counted_is_reported():
    estimator, log = harmful(5)
    estimator.update(log)
    estimator.set_allocation({"A": 1}, at=START + 4 * DAY)
    assert "late_allocation" in {problem.code for problem in estimator.estimate().problems if problem.serious}


@pytest.mark.parametrize("unit", [None, "user"])
def test_a_ramp_in_a_file_is_adjusted_for_or_reported(unit):
    spec = {"outcomes": ["y"], "treatment": "arm", "control": "A", "time": "at", "unit": unit}
    table = ramped().sample(frac=1, random_state=0)
    result = orthostream.fit(table, **spec)
    assert (codes(result), errors_off(result, 0) < 2.5) == ({"ramp_adjusted"}, True)
    declared = orthostream.fit(table, **spec, allocation={"A": 0.7, "B": 0.3})
    assert (codes(declared), declared.verdict) == ({"split_changed"}, None)


def test_a_holdout_and_a_start_at_all_control_are_no_problem():
    estimator = Estimator(**AB | {"allocation": {"A": 1, "B": 0, "held out": 0}}, outcomes=["y"])
    estimator.update({"arm": np.full(500, "A"), "y": np.arange(500.0)})
    assert estimator.estimate().verdict.decision == "keep_running"
    estimator.set_allocation({"A": 0.5, "B": 0.5})
    users = enrolled(2_000, 1)
    estimator.update(users.assign(y=users["x"] + (users["arm"] == "B")))
    estimator.update({"arm": np.full(300, "held out"), "y": np.zeros(300)})
    result = estimator.estimate()
    assert (result.problems, result.verdict.decision, result.effects[0].n) == ([], "ship", 2_000)
    assert result.counts == {"holdout": 300}


def test_close_is_final(tmp_path):
    estimator, log = harmful(3)
    estimator.update(log)
    estimator.close()
    before = estimator.estimate()
    estimator.save(tmp_path / "saved")
    estimator = Estimator.load(tmp_path / "saved")
    estimator.update(enrolled(100, 1, seed=1))
    estimator.close(START + 99 * DAY)
    after = estimator.estimate()
    assert (after.effects, after.verdict, after.counts["after_close"]) == (
        before.effects,
        before.verdict,
        100,
    )
    with pytest.raises(InputError, match="closed"):
        estimator.set_allocation({"B": 1})


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"unit": "user", "window": "1d"},
        {"unit": "user", "window": "2d", "outcomes": ["x", {"name": "day", "column": "x", "window": "1d"}]},
    ],
)
def test_a_close_in_hindsight_takes_back_what_came_later(fields):
    users, until = enrolled(3_000, 10), START + 6 * DAY
    users.loc[users["at"] > until, ["arm", "x"]] = "B", 5.0  # everyone was given the winner
    spec = AB | {"time": "at", "outcomes": ["x"]} | fields
    estimator = Estimator(**spec)
    estimator.update(users)
    assert estimator.estimate().status == "unreliable"
    estimator.close(until)
    result, expected = estimator.estimate(), orthostream.fit(users, **spec, until=until)
    assert (result.status, result.n, result.skipped) == ("ready", expected.n, expected.skipped)
    assert [effect.n for effect in result.effects] == [effect.n for effect in expected.effects]
    assert result.theta == pytest.approx(expected.theta)
    assert max(estimator.history().time) <= until


def test_a_refit_that_was_under_way_does_not_bring_rows_back():
    users, until = enrolled(1_000, 10), START + 6 * DAY
    stream = Stream(Spec.parse(AB | {"time": "at", "outcomes": ["x"]}))
    read = Reader(stream.layout).read
    stream.add(read(users[500:700]))
    under_way = stream.plan_refit(settle=True)
    stream.add(read(users[:500]))
    stream.close(until=until)
    stream.install(under_way())
    stream.settle()
    expected = users[users["at"] <= until].groupby("arm")["x"].mean().diff().iloc[-1]
    assert stream.theta == pytest.approx([expected])


@pytest.mark.parametrize("fields", [{}, {"unit": "user", "window": "1d"}])
def test_a_close_in_hindsight_is_reported_where_the_rows_are_gone(fields):
    users = enrolled(24_000, 10)
    for until, found in ((START + 5 * DAY, [True]), (users["at"].max(), [])):
        estimator = Estimator(**AB, **fields, time="at", outcomes=["x"])
        estimator.update(users)
        estimator.close(until)
        assert [p.serious for p in estimator.estimate().problems if p.code == "late_close"] == found


@pytest.mark.parametrize(("shift", "status"), [(0, "ready"), (2, "unreliable")])
def test_a_few_rows_that_cannot_be_taken_back_decide_nothing(shift, status):
    users, until = enrolled(24_000, 10), START + 9.7 * DAY
    users["x"] += shift * ((users["at"] > until) & (users["arm"] == "B"))
    estimator = Estimator(**AB, time="at", outcomes=["x"])
    estimator.update(users)
    estimator.close(until)
    assert (estimator.estimate().status, codes(estimator.estimate())) == (status, {"late_close"})


@pytest.mark.parametrize("until", [20231117, "20231117", 20231117000000, "202311170000"])
def test_until_may_be_a_compact_date(until):
    users = enrolled(300, 5)
    result = orthostream.fit(users, **AB, time="at", outcomes=["x"], until=until)
    assert result.n == (users["at"] <= pd.Timestamp("2023-11-17").timestamp()).sum()


@pytest.mark.parametrize("days", [7.3, 9, 14.1, 17])
def test_rows_after_a_weekend_are_not_misdated(days):
    users = enrolled(round(400 * days), days)
    users = users[(users["at"] - START) // DAY % 7 < 5]
    result = orthostream.fit(users, **UNITS, outcomes=["x"], window=pd.Timedelta(hours=1))
    assert (result.n, "misdated_events" in codes(result)) == (len(users), False)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("kind", ["ramped down", "dates", "an outage", "a shutdown", "a quiet second week"])
def test_an_irregular_log_loses_no_finished_unit(kind, live):
    users = enrolled(6_000, 12.2)
    day, is_tenth = (users["at"] - START) / DAY, users["user"] % 10 == 0
    users = {
        "ramped down": users[(day < 9) | is_tenth],
        "dates": users.assign(at=START + DAY * (day // 1)),
        "an outage": users[~day.between(11.5, 12.1)],
        "a shutdown": users.assign(at=users["at"] + 7 * DAY * (day > 10)),
        "a quiet second week": enrolled(9_000, 15).query(
            "(at - @START) // @DAY % 7 < 5 and (user < 3_000 or user % 8 == 0)"
        ),
    }[kind]
    spec = UNITS | {"outcomes": ["x"], "window": "1d"}
    if live:
        estimator = Estimator(**spec)
        estimator.update(users)
        estimator.close()
    result = estimator.estimate() if live else orthostream.fit(users, **spec)
    assert result.effects[0].n == (users["at"] + DAY <= users["at"].max()).sum()
    assert (result.status, "misdated_events" in codes(result)) == ("ready", False)


def sooner(days):
    """An export of a running test, in which B acts within an hour and A within a day."""
    users = enrolled(1_000 * days, days)
    is_b = users["arm"] == "B"
    events = log_of(acts(users[is_b], "y", 1, HOUR), acts(users[~is_b], "y", 1, DAY, seed=1))
    return log_of(users, events, until=START + days * DAY), UNITS | {"outcomes": ["y"], "window": "1d"}


@pytest.mark.parametrize("door", ["fit", "live", "file"])
@pytest.mark.parametrize("fault", ["a few outcomes", "a burst", "a time zone", "days ahead"])
def test_rows_dated_a_little_past_the_end_close_no_window(fault, door):
    log, spec = sooner(4)
    end, draw = log["at"].max(), np.random.default_rng(0).random(len(log))
    complete = (log["arm"].notna() & (log["at"] + DAY <= end)).sum()
    misdated = {
        "a few outcomes": log[log["y"] == 1][-16:].assign(at=end + 20 * HOUR),
        "a burst": log[draw < 0.04].assign(at=end + 9 * HOUR + HOUR * draw[draw < 0.04]),
        "a time zone": log[draw < 0.015].assign(at=log["at"] + 11 * HOUR),
        "days ahead": log[draw < 0.015].assign(at=log["at"] + 3 * DAY),
    }[fault]
    log = log_of(log, misdated[misdated["at"] > end].assign(user=lambda rows: -1 - rows["user"]))
    if door == "fit":
        result = orthostream.fit(log, **spec)
    else:
        stream = Stream(Spec.parse(spec))
        batch = Reader(stream.layout).read(log)
        if door == "file":
            batch.values = batch.values[table_order(stream.layout, batch.values)]
        stream.add(batch)
        assert door == "live" or stream.n <= complete
        stream.close()
        stream.settle()
        result = stream.result()
    assert result.effects[0].n == pytest.approx(complete, abs=25)  # who enrol in half an hour
    assert (errors_off(result, 0) < 2.5, "misdated_events" in codes(result)) == (True, True)


def test_close_keeps_the_windows_that_a_run_of_later_events_has_ended():
    users = enrolled(600, 1)
    estimator = Estimator(**UNITS, outcomes=["y"], window="2d")
    estimator.update(log_of(users, acts(users, "y", 2, HOUR)))
    estimator.update(enrolled(400, 0.01, seed=1, first_day=9)[["user", "at"]].assign(y=1))
    estimator.close()
    assert estimator.estimate().effects[0].n == 600


@pytest.mark.parametrize("within", [HOUR, 20 * HOUR, 5 * DAY])
def test_outcomes_that_trail_off_after_enrolment_are_not_misdated(within):
    users = enrolled(3_000, 3)
    log = log_of(users, acts(users, "y", 0.2, within))
    result = orthostream.fit(log, **UNITS, outcomes=["y"], window=within)
    assert result.effects[0].n == (users["at"] + within <= log["at"].max()).sum()


def test_a_file_reports_exposures_from_long_before_the_test():
    log = log_of(enrolled(500, 3), enrolled(10, 1, seed=1, first_day=-900))
    assert "misdated_events" in codes(orthostream.fit(log, **UNITS, outcomes=["x"], window="1h"))


def test_a_ramp_in_a_file_with_a_quantile_is_refused_by_name():
    users = log_of(enrolled(500, 1, share=0.1), enrolled(500, 1, seed=1, first_day=1))
    with pytest.raises(InputError, match="as in a ramp"):
        orthostream.fit(
            users, treatment="arm", control="A", time="at", outcomes=[{"name": "x", "quantile": 0.5}]
        )


def test_a_plan_counts_the_units_that_will_have_no_value():
    users = enrolled(4_000, 4)
    full, half = (
        orthostream.plan(table, outcomes=["x"], detect=0.1, time="at")
        for table in (users, users.assign(x=users["x"][::2]))
    )
    assert half.units_per_day == full.units_per_day
    assert half.units == pytest.approx(2 * full.units, rel=0.1)


def test_a_long_wait_is_written_in_plain_digits():
    users = enrolled(300, 3)
    result = orthostream.fit(users, **AB, time="at", outcomes=["x"], min_duration="1190d")
    assert "of at least 1,190 days" in result.verdict.reason


def test_an_empty_table_cannot_size_a_test():
    with pytest.raises(InputError, match="give more"):
        orthostream.plan(enrolled(0, 1), treatment="arm", outcomes=["x"], detect=0.1)


@pytest.mark.parametrize(("arm", "decision"), [("B", "keep_running"), ("A", "ship")])
def test_a_guardrail_that_an_arm_lacks_more_does_not_clear_it(arm, decision):
    users = enrolled(4_000, 1)
    is_lost = (users["arm"] == arm) & (users["x"] > 1)
    table = users.assign(y=users["x"] + (users["arm"] == "B"), errors=users["x"].mask(is_lost))
    verdict = orthostream.fit(table, **AB, outcomes=["y", ERRORS | {"margin": 1}]).verdict
    assert (verdict.decision, "lacks it more often" in verdict.reason) == (decision, arm == "B")


@pytest.mark.parametrize(("n", "decision"), [(1_500, "keep_running"), (8_000, "roll_back")])
def test_a_quantile_guardrail_with_no_margin_waits_for_its_interval(n, decision):
    users = enrolled(n, 1)
    is_b = users["arm"] == "B"
    table = users.assign(y=users["x"] + is_b, errors=np.exp(users["x"] / 4) * (1 + is_b))
    result = orthostream.fit(table, **AB, outcomes=["y", ERRORS | {"quantile": 0.99, "margin": None}])
    assert result.verdict.decision == decision


def test_misdated_rows_neither_complete_a_file_nor_meet_a_minimum_duration():
    users = enrolled(2_000, 3)
    events = acts(users, "y", 1, HOUR, extra=1)
    strays = enrolled(100, 3, seed=1, first_day=40), enrolled(20, 1, seed=2, first_day=-900)
    before = events.assign(at=events["at"] - 30 * DAY)
    log = log_of(users, events, before, *strays)
    result = orthostream.fit(log, **UNITS, outcomes=["y"], window="2d", min_duration="4d")
    assert result.effects[0].n == 20 + (users["at"] + 2 * DAY <= events["at"].max()).sum()
    assert "misdated_events" in codes(result)
    assert "of at least 4 days" in result.verdict.reason


@pytest.mark.parametrize(
    ("crashes", "margin", "decision"), [(0, 0.01, "ship"), (0, 1e-4, "keep_running"), (50, 1e-4, "roll_back")]
)
def test_a_rare_guardrail_is_judged_by_exact_bounds(crashes, margin, decision):
    users = enrolled(10_000, 1)
    is_b = users["arm"] == "B"
    table = users.assign(y=users["x"] + is_b, errors=is_b & (is_b.cumsum() <= crashes))
    result = orthostream.fit(table, **AB, outcomes=["y", ERRORS | {"margin": margin}])
    assert (result.effects[1].cs, result.verdict.decision) == (None, decision)


@pytest.mark.parametrize(("first_day", "found"), [(-400, "misdated_events"), (0, "late_exposures")])
def test_exposures_from_before_the_test_are_misdated_rather_than_late(first_day, found):
    estimator = Estimator(**UNITS, outcomes=["x"], window="1h")
    estimator.update(enrolled(1_000, 8))
    estimator.update(enrolled(90, 1, seed=1, first_day=first_day).assign(x=np.nan))
    problems = estimator.estimate().problems
    assert [(problem.code, problem.serious) for problem in problems] == [(found, found == "late_exposures")]


def test_a_verdict_says_what_it_has_not_seen():
    users = enrolled(3_000, 3)
    log = log_of(users, acts(users, "y", 1, HOUR, extra=1), acts(users, "z", 1, HOUR, seed=1))
    guardrail = {"name": "errors", "role": "guardrail"}
    for outcome, decision, words in (
        (guardrail, "keep_running", "no event has had a value"),
        (guardrail | {"column": "z", "window": "9d"}, "keep_running", "too few"),
        (guardrail | {"role": "secondary"}, "ship", "raises y"),
        ("z", "ship", "z is unresolved (it could be as much as"),
    ):
        estimator = Estimator(**UNITS, outcomes=["y", outcome], window="1h")
        estimator.update(log.assign(errors=np.nan))
        verdict = estimator.estimate().verdict
        assert (verdict.decision, words in verdict.reason) == (decision, True)


def test_needed_counts_the_units_that_are_pending():
    users = enrolled(4_000, 4)
    estimator = Estimator(**UNITS, outcomes=[{"name": "y", "detect": 0.05}], window="2d")
    estimator.update(log_of(users, acts(users, "y", 1, HOUR)))
    result = estimator.estimate()
    needed = result.effects[0].needed
    assert needed.events + 4_000 == pytest.approx(4 * ((3.13 + 0.84) / 0.05) ** 2, rel=0.1)
    assert needed.seconds == pytest.approx((needed.events + result.pending) / 1_000 * DAY, rel=0.01)


def slips():
    users = enrolled(4_000, 4).assign(device=lambda rows: np.where(rows["x"] > 0, "phone", "desktop"))
    events, is_b = acts(users, "y", 1, 6 * HOUR, extra=0.5), users["arm"] == "B"
    yield "unbalanced_covariate", [users.assign(x=users["x"] + 0.3 * is_b), events]
    yield "unbalanced_covariate", [users.assign(x=users["x"].mask(is_b & (users.index % 5 == 0))), events]
    yield (
        "split_differs_by_segment",
        [users.assign(device=users["device"].mask(is_b & (users.index % 9 == 0), "app")), events],
    )
    yield "segment_not_on_exposure", [users.assign(device=None), events.assign(device="phone")]
    yield "outcomes_before_exposure", [users, events.assign(at=events["at"] // DAY * DAY)]
    yield "outcomes_before_exposure", [users, events.assign(at=events["at"] - 5 * HOUR)]
    yield (
        "outcomes_without_exposure",
        [users, events.assign(user=events["user"] + 10**9 * (events["user"] % 2))],
    )
    yield None, [users, events]


@pytest.mark.parametrize(("code", "parts"), list(slips()))
def test_each_slip_is_named(code, parts):
    spec = UNITS | {"outcomes": ["y"], "window": "1d", "covariates": ["x"], "segments": ["device"]}
    estimator = Estimator(**spec, learner="linear")
    estimator.update(log_of(*parts))
    result = estimator.estimate()
    assert codes(result) - {"too_few_events"} == ({code} if code else set())
    harmless = (None, "segment_not_on_exposure", "outcomes_without_exposure")
    assert result.status == ("ready" if code in harmless else "unreliable")


@pytest.mark.parametrize("slope", [0, 0.3])
def test_the_chance_of_treatment_is_told_from_the_propensity(slope):
    rng = np.random.default_rng(0)
    chance = 1 / (1 + np.exp(0.5 * (slope == 0) - slope * rng.normal(size=4_000)))
    d = rng.random(4_000) < chance
    for p, found in ((chance, {"propensity_of_treatment"}), (np.where(d, chance, 1 - chance), set())):
        table = {"d": d, "p": p, "y": rng.normal(size=4_000)}
        assert codes(orthostream.fit(table, outcomes=["y"], treatment="d", propensity="p")) == found


def test_the_history_is_on_the_rows_own_clock_however_they_are_batched():
    table = enrolled(3_000, 3)
    table["y"] = table["x"] + np.where(table.index < 1_000, 4, -1) * (table["arm"] == "B")
    spec, histories = AB | {"outcomes": ["y"], "time": "at"}, []
    for size in (3_000, 37):
        estimator = Estimator(**spec)
        for start in range(0, 3_000, size):
            estimator.update(table[start : start + size])
            estimator.estimate()
        histories.append(estimator.history())
    shuffled = table.sample(frac=1, random_state=0)
    for history in (*histories, fit_stream(shuffled, spec, history=True).history()):
        means = [table[:n].groupby("arm")["y"].mean().diff().iloc[-1] for n in histories[0].n]
        assert (history.n, history.effects[0].estimate) == (histories[0].n, pytest.approx(means))
        assert history.time == pytest.approx(table["at"].iloc[np.array(history.n) - 16].tolist(), abs=1)
    assert fit_stream(shuffled, spec | {"time": None}, history=True).history().n == []
