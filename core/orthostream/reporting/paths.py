"""Recording what is shown, and handing it back as a path per effect."""

import numpy as np

from orthostream.engine.history import Point, next_point_after
from orthostream.engine.state import StreamState
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.reporting.effects import Snapshot, known, overall
from orthostream.result import History, Mark, Path

_LEAST_SHARE = 0.02  # so that a move of under about 0.4 standard errors never counts


def record(
    state: StreamState, model: Model, now: float | None, lead_up: dict[int, Array] | None = None
) -> Snapshot | None:
    """The present point, after any that `lead_up` to it.

    With a time column, points are on the rows' own clock and at fixed counts alone, so batching cannot matter.
    """
    log, snapshot, timed = state.history_log, overall(state, model), model.layout.time is not None
    if log is None or snapshot is None:
        return None
    points = dict(lead_up) if lead_up and not state.quantiles else {}  # a refit does not read quantiles
    if not timed or next_point_after(state.n - 1) == state.n:
        points[state.n] = _values(snapshot)
    for rows, values in points.items():
        n, time = log.moment(rows)
        n = state.counted if rows == state.n else n
        log.record(rows, n, time if timed else now, [list(name) for name in snapshot.names], values)
    log.next_n = next_point_after(state.n)
    return snapshot


def report(state: StreamState, model: Model) -> History:
    history_log, snapshot = state.history_log, overall(state, model)
    if history_log is None or snapshot is None:
        return History([], [], [], [])
    # The last point is always the present one.
    points = [point for point in history_log.points if point.n < state.counted]
    now = state.arrivals[-1] if state.arrivals else None
    now = now if model.layout.time is None else history_log.moment(state.n)[1]
    present = Point(state.counted, now, _values(snapshot), -1)
    places = {tuple(name): at for at, name in enumerate(snapshot.names)}
    columns = [[places.get(tuple(name), -1) for name in names] for names in history_log.names] + [
        list(places.values())
    ]
    points.append(present)
    table = np.full(
        (2, len(places) + 1, len(points)), np.nan
    )  # the spare row takes terms that no longer exist
    for at, point in enumerate(points):
        table[:, columns[point.names], at] = point.values
    paths = [
        Path(name.outcome, name.arm, name.term, known(value), known(value - half), known(value + half))
        for name, value, half in zip(snapshot.names, *table, strict=False)
    ]
    marks = [Mark("refit", n, time) for n, time in history_log.refits]
    arms = model.spec.arms or []
    marks += [
        Mark("allocation", n, time, dict(zip(arms, shares, strict=True)))
        for n, time, shares in history_log.allocations
    ]
    marks.sort(key=lambda mark: mark.n)
    times = np.array([point.time for point in points], float)
    if (enrolment := state.admission.timeline.enrolment()) is not None:
        # A run of late or misdated rows must not turn the clock back, or send it far ahead.
        times = np.fmax.accumulate(
            np.clip(times, enrolment[0], max(enrolment[0], state.admission.reached(state.ordered) or 0))
        )
    return History([point.n for point in points], known(times), paths, marks)


def has_moved_since(state: StreamState, model: Model, time: float) -> bool:
    """Whether the rows after `time` have moved any estimate by more than so many would by chance."""
    points = state.history_log.points if state.history_log else []
    earlier, snapshot = [p for p in points if p.time is not None and p.time <= time], overall(state, model)
    if not earlier or snapshot is None or earlier[-1].values.shape[1] != len(snapshot.names):
        return False
    (value, half_width), share = _values(snapshot), 1 - earlier[-1].n / state.counted
    return bool(
        np.any(np.abs(value - earlier[-1].values[0]) > half_width * np.sqrt(max(share, _LEAST_SHARE)))
    )


def _values(snapshot: Snapshot) -> Array:
    """The estimates, and their distances from the farther ends of their confidence sequences."""
    effect = snapshot.effect
    return np.array(
        [effect.value, np.abs(effect.bounds(snapshot.boundary.sequence) - effect.value).max(axis=0)]
    )
