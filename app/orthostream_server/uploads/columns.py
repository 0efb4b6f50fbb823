"""A file's columns as the reader finds them, described well enough to choose among."""

import re
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa

from orthostream.data.readers import cells
from orthostream.data.readers.arrays import NOT_CONVERTIBLE, Array, distinct, sample
from orthostream.data.readers.frames import Frame
from orthostream.spec import MAX_ARMS
from orthostream.spec.labels import label_key, natural_order

ColumnKind = Literal["number", "time", "label"]

_SAMPLED = 200
_FEWEST_USERS, _FEWEST_REPEATS = 21, 30
_USER = re.compile(
    r"(\w*[ _.-])?(user|customer|visitor|client|member|account|person|anonymous|distinct|player|unit)"
    r"([ _.-]?(pseudo_)?(id|key|uuid))?|uid|uuid|id|email",
    re.IGNORECASE,
)
_TIME = re.compile(r"(\w*[ _.-])?(timestamp|ts|date|datetime|at)|time|event_time", re.IGNORECASE)
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?([-/.])\d\d?\2\d{2,4})(?!\d)")
_AMOUNT = re.compile(
    r"[^\w]*(?:[A-Z]{3} )?\d[\d.,' \u00a0\u202f]*(?:e[+-]?\d+)?[^\w]*(?:[A-Z]{3})?", re.IGNORECASE
)


class ColumnSketch(msgspec.Struct):
    """`levels` counts each value, if they are few enough to be arms. `is_user` is a guess, by name and repeats."""

    name: str
    kind: ColumnKind
    levels: dict[str, int] | None
    is_user: bool


class FileSketch(msgspec.Struct):
    rows: int
    columns: list[ColumnSketch]


def sketch(frame: Frame) -> FileSketch:
    columns = []
    for name, column in frame.columns.items():
        if coded := _coded(column):
            values, codes = coded
            levels = _levels(values, codes) if len(values) <= 5 * MAX_ARMS else None
            columns.append(ColumnSketch(name, _kind(name, column), levels, _is_user(name, codes)))
    return FileSketch(frame.rows, columns)


def repeated_user(frame: Frame, arm_column: str | None, unused: list[str]) -> tuple[str, int] | None:
    """A column that seems to name users with several rows each, and how many it names.

    Either its name says so, or its repeats stay in one arm, which chance would not bring about.
    """
    arms = _coded(frame.columns[arm_column]) if arm_column in frame.columns else None
    for name in unused:
        coded = _coded(frame.columns[name])
        if coded and (_is_user(name, coded[1]) or (arms and _stays_in_its_arm(coded[1], arms[1]))):
            return name, len(coded[0])
    return None


def _coded(column: Array) -> tuple[Array, Array] | None:
    """The distinct values, and each row's place among them, which is −1 for none. A nested column has neither."""
    try:
        values, codes = distinct(column)
    except NOT_CONVERTIBLE:
        return None
    codes = np.asarray(codes.fill_null(-1))
    blank = values.index("").as_py() if values.type in (pa.string(), pa.large_string()) else -1
    return values, np.where(codes == blank, -1, codes)


def _kind(name: str, column: Array) -> ColumnKind:
    texts = [str(value).strip() for value in sample(column, _SAMPLED)]
    texts = [text for text in texts if text.casefold() not in cells.NO_NUMBER]
    numbers = sum(
        bool(_AMOUNT.fullmatch(t)) or t.casefold() in (*cells.ANSWERS, "true", "false") for t in texts
    )
    if sum(bool(_DATE.match(text)) for text in texts) > len(texts) / 2 or _TIME.fullmatch(name):
        return "time"
    return "number" if numbers >= len(texts) / 2 else "label"


def _levels(values: Array, codes: Array) -> dict[str, int] | None:
    counts = np.bincount(codes[codes >= 0], minlength=len(values)).tolist()
    spellings: dict[str, str] = {}
    levels: dict[str, int] = {}
    for value, count in zip(values.to_pylist(), counts, strict=True):
        try:
            text = cells.label(value)
        except cells.BadCell:
            return None
        if count and label_key(text) not in cells.NO_NUMBER - {"none"}:
            text = spellings.setdefault(label_key(text), text)
            levels[text] = levels.get(text, 0) + count
    return (
        {text: levels[text] for text in sorted(levels, key=natural_order)}
        if len(levels) <= MAX_ARMS
        else None
    )


def _is_user(name: str, codes: Array) -> bool:
    given = codes[codes >= 0]
    users = int(np.count_nonzero(np.bincount(given)))
    return bool(_USER.fullmatch(name)) and _FEWEST_USERS <= users < 0.98 * len(given)


def _stays_in_its_arm(codes: Array, arms: Array) -> bool:
    both = (codes >= 0) & (arms >= 0)
    order = np.argsort(codes[both], kind="stable")
    codes, arms = codes[both][order], arms[both][order]
    repeats = codes[1:] == codes[:-1]
    if repeats.sum() < max(_FEWEST_REPEATS, 0.02 * len(codes)) or (~repeats).sum() < _FEWEST_USERS:
        return False
    by_chance = 1 - ((np.bincount(arms) / len(arms)) ** 2).sum()
    return bool((arms[1:] != arms[:-1])[repeats].mean() < 0.1 * by_chance)
