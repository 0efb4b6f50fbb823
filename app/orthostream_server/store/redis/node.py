"""One Redis server. Each has connections of its own, so that one which hangs holds up no other."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import ConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.redis.url import Address

T = TypeVar("T")
Operation = Callable[[Any], Awaitable[T]]  # takes a client

FAILURES = (exceptions.RedisError, OSError)
SLOWEST_TRANSFER = 20e6  # bytes a second
_CONCURRENT_CALLS = 64


class StoreFull(StoreUnavailable):
    pass


class WrongNode(StoreUnavailable):
    """The server is no longer the primary for this key."""


class Denied(StoreUnavailable):
    """The password is wrong, or the command is disabled or not this user's to run."""


def unavailable(error: BaseException) -> StoreUnavailable:
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreFull("Redis is full; raise its maxmemory or delete a stream")
    if isinstance(error, exceptions.ReadOnlyError | exceptions.MovedError):
        return WrongNode("this Redis is not the primary; retry shortly")
    refused = isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError)
    if refused or str(error).startswith(("unknown command", "unknown subcommand")):
        return Denied(
            "Redis refused a command; check its password and ACL, and that it is version 7 or later"
        )
    # Redis's own text can quote a command's arguments, and so a password: only its kind is passed on.
    return StoreUnavailable(f"Redis is not answering ({type(error).__name__}); retry shortly")


class Node:
    def __init__(self, address: Address, options: dict[str, Any], timeout: float) -> None:
        self.address, self.timeout = address, timeout
        ours: dict[str, Any] = {
            "protocol": 2,  # the answers are read in this one's shapes, whichever the URL asks for
            "decode_responses": False,
            "retry": Retry(NoBackoff(), 0),
            "socket_timeout": None,  # `call` sets a limit that fits the size
            "socket_connect_timeout": timeout,
            "socket_read_size": 2**20,
            "max_connections": 4 * _CONCURRENT_CALLS,
        }
        place: dict[str, Any] = {"host": address[0], "port": address[1]} if address[1] else {}
        self.client: Any = Redis.from_pool(ConnectionPool(**options | ours | place))
        self._calls = asyncio.Semaphore(_CONCURRENT_CALLS)
        self._silence: asyncio.Task[None] | None = None

    async def call(self, operation: Operation[T], size: int = 0) -> T:
        """Run an operation that is safe to repeat, and which moves up to `size` bytes."""
        if self._silence:
            raise unavailable(TimeoutError())
        try:
            async with asyncio.timeout(self.timeout + size / SLOWEST_TRANSFER), self._calls:
                try:
                    return await operation(self.client)
                except exceptions.ConnectionError:  # a pooled connection may have outlived its server
                    return await operation(self.client)
        except FAILURES as error:
            if isinstance(error, TimeoutError) and not self._silence:
                self._silence = asyncio.create_task(self._await_answer())
            if isinstance(error, exceptions.ReadOnlyError):
                await self.reconnect()
            raise unavailable(error) from None

    async def command(self, *command: Any) -> Any:
        return await self.call(lambda client: client.execute_command(*command))

    async def reconnect(self) -> None:
        """A connection stays with its server, even once the address has come to lead to another."""
        with suppress(*FAILURES):
            await self.client.connection_pool.disconnect(inuse_connections=False)

    async def close(self) -> None:
        if self._silence:
            self._silence.cancel()
        await self.client.aclose()

    async def _await_answer(self) -> None:
        """Meanwhile calls fail at once, or each would wait out a timeout of its own."""
        while self._silence:
            await self.reconnect()
            try:
                await asyncio.wait_for(self.client.ping(), self.timeout)
            except FAILURES as error:
                if isinstance(error, TimeoutError | exceptions.TimeoutError):
                    continue
            self._silence = None
