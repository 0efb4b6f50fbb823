"""Any supported input as a batch for one layout. Validation depends on the spec alone."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain
from typing import Any

from orthostream.data.layout import Batch, Layout, pack_rows
from orthostream.data.readers.arrays import Array, is_column
from orthostream.data.readers.columns import read_columns
from orthostream.data.readers.frames import Frame, from_events, from_records, from_table, is_events
from orthostream.data.readers.json_text import UNDECODED, EventDecoder, parse_events
from orthostream.data.readers.local_dates import standardise_dates
from orthostream.data.readers.local_numbers import standardise_numbers
from orthostream.data.readers.rules import Rules
from orthostream.data.readers.single import Labels, Packer


class Reader:
    """Build one per stream. It keeps nothing between calls, so threads may share it."""

    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        """With `only_modifiers` it reads rows to predict at, whose other columns are NaN."""
        self.layout, self.rules = layout, Rules(layout, only_modifiers=only_modifiers)
        self._packer = Packer(self.rules)
        self.pack_row = self._packer.pack_row

    def read(self, rows: Any) -> Batch:
        """A dict, a list of dicts, a dict of arrays, or a table."""
        if isinstance(rows, Mapping):
            known = [rows[name] for name in self.rules.names if name in rows] or list(rows.values())
            if not (known and is_column(known[0]) and sum(map(is_column, known)) * 2 > len(known)):
                rows = [rows]
        if not is_events(rows):
            return self.read_frame(from_table(rows, self.rules.names))
        events, labels = list(rows), Labels()
        if packed := set(map(type, events)) == {dict} and self._packer.pack_each(events, labels):
            return Batch.from_bytes([pack_rows(packed, labels)], self.layout.width)
        return self.read_frame(from_events(events, self.rules, {name: name for name in self.rules.names}))

    def read_frame(self, frame: Frame) -> Batch:
        self.rules.require(frame.columns, frame.header)
        return read_columns(self.rules, standardised(frame, self.rules), frame.rows, frame.columns)

    def read_json(self, body: bytes) -> Batch:
        """Streamed events: an object, an array of objects, or lines of them."""
        labels, parts, rules = Labels(), list[bytes](), self.rules
        with suppress(*UNDECODED):
            for records in (blocks := self._json.blocks(body)):
                if not (packed := self._packer.pack_records(records, labels)):
                    blocks = self._json.blocks(body) if parts else chain([records], blocks)
                    return self.read_frame(from_records(blocks, rules.names, rules))
                parts.append(pack_rows(packed, labels))
            if parts:
                return Batch.from_bytes(parts, self.layout.width)
        return self.read(parse_events(body))

    def pack_json(self, body: bytes) -> bytes | None:
        """`read_json(body).to_bytes()` at less cost, if the body is one ordinary event."""
        labels: Labels = {}
        record = self._json.single(body)
        packed = record and self._packer.pack_record(record, labels)
        return pack_rows(packed, labels) if packed else None

    @cached_property
    def _json(self) -> EventDecoder:
        return EventDecoder(self.rules)


def standardised(frame: Frame, rules: Rules) -> dict[str, Array]:
    """The frame's columns, with numbers and dates in local styles rewritten as the rules take them."""
    columns = dict(frame.columns)
    columns |= standardise_dates({n: columns[n] for n in rules.date_names if n in columns}, rules.spec.time)
    numbers = {name: columns[name] for name in rules.number_names if name in columns}
    return columns | standardise_numbers(numbers, frame.delimiter)
