"""Events as JSON Lines, the form in which a source keeps them whole."""

import codecs
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from orthostream.data.readers.arrays import text_buffers
from orthostream.data.readers.events import check_events
from orthostream.data.readers.json_text import UNDECODED, parse_leniently
from orthostream.errors import InputError, LimitError


class _Envelope(msgspec.Struct, gc=False):
    """An object that may hold a batch of events, or be one itself. What it lacks is empty."""

    batch: list[msgspec.Raw] | dict[str, msgspec.Raw] | str | int | float | bool | None = None
    event: msgspec.Raw = msgspec.Raw()
    context: msgspec.Raw = msgspec.Raw()


_SKIM = msgspec.json.Decoder(msgspec.Raw)
_SKIM_LIST = msgspec.json.Decoder(list[msgspec.Raw])
_SKIM_ENVELOPE = msgspec.json.Decoder(_Envelope)
_NOT_AN_OBJECT = re.compile(rb"\n[^{]")
_ENVELOPE = re.compile(rb'"batch"\s*:\s*\[')
_TABLE_ROWS = 1_000


def from_json(body: bytes, limit: float = math.inf) -> tuple[bytes, int]:
    """One event a line, and their number, from an object, an array, `{"batch": [...]}` or JSON Lines."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        if not body.isascii():
            body.decode()
        events = _events(body, limit)
    except UNDECODED:
        try:
            events = _events(_repaired(body), limit)
        except UNDECODED:
            raise InputError("the JSON is nested too deeply, or has a huge number; correct it") from None
    lines = b"\n".join(events)
    # JSON has line breaks only between its values.
    if b"\n" in body and lines.count(b"\n") >= len(events):
        lines = b"\n".join(bytes(event).replace(b"\n", b" ") for event in events)
    if events and (lines[:1] != b"{" or _NOT_AN_OBJECT.search(lines)):
        check_events({} if text[:1] == b"{" else text.decode() for text in map(bytes, events))
    return lines, len(events)


def _events(body: bytes, limit: float) -> list[Any]:
    if body.lstrip()[:1] == b"[":
        return _SKIM_LIST.decode(body)
    if b'"batch"' not in body or not _ENVELOPE.search(body):  # the first is much the quicker
        return _SKIM.decode_lines(body)
    events = []
    for value in _SKIM.decode_lines(body) if b"\n" in body else [body]:
        envelope = _SKIM_ENVELOPE.decode(value) if bytes(value).lstrip()[:1] == b"{" else _Envelope()
        if len(envelope.event) or not isinstance(envelope.batch, list):
            events.append(bytes(value).strip())
        elif len(envelope.context):
            limit -= len(envelope.context) * len(envelope.batch)
            _check_size(0, limit)
            events += _with_context(envelope.batch, envelope.context)
        else:
            events += envelope.batch
    return events


def _with_context(batch: list[msgspec.Raw], context: msgspec.Raw) -> list[bytes]:
    """In Segment's API, a batch's `context` belongs to each of its events."""
    events, shared = list(map(msgspec.json.decode, batch)), msgspec.json.decode(context)
    for event in events if isinstance(shared, dict) else []:
        if isinstance(event, dict) and isinstance(event.get("context") or {}, dict):
            event["context"] = shared | (event.get("context") or {})
    return list(map(msgspec.json.encode, events))


def _repaired(body: bytes) -> bytes:
    """Python's clients write NaN, and text that is cut inside an emoji. Neither should cost a whole batch."""
    check_events(events := parse_leniently(body, lambda word: None if word == "NaN" else word))
    return "\n".join(json.dumps(event, ensure_ascii=False) for event in events).encode(errors="replace")


def from_table(table: Any, limit: float = math.inf) -> tuple[bytes, int]:
    """The same from an Arrow table. Missing values are left out."""
    parts = []
    for batch in table.to_batches(_TABLE_ROWS):
        rows = batch.to_pylist(maps_as_pydicts="lossy")
        parts.append(encode(list(map(_present, rows))))
        _check_size(sum(map(len, parts)), limit)
    return b"".join(parts)[:-1], table.num_rows


def _check_size(size: int, limit: float) -> None:
    if size > limit:
        raise LimitError("written out as JSON, these events pass the limit on a body; send fewer at a time")


def encode(events: Iterable[Any]) -> bytes:
    return msgspec.json.Encoder(enc_hook=_plain).encode_lines(events)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def ended(lines: bytes) -> bytes:
    """With a line break after the last line too."""
    return lines + b"\n" if lines else lines


def as_column(lines: bytes) -> Any:
    """Lines, each with its line break, as an Arrow column that shares their memory."""
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n")) + 1
    offsets = np.concatenate([np.zeros(1, np.int64), ends])
    return pa.LargeStringArray.from_buffers(len(ends), pa.py_buffer(offsets), pa.py_buffer(lines))


def with_values(lines: bytes, columns: dict[str, Any]) -> bytes:
    """The lines, each with its line break, with these keys set wherever their columns are not null."""
    events, changes, parts = as_column(lines), pa.table(columns), []
    decode = msgspec.json.Decoder(
        dict[str, msgspec.Raw]
    ).decode  # which leaves other values as they are written
    for at in range(0, len(events), _TABLE_ROWS):
        rows = slice(at, at + _TABLE_ROWS)
        pairs = zip(events[rows].to_pylist(), changes[rows].to_pylist(), strict=True)
        parts.append(encode([decode(line) | _present(change) for line, change in pairs]))
    return b"".join(parts)


def _present(row: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in row.items() if value is not None}


def chosen(lines: bytes, wanted: Any) -> bytes:
    """Those of the lines, each with its line break, that are flagged as wanted."""
    if wanted.all():
        return lines
    data, edges = text_buffers(as_column(lines).filter(wanted))
    return data[: edges[-1]].tobytes()
