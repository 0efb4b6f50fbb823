"""The stages that a unit passes after its exposure: the ends of the outcomes' windows, and early horizons."""

import math
from dataclasses import dataclass

import numpy as np

from orthostream.data.layout import Layout
from orthostream.numerics.arrays import Array
from orthostream.storage import stored

DEFAULT_LATENESS = 3_600.0
_DAY = 86_400.0
HORIZONS = (600.0, 3_600.0, 21_600.0, _DAY, 3 * _DAY, 7 * _DAY, 14 * _DAY, 28 * _DAY)
_WORTH_SHOWING = 0.75  # of a window; a later horizon would be known hardly sooner than the window itself


def lateness_of(layout: Layout) -> float:
    given = layout.spec.lateness
    return min(float(layout.window_ends[-1]), DEFAULT_LATENESS) if given is None else given


@stored("stages")
@dataclass
class Stages:
    ends: Array  # seconds after exposure, ascending
    final: Array  # stages × outcome columns: whether the column's window ends there
    early: Array  # the same: whether the column has an early result there
    lead: float = 0.0  # how much of the lateness the first stage skips, so as to show within the first hour

    @classmethod
    def of(cls, layout: Layout, lateness: float) -> "Stages":
        starts, stops = layout.windows.T

        def is_early(ends: Array) -> Array:
            within = (starts < ends[:, None]) & (ends[:, None] <= _WORTH_SHOWING * stops) & (stops < math.inf)
            return within & np.isin(ends, HORIZONS)[:, None] & layout.spec.has_verdict

        horizons = np.array(HORIZONS)
        ends = np.union1d(stops, horizons[is_early(horizons).any(axis=1)])
        stages = cls(ends, ends[:, None] == stops, is_early(ends))
        # Only where outcomes are applied as they arrive can a stage do without the wait.
        if stages.early[0].any() and nearest_edge(layout) > 2 * lateness + ends[0]:
            stages.lead = max(lateness - ends[0], 0)
        return stages

    @property
    def is_final(self) -> Array:
        """Per stage, whether any window ends there."""
        return np.asarray(self.final.any(axis=1))

    @property
    def of_columns(self) -> Array:
        """The stage at which each outcome column's window ends."""
        return self.final.argmax(axis=0)


def nearest_edge(layout: Layout) -> float:
    """The soonest after exposure that a window starts or ends."""
    return float(layout.windows[layout.windows > 0].min())
