"""Any column as an Arrow array, and any Arrow array in one of the few types that the rules read."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orthostream.data.readers import cells
from orthostream.errors import InputError

Array = Any  # an Arrow array, chunked or not; pyarrow has no type annotations
NOT_CONVERTIBLE = (pa.ArrowException, TypeError, ValueError, OverflowError)
# Arrow joins other mixtures by changing a value's meaning, as when it takes 5 beside a date for a time.
# A float beside text, objects or lists is the NaN that pandas leaves in a gap.
_SAFE_MIXTURES = ({int, float, np.float64}, {str, float}, {dict, float}, {list, float})
_LONG_COLUMN = 16_384
_GUARD_ROWS = 16
_TEXT_IDS = {kind.id for kind in (pa.string(), pa.large_string(), pa.string_view())}


def to_array(name: str, column: Any) -> Array:
    """A list, or a column of NumPy, pandas, Arrow or any library that narwhals knows."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if not is_column(column) or getattr(column, "ndim", 1) != 1 or isinstance(column, set | frozenset):
        raise InputError("this is not a column; give a list or a one-dimensional array", column=name)
    dtype: Any = getattr(column, "dtype", None)
    if getattr(getattr(dtype, "categories", None), "inferred_type", None) in ("interval", "period"):
        # By category: value by value, the bin (0, 2] would be spelt (0.0, 2.0] in any batch that has a gap.
        column = getattr(column, "array", column).rename_categories(dtype.categories.astype(str))
    if dtype is not None and str(dtype).lower() != "object":
        with suppress(*NOT_CONVERTIBLE):
            return pa.chunked_array(column) if hasattr(column, "__arrow_c_stream__") else pa.array(column)
    return from_cells(name, list(column))


def is_column(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def from_cells(name: str, values: Sequence[Any], first_row: int = 1) -> Array:
    """Python values. If their types differ they become text, which the rules read to the same effect."""
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 or any(types <= mixture for mixture in _SAFE_MIXTURES):
        with suppress(*NOT_CONVERTIBLE):
            return pa.array(values, from_pandas=True)
    texts: list[str | None] = []
    try:
        for value in values:
            texts.append(cells.as_text(value) or None)
    except cells.BadCell as bad:
        raise bad.at(first_row + len(texts), name) from None
    return pa.array(texts, pa.large_string())


def joined(name: str, parts: Sequence[Array]) -> Array:
    """Parts of one column, whose types may differ."""
    types = {part.type for part in parts if not is_blank(part)} or {pa.null()}
    if len(types) > 1:
        return from_cells(name, [value for part in parts for value in part.to_pylist()])
    (kind,) = types
    return pa.chunked_array([p if p.type == kind else pa.nulls(len(p), kind) for p in parts], kind)


def is_blank(array: Array) -> bool:
    return pc.all(array.is_null(nan_is_null=True), min_count=0).as_py()


def plain(array: Array) -> Array:
    """In one piece, and without the encodings that only some of Arrow's functions take."""
    array = _in_one_piece(array)
    kind = array.type
    if kind == pa.uuid():
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        coded = pa.DictionaryArray.from_arrays(np.searchsorted(array.run_ends, rows, "right"), array.values)
        return coded.dictionary_decode() if pa.types.is_primitive(kind.value_type) else coded
    if pa.types.is_string_view(kind) or pa.types.is_decimal(kind):
        return array.cast(pa.large_string())
    return array.cast(pa.float64()) if pa.types.is_float16(kind) else array


def _in_one_piece(array: Array) -> Array:
    if isinstance(array, pa.ChunkedArray):
        return array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    return array


def taken(array: Array, rows: NDArray[np.intp]) -> Array:
    """Some rows, made `plain`. Arrow cannot take from views, and would have all of them rewritten first."""
    if not pa.types.is_string_view(array.type) or not len(rows):
        return plain(array if len(rows) else array[:0]).take(rows)
    array = _in_one_piece(array)
    validity = array.is_valid().take(rows).buffers()[1] if array.null_count else None
    buffers = [validity, pa.py_buffer(_views(array).take(rows, axis=0)), *array.buffers()[2:]]
    return plain(pa.Array.from_buffers(array.type, len(rows), buffers))


def _views(texts: Array) -> NDArray[np.uint64]:
    """Two words for each text: its length, and then the text itself if it is short, or else where it is."""
    return np.frombuffer(texts.buffers()[1], np.uint64, 2 * len(texts), 16 * texts.offset).reshape(-1, 2)


def distinct(array: Array) -> tuple[Array, Array]:
    """The values that occur, in order of first appearance, and each row's place among them or a null."""
    array = _in_one_piece(array)
    # The short cut is never worth the time that loading numba takes.
    is_long = len(array) >= _LONG_COLUMN and not array.null_count
    if is_long and "numba" in sys.modules and (few := _few_distinct(array)):
        return few
    array = plain(array)
    if pa.types.is_dictionary(array.type):
        used, codes = distinct(array.indices)
        return plain(array.dictionary).take(used), codes
    coded = array.dictionary_encode()
    return coded.dictionary, coded.indices


def _few_distinct(array: Array) -> tuple[Array, Array] | None:
    """For whole numbers or short texts with few values, as arms have, this is several times faster than Arrow."""
    from orthostream.numerics.hashing import few_distinct, short_keys, view_keys

    if is_text(array.type):
        keys = view_keys(_views(array)) if pa.types.is_string_view(array.type) else np.zeros(0)
        keys = keys if len(keys) else short_keys(*text_buffers(array))
    elif pa.types.is_integer(array.type):
        keys = np.asarray(array).astype(np.uint64)
    else:
        return None
    codes = np.empty(len(array), np.int32)
    firsts = few_distinct(keys, codes)
    return (taken(array, firsts), pa.array(codes)) if len(firsts) and len(keys) == len(array) else None


def text_buffers(texts: Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes, and where each text starts and the last one ends."""
    texts = texts.cast(pa.large_string())
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return np.frombuffer(data or b"", np.uint8), edges


def is_text(kind: Any) -> bool:
    return kind.id in _TEXT_IDS


def python_values(array: Array) -> list[Any]:
    # NumPy's times, unlike Python's, have room for any value that Arrow holds.
    timed = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration)
    return list(np.asarray(array)) if any(test(array.type) for test in timed) else array.to_pylist()


def matches(texts: Array, pattern: str) -> NDArray[np.bool_]:
    """Which texts the pattern is found in; no null is."""
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def cast_or_none(texts: Array, kind: Any) -> Array | None:
    try:
        texts[:_GUARD_ROWS].cast(kind)  # a cast that fails is slow, so fail early
        return texts.cast(kind)
    except pa.ArrowInvalid:
        return None


def sample(column: Array, size: int) -> list[Any]:
    """Evenly spaced values, leaving out nulls and empty texts."""
    column = plain(column)
    filled = pc.binary_length(column).cast(pa.bool_()) if is_text(column.type) else column.is_valid()
    rows = pc.indices_nonzero(filled)
    return column.take(rows[:: max(1, len(rows) // size)]).to_pylist()
