"""No acknowledged commit is lost in a failover, under the default settings, and a lost shard costs only its own."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager, suppress

import pytest

from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.base import Commit, Ref
from tests.failover import ClusterWithReplicas, UnderSentinel, replication
from tests.processes import RedisServer, eventually, free_port, redis_cluster
from tests.server.in_process import Process
from tests.server.samples import until_available

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("redis_program")]

REF = Ref("stream", "one")
_sequence = itertools.count(1)


def commit():
    number = next(_sequence)
    return Commit("writer", number, b"%d" % number, {})


@asynccontextmanager
async def losing_nothing(store):
    """Writes all the while. Gives a function that waits for some more writes to be acknowledged."""
    acknowledged = []

    async def write():
        while True:
            acknowledged.append((await until_available(lambda: store.append(REF, commit()))).data)
            await asyncio.sleep(0.01)

    async def carry_on():
        goal = len(acknowledged) + 20
        while len(acknowledged) < goal and not writing.done():
            await asyncio.sleep(0.02)
        assert not writing.done(), writing.exception()

    await until_available(lambda: store.create(REF, 0, [b"state"], []))
    writing = asyncio.create_task(write())
    try:
        await carry_on()
        yield carry_on
        await carry_on()
    finally:
        writing.cancel()
    stored = [entry.data for entry in await until_available(lambda: store.read(REF, 0, 2**50))]
    assert set(acknowledged) - set(stored) == set()
    assert len(stored) == len(set(stored))


@pytest.mark.parametrize(
    "deployment",
    [lambda folder: UnderSentinel(folder, replicas=1, sentinels=1), UnderSentinel, ClusterWithReplicas],
    ids=["one replica", "two replicas", "cluster"],
)
async def test_a_planned_failover_and_then_a_crash(open_store, tmp_path, deployment):
    with deployment(tmp_path) as redis:
        async with losing_nothing(await open_store(redis_url=redis.url, store_timeout=4)) as carry_on:
            await asyncio.to_thread(redis.planned, REF.name, "TAKEOVER")
            await carry_on()
            revive = await asyncio.to_thread(redis.kill_primary, REF.name)
            if len(redis.nodes) == 2:  # the survivor may not answer alone
                await asyncio.to_thread(revive)


async def refuses_writes(store):
    for refused in (store.append(REF, commit()), store.append(REF, commit()), store.check(everywhere=True)):
        with pytest.raises(StoreUnavailable, match=r"replicas|shards"):
            await refused


async def test_sentinel_cannot_promote_a_replica_that_missed_acknowledged_writes(open_store, tmp_path):
    with UnderSentinel(tmp_path, replicas=1, sentinels=1) as redis:
        store, (primary, replica) = await open_store(redis_url=redis.url, store_timeout=1), redis.shard(None)
        await until_available(lambda: store.create(REF, 0, [b"state"], []))
        kept = await until_available(lambda: store.append(REF, commit()))
        replica.kill()
        eventually(lambda: redis.sentinels[0].client.sentinel_slaves("main")[0]["is_sdown"])
        await refuses_writes(store)
        assert len(await store.read(REF, 0, 2**50)) == 2  # the second was refused before it was written
        primary.kill()
        replica.start()
        await asyncio.to_thread(redis.await_successor, None, primary)
        assert await until_available(lambda: store.read(REF, 0, 2**50)) == [kept]
        await refuses_writes(store)  # the old primary could be promoted in its turn


async def test_a_cluster_waits_for_a_frozen_replica_but_not_for_one_that_has_exited(open_store, tmp_path):
    with ClusterWithReplicas(tmp_path) as redis:
        primary, replica = redis.shard(REF.name)
        store = await open_store(redis_url=redis.url, store_timeout=1)
        await until_available(lambda: store.create(REF, 0, [b"state"], []))
        replica.pause()
        primary.client.execute_command("CLIENT KILL TYPE replica")  # as after `repl-timeout`
        eventually(lambda: b"slave,fail " in primary.client.execute_command("CLUSTER", "NODES"))
        await refuses_writes(store)
        replica.kill()
        await until_available(lambda: store.append(REF, commit()))


@asynccontextmanager
async def fixed_address(targets):
    """Leads each new connection to the last of `targets`, as a DNS name or a virtual address does."""

    async def pipe(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)
        writer.close()

    async def connect(reader, writer):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", targets[-1].port)
        await asyncio.gather(pipe(reader, to_redis), pipe(from_redis, writer))

    proxy = await asyncio.start_server(connect, "127.0.0.1", 0)
    yield f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    proxy.close()


async def test_a_failover_behind_a_fixed_address(open_store, tmp_path):
    with RedisServer(tmp_path) as old, RedisServer(tmp_path, replicaof=f"127.0.0.1 {old.port}") as new:
        eventually(lambda: replication(new)["master_link_status"] == "up")
        async with fixed_address(targets := [old]) as url:
            store = await open_store(redis_url=url, store_timeout=1)
            async with losing_nothing(store):
                new.client.replicaof("NO", "ONE")
                with pytest.raises(StoreUnavailable):
                    await store.check()
                targets.append(new)
                old.client.replicaof("127.0.0.1", new.port)


@pytest.mark.parametrize("fault", ["kill", "pause"])
async def test_a_shard_that_is_down_costs_only_its_own_streams(open_store, tmp_path, fault):
    with redis_cluster(tmp_path, cluster_require_full_coverage="no") as nodes:
        url = "redis://" + ",".join(f"127.0.0.1:{port}" for port in (free_port(), *(n.port for n in nodes)))
        before, refs = (
            await open_store(redis_url=url, store_timeout=1),
            [Ref(f"s{n}", "one") for n in range(9)],
        )
        for ref in refs:
            await until_available(lambda ref=ref: before.create(ref, 0, [b"state"], []))
        await before.heads()
        down = next(node for node in nodes if node.client.keys("orthostream:streams"))  # the worst to lose
        healthy = [ref for ref in refs if not down.client.keys(f"*{{{ref.name}}}:head")]
        getattr(down, fault)()

        for store in (before, await open_store(redis_url=url, store_timeout=1)):
            assert [head.ref for head, _ in await store.heads() if head.reachable] == healthy
            await store.append(healthy[0], commit())
            assert "1 of 3" in (await store.check())[0]
            with pytest.raises(StoreUnavailable):
                await store.check(everywhere=True)
        assert 0 < len(healthy) < len(await before.heads()) == len(refs)


async def test_a_replica_whose_clock_is_a_day_fast_logs_the_true_time(open_store, redis_url, monkeypatch):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 86_400)
    api = Process(await open_store(redis_url=redis_url))
    await api.create()
    activity = (await api.post(100)).progress.activity
    assert abs(activity.last_event - true_time()) < 60
    assert activity.worker_lag(true_time() + 100) > 40
