"""Whole columns to floats. A column is a list, a NumPy array or an Arrow array."""

from collections.abc import Mapping, Sequence
from math import nan
from typing import Any

import numpy as np

from orthostream.data.layout import Batch
from orthostream.data.readers import cells
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.numpy_columns import Array, from_list, from_numpy
from orthostream.data.readers.rules import Field, Rules

Column = Any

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
            return from_list(field.kind, read, column, field.is_number)
        from orthostream.data.readers.arrow_columns import from_arrow

        return from_arrow(field.kind, read, column, field.is_number)
    except BadCell as bad:
        raise bad.at(first_row + bad.index, field.name) from None
