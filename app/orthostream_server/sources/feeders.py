"""A worker's tasks for the sources: one each, which feeds it while it has the lease and otherwise stands by."""

import asyncio
import logging
import secrets
from contextlib import suppress

from orthostream.result import Problem
from orthostream_server.errors import LeaseLost, NoSuchSource, NoSuchStream, ServiceError, StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.feeder import Feeder, LogRewound
from orthostream_server.sources.log import SourceLog, source_head
from orthostream_server.sources.notes import Seen, write_note
from orthostream_server.store.base import Ref
from orthostream_server.streams.origin import SOURCE_PREFIX, is_source
from orthostream_server.streams.replicas import Replicas

_RETRY_SECONDS, _BROKEN_SECONDS = 0.5, 10
_UNSEEN = Problem(
    "archive_unreachable",
    "A worker cannot see this source's archive, so its events stay in the log and no stream is fed. Give every"
    " process the same ORTHOSTREAM_ARCHIVE_URL.",
    serious=True,
)

log = logging.getLogger(__name__)


class Feeders:
    def __init__(self, replicas: Replicas, settings: Settings) -> None:
        self._replicas, self._store, self._settings = replicas, replicas.store, settings
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._feeders: dict[str, Feeder] = {}

    def notice(self, name: str) -> None:
        """A source or a stream of this name in the store may have changed."""
        if is_source(name) and (name not in self._tasks or self._tasks[name].done()):
            self._tasks[name] = asyncio.create_task(self._attend(name))
        for feeder in self._feeders.values():
            feeder.notice(name)

    async def stop(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _attend(self, name: str) -> None:
        while True:
            pause: float = _RETRY_SECONDS
            try:
                pause = await self._hold(name.removeprefix(SOURCE_PREFIX))
            except NoSuchSource:
                return
            except (StoreUnavailable, LeaseLost, NoSuchStream, LogRewound):
                pass
            except Exception:
                log.exception("work on a source failed, and will be retried", extra={"source": name})
                pause = _BROKEN_SECONDS
            await asyncio.sleep(pause)

    async def _hold(self, name: str) -> float:
        """Feed the source for as long as that is possible, or return the seconds until it may be."""
        head, holder = await source_head(self._store, name), secrets.token_hex(8)
        archive = Archive(self._settings, head.ref)
        if wait := await self._store.lease(head.ref, holder, self._settings.lease_seconds):
            return wait
        try:
            if not await asyncio.to_thread(archive.exists):
                log.error(_UNSEEN.message, extra={"source": name})
                await write_note(self._store, head.ref, holder, Seen(problems=[_UNSEEN]))
                return self._settings.lease_seconds
            feeder = self._feeders[head.ref.name] = Feeder(
                self._replicas, SourceLog(self._store, head), archive, holder, self._settings
            )
            async with asyncio.TaskGroup() as group:
                for job in (feeder.feed(), feeder.maintain(), self._renew(head.ref, holder)):
                    group.create_task(job)
        except ExceptionGroup as errors:
            if errors.subgroup((NoSuchSource, NoSuchStream)):  # deleted, perhaps as a file was being written
                await asyncio.to_thread(archive.destroy)
                return 0
            raise errors.exceptions[0] from None
        finally:
            self._feeders.pop(head.ref.name, None)
            with suppress(ServiceError):
                await self._store.lease(head.ref, holder, 0)
        return 0

    async def _renew(self, ref: Ref, holder: str) -> None:
        while True:
            await asyncio.sleep(self._settings.lease_seconds / 4)
            with suppress(StoreUnavailable):
                if await self._store.lease(ref, holder, self._settings.lease_seconds):
                    raise LeaseLost
