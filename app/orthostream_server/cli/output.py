"""A result as text for people or JSON for programs."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from orthostream.result import Result

_STYLES: dict[str, dict[str, Any]] = {
    "ship": {"fg": "green", "bold": True},
    "roll_back": {"fg": "red", "bold": True},
    "ready": {"bold": True},
    "rolled_back": {"bold": True},
    "undecided": {"bold": True},
    "nothing_counted": {"fg": "red", "bold": True},
    "no_effect": {"bold": True},
    "keep_running": {"fg": "yellow", "bold": True},
    "unreliable": {"fg": "red", "bold": True},
    "warming_up": {"fg": "yellow", "bold": True},
    "rebuilding": {"fg": "yellow", "bold": True},
    "heading": {"bold": True},
    "serious": {"fg": "red"},
    "problem": {"fg": "yellow"},
    "note": {"dim": True},
}


def result_flags(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--json", "as_json", is_flag=True, help="Print the whole result as JSON.")(command)
    return click.option(
        "--interval",
        type=click.Choice(["cs", "ci"]),
        default="cs",
        help="Show the interval that survives peeking, or the narrower one for a single look.",
    )(command)


def show_result(result: "Result", as_json: bool, interval: str) -> None:
    from orthostream.result.text import describe

    click.echo(json.dumps(result.to_dict(), indent=2) if as_json else describe(result, interval, _styled))


def _styled(text: str, tone: str) -> str:
    return click.style(text, **_STYLES[tone]) if tone in _STYLES else text
