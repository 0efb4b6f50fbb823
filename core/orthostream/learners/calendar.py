"""The parts of a date. A date reaches the learners as a number, and is known by its size."""

from collections.abc import Callable
from functools import partial

import numpy as np

from orthostream.numerics.arrays import Array

_HOUR, _DAY = 3600, 86_400
_EPOCH_SECONDS = 1e8, 4.2e9  # the years 1973 to 2103
# The share of a column's distinct values that must be dates, those few aside.
_MOSTLY, _MOST_STAND_INS = 0.9, 3
WEEKDAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"


def _months(seconds: Array) -> Array:
    return seconds.astype("M8[s]").astype("M8[M]").astype(np.int64)


def _weeks(first_day: int, seconds: Array) -> Array:
    return (seconds // _DAY + 3 - first_day) // 7


def _in_cycle(days: int, step: int, seconds: Array) -> Array:
    return seconds % (days * _DAY) // step


def _since_start_of(unit: str, seconds: Array) -> Array:
    days = (seconds // _DAY).astype("M8[D]")
    return (days - days.astype(f"M8[{unit}]")).astype(np.int64)


# Each takes whole seconds since 1970, which began on a Thursday.
_PARTS: dict[str, Callable[[Array], Array]] = {
    "weekday": lambda seconds: (seconds // _DAY + 3) % 7,
    "hour": lambda seconds: seconds // _HOUR % 24,
    "month": lambda seconds: _months(seconds) % 12,
    "day of the month": lambda seconds: _since_start_of("M", seconds),
    "week of the year": lambda seconds: _since_start_of("Y", seconds) // 7,
    "day of the year": lambda seconds: _since_start_of("Y", seconds),
    "quarter hour": lambda seconds: seconds // (_HOUR // 4) % 96,
    "day": lambda seconds: seconds // _DAY,
    "week": partial(_weeks, 0),
    "year and month": _months,
}
# Rotas, deliveries and pay run on cycles of their own. Each has its length in days.
CYCLES = {f"day in a cycle of {days} days": days for days in (3, 4, 5, 6, 8, 9, 10, 12, 14, 21, 28)}
CYCLES |= {f"hour in a cycle of {days} days": days for days in (2, 3, 4, 5, 6, 8, 9, 10, 12)}
_PARTS |= {part: partial(_in_cycle, days, _HOUR if "hour" in part else _DAY) for part, days in CYCLES.items()}
_OFFERED = tuple(_PARTS)
# A week starts on Monday, unless a search finds that a business's own starts on another day.
WEEKS = "week", *(f"week from {day}" for day in WEEKDAYS[1:])
_PARTS |= {part: partial(_weeks, first_day) for first_day, part in enumerate(WEEKS)}
PERIODS = "day", *WEEKS, "year and month"  # these never recur
# In a span of fewer days, these only restate another part.
_SHORTEST_SPANS = {"day of the year": 400, "year and month": 400} | {p: 3 * d for p, d in CYCLES.items()}


def _plausible(values: Array | float, units: int) -> Array:
    """Not missing, and not a stand-in for that, such as 1970-01-01 or 9999-12-31."""
    return np.logical_and(values > _EPOCH_SECONDS[0] * units, values < _EPOCH_SECONDS[1] * units)


def units_of(value: float) -> int | None:
    """A date's units in a second, if the value can be seconds or milliseconds since 1970."""
    return next((units for units in (1, 1000) if _plausible(value, units)), None)


def parts_of(values: Array) -> list[tuple[str, int]]:
    """The parts that vary among some values of a column, each with its units. Only a date has any."""
    distinct = np.unique(values[values > _EPOCH_SECONDS[0]])
    if not len(distinct) or (units := units_of(distinct[len(distinct) // 2])) is None:
        return []
    dates = distinct[_plausible(distinct, units)]
    if len(dates) < _MOSTLY * (len(np.unique(values)) - _MOST_STAND_INS):
        return []
    seconds = dates[len(dates) // 50 : len(dates) - len(dates) // 50] / units
    if (days := np.ptp(seconds) / _DAY) <= 2:  # in a shorter span, no part recurs
        return []
    has_clock = np.ptp(seconds % _DAY) > _HOUR
    return [
        (part, units)
        for part in _OFFERED
        if (has_clock or "hour" not in part) and days >= _SHORTEST_SPANS.get(part, 0)
    ]


def part_of(dates: Array, part: str, units: int) -> Array:
    """As whole numbers, with −1 for a missing date."""
    known = _plausible(dates, units)
    return np.where(known, _PARTS[part](np.floor(np.where(known, dates, 0)).astype(np.int64) // units), -1)
