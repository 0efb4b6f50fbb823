"""What a test will need, and the same as text."""

from dataclasses import dataclass
from typing import Any

import msgspec

from orthostream.result.terminal import aligned, printable


@dataclass
class Requirement:
    """For the chance `power` of detecting `effect` on one outcome, in all arms together."""

    outcome: str
    mean: float | None
    effect: float
    units: int
    days: float | None  # until the last of those units has finished its window
    unadjusted_units: int
    unadjusted_days: float | None
    variance_removed: float


@dataclass
class Plan:
    """The figures at the top are those of the outcome that needs most."""

    units: int
    days: float | None  # None unless the past data have a time column, or the pace is given
    unadjusted_units: int
    unadjusted_days: float | None
    units_per_day: float | None
    power: float
    outcomes: list[Requirement]

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def __str__(self) -> str:
        table = [["outcome", "mean", "to detect", "units", "days", "units unadjusted", "days unadjusted"]]
        for row in self.outcomes:
            figures = [
                _shown(row.mean, ".4g"),
                f"{row.effect:.3g}",
                f"{row.units:,}",
                _shown(row.days, ",.1f"),
            ]
            unadjusted = [f"{row.unadjusted_units:,}", _shown(row.unadjusted_days, ",.1f")]
            table.append([printable(row.outcome), *figures, *unadjusted])
        headline = f"The test needs {self.units:,} units"
        if self.days is not None:
            headline += f" and {self.days:,.1f} days, at {self.units_per_day:,.0f} units a day"
        note = f"Each effect has a chance of {self.power:.0%} to be detected by then, however often you look."
        return "\n".join([f"{headline}.", "", *aligned(table, left=1), "", note])


def _shown(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
