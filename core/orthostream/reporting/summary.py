"""The result: effects, problems and, for an experiment, arms, segments and the verdict."""

from collections.abc import Sequence

import numpy as np

from orthostream.engine.state import StreamState
from orthostream.inference.quantile_sums import segment_key
from orthostream.inference.support import Shortfall
from orthostream.models.base import Model
from orthostream.reporting.averages import averages, base_levels
from orthostream.reporting.checks import problems
from orthostream.reporting.decision import verdict
from orthostream.reporting.effects import Snapshot, intervals, known, names, overall, unknown
from orthostream.reporting.looks import add_early
from orthostream.reporting.targeting import no_variation, targeting
from orthostream.result import Arm, CapReport, Effect, Needed, Problem, Recent, Result, Segment, Status
from orthostream.spec import absolute
from orthostream.spec.labels import natural_order

_MOST_NEEDED = 1e12


def result(state: StreamState, model: Model, settled: bool, upstream: Sequence[Problem] = ()) -> Result:
    snapshot = overall(state, model)
    if snapshot is None:
        effects = [unknown(model, name) for name in names(state, model)]
    else:
        effects = snapshot.effects()
        _add_unadjusted(snapshot, effects)
        _add_recent(snapshot, effects)
        _add_needed(snapshot, effects)
    early = add_early(state, model, effects)
    targeted = targeting(snapshot)
    own = [*problems(state, model, snapshot), *no_variation(targeted, effects)]
    found = [*(problem for problem in upstream if problem not in own), *own]
    status: Status = "warming_up"
    if any(problem.serious for problem in found):
        status = "unreliable"
    elif (
        snapshot is not None
        and (
            (snapshot.shortfalls == Shortfall.NONE) | (snapshot.shortfalls == Shortfall.PLAIN_GRADIENT)
        ).any()
    ):
        status = "ready"
    decides = model.spec.has_verdict and status != "unreliable"
    return Result(
        n=int(state.sizes.sum()),
        pending=state.pending,
        skipped=state.admission.skipped,
        status=status,
        problems=found,
        theta=[effect.estimate for effect in effects],
        effects=effects,
        model=model.spec.model,
        settled=settled,
        verdict=verdict(state, model, snapshot, effects, early) if decides else None,
        arms=_arms(state, model, effects),
        segments=_segments(state, model),
        caps=_caps(state, model),
        counts=_counts(state),
        alpha=model.spec.alpha,
        averages=averages(snapshot),
        base_levels=base_levels(snapshot),
        targeting=targeted,
        closed=state.admission.closed,
        revision=state.revision,
    )


def _add_unadjusted(snapshot: Snapshot, effects: list[Effect]) -> None:
    if snapshot.estimation.unadjusted is None:
        return
    plain = snapshot.solved(snapshot.estimation.unadjusted).estimate("effect")
    removed = 1 - (snapshot.effect.error / np.where(plain.error > 0, plain.error, np.nan)) ** 2
    for effect, difference, share in zip(effects, known(plain.value), known(removed), strict=True):
        effect.unadjusted = None if effect.estimate is None else difference
        effect.variance_removed = share if snapshot.model.spec.randomised else None


def _add_recent(snapshot: Snapshot, effects: list[Effect]) -> None:
    if len(snapshot.estimation.windows) < 2:
        return
    recent = Snapshot(snapshot.state, snapshot.model, snapshot.estimation.windows[0], key="recent")
    columns = effects, known(recent.effect.value), intervals(recent.effect, recent.boundary.one_look)
    quantiles = {
        outcome.name for outcome in recent.model.spec.outcomes if outcome.quantile
    }  # which keep none
    sizes = recent.accumulator.rows_by_block(recent.model).tolist()
    for effect, value, ci, n in zip(*columns, sizes, strict=True):
        effect.recent = None if effect.outcome in quantiles else Recent(n, value, ci)


def _add_needed(snapshot: Snapshot, effects: list[Effect]) -> None:
    state, spec, layout = snapshot.state, snapshot.model.spec, snapshot.model.layout
    if not spec.has_verdict:
        return
    asked = {outcome.name: outcome.detect or outcome.margin for outcome in spec.outcomes}
    planned = np.array([absolute(asked[e.outcome], e.control_mean) or np.nan for e in effects])
    sizes = np.where(np.isnan(planned), np.abs(snapshot.effect.value), planned)
    with np.errstate(all="ignore"):
        further = snapshot.boundary.size_to_detect(sizes / snapshot.effect.error) - snapshot.boundary.n
    ledger, enrolled = state.admission.ledger, state.counted + state.pending + state.admission.uncounted.sum()
    waiting = np.zeros(len(effects))
    if ledger and not state.admission.closed:
        waiting = np.repeat(ledger.open_windows()[layout.outcome_columns[:, 0]], layout.arms - 1)
    # Only some of those who enrol may come to have a value.
    further = np.maximum(further, 0) * np.maximum((enrolled - waiting) / snapshot.boundary.n, 1)
    enrolment = state.admission.timeline.enrolment()
    span = state.duration() if enrolment is None else enrolment[1] - enrolment[0]
    for effect, size, more, pending in zip(
        effects, sizes.tolist(), further.tolist(), waiting.tolist(), strict=True
    ):
        if more < _MOST_NEEDED:
            found = effect.adjusted_p_value is not None and effect.adjusted_p_value < spec.alpha
            more = 0 if found and size == abs(effect.estimate or 0) else more
            # Windows end at the pace at which units enrolled, so pending units save traffic and not time.
            effect.needed = Needed(
                size, max(round(more - pending), 0), float(more * span / enrolled) if span else None
            )


def _arms(state: StreamState, model: Model, effects: list[Effect]) -> list[Arm]:
    labels, assignment = model.spec.arms or [], state.admission.assignment
    sizes = state.sizes.tolist()
    declared = model.spec.allocation is not None or len(assignment.allocations) > 1
    shares = assignment.shares(state.admission.latest()).tolist() if declared else [None] * len(labels)
    arms = {
        label: Arm(label, size, share, {}) for label, size, share in zip(labels, sizes, shares, strict=False)
    }
    if model.compares_means:
        # The control's mean differs between comparisons that ended at different times; show the longest one's.
        longest = labels[1]
        if state.estimation:
            longest = labels[
                1 + int(state.estimation.overall.outcome_counts.sizes[:, 0].sum(axis=1).argmax())
            ]
        for effect in effects:
            arms[effect.arm or ""].means[effect.outcome] = effect.arm_mean
            if effect.arm == longest:
                arms[labels[0]].means[effect.outcome] = effect.control_mean
    return list(arms.values())


def _segments(state: StreamState, model: Model) -> list[Segment]:
    by_column = state.estimation.segments if state.estimation else {}
    count, labels = sum(map(len, by_column.values())), state.admission.labels
    return [
        Segment(
            model.layout.columns[column].name,
            labels[code],
            int(accumulator.sizes.sum()),
            Snapshot(state, model, accumulator, count, segment_key(column, code)).effects(),
        )
        for column, accumulators in by_column.items()
        for code, accumulator in sorted(accumulators.items(), key=lambda item: natural_order(labels[item[0]]))
    ]


def _caps(state: StreamState, model: Model) -> list[CapReport]:
    if state.fit is None or state.estimation is None:
        return []
    columns = model.spec.outcomes, known(state.fit.caps.limits), state.estimation.capped.tolist()
    return [CapReport(o.name, limit, changed) for o, limit, changed in zip(*columns, strict=True) if o.cap]


def _counts(state: StreamState) -> dict[str, int]:
    admission = state.admission
    counts = dict(admission.skips)
    for part in admission.parts:
        counts |= part.counts()
    if "lessons" in admission.notes:
        counts["nuisance_events"] = admission.notes["lessons"]
    if state.estimation and (clusters := state.estimation.overall.sums.cluster_count):
        counts["clusters"] = clusters
    return counts
