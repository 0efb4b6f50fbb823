"""The archive read through a new projection, which builds some streams afresh and goes on to feed them all."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from orthostream.data.layout import Batch
from orthostream.result import Problem
from orthostream.sources.cohort import Cohort
from orthostream.sources.problems import stream_problems
from orthostream.sources.projection import Projector
from orthostream.spec.filters import POSITION
from orthostream.spec.query import Query
from orthostream.spec.revision import READING_FIELDS, outcome_reading_fields
from orthostream.spec.source import Source
from orthostream.stream import Stream
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.state import ArchiveFile
from orthostream_server.streams.limits import check_growth
from orthostream_server.streams.origin import Origin

_READING_SHARE = 0.5  # of the progress shown; the rest is estimating


def recipe_of(source: Source, query: Query) -> str:
    """Equal for streams that make the same estimates from the same events, also after a release adds a field."""
    convention = source.model_dump(exclude={"metrics", "retention"}, exclude_defaults=True)
    reading: Any = dict.fromkeys(READING_FIELDS, True) | {
        "outcomes": {"__all__": outcome_reading_fields(query.spec)}
    }
    spec = query.spec.model_dump(exclude=reading, exclude_defaults=True)
    parts = convention, spec, query.experiment, query.lookback, query.exclude, query.outcomes
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


class Order(NamedTuple):
    """A stream to build."""

    origin: Origin
    revision: int
    edits: int
    recipe: str
    spec: dict[str, Any]


class Built(NamedTuple):
    stream: bytes
    problems: list[Problem]


class Abandoned(Exception):
    pass


class Replay:
    def __init__(
        self, source: Source, queries: Mapping[str, Query], orders: Mapping[str, Order], most_bytes: int
    ) -> None:
        """A stream that would need over `most_bytes` is not built."""
        self._most_bytes = most_bytes
        self.projection, self.orders = Projector(source, queries), orders
        self.built: dict[str, Built | Exception] = {}
        self.progress, self.reading_seconds = 0.0, 0.0
        self.abandoned = threading.Event()

    def run(self, archive: Archive, files: Sequence[ArchiveFile], now: float) -> None:
        """It blocks, so call it in a thread."""
        projection, start = self.projection, time.monotonic()
        # A closed stream keeps to the events that it had.
        ends = {name: order.origin.closed_at for name, order in self.orders.items()}
        cuts = sorted((end, name) for name, end in ends.items() if end is not None)
        for table in self._tables(archive, files):
            while cuts and (rows := int(np.searchsorted(table[POSITION], cuts[0][0], "right"))) < len(table):
                if rows:
                    projection.add(table[:rows])
                table = table[rows:]
                self._build(cuts.pop(0)[1], now)
            projection.add(table)
        self.reading_seconds = time.monotonic() - start
        for name, cohort in list(projection.cohorts.items()):
            if name in self.orders:
                self._build(name, now)
            else:
                cohort.skip()
            cohort.stale = False

    def _tables(self, archive: Archive, files: Sequence[ArchiveFile]) -> Iterator[Any]:
        """Each is read while the one before is projected."""
        total = sum(file.events for file in files)
        for file in files:
            self.projection.survey.note_fields(archive.field_names(file))
        tables = (table for file in files for table in archive.read_for(file, self.projection))
        with ThreadPoolExecutor(1, "archive") as reader:
            coming = reader.submit(next, tables, None)
            while (table := coming.result()) is not None:
                coming = reader.submit(next, tables, None)
                self._advance(_READING_SHARE * len(table) / total)
                yield table

    def _advance(self, share: float) -> None:
        if self.abandoned.is_set():
            raise Abandoned
        self.progress += share

    def _build(self, name: str, now: float) -> None:
        cohort, order = self.projection.cohorts[name], self.orders[name]
        try:
            stream = self._stream(cohort, order, self.projection.times()[name], now)
            self.built[name] = Built(stream.to_bytes(), stream_problems(self.projection, cohort))
        except Abandoned:
            raise
        except Exception as error:  # one stream must not stop the others
            self.built[name] = error
        if order.origin.closed_at is not None or isinstance(self.built[name], Exception):
            del self.projection.cohorts[name]
        self._advance((1 - _READING_SHARE) / len(self.orders))

    def _stream(self, cohort: Cohort, order: Order, reached: float | None, now: float) -> Stream:
        until = order.origin.until
        stream = Stream(cohort.query.spec, until=until, revision=order.revision)
        # Each split is declared when the rows reach it, so that what was known at that time stays on record.
        splits = [(-math.inf if at is None else at, shares) for at, shares in order.origin.allocations]
        for batch in cohort.rows():
            self._advance(0)
            check_growth(stream, batch.values, self._most_bytes)
            rows, times = batch.values, np.maximum.accumulate(batch.values[:, cohort.layout.time])
            while splits and (due := min(at for at, _ in splits)) <= times[-1]:
                count = int(np.searchsorted(times, due))
                _add(stream, Batch(rows[:count], batch.labels), now)
                rows, times, (at, shares) = rows[count:], times[count:], splits.pop(0)
                stream.set_allocation(shares, now, at)
            _add(stream, Batch(rows, batch.labels), now)
        for at, shares in splits:
            stream.set_allocation(shares, now, at)
        if reached is not None:
            stream.pass_time(reached if until is None else min(reached, until), now)
        if order.origin.closed_at is not None:
            stream.close(now)
        stream.settle(now)
        return stream


def _add(stream: Stream, batch: Batch, now: float) -> None:
    stream.add(batch, now)
    while stream.blocked and (refit := stream.plan_refit(settle=False)):
        stream.install(refit(), now)
