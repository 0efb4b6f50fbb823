"""What one value means in each kind of column. The vectorised paths must agree with this bit for bit."""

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

import numpy as np
from xxhash import xxh3_64_intdigest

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

_NUMBER = re.compile(NUMBER_PATTERN)
_PLAIN_IDENTIFIER = re.compile(rf"[\w@:-]{{6,{MAX_LABEL_LENGTH}}}", re.ASCII)  # needs no tidying
_ISO_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_ANSWERS = {"yes": 1.0, "no": 0.0}
_WORDS = _ANSWERS | {"true": 1.0, "false": 0.0} | dict.fromkeys(NO_NUMBER, math.nan)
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
        self.index = 0  # within the array being converted

    def at(self, row: int, column: str) -> InputError:
        return self.error(self.message, row=row, column=column)


def shown(value: object) -> str:
    """A value as a message quotes it: short, whatever its size."""
    if isinstance(value, int) and value.bit_length() > 400:
        return "a huge integer"
    return reprlib.repr(value.item() if isinstance(value, np.number | np.str_) else value)


def is_null(value: object) -> bool:
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    if isinstance(value, Decimal):
        return value.is_nan()
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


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
    if isinstance(value, date | np.datetime64) or (isinstance(value, str) and _ISO_DATE.match(value.strip())):
        return time(value)
    # Here yes and no are left to be categories, since the next answer may be "maybe".
    if not (isinstance(value, str) and value.strip().lower() in _ANSWERS):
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
        if isinstance(value, _REALS) and not isinstance(value, bool | np.bool_):
            return _epoch_seconds(int(value) if isinstance(value, int | np.integer) else float(value))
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
    return datetime.fromisoformat(text.upper().removesuffix(" UTC"))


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


def _epoch_seconds(count: float) -> float:
    for per_second in (1.0, 1e3, 1e6):
        if abs(count) < LAST_SECOND * per_second:
            return float(count) / per_second
    if abs(count) < LAST_SECOND * 1e9:
        return float(int(count) // 1000) / 1e6
    raise OverflowError


def label(value: Any) -> str:
    """A label's text as it is shown; empty for a null."""
    if isinstance(value, str):
        text = value
    elif is_null(value):
        return ""
    elif isinstance(value, _REALS):
        if math.isinf(number(value)):
            raise BadCell(f"{shown(value)} is not a label; correct it, or leave it empty if it is missing")
        inexact = isinstance(value, float | np.floating)
        text = str((int(value) if value == int(value) else float(value)) if inexact else value)
    elif isinstance(value, date | np.datetime64):
        text = _date_label(value)
    elif type(value).__name__ == "UUID":
        text = str(value)
    else:
        raise BadCell(f"{shown(value)} is not a label; write text or a number")
    if len(text) > MAX_LABEL_LENGTH:
        raise BadCell(f"{shown(text)} is over {MAX_LABEL_LENGTH} characters long; shorten it", LimitError)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise BadCell(f"{shown(text)} is not valid Unicode; send it as UTF-8")
    return label_text(text)


def _date_label(moment: date | np.datetime64) -> str:
    try:
        return str(_EPOCH.replace(tzinfo=None) + timedelta(seconds=time(moment))).removesuffix(" 00:00:00")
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
    if isinstance(value, float | np.floating) and EXACT_INTEGERS <= abs(float(value)) < math.inf:
        raise BadCell(f"{shown(value)} has lost digits as a float; pass identifiers as integers or text")
    text = label(value)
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
        mend = (
            "set control and arms in the spec" if self._by_key.keys() == {"0", "1"} else "correct the label"
        )
        raise BadCell(f"unknown arm {shown(value)}; the arms are {', '.join(map(repr, self._arms))}: {mend}")
