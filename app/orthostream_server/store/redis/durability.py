"""Holds a write's answer until neither a crash nor a failover can undo it.

With `appendfsync always`, a server syncs a write before it answers or acknowledges it. A failover may promote any
live replica, and the old primary goes on taking writes for a while, so every one of them must acknowledge.
A primary whose replicas are all away must not answer alone if one of them could be promoted when it comes back.
"""

import time
from contextlib import suppress
from typing import Any

from orthostream_server.errors import StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.store.redis import scripts
from orthostream_server.store.redis.node import SLOWEST_TRANSFER, Denied, Node, WrongNode
from orthostream_server.store.redis.topology import Replication, Topology

Command = tuple[Any, ...]

_SYNCED = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_RECHECK_SECONDS = 1
_ACCEPT = "or set ORTHOSTREAM_REDIS_ACCEPT_LOSS=true to run with that risk"


class UnsafeRedis(StoreUnavailable):
    pass


class Durability:
    """Of one primary."""

    def __init__(self, node: Node, topology: Topology, settings: Settings) -> None:
        self.warnings: list[str] = []
        self._node, self._topology = node, topology
        self._accept_loss, self._least = settings.redis_accept_loss, settings.redis_wait_replicas
        self._expected = self._least  # the replicas that the last write needed
        self._checked = ("", 0.0)  # the server's history, and when
        self._failing = False

    async def check_settings(self) -> None:
        """Raises `UnsafeRedis`."""
        found: dict[str, Any] = {}
        with suppress(Denied):
            found["maxmemory-policy"] = (await self._node.command("INFO", "memory")).get("maxmemory_policy")
        shows_info = bool(found)
        with suppress(Denied):
            found |= await self._node.command("CONFIG GET", "maxmemory-policy", *_SYNCED)
        # The volatile policies count too: receipts have an expiry.
        if (policy := found.get("maxmemory-policy") or "noeviction") != "noeviction":
            raise UnsafeRedis(
                f"Redis can evict stored events (maxmemory-policy is {policy}); set it to noeviction"
            )
        risk = mend = ""
        if not shows_info or not _SYNCED.keys() <= found.keys():
            risk = "Redis hides its configuration, so it may evict or lose acknowledged events"
            mend = "allow this user INFO and CONFIG GET"
        elif wrong := [f"{name} {value}" for name, value in _SYNCED.items() if found[name] != value]:
            risk = "Redis does not fsync every write, so a crash can lose acknowledged events"
            mend = f"set {' and '.join(wrong)}"
        if risk and not self._accept_loss:
            raise UnsafeRedis(f"{risk}; {mend}, {_ACCEPT}")
        accepted = "ORTHOSTREAM_REDIS_ACCEPT_LOSS is set, so a failover can lose acknowledged events"
        self.warnings = [f"{risk}; {mend}" if risk else accepted] if self._accept_loss else []

    async def write(self, key: str, command: Command, size: int = 0) -> Any:
        """Run a command on `key` that is safe to repeat."""
        try:
            if self._failing:  # so that refused requests do not pile up on a primary that cannot confirm them
                await self._confirmed(key, ("PING",), 0)
            answer = await self._confirmed(key, command, size)
        except StoreUnavailable:
            self._failing = True
            raise
        self._failing = False
        return answer

    async def _confirmed(self, key: str, command: Command, size: int) -> Any:
        while True:
            asked = self._expected
            answer, acknowledged, seen = await self._send(key, command, asked, size)
            self._expected = needed = await self._needed(key, acknowledged, seen) if seen else self._least
            if acknowledged >= needed:
                return answer
            if needed <= asked:
                raise StoreUnavailable(
                    f"only {acknowledged} of {needed} Redis replicas confirmed a write; retry shortly"
                )

    async def _send(
        self, key: str, command: Command, replicas: int, size: int
    ) -> tuple[Any, int, Replication | None]:
        patience = round(1000 * (min(self._node.timeout / 2, 2) + size / SLOWEST_TRANSFER / 2))

        async def send(client: Any) -> list[Any]:
            # WAIT covers only what came before its own connection's last write, so all of this shares one
            # connection. The command may be a repeat that writes nothing, so a mark follows it.
            pipeline = client.pipeline(transaction=False).execute_command(*command)
            if replicas:
                pipeline.eval(scripts.MARK, 1, _beside(key)).wait(replicas, patience)
            if not self._accept_loss:
                pipeline.info("replication")
            return await pipeline.execute()

        answers = await self._node.call(send, size)
        seen = None if self._accept_loss else Replication.read(answers[-1])
        return answers[0], answers[2] if replicas else 0, seen

    async def _needed(self, key: str, acknowledged: int, seen: Replication) -> int:
        if not seen.is_primary:
            await self._node.reconnect()
            raise WrongNode("this Redis is not the primary; retry shortly")
        history, when = self._checked
        if history != seen.history or time.monotonic() > when + _RECHECK_SECONDS:
            await self.check_settings()
            self._checked = seen.history, time.monotonic()
        promotable = self._topology.known_replicas(self._node, seen)
        if acknowledged < promotable:
            promotable = await self._topology.promotable(self._node, key, seen)
        return max(promotable, seen.responsive, min(seen.connected, 1), self._least)


def _beside(key: str) -> str:
    """Another key that a cluster keeps in the same slot."""
    return f"{key}:mark" if "{" in key else f"orthostream:{{{key}}}:mark"
