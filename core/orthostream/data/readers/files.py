"""Finished tables and files, whose contents complete the spec."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

from orthostream.data.layout import Batch, Layout
from orthostream.data.readers import cells, formats
from orthostream.data.readers.completion import complete, draft_rules
from orthostream.data.readers.day_numbers import refuse_day_numbers
from orthostream.data.readers.frames import Frame, to_frame
from orthostream.data.readers.json_text import JsonDecoder
from orthostream.data.readers.limits import Budget, check_columns
from orthostream.data.readers.names import find_columns, require_columns
from orthostream.data.readers.reader import Reader
from orthostream.data.readers.records import ABSENT, Records
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError
from orthostream.spec import Spec

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_SIGNATURES = {
    formats.PARQUET: re.compile(rb"PAR1"),
    formats.ARROW: re.compile(rb"ARROW1|\xff\xff\xff\xff"),
    formats.JSON: re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{\s*["}]|\[\s*[\[{\]])'),
}


def load(table_or_path: object, fields: Mapping[str, Any]) -> tuple[Spec, Batch]:
    """The spec, with `arms` and `categorical` completed from the table, and the table's events."""
    spec, frame = _open(table_or_path, fields)
    return spec, _read_whole(Layout(spec), frame, table_or_path)


def open_file(path: str | os.PathLike[str], fields: Mapping[str, Any] | Spec) -> tuple[Spec, Any]:
    """The completed spec, and an Arrow table of its columns, under its names, that its Reader accepts.

    A `Spec` is complete already, so its file may hold only the outcomes of units.
    """
    import pyarrow as pa

    from orthostream.data.readers.arrow_arrays import flat, from_values

    spec, frame = _open(path, fields)
    layout = Layout(spec)
    values = _read_whole(layout, frame, path).values
    columns: dict[str, Any] = {}
    for field in Rules(layout).fields:
        if field.name not in frame.columns:
            continue
        source = frame.columns[field.name]
        if not field.is_label:
            columns.setdefault(field.name, from_values(values[:, field.position]))
        elif isinstance(source, list):
            columns[field.name] = pa.array([cells.label(value) or None for value in source], pa.string())
        else:  # a slice of a dictionary would be sent with the whole dictionary
            columns[field.name] = flat(source.cast(getattr(source.type, "value_type", source.type)))
    return spec, pa.table(columns)


def infer_spec(body: bytes, media_type: str, fields: Mapping[str, Any], limit: int) -> Spec:
    """The spec that `load` would complete from a file with these bytes."""
    draft = draft_rules(fields)
    budget = Budget.of(limit, draft.width)
    frame = _parse(formats.decompress(body, budget), formats.known_format(media_type), draft, budget)
    require_columns(draft.names, frame.columns, frame.header)
    return complete(fields, draft, frame)


def _open(source: object, fields: Mapping[str, Any] | Spec) -> tuple[Spec, Frame]:
    draft = Rules(Layout(fields)) if isinstance(fields, Spec) else draft_rules(fields)
    if isinstance(source, str | os.PathLike):
        body = formats.decompress(_read_file(Path(source)), Budget())
        named = formats.JSON if _JSON_SUFFIXES & set(Path(source).suffixes[-2:]) else formats.CSV
        media_type = next((name for name, start in _SIGNATURES.items() if start.match(body)), named)
        frame = _parse(body, media_type, draft, Budget())
    elif isinstance(source, list | tuple | Iterator) and not hasattr(source, "__arrow_c_stream__"):
        frame = _from_events([list(source)], draft)
    else:
        frame = to_frame(source, draft.names)
    if isinstance(fields, Spec):
        return fields, frame
    require_columns(draft.names, frame.columns, frame.header)
    return complete(fields, draft, frame), frame


def _read_whole(layout: Layout, frame: Frame, source: object) -> Batch:
    batch = Reader(layout).read_frame(frame)
    if isinstance(source, str | os.PathLike):
        refuse_day_numbers(layout, batch, whole_file=True)
    return batch


def _read_file(path: Path) -> bytes:
    try:
        return path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {str(path)!r}: {error.strerror}; check the path") from None


def _parse(body: bytes, media_type: str, draft: Rules, budget: Budget) -> Frame:
    if media_type not in (formats.JSON, formats.NDJSON):
        return formats.read_table(body, media_type, draft, budget)
    return _from_events(JsonDecoder().pieces(body, budget), draft)


def _from_events(pieces: Iterable[list[Any]], draft: Rules) -> Frame:
    records = Records(draft)
    columns: dict[str, list[Any]] = {name: [] for name in records.names}
    header: dict[str, None] = {}
    rows = 0
    for events in pieces:
        keys = list(dict.fromkeys(chain.from_iterable(e for e in events if isinstance(e, Mapping))))
        header |= dict.fromkeys(map(str, keys))
        check_columns(len(header))
        found = find_columns(draft.names, [str(key) for key in keys])
        renamed = {keys[at]: name for name, at in found.items() if keys[at] != name}
        part = records.from_rows(
            [_rename(event, renamed) for event in events] if renamed else events, rows + 1
        )
        for slot, column in enumerate(columns.values()):
            column.extend(map(itemgetter(slot), part))
        rows += len(part)
    names = list(header)
    found = find_columns(draft.names, names)
    require_columns(draft.needed(found), found, names)
    for group in draft.key_groups:
        for index, value in enumerate(columns[group[0]]):
            if value is ABSENT:
                records.check_keys(tuple(column[index] for column in columns.values()), index + 1)
    return Frame({name: columns[name] for name in found}, rows, names)


def _rename(event: Any, names: Mapping[Any, str]) -> Any:
    return (
        {names.get(key, key): value for key, value in event.items()} if isinstance(event, Mapping) else event
    )
