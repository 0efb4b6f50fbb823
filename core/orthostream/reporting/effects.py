"""The rows of a result: each effect with its intervals, its lift and its reason for lacking them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthostream.data.layout import Batch
from orthostream.data.observations import Coordinates
from orthostream.engine.state import StreamState
from orthostream.errors import InputError
from orthostream.inference.accumulators import Accumulator
from orthostream.inference.confidence_sequence import Boundary
from orthostream.inference.delta_method import DeltaMethod, Estimate
from orthostream.inference.outcome_counts import INFORMATIVE
from orthostream.inference.quantile_sums import OVERALL
from orthostream.inference.quantiles import WithQuantiles
from orthostream.inference.support import FEWEST_CLUSTERS, Shortfall, lowest
from orthostream.models.base import EffectName, Model
from orthostream.models.conditional import ModifiedEffect
from orthostream.numerics.arrays import Array
from orthostream.optim.sums import ScoreSums
from orthostream.result import Effect, Interval, Lift, Prediction
from orthostream.spec.models import models_with

REASONS = {
    Shortfall.TOO_FEW_EVENTS: f"it needs about {INFORMATIVE} values other than the commonest one, in each arm",
    Shortfall.TOO_FEW_BEYOND: "it needs more values on each side of the quantile, in each arm",
    Shortfall.NO_VARIATION: "the outcome has not varied, so its uncertainty is unknown",
    Shortfall.TOO_FEW_CLUSTERS: f"intervals need about {FEWEST_CLUSTERS} clusters, some in each arm and none dominant",
    Shortfall.ZERO_DENOMINATOR: "the ratio's denominator cannot be told from 0",
    Shortfall.NOT_IDENTIFIED: "the data cannot separate this term from the others",
    Shortfall.FEW_DECIDE: "a few rows, with extreme treatments, modifiers or weights, decide the estimate",
    Shortfall.FEW_TARGETED: "the policy has treated almost all rows alike",
    Shortfall.DIVERGED: "the optimizer diverged, or has not converged",
    Shortfall.NO_CURVATURE: "the loss has no curvature in this term at these rows",
    Shortfall.PLAIN_GRADIENT: "the plain gradient is biased by any error in the nuisance, so it has no interval",
    Shortfall.AWAITING_REFIT: "the last refit is too far behind these events",
}
_NO_LIFT = "the control's mean cannot be told from 0, so there is no lift"


def known(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def intervals(estimate: Estimate, multiplier: float | Array) -> list[Interval | None]:
    return [pair if pair[0] < pair[1] else None for pair in estimate.bounds(multiplier).T.tolist()]


def fixed_p_value(statistic: float | None) -> float | None:
    return None if statistic is None else max(math.erfc(statistic / math.sqrt(2)), 1e-300)


def names(state: StreamState, model: Model) -> list[EffectName]:
    if state.estimation is not None:
        return model.names(state.estimation.coordinates, state.admission.labels)
    return model.names(Coordinates.measure(model.layout, np.zeros((0, model.layout.width)), {}), {})


def unknown(model: Model, name: EffectName) -> Effect:
    """An effect before any observation."""
    return Effect(*name, reason=REASONS[Shortfall.TOO_FEW_EVENTS], scale=model.spec.declaration.scale)


def theta(state: StreamState, model: Model) -> list[float | None]:
    if not state.n or state.estimation is None:
        return [None] * len(names(state, model))
    estimation = state.estimation
    if state.quantiles:
        return known(WithQuantiles(model, estimation, estimation.overall, state.quantiles, math.inf).values())
    bias = state.bias(model, for_intervals=False)
    return known(DeltaMethod(model, estimation, estimation.overall, bias).values())


@dataclass
class Snapshot:
    """One accumulator of a stream that has taken steps, read at one moment."""

    state: StreamState
    model: Model
    accumulator: Accumulator
    families: int = 1  # how many such accumulators are read side by side
    key: str = OVERALL  # of its histograms, for quantile outcomes

    def __post_init__(self) -> None:
        assert self.state.estimation
        self.estimation = self.state.estimation
        self.n = self.accumulator.sums.count
        self.boundary = self._boundary(len(self.names))
        self.delta_method = self.solved(self.accumulator.sums)
        self.effect, self.shortfalls = self.withheld(*self.delta_method.effects())

    def solved(self, sums: ScoreSums) -> DeltaMethod:
        """With the accumulator's own sums, or the unadjusted ones over the same rows."""
        state, parts = self.state, (self.model, self.estimation, self.accumulator)
        if state.quantiles:
            return WithQuantiles(*parts, state.quantiles, self.boundary.adjusted, self.key, sums)
        bias = state.bias(self.model) if sums is self.accumulator.sums else None
        return DeltaMethod(*parts, bias and bias._replace(share=max(self.n, 1) / state.n), sums)

    def _boundary(self, effects: int) -> Boundary:
        spec, rows = self.model.spec, self.accumulator.rows_by_block(self.model)
        family = self.state.family(self.model) if spec.has_verdict else len(self.names)
        family = family * self.families if spec.correction == "bonferroni" else 1
        return Boundary(spec.alpha, spec.planned_size, np.repeat(rows, effects // len(rows)), family)

    def withheld(self, effect: Estimate, shortfalls: Array) -> tuple[Estimate, Array]:
        diverged = self.state.fit is not None and not self.state.fit.converged
        shortfalls = lowest(
            shortfalls,
            {Shortfall.AWAITING_REFIT: self.state.awaits_refit(self.model), Shortfall.DIVERGED: diverged},
        )
        effect.error = np.where(shortfalls == Shortfall.NONE, effect.error, np.nan)
        return effect, shortfalls

    @cached_property
    def names(self) -> list[EffectName]:
        return names(self.state, self.model)

    @cached_property
    def means(self) -> tuple[Array, Array]:
        """The control's and the arm's, for models that compare means."""
        hidden = self.delta_method.unclear_denominator
        control, arm = (
            np.where(hidden, np.nan, self.delta_method.estimate(role).value) for role in ("control", "arm")
        )
        return control, arm

    def effects(self) -> list[Effect]:
        rows = self.rows(self.names, self.effect, self.shortfalls)
        if self.model.compares_means:
            self._add_lifts(rows)
        return rows

    def rows(self, names: list[EffectName], effect: Estimate, shortfalls: Array) -> list[Effect]:
        boundary, sizes = self._boundary(len(names)), self.accumulator.sizes_by_block(self.model)
        statistics = effect.statistics()
        alone, adjusted = boundary.p_values(statistics)
        columns = zip(
            names,
            known(effect.value),
            known(effect.error),
            *(intervals(effect, m) for m in (boundary.one_look, boundary.sequence, boundary.adjusted)),
            known(alone),
            known(adjusted),
            known(statistics),
            shortfalls.tolist(),
            np.repeat(sizes, len(names) // len(sizes)).tolist(),
            strict=True,
        )
        return [
            Effect(
                name.outcome,
                name.arm,
                name.term,
                value,
                error,
                ci,
                cs,
                p,
                None,
                REASONS.get(shortfall),
                adjusted_cs=joint,
                adjusted_p_value=joint_p,
                fixed_p_value=fixed_p_value(statistic),
                scale=self.model.spec.declaration.scale,
                n=n,
            )
            for name, value, error, ci, cs, joint, p, joint_p, statistic, shortfall, n in columns
        ]

    def _add_lifts(self, rows: list[Effect]) -> None:
        lift = self.delta_method.estimate("lift")
        lift.error = np.where(self.shortfalls == Shortfall.NONE, lift.error, np.nan)
        has_base = self.delta_method.clear_of_zero("control") & np.isfinite(lift.value)
        has_base &= self.accumulator.sizes[0] > 1
        columns = zip(
            rows,
            has_base.tolist(),
            lift.value.tolist(),
            *(intervals(lift, m) for m in (self.boundary.one_look, self.boundary.sequence)),
            *map(known, self.means),
            strict=True,
        )
        for row, has, value, ci, cs, control_mean, arm_mean in columns:
            row.control_mean, row.arm_mean = control_mean, arm_mean
            if has and row.estimate is not None:
                row.lift = Lift(value, ci, cs)
            else:
                row.reason = row.reason or _NO_LIFT

    def at(self, design: Array) -> list[Prediction]:
        """The effects at each column of `design`."""
        count = design.shape[1]
        effect, shortfalls = self.withheld(*self.delta_method.effects_at(design))
        names = [name._replace(term=None) for name in self.names[:: len(design)] for _ in range(count)]
        rows = self.rows(names, effect, shortfalls)
        return [Prediction(rows[row::count]) for row in range(count)]


def overall(state: StreamState, model: Model) -> Snapshot | None:
    return Snapshot(state, model, state.estimation.overall) if state.estimation and state.n else None


def predict(state: StreamState, model: Model, batch: Batch) -> list[Prediction]:
    if not isinstance(model, ModifiedEffect):
        raise InputError(
            f"model {model.spec.model!r} has no modifiers to predict at;"
            f" use one of {', '.join(models_with('modifiers'))}"
        )
    snapshot = overall(state, model)
    if snapshot is None:
        blocks = dict.fromkeys(name._replace(term=None) for name in names(state, model))
        return [Prediction([unknown(model, name) for name in blocks])] * len(batch)
    coordinates = snapshot.estimation.coordinates
    for column in model.layout.level_modifiers:
        levels = [code for source, code in coordinates.levels if source == column]
        for row in np.flatnonzero(~np.isin(batch.values[:, column], levels)).tolist():
            label, seen = (
                batch.labels[batch.values[row, column]],
                ", ".join(state.admission.labels[c] for c in levels),
            )
            name = model.layout.columns[column].name
            raise InputError(f"no event has had {label!r}; use one of {seen}", row=row + 1, column=name)
    return snapshot.at(coordinates.design(model.layout, batch.values)) if len(batch) else []
