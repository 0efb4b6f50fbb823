"""What a source's worker leaves in the store for the API to read."""

import asyncio
import time
from typing import Any, TypeVar

import msgspec

from orthostream.result import Problem
from orthostream.sources.problems import source_problems
from orthostream.sources.projection import Projector
from orthostream.sources.survey import Unusable
from orthostream_server.store.base import Ref, Store


class Fed(msgspec.Struct):
    """Each stream has its rows of the log up to `position`, or is marked as rebuilding."""

    position: int = 0
    latest: float | None = None  # the time of the latest event
    end: float | None = None  # the default `until`


class Seen(msgspec.Struct):
    """The kept events up to `position`."""

    position: int = 0
    events: int = 0
    duplicates: int = 0
    event_names: dict[str, int] = {}
    experiments: dict[str, dict[str, int]] = {}
    fields: list[str] = []
    unusable: dict[str, Unusable] = {}
    problems: list[Problem] = []

    @classmethod
    def of(cls, projection: Projector, position: int) -> "Seen":
        survey = projection.survey
        names: tuple[Any, Any, Any] = (
            dict(survey.names.most_common()),
            dict(sorted(survey.experiments.items())),
            sorted(survey.fields),
        )
        return cls(
            position, survey.events, survey.duplicates, *names, survey.unusable, source_problems(projection)
        )


Note = TypeVar("Note", Fed, Seen)


async def write_note(store: Store, ref: Ref, holder: str, note: Fed | Seen) -> None:
    await store.set_note(ref, holder, type(note).__name__.lower(), msgspec.json.encode(note))


async def read_note(store: Store, ref: Ref, kind: type[Note], position: int = 0, seconds: float = 0) -> Note:
    """The note once it has reached `position`, or as it is when the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        note = msgspec.json.decode(await store.note(ref, kind.__name__.lower()) or b"{}", type=kind)
        if note.position >= position or time.monotonic() >= deadline:
            return note
        await asyncio.sleep(0.02)
