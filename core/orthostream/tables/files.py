"""Finished tables and files, whose contents complete the spec."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from orthostream.errors import InputError
from orthostream.layout import Batch, Layout
from orthostream.spec import Spec
from orthostream.tables import cells, formats
from orthostream.tables.completion import complete, draft_rules
from orthostream.tables.frames import Frame, to_frame
from orthostream.tables.json_text import check_structure, parse_json
from orthostream.tables.limits import Budget
from orthostream.tables.names import find_columns, require_columns
from orthostream.tables.reader import Reader
from orthostream.tables.records import Records
from orthostream.tables.rules import Rules

_SIGNATURES = {
    formats.PARQUET: re.compile(rb"PAR1"),
    formats.ARROW: re.compile(rb"ARROW1|\xff\xff\xff\xff"),
    formats.JSON: re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[\[{\]])'),
}


def load(table_or_path: object, fields: Mapping[str, Any]) -> tuple[Spec, Batch]:
    """The spec, with `arms` and `categorical` completed from the table, and the table's events."""
    spec, frame = _open(table_or_path, fields)
    return spec, Reader(Layout(spec)).read_frame(frame)


def open_file(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> tuple[Spec, Any]:
    """The completed spec, and an Arrow table of its columns, under its names, that its Reader accepts."""
    import pyarrow as pa

    from orthostream.tables.arrow_arrays import from_values

    spec, frame = _open(path, fields)
    layout = Layout(spec)
    values = Reader(layout).read_frame(frame).values
    columns = {}
    for field in Rules(layout).fields:
        source = frame.columns[field.name]
        if not field.is_label:
            columns.setdefault(field.name, from_values(values[:, field.position]))
        elif isinstance(source, list):
            columns[field.name] = pa.array([cells.label(value) or None for value in source], pa.string())
        else:  # a slice of a dictionary would be sent with the whole dictionary
            columns[field.name] = source.cast(getattr(source.type, "value_type", source.type))
    return spec, pa.table(columns)


def infer_spec(body: bytes, media_type: str, fields: Mapping[str, Any], limit: int) -> Spec:
    """The spec that `load` would complete from a file with these bytes."""
    draft = draft_rules(fields)
    budget = Budget.of(limit, draft.width)
    frame = _parse(formats.decompress(body, budget), formats.known_format(media_type), draft, budget)
    require_columns(draft.names, frame.columns, frame.header)
    return complete(fields, draft, frame)


def _open(source: object, fields: Mapping[str, Any]) -> tuple[Spec, Frame]:
    draft = draft_rules(fields)
    if isinstance(source, str | os.PathLike):
        body = formats.decompress(_read_file(Path(source)), Budget())
        media_type = next((name for name, start in _SIGNATURES.items() if start.match(body)), formats.CSV)
        frame = _parse(body, media_type, draft, Budget())
    elif isinstance(source, list | tuple | Iterator) and not hasattr(source, "__arrow_c_stream__"):
        frame = _from_events(list(source), draft)
    else:
        frame = to_frame(source, draft.names)
    require_columns(draft.names, frame.columns, frame.header)
    return complete(fields, draft, frame), frame


def _read_file(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}; check the path") from None


def _parse(body: bytes, media_type: str, draft: Rules, budget: Budget) -> Frame:
    if media_type not in (formats.JSON, formats.NDJSON):
        return formats.read_table(body, media_type, draft.names, draft.number_names, budget)
    check_structure(body, budget)
    return _from_events(parse_json(body), draft)


def _from_events(events: list[Any], draft: Rules) -> Frame:
    records = Records(draft)
    for number, event in enumerate(events, 1):
        if not isinstance(event, Mapping):
            records.record(event, number)
    header = [str(key) for key in dict.fromkeys(key for event in events for key in event)]
    found = find_columns(draft.names, header)
    columns = {name: [event.get(header[at]) for event in events] for name, at in found.items()}
    return Frame(columns, len(events), header)
