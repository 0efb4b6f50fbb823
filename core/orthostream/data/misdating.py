"""Where a log really starts and ends, when a minority of its events may be dated beyond that.

Taking real events for misdated only leaves some windows out. The other mistake counts unfinished windows, which
favours an arm that acts sooner. So where the times cannot tell, the earlier end is taken.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HOUR, _DAY, _WEEK = 3_600.0, 86_400.0, 7 * 86_400.0
_LONGEST_WEEKEND = 5 * _DAY  # with holidays on both sides
_LIKE_PAUSE = 1.5  # times the longest so far, which allows for a holiday next to a weekend
_LARGE_SHARE, _SOME_SHARE = 1 / 3, 0.02
_ENOUGH = 30  # events, to tell a pace by
_MOST_STEPS = 1_000


class Traffic:
    """A log's periods that have events, in order: their first and last times, and their counts of each kind.

    The first kind is the exposures.
    """

    def __init__(self, firsts: Array, lasts: Array, counts: Array) -> None:
        self._firsts, self._lasts, self._counts = firsts, lasts, counts

    @cached_property
    def _after(self) -> Array:
        return np.asarray(self._counts.sum(axis=0) - self._counts.cumsum(axis=0))

    @cached_property
    def _times(self) -> Array:
        return np.maximum.accumulate(np.column_stack([self._firsts - 1e-3, self._lasts]).ravel())

    @cached_property
    def _totals(self) -> Array:
        """Kinds × the events up to each of `_times`. Between those, events are taken to be evenly spread."""
        totals = self._counts.T.cumsum(axis=1)
        return np.stack([totals - self._counts.T, totals], axis=2).reshape(len(totals), -1)

    @classmethod
    def of(cls, times: Array, exposed: Array) -> "Traffic":
        """By the hour, from times in order."""
        starts = np.r_[0, 1 + np.flatnonzero(np.diff(times // HOUR))]
        counts = np.add.reduceat(np.column_stack([exposed, ~exposed]), starts, dtype=float)
        return cls(times[starts], np.maximum.reduceat(times, starts), counts)

    def earliest(self) -> float:
        return -Traffic(-self._lasts[::-1], -self._firsts[::-1], self._counts[::-1]).latest()

    def latest(self) -> float:
        """The last time before a silence that is far longer than the log's others, and that only a minority follows."""
        silences = self._firsts[1:] - self._lasts[:-1]
        if not (silences > _DAY).any():
            return float(self._lasts[-1])
        share = self._after[:-1].sum(axis=1) / self._counts.sum()
        followed = ~self._is_minority()[:-1] & (share > _SOME_SHARE)
        pauses = np.sort(np.r_[0, 0, silences[followed & (share < 1 - _SOME_SHARE)]])
        long = np.flatnonzero(silences > max(_DAY, 3 * pauses[-2]))
        for at, end in zip(long, np.r_[long, len(silences)][1:], strict=True):
            # A single pause sets no custom, but the log may take one like it again, as at each weekend.
            is_repeat, is_some = silences[at] <= _LIKE_PAUSE * pauses[-1], share[at] > _SOME_SHARE
            if followed[at] or (is_repeat and is_some):
                continue
            may_be_weekend = silences[at] <= _LONGEST_WEEKEND and (is_repeat or is_some)
            if not (may_be_weekend and self._resumes(self._lasts[at], self._lasts[end])):
                return float(self._lasts[at])
        return float(self._lasts[-1])

    def end(self) -> float:
        """`latest`, or an earlier time at which the traffic breaks off and only a trickle follows."""
        kept = self._lasts <= self.latest()
        return Traffic(self._firsts[kept], self._lasts[kept], self._counts[kept])._break()

    def _is_minority(self) -> Array:
        """Whether the events after each period are. Outcomes may all come long after their exposures."""
        return np.asarray((self._after <= _LARGE_SHARE * self._counts.sum(axis=0)).all(axis=1))

    def _between(self, edges: Array) -> Array:
        """Kinds × the stretches between the edges."""
        return np.diff([np.interp(edges, self._times, totals) for totals in self._totals])

    def _enough_since(self, totals: Array, times: Array | float) -> Array:
        """The time from which there are enough events up to each of `times`."""
        return np.asarray(np.interp(np.interp(times, self._times, totals) - _ENOUGH, totals, self._times))

    def _resumes(self, pause: float, end: float) -> bool:
        """Whether the events up to `end` are back at the pace that the same time of day had before the pause."""
        since = min(float(self._enough_since(self._totals.sum(axis=0), end)), end - 60)
        days = math.ceil((end - pause) / _DAY) + np.arange(3)  # stragglers may run on into a weekend
        own, *earlier = (self._between(np.array([since, end]) - _DAY * back).sum() for back in (0, *days))
        return since >= pause and any(own / 3 <= count <= 3 * own for count in earlier)

    def _break(self) -> float:
        times, end = self._lasts[self._is_minority()], float(self._lasts[-1])
        falls, steps = np.ones(len(times), bool), np.full(len(times), np.inf)
        for totals in self._totals:  # when only enrolment ends, the outcomes go on
            step = np.maximum(times - self._enough_since(totals, times), HOUR)
            earlier, now, later = np.interp([times - step, times, times + step], self._times, totals)
            falls &= (now < _ENOUGH) | (4 * (later - now) < now - earlier)
            steps = np.where(now < _ENOUGH, steps, np.minimum(steps, step))
        earlier, now = np.interp([2 * times - end, times], self._times, self._totals.sum(axis=0))
        is_thin = (
            self._counts.sum() - now < (now - earlier) / 2
        )  # which spares a look at each night of a long log
        falls &= (times + steps < end) & (is_thin | (end - times < _WEEK))
        for time, step in zip(times[falls].tolist(), steps[falls].tolist(), strict=True):
            pace = self._between(np.array([time - 3 * step, time])) / (3 * step)
            if self._is_trickle(time, step, pace):
                # Of the periods near the fall, the last to have kept up half the pace.
                near = np.abs(self._lasts - time) <= 2 * step
                surplus = -self._after[near].sum(axis=1) - pace.sum() / 2 * (self._lasts[near] - time)
                return float(self._lasts[near][surplus.argmax()])
        return end

    def _is_trickle(self, time: float, step: float, pace: Array) -> bool:
        """Whether a log that had kept to its habits lacks most of the events that they promise after `time`."""
        end = float(self._lasts[-1])
        span = end - time
        own, habits = self._with_habits(max(time - max(span, 6 * step), self._firsts[0]), time, step, pace)
        is_regular = any(2 * np.minimum(own, usual).sum() > np.maximum(own, usual).sum() for usual in habits)
        if not is_regular or (span > _DAY and self._resumes(time, end)):
            return False
        own, habits = self._with_habits(time, end, step, pace)
        usual = min(habits[1:] or habits, key=np.sum)
        first = slice(math.ceil(own.shape[1] / 4))
        is_gap = span < _DAY and usual[:, first].sum() >= _ENOUGH * (1 + own[:, first].sum())
        own, met, usual = (counts.sum(axis=1) for counts in (own, np.minimum(own, usual), usual))
        telling = usual >= _ENOUGH
        if not own[telling].any() or (not is_gap and (2 * met > usual)[telling].any()):
            return False
        late = self._between(np.array([end - span / 2, end]))[:, 0]
        if 3 * late[0] * usual.sum() > usual[0] * late.sum():  # exposures are among them, as among any rows
            return True
        # Real outcomes trail off, and may do so for a whole window.
        soon = self._between(np.array([time, time + max(step, span / 4)])).sum()
        return span < _DAY and bool(3 * soon < own.sum())

    def _with_habits(self, start: float, end: float, step: float, pace: Array) -> tuple[Array, list[Array]]:
        """A stretch's events in steps; and the same at `pace`, and in those hours of earlier days and weeks."""
        edges = np.linspace(start, end, 1 + min(math.ceil((end - start) / step), _MOST_STEPS))
        shifts = [cycle * math.ceil((end - start) / cycle) for cycle in (_DAY, _WEEK)]
        earlier = [self._between(edges - s) for s in shifts if start - s >= self._firsts[0] - step]
        return self._between(edges), [pace * np.diff(edges), *earlier]
