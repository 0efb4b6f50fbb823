"""Signs that the arms were not assigned as the spec says. Each names its likely cause."""

import math
from collections.abc import Iterator

from orthostream.engine.state import StreamState
from orthostream.experiment.assignment import balance_features
from orthostream.experiment.balance import Imbalance
from orthostream.experiment.sample_ratio import ALARM, PropensityTest, SampleRatioTest
from orthostream.ingest.admission import PRIOR_OUTCOME
from orthostream.ingest.problems import is_serious
from orthostream.models.base import Model
from orthostream.result import Problem, SampleRatio
from orthostream.spec.durations import as_date, in_words
from orthostream.spec.labels import listed

_MATERIAL_SURPLUS = 0.02  # of an arm; a change of split that was declared minutes late misplaces fewer


def split_problems(state: StreamState, model: Model) -> Iterator[Problem]:
    layout, assignment, features = model.layout, state.admission.assignment, balance_features(model.layout)
    found = assignment.balance.imbalances(features, layout.arms) if features else []
    ratio = sample_ratio(state, model)
    mismatch = ratio is not None and ratio.mismatch
    if layout.propensity is not None and (mismatch or found):
        test = assignment.test
        if isinstance(test, PropensityTest) and test.fits_as_treated():
            yield _chance_of_treatment(model)
            return
        mismatch |= any(imbalance.column == layout.propensity for imbalance in found)
    if ratio and mismatch:
        yield _mismatch(state, ratio)
    yield from _changed_split(state, model, [i for i in found if i.column == layout.time])
    segments = range(layout.segments.start, layout.segments.stop)
    by_segment = [imbalance for imbalance in found if imbalance.column in segments]
    if by_segment:
        yield _split_by_segment(state, model, by_segment[0])
    named = {layout.columns[imbalance.column].name for imbalance in by_segment}
    covariates = [
        i for i in found if i.column < layout.covariates.stop and layout.columns[i.column].name not in named
    ]
    if covariates:
        yield _unbalanced(model, covariates)
    yield from _prior_outcomes(state, model)
    yield from _declared_late(state)
    yield from _untimed(state, model)


def sample_ratio(state: StreamState, model: Model) -> SampleRatio | None:
    assignment, arms = state.admission.assignment, model.spec.arms or []
    if not assignment.tests:
        return None
    test, expected = assignment.test, None
    if isinstance(test, SampleRatioTest):
        observed, planned = test.totals(assignment.allocations)
        expected, log_odds = (
            dict(zip(arms, planned.tolist(), strict=True)),
            test.log_odds(assignment.allocations),
        )
    else:
        observed, log_odds = test.observed, float(test.log_odds_by_arm().max())
    counts = dict(zip(arms, map(int, observed), strict=True))
    if assignment.by_cluster:
        return SampleRatio("clusters", counts, expected, log_odds, log_odds >= ALARM)
    return SampleRatio("units" if model.spec.unit else "rows", counts, expected, log_odds, log_odds >= ALARM)


def _mismatch(state: StreamState, found: SampleRatio) -> Problem:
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
    return Problem("sample_ratio_mismatch", f"{seen}; chance alone would not do that. {mend}", True)


def _chance_of_treatment(model: Model) -> Problem:
    control, arm = model.spec.arms or []
    seen = f"The propensity {model.spec.propensity!r} looks like the chance of arm {arm!r} in every row"
    mend = f"Give the chance of the arm that the row received: 1 minus it, in arm {control!r}."
    return Problem("propensity_of_treatment", f"{seen}. {mend}", True)


def _changed_split(state: StreamState, model: Model, found: list[Imbalance]) -> Iterator[Problem]:
    spec, arms = model.spec, model.spec.arms or []
    if periods := state.admission.periods:
        seen = f"The arms' shares change over {spec.time!r}, as in a ramp"
        yield Problem("ramp_adjusted", f"{seen}, so the estimate adjusts for it, in {periods} periods.")
    if ratio := sample_ratio(state, model):
        sizes = list(ratio.observed.values())
        found = [i for i in found if abs(i.surplus) > _MATERIAL_SURPLUS * sizes[i.arm]]
    latest = state.admission.latest() or 0
    found = [i for i in found if (i.level or 0) <= latest]  # misdated rows meet a split that was not theirs
    if not found:
        return
    # The longest period that shows it says most, and a trend says least.
    first = max(found, key=lambda imbalance: (imbalance.level is not None, imbalance.period))
    if first.level is None:
        seen = f"The share of arm {arms[first.arm]!r} {'grows' if first.errors > 0 else 'falls'} over time"
    else:
        seen = f"In the {in_words(first.period).removeprefix('1 ')} from {as_date(first.level)},"
        seen += f" arm {arms[first.arm]!r} has {'more' if first.errors > 0 else 'less'} than its share"
    if not spec.randomised:
        mend = f"Add {spec.time!r} to the covariates, or give each row's propensity."
    elif state.ordered:
        mend = (
            "If it was a ramp, declare each split with the time that it began; if not, look for lost events."
        )
    else:
        mend = "If it was a ramp, give each row's propensity, or leave out the allocation to have it adjusted for."
    cause = "The split changed, so any trend in the outcomes passes for an effect"
    yield Problem("split_changed", f"{seen}. {cause}. {mend}", True)


def _split_by_segment(state: StreamState, model: Model, found: Imbalance) -> Problem:
    column, arm = model.layout.columns[found.column].name, (model.spec.arms or [])[found.arm]
    level = state.admission.labels.get(found.level or 0.0, "")
    seen = f"Where {column!r} is {level!r}, arm {arm!r} has {abs(found.surplus):,.0f}"
    seen += f" {'more' if found.surplus > 0 else 'fewer'} than its share of {found.rows:,}"
    mend = "Look for assignment or logging that fails there, or a segment that was recorded after exposure."
    return Problem("split_differs_by_segment", f"{seen}; chance alone would not do that. {mend}", True)


def _unbalanced(model: Model, found: list[Imbalance]) -> Problem:
    names = listed(model.layout.columns[imbalance.column].name for imbalance in found)
    lacking = found[0].level is not None and bool(math.isnan(found[0].level))
    seen = f"The arms differ on {'whether they have ' * lacking}{names}, by {abs(found[0].errors):.0f} standard errors"
    mend = "A covariate must be measured wholly before exposure: mend or remove it. If it was, check the assignment."
    return Problem("unbalanced_covariate", f"{seen}. {mend}", True)


def _prior_outcomes(state: StreamState, model: Model) -> Iterator[Problem]:
    if state.admission.prior_outcomes.imbalances(PRIOR_OUTCOME, model.layout.arms):
        seen = "The arms differ in outcomes that are timed just before exposure, and so are left out"
        mend = (
            f"An arm cannot change the past: check that {model.spec.time!r} has one clock, zone and precision"
        )
        yield Problem(
            "outcomes_before_exposure",
            f"{seen}. {mend}, and that exposures are logged when they happen.",
            True,
        )


def _declared_late(state: StreamState) -> Iterator[Problem]:
    if rows := state.admission.notes.get("counted_before_their_split"):
        seen = f"About {rows:,} observations were counted under one split before another was declared for their time"
        mend = "Declare a split before its events arrive; to mend these, send the events to a new stream."
        yield Problem("late_allocation", f"{seen}. {mend}", is_serious(rows, state.counted + state.pending))


def _untimed(state: StreamState, model: Model) -> Iterator[Problem]:
    if rows := state.admission.skips.get("missing_time"):
        seen = (
            f"{rows:,} rows have no {model.spec.time!r} to tell which split they came under, and were skipped"
        )
        yield Problem("missing_time", f"{seen}. Give every row its time, or its propensity.")
