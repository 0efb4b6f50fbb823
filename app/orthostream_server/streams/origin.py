"""What a stream that reads a source keeps about it."""

from typing import Any

import msgspec

from orthostream.result import Problem
from orthostream_server.store.base import Ref

SOURCE_PREFIX = "source:"  # of a source's name in the store. No stream's name has a colon.
# The input that counts such a stream's changes and rebuilds, so that none applies if it has missed another.
EDITS = "edits"


def is_source(name: str) -> bool:
    return name.startswith(SOURCE_PREFIX)


class Origin(msgspec.Struct, frozen=True):
    # What users have asked for, all of which a rebuild does again.
    source: Ref
    fields: dict[str, Any]
    spec: dict[str, Any]  # the same in full, as it is shown
    allocations: list[tuple[float | None, dict[str, float]]] = []  # each change, with its event time
    until: float | None = None
    closed_at: int | None = None  # how far it had got in the source's log when it was closed
    ending: list[Problem] = []  # what showed where its log ends. A rebuild sees nothing past `until`.
    # What the stream was last built from. `build` names the input that has its position in the source's log.
    build: str = ""
    recipe: str = ""
    exact: int = 0  # the position up to which it had hindsight, and every removal
    late: int = 0  # the events that it had lost as late by then
    # What has happened since.
    time: float | None = None  # the source's, which ends windows even if the stream's own users fall silent
    stale: bool = False
    frozen: bool = False  # some of its events have expired, so it cannot be built again
    rebuilding: float | None = 0
    problems: list[Problem] = []

    @property
    def awaits_hindsight(self) -> bool:
        return self.stale and not self.frozen

    @property
    def reported_problems(self) -> list[Problem]:
        if self.rebuilding is None:
            return [*self.problems, *self.ending]
        doing = (
            "rebuilt. Until then this is its old result" if self.build else "built from its source's events"
        )
        return [Problem("rebuilding", f"This stream is being {doing}."), *self.problems, *self.ending]

    def changed(self, changes: dict[str, Any]) -> "Origin":
        return msgspec.convert(msgspec.to_builtins(self) | changes, Origin)
