"""Where a log really starts and ends, when a minority of its events may be dated beyond that.

Counting unfinished windows favours an arm that acts sooner, but taking real events for misdated loses finished ones.
Only a silence, or all but one, is taken as evidence. A mere fall in traffic is none, since campaigns end and
tests are ramped down.
"""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

HOUR, _DAY, _WEEK = 3_600.0, 86_400.0, 7 * 86_400.0
_LONGEST_WEEKEND = 5 * _DAY  # with holidays on both sides
_LONGEST_SHUTDOWN = 3 * _WEEK  # short of a wrong month
_LIKE_PAUSE = 1.5  # times the longest so far, which allows for a holiday next to a weekend
_LARGE_SHARE, _SOME_SHARE = 1 / 3, 0.02
_TRICKLE = 1 / 40  # of the usual traffic
_ENOUGH = 30  # events, to tell a pace by
_MISSED = 100  # events that a silence must lack; a twentieth of the traffic would still have left a few


def _is_weekend(*ends: float) -> bool:
    """Whether a silence lasts from a Friday evening to a Monday morning, in some time zone. Time may run backwards."""
    start, stop = sorted(map(abs, ends))
    saturday = (start - 2 * _DAY + _WEEK / 2) // _WEEK * _WEEK + 2 * _DAY  # time 0 was a Thursday
    return abs(start - saturday) < 0.8 * _DAY and abs(stop - saturday - 2.3 * _DAY) < _DAY / 2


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
        starts, silences = self._lasts[:-1], self._firsts[1:] - self._lasts[:-1]
        if not (silences > _DAY).any():
            return float(self._lasts[-1])
        share = self._after[:-1].sum(axis=1) / self._counts.sum()
        followed = ~self._is_minority()[:-1] & (share > _SOME_SHARE)
        pauses = np.sort(np.r_[0, 0, silences[followed & (share < 1 - _SOME_SHARE)]])
        # A log that has thinned out falls silent by chance.
        before = self._between(starts - silences, starts).sum(axis=0)
        was_busy = before >= min(_MISSED, _LARGE_SHARE * self._counts.sum())
        could_be_weekends = starts[(before >= _ENOUGH) & (silences > _DAY) & (silences <= _LONGEST_WEEKEND)]
        long = np.flatnonzero(
            (was_busy | (silences > _LONGEST_WEEKEND)) & (silences > max(_DAY, 3 * pauses[-2]))
        )
        for at, end in zip(long, np.r_[long, len(silences)][1:], strict=True):
            # A single pause sets no custom, but the log may take one like it again, as at each weekend.
            is_repeat, is_some = silences[at] <= _LIKE_PAUSE * pauses[-1], share[at] > _SOME_SHARE
            is_short = silences[at] <= _LONGEST_WEEKEND
            is_weekly = is_short and (
                (abs(abs(could_be_weekends - starts[at]) - _WEEK) < _DAY / 2).any()
                or self._was_quiet(starts[at] - _WEEK, silences[at])
                or (self._after[at].sum() >= _ENOUGH and _is_weekend(starts[at], self._firsts[at + 1]))
            )
            if followed[at] or (is_repeat and is_some) or is_weekly:
                continue
            may_be_shutdown = (
                silences[at] <= _LONGEST_SHUTDOWN and self._lasts[end] - self._firsts[at + 1] > _DAY
            )
            may_be_pause = (is_short or may_be_shutdown) and (is_repeat or is_some)
            if not (may_be_pause and self._resumes(starts[at], self._lasts[end])):
                return float(starts[at])
        return float(self._lasts[-1])

    def end(self) -> float:
        """`latest`, or an earlier time at which the log breaks off, at hours when it has always been busy."""
        kept = self._lasts <= self.latest()
        log = Traffic(self._firsts[kept], self._lasts[kept], self._counts[kept])
        return min(log._short_silence(), log._trickle())

    def _is_minority(self) -> Array:
        """Whether the events after each period are. Outcomes may all come long after their exposures."""
        return np.asarray((self._after <= _LARGE_SHARE * self._counts.sum(axis=0)).all(axis=1))

    def _between(self, start: Array | float, end: Array | float) -> Array:
        """The events of each kind, along a new first axis."""
        times = self._times
        return np.array(
            [np.interp(end, times, kind) - np.interp(start, times, kind) for kind in self._totals]
        )

    def _was_quiet(self, start: float, length: float) -> bool:
        """Whether a span had far fewer events than those on both sides. In a thinner log it would have none."""
        edges = start + length * np.arange(-1, 3)
        before, own, after = self._between(edges[:-1], edges[1:]).sum(axis=0)
        return bool(min(before, after) >= max(_ENOUGH, 2 * own))

    def _usual(self, start: float, end: float) -> Array:
        """Of each kind, the fewest events that these hours had on an earlier day, looking back up to a week."""
        shifts = _DAY * np.arange(1, np.clip((start - self._firsts[0]) // _DAY, 1, 7) + 1)
        return np.asarray(self._between(start - shifts, end - shifts).min(axis=1))

    def _resumes(self, pause: float, end: float) -> bool:
        """Whether the events up to `end` are back at the pace that the same time of day had before the pause."""
        totals = self._totals.sum(axis=0)
        enough_since = np.interp(np.interp(end, self._times, totals) - _ENOUGH, totals, self._times)
        since = min(float(enough_since), end - 60)
        days = math.ceil((end - pause) / _DAY) + np.arange(3)  # stragglers may run on into a weekend
        shifts = _DAY * np.r_[0, days]
        own, *earlier = self._between(since - shifts, end - shifts).sum(axis=0)
        return since >= pause and any(own / 3 <= count <= 3 * own for count in earlier)

    def _short_silence(self) -> float:
        """The start of one in the last two days that the log does not recover from, or else the last time."""
        starts, stops, end = self._lasts[:-1], self._firsts[1:], float(self._lasts[-1])
        silences = stops - starts
        is_unusual = silences > 2 * np.maximum.accumulate(np.r_[HOUR, silences])[:-1]
        chosen = is_unusual & (end - starts < 2 * _DAY) & self._is_minority()[:-1]
        for start, stop in zip(starts[chosen].tolist(), stops[chosen].tolist(), strict=True):
            missed = min(self._between(2 * start - stop, start).sum(), self._usual(start, stop).sum())
            if missed >= _MISSED and not self._resumes(start, end):
                return start
        return end

    def _trickle(self) -> float:
        """The time from which every kind of event all but stops for good, or else the last time."""
        times, end, totals = self._lasts, float(self._lasts[-1]), self._counts.sum(axis=0)
        age, after = times - self._firsts[0], self._after.sum(axis=1)
        is_thin = after * age <= _TRICKLE * (totals.sum() - after) * (end - times)
        # A log of under two days has no habits, and may be a single mailing.
        chosen = is_thin & (age >= 2 * _DAY) & (end - times > HOUR) & self._is_minority()
        chosen &= self._between(times - _DAY, times).sum(axis=0) >= _MISSED
        chosen[-2:] = False  # in a log of dates, the last day may have only begun
        for time in times[chosen].tolist():
            day_on, late = min(time + _DAY, end), self._between((time + end) / 2, end)
            usual = self._usual(time, day_on)
            has_stopped = (
                usual.sum() >= _MISSED and (self._between(time, day_on) <= 2 * _TRICKLE * usual).all()
            )
            # Real outcomes may trail off for a whole window, while misdated rows are of every kind.
            has_exposures = 3 * late[0] * totals.sum() > totals[0] * late.sum()
            if has_stopped and has_exposures and not self._resumes(time, end):
                return time
        return end
