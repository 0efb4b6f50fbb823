"""What a value means in each kind of column."""

import math
import re
import reprlib
import struct
from bisect import bisect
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
# An epoch number is in seconds below the first (the year 11,476), and then in ms, µs and ns.
_EPOCH_LIMITS = 3e11, 3e14, 3e17, 3e20
EXACT_INTEGERS = 2**53
MAX_NUMBER = 1e100  # squares and their sums stay finite
SPACED_ZONE = r" (?:([+-][0-9]{2}(?::?[0-9]{2})?|Z)|UTC)$"  # as Snowflake and BigQuery write it
ISO_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
# 20250301, and the same with hours, minutes or seconds.
_COMPACT_DAY = r"(19[7-9]\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
COMPACT_DATE = re.compile(rf"^{_COMPACT_DAY}(([01]\d|2[0-3])([0-5]\d){{0,2}})?$", re.ASCII)
ANSWERS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}

_NUMBER = re.compile(NUMBER_PATTERN)
_ROUNDED = re.compile(r"-?[0-9]\.[0-9]+[eE]\+[0-9]+")  # what a spreadsheet makes of a long identifier
_WORDS = ANSWERS | {"true": 1.0, "false": 0.0} | dict.fromkeys(NO_NUMBER, math.nan)
_WORDS |= {sign + word: math.inf for sign in ("", "+", "-") for word in ("inf", "infinity")}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_INTEGER, _DOUBLE = struct.Struct("<Q"), struct.Struct("<d")
_FLOATS, _MOMENTS, _SPANS = (float, np.floating), (date, np.datetime64), (timedelta, np.timedelta64)
_REALS = (*_FLOATS, int, np.integer, np.bool_, Decimal)
# An identifier's bytes. A telling one is in no number, and in none of the words that mean something else.
_DIGIT, _POINT, _TELLING, _UNPRINTABLE = 1, 2, 4, 8
BYTE_CLASSES = np.full(256, _UNPRINTABLE, np.uint8)
BYTE_CLASSES[ord("!") : ord("~") + 1] = _TELLING
BYTE_CLASSES[list("".join([*NO_IDENTIFIER, "+-trueTRUEfalseFALSE"]).encode())] = 0
BYTE_CLASSES[list(b".0123456789")] = _POINT, *[_DIGIT] * 10


class BadCell(Exception):
    """A value that cannot be read. Whoever knows its row and column raises `at(...)`."""

    def __init__(self, message: str, error: type[InputError] = InputError) -> None:
        self.message, self.error = message, error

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
    elif isinstance(value, _SPANS):
        return float(seconds(value))
    elif isinstance(value, _REALS):
        try:
            return float(value)
        except OverflowError:
            return math.inf
    raise BadCell(f"{shown(value)} is not a number; write a number, or leave it empty if it is missing")


def covariate(value: Any) -> float:
    """A number, or a date as seconds since 1970."""
    if type(value) is float:
        return number(value)
    if isinstance(value, _MOMENTS) or (isinstance(value, str) and ISO_DATE.match(value.strip())):
        return time(value)
    # Here yes and no are left to be categories, since the next answer may be "maybe".
    if not (isinstance(value, str) and value.strip().lower() in ANSWERS):
        with suppress(BadCell):
            return number(value)
    raise BadCell(f"{shown(value)} is not a number; correct it, or list the column in categorical")


def time(value: Any) -> float:
    """Seconds since 1970. A time without a zone is in UTC."""
    if type(value) in (float, int) and 0 < (unit := epoch_unit(value)) <= 10**6:
        return float(epoch_seconds(value, unit))
    try:
        if isinstance(value, str):
            value = _parse_time(value.strip())
        if type(value) is not datetime and is_null(value):
            return math.nan
        if isinstance(value, _MOMENTS):
            return float(seconds(value))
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
    return datetime.fromisoformat(re.sub(SPACED_ZONE, r"\1", text) if " " in text else text)


def may_be_compact_date(value: Any, read: float) -> bool:
    """Whether a time that was `read` so looks like 20250301. Only its column can settle that."""
    return (read > 1.97e9 or 1.97e7 < read < 2.1e7) and bool(COMPACT_DATE.fullmatch(label(value)))


def seconds(value: Any) -> Any:
    """Of a duration, or since 1970 of a time. It may be Python's, or NumPy's, or an array of those."""
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
        value = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
    # Whole microseconds first, so that every spelling of one instant rounds alike.
    if isinstance(value, timedelta):
        return value // _MICROSECOND / 1e6
    whole = value.astype(f"{value.dtype.kind}8[us]").astype(np.int64)
    return np.where(np.isnat(value), math.nan, whole / 1e6)


def epoch_unit(count: float) -> int:
    """How many of an epoch number make a second, or 0 if it is too large for any unit."""
    return (1, 10**3, 10**6, 10**9, 0)[bisect(_EPOCH_LIMITS, abs(count))]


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
        inexact = isinstance(value, _FLOATS)
        text = str((int(value) if value == int(value) else float(value)) if inexact else value)
    elif isinstance(value, _MOMENTS):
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
    if isinstance(value, _SPANS):
        return repr(number(value))
    if _is_inexact(value):
        return f"{value:.16e}"
    if isinstance(value, int) and math.isinf(number(value)):
        return "inf"
    if isinstance(value, (*_REALS, *_MOMENTS, UUID)):
        return label(value)
    raise BadCell(f"{shown(value)} is not a number, text or a time; give one plain value")


def _is_inexact(value: Any) -> bool:
    return isinstance(value, _FLOATS) and abs(float(value)) >= EXACT_INTEGERS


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
    text = label(value)
    if _ROUNDED.fullmatch(text) or _is_inexact(value):
        raise BadCell(f"{shown(value)} has lost digits as a float; pass identifiers as integers or text")
    return math.nan if text in NO_IDENTIFIER else text_hash(text)


def is_own_label(classes: Any) -> Any:
    """Whether `identifier` surely hashes a text as it is, given the union of its `BYTE_CLASSES`."""
    return (classes == _DIGIT) | ((classes >= _TELLING) & (classes < _UNPRINTABLE))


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


def note_level(labels: dict[float, str], code: float, value: Any) -> None:
    """A level is shown as it was first spelt."""
    if code == code and code not in labels:
        labels[code] = hashed_label(value)[1]


class Arms:
    """Gives a label's position among the arms."""

    def __init__(self, arms: Sequence[str]) -> None:
        self._arms = arms
        self._by_key = {label_key(arm): float(position) for position, arm in enumerate(arms)}
        self._usual: dict[object, float] = {arm: self._by_key[label_key(arm)] for arm in arms}
        if self._by_key.keys() == {"0", "1"}:
            self._by_key |= {word: self._by_key[f"{number:.0f}"] for word, number in ANSWERS.items()}
        self._usual |= {int(k): at for k, at in self._by_key.items() if re.fullmatch("0|[1-9][0-9]*", k)}
        self._usual[None] = math.nan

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
