"""The result: effects, problems and, for an experiment, arms, segments and the verdict."""

import numpy as np

from orthostream.experiment.verdict import decide
from orthostream.gaps import Gap
from orthostream.models.base import Model
from orthostream.reading import Reading
from orthostream.reporting.checks import problems
from orthostream.reporting.effects import REASONS, View, intervals, known, names, overall
from orthostream.result import Arm, CapReport, Effect, Needed, Recent, Result, Segment, Status, Verdict
from orthostream.state import State

_MOST_NEEDED = 1e12


def result(state: State, model: Model, settled: bool) -> Result:
    view = overall(state, model)
    if view is None:
        effects = [Effect(*name, reason=REASONS[Gap.TOO_FEW_EVENTS]) for name in names(state, model)]
    else:
        effects = view.effects()
        _add_unadjusted(view, effects)
        _add_recent(view, effects)
        _add_needed(view, effects)
    found = problems(state, model, view)
    status: Status = "warming_up"
    if any(problem.serious for problem in found):
        status = "unreliable"
    elif view is not None and ((view.gaps == Gap.NONE) | (view.gaps == Gap.PLAIN_GRADIENT)).any():
        status = "ready"
    return Result(
        n=state.n,
        pending=state.pending,
        skipped=state.intake.skipped,
        status=status,
        problems=found,
        theta=[effect.estimate for effect in effects],
        effects=effects,
        model=model.spec.model,
        settled=settled,
        verdict=None if status == "unreliable" else _verdict(state, model, effects),
        arms=_arms(state, model, effects),
        segments=_segments(state, model),
        caps=_caps(state, model),
        counts=_counts(state),
    )


def _add_unadjusted(view: View, effects: list[Effect]) -> None:
    if view.progress.unadjusted is None:
        return
    plain = Reading(view.model, view.progress, view.account, tally=view.progress.unadjusted).estimate(
        "effect"
    )
    removed = 1 - (view.effect.error / np.where(plain.error > 0, plain.error, np.nan)) ** 2
    for effect, difference, share in zip(effects, known(plain.value), known(removed), strict=True):
        effect.unadjusted = None if effect.estimate is None else difference
        effect.variance_removed = share if view.model.spec.randomised else None


def _add_recent(view: View, effects: list[Effect]) -> None:
    if len(view.progress.windows) < 2:
        return
    recent = View(view.state, view.model, view.progress.windows[0])
    columns = effects, known(recent.effect.value), intervals(recent.effect, recent.boundary.one_look)
    for effect, value, ci in zip(*columns, strict=True):
        effect.recent = Recent(recent.n, value, ci)


def _add_needed(view: View, effects: list[Effect]) -> None:
    spec = view.model.spec
    if not view.model.headline or not spec.randomised:
        return
    planned = np.repeat([o.detect or o.margin or np.nan for o in spec.outcomes], view.model.layout.arms - 1)
    sizes = np.where(np.isnan(planned), np.abs(view.effect.value), planned)
    with np.errstate(all="ignore"):
        totals = view.boundary.size_to_detect(sizes / view.effect.error)
    duration = view.state.duration()
    for effect, size, total in zip(effects, sizes.tolist(), totals.tolist(), strict=True):
        if total < _MOST_NEEDED:
            found = effect.adjusted_p_value is not None and effect.adjusted_p_value < spec.alpha
            events = 0 if found and size == abs(effect.estimate or 0) else max(round(total) - view.n, 0)
            effect.needed = Needed(size, events, events * duration / view.n if duration else None)


def _verdict(state: State, model: Model, effects: list[Effect]) -> Verdict | None:
    spec = model.spec
    if not model.headline or not spec.randomised or spec.arms is None:
        return None
    shares = state.intake.assignment.allocations[-1]
    running = [arm for arm, share in zip(spec.arms[1:], shares[1:], strict=True) if share > 0]
    return decide(spec, effects, running or spec.arms[1:], state.n, state.duration())


def _arms(state: State, model: Model, effects: list[Effect]) -> list[Arm]:
    labels, assignment = model.spec.arms or [], state.intake.assignment
    sizes = state.progress.overall.sizes.tolist() if state.progress else [0] * len(labels)
    declared = model.spec.allocation is not None or len(assignment.allocations) > 1
    shares = assignment.allocations[-1].tolist() if declared else [None] * len(labels)
    arms = {
        label: Arm(label, size, share, {}) for label, size, share in zip(labels, sizes, shares, strict=False)
    }
    if model.compares_means:
        # The control's mean differs between comparisons that ended at different times; show the longest one's.
        longest = labels[1 + int((assignment.allocations[:, 1:] > 0).sum(axis=0).argmax())]
        for effect in effects:
            arms[effect.arm or ""].means[effect.outcome] = effect.arm_mean
            if effect.arm == longest:
                arms[labels[0]].means[effect.outcome] = effect.control_mean
    return list(arms.values())


def _segments(state: State, model: Model) -> list[Segment]:
    by_column = state.progress.segments if state.progress else {}
    count, labels = sum(map(len, by_column.values())), state.intake.labels
    return [
        Segment(
            model.layout.columns[column].name,
            labels[code],
            account.tally.count,
            View(state, model, account, count).effects(),
        )
        for column, accounts in by_column.items()
        for code, account in sorted(accounts.items(), key=lambda item: labels[item[0]].casefold())
    ]


def _caps(state: State, model: Model) -> list[CapReport]:
    if state.fit is None or state.progress is None:
        return []
    columns = model.spec.outcomes, known(state.fit.caps.limits), state.progress.capped.tolist()
    return [CapReport(o.name, limit, changed) for o, limit, changed in zip(*columns, strict=True) if o.cap]


def _counts(state: State) -> dict[str, int]:
    intake = state.intake
    counts = dict(intake.skips)
    for part in intake.parts:
        counts |= part.counts()
    if "lessons" in intake.notes:
        counts["nuisance_events"] = intake.notes["lessons"]
    if state.progress and (clusters := state.progress.overall.tally.clusters.size):
        counts["clusters"] = clusters
    return counts
