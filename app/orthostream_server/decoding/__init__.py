"""Request bodies as events. A few bytes can describe gigabytes, so each body is measured before it is read."""

import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.ordering import is_always_shuffled, is_sorted, table_order
from orthostream.data.readers import Reader, formats
from orthostream.data.readers.completion import complete, draft_rules
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.local_dates import refuse_day_numbers
from orthostream.data.readers.names import MAX_TITLE_ROWS, Wanted
from orthostream.data.readers.rules import Rules
from orthostream.errors import LimitError
from orthostream.spec import Spec
from orthostream_server.decoding import arrow_sizes, json_sizes, parquet_sizes
from orthostream_server.decoding.budget import MAX_NESTING, Budget

_JSON = (formats.JSON, formats.NDJSON)
_WORKBOOK_SECONDS = 120
# The order of fewer rows hardly matters, and those of a live sender should keep theirs.
_SMALLEST_LOG, _SMALLEST_TABLE = 1_000, 5_000
_SAMPLED_ROWS = 200
_LOG_SECONDS = 6 * 3_600  # a live sender's batch spans less


def decode(reader: Reader, body: bytes, media_type: str, limit: int) -> Batch:
    """The events of a body that holds at most `limit` bytes once unpacked."""
    budget = Budget.of(limit, reader.layout.width)
    body, format_ = unpack(body, media_type, budget)
    if format_ not in _JSON:
        batch = reader.read_frame(_parse(body, format_, reader.rules, budget, None))
        if format_ in (formats.CSV, formats.WORKBOOK):
            refuse_day_numbers(reader.layout, batch, whole_file=False)
        return batch
    if format_ == formats.NDJSON and (not body or body.isspace()):
        return reader.read([])
    openers = json_sizes.count_openers(body)
    if openers > budget.rows:
        json_sizes.check_structure(body, budget)
    batch = reader.read_json(body)
    if openers - len(batch) >= MAX_NESTING:
        json_sizes.check_structure(body, budget)
    return batch


def _in_order(layout: Layout, batch: Batch) -> Batch:
    """A file that was posted as events is taken as any other file is, if its order is likely to matter."""
    if len(batch) < (_SMALLEST_LOG if layout.time is not None else _SMALLEST_TABLE):
        return batch
    sample = batch.values[:: len(batch) // _SAMPLED_ROWS]
    if is_always_shuffled(layout, len(batch)):
        is_arbitrary = True
    elif layout.time is None:
        is_arbitrary = is_sorted(sample)
    else:
        times = sample[:, layout.time]
        is_arbitrary = bool((times < np.fmax.accumulate(times)).mean() > 0.25)
        is_arbitrary |= (
            layout.unit is not None and float(np.ptp(times)) > _LOG_SECONDS
        )  # it may end in misdated rows
    return Batch(batch.values[table_order(layout, batch.values)], batch.labels) if is_arbitrary else batch


def decode_packed(reader: Reader, body: bytes, media_type: str, limit: int) -> tuple[bytes, int]:
    """A body's events as the log holds them, and their number."""
    if media_type == formats.JSON and len(body) <= limit and (packed := reader.pack_json(body)):
        return packed, 1
    batch = decode(reader, body, media_type, limit)
    if media_type in (formats.CSV, formats.WORKBOOK, formats.PARQUET):
        batch = _in_order(reader.layout, batch)
    return batch.to_bytes(), len(batch)


def open_body(
    body: bytes,
    media_type: str,
    rules: Rules | None,
    limit: int,
    sheet: str | None = None,
    hints: Wanted = None,
) -> Frame:
    """A whole file's columns, as the library opens them: those that the rules name, or else all."""
    budget = Budget.of(limit, rules.width if rules else 0)
    return _parse(*unpack(body, media_type, budget), rules, budget, sheet, hints)


def infer_spec(body: bytes, media_type: str, fields: Mapping[str, Any], limit: int) -> Spec:
    """The spec that `fit` would complete from a file with these bytes."""
    draft = draft_rules(fields)
    return complete(fields, draft, open_body(body, media_type, draft, limit))


def unpack(body: bytes, media_type: str, budget: Budget) -> tuple[bytes, str]:
    """The body out of any archive or compression, and the format that it turns out to have."""
    budget.check_size(len(body))
    body = formats.unpack(body, budget.size + 1)
    budget.check_size(len(body))
    return body, formats.format_of(body, media_type)


def _parse(
    body: bytes, format_: str, rules: Rules | None, budget: Budget, sheet: str | None, hints: Wanted = None
) -> Frame:
    if format_ == formats.PARQUET:
        with formats.refusing_damage("Parquet"):
            return parquet_sizes.read_parquet(body, rules.names if rules else None, budget)
    if format_ == formats.ARROW:
        with formats.refusing_damage("Arrow"):
            arrow_sizes.check_messages(body, budget)
    elif format_ == formats.WORKBOOK:
        _check_workbook(body, budget)
    elif format_ in _JSON:
        json_sizes.check_structure(body, budget)
    elif len(body) > 2 * budget.rows:
        budget.check_rows(max(map(partial(_count, body), b"\n\r")) - MAX_TITLE_ROWS)
    frame = formats.parse(body, format_, rules, sheet, hints)
    budget.check_rows(frame.rows)
    if format_ == formats.ARROW:
        budget.check_size(sum(arrow_sizes.viewed_bytes(p) for c in frame.columns.values() for p in c.chunks))
    return frame


def _count(body: bytes, byte: int) -> int:
    """Several times faster than `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(body, np.uint8) == byte)) if byte in body else 0


def _check_workbook(body: bytes, budget: Budget) -> None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("workbook_size.py")), str(budget.size)]
    try:
        measured = subprocess.run(
            command, input=body, capture_output=True, check=True, timeout=_WORKBOOK_SECONDS
        )
    except subprocess.SubprocessError:
        raise LimitError("the workbook is too large or too damaged to open; save its sheet as CSV") from None
    budget.check_size(int(measured.stdout))
