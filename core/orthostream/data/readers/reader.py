"""Any supported input as a batch for one layout. Validation depends on the spec alone."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from typing import Any

import numpy as np
from msgspec.structs import astuple

from orthostream.data.layout import Batch, Layout, pack_rows
from orthostream.data.readers.arrays import Array, is_column
from orthostream.data.readers.columns import read_columns
from orthostream.data.readers.events import check_events, from_records, in_blocks, is_events
from orthostream.data.readers.frames import Frame, from_table
from orthostream.data.readers.json_text import UNDECODED, event_decoder, parse_events, record_blocks
from orthostream.data.readers.local_dates import standardise_dates
from orthostream.data.readers.local_numbers import standardise_numbers
from orthostream.data.readers.rules import Record, Rules
from orthostream.data.readers.single import Labels, Packer

_SMALL_BYTES = 2_048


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
        check_events(events := list(rows))
        return self._read_records(in_blocks(events, self._packer.record), is_json=False)

    def read_frame(self, frame: Frame) -> Batch:
        self.rules.require(frame.columns, frame.header)
        return read_columns(self.rules, standardised(frame, self.rules), frame.rows, frame.columns)

    def read_json(self, body: bytes) -> Batch:
        """Streamed events: an object, an array of objects, or lines of them."""
        with suppress(*UNDECODED):
            if len(batch := self._read_records(record_blocks(body, self._decoder), is_json=True)):
                return batch
        return self.read(parse_events(body))

    def pack_json(self, body: bytes) -> bytes | None:
        """`read_json(body).to_bytes()` at less cost, if the body is one small, flat and ordinary event."""
        if len(body) > _SMALL_BYTES or body.rfind(b"{") or body.find(b"[") >= 0:
            return None
        try:
            packed = self._packer.pack(astuple(self._decoder.decode(body)), labels := Labels(), True)
        except UNDECODED:
            return None
        return packed and pack_rows(packed, labels)

    def _read_records(self, blocks: Iterator[list[Record]], is_json: bool) -> Batch:
        first, labels = list(islice(blocks, 2)), Labels()
        few = first[0] if len(first) == 1 and len(first[0]) <= self._packer.few else []
        packed: list[Any] = [self._packer.pack(record, labels, is_json) for record in few]
        if packed and all(packed):
            return Batch(np.frombuffer(bytearray().join(packed)).reshape(-1, self.layout.width), labels)
        return self.read_frame(from_records(chain(first, blocks), self.rules.names, self.rules))

    @cached_property
    def _decoder(self) -> Any:
        return event_decoder(self.rules)


def standardised(frame: Frame, rules: Rules) -> dict[str, Array]:
    """The frame's columns, with numbers and dates in local styles rewritten as the rules take them."""
    columns = dict(frame.columns)
    columns |= standardise_dates({n: columns[n] for n in rules.date_names if n in columns}, rules.spec.time)
    numbers = {name: columns[name] for name in rules.number_names if name in columns}
    return columns | standardise_numbers(numbers, frame.delimiter)
