"""A source's events as Parquet files, in order of arrival. The source's state lists the files in force.

Each row has the event whole, as JSON, and a column for each field that a spec named when it was written.
"""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import fs

from orthostream.errors import InputError
from orthostream.numerics.arrays import Array
from orthostream.sources import fields, values
from orthostream.sources.identity import Identities
from orthostream.sources.projection import Projector
from orthostream.spec.filters import BATCH, JSON, OWN_COLUMNS, POSITION, RECEIVED
from orthostream.spec.labels import label_text
from orthostream.spec.source import Source
from orthostream_server.settings import Settings
from orthostream_server.sources.prints import days_of, seconds_of
from orthostream_server.sources.state import ArchiveFile, Removal
from orthostream_server.store.base import Ref
from orthostream_server.streams.origin import SOURCE_PREFIX

_GROUP_ROWS = 1 << 15
_JSON_ROWS = 1 << 12  # read at once. Larger buffers leave the cache, and are fresh memory each time.
_MARKER = "_source"  # tells a process that it sees the same folder as the one that created the source
_FIELDS = b"orthostream.fields"


class Archive:
    """Its methods block, and raise `OSError` when the files cannot be reached."""

    def __init__(self, settings: Settings, ref: Ref) -> None:
        place = settings.archive_url or str(settings.data_dir / "archive")
        try:
            self._fs, root = fs.FileSystem.from_uri(place if "://" in place else os.path.abspath(place))
        except pa.ArrowException:  # whose message would repeat any secret in the URL
            raise InputError(
                "ORTHOSTREAM_ARCHIVE_URL must be a folder, or a URL such as s3://bucket/path"
            ) from None
        self._folder = f"{root.rstrip('/')}/{ref.name.removeprefix(SOURCE_PREFIX)}-{ref.incarnation}"

    def create(self) -> None:
        self._fs.create_dir(self._folder)
        if isinstance(self._fs, fs.LocalFileSystem):
            os.chmod(self._folder, 0o700)
        self._fs.open_output_stream(self._path(_MARKER)).close()
        self._sync(_MARKER, "", "..")

    def exists(self) -> bool:
        return self._fs.get_file_info(self._path(_MARKER)).is_file

    def destroy(self) -> None:
        with suppress(FileNotFoundError):
            self._fs.delete_dir(self._folder)

    def names(self) -> set[str]:
        return {info.base_name for info in self._fs.get_file_info(fs.FileSelector(self._folder))} - {_MARKER}

    def delete(self, names: set[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self._fs.delete_file(self._path(name))

    def write(self, events: Any, source: Source) -> ArchiveFile:
        """Names sort in the order of the log."""
        name = f"{events[POSITION][0].as_py():020}-{secrets.token_hex(4)}.parquet"
        seen = dict.fromkeys(fields.field_names(events, events[source.event]))
        unique = {JSON, source.event_id, *source.ids, *source.times}
        pq.write_table(
            events.replace_schema_metadata({_FIELDS: msgspec.json.encode(list(seen))}),
            self._path(name),
            filesystem=self._fs,
            row_group_size=_GROUP_ROWS,
            compression={column: "zstd" if column == JSON else "lz4" for column in events.schema.names},
            use_dictionary=[column for column in events.schema.names if column not in unique],
            write_statistics=False,
        )
        self._sync(name, "")
        arrivals = pc.min_max(events[RECEIVED]).as_py()
        size = self._fs.get_file_info(self._path(name)).size
        days = days_of(fields.with_fields(events, source.times), source)
        span = source.time, int(days.min()), int(days.max())
        return ArchiveFile(name, len(events), size, arrivals["min"], arrivals["max"], *span)

    def read(self, file: ArchiveFile, paths: Sequence[str], whole: bool = False) -> Iterator[Any]:
        """Tables with a column for each path, and if `whole` with all the archive's own."""
        columns = list(dict.fromkeys([*(OWN_COLUMNS if whole else (RECEIVED, POSITION)), *paths]))
        return (fields.with_fields(table, paths).select(columns) for table in self._stored(file, columns))

    def read_for(self, file: ArchiveFile, projector: Projector) -> Iterator[Any]:
        """The same, but a field that has no column is looked for only in the events where it matters."""
        columns, parts = [RECEIVED, POSITION, *projector.paths], []
        for table in self._stored(file, columns):
            missing = [path for path in projector.paths if path not in table.schema.names]
            if missing and (wanted := projector.events_with(missing)) is not None:
                names = pc.coalesce(*(table[path] for path in projector.source.names))
                chosen = pc.is_in(names, pa.array(wanted, pa.string())).to_numpy()
                table = fields.with_fields_of(table, missing, chosen)
            parts.append(fields.with_fields(table, missing).select(columns))
            if sum(map(len, parts)) >= _GROUP_ROWS:
                yield pa.concat_tables(parts).combine_chunks()
                parts = []
        if parts:
            yield pa.concat_tables(parts).combine_chunks()

    def _stored(self, file: ArchiveFile, columns: Sequence[str]) -> Iterator[Any]:
        """Those of the columns that the file has, with the JSON if it lacks any."""
        with pq.ParquetFile(self._path(file.name), filesystem=self._fs) as parquet:
            stored = set(parquet.schema_arrow.names)
            found = list(dict.fromkeys(name if name in stored else JSON for name in columns))
            rows = _JSON_ROWS if JSON in found else _GROUP_ROWS
            yield from map(pa.table, parquet.iter_batches(rows, columns=found, use_threads=False))

    def field_names(self, file: ArchiveFile) -> list[str]:
        schema = pq.read_schema(self._path(file.name), filesystem=self._fs)
        return msgspec.json.decode(schema.metadata[_FIELDS])

    def holds_batch(self, files: Sequence[ArchiveFile], batch: str) -> bool:
        tables = (table for file in reversed(files) for table in self.read(file, [BATCH]))
        return any(pc.any(pc.equal(table[BATCH], batch)).as_py() for table in tables)

    def experiments(self, file: ArchiveFile, source: Source) -> set[str]:
        found: set[str] = set()
        for table in self.read(file, [source.event, source.exposure.experiment]):
            named = table[source.exposure.experiment].filter(
                pc.equal(table[source.event], source.exposure.event)
            )
            found |= set(map(label_text, named.drop_null().unique().to_pylist()))
        return found

    def without(
        self, files: Sequence[ArchiveFile], removals: Sequence[Removal], source: Source, paths: Sequence[str]
    ) -> tuple[list[ArchiveFile], list[str], dict[float, float]]:
        """Write again the files that hold removed events.

        Returns the new files, the names of the old, and for each erased id the time of its last event.
        """
        identities = Identities()
        for file in files if any(removal.user is not None for removal in removals) else []:
            for table in self.read(file, source.ids):
                identities.add(_ids(table, source), np.zeros(len(table)))
        erased = [
            (removal.position, identities.of_user(np.array([removal.user])))
            for removal in removals
            if removal.user is not None
        ]

        last: dict[float, float] = {}

        def removed(table: Any) -> Array:
            positions, found = table[POSITION].to_numpy(), taken_back(table, removals)
            ids = _ids(table, source) if erased else []
            for position, keys in erased:
                if (own := np.isin(ids, keys).any(axis=0) & (positions <= position)).any():
                    time = _last_time(table.filter(own), source)
                    last.update({key: max(time, last.get(key, time)) for key in keys.tolist()})
                    found |= own
            return found

        added, dropped = [], []
        for file in files:
            tables = self.read(file, [BATCH, *source.ids, *source.times])
            if any(removed(table).any() for table in tables):
                kept = pa.concat_tables(
                    table.filter(~removed(table)) for table in self.read(file, paths, whole=True)
                )
                added += [self.write(kept, source)] if len(kept) else []
                dropped.append(file.name)
        return added, dropped, last

    def last_time(self, files: Sequence[ArchiveFile], source: Source) -> float:
        return max(_last_time(table, source) for file in files for table in self.read(file, source.times))

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def _sync(self, *names: str) -> None:
        """The log is trimmed on the strength of these files. An object store has them once it answers."""
        for name in names if isinstance(self._fs, fs.LocalFileSystem) else ():
            descriptor = os.open(self._path(name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def taken_back(table: Any, removals: Sequence[Removal]) -> Array:
    positions, found = table[POSITION].to_numpy(), np.zeros(len(table), np.bool_)
    for removal in (removal for removal in removals if removal.batch):
        found |= values.flags(pc.equal(table[BATCH], removal.batch)) & (positions <= removal.position)
    return found


def _last_time(table: Any, source: Source) -> float:
    """Of these events. One that is dated after its arrival, or not at all, counts as of its arrival."""
    return float(np.fmin(seconds_of(table, source), table[RECEIVED].to_numpy()).max())


def _ids(table: Any, source: Source) -> list[Array]:
    return [values.keys(table[path].combine_chunks()) for path in source.ids]
