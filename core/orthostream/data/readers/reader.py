"""Any supported input as a batch for one layout. Validation depends on the spec alone."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

from orthostream.data.layout import Batch, Layout, pack_rows
from orthostream.data.readers.arrays import Array, is_column
from orthostream.data.readers.columns import read_columns
from orthostream.data.readers.frames import Frame, from_events, from_table, is_events
from orthostream.data.readers.json_text import EventDecoder
from orthostream.data.readers.local_dates import standardise_dates
from orthostream.data.readers.local_numbers import standardise_numbers
from orthostream.data.readers.names import require_columns
from orthostream.data.readers.rules import Rules
from orthostream.data.readers.single import Packer


class Reader:
    """Build one per stream. It keeps nothing between calls, so threads may share it."""

    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        self.layout = layout
        self.rules = Rules(layout, only_modifiers=only_modifiers)
        # Up to this many events are quicker one by one, since Arrow has a cost for each column.
        self._few = 0 if only_modifiers else min(48 + 4 * len(self.rules.number_names), 150)
        if not only_modifiers:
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
        events = list(rows)
        few = 0 < len(events) <= self._few and all(type(event) is dict for event in events)
        return (few and self._one_by_one(self.pack_row, events)) or self.read_frame(
            from_events(events, self.rules, whole=False)
        )

    def read_frame(self, frame: Frame) -> Batch:
        require_columns(self.rules.needed(frame.columns, frame.header), frame.columns, frame.header)
        return read_columns(self.rules, standardised(frame, self.rules), frame.rows, frame.columns)

    def read_json(self, body: bytes) -> Batch:
        """Streamed events: an object, an array of objects, or lines of them."""
        few = self._json.few(body, self._few)
        return (few and self._one_by_one(self._packer.pack_record, few)) or self.read_frame(
            self._json.frame(body)
        )

    def pack_json(self, body: bytes) -> bytes | None:
        """`read_json(body).to_bytes()` at less cost, if the body is one ordinary event."""
        labels: dict[float, str] = {}
        record = self._json.single(body)
        packed = record and self._packer.pack_record(record, labels)
        return pack_rows(packed, labels) if packed else None

    def _one_by_one(self, pack: Callable[..., bytes | None], events: Iterable[Any]) -> Batch | None:
        labels: dict[float, str] = {}
        packed: list[Any] = [pack(event, labels) for event in events]
        if None in packed:
            return None
        return Batch.from_bytes([pack_rows(b"".join(packed), labels)], self.layout.width)

    @cached_property
    def _json(self) -> EventDecoder:
        return EventDecoder(self.rules)


def standardised(frame: Frame, rules: Rules) -> dict[str, Array]:
    """The frame's columns, with numbers and dates in local styles rewritten as the rules take them."""
    columns = dict(frame.columns)
    columns |= standardise_dates({n: columns[n] for n in rules.date_names if n in columns}, rules.spec.time)
    return columns | standardise_numbers(
        {n: columns[n] for n in rules.number_names if n in columns}, frame.delimiter
    )


def read_modifiers(layout: Layout, rows: object) -> Batch:
    """Rows to predict at: every modifier is needed, and the other columns are NaN."""
    return Reader(layout, only_modifiers=True).read(rows)
