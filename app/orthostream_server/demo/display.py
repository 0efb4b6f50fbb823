"""The demo in a terminal: each estimate and its interval, drawn against the truth."""

from rich.console import Group
from rich.table import Table
from rich.text import Text

from orthostream.result import Effect, Result
from orthostream_server.demo.stories import Story

_HALF_WIDTH = 10  # characters on each side of the truth
_REACH = 2.5  # how far from the truth those go, in the outcome's units


def frame(url: str, results: list[tuple[Story, Result]]) -> Group:
    parts: list[Text | Table] = [Text.assemble("Dashboard: ", (url, "bold cyan"), ("   Ctrl-C stops", "dim"))]
    for story, result in results:
        parts.append(
            Text.assemble("\n", (story.name, "bold"), f"  {result.n:,} visitors\n", (story.summary, "dim"))
        )
        parts.append(_effects(story, result))
        if result.verdict:
            decided = result.verdict.decision != "keep_running"
            message = result.verdict.message, "bold green" if decided else "yellow"
            parts.append(Text.assemble(message, " ", result.verdict.reason))
        parts += [Text(problem.message, "yellow") for problem in result.problems if problem.serious]
    return Group(*parts)


def _effects(story: Story, result: Result) -> Table:
    table = Table("arm", box=None, pad_edge=False, header_style="none")
    for heading in ("naive", "ours", "95% interval", "truth"):
        table.add_column(heading, justify="right")
    table.add_column("truth".center(2 * _HALF_WIDTH + 1))
    for effect in result.effects:
        if (truth := story.truths.get((effect.outcome, effect.arm or ""))) is not None:
            interval = " to ".join(map(_number, effect.cs)) if effect.cs else "-"
            naive, ours = Text(_number(effect.unadjusted), "red"), Text(_number(effect.estimate), "bold")
            table.add_row(
                f"{effect.arm:8}", naive, ours, f"{interval:>14}", _number(truth), _plot(effect, truth)
            )
    return table


def _number(value: float | None) -> str:
    return ("-" if value is None else f"{value:+.2f}").rjust(6)


def _plot(effect: Effect, truth: float) -> Text:
    def place(value: float) -> int:
        return min(max(round((1 + (value - truth) / _REACH) * _HALF_WIDTH), 0), 2 * _HALF_WIDTH)

    marks = [" "] * (2 * _HALF_WIDTH + 1)
    if effect.cs:
        for index in range(place(effect.cs[0]), place(effect.cs[1]) + 1):
            marks[index] = "-"
    marks[_HALF_WIDTH] = "|"
    if effect.estimate is not None:
        marks[place(effect.estimate)] = "o"
    return Text("".join(marks), "cyan")
