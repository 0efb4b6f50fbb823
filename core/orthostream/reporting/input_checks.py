"""Trouble with the events themselves: their split, their gaps and their columns."""

from collections.abc import Iterator

import numpy as np

from orthostream.engine.state import StreamState
from orthostream.experiment.sample_ratio import ALARM, SampleRatioTest
from orthostream.ingest.admission import MAX_LEVELS
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.result import Problem, SampleRatio
from orthostream.spec.labels import listed


def input_problems(state: StreamState, model: Model) -> list[Problem]:
    found = [*_sample_ratio(state, model), *_missingness(state, model), *_columns(state, model)]
    for part in state.admission.parts:
        found += part.problems(model.layout)
    return found


def sample_ratio(state: StreamState, model: Model) -> SampleRatio | None:
    assignment, arms = state.admission.assignment, model.spec.arms or []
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


def _sample_ratio(state: StreamState, model: Model) -> Iterator[Problem]:
    found = sample_ratio(state, model)
    if found is None or not found.mismatch:
        return
    test = state.admission.assignment.test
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


def _missingness(state: StreamState, model: Model) -> Iterator[Problem]:
    """Rows without an outcome must not differ in treatment from the rest."""
    sums: Array = state.admission.by_outcome_presence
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


def _columns(state: StreamState, model: Model) -> Iterator[Problem]:
    admission = state.admission
    if admission.unseen_covariates and admission.observations >= 5:
        empty = listed(model.layout.columns[column].name for column in admission.unseen_covariates)
        message = f"No event has had a value for {empty}, so nothing is adjusted for it. Check the spelling."
        yield Problem("empty_covariate", message, serious=not model.spec.randomised)
    stragglers = admission.skips.get("stopped_arm", 0)
    if stragglers >= 30 and stragglers > 0.02 * admission.observations:
        seen = f"{stragglers:,} events came in arms that have no allocation, and were skipped"
        yield Problem(
            "stopped_arm", f"{seen}. If those arms are still being served, set the allocation to match."
        )
    for column in [*model.spec.modifiers, *model.spec.segments]:
        if rows := admission.notes.get(f"surplus_levels:{column}"):
            is_modifier = column in model.spec.modifiers
            fate = "were skipped" if is_modifier else "count overall but in no segment"
            seen = (
                f"{column!r} has more levels than can be reported (up to {MAX_LEVELS}); {rows:,} rows {fate}"
            )
            yield Problem("too_many_levels", f"{seen}. Merge its rare levels.", serious=is_modifier)
