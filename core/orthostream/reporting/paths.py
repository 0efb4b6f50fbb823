"""Recording what is shown, and handing it back as a path per effect."""

import numpy as np

from orthostream.engine.history import Point
from orthostream.engine.state import StreamState
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.reporting.effects import Snapshot, known, overall
from orthostream.result import History, Mark, Path


def record(
    state: StreamState, model: Model, now: float | None, lead_up: dict[int, Array] | None = None
) -> None:
    """The present point, after any that `lead_up` to it."""
    if state.history_log and (snapshot := overall(state, model)):
        for n, values in ((lead_up or {}) | {state.n: _values(snapshot)}).items():
            state.history_log.record(n, now, [list(name) for name in snapshot.names], values)


def report(state: StreamState, model: Model) -> History:
    history_log, snapshot = state.history_log, overall(state, model)
    if history_log is None or snapshot is None:
        return History([], [], [], [])
    # The last point is always the present one.
    points = [point for point in history_log.points if point.n < state.n]
    present = Point(state.n, state.arrivals[-1] if state.arrivals else None, _values(snapshot), -1)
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
    return History([point.n for point in points], [point.time for point in points], paths, marks)


def _values(snapshot: Snapshot) -> Array:
    return np.array([snapshot.effect.value, snapshot.effect.error * snapshot.boundary.sequence])
