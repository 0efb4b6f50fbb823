"""When the counts of a `UnitLedger` amount to a problem."""

from collections.abc import Mapping

from orthostream.result import Problem
from orthostream.spec import Spec

NOTICEABLE_SHARE = 0.001
SERIOUS_SHARE = 0.05
_SERIOUS_COUNT = 10  # a stray event or two in a young stream proves nothing


def is_serious(part: int, whole: int) -> bool:
    return part >= _SERIOUS_COUNT and part > SERIOUS_SHARE * whole


def _past_share(code: str, part: int, whole: int, message: str) -> list[Problem]:
    if part <= NOTICEABLE_SHARE * whole:
        return []
    return [Problem(code, f"{part:,} of {whole:,} {message}", is_serious(part, whole))]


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
    if counts["closed_early"] > SERIOUS_SHARE * units:
        message = (
            f"{counts['closed_early']:,} of {units:,} units were closed before their window had ended, which "
            "favours an arm that converts sooner. To avoid it, close one window after the last exposure."
        )
        problems.append(Problem("closed_early", message))
    if counts["outcomes_without_exposure"] >= _SERIOUS_COUNT and not counts["outcome_events"]:
        message = (
            f"None of {counts['outcomes_without_exposure']:,} outcome events had an exposure. Check that "
            f"exposures carry {spec.treatments[0]!r}, and the same {spec.unit!r} as their outcomes."
        )
        problems.append(Problem("outcomes_without_exposure", message))
    if counts["empty_events"] > NOTICEABLE_SHARE * events:  # not serious: a log may hold other activity
        message = (
            f"{counts['empty_events']:,} of {events:,} events had neither {spec.treatments[0]!r} nor an "
            "outcome, and were ignored. Check that their keys are spelt as in the spec."
        )
        problems.append(Problem("empty_events", message))
    return problems
