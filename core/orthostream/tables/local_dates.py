"""Dates as spreadsheets write them: 31/01/2025 14:05, 1/31/2025 2:05 PM, 31.01.2025 or 31 Jan 2025."""

import re
from typing import Any

import pyarrow as pa

from orthostream.errors import InputError
from orthostream.tables.arrow_arrays import matches

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)\s?(?P<half>[ap]m)?"
    r"\s?(?P<zone>z|[+-][0-9:]{2,5})?)?"
)
_YEAR, _DAY = "(?P<year>[0-9]{4})", "(?P<day>[0-9]{1,2})"
_EITHER_ORDER = f"{_DAY}[-/.](?P<month>[0-9]{{1,2}})[-/.]{_YEAR}"
_STYLES = (
    _EITHER_ORDER,
    f"{_YEAR}[/.](?P<month>[0-9]{{1,2}})[/.]{_DAY}",
    rf"{_DAY}[- ](?P<month>{_MONTH})\.?[- ]{_YEAR}",
    rf"(?P<month>{_MONTH})\.? {_DAY},? {_YEAR}",
)
_SAMPLE_ROWS = 1_000


def standardise_dates(columns: dict[str, Any]) -> dict[str, Any]:
    """Rewrite as ISO 8601 the cells of text columns that are dates in a local style."""
    found: dict[str, list[Any]] = {}
    swappable = []
    for name, column in columns.items():
        for style in _STYLES:
            pattern = rf"(?i)^\s*{style}{_CLOCK}\s*$"
            if matches(column[:_SAMPLE_ROWS], pattern).any():
                match = re.compile(pattern).match
                found[name] = [match(text) or text for text in column.to_pylist()]
                swappable += [name] if style == _EITHER_ORDER else []
                break
    dates = {name: [cell for cell in found[name] if not isinstance(cell, str)] for name in swappable}
    day_first = any(int(date["day"]) > 12 or "." in date[0][:4] for cells in dates.values() for date in cells)
    month_first = any(int(date["month"]) > 12 for cells in dates.values() for date in cells)
    if day_first == month_first:
        for name in swappable:
            _refuse_doubt(name, found[name])
    return {
        name: pa.array([_iso(cell, month_first and name in swappable) for cell in cells], pa.large_string())
        for name, cells in found.items()
    }


def _refuse_doubt(name: str, cells: list[Any]) -> None:
    for row, cell in enumerate(cells, 1):
        if not isinstance(cell, str) and int(cell["day"]) != int(cell["month"]):
            message = "the file's dates do not show whether the day or the month comes first"
            raise InputError(f"{cell[0]!r}: {message}; write them as 2025-01-31", row=row, column=name)


def _iso(date: Any, swap: bool) -> str:
    if isinstance(date, str):
        return date
    day, month = (date["month"], date["day"]) if swap else (date["day"], date["month"])
    month = int(month) if month.isdigit() else _MONTHS.index(month[:3].casefold()) + 1
    text = f"{date['year']}-{month:02}-{int(day):02}"
    if date["hour"] is None:
        return text
    hour = int(date["hour"])
    if date["half"]:
        hour = hour % 12 + 12 * (date["half"].lower() == "pm")
    return f"{text}T{hour:02}{date['rest']}{(date['zone'] or '').upper()}"
