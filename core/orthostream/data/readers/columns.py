"""Arrow columns to floats. Arrow's casts take the usual spellings, and `cells` reads each distinct other."""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf, nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from orthostream.data.layout import Batch
from orthostream.data.readers import cells
from orthostream.data.readers.arrays import (
    LONG_COLUMN,
    Array,
    cast_or_none,
    distinct,
    is_text,
    matches,
    plain,
    text_buffers,
    to_numpy,
)
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.rules import Field, Rules
from orthostream.spec import MAX_LABEL_LENGTH

Floats = NDArray[Any]

_SLICE_VALUES = 1 << 22  # bounds the temporary copies
_BLOCK_VALUES = 1 << 16  # a block of the matrix stays in the cache while its columns are written
# Identifiers that may not be their own label: padded, not ASCII, ending in .0, true, false, missing or rounded.
_UNUSUAL_IDENTIFIER = r"^[^!-~]|[^!-~]$|\.0+$|^(?i:true|false)$|^(?:{}|{})$".format(
    "|".join(map(re.escape, sorted(cells.NO_IDENTIFIER))), cells.ROUNDED_PATTERN
)
# An identifier is surely its own label if it has a digit, and otherwise only these characters.
_DIGIT, _PLAIN, _OTHER = 1, 0, 2
_BYTE_CLASSES = np.full(256, _OTHER, np.uint8)
_BYTE_CLASSES[list(f"{string.ascii_letters}_-:@/=+|#".encode())] = _PLAIN
_BYTE_CLASSES[list(string.digits.encode())] = _DIGIT
_DOUBLE = pa.float64()
_TIMESTAMPS = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


def read_columns(rules: Rules, columns: Mapping[str, Array], rows: int, typed: Mapping[str, Array]) -> Batch:
    """A field without a column is missing throughout. A refusal quotes the value that `typed` has."""
    fields = [field for field in rules.fields if field.name in columns]
    shape = (rows, rules.width)
    batch = Batch(np.empty(shape) if len(fields) == rules.width else np.full(shape, nan))
    block_rows = max(256, _BLOCK_VALUES // rules.width)
    slice_rows = block_rows * (_SLICE_VALUES // _BLOCK_VALUES)
    for start in range(0, rows, slice_rows):
        parts = [
            convert(field, columns[field.name].slice(start, slice_rows), batch.labels) for field in fields
        ]
        for offset in range(0, min(slice_rows, rows - start), block_rows):
            block = batch.values[start + offset : start + offset + block_rows]
            for field, part in zip(fields, parts, strict=True):
                block[:, field.position] = part[offset : offset + block_rows]
            if fault := rules.first_fault(block, start + offset + 1):
                field, row = fault[0], start + offset + fault[1]
                cell = _cell(columns[field.name], row)
                raise field.refusal(cell, _cell(typed[field.name], row)).at(row + 1, field.name)
    return batch


def _cell(column: Array, row: int) -> Any:
    return python_values(plain(column.slice(row, 1)))[0]


def convert(field: Field, column: Array, labels: dict[float, str]) -> Floats:
    """A field's values, in any numeric type. Adds the text of levels to `labels`.

    The first value that cannot be read is infinite, and so may be any after it.
    """
    if field.is_number and column.type == _DOUBLE:
        return to_numpy(column)
    if field.is_label and field.kind != "identifier" and is_text(column.type):
        return _by_distinct(field, column, labels)
    array = plain(column)
    kind = array.type
    if array.null_count == len(array):
        return np.full(len(array), nan)
    if pa.types.is_nested(kind.value_type if pa.types.is_dictionary(kind) else kind):
        return np.where(to_numpy(array.is_valid()), inf, nan)
    if not field.is_label and (values := _cast(field, array)) is not None:
        return values
    if (
        field.kind == "identifier"
        and len(array) >= LONG_COLUMN
        and (is_text(kind) or pa.types.is_integer(kind))
    ):
        hashes, doubtful = _hash_plain(array)
        if doubtful.any():
            hashes[doubtful] = _by_distinct(field, array.filter(doubtful), labels)
        return hashes
    return _by_distinct(field, array, labels)


def _by_distinct(field: Field, array: Array, labels: dict[float, str]) -> Floats:
    values, codes = distinct(array)

    def read_each(part: Array) -> Floats:
        return _read_each(field, python_values(part), labels)

    if field.kind == "identifier" and (whole := _whole_numbers(values)) is not None:
        known = _hash_all(whole.cast(pa.string()))
    elif field.kind == "identifier" and is_text(values.type):
        short = to_numpy(pc.binary_length(values)) <= MAX_LABEL_LENGTH
        known = _split(values, short & ~matches(values, _UNUSUAL_IDENTIFIER), _hash_all, read_each)
    elif field.is_number and is_text(values.type):
        known = _split(values, matches(values, f"^ *{cells.NUMBER_PATTERN} *$"), _floats, read_each)
    else:
        known = read_each(values)
    return np.append(known, nan).take(to_numpy(codes.fill_null(len(known)) if codes.null_count else codes))


def read_leniently(kind: str, column: Array) -> Floats:
    """A column of a `kind` in `rules`, for events that cannot be refused: what cannot be read is infinite.

    A value is read alike whichever others come with it. So of local styles, only 20250301 is taken.
    """
    field = Field.of_kind(kind)

    def read(value: Any) -> float:
        try:
            return field.read(value)
        except BadCell:
            return inf

    if kind == "time" and not pa.types.is_temporal(column.type):
        column = plain(column).cast(pa.large_string())
        if pc.any(pc.ascii_is_decimal(column)).as_py():
            column = pc.replace_substring_regex(column, rf"^{cells.COMPACT_DAY}$", r"\1-\2-\3")
            column = pc.replace_substring_regex(
                column, rf"^{cells.COMPACT_DAY}(\d{{4}}|\d{{6}})$", r"\1\2\3T\4"
            )
    values = convert(replace(field, read=read), column, {}).astype(float, copy=False)
    return np.where(field.excludes(values), inf, values)


def _whole_numbers(values: Array) -> Array | None:
    if values.type == _DOUBLE and np.abs(to_numpy(values)).max() < cells.EXACT_INTEGERS:
        return cast_or_none(values, pa.int64())
    return values if pa.types.is_integer(values.type) else None


def _cast(field: Field, array: Array) -> Floats | None:
    """The whole column at once, if Arrow can do that and would give what `cells` gives."""
    kind, dated = array.type, field.kind in ("time", "covariate")
    if is_text(kind):
        if dated and (moments := _iso_times(array)) is not None:
            return _cast(field, moments)
        for target in (pa.int64(), pa.float64()) if field.kind == "time" else (pa.float64(),):
            numbers = cast_or_none(array, target)
            # Arrow also takes "nan(1)" and "0x1F", which are not numbers here.
            odd = "[xX]" if target == pa.int64() else None
            if numbers is not None and not (
                matches(array, odd).any() if odd else pc.any(pc.is_nan(numbers)).as_py()
            ):
                return _cast(field, numbers)
    elif pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return to_numpy(array) if field.is_number else _epoch_seconds(array)
    elif pa.types.is_boolean(kind) and field.is_number:
        return to_numpy(array.cast(pa.uint8()))
    elif (dated and (pa.types.is_timestamp(kind) or pa.types.is_date(kind))) or (
        field.is_number and pa.types.is_duration(kind)
    ):
        spans = to_numpy(array)
        return np.where(np.isnat(spans), nan, spans.astype(f"{spans.dtype.kind}8[us]").astype(np.int64) / 1e6)
    return None


def _epoch_seconds(array: Array) -> Floats | None:
    """For the usual column, whose numbers share one unit."""
    counts = to_numpy(array if pa.types.is_integer(array.type) else array.cast(_DOUBLE))
    sizes = np.abs(counts, dtype=np.float64)
    unit = cells.epoch_unit(np.fmin.reduce(sizes))
    usual = (
        unit and unit == cells.epoch_unit(np.fmax.reduce(sizes)) and (unit <= 10**6 or counts.dtype != float)
    )
    return cells.epoch_seconds(counts, unit) if usual else None


def _iso_times(texts: Array) -> Array | None:
    first = texts.drop_null()[0].as_py()
    if not cells.ISO_DATE.match(first):
        return None
    if re.search(cells.SPACED_ZONE, first):
        texts = pc.replace_substring_regex(texts, cells.SPACED_ZONE, r"\1")
    return next((cast for kind in _TIMESTAMPS if (cast := cast_or_none(texts, kind)) is not None), None)


def python_values(array: Array) -> list[Any]:
    # NumPy's times, unlike Python's, have room for any value that Arrow holds.
    timed = pa.types.is_temporal(array.type) and not (
        pa.types.is_time(array.type) or pa.types.is_interval(array.type)
    )
    return list(to_numpy(array)) if timed else array.to_pylist()


def _read_each(field: Field, values: list[Any], labels: dict[float, str]) -> Floats:
    known: list[float] = []
    try:
        for value in values:
            known.append(field.read(value))
            if field.kind == "level" and known[-1] == known[-1]:
                labels.setdefault(known[-1], cells.hashed_label(value)[1])
    except BadCell:
        known += [inf] * (len(values) - len(known))
    return np.array(known)


def _split(
    values: Array,
    usual: NDArray[np.bool_],
    quickly: Callable[[Array], Floats],
    carefully: Callable[[Array], Floats],
) -> Floats:
    if usual.all():
        return quickly(values)
    known = np.empty(len(values))
    known[usual], known[~usual] = quickly(values.filter(usual)), carefully(values.filter(~usual))
    return known


def _floats(texts: Array) -> Floats:
    return to_numpy(pc.ascii_trim_whitespace(texts).cast(pa.float64()))


def _hash_plain(texts: Array) -> tuple[Floats, NDArray[np.bool_]]:
    """`cells.text_hash` of each text or whole number, and which of them need a closer look."""
    from orthostream.numerics.hashing import digests

    found, classes = digests(*text_buffers(texts), _BYTE_CLASSES)
    doubtful = classes != _DIGIT
    if texts.null_count:
        doubtful |= to_numpy(texts.is_null())
    return cells.hash_bits(found).view(np.float64), doubtful


def _hash_all(texts: Array) -> Floats:
    """`cells.text_hash` of each text."""
    digests = np.fromiter(
        map(xxh3_64_intdigest, to_numpy(texts.cast(pa.large_binary()))), np.uint64, len(texts)
    )
    return cells.hash_bits(digests).view(np.float64)
