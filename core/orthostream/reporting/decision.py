"""Gathers what a verdict rests on: the present bounds, the record, and what has not been seen."""

import numpy as np

from orthostream.engine.state import StreamState
from orthostream.experiment.established import Established, Look
from orthostream.experiment.verdict import Extent, Finding, decide
from orthostream.inference.outcome_counts import INFORMATIVE
from orthostream.models.base import Model
from orthostream.reporting.effects import Snapshot
from orthostream.reporting.input_checks import absent_outcomes, unlogged_outcomes
from orthostream.reporting.looks import complete_look
from orthostream.result import Effect, Verdict
from orthostream.result.wording import arm_name


def verdict(
    state: StreamState, model: Model, snapshot: Snapshot | None, effects: list[Effect], early: Established
) -> Verdict:
    spec, layout, admission, count = model.spec, model.layout, state.admission, len(effects)
    look = complete_look(snapshot) if snapshot else Look(*np.full((4, count), np.nan))
    present, fewest, rows = Established.start(count).after(look), np.zeros(count), np.zeros(count, int)
    if snapshot:
        fewest = model.by_block(snapshot.accumulator.outcome_counts.sizes.min(axis=1), np.min).ravel()
        rows = snapshot.accumulator.rows_by_block(model)
    shown = Established.start(count).after(_shown_early(effects))
    absent, unlogged = absent_outcomes(state, model), unlogged_outcomes(state, model)
    uneven = {found.outcome for found in admission.missingness.uneven(layout) if found.material}
    findings = []
    for at, effect in enumerate(effects):
        index = at // (layout.arms - 1)
        outcome = spec.outcomes[index]
        harms = (
            established.harm(at, outcome)
            for established in (present, state.established, shown, early)
            if established
        )
        unseen = "too few have a value for it yet" if fewest[at] < INFORMATIVE else None
        if outcome.quantile and np.isnan(look.low[at]) and effect.estimate != 0:
            unseen = unseen or "too few values lie beyond its quantile yet"
        lacks = index in uneven and admission.missingness.lacking(index, 1 + at % (layout.arms - 1))
        unseen = (
            "this arm lacks it more often than the control" if lacks else unseen
        )  # as when a page times out
        unseen = "no event has had a value for it" if outcome.name in absent else unseen
        for arm in (0, 1 + at % (layout.arms - 1)):
            if outcome.role == "guardrail" and unlogged[arm, index]:
                unseen = f"no unit of {arm_name(spec, (spec.arms or [])[arm])} has had a value for it"
        bounds = look.low[at], look.high[at]
        findings.append(
            Finding(outcome, effect, bounds, next(filter(None, harms), None), unseen, index not in uneven)
        )
    deciding = np.array([finding.outcome.role == "goal" for finding in findings])
    n = int(rows[deciding].max() if deciding.any() else rows.max())
    extent = Extent(n, state.duration(), state.pending, admission.closed and state.ordered)
    return decide(spec, findings, _candidates(state, model), extent)


def _shown_early(effects: list[Effect]) -> Look:
    """So that a verdict cites the early result which is on show, if that one will do."""
    figures = [
        (early.estimate, *(early.adjusted_cs or (None, None)), early.control_mean, early.horizon)
        if (early := effect.early)
        else (None,) * 5
        for effect in effects
    ]
    return Look(*np.array(figures, float).T)


def _candidates(state: StreamState, model: Model) -> list[str]:
    """The arms that are running. If none is, those that were the last to."""
    assignment, arms = state.admission.assignment, (model.spec.arms or [])[1:]
    versions = assignment.versions[assignment.in_force(state.admission.latest()) :: -1].tolist()
    if model.layout.time is None:  # each split takes the place of the last, which only `allocations` keeps
        versions += reversed(range(len(assignment.allocations)))
    for version in versions:
        shares = assignment.allocations[version, 1:].tolist()
        if running := [arm for arm, share in zip(arms, shares, strict=True) if share]:
            return running
    return []
