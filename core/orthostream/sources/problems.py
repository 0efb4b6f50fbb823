"""When what a source has seen amounts to a problem, for the source or for one of its streams."""

import difflib
from collections.abc import Iterable, Iterator

import numpy as np

from orthostream.ingest.problems import NOTICEABLE_SHARE, is_serious
from orthostream.numerics.arrays import Array
from orthostream.result import Problem
from orthostream.sources.cohort import Cohort
from orthostream.sources.projection import Projector
from orthostream.sources.survey import Survey
from orthostream.spec.labels import listed
from orthostream.spec.source import Series

_CROWD = 1_000  # ids of one user
_LOPSIDED_Z = 4
_MENDS = {
    "no_id": "had no user id, and were left out. Send {field!r} or another id with each",
    "no_time": "had no {field!r} that could be read, and were left out. Send it as ISO 8601",
    "unknown_arm": "had a {field!r} that is not one of the stream's arms, and were left out. The source "
    "lists the arms seen: add them to the allocation, or exclude them",
    "bad_exposure": "had no {field!r} that could be used, and were left out. Send one with each",
    "bad_attribute": "had a {field!r} that could not be read, which was taken as missing. If it is text, "
    "list it in categorical",
}


def suggestion(name: str, known: Iterable[str]) -> str:
    by_key = {other.casefold(): other for other in known}
    close = difflib.get_close_matches(name.casefold(), by_key, n=1)
    if close:
        return f"Did you mean {by_key[close[0]]!r}?"
    return f"Those seen are {listed(by_key.values())}." if by_key else "None has been seen."


def _absent_fields(survey: Survey, paths: Iterable[str]) -> Iterator[Problem]:
    for path in dict.fromkeys(paths):
        if not survey.present[path]:
            yield Problem("no_match", f"No event has the field {path!r}. {suggestion(path, survey.fields)}")


def _unmatched(survey: Survey, metric: str, series: Series) -> Iterator[Problem]:
    if survey.valued[series] or survey.lost[series]:
        return
    paths = [condition.path for condition in series.where] + ([series.value] if series.value else [])
    if not any(name in survey.names for name in series.events):
        cause = f"no event is named {series.events[0]!r}. {suggestion(series.events[0], survey.names)}"
    elif absent := next(_absent_fields(survey, paths), None):
        cause = "n" + absent.message[1:]
    elif survey.matched[series]:
        cause = f"no {series.events[0]!r} event has {series.value!r}. Check which field holds the value."
    else:
        cause = f"no {series.events[0]!r} event meets its filter. Check the values, and their letter case."
    yield Problem("no_match", f"The metric {metric!r} matches nothing: {cause}")


def _convention_problems(projection: Projector) -> Iterator[Problem]:
    survey, source = projection.survey, projection.source
    for paths in (source.unit, source.times, source.names):
        if not any(survey.present[path] for path in paths):
            yield from _absent_fields(survey, paths[:1])
    yield from _absent_fields(survey, [source.event_id] if source.given("event_id") else [])
    if source.exposure.event in survey.names:
        yield from _absent_fields(survey, [source.exposure.experiment, source.exposure.arm])
    elif survey.names:
        name = source.exposure.event
        yield Problem("no_match", f"No exposure event is named {name!r}. {suggestion(name, survey.names)}")
    if survey.most_ids >= _CROWD:
        message = (
            f"{survey.most_ids:,} ids are joined into one user, so some id is shared, as a default value "
            "would be. Stop sending it, or take its field out of the source's unit."
        )
        yield Problem("shared_id", message, serious=True)


def source_problems(projection: Projector) -> list[Problem]:
    if not projection.survey.events:
        return []
    problems = list(_convention_problems(projection))
    for name, metric in projection.source.metrics.items():
        problems += [p for series in metric.series for p in _unmatched(projection.survey, name, series)]
    return problems


def stream_problems(projection: Projector, cohort: Cohort) -> list[Problem]:
    survey, query = projection.survey, cohort.query
    if not survey.events:
        return []
    problems = list(_convention_problems(projection))
    if survey.experiments and not cohort.exposures and query.experiment not in survey.experiments:
        mend = suggestion(query.experiment, survey.experiments)
        problems.append(Problem("no_match", f"No exposure names {query.experiment!r}. {mend}"))
    if cohort.exposures:
        excluding = [condition.path for where in query.exclude for condition in where]
        problems += _absent_fields(survey, [*query.attributes, *excluding])
    for (cause, field), count in cohort.faults.items():
        if count > NOTICEABLE_SHARE * cohort.exposures:
            message = f"{count:,} of {cohort.exposures:,} exposures {_MENDS[cause].format(field=field)}."
            problems.append(
                Problem(cause, message, cause != "bad_attribute" and is_serious(count, cohort.exposures))
            )
    nameless = survey.unusable["no_experiment"].count if "no_experiment" in survey.unusable else 0
    if nameless > NOTICEABLE_SHARE * (every := survey.names[projection.source.exposure.event]):
        message = (
            f"{nameless:,} of the source's {every:,} exposures name no experiment, and may be this one's."
        )
        problems.append(Problem("no_experiment", message))
    for measure, (values, unreadable) in zip(query.outcomes, cohort.values.swapaxes(0, 1), strict=True):
        for series in measure.steps:
            problems += _unmatched(survey, measure.metric, series)
            problems += _lost(measure.metric, survey.lost[series], survey.matched[series])
        problems += _unreadable(measure.metric, measure.steps[0].value, values, unreadable)
    return list({problem.message: problem for problem in problems}.values())


def _lost(metric: str, lost: int, matched: int) -> Iterator[Problem]:
    if lost > NOTICEABLE_SHARE * matched:
        message = (
            f"{lost:,} of the source's {matched:,} events for {metric!r} had no user id or no time, and were "
            "left out. The source shows examples."
        )
        yield Problem("unusable_events", message, is_serious(lost, matched))


def _unreadable(metric: str, field: str | None, values: Array, unreadable: Array) -> Iterator[Problem]:
    """Even a few bias the comparison if they fall in one arm."""
    if not (lost := int(unreadable.sum())):
        return
    total = int(values.sum())
    shares = values / max(total, 1)
    lopsided = bool((unreadable - lost * shares > _LOPSIDED_Z * np.sqrt(lost * shares * (1 - shares))).any())
    lopsided &= lost >= 10
    if lopsided or lost > NOTICEABLE_SHARE * total:
        message = (
            f"{lost:,} of {total:,} values of {metric!r} were not numbers, and were left out"
            f"{', mostly from one arm' if lopsided else ''}. Send {field!r} as a number; the source shows examples."
        )
        yield Problem("not_a_number", message, lopsided or is_serious(lost, total))
