"""Recording what is shown, and handing it back as a path per effect."""

import numpy as np

from orthostream.arrays import Array
from orthostream.history import Point
from orthostream.models.base import Model
from orthostream.reporting.effects import View, known, overall
from orthostream.result import History, Mark, Path
from orthostream.state import State


def record(state: State, model: Model, now: float | None, lead_up: dict[int, Array] | None = None) -> None:
    """The present point, after any that `lead_up` to it."""
    if state.trail and (view := overall(state, model)):
        for n, values in ((lead_up or {}) | {state.n: _values(view)}).items():
            state.trail.record(n, now, [list(name) for name in view.names], values)


def report(state: State, model: Model) -> History:
    trail, view = state.trail, overall(state, model)
    if trail is None or view is None:
        return History([], [], [], [])
    # The last point is always the present one.
    points = [point for point in trail.points if point.n < state.n]
    present = Point(state.n, state.arrivals[-1] if state.arrivals else None, _values(view), -1)
    places = {tuple(name): at for at, name in enumerate(view.names)}
    columns = [[places.get(tuple(name), -1) for name in names] for names in trail.names] + [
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
        for name, value, half in zip(view.names, *table, strict=False)
    ]
    marks = [Mark("refit", n, time) for n, time in trail.refits]
    arms = model.spec.arms or []
    marks += [
        Mark("allocation", n, time, dict(zip(arms, shares, strict=True)))
        for n, time, shares in trail.allocations
    ]
    marks.sort(key=lambda mark: mark.n)
    return History([point.n for point in points], [point.time for point in points], paths, marks)


def _values(view: View) -> Array:
    return np.array([view.effect.value, view.effect.error * view.boundary.sequence])
