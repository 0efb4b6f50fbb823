"""How far a stream has got in each of its inputs: a file, a source's log, a Kafka partition.

A commit may name the span of an input that it covers, and then applies only if the span starts where the
stream has got to. That is judged when the log is folded, so every process agrees, and a position is saved,
exported, restored and lost together with the events that it stands for.
"""

from collections.abc import Mapping, Sequence

import msgspec


class Span(msgspec.Struct, frozen=True, array_like=True):
    """From `start` up to `end`, in whatever the input counts. A new input is at 0."""

    input: str
    start: int
    end: int
    note: bytes | None = None  # kept with the position, in place of the one before


class Position(msgspec.Struct, frozen=True, array_like=True):
    at: int = 0
    note: bytes = b""


Positions = Mapping[
    str, Position
]  # in order of first use. Never changed in place, so any thread may read one
_START = Position()


def reached(positions: Positions, input_: str) -> int:
    return positions.get(input_, _START).at


def has_covered(positions: Positions, span: Span) -> bool:
    """Whether this span was the last to apply. Its note tells it from another sender's of the same extent."""
    position = positions.get(span.input, _START)
    return position.at == span.end and span.note in (None, position.note)


def advanced(positions: Positions, spans: Sequence[Span]) -> Positions | None:
    """The positions after all the spans, or None if any of them starts in another place."""
    moved = dict(positions)
    for span in spans:
        before = moved.get(span.input, _START)
        if span.start != before.at:
            return None
        moved[span.input] = Position(span.end, before.note if span.note is None else span.note)
    return moved
