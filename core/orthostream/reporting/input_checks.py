"""Trouble with the events themselves: their gaps, their times and their columns."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from orthostream.data.layout import Layout
from orthostream.engine.state import StreamState
from orthostream.ingest.admission import Admission
from orthostream.ingest.follow_up import Ending
from orthostream.ingest.levels import MAX_LEVELS
from orthostream.ingest.problems import SERIOUS_SHARE, is_serious, unevenly_late, unit_problems
from orthostream.ingest.units import UnitLedger
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.reporting.paths import has_moved_since
from orthostream.reporting.split_checks import split_problems
from orthostream.result import Problem
from orthostream.spec.durations import as_date
from orthostream.spec.labels import listed

_FEWEST_TO_MISS = 30  # observations, before an outcome's absence is worth a word
_MUCH_MISDATED = 0.15


def input_problems(state: StreamState, model: Model) -> list[Problem]:
    admission = state.admission
    found = [*split_problems(state, model), *_missingness(state, model), *_columns(state, model)]
    if admission.deduplicator:
        found += admission.deduplicator.problems(model.layout)
    if ledger := admission.ledger:
        counts = ledger.counts()
        # Exposures from long before the test began are misdated, and no sign that events come out of order.
        misdated = min(admission.timeline.exposures_before_enrolment(), counts["late_exposures"])
        counts["late_exposures"] -= misdated
        found += unit_problems(model.spec, counts, ledger.lateness, ledger.out_of_range, ledger.events)
        if counts["late_outcomes"] and (follow_up := ledger.follow_up):
            found += unevenly_late(model.spec, follow_up.lost, follow_up.outcomes_by_arm())
        if misdated:
            message = (
                f"{misdated:,} exposures are dated long before the rest, and are left out. Check their clock."
            )
            found.append(Problem("misdated_events", message))
        elif not state.ordered and (early := admission.timeline.exposures_before_enrolment()):
            seen = f"{early:,} exposures are dated long before the rest, and their windows start then"
            mend = "Unless they did come first, mend or remove them."
            is_much = early >= _FEWEST_TO_MISS and early > _MUCH_MISDATED * counts["units"]
            found.append(Problem("misdated_events", f"{seen}. {mend}", is_much))
    found += _times(state, model)
    # One cause may show in two ways.
    first = {problem.code: problem for problem in sorted(found, key=lambda problem: problem.serious)}
    return [
        p for p in found if p.code not in ("outcomes_before_exposure", "late_outcomes") or p is first[p.code]
    ]


def absent_outcomes(state: StreamState, model: Model) -> list[str]:
    """Those that no event has had a value for. A unit's total of no values is 0, which would pass for clean."""
    layout, unseen = model.layout, state.admission.unseen_outcomes
    columns = (layout.outcomes.start + layout.outcome_columns).tolist()
    return [o.name for o, own in zip(model.spec.outcomes, columns, strict=True) if set(own) & set(unseen)]


def unlogged_outcomes(state: StreamState, model: Model) -> Array:
    """Arms × outcomes: whether that arm never logs it, though others do. Without units, its values are missing."""
    layout, ledger = model.layout, state.admission.ledger
    return (
        ledger.presence.unlogged(layout)
        if ledger
        else np.zeros((layout.arms, len(model.spec.outcomes)), bool)
    )


def _missingness(state: StreamState, model: Model) -> Iterator[Problem]:
    """Rows without an outcome must not differ in treatment from the rest."""
    spec, found = model.spec, list(state.admission.missingness.uneven(model.layout))
    if not found:
        return
    first, names = found[0], listed(spec.outcomes[one.outcome].name for one in found)
    if spec.arms:
        seen = f"Values of {names} are missing for {first.rate:.1%} of arm {spec.arms[first.treatment]!r}"
        seen += f" and {first.other_rate:.1%} of the rest"
    else:
        seen = f"Whether {names} is missing depends on {spec.treatments[first.treatment]!r}"
    mend = "Record the outcome for every row, as 0 where nothing happened."
    if spec.unit:
        mend = "Judge the test by an outcome that every unit has, such as a sum."
    # A verdict can set such a goal aside, and rest on the others.
    goals = {at for at, outcome in enumerate(spec.outcomes) if outcome.role == "goal"}
    affected = {one.outcome for one in found if one.material}
    serious = bool(goals & affected) and (goals <= affected or not spec.has_verdict)
    yield Problem(
        "uneven_missingness", f"{seen}, so the rows that are left may not be comparable. {mend}", serious
    )


def _times(state: StreamState, model: Model) -> Iterator[Problem]:
    admission = state.admission
    if (rows := admission.notes.get("counted_after_the_end")) and admission.until is not None:
        seen = f"The test was closed as of {as_date(admission.until)}, but about {rows:,} observations from after that"
        mend = "For the result as of that time, give the events to fit with until."
        has_moved = has_moved_since(state, model, admission.until)
        seen += " had been counted" + ", and have moved the estimate" * has_moved
        yield Problem("late_close", f"{seen}. {mend}", has_moved or is_serious(rows, state.counted))
    latest = admission.timeline.end() if admission.closed else admission.latest()
    if admission.ledger is None or latest is None:
        return
    yield from _misdating(admission, admission.ledger, model.layout, latest)
    if admission.closed and admission.until is not None and (units := admission.ledger.unfinished):
        seen = f"{units:,} units had a window that had not ended by {as_date(admission.until)}, and are left out of it"
        mend = "Run one window past the last exposure; or if the log is complete to a later time, give that as until."
        yield Problem("unfinished_windows", f"{seen}. {mend}")


def default_ending(admission: Admission, layout: Layout, end: float) -> tuple[float | None, list[Problem]]:
    """The `until` that `close` would take for a log that reaches `end`, and what it would say of that."""
    closed = replace(admission, closed=True)
    closed.find_until(layout, end)
    if closed.ledger is None or (latest := closed.timeline.end()) is None:
        return end, []
    return closed.until, list(_misdating(closed, closed.ledger, layout, latest))


def _misdating(admission: Admission, ledger: UnitLedger, layout: Layout, latest: float) -> Iterator[Problem]:
    timeline, ending = admission.timeline, admission.ending
    if is_held := not admission.closed and ledger.hold.at < math.inf:
        ending = ledger.end(layout, latest)
    if not (admission.closed or ending.is_misdated) and (outrun_at := admission.outrun_at()) < math.inf:
        ending = Ending(outrun_at, is_misdated=True)
    # The rows that were moved past the end are in view. Any that were moved less far lie among the rest.
    share = timeline.share_after(latest) if (admission.until or latest) <= latest else 0
    if ending.is_misdated:
        share = max(timeline.share_after(ending.until), timeline.pace_after(ending.until))
    if share > (SERIOUS_SHARE if ending.timing_differs else _MUCH_MISDATED) and (
        timeline.events_after(end := min(ending.until, latest)) >= _FEWEST_TO_MISS
    ):
        seen = f"About {share:.0%} of the events seem to be misdated, going by those after {as_date(end)}"
        mend = "Mend their times at the source. If they are right, give the log's end as until."
        yield Problem("misdated_events", f"{seen}. That parts outcomes from their windows. {mend}", True)
    elif admission.fell_silent or is_held:
        yield _fell_silent(admission.until or ledger.hold.at, admission.closed)
    elif (admission.until or latest) <= latest and (events := timeline.events_after(latest)):
        seen = f"{events:,} events are dated well after the rest, which end at {as_date(latest)}"
        mend = "If their times are right, give the log's end as until."
        yield Problem("misdated_events", f"{seen}. They are taken for misdated, and end no window. {mend}")
    elif ending.lull < math.inf:
        seen = f"After {as_date(ending.lull)}, the units have few outcomes, which is taken for a real lull"
        mend = "If the log ended then and the later events are misdated, give that time as until."
        yield Problem("misdated_events", f"{seen}. {mend}")


def _fell_silent(time: float, closed: bool) -> Problem:
    seen = f"After {as_date(time)}, the units lack outcomes that they should have had"
    cause = "The later events may be misdated, or some outcomes may have been exported before the rest"
    mend = "If the log is complete to a later time, " + (
        "give that as until." if closed else "close it with that as until."
    )
    return Problem("misdated_events", f"{seen}, so no window ends after that. {cause}. {mend}")


def _columns(state: StreamState, model: Model) -> Iterator[Problem]:
    admission = state.admission
    if admission.unseen_covariates and admission.observations >= 5:
        empty = listed(model.layout.columns[column].name for column in admission.unseen_covariates)
        message = f"No event has had a value for {empty}, so nothing is adjusted for it. Check the spelling."
        yield Problem("empty_covariate", message, serious=not model.spec.randomised)
    if (absent := absent_outcomes(state, model)) and state.counted + state.pending >= _FEWEST_TO_MISS:
        mend = "Check the spelling. If it is only rare, send it as 0 in some event."
        yield Problem("empty_outcome", f"No event has had a value for {listed(absent)}. {mend}")
    for arm, unlogged in zip(model.spec.arms or [], unlogged_outcomes(state, model), strict=False):
        if unlogged.any():
            names = listed(model.spec.outcomes[at].name for at in np.flatnonzero(unlogged))
            seen = f"No unit of arm {arm!r} has had a value for {names}, though other units have"
            mend = "Check that this arm logs it. If it truly never happens there, send it as 0 with the exposures."
            yield Problem("empty_outcome", f"{seen}. {mend}")
    stragglers = admission.skips.get("stopped_arm", 0)
    if stragglers >= 30 and stragglers > 0.02 * admission.observations:
        seen = f"{stragglers:,} events came in arms that have no allocation, and were skipped"
        yield Problem(
            "stopped_arm", f"{seen}. If those arms are still being served, set the allocation to match."
        )
    for column in [*model.spec.modifiers, *model.spec.segments]:
        on_exposures, on_outcomes = (
            admission.notes.get(f"given_on_{kind}:{column}", 0) for kind in ("exposures", "outcomes")
        )
        if on_outcomes > max(10, 100 * on_exposures):
            seen = (
                f"{column!r} is given on outcome events and not on exposures, so the units' level is missing"
            )
            mend = "Send it with the exposure: a value that comes later may have been caused by the arm."
            yield Problem("segment_not_on_exposure", f"{seen}. {mend}")
        if rows := admission.notes.get(f"surplus_levels:{column}"):
            is_modifier = column in model.spec.modifiers
            fate = "were skipped" if is_modifier else "count overall but in no segment"
            seen = (
                f"{column!r} has more levels than can be reported (up to {MAX_LEVELS}); {rows:,} rows {fate}"
            )
            yield Problem("too_many_levels", f"{seen}. Merge its rare levels.", serious=is_modifier)
