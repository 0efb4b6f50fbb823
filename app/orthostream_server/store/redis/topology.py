"""Which server is the primary for a key, and how many replicas could take its place."""

import asyncio
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeVar

from redis.crc import key_slot

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.redis.node import Node, WrongNode
from orthostream_server.store.redis.url import Address, RedisUrl

T = TypeVar("T")

_SILENT_REPLICA_SECONDS = 5  # a working replica reports to its primary every second
_HANDOVER_SECONDS = 15  # for which a primary may go on taking writes after its replica was promoted


class Replication(NamedTuple):
    """What a server says of itself in INFO."""

    is_primary: bool
    history: str  # changes when the server restarts or is promoted
    promoted_from: str
    connected: int
    responsive: int

    @classmethod
    def read(cls, info: dict[str, Any]) -> "Replication":
        listed = (info.get(f"slave{number}", {}) for number in range(info.get("connected_slaves", 0)))
        replicas = [replica for replica in listed if replica.get("port")]  # `redis-cli --rdb` has none
        responsive = sum(replica["lag"] < _SILENT_REPLICA_SECONDS for replica in replicas)
        histories = str(info.get("master_replid")), str(info.get("master_replid2"))
        return cls(info["role"] == "master", *histories, len(replicas), responsive)


async def answers(calls: Iterable[Awaitable[T]]) -> list[T]:
    """What the servers that answer say. It is an error only if none does."""
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    for error in errors:
        if len(errors) == len(outcomes) or not isinstance(error, StoreUnavailable):
            raise error
    return [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]


class Topology(ABC):
    """Usable once `refresh` has returned."""

    primaries: dict[Node, str]  # each with a key that it holds, for trial writes

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self._url, self._timeout = url, timeout
        self._nodes: dict[Address, Node] = {}
        self._advisers: list[Node] = []  # those asked about the layout, with less patience

    @abstractmethod
    async def refresh(self) -> None: ...

    @abstractmethod
    def known_replicas(self, node: Node, seen: Replication) -> int:
        """At least as many as `promotable`, without asking anyone."""

    @abstractmethod
    async def promotable(self, node: Node, key: str, seen: Replication) -> int:
        """The replicas that are alive or were just promoted, and at least 1 if one that is away could be.

        A live replica that has a commit is preferred to one that comes back without it.
        Raises `WrongNode` if `node` has been replaced.
        """

    def primary(self, key: str) -> Node:
        return next(iter(self.primaries))

    async def close(self) -> None:
        for node in (*self._nodes.values(), *self._advisers):
            await node.close()

    def _node(self, address: Address) -> Node:
        if address not in self._nodes:
            self._nodes[address] = Node(address, self._url.options, self._timeout)
        return self._nodes[address]


def _probe_key(number: int = 0) -> str:
    return f"orthostream:probe:{number}"


def _replaced() -> WrongNode:
    return WrongNode("Redis has a new primary; retry shortly")


class FixedAddress(Topology):
    """Nobody here says whether a replica that left has died or been promoted, so it is missed for a while."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self.primaries = {self._node(url.addresses[0]): _probe_key()}
        self._replicas, self._missed_until, self._history = 0, 0.0, ""

    async def refresh(self) -> None:
        (node,) = self.primaries
        with suppress(StoreUnavailable):  # INFO may be hidden
            seen = Replication.read(await node.command("INFO", "replication"))
            self.known_replicas(node, seen)
            if not seen.is_primary:
                await node.reconnect()

    def known_replicas(self, node: Node, seen: Replication) -> int:
        now = time.monotonic()
        succeeded = seen.promoted_from == self._history
        if seen.responsive >= self._replicas or succeeded or now > self._missed_until:
            self._replicas, self._missed_until = seen.responsive, now + _HANDOVER_SECONDS
        if seen.is_primary:
            self._history = seen.history
        return self._replicas

    async def promotable(self, node: Node, key: str, seen: Replication) -> int:
        return self.known_replicas(node, seen)


class _SentinelView(NamedTuple):
    epoch: int
    steady: bool  # this sentinel is leading no failover
    primary: Address
    known: int
    promotable: int


class Sentinels(Topology):
    """All of them are asked, since only the one that leads a failover knows of it at first."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._advisers = [Node(address, url.sentinel_options, timeout / 4) for address in url.addresses]
        self._views: list[_SentinelView] = []
        self._trusted_until = 0.0

    async def refresh(self) -> None:
        views = await answers(sentinel.call(self._view) for sentinel in self._advisers)
        # An older epoch is usually a sentinel that has yet to hear. If it lasts, they have been set up anew.
        if time.monotonic() < self._trusted_until and max(views).epoch < max(self._views).epoch:
            raise StoreUnavailable("the sentinels that answer are behind; retry shortly")
        self._views, self.primaries = views, {self._node(max(views).primary): _probe_key()}
        self._trusted_until = time.monotonic() + _HANDOVER_SECONDS

    def known_replicas(self, node: Node, seen: Replication) -> int:
        if node not in self.primaries:
            raise _replaced()
        return max(view.known for view in self._views)

    async def promotable(self, node: Node, key: str, seen: Replication) -> int:
        await self.refresh()
        if node not in self.primaries:
            raise _replaced()
        return max(view.promotable for view in self._views if view.primary == node.address)

    async def _view(self, sentinel: Any) -> _SentinelView:
        # In this order, a promotion that shows among the replicas shows in the primary's entry too.
        replicas = await sentinel.sentinel_slaves(self._url.sentinel_name)
        primary = await sentinel.sentinel_master(self._url.sentinel_name)
        steady = "failover_in_progress" not in primary["flags"]
        # An old primary is listed as a replica before it has become one, or has even answered.
        promotable = sum(
            not replica["is_sdown"]
            and (not steady or (replica["role-reported"] == "slave" and bool(replica["runid"])))
            for replica in replicas
        )
        # Sentinel promotes whichever server is there, however long it was away, even an old primary.
        promotable = promotable or int(any(int(replica["slave-priority"]) for replica in replicas))
        address = primary["ip"], int(primary["port"])
        return _SentinelView(int(primary["config-epoch"]), steady, address, len(replicas), promotable)


class Cluster(Topology):
    def __init__(self, url: RedisUrl, timeout: float) -> None:
        super().__init__(url, timeout)
        self._ranges: list[tuple[int, int, Node]] = []
        self._known: dict[Node, int] = {}
        self._members: list[Address] = []

    async def refresh(self) -> None:
        # A few at once, in case one is down or behind the news. The URL's hosts are the last resort.
        sample = random.sample(self._members, min(len(self._members), 3))
        try:
            layouts = await answers(self._layout(address) for address in sample or self._url.addresses)
        except StoreUnavailable:
            layouts = await answers(self._layout(address) for address in self._url.addresses)
        info, slots, host = max(layouts, key=lambda layout: int(layout[0]["cluster_current_epoch"]))
        if not slots:
            raise StoreUnavailable("the Redis cluster has no slots assigned; retry shortly")
        has_spares = int(info["cluster_known_nodes"]) > int(info["cluster_size"])
        self._ranges, self._known, members = [], {}, set()
        for first, last, *servers in slots:
            addresses = [((server[0] or b"").decode() or host, server[1]) for server in servers]
            node = self._node(addresses[0])
            self._ranges.append((first, last, node))
            self._known[node] = max(len(addresses) - 1, int(has_spares))  # a spare may be about to join it
            members.update(addresses)
        self._members = sorted(members)
        self.primaries = {node: _key_between(first, last) for first, last, node in self._ranges}

    def primary(self, key: str) -> Node:
        slot = key_slot(key.encode())
        for first, last, node in self._ranges:
            if first <= slot <= last:
                return node
        raise StoreUnavailable("no node of the Redis cluster serves this stream; retry shortly")

    def known_replicas(self, node: Node, seen: Replication) -> int:
        if node not in self._known:
            raise _replaced()
        return self._known[node]

    async def promotable(self, node: Node, key: str, seen: Replication) -> int:
        # The primary itself is asked: it hears in one message that it has lost a replica and its slots.
        lines = [line.split() for line in (await node.command("CLUSTER", "NODES")).decode().splitlines()]
        own_id, _, _, *rest = next(line for line in lines if "myself" in line[2])
        spans = [span.split("-") for span in rest[5:] if not span.startswith("[")]
        if not any(int(span[0]) <= key_slot(key.encode()) <= int(span[-1]) for span in spans):
            raise _replaced()
        followers = [(line[1], set(line[2].split(","))) for line in lines if line[3] == own_id]
        replicas = [(place, flags) for place, flags in followers if not flags & {"nofailover", "noaddr"}]
        if alive := sum("fail" not in flags for _, flags in replicas):
            return alive
        # A cluster promotes a replica that was frozen or cut off, but not one that has restarted since.
        exited = await asyncio.gather(*(_has_exited(place, self._timeout / 8) for place, _ in replicas))
        return int(not all(exited))

    async def _layout(self, address: Address) -> tuple[dict[str, Any], list[Any], str]:
        adviser = next((node for node in self._advisers if node.address == address), None)
        if adviser is None:
            self._advisers.append(adviser := Node(address, self._url.options, self._timeout / 4))
        return await adviser.command("CLUSTER INFO"), await adviser.command("CLUSTER", "SLOTS"), address[0]


async def _has_exited(place: str, patience: float) -> bool:
    """Whether nothing listens at a node's address, which CLUSTER NODES gives as HOST:PORT@BUS."""
    host, _, port = place.partition("@")[0].rpartition(":")
    try:
        _, connection = await asyncio.wait_for(asyncio.open_connection(host, int(port)), patience)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    connection.close()
    return False


@cache
def _key_between(first: int, last: int) -> str:
    return next(key for key in map(_probe_key, count()) if first <= key_slot(key.encode()) <= last)
