"""Redis with replicas, under Sentinel or as a cluster, and the faults that make it fail over.

Redis's own timers are shortened, so that a failover takes seconds. Each fault returns once a new primary is chosen.
"""

import time
from contextlib import ExitStack, suppress

import redis

from tests.processes import RedisServer, Sentinel, eventually, free_port, redis_cluster

PASSWORD = "secret"


def replication(node):
    with suppress(redis.RedisError):
        return node.client.info("replication")
    return {}


class Replicated(ExitStack):
    """`stream` says which shard a fault strikes."""

    paused = None

    def shard(self, stream):
        """Its primary and then its replicas, once they all follow it."""

        def whole():
            with suppress(redis.RedisError):
                primary = self.primary(stream)
                reports = {node: replication(node) for node in self.nodes}
                linked = (node for node in self.nodes if reports[node].get("master_link_status") == "up")
                replicas = [node for node in linked if reports[node]["master_port"] == primary.port]
                return len(replicas) == self.replicas and self.agrees(primary) and [primary, *replicas]

        return eventually(whole, 120, 0.2)

    def is_replaced(self, stream, old):
        with suppress(redis.RedisError):
            return self.primary(stream) is not old
        return False

    def await_successor(self, stream, old):
        eventually(lambda: self.is_replaced(stream, old), 120, 0.2)

    def kill_primary(self, stream):
        primary, *_ = self.shard(stream)
        primary.kill()
        self.await_successor(stream, primary)
        return primary.start

    def pause_primary(self, stream):
        primary, *_ = self.shard(stream)
        primary.pause()
        self.paused = primary
        self.await_successor(stream, primary)
        self.paused = None
        return primary.resume


class UnderSentinel(Replicated):
    def __init__(self, folder, replicas=2, sentinels=3):
        super().__init__()
        login = {"requirepass": PASSWORD, "masterauth": PASSWORD}
        first = self.enter_context(RedisServer(folder, **login))
        follow = login | {"replicaof": f"127.0.0.1 {first.port}"}
        self.replicas = replicas
        self.nodes = [first, *(self.enter_context(RedisServer(folder, **follow)) for _ in range(replicas))]
        self.sentinels = [
            self.enter_context(Sentinel(folder, first, "main", PASSWORD, quorum=sentinels // 2 + 1))
            for _ in range(sentinels)
        ]
        for sentinel in self.sentinels:
            timers = "INFO-PERIOD 500 PUBLISH-PERIOD 400 PING-PERIOD 200 ASK-PERIOD 200 TILT-PERIOD 1000"
            sentinel.client.execute_command("SENTINEL", "DEBUG", *timers.split())
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/main?sentinel_password=sentinel-{PASSWORD}"
        self.shard(None)

    def primary(self, stream):
        port = self.sentinels[0].client.sentinel_master("main")["port"]
        return next(node for node in self.nodes if node.port == port)

    def agrees(self, primary):
        for sentinel in self.sentinels:
            named, replicas = sentinel.client.sentinel_master("main"), sentinel.client.sentinel_slaves("main")
            ready = [one for one in replicas if (one["flags"], one["master-link-status"]) == ("slave", "ok")]
            found = named["port"], named["flags"], named["num-other-sentinels"], len(ready)
            if found != (primary.port, "master", len(self.sentinels) - 1, self.replicas):
                return False
        return True

    def planned(self, stream, manner=""):
        primary, *_ = self.shard(stream)

        def begun():
            with suppress(redis.ResponseError):  # no replica is fit just now
                return self.sentinels[-1].client.sentinel_failover("main")

        eventually(begun, pause=0.2)
        self.await_successor(stream, primary)


class ClusterWithReplicas(Replicated):
    replicas = 1

    def __init__(self, folder):
        super().__init__()
        options = {"cluster_node_timeout": 1000, "cluster_require_full_coverage": "no"}
        options |= {"repl_ping_replica_period": 1}
        primaries = self.enter_context(redis_cluster(folder, **options))
        self.nodes = list(primaries)
        for primary in primaries:
            bus = free_port()
            replica = self.enter_context(
                RedisServer(folder, cluster_enabled="yes", cluster_port=bus, **options)
            )
            primary.client.execute_command("CLUSTER MEET", "127.0.0.1", replica.port, bus)
            self.nodes.append(replica)
        for primary, replica in zip(primaries, self.nodes[3:], strict=True):
            eventually(lambda primary=primary, replica=replica: self._follow(primary, replica))
        self.url = "redis://" + ",".join(f"127.0.0.1:{node.port}" for node in primaries)

    def _follow(self, primary, replica):
        with suppress(redis.ResponseError):  # they have not met yet
            return replica.client.execute_command("CLUSTER", "REPLICATE", primary.client.cluster("MYID"))

    def _running(self):
        return [node for node in self.nodes if node.process.poll() is None and node is not self.paused]

    def primary(self, stream):
        client = self._running()[0].client
        slot = client.cluster("KEYSLOT", stream)
        ranges = client.execute_command("CLUSTER", "SLOTS")
        ports = [server[1] for first, last, server, *_ in ranges if first <= slot <= last]
        if not ports:
            raise redis.RedisError("nobody is known to serve the slot")
        return next(node for node in self.nodes if node.port == ports[0])

    def agrees(self, primary):
        views = [node.client.execute_command("CLUSTER", "NODES") for node in self.nodes]
        return all(b"fail" not in view and view.count(b"slave") == 3 for view in views)

    def planned(self, stream, manner=""):
        """`manner` may be FORCE or TAKEOVER, which do not wait for the replica to catch up."""
        primary, replica = self.shard(stream)
        while not self.is_replaced(stream, primary):
            with suppress(redis.RedisError):  # it is loading, or has been promoted and the news is on its way
                replica.client.execute_command("CLUSTER", "FAILOVER", *manner.split())
            time.sleep(0.5)
