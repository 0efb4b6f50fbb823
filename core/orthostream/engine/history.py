"""The estimates as they were shown, thinned so that the path stays small however long the stream."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.storage import stored

MAX_POINTS = 500
_MAX_MARKS = 100  # of each kind
FIRST_POINT, _GROWTH = 60, 1.1


def next_point(n: int) -> int:
    return int(n * _GROWTH)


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
    next_n: int = FIRST_POINT  # a large batch leaves a point at each of a growing series of counts

    def due(self, n: int, now: float | None) -> bool:
        if n >= self.next_n or not self.points:
            return True
        first, last = self.points[0].time, self.points[-1].time
        if now is None or first is None or last is None or n == self.points[-1].n:
            return False
        return now - last >= max(1.0, (now - first) / MAX_POINTS)

    def record(self, n: int, now: float | None, names: list[list[str | None]], values: Array) -> None:
        while self.next_n <= n:
            self.next_n = next_point(self.next_n)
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
