"""A result as text for people or JSON for programs."""

import json
import math
import shutil
import textwrap
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from orthostream_server.cli.text import aligned, printable

if TYPE_CHECKING:
    from orthostream.result import Effect, Result

_VERDICT_COLOURS = {"ship": "green", "roll_back": "red", "no_effect": None, "keep_running": "yellow"}
_INTERVAL_NOTES = {
    "cs": "a confidence sequence: it holds however often you look, as does p",
    "ci": "for one look, at a size fixed beforehand; p holds however often you look",
}


def result_flags(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")(command)
    return click.option(
        "--interval",
        type=click.Choice(list(_INTERVAL_NOTES)),
        default="cs",
        help="Show the interval that survives peeking, or the narrower one for a single look.",
    )(command)


def show_result(result: "Result", alpha: float, as_json: bool, interval: str) -> None:
    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else describe(result, alpha, interval))


def describe(result: "Result", alpha: float, interval: str) -> str:
    sections = [_headline(result), _effects([([], effect) for effect in result.effects], [], alpha, interval)]
    if result.segments:
        rows = [([f"{s.column} = {s.level}", f"{s.n:,}"], e) for s in result.segments for e in s.effects]
        sections.append(_effects(rows, ["segment", "n"], alpha, interval))
    sections += [_problems(result), _notes(result, interval)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _headline(result: "Result") -> list[str]:
    if verdict := result.verdict:
        colour = _VERDICT_COLOURS[verdict.decision]
        return [click.style(_wrap(verdict.message), fg=colour, bold=True), _wrap(verdict.reason)]
    if result.status == "unreliable":
        return [
            click.style("Unreliable: do not act on these figures. The problems are below.", "red", bold=True)
        ]
    if result.status == "warming_up":
        return [click.style("Warming up: there is not enough data yet.", "yellow", bold=True)]
    if result.model == "ate":
        assumption = "The estimate assumes that the covariates hold every confounder."
        return [_wrap(f"No verdict, since no allocation declares a randomised experiment. {assumption}")]
    return []


def _effects(
    rows: list[tuple[list[str], "Effect"]], leading: list[str], alpha: float, interval: str
) -> list[str]:
    level = f"{100 * (1 - alpha):.10g}%"
    headings = [
        *leading,
        "outcome",
        "arm",
        "term",
        "effect",
        f"{level} interval",
        "p",
        "lift",
        "lift interval",
    ]
    cells = [[*first, *_cells(effect, interval)] for first, effect in rows]
    used = [i for i, heading in enumerate(headings) if heading == "effect" or any(row[i] for row in cells)]
    table = [[printable(row[i]) or "-" for i in used] for row in [headings, *cells]]
    heading, *lines = aligned(table, left=sum(i < headings.index("effect") for i in used))
    return [click.style(heading, bold=True), *lines]


def _cells(effect: "Effect", interval: str) -> list[str]:
    bounds = getattr(effect, interval)
    cells = [effect.outcome, effect.arm or "", effect.term or ""]
    cells += _figures(effect.estimate, bounds, scale=1, unit="")
    p = effect.p_value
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


def _problems(result: "Result") -> list[str]:
    return [
        click.style(_wrap(f"{problem.code}: {problem.message}", "  "), "red" if problem.serious else "yellow")
        for problem in result.problems
    ]


def _notes(result: "Result", interval: str) -> list[str]:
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
    if result.model in ("relative_risk", "logistic_plm"):
        notes.append("Effects are on the log scale.")
    if not result.settled:
        notes.append("A refit is still due, so these figures are provisional.")
    if any(effect.cs for effect in result.effects):
        notes.append(f"The interval is {_INTERVAL_NOTES[interval]}.")
    return [click.style(_wrap(note, "  "), dim=True) for note in notes]


def _wrap(text: str, indent: str = "") -> str:
    width = min(shutil.get_terminal_size((100, 24)).columns, 100)
    return textwrap.fill(printable(text), width, subsequent_indent=indent, break_on_hyphens=False)
