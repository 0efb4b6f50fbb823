"""JSON and NDJSON: a typed decoder for ordinary bodies, and a general one that explains the rest."""

import codecs
import json
import re
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from orthostream.errors import InputError, LimitError
from orthostream.tables.limits import MAX_NESTING, Budget
from orthostream.tables.records import ABSENT

_SPACE = re.compile(r"[ \t\r\n]*")
_ARRAY = re.compile(rb"[ \t\r\n]*\[")
_SCAN_BYTES = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class TypedDecoder:
    """Decodes only the named keys, into structs, several times faster than into dicts."""

    def __init__(self, names: Sequence[str]) -> None:
        cell = float | int | bool | str | None
        keys = {f"field{slot}": name for slot, name in enumerate(names)}
        # msgspec cannot match a key that needs escaping; such a stream takes the general decoder.
        self._usable = not any(re.search(r'["\\\x00-\x1f]', name) for name in names)
        fields: Any = [(field, cell, ABSENT) for field in keys]
        event: Any = msgspec.defstruct("Event", fields, rename=keys if self._usable else None, gc=False)
        self._objects = msgspec.json.Decoder(event).decode_lines
        self._array = msgspec.json.Decoder(list[event]).decode

    def decode(self, body: bytes) -> list[Any] | None:
        """The events, or None if the body needs `parse_json`."""
        if not self._usable:
            return None
        try:
            return self._array(body) if _ARRAY.match(body) else self._objects(body) or None
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None


def check_structure(body: bytes, budget: Budget) -> None:
    """Refuse too many events or too deep a nesting before anything is built."""
    if len(body) < 2048 and (opened := body.count(b"{") + body.count(b"[")) <= MAX_NESTING:
        return budget.check_rows(opened - 1)
    return _scan(body, budget)


def _scan(body: bytes, budget: Budget) -> None:
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = containers = 0
    for start in range(0, len(body), _SCAN_BYTES):
        marks = np.frombuffer(body[start : start + _SCAN_BYTES].translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        brackets = np.flatnonzero(~is_quote)
        outside = (brackets - np.arange(len(brackets)) + quotes) % 2 == 0
        opens = marks[brackets[outside]] | 0x20 == ord("{")
        depths = depth + np.cumsum(np.where(opens, 1, -1))
        if len(depths):
            depth = int(depths[-1])
            if depths.max() > MAX_NESTING:
                raise LimitError(f"the JSON is nested over {MAX_NESTING} levels deep; send flat events")
        quotes += len(marks) - len(brackets)
        containers += int(opens.sum())
        budget.check_rows(containers - 1)


def parse_json(body: bytes) -> list[Any]:
    """The events of an array, or of a run of objects. Takes the NaN that Python programs write."""
    try:
        text = codecs.decode(body, "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"byte {error.start + 1:,} is not UTF-8; save the JSON as UTF-8") from None
    decode = json.JSONDecoder().raw_decode
    values: list[Any] = []
    end = 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decode(text, start)
        except ValueError as error:
            reason = str(error) if isinstance(error, json.JSONDecodeError) else "a number is too long"
            row = None if text[start] == "[" else len(values) + 1
            raise InputError(
                f"the JSON is malformed or cut short ({reason}); send all of it", row=row
            ) from None
        values.append(value)
        if not isinstance(value, dict | list):
            break  # no event, so reading it will be refused
    if not values:
        raise InputError("there is no JSON to read; send an object or an array of objects")
    return values[0] if len(values) == 1 and isinstance(values[0], list) else values
