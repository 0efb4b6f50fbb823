"""Lists and NumPy arrays to floats. `read` is the kind's function in `cells`, which decides every doubt."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from math import nan
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from orthostream.data.readers import cells
from orthostream.data.readers.cells import BadCell

Array = NDArray[Any]
Read = Callable[[Any], float]
_NUMPY_TIMES = frozenset([np.datetime64, np.timedelta64])


def from_list(kind: str, read: Read, values: Sequence[Any], numeric: bool) -> Array:
    if numeric:
        with suppress(TypeError, ValueError, OverflowError):
            if not holds_numpy_times(values):
                return np.frombuffer(array("d", [nan if value is None else value for value in values]))
    elif kind in ("time", "identifier") and (types := set(map(type, values))) in ({int}, {float}):
        with suppress(OverflowError):
            return from_numpy(kind, read, np.array(values, types.pop()), numeric)
    return read_each(read, values)


def holds_numpy_times(values: Iterable[Any]) -> bool:
    """One in nanoseconds converts to a float as that count, where `cells` gives seconds."""
    return not _NUMPY_TIMES.isdisjoint(map(type, values))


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
        return from_list(kind, read, values.tolist(), numeric)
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
