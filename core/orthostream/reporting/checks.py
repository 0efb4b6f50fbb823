"""Trouble with the estimate, after that with the input. Each message says what was seen and what to do."""

from collections.abc import Iterator

import numpy as np

from orthostream.engine.drift import shifted_treatment
from orthostream.engine.refits.refit import FEWEST_TAUGHT
from orthostream.engine.refits.training import leans_on_nuisances
from orthostream.engine.state import StreamState
from orthostream.inference.outcome_counts import EXTREMES
from orthostream.inference.support import Shortfall, effective_size
from orthostream.models.base import Model
from orthostream.reporting.effects import REASONS, Snapshot
from orthostream.reporting.input_checks import input_problems
from orthostream.reporting.model_checks import model_problems
from orthostream.reporting.overlap import overlap_problems
from orthostream.result import Problem
from orthostream.spec.labels import listed

_FEWEST_TO_JUDGE = 60  # rows; no interval comes sooner
_DETERMINED = 30.0  # the variance that the bias check adds, in multiples of the sampling variance
_WEAK_FIRST_STAGE = 16.0  # the F statistic; higher than the usual 10, since it is looked at continuously
_NEEDS_VARIATION = "Its effect needs variation of its own: drop any covariate that merely restates it."
_SHORTFALL_PROBLEMS = {
    Shortfall.TOO_FEW_EVENTS: ("too_few_events", "That takes more events.", False),
    Shortfall.TOO_FEW_BEYOND: ("too_few_events", "That takes more events.", False),
    Shortfall.NO_VARIATION: (
        "no_variation",
        "Check that it is recorded. If so, it takes more events.",
        False,
    ),
    Shortfall.TOO_FEW_CLUSTERS: (
        "too_few_clusters",
        "Add clusters; more rows in the same ones do not help.",
        False,
    ),
    Shortfall.ZERO_DENOMINATOR: ("zero_denominator", "Use the numerator as an outcome of its own.", False),
    Shortfall.PLAIN_GRADIENT: ("plain_gradient", "Use gradient 'orthogonalized' for intervals.", False),
    Shortfall.NO_CURVATURE: (
        "no_curvature",
        "Use a loss that is twice differentiable, and smooth on the scale of the outcome.",
        True,
    ),
    Shortfall.AWAITING_REFIT: (
        "awaiting_refit",
        "The next one mends that; if none comes, check the worker.",
        False,
    ),
    Shortfall.DIVERGED: (
        "diverged",
        "Lower learning_rate or use 'newton', and check that the effect is finite.",
        True,
    ),
}


def problems(state: StreamState, model: Model, snapshot: Snapshot | None) -> list[Problem]:
    found = [*input_problems(state, model), *model_problems(state, model)]
    if snapshot is None:
        message = "No observation has been counted" + (
            "." if state.admission.closed else " yet. Send events."
        )
        if state.admission.ledger and state.admission.ledger.counts()["units"]:
            message = "No unit has finished a window with a value, so there is no estimate."
        return [*found, Problem("too_few_events", message)]
    for check in (
        _shortfalls,
        _collinearity,
        overlap_problems,
        _determined,
        _determined_in_check,
        _weak_instrument,
        _heavy_tails,
        _leverage,
        _unlearned,
        _taught_rows,
    ):
        found += check(snapshot)
    if drifted := shifted_treatment(state, model):
        mend = (
            "Send events in the order in which they happened, or use fit, which takes a table in any order."
        )
        found.append(
            Problem(
                "sorted_or_drifting", f"{drifted}, so earlier rows are no guide to later ones. {mend}", True
            )
        )
    return sorted(found, key=lambda problem: not problem.serious)


def _shortfalls(snapshot: Snapshot) -> Iterator[Problem]:
    shortfalls = snapshot.shortfalls
    if snapshot.accumulator.sums.left_out:
        yield Problem(
            "diverged", "The loss overflowed on some events. Check it, and the columns' sizes.", True
        )
    elif snapshot.estimation.descent and snapshot.estimation.descent.diverged.any():  # even during warm-up
        shortfalls = np.where(np.isnan(snapshot.effect.value), Shortfall.DIVERGED, shortfalls)
    had_share = snapshot.state.admission.assignment.allocations.sum(axis=0).tolist()
    holdouts = [arm for arm, had in zip(snapshot.model.spec.arms or [], had_share, strict=False) if not had]
    shortfalls = np.where([name.arm in holdouts for name in snapshot.names], Shortfall.NONE, shortfalls)
    for shortfall in sorted(set(shortfalls.tolist()) & _SHORTFALL_PROBLEMS.keys()):
        code, mend, serious = _SHORTFALL_PROBLEMS[shortfall]
        outcomes = listed(snapshot.names[at].outcome for at in np.flatnonzero(shortfalls == shortfall))
        yield Problem(code, f"No interval for {outcomes}: {REASONS[shortfall]}. {mend}", serious)


def _collinearity(snapshot: Snapshot) -> Iterator[Problem]:
    model, fit = snapshot.model, snapshot.state.fit
    correlation = (
        fit.audit.means.get("treatment correlation") if fit and snapshot.n >= _FEWEST_TO_JUDGE else None
    )
    unidentified = np.flatnonzero(snapshot.shortfalls == Shortfall.NOT_IDENTIFIED)
    if len(unidentified):
        block = unidentified[0] * len(snapshot.estimation.anchor) // len(snapshot.shortfalls)
        matrix = snapshot.accumulator.sums.jacobian[block, 0]
    elif correlation is not None and len(correlation) > 1 and np.linalg.eigvalsh(correlation)[0] < 0.003:
        matrix = correlation
    else:
        return
    scale = np.abs(np.diag(matrix)) ** 0.5
    scale[scale == 0] = 1
    direction = np.linalg.svd(matrix / scale / scale[:, None])[2][-1]
    involved = np.abs(model.to_effects(snapshot.estimation.coordinates)) @ (np.abs(direction) > 0.01)
    terms = [snapshot.names[at].term or model.spec.treatments[0] for at in np.flatnonzero(involved)]
    named = listed([term for term in terms if term != "intercept"] or terms)
    seen = f"The data cannot separate the effects of {named}: one is constant, or follows from the others."
    yield Problem("collinear", f"{seen} Remove one, or send events in which they vary apart.", True)


def _determined(snapshot: Snapshot) -> Iterator[Problem]:
    model, fit = snapshot.model, snapshot.state.fit
    if fit is None or fit.audit.rows < _FEWEST_TO_JUDGE or "treatment correlation" not in fit.audit.means:
        return
    losses = fit.audit.losses[model.treatment_nuisance or ""]
    terms = [name.term for name in snapshot.names]
    for at in np.flatnonzero(losses[0] <= 0.01 * losses[1]):
        seen = f"The treatment {terms[at]!r} does not vary."
        if losses[1, at] > 0 and len(fit.encoder.sources):
            strength = np.abs(fit.audit.means["balance"][0, at])
            leaders = [f for f in np.argsort(-strength)[:5] if strength[f] >= 0.3 * strength.max()]
            sources = listed(model.layout.columns[fit.encoder.sources[feature]].name for feature in leaders)
            seen = f"The covariates, above all {sources}, determine the treatment {terms[at]!r}."
        yield Problem("poor_overlap", f"{seen} {_NEEDS_VARIATION}", True)


def _determined_in_check(snapshot: Snapshot) -> Iterator[Problem]:
    """Under drift the learners cannot predict such a treatment, but the bias check's regression still explains it."""
    bias = snapshot.state.bias(snapshot.model)
    measured = bias.measured if bias else None
    explained = measured and measured.variances.sum(axis=0).min() > _DETERMINED * measured.rows
    if explained and not any(_determined(snapshot)):
        seen = "The covariates all but determine the treatment, as a date or an id that seldom recurs can."
        yield Problem("poor_overlap", f"{seen} {_NEEDS_VARIATION}", True)


def _weak_instrument(snapshot: Snapshot) -> Iterator[Problem]:
    spec, sums = snapshot.model.spec, snapshot.accumulator.sums
    if (
        spec.instrument is None
        or snapshot.n < _FEWEST_TO_JUDGE
        or snapshot.state.awaits_refit(snapshot.model)
    ):
        return
    # The Jacobian is the first stage, so this is its squared t statistic, robust to any clusters.
    effective, count = sums.effective_sizes().min(), sums.cluster_count or snapshot.n
    strength = effective / max(1 - effective / count, 1e-9)
    if strength < _WEAK_FIRST_STAGE:
        seen = f"The instrument {spec.instrument!r} barely moves {spec.treatments[0]!r} (F = {strength:.1f})"
        mend = f"Wait for F to pass {_WEAK_FIRST_STAGE:g}, or find a stronger instrument."
        yield Problem("weak_instrument", f"{seen}, so the interval may mislead. {mend}", True)


def _heavy_tails(snapshot: Snapshot) -> Iterator[Problem]:
    has_interval = (
        (snapshot.shortfalls == Shortfall.NONE).reshape(len(snapshot.model.spec.outcomes), -1).any(axis=1)
    )
    shares = snapshot.estimation.extremes.shares()[snapshot.model.layout.outcome_columns[:, 0]]
    for at in np.flatnonzero((shares > 0.5) & has_interval & (snapshot.n >= 200))[:5]:
        seen = f"{EXTREMES} events carry {shares[at]:.0%} of the variance of {snapshot.model.spec.outcomes[at].name!r}"
        yield Problem("few_events_dominate", f"{seen}. Check them, and consider a cap on this outcome.")


def _leverage(snapshot: Snapshot) -> Iterator[Problem]:
    if (snapshot.shortfalls == Shortfall.FEW_DECIDE).any():
        spec, least = (
            snapshot.model.spec,
            effective_size(snapshot.model, snapshot.estimation.coordinates, snapshot.accumulator).min(),
        )
        columns = listed(
            filter(None, [*spec.modifiers, spec.propensity, spec.weights])
            if snapshot.model.pools_arms or spec.propensity
            else filter(None, [*spec.treatments, spec.weights])
        )
        seen = f"The estimate rests on about {least:.0f} of {snapshot.n:,} rows, so it has no interval"
        yield Problem(
            "few_events_dominate",
            f"{seen}. Look for absurd values in {columns or 'the data'}.",
            bool(least < 3),
        )


def _unlearned(snapshot: Snapshot) -> Iterator[Problem]:
    effect, bias = snapshot.effect, snapshot.state.bias(snapshot.model)
    if bias is None or not (np.hypot(effect.correction / 2, effect.allowance) > 2 * effect.sampling).any():
        return
    if bias.move and (effect.allowance > 2 * effect.sampling).any():
        seen = "Rows that have not been checked for bias have moved the estimate by more than chance"
        yield Problem("unchecked_rows", f"{seen}. Intervals are wider by that move.")
    elif bias.measured:
        columns = [snapshot.model.layout.columns[source].name for source in bias.measured.sources]
        seen = "The nuisances left confounding unlearned" + (f", along {listed(columns)}" if columns else "")
        done = "The estimate is corrected for what the bias check measured, and its intervals are wider."
        yield Problem("unlearned_confounding", f"{seen}. {done}")


def _taught_rows(snapshot: Snapshot) -> Iterator[Problem]:
    state = snapshot.state
    if late := state.admission.notes.get("late_lessons"):
        mend = "Use schedule 'separate' to keep learning."
        yield Problem(
            "fixed_nuisances",
            f"{late:,} nuisance events came after the first event, and were ignored. {mend}",
        )
    taught = snapshot.model.spec.schedule != "interleaved" and snapshot.model.layout.covariates.stop
    if taught and leans_on_nuisances(snapshot.model) and state.fit and state.fit.untaught:
        mend = f"Send at least {FEWEST_TAUGHT} nuisance events first."
        yield Problem("untrained_nuisances", f"Events were scored without trained nuisances. {mend}", True)
