"""Between Arrow and NumPy through their buffers: pyarrow's own conversions import pandas, which is slow."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_GUARD_ROWS = 16


def flat(column: Any) -> Any:
    """A column as one array, with text in the type that every Arrow function takes."""
    if isinstance(column, pa.ChunkedArray):
        column = (
            column.chunk(0)
            if column.num_chunks == 1
            else pa.concat_arrays(column.chunks)
            if column.num_chunks
            else pa.nulls(0, column.type)
        )
    if isinstance(column, pa.ExtensionArray) and column.type.extension_name != "arrow.uuid":
        return flat(column.storage)
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def values_of(array: Any) -> NDArray[Any]:
    """A view of an array of numbers or booleans. Its nulls hold anything."""
    if pa.types.is_boolean(array.type):
        return values_of(array.cast(pa.uint8())).view(np.bool_)
    family = (
        "f" if pa.types.is_floating(array.type) else "u" if pa.types.is_unsigned_integer(array.type) else "i"
    )
    size = array.type.bit_width // 8
    return np.frombuffer(array.buffers()[1] or b"", f"{family}{size}", len(array), array.offset * size)


def from_values(values: NDArray[Any]) -> Any:
    values = np.ascontiguousarray(values)
    if values.dtype == np.bool_:
        return from_values(values.view(np.uint8)).cast(pa.bool_())
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def matches(texts: Any, pattern: str) -> NDArray[np.bool_]:
    """Which texts the pattern is found in; no null is."""
    found = flat(pc.match_substring_regex(texts, pattern))
    return values_of(found) & values_of(found.is_valid()) if texts.null_count else values_of(found)


def cast_or_none(texts: Any, kind: Any) -> Any:
    try:
        texts[:_GUARD_ROWS].cast(kind)  # a cast that fails is slow, so fail early
        return texts.cast(kind)
    except pa.ArrowInvalid:
        return None


def is_categorical(column: Any) -> bool:
    """Whether the column's type declares categories, as pandas' and polars' can."""
    return bool(pa.types.is_dictionary(column.type))


def sample_values(column: Any, size: int) -> list[Any]:
    """Evenly spaced values of a text column, leaving out empty ones; nothing for other types."""
    if not is_text(column.type) or not len(column):
        return []
    texts = flat(column)
    filled = np.flatnonzero(values_of(pc.binary_length(texts)).astype(bool) & values_of(texts.is_valid()))
    return texts.take(from_values(filled[:: max(1, len(filled) // size)])).to_pylist()
