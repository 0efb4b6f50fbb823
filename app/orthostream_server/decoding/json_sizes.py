"""How many objects JSON holds and how deeply they nest, without building any."""

import numpy as np

from orthostream.errors import LimitError
from orthostream_server.decoding.budget import MAX_NESTING, Budget

_PIECE_BYTES = 1 << 18
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def count_openers(body: bytes) -> int:
    """At least the number of objects and arrays. Far cheaper than telling brackets from text."""
    codes = np.frombuffer(body, np.uint8)
    parts = (codes[start : start + _PIECE_BYTES] for start in range(0, len(codes), _PIECE_BYTES))
    return sum(int(np.count_nonzero(part | 0x20 == ord("{"))) for part in parts)  # "[" | 0x20 is "{"


def check_structure(body: bytes, budget: Budget) -> None:
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    depth = quotes = containers = 0
    for start in range(0, len(body), _PIECE_BYTES):
        marks = np.frombuffer(body[start : start + _PIECE_BYTES].translate(None, _NOT_STRUCTURE), np.uint8)
        brackets = np.flatnonzero(marks != ord('"'))
        outside_text = (quotes + brackets - np.arange(len(brackets))) & 1 == 0
        opens = marks[brackets[outside_text]] | 0x20 == ord("{")
        if np.cumsum(2 * opens.astype(np.int32) - 1).max(initial=0) + depth > MAX_NESTING:
            raise LimitError(f"the JSON is nested over {MAX_NESTING} levels deep; send flat events")
        depth += 2 * int(opens.sum()) - len(opens)
        quotes += len(marks) - len(brackets)
        containers += int(opens.sum())
        budget.check_rows(containers - 1)
