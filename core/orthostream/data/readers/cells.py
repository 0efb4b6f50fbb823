"""What one value means in each kind of column. The casts in `columns` must agree with this bit for bit."""

import math
import re
import reprlib
import struct
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

import numpy as np
from xxhash import xxh3_64_intdigest

from orthostream.data.spelling import is_null, moment_text
from orthostream.errors import InputError, LimitError
from orthostream.spec import MAX_LABEL_LENGTH
from orthostream.spec.labels import label_key, label_text

NUMBER_PATTERN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
# The first set is never a label. The second also spells real things: North America, no e-mail.
NO_VALUE = frozenset({"", "n/a", "#n/a", "n.a.", "nan", "null", "<na>", "nat", "\\n", "(null)"})
NO_NUMBER = NO_VALUE | {"na", "none", "nil", "missing", "-", "--", "–", "—", ".", "?"}
NO_IDENTIFIER = frozenset({"", "NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N"})
# An epoch number is in seconds below this (the year 11,476), and in ms, µs or ns by each factor of 1,000.
LAST_SECOND = 3e11
EXACT_INTEGERS = 2**53
MAX_NUMBER = 1e100  # squares and their sums stay finite
ROUNDED_PATTERN = r"-?[0-9]\.[0-9]+[eE]\+[0-9]+"  # what a spreadsheet makes of a long identifier
SPACED_ZONE = r" (?:([+-][0-9]{2}(?::?[0-9]{2})?|Z)|UTC)$"  # as Snowflake and BigQuery write it
ISO_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
# 20250301, and the same with hours, minutes or seconds.
COMPACT_DAY = r"(19[7-9]\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
COMPACT_DATE = re.compile(COMPACT_DAY + r"(?:([01]\d|2[0-3])([0-5]\d)?([0-5]\d)?)?", re.ASCII)
ANSWERS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}

_NUMBER = re.compile(NUMBER_PATTERN)
_PLAIN_IDENTIFIER = re.compile(rf"[\w@:-]{{6,{MAX_LABEL_LENGTH}}}", re.ASCII)  # needs no tidying
_SPACED_ZONE, _ROUNDED = re.compile(SPACED_ZONE), re.compile(ROUNDED_PATTERN)
_WORDS = ANSWERS | {"true": 1.0, "false": 0.0} | dict.fromkeys(NO_NUMBER, math.nan)
_WORDS |= {sign + word: math.inf for sign in ("", "+", "-") for word in ("inf", "infinity")}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_INTEGER, _DOUBLE = struct.Struct("<Q"), struct.Struct("<d")
_REALS = (float, int, np.floating, np.integer, np.bool_, Decimal)


class BadCell(Exception):
    """A value that cannot be read. Whoever knows its row and column raises `at(...)`."""

    def __init__(self, message: str, error: type[InputError] = InputError) -> None:
        self.message = message
        self.error = error

    def at(self, row: int, column: str) -> InputError:
        return self.error(self.message, row=row, column=column)


def shown(value: object) -> str:
    """A value as a message quotes it: short, whatever its size."""
    if isinstance(value, int) and value.bit_length() > 400:
        return "a huge integer"
    text = reprlib.repr(value.item() if isinstance(value, np.number | np.str_) else value)
    return text.removesuffix(".0")


def number(value: Any) -> float:
    if type(value) is float:
        return value if value == value else math.nan
    if isinstance(value, str):
        text = value.strip()
        parsed = float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower())
        if parsed is not None:
            return parsed
    elif is_null(value):
        return math.nan
    elif isinstance(value, timedelta | np.timedelta64):
        return _seconds(value)
    elif isinstance(value, _REALS):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    raise BadCell(f"{shown(value)} is not a number; write a number, or leave it empty if it is missing")


def covariate(value: Any) -> float:
    """A number, or a date as seconds since 1970."""
    if type(value) is float:
        return value if value == value else math.nan
    if isinstance(value, date | np.datetime64) or (isinstance(value, str) and ISO_DATE.match(value.strip())):
        return time(value)
    # Here yes and no are left to be categories, since the next answer may be "maybe".
    if not (isinstance(value, str) and value.strip().lower() in ANSWERS):
        with suppress(BadCell):
            return number(value)
    raise BadCell(f"{shown(value)} is not a number; correct it, or list the column in categorical")


def time(value: Any) -> float:
    """Seconds since 1970. A time without a zone is in UTC."""
    try:
        if isinstance(value, str):
            value = _parse_time(value.strip())
        if type(value) is datetime:
            return _seconds(_since_epoch(value))
        if is_null(value):
            return math.nan
        if isinstance(value, date | np.datetime64):
            return _seconds(_since_epoch(value))
        if isinstance(value, _REALS) and not isinstance(value, bool | np.bool_ | np.timedelta64):
            count = int(value) if isinstance(value, int | np.integer) else float(value)
            if unit := epoch_unit(count):
                return epoch_seconds(int(count) if unit > 10**6 else count, unit)
    except (ValueError, OverflowError):
        pass
    raise BadCell(
        f"{shown(value)} is not a time; write ISO 8601, as in 2025-03-01T09:30:00Z, or seconds since 1970"
    )


def _parse_time(text: str) -> datetime | float | None:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text.lower() in NO_NUMBER:
        return None
    text = text.upper()
    return datetime.fromisoformat(_SPACED_ZONE.sub(r"\1", text) if " " in text else text)


def may_be_compact_date(value: Any, seconds: float) -> bool:
    """Whether a time that was read as `seconds` looks like 20250301. Only its column can settle that."""
    return (seconds > 1.97e9 or 1.97e7 < seconds < 2.1e7) and bool(COMPACT_DATE.fullmatch(label(value)))


def _since_epoch(moment: date | np.datetime64) -> timedelta | np.timedelta64:
    if isinstance(moment, np.datetime64):
        return moment.astype("M8[us]") - np.datetime64(0, "us")
    if not isinstance(moment, datetime):
        moment = datetime(moment.year, moment.month, moment.day)
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH


def _seconds(span: timedelta | np.timedelta64) -> float:
    # Whole microseconds first, so that every spelling of one instant rounds alike.
    whole = span // _MICROSECOND if isinstance(span, timedelta) else span.astype("m8[us]").astype(np.int64)
    return float(whole) / 1e6


def epoch_unit(count: float) -> int:
    """How many of an epoch number make a second, or 0 if it is too large for any unit."""
    return next((unit for unit in (1, 10**3, 10**6, 10**9) if abs(count) < LAST_SECOND * unit), 0)


def epoch_seconds(counts: Any, unit: int) -> Any:
    """For a number or an array. Nanoseconds must be integers, and are cut to microseconds as other times are."""
    return (counts // 1000 * 1.0) / 1e6 if unit > 10**6 else counts * 1.0 / unit


def label(value: Any) -> str:
    """A label's text as it is shown; empty for a null."""
    if isinstance(value, str):
        text = value
    elif is_null(value):
        return ""
    elif isinstance(value, _REALS) and not isinstance(value, np.timedelta64):
        if math.isinf(number(value)):
            raise BadCell(f"{shown(value)} is not a label; correct it, or leave it empty if it is missing")
        inexact = isinstance(value, float | np.floating)
        text = str((int(value) if value == int(value) else float(value)) if inexact else value)
    elif isinstance(value, date | np.datetime64):
        text = _date_label(value)
    elif isinstance(value, UUID):
        text = str(value)
    else:
        raise BadCell(f"{shown(value)} is not a label; write text or a number")
    if len(text) > MAX_LABEL_LENGTH:
        raise BadCell(f"{shown(text)} is over {MAX_LABEL_LENGTH} characters long; shorten it", LimitError)
    return label_text(_encodable(text))


def as_text(value: Any) -> str | None:
    """Text that every kind of column reads as it would read the value."""
    if isinstance(value, str):
        return _encodable(value)
    if is_null(value):
        return None
    if isinstance(value, timedelta | np.timedelta64):
        return repr(_seconds(value))
    if isinstance(value, float | np.floating) and not abs(float(value)) < EXACT_INTEGERS:
        return f"{value:.16e}"
    if isinstance(value, int) and math.isinf(number(value)):
        return "inf"
    if isinstance(value, (*_REALS, date, np.datetime64, UUID)):
        return label(value)
    raise BadCell(f"{shown(value)} is not a number, text or a time; give one plain value")


def _encodable(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadCell(f"{shown(text)} is not valid Unicode; send it as UTF-8")
    return text


def _date_label(moment: date | np.datetime64) -> str:
    try:
        return moment_text(_EPOCH + timedelta(seconds=time(moment)))
    except OverflowError:
        raise BadCell(f"{shown(moment)} is out of range; use a date in the years 1 to 9999") from None


def hash_bits(digest: Any) -> Any:
    """62 bits of a digest (or an array of them) as those of a normal double within 2^±256."""
    return (digest & 0x9FFF_FFFF_FFFF_FFFF) + 0x3000_0000_0000_0000


def text_hash(text: str) -> float:
    """Part of the stored format: changing it would split every saved stream's categories and units."""
    return _DOUBLE.unpack(_INTEGER.pack(hash_bits(xxh3_64_intdigest(text.encode()))))[0]


def identifier(value: Any) -> float:
    if type(value) is int and 0 <= value < 1 << 64:
        return text_hash(str(value))
    if type(value) is str and _PLAIN_IDENTIFIER.fullmatch(value):
        return text_hash(value)
    text = label(value)
    if _ROUNDED.fullmatch(text) or (
        isinstance(value, float | np.floating) and abs(float(value)) >= EXACT_INTEGERS
    ):
        raise BadCell(f"{shown(value)} has lost digits as a float; pass identifiers as integers or text")
    return math.nan if text in NO_IDENTIFIER else text_hash(text)


@lru_cache(maxsize=1 << 17, typed=True)
def _hashed_label(value: Any) -> tuple[float, str, float]:
    text = label(value)
    key = label_key(text)
    as_level = math.nan if key in NO_VALUE else text_hash(key)
    return as_level, text, math.nan if key in NO_NUMBER else as_level


def hashed_label(value: Any) -> tuple[float, str, float]:
    """The value as a level, its text, and the value as a category."""
    try:
        return _hashed_label(value)
    except TypeError:  # unhashable, so `label` refuses it
        return _hashed_label.__wrapped__(value)


def category(value: Any) -> float:
    return hashed_label(value)[2]


class Arms:
    """Gives a label's position among the arms."""

    def __init__(self, arms: Sequence[str]) -> None:
        self._arms = arms
        self._by_key = {label_key(arm): float(position) for position, arm in enumerate(arms)}
        self._usual: dict[object, float] = {arm: self._by_key[label_key(arm)] for arm in arms}
        if self._by_key.keys() == {"0", "1"}:
            self._by_key |= {word: self._by_key[f"{number:.0f}"] for word, number in ANSWERS.items()}
        self._usual |= {
            int(key): at for key, at in self._by_key.items() if re.fullmatch("0|[1-9][0-9]*", key)
        }

    def position(self, value: Any) -> float:
        try:
            return self._usual[value]
        except (KeyError, TypeError):
            key = label_key(label(value))
        if key in self._by_key:
            return self._by_key[key]
        if key in NO_NUMBER:
            return math.nan
        mend = "set control and arms in the spec" if {*ANSWERS} < {*self._by_key} else "correct the label"
        raise BadCell(f"unknown arm {shown(value)}; the arms are {', '.join(map(repr, self._arms))}: {mend}")
