"""Dates as spreadsheets and exports write them: 31/01/2025 14:05, 1/31/2025 2:05 PM, 31 Jan 2025, 20250131."""

import re
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers.arrays import Array, distinct, is_text, matches, sample, to_numpy
from orthostream.data.readers.cells import COMPACT_DATE, NUMBER_PATTERN, shown
from orthostream.errors import InputError
from orthostream.spec.labels import label_text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)\s?(?P<half>[ap]m)?"
    r"\s?(?P<zone>z|[+-][0-9:]{2,5})?)?"
)
_YEAR, _DAY = "(?P<year>[0-9]{4})", "(?P<day>[0-9]{1,2})"
_EITHER_ORDER = f"{_DAY}[-/.](?P<month>[0-9]{{1,2}})[-/.](?P<year>(?:[0-9]{{2}}){{1,2}})"
_STYLES = (
    _EITHER_ORDER,
    f"{_YEAR}[/.](?P<month>[0-9]{{1,2}})[/.]{_DAY}",
    rf"{_DAY}[- ](?P<month>{_MONTH})\.?[- ]{_YEAR}",
    rf"(?P<month>{_MONTH})\.? {_DAY},? {_YEAR}",
)
_PAST_TWELVE = "(?:1[3-9]|[23][0-9])"
_SHOWS_DAY_FIRST = rf"^\s*(?:{_PAST_TWELVE}[-/][0-9]+[-/]|[0-9]{{1,2}}\.[0-9]+\.)[0-9]{{2}}"
_SHOWS_MONTH_FIRST = rf"^\s*[0-9]{{1,2}}[-/.]{_PAST_TWELVE}[-/.][0-9]{{2}}"
_SAMPLE_ROWS = 20
_FIRST_DAY, _LAST_DAY = 36_526, 55_153  # the years 2000 to 2050, as a spreadsheet counts days


def standardise_dates(columns: dict[str, Array], time: str | None) -> dict[str, Array]:
    """Rewrite as ISO 8601 the cells that are dates in a local style. `time` names the spec's time column."""
    rewritten, styles = {}, {}
    for name, column in columns.items():
        if not (is_text(column.type) or (name == time and not pa.types.is_temporal(column.type))):
            continue
        texts = _texts(sample(column, _SAMPLE_ROWS))
        if name == time and _are_compact(texts):
            rewritten[name] = _all_from_compact(name, column)
        elif style := next((style for style in _STYLES if _fits(style, texts, name == time)), None):
            styles[name] = style
    coded = {name: distinct(columns[name]) for name in styles}
    swappable = [name for name, style in styles.items() if style == _EITHER_ORDER]
    day_first = any(matches(coded[name][0], _SHOWS_DAY_FIRST).any() for name in swappable)
    month_first = any(matches(coded[name][0], _SHOWS_MONTH_FIRST).any() for name in swappable)
    for name, (values, codes) in coded.items():
        texts = _texts(values.to_pylist())
        dates = list(map(_matcher(styles[name]), texts))
        if name in swappable and (day_first == month_first or (day_first and _may_start_with_year(dates))):
            _refuse_doubt(name, dates, codes)
        swap = month_first and name in swappable
        iso = [_iso(date, swap) if date else text for date, text in zip(dates, texts, strict=True)]
        rewritten[name] = pa.array(iso, pa.large_string()).take(codes)
    return rewritten


def _texts(values: list[object]) -> list[str]:
    return ["" if value is None else label_text(value) for value in values]


def _are_compact(texts: list[str]) -> bool:
    """Few epoch numbers look like dates. Ten digits are a usual epoch number, so one or two are not enough."""
    dates = [text for text in texts if COMPACT_DATE.fullmatch(text)]
    numbers = [text for text in texts if text[:1].isdigit()]
    return 2 * len(dates) > len(numbers) and (len(dates) > 3 or len(dates[0]) != 10)


def from_compact(texts: Array, *, ten_digits: bool) -> Array:
    """Those such as 20250131 as ISO 8601. With `ten_digits`, a day and an hour are not an epoch number."""
    if not pc.any(pc.ascii_is_decimal(texts)).as_py():
        return texts
    is_date = matches(texts, COMPACT_DATE.pattern) & (ten_digits | (to_numpy(pc.binary_length(texts)) != 10))
    if not is_date.any():
        return texts
    padded, parts = pc.ascii_rpad(texts, 14, "0"), "^(....)(..)(..)(..)(..)(..)"
    return pc.if_else(is_date, pc.replace_substring_regex(padded, parts, r"\1-\2-\3T\4:\5:\6"), texts)


def _all_from_compact(name: str, column: Array) -> Array:
    values, codes = distinct(column)
    iso = from_compact(pa.array(_texts(values.to_pylist()), pa.large_string()), ten_digits=True).take(codes)
    if (numbers := matches(iso, f"^{NUMBER_PATTERN}$")).any():
        row, mend = int(numbers.argmax()), "as the column's other values are; correct it"
        raise InputError(
            f"{shown(iso[row].as_py())} is not a date such as 20250131, {mend}", row=row + 1, column=name
        )
    return iso


def _fits(style: str, texts: list[str], is_time: bool) -> bool:
    """In a covariate, 1.2.10 and 12-04-56 are more likely a version and a code."""
    dates = filter(None, map(_matcher(style), texts))
    return any(is_time or len(date["year"]) == 4 or "/" in date[0] for date in dates)


def _matcher(style: str) -> Callable[[str], re.Match[str] | None]:
    return re.compile(style + _CLOCK, re.IGNORECASE).fullmatch


def _may_start_with_year(dates: list[re.Match[str] | None]) -> bool:
    """25/03/14 may be a day in 2025, unless the first number varies more than the last."""
    short = [date for date in dates if date and len(date["year"]) == 2]
    return bool(short) and len({date["day"] for date in short}) <= len({date["year"] for date in short})


def _refuse_doubt(name: str, dates: list[re.Match[str] | None], codes: Array) -> None:
    for code, date in enumerate(dates):
        if date and int(date["day"]) != int(date["month"]):
            message = "the file's dates do not show whether the day or the month comes first"
            row = codes.index(code).as_py() + 1
            raise InputError(f"{shown(date[0])}: {message}; write them as 2025-01-31", row=row, column=name)


def _iso(date: re.Match[str], swap: bool) -> str:
    day, month = (date["month"], date["day"]) if swap else (date["day"], date["month"])
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].casefold()) + 1
    year = date["year"] if len(date["year"]) == 4 else ("20" if date["year"] < "50" else "19") + date["year"]
    text = f"{year}-{number:02}-{int(day):02}"
    if date["hour"] is None:
        return text
    hour = int(date["hour"])
    if date["half"]:
        hour = hour % 12 + 12 * (date["half"].lower() == "pm")
    return f"{text}T{hour:02}{date['rest']}{(date['zone'] or '').upper()}"


def refuse_day_numbers(layout: Layout, batch: Batch, *, whole_file: bool) -> None:
    """A spreadsheet counts time in days since 1900, which would pass for seconds since 1970.

    A mere part of a log may be seconds counted from 0, so it takes a second sign to refuse one.
    """
    if layout.time is None or not len(batch):
        return
    times = batch.values[:, layout.time]
    if not (times.min() >= _FIRST_DAY and times.max() <= _LAST_DAY):
        return
    if whole_file or (layout.spec.window or 0) > _LAST_DAY - _FIRST_DAY or (times % 1).any():
        mend = "format the column as dates, or as seconds since 1970, and save the file again"
        message = f"{shown(times[0])} looks like a spreadsheet's day number; {mend}"
        raise InputError(message, row=1, column=layout.spec.time)
