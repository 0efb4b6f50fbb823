"""The worker's care of a source's archive: moving the log into it, and taking out what is removed or expired."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import pyarrow as pa

from orthostream.spec.source import Source
from orthostream_server.errors import StoreUnavailable
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.log import SourceLog
from orthostream_server.sources.state import Archived, ArchiveFile
from orthostream_server.sources.stretch import Stretch
from orthostream_server.store.base import Store

FILE_BYTES = 64 * 2**20  # of JSON, which the log holds until it is worth a file
_FILE_SECONDS = 30
_MERGED_BYTES = 16 * 2**20  # on disk: smaller files are merged with the next
_LONGEST_SPAN = 86_400  # of a file's arrivals. A file expires whole.


class Archivist:
    """`catch_up` brings `log.state` up to date. Calls must not overlap."""

    def __init__(
        self,
        store: Store,
        log: SourceLog,
        archive: Archive,
        holder: str,
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._store, self._log, self._archive, self._holder = store, log, archive, holder
        self._catch_up, self._edition = catch_up, 0

    def is_due(self, stretches: Sequence[Stretch]) -> bool:
        first = next((stretch.time for stretch in stretches if stretch.time is not None), None)
        patience = min(_FILE_SECONDS, self._log.source.retention / 2)
        waited = first is not None and self._store.now() - first > patience
        return waited or bool(self._expired()) or sum(stretch.size for stretch in stretches) >= FILE_BYTES

    async def update(self, stretches: Sequence[Stretch], paths: Sequence[str]) -> None:
        """Archive these, the first in the log, and then apply the removals that the archive has reached."""
        await self._catch_up()
        log, source, self._edition = self._log, self._log.source, self._log.state.edition
        stretches = [stretch for stretch in stretches if stretch.end.position > log.state.archived.position]
        # Taken before this worker's next commit, the list cannot hold a later worker's files.
        strays = await asyncio.to_thread(self._archive.names)
        if stretches:
            added, dropped = await asyncio.to_thread(self._write, stretches, source, paths)
            await self._record(Archived(self._edition, stretches[-1].end, 0, added, dropped, []), strays)
            await self._store.save(log.ref, self._holder, stretches[-1].end, [stretches[-1].state.to_bytes()])
        through = log.state.archived
        await self._store.trim(log.ref, self._holder, through.position)
        if removals := [removal for removal in log.state.removals if removal.position <= through.position]:
            added, dropped, erased = await asyncio.to_thread(
                self._archive.without, log.state.files, removals, source, paths
            )
            await self._record(
                Archived(self._edition, through, removals[-1].position, added, dropped, [], erased), strays
            )
        if expired := self._expired():
            find = partial(self._archive.experiments, source=source)
            experiments = await asyncio.to_thread(lambda: sorted(set().union(*map(find, expired))))
            until = await asyncio.to_thread(self._archive.last_time, expired, source)
            names = [file.name for file in expired]
            await self._record(Archived(self._edition, through, 0, [], names, experiments, {}, until), strays)
        if strays - {file.name for file in log.state.files}:  # left by a crash
            await self._record(Archived(self._edition, through, 0, [], [], []), strays)

    async def _record(self, change: Archived, strays: set[str]) -> None:
        """Files go only once the log says so, and nothing is recorded by a worker that has lost the lease."""
        await self._log.append([change], self._holder)
        await self._catch_up()
        state, self._edition = self._log.state, change.edition + 1
        files = set(state.files)
        if (
            state.archived != change.through
            or not files.issuperset(change.added)
            or any(f.name in change.dropped for f in files)
        ):
            raise StoreUnavailable("an earlier change to the archive arrived late")
        strays |= set(change.dropped)
        strays -= {file.name for file in self._log.state.files}
        await asyncio.to_thread(self._archive.delete, strays)
        strays.clear()

    def _expired(self) -> list[ArchiveFile]:
        oldest = self._store.now() - self._log.source.retention
        return [file for file in self._log.state.files if file.last < oldest]

    def _write(
        self, stretches: Sequence[Stretch], source: Source, paths: Sequence[str]
    ) -> tuple[list[ArchiveFile], list[str]]:
        groups: list[list[Stretch]] = []
        for stretch in (stretch for stretch in stretches if stretch.events):
            if not groups or sum(other.size for other in groups[-1]) >= FILE_BYTES:
                groups.append([])
            groups[-1].append(stretch)
        merged = self._small_files(groups[0], source) if len(groups) == 1 else []
        earlier = [table for file in merged for table in self._archive.read(file, paths, whole=True)]
        added = []
        for group in groups:
            tables = [stretch.table(paths, source.event, whole=True) for stretch in group]
            added.append(self._archive.write(pa.concat_tables([*earlier, *tables]), source))
        return added, [file.name for file in merged]

    def _small_files(self, stretches: Sequence[Stretch], source: Source) -> list[ArchiveFile]:
        """The latest files, while each is at most twice what follows it. So an event is rewritten only a few times."""
        if sum(stretch.size for stretch in stretches) >= FILE_BYTES:
            return []
        events, size, merged = sum(stretch.events for stretch in stretches), 0, list[ArchiveFile]()
        oldest = self._store.now() - min(_LONGEST_SPAN, source.retention / 10)
        for file in reversed(self._log.state.files):
            size += file.size
            if file.events > 2 * events or size > _MERGED_BYTES or file.first < oldest:
                break
            events += file.events
            merged.insert(0, file)
        return merged
