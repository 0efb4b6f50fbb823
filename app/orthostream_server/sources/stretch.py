"""Consecutive entries of a source's log, whose events are decoded together and once."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orthostream.data.layout import Batch
from orthostream.result import Problem
from orthostream.sources import fields, lines
from orthostream.sources.problems import stream_problems
from orthostream.sources.projection import Projector
from orthostream.spec.filters import BATCH, JSON, OWN_COLUMNS, POSITION, RECEIVED
from orthostream_server.sources.log import Arrival
from orthostream_server.sources.state import Posted
from orthostream_server.streams.positions import Span

_STRETCH_BYTES = 16 * 2**20
_CODEC = "zstd"


def posted(batch: str, text: bytes, count: int, spans: list[Span]) -> Posted:
    text += b"\n" if count else b""
    return Posted(batch, count, len(text), pa.compress(text, _CODEC, asbytes=True), spans)


class Portion(NamedTuple):
    """What a stretch brings one stream."""

    rows: list[Batch]
    stale: bool
    time: float | None
    problems: list[Problem]


class Stretch:
    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        self.end, self.state = arrivals[-1].end, arrivals[-1].state
        self._posts = [(arrival, post) for arrival in arrivals for post in arrival.posts if post.count]
        self.events = sum(post.count for _, post in self._posts)
        self.size = sum(post.size for _, post in self._posts)
        self.time = self._posts[0][0].time if self._posts else None
        self.field_names: list[str] = []  # known once it has been decoded
        self._columns: Any = None

    def project(self, projection: Projector) -> dict[str, Portion]:
        """Add it to a projection. It blocks, so call it in a thread."""
        if self.events:
            projection.add(self.table(projection.paths, projection.source.event))
            projection.survey.note_fields(self.field_names)
        portions, times = {}, projection.times()
        for name, cohort in projection.cohorts.items():
            rows = list(cohort.rows()) if self.events else []
            portions[name] = Portion(rows, cohort.stale, times[name], stream_problems(projection, cohort))
        return portions

    def table(self, paths: Sequence[str], event: str, whole: bool = False) -> Any:
        """The events, with a column for each path. `event` is the one that holds their names."""
        if self._columns is None:
            counts = [post.count for _, post in self._posts]
            batches = pa.array([post.batch for _, post in self._posts])
            own = {
                RECEIVED: np.repeat([arrival.time for arrival, _ in self._posts], counts),
                POSITION: np.repeat([arrival.end.position for arrival, _ in self._posts], counts),
                BATCH: batches.take(np.repeat(np.arange(len(counts)), counts)),
            }
            self._columns = pa.table(own)
        table = self._columns
        if whole or not set(paths) <= set(table.schema.names):
            text = b"".join(pa.decompress(post.lines, post.size, _CODEC) for _, post in self._posts)
            table = fields.with_fields(table.append_column(JSON, lines.as_column(text)), paths)
            self.field_names = self.field_names or list(
                dict.fromkeys(fields.field_names(table, table[event]))
            )
            self._columns = table.drop_columns(JSON)
        return table.select([*(OWN_COLUMNS if whole else (RECEIVED, POSITION)), *paths])


def stretches(arrivals: Sequence[Arrival], cuts: Collection[int]) -> Iterator[Stretch]:
    """None runs past one of the positions in `cuts`."""
    start = size = 0
    for stop, arrival in enumerate(arrivals, 1):
        size += sum(post.size for post in arrival.posts)
        if size >= _STRETCH_BYTES or arrival.end.position in cuts or stop == len(arrivals):
            yield Stretch(arrivals[start:stop])
            start, size = stop, 0
