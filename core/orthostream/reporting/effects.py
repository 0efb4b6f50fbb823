"""The rows of a result: each effect with its intervals, its lift and its reason for lacking them."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orthostream.arrays import Array
from orthostream.errors import InputError
from orthostream.gaps import FEWEST_CLUSTERS, Gap, lowest
from orthostream.inference.census import INFORMATIVE
from orthostream.inference.sequence import Boundary
from orthostream.layout import Batch
from orthostream.models.base import EffectName, Model
from orthostream.models.conditional import ModifiedEffect
from orthostream.progress import Account
from orthostream.reading import Estimate, Reading
from orthostream.result import Effect, Interval, Lift, Prediction
from orthostream.rows import Frame
from orthostream.state import State

REASONS = {
    Gap.TOO_FEW_EVENTS: f"it needs about {INFORMATIVE} values other than the commonest one, in each arm",
    Gap.NO_VARIATION: "the outcome has not varied, so its uncertainty is unknown",
    Gap.TOO_FEW_CLUSTERS: f"intervals need about {FEWEST_CLUSTERS} clusters, with some in each arm and none dominant",
    Gap.ZERO_DENOMINATOR: "the ratio's denominator cannot be told from 0",
    Gap.NOT_IDENTIFIED: "the data cannot separate this term from the others",
    Gap.FEW_DECIDE: "a few rows, with extreme treatments, modifiers or weights, decide the estimate",
    Gap.DIVERGED: "the optimizer diverged",
    Gap.PLAIN_GRADIENT: "the plain gradient is biased by any error in the nuisance, so it has no interval",
    Gap.AWAITING_REFIT: "the last refit is too far behind these events",
}
_NO_LIFT = "the control's mean cannot be told from 0, so there is no lift"


def known(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def intervals(estimate: Estimate, multiplier: float) -> list[Interval | None]:
    half = estimate.error * multiplier
    pairs = np.stack([estimate.value - half, estimate.value + half], axis=1).tolist()
    return [pair if pair[0] < pair[1] else None for pair in pairs]


def names(state: State, model: Model) -> list[EffectName]:
    if state.progress is not None:
        return model.names(state.progress.frame, state.intake.labels)
    return model.names(Frame.measure(model.layout, np.zeros((0, model.layout.width)), {}), {})


def theta(state: State, model: Model) -> list[float | None]:
    if not state.n or state.progress is None:
        return [None] * len(names(state, model))
    return known(
        Reading(model, state.progress, state.progress.overall, state.bias(state.progress.doubt)).values()
    )


@dataclass
class View:
    """One account of a stream that has taken steps, read at one moment."""

    state: State
    model: Model
    account: Account
    families: int = 1  # how many such accounts are read side by side

    def __post_init__(self) -> None:
        assert self.state.progress
        self.progress = self.state.progress
        self.n = self.account.tally.count
        bias = self.state.bias(self.state.doubt)
        self.reading = Reading(
            self.model, self.progress, self.account, bias and bias.share(self.n / self.state.n)
        )
        self.effect, self.gaps = self._withheld(*self.reading.effects())
        spec = self.model.spec
        family = len(self.gaps) * self.families if spec.correction == "bonferroni" else 1
        self.boundary = Boundary(spec.alpha, spec.planned_size, self.n, family)

    def _withheld(self, effect: Estimate, gaps: Array) -> tuple[Estimate, Array]:
        diverged = self.state.fit is not None and not self.state.fit.converged
        gaps = lowest(gaps, {Gap.AWAITING_REFIT: self.state.awaits_refit(self.model), Gap.DIVERGED: diverged})
        effect.error = np.where(gaps == Gap.NONE, effect.error, np.nan)
        return effect, gaps

    @cached_property
    def names(self) -> list[EffectName]:
        return names(self.state, self.model)

    @cached_property
    def means(self) -> tuple[Array, Array]:
        """The control's and the arm's, for models that compare means."""
        hidden = self.reading.unclear_denominator
        control, arm = (
            np.where(hidden, np.nan, self.reading.estimate(role).value) for role in ("control", "arm")
        )
        return control, arm

    def effects(self) -> list[Effect]:
        rows = self._rows(self.names, self.effect, self.gaps)
        if self.model.compares_means:
            self._add_lifts(rows)
        return rows

    def _rows(self, names: list[EffectName], effect: Estimate, gaps: Array) -> list[Effect]:
        boundary = self.boundary
        alone, adjusted = boundary.p_values(effect.value / effect.error)
        columns = zip(
            names,
            known(effect.value),
            known(effect.error),
            *(intervals(effect, m) for m in (boundary.one_look, boundary.sequence, boundary.adjusted)),
            known(alone),
            known(adjusted),
            gaps.tolist(),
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
                REASONS.get(gap),
                adjusted_cs=joint,
                adjusted_p_value=joint_p,
            )
            for name, value, error, ci, cs, joint, p, joint_p, gap in columns
        ]

    def _add_lifts(self, rows: list[Effect]) -> None:
        lift = self.reading.estimate("lift")
        lift.error = np.where(self.gaps == Gap.NONE, lift.error, np.nan)
        has_base = self.reading.clear_of_zero("control") & np.isfinite(lift.value)
        has_base &= self.account.sizes[0] > 1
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
        effect, gaps = self._withheld(*self.reading.effects_at(design))
        names = [name._replace(term=None) for name in self.names[:: len(design)] for _ in range(count)]
        rows = self._rows(names, effect, gaps)
        return [Prediction(rows[row::count]) for row in range(count)]


def overall(state: State, model: Model) -> View | None:
    return View(state, model, state.progress.overall) if state.progress and state.n else None


def predict(state: State, model: Model, batch: Batch) -> list[Prediction]:
    if not isinstance(model, ModifiedEffect):
        raise InputError(
            f"model {model.spec.model!r} has no modifiers to predict at; use cate or relative_risk"
        )
    view = overall(state, model)
    if view is None:
        blocks = dict.fromkeys(name[:2] for name in names(state, model))
        return [Prediction([Effect(*b, None, reason=REASONS[Gap.TOO_FEW_EVENTS]) for b in blocks])] * len(
            batch
        )
    frame = view.progress.frame
    for column in model.layout.level_modifiers:
        levels = [code for source, code in frame.levels if source == column]
        for row in np.flatnonzero(~np.isin(batch.values[:, column], levels)).tolist():
            label, seen = (
                batch.labels[batch.values[row, column]],
                ", ".join(state.intake.labels[c] for c in levels),
            )
            name = model.layout.columns[column].name
            raise InputError(f"no event has had {label!r}; use one of {seen}", row=row + 1, column=name)
    return view.at(frame.design(model.layout, batch.values)) if len(batch) else []
