"""The quick way for one event or a few, where Arrow's cost per call would be most of the work."""

import struct
from operator import itemgetter
from typing import Any

import numpy as np

from orthostream.data.readers import cells
from orthostream.data.readers.events import recorder
from orthostream.data.readers.rules import Record, Rules, lacks_key

Labels = dict[float, str]
# The top bytes of the doubles that need no second look: below about 4e96, which leaves out infinities and NaNs.
_ORDINARY = bytes(byte for byte in range(256) if byte & 0x7F < 0x54)
_NUMPY_TIMES = frozenset([np.datetime64, np.timedelta64])  # as floats they are counts, not seconds
_FEW_LABELS = 400  # in all the events; these take most of the time
_NOT_PLAIN = (struct.error, TypeError, ValueError, OverflowError)


class Packer:
    """Gives events as `width` doubles each, and adds the text of their levels to `labels`.

    Gives None if one is invalid or oddly spelt: reading them as a table settles which.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules, fields = rules, rules.fields
        self.record = recorder(rules.names, list(rules.absent.values()))
        slots = [rules.names.index(field.name) for field in fields]  # a column may have several roles
        self._cells: Any = itemgetter(*slots) if len(slots) > len(rules.names) else tuple
        self._pack = struct.Struct(f"<{rules.width}d").pack
        self._coded = [(field.position, field.read) for field in fields if not field.is_number]
        self._numbers = [(field.position, field.read) for field in fields if field.is_number]
        self._levels = [field.position for field in fields if field.kind == "level"]
        self._times = [field.position for field in fields if field.kind == "time"]
        self._key_groups = [list(map(rules.names.index, group)) for group in rules.key_groups]
        self.few = _FEW_LABELS // (len(self._coded) + 1) if len(fields) == rules.width else 0

    def pack_row(self, row: Any, labels: Labels) -> bytes | None:
        return self.pack(self.record(row), labels, False)

    def pack(self, record: Record, labels: Labels, is_json: bool) -> bytes | None:
        raw = self._cells(record)
        values = list(raw)
        try:
            for position, read in self._coded:
                values[position] = read(raw[position])
            try:
                packed = self._pack(*values) if is_json or _NUMPY_TIMES.isdisjoint(map(type, raw)) else b""
            except _NOT_PLAIN:
                packed = b""
            if not packed or packed[7::8].translate(None, _ORDINARY):
                for position, read in self._numbers:
                    values[position] = read(raw[position])
                if self._is_amiss(record, values):
                    return None
                packed = self._pack(*values)
        except (cells.BadCell, TypeError):  # the second is for a list or an object as a label
            return None
        for field in self._rules.bounded:
            if field.excludes(float(values[field.position])):
                return None
        for at in self._times:
            if cells.may_be_compact(values[at]) and cells.COMPACT_DATE.fullmatch(cells.label(raw[at])):
                return None
        for position in self._levels:
            cells.note_level(labels, values[position], raw[position])
        return packed

    def _is_amiss(self, record: Record, values: list[float]) -> bool:
        return (
            any(abs(value) > cells.MAX_NUMBER for value in values)
            or any(lacks_key(record, group) for group in self._key_groups)
            or any(field.is_faulty(values) for field in self._rules.required)
        )
