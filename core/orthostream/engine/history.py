"""The estimates as they were shown, thinned so that the path stays small however long the stream."""

from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from orthostream.ingest.timeline import middle_of
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

MAX_POINTS = 500
_MAX_MARKS = 100  # of each kind
_RECENT_ROWS = 31
# The counts of rows at which there is always a point: 10% apart up to 5,000, and then 4%.
_COUNTS = np.concatenate([70 * 1.1 ** np.arange(45), 5_000 * 1.04 ** np.arange(700)]).astype(np.int64)


def next_point_after(rows: int) -> int:
    return int(_COUNTS[np.searchsorted(_COUNTS, rows, "right")])


@stored("point")
@dataclass
class Point:
    n: int
    time: float | None
    values: Array  # estimates and their sequences' half-widths, × effects
    names: int  # which of the log's lists of names the effects have


@stored("history_log")
@dataclass
class HistoryLog:
    points: list[Point] = field(default_factory=list)
    names: list[list[list[str | None]]] = field(default_factory=list)  # new levels of a modifier add effects
    refits: list[tuple[int, float | None]] = field(default_factory=list)
    allocations: list[tuple[int, float | None, list[float]]] = field(default_factory=list)
    refit_count: int = 0
    next_n: int = next_point_after(0)  # in rows, of which a unit has one for each window
    # At each fixed count that may still get a point, and last at the latest row: the rows, their n and their time.
    moments: Array = field(default_factory=lambda: np.array([[0, 0, np.nan]]))
    recent_times: Array = field(default_factory=lambda: np.zeros(0))

    def note_rows(self, counted: Array, times: Array) -> None:
        """Rows on their way to a step: whether each adds to n, and when it was complete, if that is known."""
        rows, n, _ = self.moments[-1]
        first, last = _COUNTS.searchsorted([rows + 1, rows + len(counted)])
        moments = []
        for start, end in pairwise([0, *(_COUNTS[first:last] - int(rows)).tolist(), len(counted)]):
            known = times[start:end][~np.isnan(times[start:end])]
            recent = np.concatenate([self.recent_times, known[-_RECENT_ROWS:]])[-_RECENT_ROWS:]
            n, self.recent_times = n + np.count_nonzero(counted[start:end]), recent
            moments.append([rows + end, n, middle_of(recent) if len(recent) else np.nan])
        at_fixed_count = _COUNTS[first - 1] == rows
        self.moments = np.concatenate([self.moments[: None if at_fixed_count else -1], moments])

    def moment(self, rows: int) -> tuple[int, float | None]:
        """The n that so many rows make, and their own time."""
        n, time = (np.interp(rows, self.moments[:, 0], self.moments[:, at]) for at in (1, 2))
        return round(n), None if np.isnan(time) else float(time)

    def forget_moments_before(self, rows: int) -> None:
        self.moments = self.moments[max(np.searchsorted(self.moments[:, 0], rows) - 1, 0) :]

    def due(self, rows: int, n: int, now: float | None) -> bool:
        """Between the fixed counts, a stream that goes by the clock `now` gets a point every so often."""
        if rows >= self.next_n or (now is not None and not self.points):
            return True
        if now is None or n == self.points[-1].n:
            return False
        first, last = self.points[0].time, self.points[-1].time
        return first is not None and last is not None and now - last >= max(1.0, (now - first) / MAX_POINTS)

    def record(
        self, rows: int, n: int, now: float | None, names: list[list[str | None]], values: Array
    ) -> None:
        self.next_n = next_point_after(rows)
        while self.points and self.points[-1].n >= n:
            self.points.pop()
        if not self.names or self.names[-1] != names:
            self.names.append(names)
        self.points.append(Point(n, now, values, len(self.names) - 1))
        if len(self.points) >= MAX_POINTS:
            self.points = [self.points[at] for at in _spread_out([point.n for point in self.points])]

    def mark_refit(self, n: int, now: float | None) -> None:
        self.refit_count += 1
        self.refits.append((n, now))
        if len(self.refits) >= _MAX_MARKS:
            self.refits = [self.refits[at] for at in _spread_out([count for count, _ in self.refits])]

    def mark_allocation(self, n: int, now: float | None, shares: list[float]) -> None:
        self.allocations = [*self.allocations[1 - _MAX_MARKS :], (n, now, shares)]


def _spread_out(counts: list[int]) -> list[int]:
    """The places of about half of `counts`, evenly spread in √n, which keeps detail where estimates move most."""
    roots = np.sqrt(np.maximum.accumulate(counts))
    places = np.searchsorted(roots, np.linspace(roots[0], roots[-1], len(counts) // 2))
    return sorted({*np.minimum(places, len(counts) - 1).tolist(), len(counts) - 1})
