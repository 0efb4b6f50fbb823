"""Dates as spreadsheets write them: 31/01/2025 14:05, 1/31/2025 2:05 PM, 31.01.2025 or 31 Jan 2025."""

import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from orthostream.data.readers.arrow_arrays import matches, sample_values
from orthostream.data.readers.cells import shown
from orthostream.errors import InputError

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
_PAST_TWELVE = "(?:1[3-9]|[23][0-9])"
_SHOWS_DAY_FIRST = rf"^\s*(?:{_PAST_TWELVE}[-/][0-9]+[-/]|[0-9]{{1,2}}\.[0-9]+\.)[0-9]{{4}}"
_SHOWS_MONTH_FIRST = rf"^\s*[0-9]{{1,2}}[-/.]{_PAST_TWELVE}[-/.][0-9]{{4}}"
_SAMPLE_ROWS = 20
_SLICE_ROWS = 1 << 16


def standardise_dates(columns: dict[str, Any]) -> dict[str, Any]:
    """Rewrite as ISO 8601 the cells of text columns that are dates in a local style."""
    styles = {}
    for name, column in columns.items():
        sample = sample_values(column, _SAMPLE_ROWS)
        if style := next((style for style in _STYLES if any(map(_matcher(style), sample))), None):
            styles[name] = style
    swappable = [name for name, style in styles.items() if style == _EITHER_ORDER]
    day_first = any(matches(columns[name], _SHOWS_DAY_FIRST).any() for name in swappable)
    month_first = any(matches(columns[name], _SHOWS_MONTH_FIRST).any() for name in swappable)
    rewritten = {}
    for name, style in styles.items():
        match, swap, parts = _matcher(style), month_first and name in swappable, []
        for start in range(0, len(columns[name]), _SLICE_ROWS):
            texts = columns[name][start : start + _SLICE_ROWS].to_pylist()
            dates = list(map(match, texts))
            if name in swappable and day_first == month_first:
                _refuse_doubt(name, dates, start + 1)
            iso = [_iso(date, swap) if date else text for date, text in zip(dates, texts, strict=True)]
            parts.append(pa.array(iso, pa.string()))
        rewritten[name] = pa.chunked_array(parts)
    return rewritten


def _matcher(style: str) -> Callable[[str], re.Match[str] | None]:
    return re.compile(rf"\s*{style}{_CLOCK}\s*", re.IGNORECASE).fullmatch


def _refuse_doubt(name: str, dates: list[re.Match[str] | None], first_row: int) -> None:
    for row, date in enumerate(dates, first_row):
        if date and int(date["day"]) != int(date["month"]):
            message = "the file's dates do not show whether the day or the month comes first"
            raise InputError(f"{shown(date[0])}: {message}; write them as 2025-01-31", row=row, column=name)


def _iso(date: re.Match[str], swap: bool) -> str:
    day, month = (date["month"], date["day"]) if swap else (date["day"], date["month"])
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].casefold()) + 1
    text = f"{date['year']}-{number:02}-{int(day):02}"
    if date["hour"] is None:
        return text
    hour = int(date["hour"])
    if date["half"]:
        hour = hour % 12 + 12 * (date["half"].lower() == "pm")
    return f"{text}T{hour:02}{date['rest']}{(date['zone'] or '').upper()}"
