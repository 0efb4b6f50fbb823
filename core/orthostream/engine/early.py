"""Early results: each outcome over a short horizon, among the units that are past it.

An unfinished window cannot stand in for a finished one, since an arm that only acts sooner would look different.
A horizon is an ordinary outcome of its own, estimated without adjustment.
"""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.engine.history import next_point_after
from orthostream.experiment.caps import Caps
from orthostream.experiment.established import Established, Look
from orthostream.inference.accumulators import Accumulator, Estimation
from orthostream.inference.confidence_sequence import Boundary
from orthostream.inference.delta_method import DeltaMethod, Estimate
from orthostream.inference.exact_bounds import rate_differences
from orthostream.inference.quantile_sums import QuantileSums
from orthostream.inference.quantiles import WithQuantiles
from orthostream.ingest.rollup import UnitRows
from orthostream.models.averages import AverageEffect
from orthostream.models.base import weighted
from orthostream.numerics.arrays import Array
from orthostream.storage import stored


def look_at(
    model: AverageEffect, accumulator: Accumulator, effect: Estimate, control_mean: Array, boundary: Boundary
) -> Look:
    """Where an outcome of 0s and 1s is too rare for an interval, it has exact bounds."""
    bounds = effect.bounds(boundary.adjusted)
    if np.isnan(bounds).any() and model.spec.cluster is None and model.spec.weights is None:
        exact = rate_differences(accumulator.outcome_counts, boundary.alpha_each)
        exact = np.array([model.by_block(ends, np.max).ravel() for ends in exact])
        is_rate = [not (outcome.numerator or outcome.quantile) for outcome in model.spec.outcomes]
        bounds = np.where(np.isnan(bounds) & np.repeat(is_rate, model.layout.arms - 1), exact, bounds)
    return Look(effect.value, bounds[0], bounds[1], control_mean)


@stored("early_results")
@dataclass
class EarlyResults:
    by_horizon: dict[float, Estimation] = field(default_factory=dict)
    established: Established | None = None
    quantiles: dict[float, QuantileSums] = field(default_factory=dict)  # by horizon
    waiting: list[UnitRows] = field(default_factory=list)  # added together, at the latest for a report

    def add(self, model: AverageEffect, units: UnitRows, allocations: Array, family: int) -> None:
        """`family` is how many intervals must hold at once. What is established is noted at fixed counts."""
        layout = model.layout
        coordinates, caps = Coordinates.measure(layout, units.values[:0], {}), Caps.start(layout).limits
        for horizon in np.unique(units.ends).tolist():
            own = units.where(units.ends == horizon)
            if layout.spec.quantiles:
                self.quantiles.setdefault(horizon, QuantileSums()).admit(layout, own.values, own.listed, True)
            rows = Rows(layout, own.values, coordinates, caps, allocations)
            if horizon not in self.by_horizon:
                self.by_horizon[horizon] = Estimation.start(model, rows, model.start(rows))
                self.by_horizon[horizon].unadjusted = None  # the overall sums are that already
            estimation = self.by_horizon[horizon]
            while len(rows):
                due = next_point_after(estimation.n)
                size = min(due - estimation.n, model.piece_size(coordinates))
                piece, rows = rows.take(slice(size)), rows.take(slice(size, None))
                score = weighted(model.unadjusted_score(piece, estimation.anchor), piece)
                estimation.overall.add(piece, score, np.arange(len(piece)))
                if self.quantiles:
                    self.quantiles[horizon].catch_up(layout, estimation.n, allocations, segments=False)
                if estimation.n == due and family:
                    self.note(self.read(model, horizon, family)[0])

    def merge(self, other: "EarlyResults") -> None:
        """Add other units of a finished table, which takes no evidence along the way."""
        for horizon, theirs in other.by_horizon.items():
            if (own := self.by_horizon.setdefault(horizon, theirs)) is not theirs:
                own.merge(theirs)
        for horizon, sums in other.quantiles.items():
            self.quantiles.setdefault(horizon, QuantileSums()).merge(sums)

    def read(self, model: AverageEffect, horizon: float, family: int) -> tuple[Look, Estimate, Boundary]:
        estimation, spec = self.by_horizon[horizon], model.spec
        boundary = Boundary(spec.alpha, spec.planned_size, estimation.overall.rows_by_block(model), family)
        parts = model, estimation, estimation.overall
        quantiles = self.quantiles.get(horizon)
        solved = WithQuantiles(*parts, quantiles, boundary.adjusted) if quantiles else DeltaMethod(*parts)
        effect, _ = solved.effects()
        look = look_at(model, estimation.overall, effect, solved.estimate("control").value, boundary)
        return look._replace(horizon=horizon), effect, boundary

    def note(self, look: Look) -> None:
        self.established = (self.established or Established.start(len(look.low))).after(look)
