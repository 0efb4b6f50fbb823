"""A result as text for people."""

import math
import shutil
import textwrap
from collections.abc import Callable, Iterator

from orthostream.result import Effect, Result
from orthostream.result.terminal import aligned, printable
from orthostream.result.wording import confidence
from orthostream.spec.durations import in_words
from orthostream.spec.models import declaration_of

# A line of text and its tone, which a terminal may show in colour.
Line = tuple[str, str]
INTERVAL_NOTES = {
    "cs": "a confidence sequence: it holds however often you look, as does p",
    "ci": "for one look, at a size fixed beforehand, as is p",
}


def describe(
    result: Result, interval: str = "cs", style: Callable[[str, str], str] = lambda text, tone: text
) -> str:
    alpha = result.alpha
    sections = [
        _headline(result),
        _effects([([], effect) for effect in [*result.averages, *result.effects]], [], alpha, interval),
    ]
    if early := list(_early_rows(result)):
        sections.append(_effects(early, ["early result", "n"], alpha, "cs"))
    if result.segments:
        rows = [([f"{s.column} = {s.level}", f"{s.n:,}"], e) for s in result.segments for e in s.effects]
        sections.append(_effects(rows, ["segment", "n"], alpha, interval))
    sections += [_problems(result), _notes(result, interval)]
    return "\n\n".join("\n".join(style(*line) for line in lines) for lines in sections if lines)


def _early_rows(result: Result) -> Iterator[tuple[list[str], Effect]]:
    for effect in result.effects:
        if (early := effect.early) and early.cs:
            shown = Effect(effect.outcome, effect.arm, effect.term, early.estimate, cs=early.cs)
            yield [f"first {in_words(early.horizon)}", f"{early.n:,}"], shown


def _headline(result: Result) -> list[Line]:
    if (headline := result.headline) is None:
        return []
    opening = "Unreliable. " * (headline.standing == "unreliable") + headline.text
    details = list(headline.details)
    if headline.standing == "ready" and "role" in declaration_of(result.model).fields:
        details.append("No verdict, since no allocation declares a randomised experiment.")
    details += filter(None, [headline.caveat])
    return [(_wrap(opening), headline.standing), *((_wrap(detail), "plain") for detail in details)]


def _effects(
    rows: list[tuple[list[str], Effect]], leading: list[str], alpha: float, interval: str
) -> list[Line]:
    headings = [
        *leading,
        "outcome",
        "arm",
        "term",
        "effect",
        f"{confidence(alpha)} interval",
        "p",
        "lift",
        "lift interval",
    ]
    cells = [[*first, *_cells(effect, interval)] for first, effect in rows]
    used = [i for i, heading in enumerate(headings) if heading == "effect" or any(row[i] for row in cells)]
    table = [[printable(row[i]) or "-" for i in used] for row in [headings, *cells]]
    heading, *lines = aligned(table, left=sum(i < headings.index("effect") for i in used))
    return [(heading, "heading"), *((line, "plain") for line in lines)]


def _cells(effect: Effect, interval: str) -> list[str]:
    bounds = getattr(effect, interval)
    cells = [effect.outcome, effect.arm or "", effect.term or ""]
    cells += _figures(effect.estimate, bounds, scale=1, unit="")
    p = effect.p_value if interval == "cs" else effect.fixed_p_value
    cells.append("" if p is None else "<0.0001" if p < 1e-4 else f"{p:.2g}")
    lift = effect.lift
    return cells + (
        _figures(lift.estimate, getattr(lift, interval), scale=100, unit="%") if lift else ["", ""]
    )


def _figures(estimate: float | None, bounds: list[float] | None, scale: float, unit: str) -> list[str]:
    """An estimate and its interval, to as many places as the interval's width supports."""
    if estimate is None:
        return ["", ""]
    values = [scale * value for value in (estimate, *(bounds or []))]
    size = (values[2] - values[1] if bounds else 0) or abs(values[0]) or 1
    places = 2 - math.floor(math.log10(size))
    style = f"+,.{max(places, 0)}f" if -9 <= places <= 9 else "+.3e"
    shown = [format(value, style) + unit for value in values]
    return [shown[0], " to ".join(shown[1:])]


def _problems(result: Result) -> list[Line]:
    return [
        (_wrap(f"{problem.code}: {problem.message}", "  "), "serious" if problem.serious else "problem")
        for problem in result.problems
    ]


def _notes(result: Result, interval: str) -> list[Line]:
    counts = [f"{result.n:,} observations"]
    counts += [f"{n:,} {kind}" for kind, n in (("pending", result.pending), ("skipped", result.skipped)) if n]
    arms = ", ".join(f"{arm.arm} ({arm.count:,})" for arm in result.arms)
    notes = [f"Model {result.model}: {', '.join(counts)}." + (f" Arms: {arms}." if arms else "")]
    if others := [f"{name.replace('_', ' ')} {n:,}" for name, n in result.counts.items() if n]:
        notes.append(f"Counted: {', '.join(others)}.")
    notes += [
        f"{c.outcome} is capped at {c.cap:g}, which changed {c.changed:,} values."
        for c in result.caps
        if c.cap
    ]
    explained = " ".join(problem.message for problem in result.problems)
    unexplained = [effect for effect in result.effects if effect.reason and effect.reason not in explained]
    notes += dict.fromkeys(f"{effect.outcome}: {effect.reason}" for effect in unexplained)
    if any(effect.scale == "log" for effect in result.effects):
        notes.append("Effects are on the log scale.")
    if any(effect.early for effect in result.effects):
        notes.append(
            "An early result is from windows that have not ended. It can show harm, and is no reason to ship."
        )
    if not result.settled:
        notes.append("A refit is still due, so these figures are provisional.")
    if any(effect.cs for effect in result.effects):
        notes.append(f"The interval is {INTERVAL_NOTES[interval]}.")
    return [(_wrap(note, "  "), "note") for note in notes]


def _wrap(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    return textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
