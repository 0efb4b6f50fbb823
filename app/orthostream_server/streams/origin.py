"""What a stream that reads a source keeps about it."""

from typing import Any

import msgspec

from orthostream.result import Problem
from orthostream_server.store.base import Ref

SOURCE_PREFIX = "source:"  # of a source's name in the store. No stream's name has a colon.
# The input that counts users' changes to such a stream, so that a rebuild which missed one does not apply.
EDITS = "edits"


def is_source(name: str) -> bool:
    return name.startswith(SOURCE_PREFIX)


class Origin(msgspec.Struct, frozen=True):
    # What users have asked for, all of which a rebuild does again.
    source: Ref
    fields: dict[str, Any]
    allocations: list[tuple[float | None, dict[str, float]]] = []  # each change, with its event time
    until: float | None = None
    closed_at: int | None = None  # how far it had got in the source's log when it was closed
    # What the stream was last built from. `build` names the input that has its position in the source's log.
    build: str = ""
    recipe: str = ""
    exact: int = 0  # the position up to which it had hindsight, and every removal
    late: int = 0  # the events that it had lost as late by then
    # What has happened since.
    stale: bool = False
    frozen: bool = False  # some of its events have expired, so it cannot be built again
    rebuilding: float | None = 0
    problems: list[Problem] = []

    @property
    def awaits_hindsight(self) -> bool:
        return self.stale and not self.frozen and self.closed_at is None

    def changed(self, changes: dict[str, Any]) -> "Origin":
        return msgspec.convert(msgspec.to_builtins(self) | changes, Origin)
