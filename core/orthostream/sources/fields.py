"""The fields that specs name, taken out of nested events as flat columns of text.

Text holds a value of any type, so one odd event never changes how the others are read.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers.cells import EXACT_INTEGERS
from orthostream.spec.filters import JSON, MAX_DEPTH, NUMBER, OWN_COLUMNS, check_path

_DECODED_ROWS = 4_096  # at once, so that their objects stay in the processor's cache
_SAMPLED_ROWS, _SAMPLED_NAMES = 100, 500
_MOST_FIELDS = 200
_ANY = msgspec.json.Decoder(float_hook=float)
_NULL = type(None)
_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_(), float: pa.float64()}


def with_fields(events: Any, paths: Iterable[str]) -> Any:
    """A table that has a `_json` column, with a column added for each path that it lacks."""
    if missing := tuple(path for path in paths if path not in events.schema.names):
        for path, column in zip(missing, _from_json(events[JSON], missing), strict=True):
            events = events.append_column(path, column)
    return events


def with_fields_of(events: Any, paths: Iterable[str], wanted: Any) -> Any:
    """The same, decoding only the `wanted` rows. The new columns are empty in the others."""
    missing = tuple(path for path in paths if path not in events.schema.names)
    places = pa.array(np.cumsum(wanted) - 1, mask=~wanted)
    for path, column in zip(missing, _from_json(events[JSON].filter(wanted), missing), strict=True):
        events = events.append_column(path, column.take(places))
    return events


def strings(texts: Any, paths: Iterable[str]) -> dict[str, Any]:
    """From JSON, only the values that are in quotes."""

    def column(values: list[Any]) -> Any:
        return pa.array([value if type(value) is str else None for value in values], pa.string())

    paths = tuple(paths)
    return dict(zip(paths, _from_json(texts, paths, column), strict=True))


def select(table: Any, paths: Sequence[str]) -> Any:
    """The same columns from a user's table, whose own may be flat, nested or JSON text."""
    columns = {path: as_text(table[path]) for path in paths if path in table.schema.names}
    for name in table.schema.names:
        inner = {path: path[len(name) + 1 :] for path in paths if path.startswith(name + ".")}
        if not inner:
            continue
        column = table[name].combine_chunks()
        if pa.types.is_struct(column.type):
            nested = pa.table(column.flatten(), [field.name for field in column.type])
            found = select(nested, list(inner.values())).columns
        else:
            found = _from_json(as_text(column), tuple(inner.values()))
        for path, values in zip(inner, found, strict=True):
            columns[path] = pc.coalesce(columns[path], values) if path in columns else values
    return pa.table({path: columns.get(path, pa.nulls(len(table), pa.string())) for path in paths})


def as_text(column: Any) -> Any:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.cast(kind.value_type))
    if pa.types.is_floating(kind):
        column = pc.if_else(pc.is_nan(column), None, column.cast(pa.float64()))
        # An id must not be written with an exponent.
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), float(EXACT_INTEGERS)))
        integers = pc.if_else(whole, column, None).cast(pa.int64())
        return pc.coalesce(integers.cast(pa.string()), column.cast(pa.string()))
    if not (pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)):
        with suppress(pa.ArrowException):
            return column.cast(pa.string())
    return _column(column.to_pylist(maps_as_pydicts="lossy"))


def text_of(value: Any) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float) and (value.is_integer() or not math.isfinite(value)):
        return str(int(value) if abs(value) < EXACT_INTEGERS else value)
    try:
        return msgspec.json.encode(value, enc_hook=str).decode().strip('"')
    except RecursionError:
        return "{...}"


def _column(values: list[Any]) -> Any:
    kinds = set(map(type, values)) - {_NULL}
    kinds = {float} if kinds == {int, float} else kinds
    if not kinds:
        return pa.nulls(len(values), pa.string())
    if len(kinds) == 1 and (kind := _TYPES.get(kinds.pop())):
        with suppress(OverflowError, pa.ArrowInvalid):
            return as_text(pa.array(values, kind))
    return pa.array(list(map(text_of, values)), pa.string())


class _Shape:
    """A type that decodes only the given paths of an object. Each may be nested, or one key with dots."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        inner: dict[str, list[str]] = {}
        for path in paths:
            if "." in path:
                head, _, rest = path.partition(".")
                inner.setdefault(head, []).append(rest)
        # An object that is also wanted whole is decoded whole.
        self.shapes = {head: _Shape(rests) for head, rests in inner.items()}
        self.slots = {key: f"f{at}" for at, key in enumerate(dict.fromkeys([*paths, *inner]))}
        kinds = {
            key: Any if key in paths else self.shapes[key].type | str | list | float | bool | None
            for key in self.slots
        }
        self.type: Any = msgspec.defstruct(
            "Shape",
            [(slot, kinds[key], None) for key, slot in self.slots.items()],
            rename={slot: key for key, slot in self.slots.items()},
            gc=False,
        )
        self.decoder = msgspec.json.Decoder(self.type, float_hook=float)

    def values(self, objects: list[Any]) -> dict[str, list[Any] | None]:
        """By path; None where no object has it."""
        found: dict[str, list[Any] | None] = {}
        if set(map(type, objects)) != {self.type}:
            empty = self.type()
            objects = [
                o if type(o) is self.type else empty if o is None else self.coerced(o) for o in objects
            ]
        for key, slot in self.slots.items():
            column = list(map(attrgetter(slot), objects))
            found[key] = column if any(column) or column.count(None) < len(column) else None
        for head, shape in self.shapes.items():
            for rest, nested in shape.values(heads).items() if (heads := found[head]) else []:
                flat = found[f"{head}.{rest}"]
                if flat and nested:
                    nested = [
                        one if other is None else other for one, other in zip(nested, flat, strict=True)
                    ]
                found[f"{head}.{rest}"] = nested or flat
        return {path: found[path] for path in self.paths}

    def coerced(self, value: Any) -> Any:
        fields = _as_object(value)
        return self.type(*map(fields.get, self.slots))


def _as_object(value: Any) -> dict[Any, Any]:
    """PostHog exports an object as JSON text, and Google Analytics as a list of keys with typed values."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        with suppress(msgspec.DecodeError, RecursionError):
            value = _ANY.decode(value)
    if isinstance(value, list):
        pairs = (pair for pair in value if isinstance(pair, dict) and isinstance(pair.get("key"), str))
        return {pair["key"]: _untyped(pair.get("value")) for pair in pairs}
    return value if isinstance(value, dict) else {}


def _untyped(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return next((item for key, item in value.items() if key.endswith("_value") and item is not None), None)


_shape = lru_cache(64)(_Shape)


def _from_json(texts: Any, paths: tuple[str, ...], column: Callable[[list[Any]], Any] = _column) -> list[Any]:
    shape = _shape(paths)
    parts: dict[str, list[Any]] = {path: [] for path in paths}
    for chunk in texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]:
        for start in range(0, len(chunk), _DECODED_ROWS):
            objects = _decoded(chunk[start : start + _DECODED_ROWS].cast(pa.large_string()), shape)
            for path, values in shape.values(objects).items():
                parts[path].append(column(values) if values else pa.nulls(len(objects), pa.string()))
    return [pa.chunked_array(parts[path], pa.string()).combine_chunks() for path in paths]


def _decoded(texts: Any, shape: _Shape) -> list[Any]:
    _, offsets, data = texts.buffers()
    first, last = np.frombuffer(offsets, np.int64)[[texts.offset, texts.offset + len(texts)]]
    with suppress(msgspec.DecodeError, RecursionError):
        if not texts.null_count and len(objects := shape.decoder.decode_lines(data[first:last])) == len(
            texts
        ):
            return objects
    return texts.to_pylist()  # which the shape then reads one by one


def field_names(events: Any, names: Any) -> Iterator[str]:
    """The dotted names in either kind of table, as seen in the first event of each name and a few others."""
    firsts = np.unique(names.combine_chunks().dictionary_encode().indices.fill_null(-1), return_index=True)[1]
    spread = np.arange(0, len(events), max(len(events) // _SAMPLED_ROWS, _SAMPLED_ROWS))
    rows = np.union1d(firsts[:_SAMPLED_NAMES], spread)
    if JSON in events.schema.names:
        texts = events[JSON]  # `take` would first copy its chunks into one
        samples = [_as_object(texts[row].as_py()) for row in rows.tolist()]
    else:
        samples = events.take(rows).to_pylist(maps_as_pydicts="lossy")
    for event in samples:
        yield from (
            name for name in _names(event, "") if not (name in OWN_COLUMNS or name.startswith(NUMBER))
        )


def usable_paths(names: Iterable[str]) -> list[str]:
    """Those that a spec could name, up to a limit."""
    paths = set()
    for name in names:
        with suppress(ValueError):
            paths.add(check_path(name))
    return sorted(paths)[:_MOST_FIELDS]


def _names(event: dict[Any, Any], prefix: str) -> Iterator[str]:
    for key, value in event.items():
        if (inner := _as_object(value)) and prefix.count(".") < MAX_DEPTH:
            yield from _names(inner, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}"
