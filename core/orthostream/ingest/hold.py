"""Holding a backfill's windows open from the time at which its units fell silent, until they are heard again.

A backfill that was sorted by time ends in its misdated rows, and the clock follows them. Asking the follow-up
takes far longer than applying an event, so it is asked only in a lull of some kind of event, and during a hold.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from orthostream.ingest.follow_up import FollowUp
from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

# A kind of event's row of `spells`. One lasts from SINCE to DUE, and has had COUNT events. PACE is their usual rate.
SINCE, DUE, COUNT, PACE = range(4)
_EVENTS_IN_SPELL, _MEMORY = 16, 24  # the latter in spells


@kernel(_nrt=False)
def _watch(spells: Array, held_at: float, shortest: float, nows: Array, kinds: Array, flags: Array) -> int:
    for row, now in enumerate(nows):
        asks = False
        for spell in spells:
            usual = max(spell[PACE] * (spell[DUE] - spell[SINCE]), _EVENTS_IN_SPELL)
            if now > spell[DUE] or (held_at < np.inf and spell[COUNT] >= usual):
                length, next_length = now - spell[SINCE], max(shortest, (now - held_at) / 4)
                asks |= held_at < np.inf or spell[COUNT] < spell[PACE] * length / 2
                if shortest <= length < np.inf:
                    pace = spell[COUNT] / length
                    spell[PACE] += (pace - spell[PACE]) / (_MEMORY if pace < spell[PACE] else 4)
                if spell[PACE]:
                    next_length = max(next_length, min(_EVENTS_IN_SPELL / spell[PACE], _MEMORY * shortest))
                spell[SINCE], spell[DUE], spell[COUNT] = now, now + next_length, 0
        if asks:
            return row
        for column, kind in enumerate(kinds):
            spells[kind, COUNT] += flags[row, column]
    return len(nows)


@stored("hold")
@dataclass
class Hold:
    at: float = math.inf  # no window ends after this time
    present: float = -math.inf  # the latest time at which the clock agreed with the real one
    reached: float = -math.inf  # the latest that the clock has shown
    spells: Array = field(default_factory=lambda: np.zeros((0, 4)))  # for each series, and for the exposures

    def watch(self, nows: Array, flags: Array, is_live: bool, follow_up: FollowUp | None) -> int:
        """How many events may be applied before the follow-up is asked.

        `nows` are the clock's times at them. `flags` say which outcomes each has, and last if it is an exposure.
        """
        self.reached = max(self.reached, float(nows.max()))
        if is_live:
            self.at, self.present = math.inf, float(nows[-1])
        if is_live or follow_up is None:
            return len(nows)
        if not len(self.spells):
            self.spells = np.tile([-np.inf, -np.inf, 0, 0], (len(follow_up.ages) + 1, 1))
        kinds = np.append(follow_up.series, len(follow_up.ages))
        return _watch(self.spells, self.at, follow_up.width, nows, kinds, flags)
