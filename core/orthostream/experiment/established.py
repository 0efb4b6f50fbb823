"""The most that any look has established about each effect. A crossed guardrail stays on record by it.

A confidence sequence holds at all looks at once, so the tightest of its bounds holds too. Bounds are kept for
every outcome and in both directions, since roles, directions and margins can be edited.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.spec import Outcome, absolute
from orthostream.storage import stored


class Look(NamedTuple):
    """Every effect at one moment, with bounds that hold for all at once. NaN is unknown."""

    estimate: Array
    low: Array
    high: Array
    control_mean: Array
    horizon: float | Array = np.nan  # for an early result


class Harm(NamedTuple):
    estimate: float
    control_mean: float
    horizon: float


@stored("established")
@dataclass
class Established:
    # The least rise and the least fall, absolute and then relative to the control's mean; × effects.
    bounds: Array
    details: Array  # the same × the fields of `Harm`, at the look that gave the bound

    @classmethod
    def start(cls, effects: int) -> "Established":
        return cls(np.zeros((4, effects)), np.full((4, effects, 3), np.nan))

    def after(self, look: Look) -> "Established":
        least = np.array([look.low, -look.high])
        bounds = np.vstack([least, least / np.maximum(np.abs(look.control_mean), 1e-100)])
        details = np.column_stack([look.estimate, look.control_mean, np.full(len(look.low), look.horizon)])
        tighter = bounds > self.bounds
        return Established(
            np.where(tighter, bounds, self.bounds), np.where(tighter[..., None], details, self.details)
        )

    def harm(self, effect: int, outcome: Outcome) -> Harm | None:
        """The look that showed the effect to be worse than the outcome's margin, if any did."""
        kind = (outcome.direction == "up") + 2 * isinstance(outcome.margin, str)
        crossed = self.bounds[kind, effect] > (absolute(outcome.margin, 1) or 0)
        return Harm(*self.details[kind, effect].tolist()) if crossed else None
