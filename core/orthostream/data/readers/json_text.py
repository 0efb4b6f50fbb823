"""JSON arrays and JSON Lines, through msgspec. The standard library takes what msgspec refuses, such as NaN."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import astuple

from orthostream.data.readers.arrays import is_blank
from orthostream.data.readers.cells import shown
from orthostream.data.readers.frames import Frame, from_event_table, from_records
from orthostream.data.readers.rules import Record, Rules
from orthostream.errors import InputError, LimitError

UNDECODED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_BLOCK_BYTES = 1 << 18  # whose objects stay in the cache
_SMALL_BYTES = 2_048
_ARRAY = re.compile(rb'\s*\[\s*(\{\s*"[^"]{0,200}")?')  # and how its first event starts
_BETWEEN = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")


def read_json_file(body: bytes, rules: Rules | None, *, whole: bool = True) -> Frame:
    """If the keys prove to be the rules' own names, the file's other keys never become objects."""
    if rules:
        with suppress(InputError, *UNDECODED):
            frame = from_records(EventDecoder(rules).blocks(body), rules.names, rules)
            if not any(map(is_blank, frame.columns.values())):
                return frame
    return from_event_table(parse_events(body), rules, whole=whole)


def parse_events(body: bytes) -> list[Any]:
    """The elements of an array, or the values that follow one another."""
    body, decoder = body.removeprefix(codecs.BOM_UTF8), msgspec.json.Decoder()
    with suppress(*UNDECODED):
        if events := decoder.decode(body) if _ARRAY.match(body) else decoder.decode_lines(body):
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
        keys = {f"field{slot}": name for slot, name in enumerate(rules.names)}
        fields: Any = [(key, float | int | bool | str | None, rules.absent(keys[key])) for key in keys]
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
        except UNDECODED:
            return None

    def blocks(self, body: bytes) -> Iterator[list[Record]]:
        """Raises one of `UNDECODED` unless every event is ordinary, and each block ends with one.

        A block of an array ends at a comma before the first event's first key, which is seldom inside an event.
        """
        array, start = _ARRAY.match(body), 0
        between = re.compile(rb",(?=\s*%s)" % re.escape(array[1] or b"{") if array else rb"\n")
        while start < len(body):
            cut = between.search(body, start + _BLOCK_BYTES)
            block = body[start : cut.start() if cut else None]
            if array:
                events = self._array.decode(b"[" * bool(start) + block + b"]" * bool(cut))
            else:
                events = self._object.decode_lines(block)
            if events:
                yield list(map(astuple, events))
            start += len(block) + 1
