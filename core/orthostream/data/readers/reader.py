"""Any supported input as a batch for one layout. Validation depends on the spec alone."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import numpy as np
from msgspec.structs import astuple

from orthostream.data.layout import Batch, Layout, pack_rows
from orthostream.data.readers import formats
from orthostream.data.readers.columns import read_columns
from orthostream.data.readers.day_numbers import refuse_day_numbers
from orthostream.data.readers.frames import Frame, is_column, to_frame
from orthostream.data.readers.json_text import Event, JsonDecoder
from orthostream.data.readers.limits import Budget
from orthostream.data.readers.names import require_columns
from orthostream.data.readers.records import Records
from orthostream.data.readers.rules import Rules


class Reader:
    """Build one per stream. It keeps nothing between calls, so threads may share it."""

    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        self.layout = layout
        self._rules = Rules(layout, only_modifiers=only_modifiers)
        self._records = Records(self._rules)
        # pack_row(row, labels): one event as `width` doubles; adds the text of its levels to `labels`.
        self.pack_row = self._records.pack_row

    def read(self, rows: object) -> Batch:
        """A dict, a list of dicts, a dict of arrays, or a pandas, polars or Arrow table."""
        if isinstance(rows, Mapping):
            known = [rows[name] for name in self._rules.names if name in rows] or list(rows.values())
            if not (known and is_column(known[0]) and sum(map(is_column, known)) * 2 > len(known)):
                rows = [rows]
        elif isinstance(rows, Iterator) and not hasattr(rows, "__arrow_c_stream__"):
            rows = list(rows)
        if isinstance(rows, list | tuple):
            labels: dict[float, str] = {}
            return Batch(self._records.read_rows(rows, 1, labels), labels)
        return self.read_frame(to_frame(rows, self._rules.names))

    def read_frame(self, frame: Frame) -> Batch:
        require_columns(self._rules.needed(frame.columns), frame.columns, frame.header)
        return read_columns(self._rules, frame.columns, frame.rows)

    def decode(self, body: bytes, media_type: str, limit: int) -> Batch:
        """A request's body, gzipped or not, of at most `limit` bytes once decompressed."""
        media_type = formats.known_format(media_type)
        budget = Budget.of(limit, self._rules.width)
        body = formats.decompress(body, budget)
        if media_type not in (formats.JSON, formats.NDJSON):
            batch = self.read_frame(formats.read_table(body, media_type, self._rules, budget))
            if media_type == formats.CSV:
                refuse_day_numbers(self.layout, batch, whole_file=False)
            return batch
        if media_type == formats.NDJSON and (not body or body.isspace()):
            return self.read([])
        blocks, labels, first_row = [], dict[float, str](), 1
        for events in self._json.pieces(body, budget):
            if events and isinstance(events[0], Event):
                blocks.append(self._records.read(list(map(astuple, events)), first_row, labels))
            else:
                blocks.append(self._records.read_rows(events, first_row, labels))
            first_row += len(events)
        return Batch(np.concatenate(blocks), labels)

    def decode_packed(self, body: bytes, media_type: str, limit: int) -> tuple[bytes, int]:
        """`decode(...).to_bytes()` and the number of events, at less cost for a single one."""
        if media_type == formats.JSON and len(body) <= limit and (event := self._json.single(body)):
            labels: dict[float, str] = {}
            return pack_rows(self._records.pack_record(astuple(event), labels), labels), 1
        batch = self.decode(body, media_type, limit)
        return batch.to_bytes(), len(batch)

    @cached_property
    def _json(self) -> JsonDecoder:
        return JsonDecoder(self._records.names)


def read_modifiers(layout: Layout, rows: object) -> Batch:
    """Rows to predict at: every modifier is needed, and the other columns are NaN."""
    return Reader(layout, only_modifiers=True).read(rows)
