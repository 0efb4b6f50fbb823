"""The answers that belong to HTTP alone. The rest are the library's."""

from typing import Any

from msgspec import Struct

from orthostream.result import Effect, Prediction, Problem, Verdict
from orthostream.sources.survey import Unusable
from orthostream_server.streams.positions import Position
from orthostream_server.uploads.parts import KnownPart


class Accepted(Struct):
    """The events are durable. The other fields describe the stream just after them."""

    accepted: int
    n: int
    pending: int
    theta: list[float | None]


class AcceptedFile(Struct):
    """`accepted` of the file's `rows` were new, and are durable."""

    accepted: int
    rows: int


class FileParts(Struct):
    parts: list[KnownPart]


class StreamInfo(Struct):
    """Times are in seconds. `worker_lag` is how long a due refit has waited.

    During a rebuild, `old_spec` is the spec of the result that is still served.
    """

    name: str
    spec: dict[str, Any]
    created: float
    event_rate: float
    last_event_age: float | None
    worker_lag: float
    last_event: float | None
    archived: bool
    old_spec: dict[str, Any] | None


class StreamLine(Struct):
    """`status` is the result's and `standing` its headline's, or else both are "broken", "stalled" or "unavailable".

    `attention` says why someone should look at the stream now, if they should.
    """

    name: str
    model: str | None
    status: str
    n: int | None
    pending: int | None
    leading: Effect | None
    verdict: Verdict | None
    event_rate: float
    last_event_age: float | None
    standing: str
    attention: str | None
    leading_title: str | None
    closed: bool
    archived: bool


class StreamList(Struct):
    streams: list[StreamLine]


class Kept(Struct):
    """The events are durable. `batch` takes them back."""

    accepted: int
    batch: str


class KeptFile(Struct):
    """`accepted` of the file's `rows` were new. It is `edited` if others differ from what the source keeps.

    Of the new ones, `alike` are the same as earlier events, and were taken as a user's doing a thing twice.
    """

    accepted: int
    rows: int
    batch: str
    edited: bool
    alike: int


class ArchiveInfo(Struct):
    """`since` is when the oldest of its events arrived."""

    files: int
    events: int
    bytes: int
    since: float | None


class SourceInfo(Struct):
    """The counts are of the events that are kept; `current` says whether they hold every one acknowledged.

    `experiments` counts exposures by arm, and `expired` lists those that have lost one to the retention.
    `removals` is how many erasures and retractions the archive still awaits.
    """

    name: str
    spec: dict[str, Any]
    created: float
    streams: list[str]
    current: bool
    events: int
    duplicates: int
    event_names: dict[str, int]
    experiments: dict[str, dict[str, int]]
    fields: list[str]
    unusable: dict[str, Unusable]
    problems: list[Problem]
    expired: list[str]
    removals: int
    archive: ArchiveInfo


class SourceList(Struct):
    sources: list[SourceInfo]


class SourcePositions(Struct):
    positions: dict[str, Position]
    fields: dict[str, Any]  # the part of the spec that a sender needs to recognise a file's events
    named: dict[str, list[str]]  # and to read a flat file: the fields that the spec names


class Predictions(Struct):
    predictions: list[Prediction]


class Limits(Struct):
    max_body_bytes: int


class Health(Struct):
    status: str
    warnings: list[str]
