"""JSON arrays and JSON Lines, through msgspec. The standard library takes what msgspec refuses, such as NaN."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import astuple

from orthostream.data.readers.arrays import is_blank
from orthostream.data.readers.cells import shown
from orthostream.data.readers.frames import (
    BLOCK_ROWS,
    Frame,
    Record,
    from_events,
    from_records,
    from_sparse_events,
)
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError, LimitError

_BLOCK_BYTES = 1 << 18  # of lines
_SMALL_BYTES = 2_048
_ARRAY = re.compile(rb"\s*\[")
_BETWEEN = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")
_UNDECODED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def read_json_file(body: bytes, rules: Rules | None, *, whole: bool = True) -> Frame:
    """If the keys prove to be the rules' own names, the file's other keys never become objects."""
    if rules:
        with suppress(InputError, *_UNDECODED):
            frame = from_records(EventDecoder(rules).blocks(body), rules.names, rules)
            if not any(map(is_blank, frame.columns.values())):
                return frame
    events = parse_events(body)
    return (
        from_sparse_events(events, rules) if rules and not whole else from_events(events, rules, whole=True)
    )


def parse_events(body: bytes) -> list[Any]:
    """The elements of an array, or the values that follow one another."""
    body = body.removeprefix(codecs.BOM_UTF8)
    with suppress(*_UNDECODED):
        if (
            events := msgspec.json.decode(body)
            if _ARRAY.match(body)
            else msgspec.json.Decoder().decode_lines(body)
        ):
            return events
    try:
        return _parse_leniently(body.decode().strip())
    except UnicodeDecodeError:
        raise InputError("the JSON is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise LimitError("the JSON is nested too deeply; send flat events") from None


def _parse_leniently(text: str) -> list[Any]:
    """Knows the row of whatever it cannot take."""
    if not text:
        raise InputError("there is no JSON to read; send an object or an array of objects")
    decode, is_array = json.JSONDecoder().raw_decode, text[0] == "["
    events: list[Any] = []
    at = int(is_array)
    try:
        while (gap := _BETWEEN.match(text, at)) and text[gap.end() : gap.end() + 2] != "]" * is_array:
            if bool(gap[1]) != (is_array and bool(events)):
                raise json.JSONDecodeError("A comma or bracket is missing or out of place", text, at)
            event, at = decode(text, gap.end())
            events.append(event)
            if not isinstance(event, dict):
                break  # reading this one will refuse the body
    except ValueError as error:
        reason = "a number is too long"
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg}, near {shown(text[max(0, error.pos - 14) : error.pos + 14])}"
        message = f"the JSON is malformed or cut short ({reason}); correct it, or send all of it"
        raise InputError(message, row=len(events) + 1) from None
    return events


class EventDecoder:
    """Decodes only the keys that the rules name, which is several times faster than making dicts."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        keys = {f"field{slot}": name for slot, name in enumerate(rules.names)}
        fields: Any = [
            (field, float | int | bool | str | None, rules.absent(name)) for field, name in keys.items()
        ]
        event: Any = msgspec.UnsetType  # which nothing decodes as, for names that msgspec cannot match
        if not any(re.search(r'["\\\x00-\x1f]', name) for name in rules.names):
            event = msgspec.defstruct("TypedEvent", fields, rename=keys, gc=False)
        self._object, self._array = msgspec.json.Decoder(event), msgspec.json.Decoder(list[event])

    def single(self, body: bytes) -> Record | None:
        """The event of a body that is one small, flat and ordinary object."""
        if len(body) > _SMALL_BYTES or body.rfind(b"{") or body.find(b"[") >= 0:
            return None
        try:
            return astuple(self._object.decode(body))
        except _UNDECODED:
            return None

    def blocks(self, body: bytes) -> Iterator[list[Record]]:
        """Raises one of msgspec's errors unless every event is ordinary."""
        if _ARRAY.match(body):
            events = self._array.decode(body)
            events.reverse()  # so that each is freed as it is taken
            while events:
                yield list(map(astuple, events[: -BLOCK_ROWS - 1 : -1]))
                del events[-BLOCK_ROWS:]
            return
        lines = io.BytesIO(body)
        while block := lines.read(_BLOCK_BYTES) + lines.readline():
            if events := self._object.decode_lines(block):
                yield list(map(astuple, events))

    def few(self, body: bytes, most: int) -> list[Record]:
        """The events of a body that has no more than `most`, all ordinary; else none."""
        with suppress(*_UNDECODED):
            if len(body) <= most * _SMALL_BYTES and body.count(b"{") <= most:
                return [record for block in self.blocks(body) for record in block]
        return []

    def frame(self, body: bytes) -> Frame:
        with suppress(*_UNDECODED):
            if (frame := from_records(self.blocks(body), self._rules.names, self._rules)).rows:
                return frame
        return from_events(parse_events(body), self._rules, whole=False)
