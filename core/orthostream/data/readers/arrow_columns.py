"""Arrow columns to floats: compiled paths for the usual spellings, and `cells` for each distinct other."""

import re
from collections.abc import Callable
from math import nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers import cells
from orthostream.data.readers.arrow_arrays import cast_or_none, flat, from_values, is_text, matches, values_of
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.numpy_columns import Array, Read, from_numpy, hash_all, read_coded, read_each
from orthostream.spec import MAX_LABEL_LENGTH

# Identifiers that may not be their own label: padded, not ASCII, ending in .0, true, false or missing.
_UNUSUAL_IDENTIFIER = r"^[^!-~]|[^!-~]$|\.0+$|^(?i:true|false)$|^(?:{})$".format(
    "|".join(map(re.escape, sorted(cells.NO_IDENTIFIER)))
)


def from_arrow(kind: str, read: Read, column: Any, numeric: bool) -> Array:
    def convert(part: Any) -> Array:
        return from_arrow(kind, read, part, numeric)

    array = flat(column)
    if array.null_count == len(array):
        return np.full(len(array), nan)
    if array.null_count:
        return _split(array, values_of(array.is_valid()), convert, convert)
    if pa.types.is_dictionary(array.type):
        return _from_dictionary(read, array)
    if is_text(array.type):
        return _from_text(kind, read, array, numeric)
    if pa.types.is_decimal(array.type):
        return convert(array.cast(pa.string()))
    if pa.types.is_date(array.type) or pa.types.is_timestamp(array.type) or pa.types.is_duration(array.type):
        return from_numpy(kind, read, _times(array), numeric)
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type):
        return from_numpy(kind, read, values_of(array), numeric)
    if isinstance(array, pa.ExtensionArray):
        return read_each(read, array.to_pylist())
    raise _unreadable(array.type)


def _unreadable(kind: Any) -> BadCell:
    return BadCell(f"values of type {str(kind)[:80]} cannot be read; use numbers, text or times")


def _times(array: Any) -> Array:
    if pa.types.is_date(array.type):
        return values_of(array).astype("M8[D]" if pa.types.is_date32(array.type) else "M8[ms]")
    return values_of(array).view(f"{'m' if pa.types.is_duration(array.type) else 'M'}8[{array.type.unit}]")


def _split(array: Any, chosen: Array, these: Callable[[Any], Array], others: Callable[[Any], Array]) -> Array:
    """Convert the chosen values one way and the rest another."""
    if chosen.all():
        return these(array)
    result = np.empty(len(array))
    for rows, convert in ((np.flatnonzero(chosen), these), (np.flatnonzero(~chosen), others)):
        try:
            if len(rows):
                result[rows] = convert(array.take(from_values(rows)))
        except BadCell as bad:
            bad.index = int(rows[bad.index])
            raise
    return result


def _from_dictionary(read: Read, array: Any) -> Array:
    dictionary = flat(array.dictionary)
    if not is_text(dictionary.type) and not pa.types.is_primitive(dictionary.type):
        raise _unreadable(dictionary.type)
    codes = values_of(array.indices)
    return read_coded(read, codes, lambda used: dictionary.take(from_values(used)).to_pylist())


def _from_text(kind: str, read: Read, texts: Any, numeric: bool) -> Array:
    def each_distinct(part: Any) -> Array:
        return _from_dictionary(read, part.dictionary_encode())

    if kind == "identifier":
        short = values_of(pc.binary_length(texts)) <= MAX_LABEL_LENGTH
        usual = short & ~matches(texts, _UNUSUAL_IDENTIFIER)
        return _split(texts, usual, lambda part: hash_all(part.cast(pa.binary()).to_pylist()), each_distinct)
    if kind in ("time", "covariate") and (moments := _iso_times(texts)) is not None:
        return from_numpy(kind, read, moments, numeric)
    if kind == "time":
        if matches(texts, "^[0-9]{1,19}$").all() and (counts := cast_or_none(texts, pa.int64())) is not None:
            return from_numpy(kind, read, values_of(counts), numeric)
        return _split(texts, matches(texts, r"^[0-9]{1,11}(\.[0-9]*)?$"), _floats, each_distinct)
    if not numeric:
        return each_distinct(texts)
    numbers = cast_or_none(texts, pa.float64())
    if numbers is not None and np.isfinite(values_of(numbers)).all():
        return values_of(numbers)
    return _split(texts, matches(texts, f"^ *{cells.NUMBER_PATTERN} *$"), _floats, each_distinct)


def _floats(texts: Any) -> Array:
    return values_of(pc.ascii_trim_whitespace(texts).cast(pa.float64()))


def _iso_times(texts: Any) -> Array | None:
    for kind in (
        pa.timestamp("us"),
        pa.timestamp("us", "UTC"),
        pa.timestamp("ns"),
        pa.timestamp("ns", "UTC"),
    ):
        if (moments := cast_or_none(texts, kind)) is not None:
            return _times(moments)
    return None
