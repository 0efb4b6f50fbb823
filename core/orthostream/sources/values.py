"""Columns of text as labels, ids and matches. What cannot be read is marked, never refused."""

import operator
from collections.abc import Callable, Mapping, Sequence
from math import nan
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers import cells
from orthostream.data.readers.columns import read_leniently
from orthostream.numerics.arrays import Array, kernel
from orthostream.sources.fields import text_of
from orthostream.spec.filters import NUMBER, Condition

# What clients send when they have no id. Taken as one, it would join all their users.
_NO_ID = pa.array(sorted(cells.NO_IDENTIFIER | {"undefined", "00000000-0000-0000-0000-000000000000"}))
_FULL_TIME_LENGTH = len("2025-03-01T09:00:00Z")  # numbers, days and most times without a zone are shorter
_COMPARISONS: dict[str, Any] = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}


def flags(column: Any) -> Array:
    return column.to_numpy(zero_copy_only=False)


def each_distinct(texts: Any, read: Callable[[str], float]) -> Array:
    """NaN where a value is missing, and infinite where it cannot be read."""
    coded = texts.dictionary_encode()
    values = np.full(len(coded.dictionary) + 1, nan)
    for at, text in enumerate(coded.dictionary.to_pylist()):
        try:
            values[at] = read(text)
        except cells.BadCell:
            values[at] = np.inf
    return values[coded.indices.fill_null(-1).to_numpy()]


@kernel()
def _hash(offsets: Array, data: Array, digests: Array) -> None:
    """FNV-1a, then MurmurHash3's last step. Part of the stored format: streams know their units by it."""
    for row in range(len(digests)):
        digest = np.uint64(0xCBF29CE484222325)
        for byte in data[offsets[row] : offsets[row + 1]]:
            digest = (digest ^ np.uint64(byte)) * np.uint64(0x100000001B3)
        for factor in (np.uint64(0xFF51AFD7ED558CCD), np.uint64(0xC4CEB9FE1A85EC53)):
            digest = (digest ^ (digest >> np.uint64(33))) * factor
        digests[row] = digest ^ (digest >> np.uint64(33))


def _hashes(texts: Any) -> Array:
    _, offsets, data = texts.buffers()
    digests = np.empty(len(texts), np.uint64)
    _hash(np.frombuffer(offsets, np.int32)[texts.offset :], np.frombuffer(data or b"", np.uint8), digests)
    return cells.hash_bits(digests).view(np.float64)


def keys(texts: Any) -> Array:
    """Each id's hash, or NaN."""
    if texts.null_count == len(texts):
        return np.full(len(texts), nan)
    texts = pc.ascii_trim_whitespace(texts).fill_null("")
    if pc.any(pc.ends_with(texts, ".0")).as_py():  # a column of numbers with gaps, as pandas saves it
        texts = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")
    hashed = _hashes(texts)
    hashed[np.isin(hashed, _hashes(_NO_ID))] = nan
    return hashed


def times(texts: Any) -> Array:
    """Clients differ in how they write a time, and a column of one style is read far faster than a mixture."""
    lengths = pc.binary_length(texts).fill_null(0).to_numpy()
    short = (lengths > 0) & (lengths < _FULL_TIME_LENGTH)
    if short.all() or not short.any():
        return read_leniently("time", texts)
    read = np.empty(len(texts))
    for rows in (short, ~short):
        read[rows] = read_leniently("time", texts.filter(rows))
    return read


def number_texts(events: Mapping[str, Any], path: str, rows: Array) -> Any:
    """A field in some rows, with any number that a file wrote in a local style written plainly."""
    texts, local = events[path].take(rows), events.get(NUMBER + path)
    return texts if local is None or local.null_count == len(local) else pc.coalesce(local.take(rows), texts)


def matching(events: Mapping[str, Any], conditions: Sequence[Condition], rows: Array) -> Array:
    """Those of the rows that meet every condition."""
    for path, how, wanted in conditions:
        texts = events[path].take(rows) if isinstance(wanted[0], str) else number_texts(events, path, rows)
        if how in _COMPARISONS:
            values = read_leniently("number", texts)
            met = _COMPARISONS[how](values, wanted[0]) & np.isfinite(values)
        else:
            met = _among(texts, wanted) == (how == "=")
        rows = rows[met]
    return rows


def _among(texts: Any, wanted: Sequence[Any]) -> Array:
    spellings = [text_of(value) for value in wanted]
    for value in wanted:  # as tables spell them
        if isinstance(value, bool):
            spellings += [str(value), str(value).upper(), str(int(value)), str(value)[0].lower()]
        elif isinstance(value, int | float):
            spellings += [f"{text_of(value)}.0", f"{text_of(value)}.00", str(value)]
        elif value is None:
            spellings.append("")
    return flags(pc.is_in(texts, pa.array(spellings, pa.string())))
