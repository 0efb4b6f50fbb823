"""Arrow columns to floats. Arrow parses the usual spellings, and `cells` says what every value means."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from math import inf, nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orthostream.data.layout import Batch
from orthostream.data.readers import cells
from orthostream.data.readers.arrays import (
    Array,
    cast_or_none,
    distinct,
    is_text,
    matches,
    plain,
    python_values,
    text_buffers,
)
from orthostream.data.readers.rules import Field, Rules

Floats = NDArray[Any]

_BLOCK_VALUES, _FEWEST_ROWS = 1 << 18, 1 << 12  # a block stays in the cache while its columns are written
_MANY_IDENTIFIERS = 128  # fewer are not worth loading numba for
_DOUBLE = pa.float64()
_TIMESTAMPS = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


def read_columns(rules: Rules, columns: Mapping[str, Array], rows: int, typed: Mapping[str, Array]) -> Batch:
    """A field without a column is missing throughout. A refusal quotes the value that `typed` has."""
    fields = [field for field in rules.fields if field.name in columns]
    shape = (rows, rules.width)
    batch = Batch(np.empty(shape) if len(fields) == rules.width else np.full(shape, nan))
    size = max(_FEWEST_ROWS, _BLOCK_VALUES // rules.width)
    for start in range(0, rows, size):
        block = batch.values[start : start + size]
        for field in fields:
            column = columns[field.name].slice(start, size) if rows > size else columns[field.name]
            block[:, field.position] = convert(field, column, batch.labels)
        if fault := rules.first_fault(block):
            row, name = start + fault[0], fault[1].name
            both = (
                python_values(plain(each.get(name, pa.nulls(rows))[row:][:1]))[0] for each in (columns, typed)
            )
            raise fault[1].refusal(*both).at(row + 1, name)
    return batch


def convert(field: Field, column: Array, labels: dict[float, str]) -> Floats:
    """A field's values, in any numeric type. Adds the text of levels to `labels`.

    The first value that cannot be read is infinite, and so may be any after it.
    """
    if field.is_number and column.type == _DOUBLE:
        return np.asarray(column)
    if field.is_label and field.kind != "identifier" and is_text(column.type):
        return _by_distinct(field, column, labels)
    array = plain(column)
    kind = array.type
    if array.null_count == len(array):
        return np.full(len(array), nan)
    if pa.types.is_nested(kind.value_type if pa.types.is_dictionary(kind) else kind):
        return np.where(np.asarray(array.is_valid()), inf, nan)
    if not field.is_label and (values := _cast(field, array)) is not None:
        return values
    if field.kind == "identifier" and (texts := _identifier_texts(array)):
        from orthostream.numerics.hashing import digests

        found, classes = digests(*text_buffers(texts), cells.BYTE_CLASSES)
        values, usual = cells.hash_bits(found).view(np.float64), cells.is_own_label(classes)
        if array.null_count:
            usual &= np.asarray(array.is_valid())
    elif field.is_number and is_text(kind):
        values, usual = np.empty(len(array)), matches(array, f"^ *{cells.NUMBER_PATTERN} *$")
        values[usual] = np.asarray(pc.ascii_trim_whitespace(array.filter(usual)).cast(_DOUBLE))
    else:
        return _by_distinct(field, array, labels)
    if not usual.all():
        values[~usual] = _by_distinct(field, array.filter(~usual), labels)
    return values


def read_leniently(kind: str, column: Array) -> Floats:
    """A column of a `kind` in `rules`, for events that cannot be refused: what cannot be read is infinite.

    A value is read alike whichever others come with it. So of local styles, only 20250301 is taken.
    """
    field = Field(kind)
    field.read = partial(_or_infinite, cells.lone_time if kind == "time" else field.read)
    values = np.array(convert(field, column, {}), float)
    if kind == "time" and (doubtful := cells.may_be_compact(values)).any():
        values[doubtful] = _by_distinct(field, plain(column).filter(doubtful), {})
    return np.where(field.excludes(values), inf, values)


def _or_infinite(read: Callable[[Any], float], value: Any) -> float:
    try:
        return read(value)
    except cells.BadCell:
        return inf


def _by_distinct(field: Field, array: Array, labels: dict[float, str]) -> Floats:
    values, codes = distinct(array)
    known = np.full(len(values) + 1, inf)
    if pa.types.is_dictionary(array.type):
        known[:-1] = convert(field, values, labels)
    else:
        with suppress(cells.BadCell):
            for code, value in enumerate(python_values(values)):
                known[code] = read = field.read(value)
                if field.kind == "level":
                    cells.note_level(labels, read, value)
    known[-1] = nan
    return known.take(np.asarray(codes.fill_null(-1) if codes.null_count else codes))


def _identifier_texts(array: Array) -> Array | None:
    if len(array) < _MANY_IDENTIFIERS:
        return None
    if array.type == _DOUBLE and pc.max(pc.abs(array)).as_py() < cells.EXACT_INTEGERS:
        return cast_or_none(array, pa.int64())
    return array if is_text(array.type) or pa.types.is_integer(array.type) else None


def _cast(field: Field, array: Array) -> Floats | None:
    """The whole column at once, if it has a type that the field takes, or Arrow can parse it as one."""
    kind, dated = array.type, field.kind in ("time", "covariate")
    if is_text(kind):
        parsed = (dated and _parse_times(array)) or _parse_numbers(array, whole=field.kind == "time")
        return _cast(field, parsed) if parsed else None
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return np.asarray(array) if field.is_number else _epoch_seconds(array)
    if pa.types.is_boolean(kind) and field.is_number:
        return np.asarray(array.cast(pa.uint8()))
    is_time = pa.types.is_timestamp(kind) or pa.types.is_date(kind)
    is_taken = dated if is_time else field.is_number and pa.types.is_duration(kind)
    return cells.seconds(np.asarray(array)) if is_taken else None


def _parse_times(texts: Array) -> Array | None:
    first = texts.drop_null()[0].as_py()
    if not cells.ISO_DATE.match(first):
        return None
    if re.search(cells.SPACED_ZONE, first):
        texts = pc.replace_substring_regex(texts, cells.SPACED_ZONE, r"\1")
    return next(filter(None, (cast_or_none(texts, kind) for kind in _TIMESTAMPS)), None)


def _parse_numbers(texts: Array, whole: bool) -> Array | None:
    """As integers, if they are `whole`. Which words are missing values is not for Arrow to say."""
    numbers = cast_or_none(texts, _DOUBLE)
    if not numbers or pc.any(pc.is_nan(numbers)).as_py():
        return None
    return (whole and cast_or_none(texts, pa.int64())) or numbers


def _epoch_seconds(array: Array) -> Floats | None:
    """For the usual column, whose numbers share one unit."""
    counts = np.asarray(array if pa.types.is_integer(array.type) else array.cast(_DOUBLE))
    sizes = np.abs(counts, dtype=np.float64)
    unit, largest = (cells.epoch_unit(end.reduce(sizes)) for end in (np.fmin, np.fmax))
    is_exact = unit <= 10**6 or counts.dtype != float
    return cells.epoch_seconds(counts, unit) if unit and unit == largest and is_exact else None
