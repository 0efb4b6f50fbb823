"""The streams that this process holds in memory: the most recently used, up to a size."""

import asyncio
import re
import time
from collections import OrderedDict
from contextlib import suppress

from orthostream_server.errors import NoSuchStream, ServiceError
from orthostream_server.store.base import Head, Ref, Store
from orthostream_server.streams.replica import Replica

NAME_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.-]{0,127}"
is_name = re.compile(NAME_PATTERN).fullmatch

_OVERHEAD_BYTES = 64 * 1024  # of a replica beyond its arrays
_UNUSED_SECONDS = 900
_SLOW_TO_LOAD_BYTES = 32 * 2**20
_UPKEEP_SECONDS = 2


class Replicas:
    def __init__(self, store: Store, max_bytes: int) -> None:
        self.store = store
        self.nbytes = 0
        self._max_bytes = max_bytes
        self._held: OrderedDict[str, Replica] = OrderedDict()
        self._sizes: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._held)

    def held(self, name: str) -> Replica | None:
        """The copy in memory, which may be behind the store."""
        replica = self._held.get(name)
        if replica is None or not replica.loaded:
            return None
        self._held.move_to_end(name)
        replica.used = time.monotonic()
        return replica

    def peek(self, ref: Ref) -> Replica | None:
        """As `held`, but it does not count as a use."""
        replica = self._held.get(ref.name)
        return replica if replica and replica.loaded and replica.ref == ref else None

    async def fresh(self, name: str) -> Replica:
        """A copy that holds everything acknowledged, by any process, before this call."""
        if replica := self.held(name):
            try:
                await replica.refresh()
                return replica
            except NoSuchStream:  # but there may be a new one of that name
                self.drop(replica)
        return await self.at(await self.head(name))

    async def head(self, name: str) -> Head:
        if not is_name(name):
            raise NoSuchStream(name)
        return await self.store.head(name)

    async def at(self, head: Head) -> Replica:
        """A copy that has reached `head`."""
        name = head.ref.name
        replica = self.held(name) or self._held.get(name)
        if replica is None or replica.ref != head.ref:
            self.drop(replica)
            replica = self._held[name] = Replica(self.store, head, self._resized)
        if not replica.loaded or replica.progress.cursor != head.end:
            await replica.refresh()
        return replica

    def drop(self, replica: Replica | None) -> None:
        """Requests that are using it finish undisturbed."""
        if replica and self._held.get(replica.ref.name) is replica:
            del self._held[replica.ref.name]
            self.nbytes -= self._sizes.pop(replica.ref.name, 0)
            replica.unload()

    def _resized(self, replica: Replica) -> None:
        name, size = replica.ref.name, replica.progress.nbytes + _OVERHEAD_BYTES
        if self._held.get(name) is not replica:
            return
        self.nbytes += size - self._sizes.get(name, 0)
        self._sizes[name] = size
        while self.nbytes > self._max_bytes:
            oldest = next((other for other in self._held.values() if not other.busy), None)
            if oldest is None:
                break
            self.drop(oldest)

    async def keep_up(self, follow: bool) -> None:
        """Forget unused streams. With `follow`, keep large ones ahead of trimming, to spare a reload."""
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            for name, replica in list(self._held.items()):
                if time.monotonic() - replica.used > _UNUSED_SECONDS:
                    self.drop(replica)
                elif follow and self._sizes.get(name, 0) > _SLOW_TO_LOAD_BYTES:
                    with suppress(ServiceError):
                        await replica.refresh()
