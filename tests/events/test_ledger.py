from itertools import pairwise

import numpy as np
import pytest

from orthostream import storage
from orthostream.data.layout import Layout
from orthostream.data.readers import Reader
from orthostream.errors import SpecError
from orthostream.ingest import units as ledger
from orthostream.ingest.problems import unit_problems
from orthostream.ingest.units import UnitLedger
from orthostream.spec import Spec
from tests.events.logs import LATENESS, SPEC, WINDOW, roll_up, simulate


class Books:
    """A ledger, fed as a stream feeds it, and the rows that it has given."""

    def __init__(self, finished=False, **changes):
        self.layout = Layout(Spec.parse(SPEC | {"event_id": None} | changes))
        self.ledger = UnitLedger.start(self.layout, finished)
        self.exposed = np.zeros((0, self.layout.width + self.layout.stamps))
        self.rollups, self.sent = [], 0

    def add(self, events):
        values = Reader(self.layout).read(events).values
        arrival = self.sent + np.arange(len(values))
        self.sent += len(values)
        stamped = np.column_stack([values, *[arrival] * self.layout.stamps])
        rollups, exposed = self.ledger.add(self.layout, stamped)
        self.rollups, self.exposed = self.rollups + rollups, np.vstack([self.exposed, exposed])
        return self

    def close(self, until=np.inf):
        self.rollups += self.ledger.finish(self.layout, until)[0]
        return self

    def rows_at(self, end=None, kind="complete"):
        parts = [getattr(rollup, kind) for rollup in self.rollups]
        return np.vstack([self.exposed[:0], *(p.values[p.ends == end] if end else p.values for p in parts)])

    @property
    def rows(self):
        return self.rows_at()

    def pass_time(self, at):
        """Other users' activity, with neither an exposure nor an outcome."""
        return self.add([{"user": f"passer-by {number}", "at": at} for number in range(31)])

    @property
    def outcomes(self):
        return self.rows[:, self.layout.outcomes].ravel().tolist()

    @property
    def problems(self):
        """But for the one that `pass_time` causes."""
        found = unit_problems(
            self.layout.spec, self.ledger.counts(), LATENESS, self.ledger.out_of_range, self.sent
        )
        return {problem.code: problem.serious for problem in found if problem.code != "empty_events"}

    def count(self, name):
        return self.ledger.counts()[name]

    def assert_equal(self, rolled_up):
        expected = Reader(self.layout).read(rolled_up).values
        np.testing.assert_allclose(self.rows[:, :-2], expected, rtol=1e-13, atol=1e-12)


def exposure(user, at, variant="A", **more):
    return {"user": user, "at": at, "variant": variant, "age": 30} | more


def purchase(user, at, revenue=5):
    return {"user": user, "at": at, "revenue": revenue}


@pytest.mark.parametrize("aggregate", ["sum", "count", "max", "mean", "any", "min"])
@pytest.mark.parametrize("window", [WINDOW, LATENESS / 5])
def test_a_disordered_log_rolls_up_as_pandas_does(aggregate, window):
    log = simulate(1_500, seed=1, repeats=0)
    books = Books(outcomes=[{"name": "revenue", "aggregate": aggregate}], window=window).add(log)
    assert len(books.rows) > 1_200
    assert books.ledger.pending == 1_500 - len(books.rows)
    books.close().assert_equal(roll_up(log, aggregate, window))
    assert len(books.exposed) == books.count("units") == 1_500
    assert books.count("several_arms") == (log.groupby("user")["variant"].nunique() > 1).sum() > 0
    assert books.count("late_outcomes") == books.count("late_exposures") == 0
    kinds = ("outcome_events", "outcomes_outside_window", "outcomes_without_exposure")
    assert sum(map(books.count, kinds)) == log["revenue"].count()


@pytest.mark.parametrize("seed", range(4))
def test_batches_and_restarts_change_nothing(seed, monkeypatch):
    monkeypatch.setattr(ledger, "_RUN_EVENTS", 50)
    random = np.random.default_rng(seed)
    log = simulate(500, seed)
    log["at"] = log["at"].round(-2)  # ties
    log.loc[random.random(len(log)) < 0.05, "at"] -= 3 * WINDOW  # stragglers
    log.loc[random.random(len(log)) < 0.02, "at"] += 1e8
    whole, pieces = Books(retention=100).add(log).close(), Books(retention=100)
    cuts = [0, *sorted(random.integers(0, len(log), 80)), len(log)]
    for start, stop in pairwise(cuts):
        pieces.add(log[start:stop])
        pieces.ledger = storage.loads(storage.dumps(pieces.ledger))
    assert pieces.close().rows.tobytes() == whole.rows.tobytes()
    assert pieces.rows_at(kind="early").tobytes() == whole.rows_at(kind="early").tobytes()
    assert pieces.exposed.tobytes() == whole.exposed.tobytes()
    assert pieces.ledger.counts() == whole.ledger.counts()
    assert whole.ledger.index.size < 400


def test_sweeps_lose_nothing(monkeypatch):
    monkeypatch.setattr(ledger, "_RUN_EVENTS", 50)
    log = simulate(1_500, seed=2, repeats=0)
    books = Books(retention=2 * WINDOW).add(log).close()
    books.assert_equal(roll_up(log))
    assert books.ledger.index.size < 600


def test_a_finished_table_may_be_in_any_order():
    log = simulate(800, seed=3, repeats=0)
    Books(finished=True).add(log.sample(frac=1, random_state=0)).close().assert_equal(roll_up(log))


def test_a_finished_table_needs_neither_time_nor_window():
    books = Books(finished=True, time=None, window=None, lateness=None)
    events = [purchase(1, 0), exposure(1, 0, "B"), exposure(2, 0), exposure(1, 0, "A", revenue=2)]
    assert books.add(events).close().outcomes == [7, 0]
    assert books.rows[:, books.layout.arm].tolist() == [1, 0]


@pytest.mark.parametrize("lacking", [{"window": None}, {"window": None, "time": None, "lateness": None}])
def test_a_stream_needs_time_and_window(lacking):
    with pytest.raises(SpecError, match=r"needs time .* and window"):
        Books(**lacking)


def test_a_unit_closes_only_after_its_window_and_the_lateness():
    books = Books().add([exposure(1, 0), purchase(1, 0), purchase(1, WINDOW), purchase(1, WINDOW + 1)])
    assert books.pass_time(WINDOW + LATENESS).outcomes == []
    assert books.pass_time(WINDOW + LATENESS + 1).outcomes == [10]


def test_an_earlier_exposure_replaces_a_later_one():
    books = Books().add([exposure(1, 100, "B"), purchase(1, 50), exposure(1, 10, "A", age=20)]).close()
    assert books.rows[0, [0, 1, 2, -1]].tolist() == [20, 5, 0, 2]
    assert books.count("several_arms") == 1


@pytest.mark.parametrize("position", [0, 1, 150])
@pytest.mark.parametrize("burst", [1, 100])
@pytest.mark.parametrize("wild", [0, 4e9])
def test_one_wild_clock_closes_no_other_window(position, burst, wild):
    events = [exposure(user, 1.7e9 + user) for user in range(200)]
    events[position:position] = [exposure("wild", wild + tick) for tick in range(burst)]
    books = Books().add(events + [purchase(user, 1.7e9 + 300) for user in range(200)])
    assert books.ledger.pending >= 200
    assert sum(books.close().outcomes) == 1_000


def test_a_jump_in_time_ends_windows_once_enough_events_bear_it_out():
    books = Books().add([exposure(user, user) for user in range(1_000)])
    books.add([exposure(user, 1e7 + user) for user in range(1_000, 1_450)])
    assert len(books.rows) == 0
    books.add([exposure(user, 1e7 + user) for user in range(1_450, 1_550)])
    assert (len(books.rows), books.ledger.pending) == (1_000, 550)


@pytest.mark.parametrize("ahead", [2 * WINDOW, 30 * 86_400])
@pytest.mark.parametrize("misdated", [slice(1_000, 1_016), slice(1_200, 1_700), slice(1, None, 3)])
def test_a_minority_of_misdated_rows_ends_no_window(ahead, misdated):
    users = np.arange(3_000)
    at = 1.7e9 + users / 10
    at[misdated] += ahead
    books = Books().add(
        {"user": users, "at": at, "variant": np.full(3_000, "A"), "age": at, "revenue": users}
    )
    assert len(books.rows) == 0


@pytest.mark.parametrize(("gap", "each"), [(86_400, 300), (7 * 86_400, 300), (5 * WINDOW, 1)])
def test_the_clock_keeps_up_with_daily_batches_and_with_a_trickle(gap, each):
    books = Books().add([exposure(user, 1.7e9 + user // each * gap) for user in range(3_000)])
    assert books.ledger.pending <= each + 50


OWN_WINDOWS = [
    {"name": "soon", "column": "revenue", "window": 900},
    {"name": "all", "column": "revenue"},
    {"name": "later", "column": "revenue", "window": [1_200, 3_000], "aggregate": "max"},
]


@pytest.mark.parametrize("finished", [False, True])
def test_each_outcome_has_its_own_window_and_early_horizons(finished):
    log, until = simulate(1_500, seed=4, repeats=0), 1.7e9 + 40_000
    log = log[log["at"] <= until]
    books = Books(finished, outcomes=OWN_WINDOWS).add(log).close(until)
    cases = [
        ("complete", 1, "sum", 0, WINDOW),
        ("complete", 0, "sum", 0, 900),
        ("complete", 2, "max", 1_200, 3_000),
    ]
    for kind, column, aggregate, start, end in [*cases, ("early", 1, "sum", 0, 600)]:
        expected = roll_up(log, aggregate, end, start).query("at + @end <= @until")
        totals = books.rows_at(end, kind)[:, books.layout.outcomes]
        np.testing.assert_allclose(totals[:, column], expected["revenue"])
        assert kind == "early" or np.isnan(np.delete(totals, column, axis=1)).all()
    assert books.count("unfinished_units") == books.count("units") - len(books.rows_at(WINDOW)) > 50


@pytest.mark.parametrize("finished", [False, True])
def test_listed_values_are_those_behind_each_total(finished, monkeypatch):
    monkeypatch.setattr(ledger, "_RUN_EVENTS", 50)
    books = Books(finished, outcomes=OWN_WINDOWS[:2], retention=2 * WINDOW)
    books.ledger.lists[:] = True
    books.add(simulate(800, seed=5, repeats=0))
    assert finished or len(books.ledger.listed) < 600  # of about 2,000, as closed units' are forgotten
    for rollup in books.close(1.7e9 + 45_000).rollups:
        for rows in (rollup.complete, rollup.early):
            totals = np.zeros((len(rows), 2))
            np.add.at(totals, tuple(rows.listed[:, :2].T.astype(int)), rows.listed[:, 2])
            np.testing.assert_allclose(totals, np.nan_to_num(rows.values[:, books.layout.outcomes]))
    assert sum(len(rollup.complete.listed) for rollup in books.rollups) > 500


def test_the_stream_recovers_from_a_run_of_wild_times():
    books = Books().pass_time(4e9).pass_time(0).add([exposure(1, 10), purchase(1, 20)])
    assert books.pass_time(2 * WINDOW).outcomes == [5]


def test_an_exposure_past_the_lateness_still_finds_its_outcomes():
    books = Books().add([purchase(1, 20), purchase(2, 5), purchase(3, 5), purchase(3, 20)]).pass_time(WINDOW)
    assert books.add([exposure(user, 10) for user in (1, 2, 3)]).close().outcomes == [5, 0, 0]
    assert books.count("late_outcomes") == 1  # unit 3's were merged before its exposure could part them


def test_what_comes_too_late_is_counted_and_reported():
    books = Books().add([exposure(user, 0) for user in range(40)]).pass_time(3 * WINDOW)
    books.add(exposure("straggler", 0)).add([purchase(user, 10) for user in range(12)]).close()
    assert books.outcomes == [0] * 40
    assert (books.ledger.skipped, books.count("late_outcomes")) == (1, 12)
    assert books.problems == {"late_outcomes": True, "late_exposures": False}


def test_a_closed_unit_is_not_enrolled_again_while_it_stays_active(monkeypatch):
    monkeypatch.setattr(ledger, "_RUN_EVENTS", 10)
    books = Books(retention=10 * WINDOW).add([exposure(user, 0) for user in range(20)])
    for hour in range(1, 30):
        books.pass_time(hour * WINDOW).add(exposure(0, hour * WINDOW, "B"))
    assert (books.count("units"), books.count("several_arms")) == (20, 1)
    assert books.add(exposure(1, 30 * WINDOW)).count("units") == 21


def test_a_ratio_rolls_up_both_columns():
    books = Books(outcomes=[{"name": "basket", "numerator": "revenue", "denominator": "orders"}])
    orders = [purchase(1, at, at) | {"orders": 1} for at in (3, 4)]
    assert books.add([exposure(1, 0), exposure(2, 1), *orders]).close().outcomes == [7, 2, 0, 0]


def test_a_total_that_the_model_cannot_take_is_reported():
    books = Books(model="logistic_plm", control=None, allocation=None)
    books.add([exposure(1, 0, 0.5), purchase(1, 1, 1), purchase(1, 2, 1)]).pass_time(2 * WINDOW)
    assert np.isnan(books.outcomes).all()
    assert "outcome_out_of_range" in books.problems


def test_a_window_that_has_not_ended_gives_no_row():
    assert Books().add([exposure(1, 0)]).close(WINDOW - 1).outcomes == []
    assert Books().add([exposure(1, 0)]).close(WINDOW).outcomes == [0]


def test_outcomes_that_never_meet_an_exposure_are_reported():
    books = Books().add([purchase(user, 0) for user in range(20)]).pass_time(WINDOW)
    assert books.problems == {"outcomes_without_exposure": False}


def test_units_are_compact():
    names = list("abcde")
    books, units = Books(covariates=names, window=1e6), np.arange(100_000)
    table = dict.fromkeys(["user", "at", *names], units) | {"revenue": units * np.nan}
    books.add(table | {"variant": np.where(units % 2, "A", "B")})
    assert len(storage.dumps(books.ledger)) < books.ledger.nbytes < 190 * len(units)
    assert books.close().ledger.nbytes < 55 * len(units)


def test_events_with_a_misspelt_key_are_counted_and_reported():
    books = Books().add([exposure("ada", 0), purchase("ada", 1)])
    assert books.count("empty_events") == 0
    books.add([{"user": "ada", "at": 2, "revenu": 5}])
    assert books.count("empty_events") == 1
    (problem,) = unit_problems(books.layout.spec, books.ledger.counts(), LATENESS, 0, 3)
    assert problem.code == "empty_events"
