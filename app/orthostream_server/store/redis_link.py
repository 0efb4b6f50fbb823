"""The connection to Redis or Valkey: one server, a cluster, or a primary found through Sentinel."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from orthostream.errors import InputError
from orthostream_server.errors import StoreUnavailable

T = TypeVar("T")

_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_SLOWEST_TRANSFER = 20e6  # bytes a second
_CONCURRENT_CALLS = 64
_RESUBSCRIBE_SECONDS = 30  # a silent subscription may be to a server that has vanished
_URL_FORMS = "redis://HOST:PORT/DB, rediss://..., unix://PATH or redis+sentinel://HOST:PORT,HOST:PORT/NAME"


class StoreFull(StoreUnavailable):
    pass


def _unavailable(error: BaseException) -> StoreUnavailable:
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreFull("Redis is full; raise its maxmemory or delete a stream")
    # Redis's own text can quote a command's arguments, and so a password: only its kind is passed on.
    return StoreUnavailable(f"Redis is not answering ({type(error).__name__}); retry shortly")


class Link:
    def __init__(self, url: str, timeout: float) -> None:
        self._timeout = timeout
        self._options: dict[str, Any] = {
            "protocol": 2,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": None,  # `call` sets a limit that fits the size
            "socket_connect_timeout": timeout,
            "socket_read_size": 2**20,
            "max_connections": 4 * _CONCURRENT_CALLS,
        }
        self._url = url
        self._calls = asyncio.Semaphore(_CONCURRENT_CALLS)
        self._sentinel: Any = None
        self._remapping: asyncio.Task[None] | None = None
        try:
            self.client: Any = self._first_client()
        except (ValueError, TypeError):
            raise InputError(f"the Redis URL cannot be read; write it as {_URL_FORMS}") from None

    def _first_client(self) -> Any:
        url = urlsplit(self._url)
        if not url.scheme.endswith("+sentinel"):
            return Redis.from_url(self._url, **self._options)
        login, _, hosts = url.netloc.rpartition("@")
        name, _, database = url.path.strip("/").partition("/")
        options: dict[str, Any] = dict(parse_url(f"redis://{login}@sentinel/{database}?{url.query}"))
        del options["host"]
        options["ssl"] = url.scheme.startswith("rediss")
        for_sentinels = {key: value for key, value in options.items() if key.startswith("ssl")}
        for_sentinels |= {key: options.pop(f"sentinel_{key}", None) for key in ("username", "password")}
        for_sentinels |= {"socket_timeout": self._timeout / 4, "socket_connect_timeout": self._timeout / 4}
        addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
        sentinels = [(address.hostname or "", address.port or 26379) for address in addresses]
        self._sentinel = Sentinel(sentinels, sentinel_kwargs=for_sentinels)
        return self._sentinel.master_for(name, **options, **self._options)

    @property
    def clustered(self) -> bool:
        return isinstance(self.client, RedisCluster)

    async def open(self) -> None:
        async def greet() -> list[Any]:
            try:
                return await self.client.execute_command("HELLO", 2)
            except (exceptions.AuthenticationError, exceptions.ResponseError):
                raise InputError(
                    "Redis refused to connect; check its password, and that it is version 7+"
                ) from None

        if not self.clustered and b"cluster" in await self.call(greet):
            await self.client.aclose()
            self.client = RedisCluster.from_url(self._url, require_full_coverage=False, **self._options)

    async def close(self) -> None:
        await self.client.aclose()
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.aclose()

    async def call(self, operation: Callable[[], Awaitable[T]], size: int = 0) -> T:
        """Run an operation that is safe to repeat, and which moves up to `size` bytes."""
        try:
            async with asyncio.timeout(self._timeout + size / _SLOWEST_TRANSFER), self._calls:
                try:
                    return await operation()
                except exceptions.ConnectionError:  # a pooled connection may have outlived its server
                    return await operation()
        except _FAILURES as error:
            if isinstance(error, TimeoutError) and self.clustered and self._remapping is None:
                self._remapping = asyncio.create_task(self._remap())
            raise _unavailable(error) from None

    async def _remap(self) -> None:
        """A node that hangs gives the client no reason to look for the replica that replaced it."""
        with contextlib.suppress(*_FAILURES):
            await asyncio.wait_for(self.client.nodes_manager.initialize(), self._timeout)
        self._remapping = None

    async def on_every_primary(self, *command: str) -> list[Any]:
        """Each primary's answer, or None where the command is disabled, as hosted services do."""

        async def ask(**target: Any) -> Any:
            with contextlib.suppress(exceptions.ResponseError):
                return await self.client.execute_command(*command, **target)

        async def ask_all() -> list[Any]:
            if not self.clustered:
                return [await ask()]
            await self.client.initialize()
            owners = {nodes[0].name: nodes[0] for nodes in self.client.nodes_manager.slots_cache.values()}
            return [await ask(target_nodes=node) for node in owners.values()]

        return await self.call(ask_all)

    async def await_replicas(self, key: str, count: int) -> None:
        """Wait until `count` replicas hold all that has been written beside `key`."""

        async def wait() -> int:
            pipeline = self.client.pipeline(transaction=False)
            pipeline.set(key, "", ex=1)  # WAIT covers what came before its own connection's last write
            target = {"target_nodes": self.client.get_node_from_key(key)} if self.clustered else {}
            pipeline.execute_command("WAIT", count, int(self._timeout * 500), **target)
            return (await pipeline.execute())[-1]

        if await self.call(wait) < count:
            raise StoreUnavailable(f"fewer than {count} Redis replicas confirmed the write; retry shortly")

    async def listen(self, channel: str) -> AsyncGenerator[bytes | None, None]:
        """Messages on a channel, with None at each subscription. A cluster relays them to every node."""
        while True:
            client = self.client
            if self.clustered:
                await self.call(client.initialize)
                node, url = random.choice(client.get_primaries()), urlsplit(self._url)
                host = f"[{node.host}]" if ":" in node.host else node.host
                address = f"{url.netloc.rpartition('@')[0]}@{host}:{node.port}"
                client = Redis.from_url(url._replace(netloc=address).geturl(), **self._options)
            try:
                async with client.pubsub() as subscription:
                    await asyncio.wait_for(subscription.subscribe(channel), self._timeout)
                    while message := await subscription.get_message(timeout=_RESUBSCRIBE_SECONDS):
                        yield message["data"] if message["type"] == "message" else None
            except _FAILURES as error:
                raise _unavailable(error) from None
            finally:
                if client is not self.client:
                    await client.aclose()
