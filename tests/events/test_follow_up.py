"""A log ends where its units fall silent, whatever rows are dated after that."""

import pytest

import orthostream
from orthostream import Estimator
from orthostream.data.readers import Reader
from orthostream.spec import Spec
from orthostream.stream import Stream
from tests.core.lives import DAY, END, HOUR, SPEC, START, complete, enrolled, export, misdated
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
