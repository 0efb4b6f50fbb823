import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import shop
from orthostream.sources import fields, lines
from orthostream.sources.problems import source_problems, stream_problems
from orthostream.sources.projection import Projector
from orthostream.spec.filters import JSON
from orthostream.spec.query import Query
from orthostream.spec.source import Source
from tests.sources.rollup import RollUp
from tests.sources.samples import event, exposure, order

SOURCE = Source.parse(shop.SOURCE)


def projection_of(source=SOURCE, **spec):
    return Projector(source, {"s": Query.parse(source, shop.stream_spec(0, **spec))})


def add(projection, events):
    table = fields.with_fields(pa.table({JSON: lines.as_column(lines.encode(events))}), projection.paths)
    projection.survey.note_fields(fields.field_names(table, table["event"]))
    projection.add(table)


def rows_of(cohort, with_leads=False):
    layout = cohort.layout
    rows = np.concatenate([np.zeros((0, layout.width)), *(batch.values for batch in cohort.rows())])
    units, times, is_exposure = rows[:, layout.unit], rows[:, layout.time], layout.is_exposure(rows)
    leads = np.zeros(len(rows), bool)
    leads[:-1] = ~is_exposure[:-1] & is_exposure[1:] & (units[:-1] == units[1:]) & (times[:-1] < times[1:])
    first_of_unit = np.isin(np.arange(len(rows)), np.unique(units, return_index=True)[1])
    return rows if with_leads else rows[~(leads & first_of_unit)]


def test_units_equal_a_roll_up_in_sql():
    events = shop.events(400, tests=2, exposed=0.9, lateness=5 * shop.DAY)
    projection = projection_of(exclude={"context.traits.bot": True})
    for start in range(0, len(events), 1000):
        add(projection, events[max(start - 50, 0) : start + 1000])  # with repeats
    cohort = projection.cohorts["s"]
    rows, layout = rows_of(cohort), cohort.layout
    expected = RollUp(events, without_bots=True).units("test-0")
    exposures = rows[~np.isnan(rows[:, layout.arm])]
    assert (np.diff(rows[:, layout.time]) >= 0).all()
    assert exposures[:, layout.time].tolist() == expected["start"]
    assert exposures[:, 0] == pytest.approx(expected["revenue_before"])
    assert sum(map(bool, expected["revenue_before"])) > 50
    for name, column in (("revenue", 0), ("orders", 1), ("checkout", 4)):
        totals = []
        for unit, start in exposures[:, [layout.unit, layout.time]]:
            own = (rows[:, layout.unit] == unit) & (rows[:, layout.time] <= start + shop.WINDOW)
            totals.append(np.nansum(rows[own, layout.outcomes.start + column]))
        assert totals == pytest.approx(expected[name])


@pytest.mark.parametrize(
    ("events", "before"),
    [
        ([order(99, "u", total=7), order(100, "u"), order(101, "u"), exposure(100, "u")], 7),
        ([order(0, "u"), order(20, "u", total=7), exposure(14 * shop.DAY + 10, "u")], 7),
        ([order(1, "u", total=7), exposure(100, "u", "d")], 7),
        (
            [
                order(1, None, "e", total=7),
                event("x", 2, "u", "e"),
                event("x", 3, "u", "d"),
                exposure(9, None, "d"),
            ],
            7,
        ),
        # Logging in after the exposure may be its effect.
        ([order(1, "u", total=7), exposure(100, None, "d"), event("x", 101, "u", "d")], 0),
    ],
)
def test_the_covariate_holds_only_what_was_known_before_the_exposure(events, before):
    projection = projection_of(outcomes=["revenue"])
    add(projection, events)
    assert rows_of(projection.cohorts["s"])[0, 0] == before


def test_an_exposure_is_led_by_the_last_outcome_that_preceded_it_in_the_test():
    projection = projection_of(outcomes=["revenue"], lookback=0)
    add(projection, [order(1, "old"), exposure(10, "first"), order(11, "u"), order(12, "u"), order(13, "v")])
    cohort = projection.cohorts["s"]
    rows_of(cohort)
    add(projection, [order(15, "first"), exposure(20, "u"), exposure(21, "old"), exposure(22, None, "d")])
    add(projection, [event("x", 23, "v", "d")])  # logging in reveals no past
    assert rows_of(cohort, with_leads=True)[:, cohort.layout.time].tolist() == [15, 12, 20, 21, 22]


_EVENTS = st.builds(
    lambda make, at, user, device: make(at, user, device),
    st.sampled_from(
        [exposure, lambda *a: exposure(*a, arm="old"), order, lambda *a: event("Cart Viewed", *a)]
    ),
    st.integers(1, 12),
    st.sampled_from([None, None, "u", "v"]),
    st.sampled_from([None, "d", "e", "f"]),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.lists(_EVENTS, min_size=1, max_size=3), min_size=2, max_size=5))
def test_live_rows_equal_those_with_hindsight_unless_marked_stale(batches):
    live, whole = (projection_of(outcomes=["revenue", "checkout"], lookback=5) for _ in range(2))
    given_live = []
    for batch in batches:
        add(live, batch)
        given_live.append(rows_of(live.cohorts["s"]))
    add(whole, [one for batch in batches for one in batch])

    def in_any_order(rows):
        return sorted(np.nan_to_num(rows, nan=-1).tolist())

    if not live.cohorts["s"].stale:
        assert in_any_order(np.concatenate(given_live)) == in_any_order(rows_of(whole.cohorts["s"]))


def test_a_cohort_that_skips_what_its_stream_has_goes_on_with_the_same_rows():
    events = shop.events(200, tests=1, exposed=1, lateness=0)
    fed, resumed = projection_of(), projection_of()
    for projection in (fed, resumed):
        add(projection, events[:2000])
    rows_of(fed.cohorts["s"])
    resumed.cohorts["s"].skip()
    for projection in (fed, resumed):
        add(projection, events[2000:])
    np.testing.assert_array_equal(rows_of(resumed.cohorts["s"]), rows_of(fed.cohorts["s"]))
    np.testing.assert_array_equal(resumed.cohorts["s"].values, fed.cohorts["s"].values)


def test_a_login_and_an_outcome_that_comes_early_need_no_rebuild():
    projection = projection_of(outcomes=["revenue"])
    cohort, given_rows = projection.cohorts["s"], []
    for one in (
        order(1, "u"),
        order(12, None, "d"),
        exposure(10, None, "d"),
        event("x", 20, "u", "d"),
        order(30, "u"),
    ):
        add(projection, [one])
        given_rows += rows_of(cohort).tolist()
    assert [row[cohort.layout.time] for row in given_rows] == [10, 12, 30]
    assert len({row[cohort.layout.unit] for row in given_rows}) == 1
    assert not cohort.stale


_ANYTHING = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.sampled_from(["{", '{"total": 1}', "1e999"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["total", "key", "value", "device", "type", "variation_id"]), inner, max_size=3
        )
    ),
    max_leaves=4,
)
_FIELDS = [
    "userId",
    "timestamp",
    "event",
    "messageId",
    "properties",
    "properties.total",
    "properties.variation_id",
    "context",
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.dictionaries(st.sampled_from(_FIELDS), _ANYTHING, max_size=2), min_size=1, max_size=4))
def test_no_event_stops_the_others(changes):
    attributes = {
        "covariates": ["properties.total"],
        "segments": ["context.device.type"],
        "exclude": {"context": 1},
    }
    projection = projection_of(**attributes)
    odd = [
        one | change | {"anonymousId": None}
        for change in changes
        for one in (exposure(5, "odd"), order(6, "odd"))
    ]
    add(projection, [*odd, exposure(1, "the user"), order(2, "the user", total=12.345)])
    rows = rows_of(cohort := projection.cohorts["s"])
    assert not np.isinf(rows).any()
    assert 12.345 in rows[:, cohort.layout.outcomes.start]
    assert all(problem.message for problem in stream_problems(projection, cohort))


def problems_after(events, source=SOURCE, **spec):
    projection = projection_of(source, **{"outcomes": ["revenue"]} | spec)
    add(projection, events)
    rows_of(projection.cohorts["s"])
    return projection, {p.code: p for p in stream_problems(projection, projection.cohorts["s"])}


def test_unusable_events_are_counted_by_cause_and_the_rest_go_on():
    good = [make(1, f"u{user}") for user in range(2000) for make in (exposure, order)]
    bad = [order(2), order("soon", "u1"), order(2, "u1", total="free"), order(2, "u1", total={"a": 1})]
    bad += [
        exposure(1, "w", arm="newer"),
        event("Experiment Viewed", 1, "w"),
        {"userId": "w", "timestamp": 1},
    ]
    projection, problems = problems_after(bad + good)
    counts = {cause: unusable.count for cause, unusable in projection.survey.unusable.items()}
    assert counts == dict.fromkeys(["no_id", "no_time", "unknown_arm", "no_experiment", "no_name"], 1) | {
        "not_a_number": 2
    }
    assert projection.survey.unusable["not_a_number"].examples[0]["properties.total"] == "free"
    assert projection.survey.experiments == {"test-0": {"new": 2000, "newer": 1}}
    assert not any(problem.serious for problem in problems.values())


@pytest.mark.parametrize(("every", "serious"), [(50, True), (51, False)])
def test_a_few_unreadable_values_are_serious_if_they_fall_in_one_arm(every, serious):
    events = [exposure(1, f"u{user}", arm=("old", "new")[user % 2]) for user in range(2000)]
    events += [order(2, f"u{user}", total=1 if user % every else "$1") for user in range(2000)]
    assert problems_after(events)[1]["not_a_number"].serious == serious


@pytest.mark.parametrize(
    ("metric", "spec", "words"),
    [
        ({"event": "order completed"}, {}, "Did you mean 'Order Completed'"),
        ({"event": "Order Completed", "value": "properties.totl"}, {}, "Did you mean 'properties.total'"),
        ({"event": "Order Completed", "where": {"properties.total": 5}}, {}, "meets its filter"),
        ({"event": "Order Completed"}, {"experiment": "test0"}, "Did you mean 'test-0'"),
        ({"event": "Order Completed"}, {"segments": ["property.total"]}, "Did you mean 'properties.total'"),
    ],
)
def test_what_matches_nothing_suggests_the_nearest_name(metric, spec, words):
    source = Source.parse({"metrics": {"revenue": metric}})
    projection, problems = problems_after([exposure(1, "u"), order(2, "u")], source, **spec)
    assert words in problems["no_match"].message
    assert bool(source_problems(projection)) == (not spec)


def test_an_id_that_everyone_shares_is_serious():
    assert problems_after([exposure(1, f"u{user}", "web") for user in range(1000)])[1]["shared_id"].serious
