"""Counts of a log's exposures and of the outcomes that follow them, by which to tell where it ends.

Outcomes are counted in series. Each of the first few goals has its own, since it may come from a table that was
exported before the others. A value of 0 is not counted, as exposures often carry one.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from orthostream.data.layout import Layout
from orthostream.ingest.silence import DELAYED, DELAYED_BY_EXPOSURE, EXPOSURES, OUTCOMES, PRECEDING, Silence
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.storage import stored

# A row of `seen`: a unit's arm and exposure, the time of its outcome, and a bit for each series that this is in.
# With no such time it counts the exposure, and WHICH is 1 to add that or −1 to take it back.
ARM, EXPOSED_AT, OUTCOME_AT, WHICH = range(4)
_HOUR, _DAY = 3_600.0, 86_400.0
_BATCH, _MOST_AGES, _MOST_GOALS = 2_048, 720, 4
_MOST = 2 / 3  # of the complete windows


@kernel(_nrt=False, inline="always")
def _row_of(periods: Array, period: float) -> int:
    middle = len(periods) // 2
    at = int(min(max(middle + period - periods[middle], 0), len(periods) - 1))  # right if none is skipped
    if periods[at] != period:
        at = min(int(np.searchsorted(periods, period)), len(periods) - 1)
    return at if periods[at] == period else -1


@kernel(_nrt=False)
def _tally(periods: Array, counts: Array, ages: Array, width: float, seen: Array) -> int:
    """Count the rows whose periods are known, and move the others to the front. Returns how many those are."""
    left = 0
    for index in range(len(seen)):
        arm, start, time = int(seen[index, ARM]), seen[index, EXPOSED_AT], seen[index, OUTCOME_AT]
        first = np.floor(start / width)
        own = np.floor(time / width) if time >= start else first
        cohort, row = _row_of(periods, first), _row_of(periods, own)
        if cohort < 0 or row < 0:
            for column in range(seen.shape[1]):
                seen[left, column] = seen[index, column]
            left += 1
            continue
        if np.isnan(time):
            counts[row, 0, arm, EXPOSURES] += int(seen[index, WHICH])
            continue
        if time < start:
            counts[row, 0, arm, PRECEDING] += 1
            continue
        age = 0 if time - start < width else min(int(own - first), ages.shape[2] - 1)
        for series in range(len(ages)):
            if int(seen[index, WHICH]) >> series & 1:
                ages[series, arm, age] += 1
                counts[row, series, arm, OUTCOMES] += 1
                counts[row, series, arm, DELAYED] += age > 0
                counts[cohort, series, arm, DELAYED_BY_EXPOSURE] += age > 0
    return left


@stored("ending")
@dataclass
class Ending:
    """What a log's outcomes say of its end."""

    until: float = math.inf
    lull: float = math.inf  # outcomes fell then, but too much was at stake to end the log on that alone
    is_misdated: bool = False  # whether the rows after `until` are known to be
    timing_differs: bool = False  # if so, whether one arm acts sooner than another


@stored("follow_up")
@dataclass
class FollowUp:
    window: float  # the longest; later outcomes are not counted
    width: float  # of a period
    series: Array  # of each outcome column
    goals: int  # how many of the series are a goal's own
    periods: Array  # the numbers of those with events, in order
    counts: (
        Array  # periods × series × arms × kinds. The first series has the exposures and what precedes them.
    )
    ages: Array  # series × arms × the periods since exposure, with all that are not delayed at 0
    lost: Array  # per arm, the outcomes that came too late to count
    seen: Array = field(default_factory=lambda: np.zeros((1, 4)))  # the ledger writes these, to be counted
    size: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # of `seen`

    @classmethod
    def start(cls, layout: Layout, window: float) -> "FollowUp":
        is_goal = np.array([o.role == "goal" for o in layout.spec.outcomes for _ in o.columns])
        goals = min(int(is_goal.sum()), _MOST_GOALS)
        series = np.where(is_goal, np.minimum(is_goal.cumsum() - 1, goals), goals)
        width = min(max(window / 8, 300), _HOUR) * math.ceil(window / _HOUR / _MOST_AGES)
        shape = series.max() + 1, layout.arms
        counts, ages = (
            np.zeros((1, *shape, 5), np.int64),
            np.zeros((*shape, int(window / width) + 3), np.int64),
        )
        return cls(window, width, series, goals, np.zeros(1), counts, ages, np.zeros(layout.arms, np.int64))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.periods, self.counts, self.ages, self.seen))

    def make_room(self, rows: int) -> None:
        if self.size[0] >= _BATCH:
            self._count_seen()
        self.seen = with_room(self.seen, self.size[0] + rows)

    def merge(self, other: "FollowUp") -> None:
        other._count_seen()
        self._cover(other.periods)
        self.counts[self.periods.searchsorted(other.periods)] += other.counts
        self.ages += other.ages

    def break_off(self, end: float) -> Ending:
        """Of a log that reaches `end`. Its `until` is infinite if the units were observed throughout."""
        alone = range(self.goals if len(self.ages) > 1 else 0)
        endings = [self._ending(end, slice(None), must_stop=False)]
        endings += [self._ending(end, slice(goal, goal + 1), must_stop=True) for goal in alone]
        return min(endings, key=lambda ending: ending.until)

    def end(self, latest: float, outrun_at: float) -> Ending:
        """Of a log that is over. Rows past `outrun_at` came out of turn, and stand only if the units are heard from."""
        ending = self.break_off(latest)
        end = min(latest, ending.until)
        if outrun_at < end and not self._silence(latest).is_heard_after(math.ceil(outrun_at / self.width)):
            return Ending(outrun_at, is_misdated=True, timing_differs=self._timing_differs(latest))
        if end == latest and self._silence((latest // self.width + 1) * self.width).lacks_part_of_last_day():
            end = latest - 1
        return replace(ending, until=end)

    def outcomes_by_arm(self) -> Array:
        """It counts nothing, since a report must leave the state as it is."""
        seen = self.seen[: self.size[0]]
        arms = seen[seen[:, OUTCOME_AT] >= seen[:, EXPOSED_AT], ARM].astype(np.int64)
        return np.asarray(self.ages.sum(axis=(0, 2)) + np.bincount(arms, minlength=len(self.lost)))

    def _ending(self, end: float, series: slice, must_stop: bool) -> Ending:
        """Holidays look much like the end of a log, so the more a cut would cost, the more it must have to show."""
        silence = self._silence(end, series)
        if (start := silence.start(must_stop)) is None:
            return Ending()
        cut, time = start + 1, start * self.width
        if silence.shows_misdating(cut):
            return Ending(time, is_misdated=True, timing_differs=self._timing_differs(end))
        if silence.follows_one_mailing(cut) and not must_stop:
            return Ending(lull=time)
        if silence.has_stopped(cut):
            return Ending(time)
        if silence.is_felt_by_newcomers(cut):
            return Ending()
        # Unfinished windows favour no arm if all act as soon. They only shrink an effect.
        kept, complete = (silence.exposed_by((at - self.window) / self.width) for at in (time, end))
        return Ending(time) if kept >= _MOST * complete or self._timing_differs(end) else Ending(lull=time)

    def _timing_differs(self, end: float) -> bool:
        return any(self._silence(end, slice(at, at + 1)).differs_in_timing() for at in range(len(self.ages)))

    def _silence(self, end: float, series: slice = slice(None)) -> Silence:
        self._count_seen()
        counts = self.counts[:, series].sum(axis=1)
        for kind in (EXPOSURES, PRECEDING):
            counts[..., kind] = self.counts[:, 0, :, kind]
        return Silence(
            self.periods, counts, self.ages[series].sum(axis=0), end / self.width, _DAY / self.width
        )

    def _count_seen(self) -> None:
        left = int(self.size[0])
        while left := _tally(self.periods, self.counts, self.ages, self.width, self.seen[:left]):
            times = self.seen[: left : 1 + left // _BATCH, [EXPOSED_AT, OUTCOME_AT]]  # most are in a sample
            self._cover(np.floor(times[~np.isnan(times)] / self.width))
        self.seen, self.size[0] = np.zeros((1, 4)), 0

    def _cover(self, periods: Array) -> None:
        periods = np.union1d(self.periods, periods)
        counts = np.zeros((len(periods), *self.counts.shape[1:]), np.int64)
        counts[periods.searchsorted(self.periods)] = self.counts
        self.periods, self.counts = periods, counts
