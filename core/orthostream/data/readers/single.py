"""The quick way for one event at a time, where Arrow's cost per call would be most of the work."""

import struct
from math import isnan, nan
from operator import itemgetter
from typing import Any

import numpy as np

from orthostream.data.readers import cells
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.rules import Rules

# The top bytes of the doubles that need no second look: below about 4e96, which leaves out infinities and NaNs.
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < 0x54)
_NUMPY_TIMES = frozenset([np.datetime64, np.timedelta64])  # as floats they are counts, not seconds


class Packer:
    """Gives an event as `width` doubles, and adds the text of its levels to `labels`.

    Gives None for an event that is invalid or oddly spelt: reading it as a table settles which.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        names = [field.name for field in rules.fields]
        self._absent = [rules.absent(name) for name in names]
        self._names, self._cells_of_row = names, itemgetter(*names)
        self._cells_of_record = itemgetter(*map(rules.names.index, names))
        self._pack = struct.Struct(f"<{rules.width}d").pack
        self._coded = [(field.position, field.read) for field in rules.fields if not field.is_number]
        self._levels = [field.position for field in rules.fields if field.kind == "level"]
        self._times = [field.position for field in rules.fields if field.kind == "time"]
        self._key_groups = [[names.index(name) for name in group] for group in rules.key_groups]

    def pack_row(self, row: Any, labels: dict[float, str]) -> bytes | None:
        try:
            raw = self._cells_of_row(row)
        except KeyError:
            raw = tuple(map(row.get, self._names, self._absent))
        return self._pack_cells(raw, labels)

    def pack_record(self, record: tuple[Any, ...], labels: dict[float, str]) -> bytes | None:
        """`record` has a value for each of the rules' names."""
        return self._pack_cells(self._cells_of_record(record), labels)

    def _pack_cells(self, raw: tuple[Any, ...], labels: dict[float, str]) -> bytes | None:
        values = list(raw)
        try:
            for position, read in self._coded:
                values[position] = read(values[position])
            packed = self._pack(*values)
            ordinary = not packed[7::8].translate(None, _ORDINARY) and _NUMPY_TIMES.isdisjoint(map(type, raw))
        except (BadCell, struct.error, TypeError, ValueError, OverflowError):
            ordinary = False
        if not ordinary:
            if not (values := self._read_carefully(raw)):
                return None
            packed = self._pack(*values)
        for field in self._rules.bounded:
            if field.excludes(float(values[field.position])):
                return None
        for position in self._times:
            if cells.may_be_compact_date(raw[position], values[position]):
                return None
        for position in self._levels:
            if not isnan(values[position]):
                labels.setdefault(values[position], cells.hashed_label(raw[position])[1])
        return packed

    def _read_carefully(self, raw: tuple[Any, ...]) -> list[float]:
        """Empty if anything is amiss."""
        rules = self._rules
        try:
            values = [
                nan if cell is None else field.read(cell)
                for field, cell in zip(rules.fields, raw, strict=True)
            ]
        except BadCell:
            return []
        amiss = (
            any(abs(value) > cells.MAX_NUMBER for value in values)
            or any(rules.lacks_key([raw[at] for at in group]) for group in self._key_groups)
            or any(rule.is_unmet(values) for rule in rules.required)
        )
        return [] if amiss else values
