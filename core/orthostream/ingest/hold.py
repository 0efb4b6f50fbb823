"""Holding a backfill's windows open from the time at which its units fell silent, until they are heard again.

A backfill that was sorted by time ends in its misdated rows, and the clock follows them. Asking the follow-up
takes far longer than applying an event, so it is asked only in a lull of the outcomes, and during a hold.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from orthostream.ingest.follow_up import FollowUp
from orthostream.numerics.arrays import Array, kernel
from orthostream.storage import stored

# The dials. A spell lasts from SINCE to DUE, and has had COUNT outcomes. PACE is the usual number in a second.
# PRESENT is the latest time at which the clock agreed with the real one. That time has truly come.
SINCE, DUE, COUNT, PACE, HELD_AT, PRESENT = range(6)
_OUTCOMES_IN_SPELL, _MEMORY = 16, 24  # the latter in spells


@kernel(_nrt=False)
def _watch(dials: Array, shortest: float, nows: Array, has_outcome: Array) -> int:
    for row, now in enumerate(nows):
        is_held, length = dials[HELD_AT] < np.inf, now - dials[SINCE]
        usual = max(dials[PACE] * (dials[DUE] - dials[SINCE]), _OUTCOMES_IN_SPELL)
        if now > dials[DUE] or (is_held and dials[COUNT] >= usual):
            is_lull = dials[COUNT] < dials[PACE] * length / 2
            if shortest <= length < np.inf:
                pace = dials[COUNT] / length
                dials[PACE] += (pace - dials[PACE]) / (_MEMORY if pace < dials[PACE] else 4)
            spell = max(shortest, (now - dials[HELD_AT]) / 4)
            if dials[PACE]:
                spell = max(spell, min(_OUTCOMES_IN_SPELL / dials[PACE], _MEMORY * shortest))
            dials[SINCE], dials[DUE], dials[COUNT] = now, now + spell, 0
            if is_lull or is_held:
                return row
        dials[COUNT] += has_outcome[row]
    return len(nows)


@stored("hold")
@dataclass
class Hold:
    dials: Array = field(default_factory=lambda: np.array([-np.inf, -np.inf, 0, 0, np.inf, -np.inf]))

    @property
    def at(self) -> float:
        """No window ends after this time, which is infinite while there is no hold."""
        return float(self.dials[HELD_AT])

    def watch(self, nows: Array, has_outcome: Array, is_live: bool, follow_up: FollowUp | None) -> int:
        """How many events may be applied before the follow-up is asked. `nows` are the clock's times at them."""
        if is_live:
            self.dials[[HELD_AT, PRESENT]] = math.inf, nows[-1]
            return len(nows)
        return _watch(self.dials, follow_up.width, nows, has_outcome) if follow_up else len(nows)

    def no_earlier(self, time: float | None) -> float:
        """The time of a break in the follow-up, moved up to the present if it was before that. None is infinity."""
        return math.inf if time is None else max(time, float(self.dials[PRESENT]))

    def set(self, time: float | None) -> None:
        self.dials[HELD_AT] = self.no_earlier(time)
