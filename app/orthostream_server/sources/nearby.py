"""The kept events that a file may repeat: those with its ids, and those of its days in batches that resemble it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.spec.filters import BATCH
from orthostream.spec.source import Source
from orthostream_server.sources.archive import Archive, taken_back
from orthostream_server.sources.copies import Flags
from orthostream_server.sources.prints import (
    DAY,
    FilePrints,
    Prints,
    days_of,
    ids_of,
    naming_paths,
    prints_of,
)
from orthostream_server.sources.state import ArchiveFile, SourceState
from orthostream_server.sources.stretch import Stretch
from orthostream_server.uploads.fingerprints import Hashes, among, mixed

Reader = Callable[..., Iterator[Any]]  # as `Archive.read` is for one file

_ZONE_DAYS = (-1, 0, 1)  # by which a copy in another time zone may be off


def nearby(
    file: FilePrints, archive: Archive, logged: Sequence[Stretch], state: SourceState, source: Source
) -> dict[str, Prints]:
    """By batch. Only these events' JSON is decoded, and only their prints stay in memory."""
    search = _Search(file, source)

    def from_log(stretch: Stretch, paths: list[str], whole: bool = False) -> Iterator[Any]:
        yield stretch.table([path for path in paths if path != BATCH], source.event, whole=True)

    def has_its_days(kept: ArchiveFile) -> bool:
        return kept.time != source.time or any(kept.first_day <= day <= kept.last_day for day in search.days)

    readers: list[tuple[Reader, bool]] = [(partial(archive.read, f), has_its_days(f)) for f in state.files]
    readers += [(partial(from_log, stretch), True) for stretch in logged if stretch.events]
    held = [search.survey(read) if is_in_range else set() for read, is_in_range in readers]
    parts: dict[str, list[Prints]] = {}
    for (read, _), batches in zip(readers, held, strict=True):
        if batches & search.batches or search.finds_ids(read):
            for table in read(naming_paths(source), whole=True):
                table = table.filter(search.wants(table) & ~taken_back(table, state.removals))
                for batch, prints in _by_batch(table, source, file.others):
                    parts.setdefault(batch, []).append(prints[file.in_share(prints)])
    return {batch: np.concatenate(own) for batch, own in parts.items()}


class _Search:
    def __init__(self, file: FilePrints, source: Source) -> None:
        prints, self._source = file.prints, source
        self._ids = np.unique(prints["id"][prints["id"] > 0])
        self.days = np.unique(np.unique(prints["time"] // DAY)[:, None] + _ZONE_DAYS)
        self._marks = np.unique([_user_days(prints, shift) for shift in _ZONE_DAYS])
        self.batches: set[str] = set()  # that have one of the file's users on one of that user's days

    def survey(self, read: Reader) -> set[str]:
        """Adds to `batches`, and gives all that have events on the file's days."""
        held: set[str] = set()
        for table in read([BATCH, *naming_paths(self._source)]):
            if len(table := table.filter(self._on_its_days(table))):
                found = among(_user_days(prints_of(table, self._source, [])), self._marks)
                self.batches.update(table[BATCH].filter(found).unique().to_pylist())
                held.update(table[BATCH].unique().to_pylist())
        return held

    def finds_ids(self, read: Reader) -> bool:
        """On any day, since an event's time may have been edited."""
        return len(self._ids) > 0 and any(self._has_its_id(t).any() for t in read([self._source.event_id]))

    def wants(self, table: Any) -> Flags:
        is_near = pc.is_in(table[BATCH], pa.array(self.batches, table[BATCH].type)).to_numpy()
        return is_near & self._on_its_days(table) | self._has_its_id(table)

    def _on_its_days(self, table: Any) -> Flags:
        return np.isin(days_of(table, self._source), self.days)

    def _has_its_id(self, table: Any) -> Flags:
        return among(ids_of(table, self._source), self._ids)


def _user_days(prints: Prints, shift: int = 0) -> Hashes:
    return mixed(prints["user"], (prints["time"] // DAY + shift).view(np.uint64))


def _by_batch(table: Any, source: Source, others: list[str]) -> Iterator[tuple[str, Prints]]:
    if len(table):
        prints, coded = prints_of(table, source, others), table[BATCH].combine_chunks().dictionary_encode()
        codes = coded.indices.to_numpy()
        groups = np.split(prints[codes.argsort(kind="stable")], np.bincount(codes).cumsum()[:-1])
        yield from zip(coded.dictionary.to_pylist(), groups, strict=True)
