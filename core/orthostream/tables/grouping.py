"""Bringing together the events that must be admitted together: those of one id, one unit and one cluster."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from orthostream.data.layout import Layout
from orthostream.experiment.periods import assignments
from orthostream.ingest.duplicates import Deduplicator
from orthostream.ingest.timeline import Timeline
from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex
from orthostream.tables.inputs import Piece
from orthostream.tables.parts import FOR_DRIVER, Parts, gathered
from orthostream.tables.sampling import by_bucket
from orthostream.tables.survey import TableSurvey

_BUCKET_VALUES, _MOST_BUCKETS = 1 << 20, 1_024
_BATCH_VALUES = 1 << 18


@dataclass
class Notes:
    """What the passes over a table's events find out about all of them."""

    timeline: Timeline = field(default_factory=Timeline)
    assignments: list[Array] = field(default_factory=list)  # a sample, in which to look for a ramp
    deduplicator: Deduplicator = field(default_factory=lambda: Deduplicator(finished=True))

    def merge(self, other: "Notes") -> None:
        self.timeline.merge(other.timeline)
        self.assignments += other.assignments
        self.deduplicator.merge(other.deduplicator)


@dataclass
class EventParts:
    parts: Parts
    read: Callable[[Iterator[Any], Notes], Iterator[Array]]  # a part's items as batches of events


def has_groups(layout: Layout) -> bool:
    return any(column is not None for column in (layout.event_id, layout.unit, layout.cluster))


def events_of(parts: Parts, survey: TableSurvey, rows: int, finds_ramp: bool) -> EventParts:
    layout, reader = survey.layout, survey.reader
    exposed = (
        np.mean(layout.is_exposure(survey.sample.values)) if layout.unit is not None and finds_ramp else 1.0
    )

    def read(pieces: Iterator[Piece], notes: Notes) -> Iterator[Array]:
        for piece in pieces:
            values = reader.read(piece, slice(None))
            if layout.unit is not None and layout.time is not None:
                notes.timeline.add(values[:, layout.time], layout.is_exposure(values))
            if finds_ramp:
                notes.assignments.append(assignments(layout, values, round(rows * exposed)))
            yield values

    return EventParts(parts, read)


def notes_of(events: EventParts) -> Notes:
    read, notes = events.read, Notes()

    def take_notes(part: int, items: Iterator[Any]) -> Notes:
        own = Notes()
        for _ in read(items, own):
            pass
        return own

    for own in events.parts.map(take_notes, "Reading"):
        notes.merge(own)
    return notes


def grouped(events: EventParts, layout: Layout, rows: int) -> tuple[EventParts, Notes]:
    """The same events without repeats of an id, in parts that each have the whole of a unit and of a cluster."""
    notes, count = Notes(), min(rows * layout.width // _BUCKET_VALUES + 1, _MOST_BUCKETS)

    def regrouped(
        events: EventParts, keyed: Callable[[Iterator[Array]], Iterable[tuple[Array, Array]]]
    ) -> EventParts:
        buckets = events.parts.deal(partial(_deal, events.read, keyed, count), count, "Grouping")
        for part_notes in buckets.for_driver():
            notes.merge(part_notes)
        return EventParts(buckets.parts(range(count)), _batches)

    if layout.event_id is not None:
        events = replace(regrouped(events, partial(_by, layout.event_id)), read=partial(_unique, layout))
    if layout.unit is not None:
        events = regrouped(events, partial(_by, layout.unit))
    if layout.cluster is not None:
        keyed = partial(_by, layout.cluster) if layout.unit is None else partial(_by_units_cluster, layout)
        events = regrouped(events, keyed)
    return events, notes


def _deal(
    read: Callable[[Iterator[Any], Notes], Iterator[Array]],
    keyed: Callable[[Iterator[Array]], Iterable[tuple[Array, Array]]],
    count: int,
    part: int,
    items: Iterator[Any],
) -> Iterator[tuple[int, Any]]:
    notes = Notes()
    for values, keys in keyed(read(items, notes)):
        # The keys are mixed again, so that a bucket's have nothing in common for an index or a fold to trip on.
        mixed = keys.view(np.uint64) * np.uint64(0xD6E8FEB86659FD93) >> np.uint64(32)
        order, stretches = by_bucket((mixed * np.uint64(count) >> np.uint64(32)).view(np.int64))
        values = values.take(order, axis=0)
        yield from ((bucket, values[stretch]) for bucket, stretch in stretches)
    yield FOR_DRIVER, notes


def _by(column: int, batches: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    return ((values, values[:, column]) for values in batches)


def _by_units_cluster(layout: Layout, batches: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
    """An outcome need not name its cluster, so it goes where its unit's first exposure does."""
    values, units = np.concatenate(list(batches)), KeyIndex()
    unit_of, exposures = units.add(values[:, layout.unit]), np.flatnonzero(layout.is_exposure(values))
    if layout.time is not None:
        exposures = exposures[values[exposures, layout.time].argsort(kind="stable")]
    exposed, first = np.unique(unit_of[exposures], return_index=True)
    keys = units.keys[: units.size].copy()
    keys[exposed] = values[exposures[first], layout.cluster]
    yield values, keys[unit_of]


def _batches(items: Iterator[Array], notes: Notes) -> Iterator[Array]:
    """A bucket has a few rows from each of many pieces."""
    return map(np.concatenate, gathered(items, np.size, _BATCH_VALUES))


def _unique(layout: Layout, items: Iterator[Array], notes: Notes) -> Iterator[Array]:
    deduplicator = Deduplicator(finished=True)
    for values in _batches(items, notes):
        yield deduplicator.admit(layout, values)
    notes.deduplicator.merge(deduplicator)
