"""JSON arrays and JSON Lines, through msgspec. The standard library takes what msgspec refuses, such as NaN."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import astuple

from orthostream.data.readers.arrays import is_blank
from orthostream.data.readers.cells import shown
from orthostream.data.readers.events import from_dicts, from_records
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.rules import Record, Rules
from orthostream.errors import InputError, LimitError

UNDECODED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_BLOCK_BYTES = 1 << 18  # whose objects stay in the cache, and keep no other thread waiting for long
_ARRAY = re.compile(rb'\s*\[\s*(\{\s*"[^"]{0,200}")?')  # and how its first event starts
_BETWEEN = re.compile(r"[ \t\r\n]*(,?)[ \t\r\n]*")


def event_decoder(rules: Rules) -> Any:
    """It makes structs of only the keys that the rules name, which is several times faster than making dicts."""
    keys = {f"field{slot}": name for slot, name in enumerate(rules.names)}
    fields: Any = [(key, float | int | bool | str | None, rules.absent[name]) for key, name in keys.items()]
    try:
        return msgspec.json.Decoder(msgspec.defstruct("TypedEvent", fields, rename=keys, gc=False))
    except ValueError:  # msgspec cannot match a name with a quote in it, so this one refuses every event
        return msgspec.json.Decoder(msgspec.UnsetType)


def record_blocks(body: bytes, decoder: Any) -> Iterator[list[Record]]:
    """Raises one of `UNDECODED` unless every event is ordinary, and each block ends with one.

    A block is cut at a line break, or in an array, at a comma before the key that the first event starts with.
    """
    array, start = _ARRAY.match(body), 0
    between = re.compile(rb",(?=\s*%s)" % re.escape(array[1] or b"{") if array else rb"\n(?=\{)")
    while start < len(body):
        cut = between.search(body, start + _BLOCK_BYTES)
        block = memoryview(body)[start : cut.start() if cut else None]
        bracketed = b"".join((b"[" if start else b"", block, b"]" if cut else b"")) if array else block
        if events := _decoded(bracketed, decoder.type):
            yield list(map(astuple, events))
        start += len(block) + 1


def read_json_file(body: bytes, rules: Rules | None, *, whole: bool = True) -> Frame:
    """If the keys prove to be the rules' own names, the file's other keys never become objects."""
    if rules:
        with suppress(InputError, *UNDECODED):
            frame = from_records(record_blocks(body, event_decoder(rules)), rules.names, rules)
            if not any(map(is_blank, frame.columns.values())):
                return frame
    return from_dicts(parse_events(body), rules, whole=whole)


def _decoded(body: bytes | memoryview, kind: Any) -> list[Any]:
    """The elements of an array, or the values that follow one another."""
    if _ARRAY.match(body):
        return msgspec.json.decode(body, type=list[kind])
    return msgspec.json.Decoder(kind).decode_lines(body)


def parse_events(body: bytes) -> list[Any]:
    with suppress(*UNDECODED):
        if events := _decoded(body, Any):
            return events
    return parse_leniently(body)


def parse_leniently(body: bytes, constant: Callable[[str], object] = float) -> list[Any]:
    """Event by event, so that a fault has a row. `constant` reads NaN and the infinities."""
    events: list[Any] = []
    decode = json.JSONDecoder(parse_constant=constant).raw_decode
    try:
        if not (text := body.decode("utf-8-sig").strip()):
            raise json.JSONDecodeError("There is no object or array", text, 0)
        closing, comma = "]" if text.startswith("[") else "", ""
        at = len(closing)
        while (gap := _BETWEEN.match(text, at)) and (gap[1] or text[gap.end() : gap.end() + 1] != closing):
            if gap[1] != comma:
                raise json.JSONDecodeError("A comma or bracket is missing or out of place", text, at)
            event, at = decode(text, gap.end())
            events.append(event)
            if not isinstance(event, dict):
                return events  # reading this one will refuse the body
            comma = "," * len(closing)
        if text[at:].lstrip() != closing:
            raise json.JSONDecodeError("Text follows the end", text, at)
        return events
    except json.JSONDecodeError as error:
        reason = f"{error.msg}, near {shown(text[max(0, error.pos - 14) : error.pos + 14])}"
        message = f"the JSON is malformed or cut short ({reason}); correct it, or send all of it"
    except UnicodeDecodeError:
        raise InputError("the JSON is not UTF-8 text; save it as UTF-8") from None
    except ValueError:
        message = "a number in the JSON is too long; correct it"
    except RecursionError:
        raise LimitError("the JSON is nested too deeply; send flat events") from None
    raise InputError(message, row=len(events) + 1)
