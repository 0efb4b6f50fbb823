"""Whole columns to floats. A column is a list, a NumPy array or an Arrow array."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import nan
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from orthostream.layout import Batch
from orthostream.tables import cells
from orthostream.tables.cells import BadCell
from orthostream.tables.rules import Field, Rules

Column = Any
Array = NDArray[Any]
Read = Callable[[Any], float]

_SLICE_ROWS = 1 << 17  # bounds the temporary copies
_BLOCK_VALUES = 1 << 16  # a block of the matrix stays in the cache while its columns are written


def read_columns(rules: Rules, columns: Mapping[str, Column], rows: int) -> Batch:
    """Columns of one length, as a batch. A field without a column is missing throughout."""
    fields = [field for field in rules.fields if field.name in columns]
    shape = (rows, rules.width)
    batch = Batch(np.empty(shape) if len(fields) == rules.width else np.full(shape, nan))
    block_rows = max(256, _BLOCK_VALUES // rules.width)
    for start in range(0, rows, _SLICE_ROWS):
        stop = start + _SLICE_ROWS
        parts = [convert(field, columns[field.name][start:stop], start + 1, batch.labels) for field in fields]
        for offset in range(0, len(parts[0]) if parts else 0, block_rows):
            block = batch.values[start:stop][offset : offset + block_rows]
            for field, part in zip(fields, parts, strict=True):
                block[:, field.position] = part[offset : offset + block_rows]
            rules.check(block, start + offset + 1)
    return batch


def convert(field: Field, column: Column, first_row: int, labels: dict[float, str]) -> Array:
    """A field's values, in any numeric type. Adds the text of levels to `labels`."""

    def read_level(value: object) -> float:
        level, text, _ = cells.hashed_label(value)
        if level == level:
            labels.setdefault(level, text)
        return level

    read = read_level if field.kind == "level" else field.read
    try:
        if isinstance(column, np.ndarray):
            return from_numpy(field.kind, read, column, field.is_number)
        if isinstance(column, Sequence):
            return _from_list(read, column, field.is_number)
        from orthostream.tables.arrow_columns import from_arrow

        return from_arrow(field.kind, read, column, field.is_number)
    except BadCell as bad:
        raise bad.at(first_row + bad.index, field.name) from None


def _from_list(read: Read, values: Sequence[Any], numeric: bool) -> Array:
    if numeric and not any(isinstance(value, np.datetime64 | np.timedelta64) for value in values[:8]):
        try:
            return np.frombuffer(array("d", [nan if value is None else value for value in values]))
        except (TypeError, ValueError, OverflowError):
            pass
    return read_each(read, values)


def read_each(read: Read, values: Sequence[Any]) -> Array:
    remaining: Iterator[Any] = iter(values)
    try:
        return np.fromiter(map(read, remaining), np.float64, len(values))
    except BadCell as bad:
        bad.index = len(values) - 1 - sum(1 for _ in remaining)
        raise


def read_coded(read: Read, codes: Array, distinct: Callable[[Array], Sequence[Any]]) -> Array:
    """Read each distinct value once, in order of appearance. `distinct` gives the values of some codes."""
    first = np.full(int(codes.max()) + 1, len(codes))
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    used = np.flatnonzero(first < len(codes))
    used = used[np.argsort(first[used])]
    table = np.empty(len(first))
    try:
        table[used] = read_each(read, distinct(used))
    except BadCell as bad:
        bad.index = int(first[used[bad.index]])
        raise
    return table[codes]


def from_numpy(kind: str, read: Read, values: Array, numeric: bool) -> Array:
    family = values.dtype.kind
    if numeric and family in "fiub":
        return values
    if (family == "M" and kind in ("time", "covariate")) or (family == "m" and numeric):
        return np.where(np.isnat(values), nan, values.astype(f"{family}8[us]").astype(np.int64) / 1e6)
    if family in "fiu" and kind == "time" and (seconds := _epoch_seconds(values)) is not None:
        return seconds
    if family in "iu" and kind == "identifier":
        return hash_all([b"%d" % value for value in values.tolist()])
    if family not in "fiubMm":
        return _from_list(read, values.tolist(), numeric)
    if family in "fiu" and values.min() >= 0 and values.max() < 1 << 16:
        codes = values.astype(np.intp)
        if family != "f" or (codes == values).all():
            return read_coded(read, codes, lambda used: used.tolist())
    distinct, codes = np.unique(values, return_inverse=True)
    return read_coded(read, codes, lambda used: list(distinct[used]))


def _epoch_seconds(counts: Array) -> Array | None:
    """`cells.time` for the usual column, whose numbers share one unit."""
    sizes = np.abs(counts.astype(np.float64))
    least, most = np.fmin.reduce(sizes), np.fmax.reduce(sizes)
    if not most >= cells.LAST_SECOND:
        return counts
    for per_second in (1e3, 1e6):
        if cells.LAST_SECOND * per_second / 1e3 <= least and most < cells.LAST_SECOND * per_second:
            return counts.astype(np.float64) / per_second
    if counts.dtype.kind != "f" and least > cells.LAST_SECOND * 1e6:
        return (counts // 1000) / 1e6
    return None


def hash_all(texts: Sequence[bytes]) -> Array:
    """`cells.text_hash` of each UTF-8 text."""
    digests = np.fromiter(map(xxh3_64_intdigest, texts), np.uint64, len(texts))
    return cells.hash_bits(digests).view(np.float64)
