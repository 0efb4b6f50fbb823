"""JSON and NDJSON, a piece at a time: a typed decoder for ordinary events, and a general one for the rest."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from orthostream.data.readers.cells import shown
from orthostream.data.readers.limits import MAX_NESTING, Budget
from orthostream.data.readers.records import ABSENT
from orthostream.errors import InputError, LimitError

_PIECE_BYTES = 1 << 18  # the objects made from a piece stay in the cache, and are freed before the next
_SMALL_BYTES = 2_048
_ARRAY = re.compile(rb"[ \t\r\n]*\[")
_BETWEEN_ELEMENTS = re.compile(rb"\}\s*(,)\s*\{")
_BETWEEN_LINES = re.compile(rb"\}\s*(\s)\{")
_SPACE = re.compile(r"[ \t\r\n]*")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_TOO_DEEP = f"the JSON is nested over {MAX_NESTING} levels deep; send flat events"


class Event(msgspec.Struct, gc=False):
    """The base of typed events. Their fields are the decoder's names, in order."""


class JsonDecoder:
    """Gives dicts or, several times faster, an `Event` of only the given `names` wherever it can."""

    def __init__(self, names: Sequence[str] = ()) -> None:
        event: Any = dict[str, Any]
        if names and not any(re.search(r'["\\\x00-\x1f]', name) for name in names):  # as msgspec requires
            keys = {f"field{slot}": name for slot, name in enumerate(names)}
            fields: Any = [(field, float | int | bool | str | None, ABSENT) for field in keys]
            event = msgspec.defstruct("TypedEvent", fields, bases=(Event,), rename=keys)
        self._object = msgspec.json.Decoder(event).decode
        self._lines = msgspec.json.Decoder(event).decode_lines
        self._array = msgspec.json.Decoder(list[event]).decode

    def single(self, body: bytes) -> Event | None:
        """The event of a body that is one small, flat and ordinary object."""
        if len(body) > _SMALL_BYTES or body.rfind(b"{") or body.find(b"[") >= 0:
            return None
        try:
            event = self._object(body)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        return event if isinstance(event, Event) else None

    def pieces(self, body: bytes, budget: Budget) -> Iterator[list[Any]]:
        """Runs of the events of an array, or of a sequence of objects."""
        body = body.removeprefix(codecs.BOM_UTF8)
        if len(body) > budget.rows and _count_openers(body) > budget.rows:
            _check_structure(body, budget)
        is_array = bool(_ARRAY.match(body))
        between = _BETWEEN_ELEMENTS if is_array else _BETWEEN_LINES
        start, size, first_row = 0, _PIECE_BYTES, 1
        while True:
            # A guess at where an event ends. The piece only decodes if the guess is right.
            cut = between.search(body, start + size)
            stop = cut.start(1) if cut else len(body)
            piece = body[start:stop]
            if is_array:
                piece = b"".join((b"[" if start else b"", piece, b"]" if cut else b""))
            try:
                events = self._decode(piece, is_array, first_row)
            except LimitError:
                raise
            except InputError:
                if cut is None:
                    raise
                size = len(body)
                continue
            yield events
            if cut is None:
                return
            start, first_row = stop + 1, first_row + len(events)

    def _decode(self, piece: bytes, is_array: bool, first_row: int) -> list[Any]:
        try:
            try:
                events = self._array(piece) if is_array else self._lines(piece)
            except (msgspec.DecodeError, UnicodeDecodeError):
                events = []
            if _count_openers(piece) - len(events) >= MAX_NESTING:
                _check_structure(piece, Budget())
            return events or _parse_leniently(piece, is_array, first_row)
        except RecursionError:
            raise LimitError(_TOO_DEEP) from None


def _count_openers(body: bytes) -> int:
    """At least the number of objects and arrays. Far cheaper than telling brackets from text."""
    codes = np.frombuffer(body, np.uint8)
    parts = (codes[start : start + _PIECE_BYTES] for start in range(0, len(codes), _PIECE_BYTES))
    return sum(int(np.count_nonzero(part | 0x20 == ord("{"))) for part in parts)  # "[" | 0x20 is "{"


def _check_structure(body: bytes, budget: Budget) -> None:
    """Refuse too many objects or too deep a nesting, without building any."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = containers = 0
    for start in range(0, len(body), _PIECE_BYTES):
        marks = np.frombuffer(body[start : start + _PIECE_BYTES].translate(None, _NOT_STRUCTURE), np.uint8)
        brackets = np.flatnonzero(marks != ord('"'))
        outside_text = (quotes + brackets - np.arange(len(brackets))) & 1 == 0
        opens = marks[brackets[outside_text]] | 0x20 == ord("{")
        if np.cumsum(2 * opens.astype(np.int32) - 1).max(initial=0) + depth > MAX_NESTING:
            raise LimitError(_TOO_DEEP)
        depth += 2 * int(opens.sum()) - len(opens)
        quotes += len(marks) - len(brackets)
        containers += int(opens.sum())
        budget.check_rows(containers - 1)


def _parse_leniently(piece: bytes, is_array: bool, first_row: int) -> list[Any]:
    """Takes the NaN that Python programs write, and knows the row of whatever it cannot take."""
    try:
        text = piece.decode()
    except UnicodeDecodeError:
        raise InputError("the JSON is not UTF-8 text; save it as UTF-8") from None

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decode = json.JSONDecoder().raw_decode
    events: list[Any] = []
    at = skip_space(skip_space(0) + is_array)
    if not is_array and at == len(text):
        raise InputError("there is no JSON to read; send an object or an array of objects")
    try:
        while not (text.startswith("]", at) if is_array else at == len(text)):
            if is_array and events:
                if not text.startswith(",", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                at = skip_space(at + 1)
            event, at = decode(text, at)
            at = skip_space(at)
            events.append(event)
            if not isinstance(event, dict):
                return events  # reading this one will refuse the body
        if is_array and skip_space(at + 1) < len(text):
            raise json.JSONDecodeError("Text follows the array", text, at + 1)
    except ValueError as error:
        reason = "a number is too long"
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg}, near {shown(text[max(0, error.pos - 14) : error.pos + 14])}"
        message = f"the JSON is malformed or cut short ({reason}); correct it, or send all of it"
        raise InputError(message, row=first_row + len(events)) from None
    return events
