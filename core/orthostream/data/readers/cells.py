"""What a value means in each kind of column. A value of any type means what its text does."""

import math
import re
import reprlib
import struct
from bisect import bisect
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
# What a spreadsheet shows, and saves in a CSV, for a formula that failed. A workbook has no value there.
_ERRORS = {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}
_ERRORS |= {"#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#NUL!"}  # German, French
_ERRORS |= {"#N/D", "#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¿NOMBRE?", "#¡NUM!", "#VALOR!", "#VALORE!", "#NOME?"}
# The first set is never a label. The second also spells real things: North America, no e-mail.
NO_VALUE = frozenset(
    {"", "n/a", "n.a.", "nan", "null", "<na>", "nat", "\\n", "(null)", *map(str.lower, _ERRORS)}
)
NO_NUMBER = NO_VALUE | {"na", "none", "nil", "missing", "-", "--", "–", "—", ".", "?"}
NO_IDENTIFIER = frozenset({"", "NA", "N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", "\\N", *_ERRORS})
# An epoch number is in seconds below the first (the year 11,476), and then in ms, µs and ns.
_EPOCH_LIMITS = 3e11, 3e14, 3e17, 3e20
EXACT_INTEGERS = 2**53
MAX_NUMBER = 1e100  # squares and their sums stay finite
SPACED_ZONE = r" (?:([+-][0-9]{2}(?::?[0-9]{2})?|Z)|UTC)$"  # as Snowflake and BigQuery write it
ISO_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
# 20250301, and the same with hours, minutes or seconds.
_COMPACT_DAY = r"(19[7-9]\d|20\d\d)(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
COMPACT_DATE = re.compile(rf"{_COMPACT_DAY}(([01]\d|2[0-3])([0-5]\d){{0,2}})?", re.ASCII)
ANSWERS = {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0, "t": 1.0, "f": 0.0}

_NUMBER = re.compile(NUMBER_PATTERN)
_ROUNDED = re.compile(r"-?[0-9]\.[0-9]+[eE]\+[0-9]+")  # what a spreadsheet makes of a long identifier
_UNPADDED = re.compile(r"(?<=[- T])(?=[0-9][- T:])|(?<=-)(?=[0-9]$)")  # Google Sheets writes 2025-03-01 9:05
_WORDS = ANSWERS | {"true": 1.0, "false": 0.0} | dict.fromkeys(NO_NUMBER, math.nan)
_WORDS |= {sign + word: math.inf for sign in ("", "+", "-") for word in ("inf", "infinity")}
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_INTEGER, _DOUBLE = struct.Struct("<Q"), struct.Struct("<d")
# An identifier's bytes. A telling one is in no number, and in none of the words that mean something else.
_DIGIT, _POINT, _TELLING, _UNPRINTABLE = 1, 2, 4, 8
BYTE_CLASSES = np.full(256, _UNPRINTABLE, np.uint8)
BYTE_CLASSES[ord("!") : ord("~") + 1] = _TELLING
BYTE_CLASSES[list("".join([*NO_IDENTIFIER - _ERRORS, "#DV+-trueTRUEfalseFALSE"]).encode())] = 0
BYTE_CLASSES[list(b"!?")] = _UNPRINTABLE  # which end the other errors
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


def as_text(value: Any) -> str:
    """Empty for a null."""
    if isinstance(value, str):
        if not value.isascii() and re.search("[\ud800-\udfff]", value):
            raise BadCell(f"{shown(value)} is not valid Unicode; send it as UTF-8")
        return value
    if is_null(value):
        return ""
    if isinstance(value, timedelta | np.timedelta64):
        return repr(float(seconds(value)))
    if isinstance(value, float | np.floating):
        # The exponent shows that a large float has lost digits, which rules it out as an identifier.
        return label_text(float(value) + 0.0) if abs(float(value)) < EXACT_INTEGERS else f"{value:.16e}"
    if isinstance(value, int | np.integer | np.bool_ | Decimal | UUID):
        return "inf" if isinstance(value, int) and abs(value) > 1e308 else label_text(value)
    if isinstance(value, date | np.datetime64):
        with suppress(OverflowError):
            return moment_text(_EPOCH + timedelta(seconds=float(seconds(value))))
        raise BadCell(f"{shown(value)} is out of range; use a date in the years 1 to 9999")
    raise BadCell(f"{shown(value)} is not a number, text or a time; give one plain value")


def number(value: Any) -> float:
    if isinstance(value, float):
        return value if value == value else math.nan
    text = as_text(value).strip()
    if (parsed := float(text) if _NUMBER.fullmatch(text) else _WORDS.get(text.lower())) is None:
        raise BadCell(f"{shown(value)} is not a number; write a number, or leave it empty if it is missing")
    return parsed


def covariate(value: Any) -> float:
    """A number, or a date as seconds since 1970."""
    if isinstance(value, float):
        return number(value)
    if ISO_DATE.match(text := as_text(value).strip()):
        return time(value)
    if text.lower() not in ANSWERS:  # yes and no are left to be categories, since the next may be "maybe"
        with suppress(BadCell):
            return number(text)
    raise BadCell(f"{shown(value)} is not a number; correct it, or list the column in categorical")


def time(value: Any) -> float:
    """Seconds since 1970. A time without a zone is in UTC."""
    try:
        parsed = value if type(value) in (float, int, datetime) else _parse_time(as_text(value).strip())
        if isinstance(parsed, datetime):
            return seconds(parsed)
        if parsed != parsed:
            return math.nan
        if unit := epoch_unit(parsed):
            return epoch_seconds(int(parsed) if unit > 10**6 else parsed, unit)
    except ValueError:
        pass
    mend = "write ISO 8601, as in 2025-03-01T09:30:00Z, or seconds since 1970"
    raise BadCell(f"{shown(value)} is not a time; {mend}")


def _parse_time(text: str) -> datetime | float:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if text.lower() in NO_NUMBER:
        return math.nan
    text = text.upper()
    text = re.sub(SPACED_ZONE, r"\1", text) if " " in text else text
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return datetime.fromisoformat(_UNPADDED.sub("0", text))


def may_be_compact(times: Any) -> Any:
    """Whether a time, or each of an array, may have been written as 20250301 and read as an epoch number."""
    return (times > 1.97e9) | ((times > 1.97e7) & (times < 2.1e7))


def from_compact(text: str) -> str:
    """20250301 as ISO 8601, and any other text as it is."""
    if not COMPACT_DATE.fullmatch(text):
        return text
    return f"{text[:4]}-{text[4:6]}-{text[6:8]}T{text[8:10]:0>2}:{text[10:12]:0>2}:{text[12:]:0>2}"


def lone_time(value: Any) -> float:
    """A time that has no column to show its style. Ten digits are a usual epoch number."""
    text = label_text(as_text(value))
    return time(from_compact(text) if len(text) != 10 and COMPACT_DATE.fullmatch(text) else value)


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
    text = as_text(value)
    if not isinstance(value, str) and text.endswith(("inf", "Infinity")):
        raise BadCell(f"{shown(value)} is not a label; correct it, or leave it empty if it is missing")
    if isinstance(value, float | np.floating) and "e+" in text:
        text = str(int(value))
    if len(text) > MAX_LABEL_LENGTH:
        raise BadCell(f"{shown(text)} is over {MAX_LABEL_LENGTH} characters long; shorten it", LimitError)
    return label_text(text)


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
    if _ROUNDED.fullmatch(text if isinstance(value, str) else as_text(value)):
        raise BadCell(f"{shown(value)} has lost digits as a float; pass identifiers as integers or text")
    return math.nan if text in NO_IDENTIFIER else text_hash(text)


def is_own_label(classes: Any) -> Any:
    """Whether `identifier` surely hashes a text as it is, given the union of its `BYTE_CLASSES`."""
    return (classes == _DIGIT) | ((classes >= _TELLING) & (classes < _UNPRINTABLE))


@lru_cache(maxsize=1 << 17, typed=True)
def hashed_label(value: Any) -> tuple[float, str, float]:
    """The value as a level, its text, and the value as a category."""
    key = label_key(text := label(value))
    as_level = math.nan if key in NO_VALUE else text_hash(key)
    return as_level, text, math.nan if key in NO_NUMBER else as_level


def category(value: Any) -> float:
    return hashed_label(value)[2]


def note_level(labels: dict[float, str], code: float, value: Any) -> None:
    """A level is shown as it was first spelt."""
    if code == code and code not in labels:
        labels[code] = hashed_label(value)[1]


@lru_cache(maxsize=1 << 12, typed=True)
def arm(arms: tuple[str, ...], value: Any) -> float:
    """A label's position among the arms."""
    keys, key = list(map(label_key, arms)), label_key(label(value))
    if (is_binary := set(keys) == {"0", "1"}) and key in ANSWERS:
        key = str(int(ANSWERS[key]))
    if key in keys:
        return float(keys.index(key))
    if key in NO_NUMBER:
        return math.nan
    mend = "set control and arms in the spec" if is_binary else "correct the label"
    raise BadCell(f"unknown arm {shown(value)}; the arms are {', '.join(map(repr, arms))}: {mend}")
