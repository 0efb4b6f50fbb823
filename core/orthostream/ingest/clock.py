"""The time of a stream of units. It comes from the events, and a minority of wrong ones cannot move it.

It follows the median of the latest times of 31 different units. A jump would end windows for good, or let in
units whose windows are long over, so it waits until enough events in a row have borne it out. How many depends
on what is at stake.
"""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

WITNESSES = 31
_MIDDLE = WITNESSES // 2
# The dials. During a jump: where it leads, the events that have borne it out, and how many must.
# PACE is the longest step that the recent events make ordinary, and SEAT the next witness to replace.
NOW, TARGET, VOTES, NEEDED, PACE, SEAT = range(6)
_UNASSESSED = np.inf
_LIVE_SECONDS = 3_600.0
# A jump in time must be borne out by half as many events as the windows that it would end. If it is short
# beside a window it harms little, and needs at most the first number. One of over four days needs the second.
_VOTES_FOR_SHORT_JUMP, _VOTES_FOR_LONG_JUMP, LONG_JUMP = 500, 200, 4 * 86_400.0


@kernel(_nrt=False)
def _witness(witnesses: Array, dials: Array, key: float, time: float) -> float:
    """Note an event and return the median. The rows are units, their times, and those times sorted."""
    seat = 0
    while seat < WITNESSES and witnesses[0, seat] != key:
        seat += 1
    if seat == WITNESSES:
        seat = int(dials[SEAT])
        dials[SEAT] = (seat + 1) % WITNESSES
    rank = 0
    while witnesses[2, rank] != witnesses[1, seat]:
        rank += 1
    while rank + 1 < WITNESSES and witnesses[2, rank + 1] < time:
        witnesses[2, rank] = witnesses[2, rank + 1]
        rank += 1
    while rank and witnesses[2, rank - 1] > time:
        witnesses[2, rank] = witnesses[2, rank - 1]
        rank -= 1
    witnesses[0, seat], witnesses[1, seat], witnesses[2, rank] = key, time, time
    return witnesses[2, _MIDDLE]


@kernel(_nrt=False)
def _read(
    witnesses: Array, dials: Array, free_steps: tuple[float, float], keys: Array, times: Array, nows: Array
) -> int:
    for row in range(len(times)):
        median, step = _witness(witnesses, dials, keys[row], times[row]), max(free_steps[1], dials[PACE])
        if dials[NOW] - free_steps[0] <= median <= dials[NOW] + step or dials[NOW] == -np.inf:
            dials[NOW], dials[VOTES] = median, 0
            pace = 4 * (witnesses[2, _MIDDLE - 1] - witnesses[2, _MIDDLE // 2])
            dials[PACE] = pace if pace < np.inf else 0
        elif not dials[VOTES] or (median > dials[NOW]) != (dials[TARGET] > dials[NOW]):
            dials[TARGET], dials[VOTES], dials[NEEDED] = median, _MIDDLE + 1, _UNASSESSED
        else:
            dials[VOTES] += 1
            if median < dials[TARGET] - step:  # these events bear out a shorter one, with less at stake
                dials[NEEDED] = _UNASSESSED
            if median <= dials[TARGET] + step:  # a further jump must wait its turn
                dials[TARGET] = median
            if dials[VOTES] >= dials[NEEDED]:
                dials[NOW], dials[VOTES] = dials[TARGET], 0
        nows[row] = dials[NOW]
        if dials[VOTES] >= WITNESSES and dials[NEEDED] == _UNASSESSED:
            return row + 1
    return len(times)


@stored("clock")
@dataclass
class Clock:
    witnesses: Array = field(default_factory=lambda: np.full((3, WITNESSES), -np.inf))
    dials: Array = field(default_factory=lambda: np.array([-np.inf, 0, 0, 0, 0, 0]))

    @property
    def now(self) -> float:
        return float(self.dials[NOW])

    @property
    def votes(self) -> float:
        """The events that have borne out a jump which is yet to be made."""
        return float(self.dials[VOTES])

    @property
    def jump(self) -> float | None:
        """Where a jump leads, when all the witnesses have seen it and its holder is to say what it `needs`."""
        unassessed = self.dials[VOTES] >= WITNESSES and self.dials[NEEDED] == _UNASSESSED
        return float(self.dials[TARGET]) if unassessed else None

    def read(self, keys: Array, times: Array, free_steps: tuple[float, float]) -> Array:
        """The time after each event, up to the first that raises a `jump`. Steps back and on are free up to a size."""
        nows = np.empty(len(times))
        return nows[: _read(self.witnesses, self.dials, free_steps, keys.copy(), times.copy(), nows)]

    def agrees_with(self, real_time: float | None) -> bool:
        """Whether the events are arriving as they happen. The median of sparse ones lags further behind."""
        return real_time is not None and bool(abs(real_time - self.now) < _LIVE_SECONDS + self.dials[PACE])

    def move_to(self, time: float) -> None:
        self.dials[[NOW, VOTES]] = time, 0

    def needs(self, at_stake: int, window: float, units: int) -> None:
        """Set how many events must bear out the jump, which would end `at_stake` windows of a stream of `units`."""
        jump = abs(self.dials[TARGET] - self.now)
        events = min(at_stake / 2, max(_VOTES_FOR_SHORT_JUMP, at_stake / 2 * jump / window))
        events = max(events, min(units / 2, _VOTES_FOR_LONG_JUMP) * (jump > LONG_JUMP))
        self.dials[NEEDED] = events
        if self.dials[VOTES] >= events:
            self.dials[[NOW, VOTES]] = self.dials[TARGET], 0
