"""Trouble that the data can show. Each message says what was seen and what to do."""

from collections.abc import Iterable, Iterator

import numpy as np

from orthostream.arrays import Array
from orthostream.experiment.sample_ratio import ALARM, SampleRatioTest
from orthostream.gaps import Gap, effective_size
from orthostream.inference.allowance import NOVEL_BIAS
from orthostream.inference.census import EXTREMES
from orthostream.intake import MAX_LEVELS
from orthostream.models.arms import ArmModel
from orthostream.models.base import Model
from orthostream.refitting.refit import FEWEST_LESSONS
from orthostream.reporting.effects import REASONS, View
from orthostream.result import Problem, SampleRatio
from orthostream.state import State, leans_on_nuisances

_FEWEST_TO_JUDGE = 60  # rows; no interval comes sooner
_FEWEST_FOR_TAILS = 1000
_WEAK_FIRST_STAGE = 16.0  # the F statistic; higher than the usual 10, since it is looked at continuously
_GAP_PROBLEMS = {
    Gap.TOO_FEW_EVENTS: ("too_few_events", "Keep sending events.", False),
    Gap.NO_VARIATION: ("no_variation", "Check that it is recorded, or keep sending events.", False),
    Gap.TOO_FEW_CLUSTERS: (
        "too_few_clusters",
        "Add clusters; more rows in the same ones do not help.",
        False,
    ),
    Gap.ZERO_DENOMINATOR: ("zero_denominator", "Use the numerator as an outcome of its own.", False),
    Gap.PLAIN_GRADIENT: ("plain_gradient", "Use gradient 'orthogonalized' for intervals.", False),
    Gap.AWAITING_REFIT: (
        "awaiting_refit",
        "The next one mends that; if none comes, check the worker.",
        False,
    ),
    Gap.DIVERGED: (
        "diverged",
        "Lower learning_rate or use 'newton', and check that the effect is finite.",
        True,
    ),
}


def problems(state: State, model: Model, view: View | None) -> list[Problem]:
    found = [*_sample_ratio(state, model), *_missingness(state, model), *_columns(state, model)]
    for part in state.intake.parts:
        found += part.problems(model.layout)
    if view is None:
        return [*found, Problem("too_few_events", "No observation has been counted yet. Send events.")]
    for check in (
        _gaps,
        _collinearity,
        _overlap,
        _determined,
        _weak_instrument,
        _heavy_tails,
        _leverage,
        _novelty,
        _lessons,
    ):
        found += check(view)
    if drifted := drift(state, model):
        mend = (
            "Send events in the order in which they happened, or use fit, which takes a table in any order."
        )
        found.append(
            Problem("sorted_or_drifting", f"{drifted}, so earlier rows mislead the nuisances. {mend}", True)
        )
    return sorted(found, key=lambda problem: not problem.serious)


def _listed(names: Iterable[object]) -> str:
    distinct = [repr(name) for name in dict.fromkeys(names)]
    return ", ".join(distinct[:5]) + (f" and {len(distinct) - 5} more" if len(distinct) > 5 else "")


def _gaps(view: View) -> Iterator[Problem]:
    gaps = view.gaps
    if view.account.tally.left_out:
        yield Problem(
            "diverged", "The loss overflowed on some events. Check it, and the columns' sizes.", True
        )
    elif (view.account.tally.clock[:, 0] < 0).any():  # even during warm-up
        gaps = np.where(np.isnan(view.effect.value), Gap.DIVERGED, gaps)
    for gap in sorted(set(gaps.tolist()) & _GAP_PROBLEMS.keys()):
        code, mend, serious = _GAP_PROBLEMS[gap]
        outcomes = _listed(view.names[at].outcome for at in np.flatnonzero(gaps == gap))
        yield Problem(code, f"No interval for {outcomes}: {REASONS[gap]}. {mend}", serious)


def _collinearity(view: View) -> Iterator[Problem]:
    model, fit = view.model, view.state.fit
    correlation = fit.audit.means.get("treatment correlation") if fit and view.n >= _FEWEST_TO_JUDGE else None
    unidentified = np.flatnonzero(view.gaps == Gap.NOT_IDENTIFIED)
    if len(unidentified):
        block = unidentified[0] * len(view.progress.anchor) // len(view.gaps)
        matrix = view.account.tally.jacobian[block, 0]
    elif correlation is not None and len(correlation) > 1 and np.linalg.eigvalsh(correlation)[0] < 0.003:
        matrix = correlation
    else:
        return
    scale = np.abs(np.diag(matrix)) ** 0.5
    scale[scale == 0] = 1
    direction = np.linalg.svd(matrix / scale / scale[:, None])[2][-1]
    involved = np.abs(model.to_effects(view.progress.frame)) @ (np.abs(direction) > 0.01)
    terms = [view.names[at].term or model.spec.treatments[0] for at in np.flatnonzero(involved)]
    named = _listed([term for term in terms if term != "intercept"] or terms)
    seen = f"The data cannot separate the effects of {named}: one is constant, or follows from the others."
    yield Problem("collinear", f"{seen} Remove one, or send events in which they vary apart.", True)


def _overlap(view: View) -> Iterator[Problem]:
    model, fit = view.model, view.state.fit
    if not isinstance(model, ArmModel) or fit is None or "clipped" not in fit.audit.means:
        return
    if fit.audit.rows < _FEWEST_TO_JUDGE:
        return
    tolerated = 0.03 + fit.audit.rows**-0.5
    clipped, (treated, treated_clipped) = fit.audit.means["clipped"], fit.audit.means["treated"]
    att_share = treated_clipped / max(treated, 1e-12)
    own, constant = fit.audit.losses["propensity"].sum(axis=1)
    if fit.audit.rows < _FEWEST_FOR_TAILS and own < 0.3 * constant:
        # A fit to few rows is too shrunken to reach the floor, but it still foretells the arm.
        clipped, att_share = fit.audit.means["histogram"][:, :3].sum(axis=1), 1.0
    shares, whom = ([att_share], "treated rows") if model.spec.model == "att" else (clipped, "rows")
    arms = model.spec.arms or []
    thin = [arm for arm, share in enumerate(shares) if share > tolerated and view.account.sizes[arm]]
    if thin:
        seen = " and ".join(
            f"{shares[k]:.0%} of {whom} have almost no chance of arm {arms[k]!r}" for k in thin[:3]
        )
        mend = "Restrict the events to those that could receive any arm"
        if model.spec.model not in ("att", "late") and att_share <= tolerated:
            mend += ", or use model 'att': the treated rows do have comparable controls"
        yield Problem(
            "poor_overlap", f"Given their covariates, {seen}, so their effect is a guess. {mend}.", True
        )


def _determined(view: View) -> Iterator[Problem]:
    model, fit = view.model, view.state.fit
    if fit is None or fit.audit.rows < _FEWEST_TO_JUDGE or "treatment correlation" not in fit.audit.means:
        return
    losses = fit.audit.losses[model.treatment_nuisance or ""]
    terms = [name.term for name in view.names]
    for at in np.flatnonzero(losses[0] <= 0.01 * losses[1]):
        seen = f"The treatment {terms[at]!r} does not vary."
        if losses[1, at] > 0 and len(fit.encoder.sources):
            strength = np.abs(fit.audit.means["balance"][0, at])
            leaders = [f for f in np.argsort(-strength)[:5] if strength[f] >= 0.3 * strength.max()]
            sources = _listed(model.layout.columns[fit.encoder.sources[feature]].name for feature in leaders)
            seen = f"The covariates, above all {sources}, determine the treatment {terms[at]!r}."
        mend = "Its effect needs variation of its own: drop any covariate that merely restates it."
        yield Problem("poor_overlap", f"{seen} {mend}", True)


def _weak_instrument(view: View) -> Iterator[Problem]:
    spec, tally = view.model.spec, view.account.tally
    if spec.instrument is None or view.n < _FEWEST_TO_JUDGE or view.state.awaits_refit(view.model):
        return
    # The Jacobian is the first stage, so this is its squared t statistic, robust to any clusters.
    effective, count = tally.effective_sizes().min(), tally.clusters.size or view.n
    strength = effective / max(1 - effective / count, 1e-9)
    if strength < _WEAK_FIRST_STAGE:
        seen = f"The instrument {spec.instrument!r} barely moves {spec.treatments[0]!r} (F = {strength:.1f})"
        mend = f"Wait for F to pass {_WEAK_FIRST_STAGE:g}, or find a stronger instrument."
        yield Problem("weak_instrument", f"{seen}, so the interval may mislead. {mend}", True)


def _heavy_tails(view: View) -> Iterator[Problem]:
    has_interval = (view.gaps == Gap.NONE).reshape(len(view.model.spec.outcomes), -1).any(axis=1)
    shares = view.progress.extremes.shares()[view.model.layout.outcome_columns[:, 0]]
    for at in np.flatnonzero((shares > 0.5) & has_interval & (view.n >= 200))[:5]:
        seen = f"{EXTREMES} events carry {shares[at]:.0%} of the variance of {view.model.spec.outcomes[at].name!r}"
        yield Problem("few_events_dominate", f"{seen}. Check them, and consider a cap on this outcome.")


def _leverage(view: View) -> Iterator[Problem]:
    if (view.gaps == Gap.FEW_DECIDE).any():
        spec, least = view.model.spec, effective_size(view.model, view.progress.frame, view.account).min()
        columns = _listed(
            filter(None, [*spec.modifiers, spec.propensity])
            if view.model.pools_arms or spec.propensity
            else spec.treatments
        )
        seen = f"The estimate rests on about {least:.0f} of {view.n:,} rows, so it has no interval"
        yield Problem(
            "few_events_dominate",
            f"{seen}. Look for absurd values in {columns or 'the data'}.",
            bool(least < 3),
        )


def _novelty(view: View) -> Iterator[Problem]:
    if NOVEL_BIAS * view.progress.novel > view.n**0.5:
        seen = f"{view.progress.novel:,} recent rows have covariate values that the nuisances have not met"
        yield Problem("unlearned_values", f"{seen}. Intervals are wider until the next refit learns them.")


def _lessons(view: View) -> Iterator[Problem]:
    state = view.state
    if late := state.intake.notes.get("late_lessons"):
        mend = "Use schedule 'separate' to keep learning."
        yield Problem(
            "fixed_nuisances",
            f"{late:,} nuisance events came after the first event, and were ignored. {mend}",
        )
    taught = view.model.spec.schedule != "interleaved" and view.model.layout.covariates.stop
    if taught and leans_on_nuisances(view.model) and state.fit and state.fit.untaught:
        mend = f"Send at least {FEWEST_LESSONS} nuisance events first."
        yield Problem("untrained_nuisances", f"Events were scored without trained nuisances. {mend}", True)


def drift(state: State, model: Model) -> str | None:
    """What shows that a long stream's order is far from random, if anything does."""
    progress, spec = state.progress, model.spec
    if state.drifted or progress is None or not state.is_long or not model.layout.covariates.stop:
        return state.drifted
    count = progress.drift[0]
    # A cluster's rows may come together and move together, so they count as one.
    count_per_draw = state.n / (progress.overall.tally.clusters.size or max(state.n, 1))
    if count < max(500, 150 * count_per_draw) or spec.propensity or (spec.randomised and spec.cluster):
        return None
    limits = 0.25 if model.layout.arm is not None else 0.5 * progress.frame.treatments[1]
    if np.any(np.abs(progress.drift[1:]) / count > limits):
        column = spec.arm_column or spec.treatments[0]
        expected = "its allocation" if spec.allocation else "where it began"
        return f"By event {state.n:,}, {column!r} had shifted far from {expected}"
    return None


def sample_ratio(state: State, model: Model) -> SampleRatio | None:
    assignment, arms = state.intake.assignment, model.spec.arms or []
    if not assignment.tests:
        return None
    test, expected = assignment.test, None
    if isinstance(test, SampleRatioTest):
        observed, planned = test.totals()
        expected, log_odds = dict(zip(arms, planned.tolist(), strict=True)), test.log_odds()
    else:
        observed, log_odds = test.observed, float(test.log_odds_by_arm().max())
    counts = dict(zip(arms, map(int, observed), strict=True))
    if assignment.by_cluster:
        return SampleRatio("clusters", counts, expected, log_odds, log_odds >= ALARM)
    return SampleRatio("units" if model.spec.unit else "rows", counts, expected, log_odds, log_odds >= ALARM)


def _sample_ratio(state: State, model: Model) -> Iterator[Problem]:
    found = sample_ratio(state, model)
    if found is None or not found.mismatch:
        return
    test = state.intake.assignment.test
    if found.expected is not None:
        expected = found.expected
        arm = max(
            expected, key=lambda arm: abs(found.observed[arm] - expected[arm]) / (expected[arm] + 1) ** 0.5
        )
        seen = (
            f"Arm {arm!r} has {found.observed[arm]:,} {found.counted} where {expected[arm]:,.0f} were planned"
        )
    else:
        assert not isinstance(test, SampleRatioTest)
        arm = list(found.observed)[int(test.log_odds_by_arm().argmax())]
        seen = (
            f"Arm {arm!r} has {found.observed[arm]:,} {found.counted}, which the propensities do not explain"
        )
    mend = "Look for lost or misassigned events. Declare any change of split with the allocation or a propensity."
    yield Problem("sample_ratio_mismatch", f"{seen}; chance alone would not do that. {mend}", True)


def _missingness(state: State, model: Model) -> Iterator[Problem]:
    """Rows without an outcome must not differ in treatment from the rest."""
    sums: Array = state.intake.by_outcome_presence
    if not sums.size or not sums[1, 0]:
        return
    counts, (totals, squares) = sums[:, :1], np.split(sums[:, 1:], 2, axis=1)
    if not counts[0, 0]:
        return
    everyone = counts.sum()
    spread = np.sqrt(
        np.maximum(squares.sum(axis=0) / everyone - (totals.sum(axis=0) / everyone) ** 2, 1e-300)
    )
    gap = (totals[1] / counts[1] - totals[0] / counts[0]) / spread
    # The same statistic as a correlation, which for arms is about the difference in rates.
    evidence = gap / np.sqrt((1 / counts).sum())
    worst = int(evidence.argmax() if model.layout.arm is not None else np.abs(evidence).argmax())
    if abs(evidence[worst]) < 4.5 or counts[1, 0] < 8:
        return
    if model.spec.arms:
        rate = totals[1, worst] / totals[:, worst].sum()
        others = (counts[1, 0] - totals[1, worst]) / (everyone - totals[:, worst].sum())
        seen = f"Outcomes are missing for {rate:.1%} of arm {model.spec.arms[worst]!r} and {others:.1%} of the rest"
    else:
        seen = f"Whether the outcome is missing depends on {model.spec.treatments[worst]!r}"
    mend = "Record the outcome for every row, as 0 where nothing happened."
    serious = bool(counts[1, 0] > 0.002 * everyone)
    yield Problem(
        "uneven_missingness", f"{seen}, so the rows that are left may not be comparable. {mend}", serious
    )


def _columns(state: State, model: Model) -> Iterator[Problem]:
    intake = state.intake
    if intake.unseen_covariates and intake.observations >= 5:
        empty = _listed(model.layout.columns[column].name for column in intake.unseen_covariates)
        message = f"No event has had a value for {empty}, so nothing is adjusted for it. Check the spelling."
        yield Problem("empty_covariate", message, serious=not model.spec.randomised)
    stragglers = intake.skips.get("stopped_arm", 0)
    if stragglers >= 30 and stragglers > 0.02 * intake.observations:
        seen = f"{stragglers:,} events came in arms that have no allocation, and were skipped"
        yield Problem(
            "stopped_arm", f"{seen}. If those arms are still being served, set the allocation to match."
        )
    for column in [*model.spec.modifiers, *model.spec.segments]:
        if rows := intake.notes.get(f"surplus_levels:{column}"):
            is_modifier = column in model.spec.modifiers
            fate = "were skipped" if is_modifier else "count overall but in no segment"
            seen = (
                f"{column!r} has more levels than can be reported (up to {MAX_LEVELS}); {rows:,} rows {fate}"
            )
            yield Problem("too_many_levels", f"{seen}. Merge its rare levels.", serious=is_modifier)
