"""The way to Redis: each command goes to the primary of its key, whichever server that now is."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from orthostream.errors import InputError
from orthostream_server.errors import StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store.redis.durability import Command, Durability, UnsafeRedis
from orthostream_server.store.redis.node import FAILURES, Denied, Node, Operation, WrongNode, unavailable
from orthostream_server.store.redis.topology import Cluster, FixedAddress, Sentinels, Topology, answers
from orthostream_server.store.redis.url import read_url

T = TypeVar("T")

_WATCH_SECONDS = 0.5
_PROMPT_SECONDS = 0.25  # a slower answer says too little about the server's clock
_QUIET_SECONDS = 2  # a subscription that is silent for this long is pinged


class Link:
    """Usable once `open` has returned."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._timeout = settings, settings.store_timeout
        self._url = read_url(settings.redis_url or "")
        self._topology: Topology = (Sentinels if self._url.sentinel_name else FixedAddress)(
            self._url, self._timeout
        )
        self._durability: dict[Node, Durability] = {}
        self._clock_offset = time.time() - time.monotonic()
        self._watching: list[asyncio.Task[None]] = []

    @property
    def primaries(self) -> list[Node]:
        return list(self._topology.primaries)

    def primary(self, key: str) -> Node:
        return self._topology.primary(key)

    def now(self) -> float:
        """By Redis's clock, which every process shares."""
        return time.monotonic() + self._clock_offset

    async def open(self) -> None:
        try:
            if isinstance(self._topology, FixedAddress) and await self._is_cluster():
                await self._topology.close()
                self._topology = Cluster(self._url, self._timeout)
            await self._topology.refresh()
            for problem in await answers(self._problem(node) for node in self.primaries):
                if problem:
                    raise InputError(problem)
            await self._read_clock(patience=self._timeout)
        except Denied as error:
            raise InputError(str(error)) from None
        jobs = self._topology.refresh, self._read_clock
        self._watching = self._watching or [asyncio.create_task(_repeat(job)) for job in jobs]

    async def close(self) -> None:
        for task in self._watching:
            task.cancel()
        await asyncio.gather(*self._watching, return_exceptions=True)
        await self._topology.close()

    async def call(self, key: str, operation: Operation[T], size: int = 0) -> T:
        """Run an operation on `key` that is safe to repeat, and which moves up to `size` bytes."""
        return await self._routed(key, lambda node: node.call(operation, size))

    async def commit(self, key: str, command: Command, size: int = 0) -> Any:
        """As `call`, for a write that must outlive a crash or a failover."""
        return await self._routed(key, lambda node: self._durable(node).write(key, command, size))

    async def check(self, everywhere: bool) -> list[str]:
        """Try a write on each primary. Unless `everywhere`, one that takes it is enough."""

        async def try_write(node: Node, key: str) -> list[str]:
            await self.commit(key, ("SET", key, "", "EX", 1))
            return self._durable(node).warnings

        primaries = self._topology.primaries
        working = await answers(try_write(node, key) for node, key in primaries.items())
        warnings = sorted({warning for found in working for warning in found})
        if failed := len(primaries) - len(working):
            warnings.append(
                f"{failed} of {len(primaries)} Redis shards take no writes; their streams are unavailable"
            )
            if everywhere:
                raise StoreUnavailable(warnings[-1])
        return warnings

    async def listen(self, channel: str) -> AsyncGenerator[bytes | None, None]:
        """Messages on a channel, with None at each subscription. A cluster relays them to every node."""

        async def answering(node: Node) -> Node:
            await node.command("PING")
            return node

        while True:
            node = random.choice(await answers(map(answering, self.primaries)))
            try:
                async with node.client.pubsub() as subscription:
                    await asyncio.wait_for(subscription.subscribe(channel), self._timeout)
                    while node in self._topology.primaries:
                        if not (message := await subscription.get_message(timeout=_QUIET_SECONDS)):
                            await subscription.ping()
                            if not (message := await subscription.get_message(timeout=_QUIET_SECONDS)):
                                break
                        if message["type"] != "pong":
                            yield message["data"] if message["type"] == "message" else None
            except FAILURES as error:
                raise unavailable(error) from None

    async def _routed(self, key: str, job: Callable[[Node], Awaitable[T]]) -> T:
        try:
            return await job(self.primary(key))
        except WrongNode:
            await self._topology.refresh()
            return await job(self.primary(key))

    def _durable(self, node: Node) -> Durability:
        if node not in self._durability:
            self._durability[node] = Durability(node, self._topology, self._settings)
        return self._durability[node]

    async def _is_cluster(self) -> bool:
        nodes = [Node(address, self._url.options, self._timeout) for address in self._url.addresses]
        try:
            greeting, *_ = await answers(map(_greeting, nodes))
        finally:
            for node in nodes:
                await node.close()
        if greeting[b"mode"] != b"cluster" and len(nodes) > 1:
            raise InputError(
                "only a cluster's URL names several hosts; for sentinels, write redis+sentinel://"
            )
        return greeting[b"mode"] == b"cluster"

    async def _problem(self, node: Node) -> str | None:
        version = (await _greeting(node))[b"version"].decode()
        if int(version.partition(".")[0]) < 7:
            return f"Redis {version} is too old; use Redis 7 or later, or Valkey"
        try:
            await self._durable(node).check_settings()
        except UnsafeRedis as error:
            return str(error)
        return None

    async def _read_clock(self, patience: float = _PROMPT_SECONDS) -> None:
        async def offset(node: Node) -> float:
            start = time.monotonic()
            seconds, microseconds = await node.command("TIME")
            if time.monotonic() - start > patience:
                raise unavailable(TimeoutError())
            return seconds + microseconds / 1e6 - time.monotonic()

        self._clock_offset = statistics.median_low(await answers(map(offset, self.primaries)))


async def _greeting(node: Node) -> dict[bytes, Any]:
    fields = await node.command("HELLO", 2)
    return dict(zip(fields[::2], fields[1::2], strict=True))


async def _repeat(job: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(_WATCH_SECONDS)
        with suppress(StoreUnavailable):
            await job()
