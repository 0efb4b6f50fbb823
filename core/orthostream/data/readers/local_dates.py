"""Dates as spreadsheets and exports write them: 31/01/2025 14:05, 1/31/2025 2:05 PM, 31 Jan 2025, 20250131."""

import re

import pyarrow as pa

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers.arrays import Array, distinct, is_text, matches, sample
from orthostream.data.readers.cells import COMPACT_DATE, NUMBER_PATTERN, from_compact, shown
from orthostream.errors import InputError
from orthostream.spec.labels import label_text

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_CLOCK = (
    r"(?:,?[ T]+(?P<hour>[0-9]{1,2})(?P<rest>:[0-9]{2}(?::[0-9]{2}(?:\.[0-9]+)?)?)\s?(?P<half>[ap]m)?"
    r"\s?(?P<zone>z|[+-][0-9:]{2,5})?)?"
)
_YEAR, _DAY = "(?P<year>[0-9]{4})", "(?P<day>[0-9]{1,2})"
_ANY_YEAR = "(?P<year>(?:[0-9]{2}){1,2})"
_DATES = (
    f"{_DAY}[-/.](?P<month>[0-9]{{1,2}})[-/.]{_ANY_YEAR}",  # or the month first
    f"{_YEAR}[/.](?P<month>[0-9]{{1,2}})[/.]{_DAY}",
    f"(?=.*[ap]m){_YEAR}-(?P<month>[0-9]{{1,2}})-{_DAY}",  # which but for its clock is ISO 8601
    rf"{_DAY}[- ](?P<month>{_MONTH})\.?[- ]{_ANY_YEAR}",
    rf"(?P<month>{_MONTH})\.? {_DAY},? {_YEAR}",
)
_EITHER_ORDER, *_ = _STYLES = [re.compile(date + _CLOCK, re.IGNORECASE) for date in _DATES]
_NOT_COMPACT = " is not a date such as 20250131, as the column's other values are; correct it"
_NO_ORDER = (
    ": the file's dates do not show whether the day or the month comes first; write them as 2025-01-31"
)
_PAST_TWELVE = "(?:1[3-9]|[23][0-9])"
_SHOWS_DAY_FIRST = rf"^\s*(?:{_PAST_TWELVE}[-/][0-9]+[-/]|[0-9]{{1,2}}\.[0-9]+\.)[0-9]{{2}}"
_SHOWS_MONTH_FIRST = rf"^\s*[0-9]{{1,2}}[-/.]{_PAST_TWELVE}[-/.][0-9]{{2}}"
_SAMPLE_ROWS = 20
_FIRST_DAY, _LAST_DAY = 36_526, 55_153  # the years 2000 to 2050, as a spreadsheet counts days


def standardise_dates(columns: dict[str, Array], time: str | None) -> dict[str, Array]:
    """Rewrite as ISO 8601 the cells that are dates in a local style. `time` names the spec's time column."""
    styles = {name: style for name, column in columns.items() if (style := _style_of(column, name == time))}
    coded = {name: distinct(columns[name]) for name in styles}
    swappable = [coded[name][0] for name, style in styles.items() if style is _EITHER_ORDER]
    day_first = any(matches(values, _SHOWS_DAY_FIRST).any() for values in swappable)
    month_first = any(matches(values, _SHOWS_MONTH_FIRST).any() for values in swappable)
    rewritten = {}
    for name, (values, codes) in coded.items():
        texts, style = _texts(values.to_pylist()), styles[name]
        if style is COMPACT_DATE:
            iso, complaint = list(map(from_compact, texts)), _NOT_COMPACT
            doubts = list(filter(re.compile(NUMBER_PATTERN).fullmatch, iso))
        else:
            dates, may_swap = list(map(style.fullmatch, texts)), style is _EITHER_ORDER
            iso = [
                _iso(d, may_swap and month_first) if d else text for d, text in zip(dates, texts, strict=True)
            ]
            doubts, complaint = _in_doubt(dates, day_first, month_first) if may_swap else [], _NO_ORDER
        if doubts:
            row = codes.index(texts.index(doubts[0])).as_py() + 1
            raise InputError(shown(doubts[0]) + complaint, row=row, column=name)
        rewritten[name] = pa.array(iso, pa.large_string()).take(codes)
    return rewritten


def _style_of(column: Array, is_time: bool) -> re.Pattern[str] | None:
    if not (is_text(column.type) or (is_time and not pa.types.is_temporal(column.type))):
        return None
    texts = _texts(sample(column, _SAMPLE_ROWS))
    # Few epoch numbers look like dates. Ten digits are a usual epoch number, so one or two are not enough.
    compact = list(filter(COMPACT_DATE.fullmatch, texts)) if is_time else []
    numbers = sum(text[:1].isdigit() for text in texts)
    if 2 * len(compact) > numbers and (len(compact) > 3 or len(compact[0]) != 10):
        return COMPACT_DATE
    for style in _STYLES:
        # In a covariate, 1.2.10 and 12-04-56 are more likely a version and a code.
        if any(
            is_time or len(d["year"]) == 4 or "/" in d[0] for d in filter(None, map(style.fullmatch, texts))
        ):
            return style
    return None


def _texts(values: list[object]) -> list[str]:
    return ["" if value is None else label_text(value) for value in values]


def _in_doubt(matched: list[re.Match[str] | None], day_first: bool, month_first: bool) -> list[str]:
    """The dates that could be read in two ways, given which orders the file's dates show."""
    dates = list(filter(None, matched))
    # 25/03/14 may be a day in 2025, unless the first number varies more than the last.
    short = [date for date in dates if len(date["year"]) == 2]
    year_first = short and len({date["day"] for date in short}) <= len({date["year"] for date in short})
    if day_first != month_first and not (day_first and year_first):
        return []
    return [date[0] for date in dates if int(date["day"]) != int(date["month"])]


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
    """A mere part of a log may be seconds counted from 0, so it takes a second sign to refuse one."""
    if layout.time is not None:
        is_sure = whole_file or (layout.spec.window or 0) > _LAST_DAY - _FIRST_DAY
        check_not_days(batch.values[:, layout.time], layout.spec.time, is_sure)


def check_not_days(times: Array, name: str | None, is_sure: bool) -> None:
    """A spreadsheet counts time in days since 1900, which would pass for seconds since 1970."""
    if (
        len(times)
        and times.min() >= _FIRST_DAY
        and times.max() <= _LAST_DAY
        and (is_sure or (times % 1).any())
    ):
        mend = "format the column as dates, or as seconds since 1970, and save the file again"
        raise InputError(
            f"{shown(times[0])} looks like a spreadsheet's day number; {mend}", row=1, column=name
        )
