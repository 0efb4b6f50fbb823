"""When the counts of a `UnitLedger` amount to a problem."""

from collections.abc import Iterator, Mapping

import numpy as np

from orthostream.numerics.arrays import Array
from orthostream.result import Problem
from orthostream.spec import Spec

NOTICEABLE_SHARE = 0.001
SERIOUS_SHARE = 0.05
_SERIOUS_COUNT = 10  # a stray event or two in a young stream proves nothing
_BULK_SHARE = 0.2
_NONE_MATCH = 200  # outcomes and units, before it is no accident that none match


def is_serious(part: int, whole: int) -> bool:
    return part >= _SERIOUS_COUNT and part > SERIOUS_SHARE * whole


def _past_share(code: str, part: int, whole: int, message: str) -> list[Problem]:
    if part <= NOTICEABLE_SHARE * whole:
        return []
    return [Problem(code, f"{part:,} of {whole:,} {message}", is_serious(part, whole))]


def unevenly_late(spec: Spec, lost: Array, outcomes: Array) -> Iterator[Problem]:
    """Given each arm's outcomes and those that came too late. A small share of one arm's biases a large test."""
    shares = outcomes / max(outcomes.sum(), 1)
    surplus, spread = lost - shares * lost.sum(), shares * (1 - shares)
    # Beyond chance, and over a standard error of the arm's outcomes.
    uneven = surplus**2 > spread * max(25 * lost.sum(), outcomes.sum())
    if spec.arms and uneven.any() and lost.sum() >= _SERIOUS_COUNT:
        arm = int((surplus / np.maximum(outcomes, 1)).argmax())
        own = lost[arm] / max(outcomes[arm], 1)
        seen = f"{own:.1%} of the outcomes of arm {spec.arms[arm]!r} came too late to count"
        rest = (lost.sum() - lost[arm]) / max(outcomes.sum() - outcomes[arm], 1)
        mend = "Send the events to a new stream in time order, or with a longer lateness."
        yield Problem("late_outcomes", f"{seen}, against {rest:.1%} of the rest. {mend}", True)


def _unmatched(spec: Spec, counts: Mapping[str, int]) -> Iterator[Problem]:
    """Outcomes that find no exposure before them. A log may rightly hold some, from other users and earlier days."""
    counted, strays = counts["outcome_events"], counts["outcomes_without_exposure"]
    matched = counted + counts["outcomes_outside_window"] + counts["late_outcomes"]
    if strays >= _SERIOUS_COUNT and strays > _BULK_SHARE * (strays + matched):
        seen = f"{strays:,} of {strays + matched:,} outcome events match no exposure, and are left out"
        mend = (
            f"check that exposures carry {spec.treatments[0]!r}, and spell {spec.unit!r} as their outcomes do"
        )
        yield Problem(
            "outcomes_without_exposure",
            f"{seen}. Unless those units are outside the test, {mend}.",
            serious=not matched and min(strays, counts["units"]) >= _NONE_MATCH,
        )
    before, rounded = counts["outcomes_just_before_exposure"], counts["outcomes_with_rounded_times"]
    if rounded > before / 2 and is_serious(rounded, rounded + counted):
        seen = f"{rounded:,} outcomes have times rounded to the day or hour, which puts them before exposure"
        mend = f"Give {spec.time!r} the same precision in every event."
        yield Problem("outcomes_before_exposure", f"{seen}, so they are left out. {mend}", True)
    elif before >= 3 * _SERIOUS_COUNT and before > _BULK_SHARE * matched:
        seen = f"{before:,} outcomes are timed in the day before their exposure, and are left out"
        mend = f"Unless they did come first, check that {spec.time!r} has one clock and time zone."
        yield Problem("outcomes_before_exposure", f"{seen}. {mend}", serious=False)


def unit_problems(
    spec: Spec, counts: Mapping[str, int], lateness: float, out_of_range: int, events: int
) -> list[Problem]:
    units = counts["units"] + counts["late_units"]
    mend = f"Send events closer to time order, or recreate the stream with a lateness above {lateness:g} s."
    problems = _past_share(
        "several_arms",
        counts["several_arms"],
        units,
        "units were seen in more than one arm. Each stays in the arm of its first exposure, which dilutes "
        f"the effect. Check that assignment is stable for each {spec.unit!r}.",
    )
    problems += _past_share(
        "late_outcomes",
        counts["late_outcomes"],
        counts["late_outcomes"] + counts["outcome_events"],
        f"outcome events belonged in a window but came too late to count. {mend}",
    )
    problems += _past_share(
        "late_exposures",
        counts["late_exposures"],
        counts["late_exposures"] + counts["units"],
        f"first exposures arrived after their window had closed, and were left out. {mend}",
    )
    problems += _past_share(
        "outcome_out_of_range",
        out_of_range,
        units,
        f"units have a rolled-up outcome that model {spec.model!r} cannot take, and were left out. "
        'Give the outcome another aggregate, such as "any".',
    )
    problems += _unmatched(spec, counts)
    if counts["empty_events"] > NOTICEABLE_SHARE * events:  # not serious: a log may hold other activity
        message = (
            f"{counts['empty_events']:,} of {events:,} events had neither {spec.treatments[0]!r} nor an "
            "outcome, and were ignored. Check that their keys are spelt as in the spec."
        )
        problems.append(Problem("empty_events", message))
    return problems
