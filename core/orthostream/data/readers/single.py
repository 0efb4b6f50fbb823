"""The quick way for one event or a request's plain ones, where Arrow's cost per call would be most of the work."""

import struct
from collections.abc import Sequence
from contextlib import suppress
from math import nan
from operator import itemgetter
from typing import Any

import numpy as np

from orthostream.data.readers import cells
from orthostream.data.readers.rules import Record, Rules, lacks_key

Labels = dict[float, str]
# The top bytes of the doubles that need no second look: below about 4e96, which leaves out infinities and NaNs.
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < 0x54)
_NUMPY_TIMES = frozenset([np.datetime64, np.timedelta64])  # as floats they are counts, not seconds
_FEW_EVENTS = 200  # are quicker one by one, since Arrow has a cost for each column
_NOT_PLAIN = (cells.BadCell, struct.error, TypeError, ValueError, OverflowError)


class Packer:
    """Gives events as `width` doubles each, and adds the text of their levels to `labels`.

    Gives None if one is invalid or oddly spelt: reading them as a table settles which.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules, fields = rules, rules.fields
        self._names = names = [field.name for field in fields]
        self._absent = list(map(rules.absent, names))
        self._cells_of_row = itemgetter(*names or [""])  # there may be no modifiers to read
        self._cells_of_record = itemgetter(*list(map(rules.names.index, names)) or [0])
        self._pack = struct.Struct(f"<{rules.width}d").pack
        self._coded = [(field.position, field.read) for field in fields if not field.is_number]
        self._numbers = [(field.position, field.read) for field in fields if field.is_number]
        self._levels = [field.position for field in fields if field.kind == "level"]
        self._times = [field.position for field in fields if field.kind == "time"]
        self._key_groups = [[names.index(name) for name in group] for group in rules.key_groups]
        self._few = _FEW_EVENTS if len(fields) == rules.width else 0
        self._is_light = self._few > 0 and len(self._coded) <= 1 + len(self._numbers) // 6

    def pack_row(self, row: Any, labels: Labels) -> bytes | None:
        try:
            raw = self._cells_of_row(row)
        except KeyError:
            raw = tuple(map(row.get, self._names, self._absent))
        return self._pack_cells(raw, labels, _NUMPY_TIMES.isdisjoint(map(type, raw)))

    def pack_record(self, record: Record, labels: Labels) -> bytes | None:
        """`record` has one of JSON's values for each of the rules' names."""
        return self._pack_cells(self._cells_of_record(record), labels, True)

    def pack_each(self, events: Sequence[Any], labels: Labels) -> bytes | None:
        """A few dicts or records."""
        pack = self.pack_row if isinstance(events[0], dict) else self.pack_record
        packed: list[Any] = [pack(event, labels) for event in events] if len(events) <= self._few else []
        return None if None in packed else b"".join(packed)

    def pack_records(self, records: Sequence[Record], labels: Labels) -> bytes | None:
        """Any number of them, if they have no gaps and few labels."""
        with suppress(*_NOT_PLAIN):
            if self._is_light and len(records) > 8:
                values = list(raw := self._cells_of_record(list(zip(*records, strict=True))))
                for position, read in self._coded:
                    values[position] = list(map(read, raw[position]))
                packed = b"".join(map(self._pack, *values))
                if not (
                    packed[7::8].translate(None, _ORDINARY)
                    or any(f.excludes(np.array(raw[f.position])).any() for f in self._rules.bounded)
                    or any(any(map(cells.may_be_compact_date, raw[at], values[at])) for at in self._times)
                ):
                    for position in self._levels:
                        for code, cell in zip(values[position], raw[position], strict=True):
                            cells.note_level(labels, code, cell)
                    return packed
        return self.pack_each(records, labels)

    def _pack_cells(self, raw: Record, labels: Labels, is_plain: bool) -> bytes | None:
        values, packed = list(raw), None
        try:
            for position, read in self._coded:
                values[position] = read(raw[position])
            packed = self._pack(*values) if is_plain else None
        except cells.BadCell:
            return None
        except _NOT_PLAIN:
            pass
        is_ordinary = packed and not packed[7::8].translate(None, _ORDINARY)
        if not is_ordinary and not (packed := self._pack_carefully(raw, values)):
            return None
        for field in self._rules.bounded:
            if field.excludes(float(values[field.position])):
                return None
        for position in self._times:
            if cells.may_be_compact_date(raw[position], values[position]):
                return None
        for position in self._levels:
            cells.note_level(labels, values[position], raw[position])
        return packed

    def _pack_carefully(self, raw: Record, values: list[Any]) -> bytes | None:
        try:
            for position, read in self._numbers:
                values[position] = nan if raw[position] is None else read(raw[position])
        except cells.BadCell:
            return None
        amiss = (
            any(abs(value) > cells.MAX_NUMBER for value in values)
            or any(lacks_key(raw, group) for group in self._key_groups)
            or any(rule.is_unmet(values) for rule in self._rules.required)
        )
        return None if amiss else self._pack(*values)
