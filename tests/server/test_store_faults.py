"""Stores that are misconfigured, full, down or failing over."""

import asyncio
import fcntl
import sqlite3
from contextlib import closing

import pytest

from orthostream.errors import FormatError, InputError
from orthostream_server.errors import StoreUnavailable
from orthostream_server.store.base import CHUNK_BYTES, Commit, Entry, Ref
from tests.processes import RedisServer, redis_cluster
from tests.server.samples import receipts_of, until_available

pytestmark = pytest.mark.anyio

REF = Ref("stream", "one")

LARGE = bytes(range(256)) * 2048
SIZES = pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])


def commit(sequence, data=b"data", receipts=None):
    return Commit("writer", sequence, data, receipts or {})


async def with_stream(store):
    await store.create(REF, 0, [b"state"], [])
    return store


async def log_of(store):
    return [entry.data for entry in await store.read(REF, 0, 2**50)]


async def test_receipts_last_their_time_and_then_go(open_store, store_settings):
    store = await with_stream(await open_store(idempotency_seconds=1, **store_settings))
    clock = asyncio.get_running_loop().time
    start = clock()
    await store.append(REF, commit(1, receipts={b"first": b"digest"}))
    for sequence in range(2, 200):
        await store.append(REF, commit(sequence, receipts={b"%d" % sequence: b"digest"}))
        if b"first" not in await receipts_of(store, REF):
            break
        await asyncio.sleep(0.1)
    assert clock() - start >= 1
    assert isinstance(await store.append(REF, commit(200, receipts={b"first": b"digest"})), Entry)


@SIZES
async def test_a_commit_that_redis_gets_twice_or_late_is_applied_once(open_store, redis_url, data):
    store = await with_stream(await open_store(redis_url=redis_url))
    first = commit(1, data, {b"key": b"digest"})
    assert await store.append(REF, first) == await store.append(REF, first)
    await store.append(REF, commit(2, b"second"))
    with pytest.raises(StoreUnavailable):
        await store.append(REF, commit(1, data))
    assert await log_of(store) == [data, b"second"]


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-ttl"])
async def test_a_redis_that_can_evict_is_refused(open_store, redis_server, policy):
    redis_server.client.config_set("maxmemory-policy", policy)
    with pytest.raises(InputError, match=f"{policy}.*noeviction"):
        await open_store(redis_url=redis_server.url)
    assert redis_server.client.keys() == []


@pytest.mark.parametrize(
    "setting", [("appendonly", "no"), ("appendfsync", "everysec"), ("no-appendfsync-on-rewrite", "yes")]
)
async def test_a_redis_that_does_not_fsync_is_refused_unless_loss_is_accepted(
    open_store, redis_server, setting
):
    running = await open_store(redis_url=redis_server.url)
    redis_server.client.config_set(*setting)
    with pytest.raises(InputError, match=f"set {setting[0]}.*ACCEPT_LOSS"):
        await open_store(redis_url=redis_server.url)
    for refused in (with_stream(running), running.check()):
        with pytest.raises(StoreUnavailable, match="does not fsync"):
            await refused
    store = await with_stream(await open_store(redis_url=redis_server.url, redis_accept_loss=True))
    await store.append(REF, commit(1))
    assert "does not fsync" in (await store.check())[0]


@pytest.mark.parametrize("hidden", [["-info"], ["-config"], ["-info", "-config"]])
async def test_a_redis_that_hides_its_settings_is_refused_too(open_store, redis_server, hidden):
    redis_server.client.execute_command("ACL SETUSER default", *hidden)
    with pytest.raises(InputError, match=r"hides its configuration.*ACCEPT_LOSS"):
        await open_store(redis_url=redis_server.url)
    store = await with_stream(await open_store(redis_url=redis_server.url, redis_accept_loss=True))
    await store.append(REF, commit(1))
    assert await log_of(store) == [b"data"]
    assert "hides its configuration" in (await store.check())[0]


async def test_a_urls_options_cannot_break_the_protocol(open_store, redis_url):
    store = await with_stream(await open_store(redis_url=f"{redis_url}?protocol=3&decode_responses=true"))
    await store.append(REF, commit(1))
    assert await log_of(store) == [b"data"]
    for bad in (f"{redis_url}?protocl=3", f"{redis_url},{redis_url.removeprefix('redis://')}"):
        with pytest.raises(InputError, match="URL"):
            await open_store(redis_url=bad)


async def test_a_bad_url_or_password_is_refused_without_repeating_it(open_store, redis_program, tmp_path):
    with RedisServer(tmp_path, requirepass="right") as redis:
        wrong = redis.url.replace("right", "hunter2")
        for url in (wrong, wrong.replace("redis:", "http:"), redis.url.replace(":right@", ""), f"{wrong}x"):
            with pytest.raises(InputError) as refusal:
                await open_store(redis_url=url)
            assert "hunter2" not in str(refusal.value)


@SIZES
async def test_a_full_redis_refuses_whole_commits_and_can_be_compacted(open_store, redis_server, data):
    store, client = await with_stream(await open_store(redis_url=redis_server.url)), redis_server.client
    last = await store.append(REF, commit(1, bytes(4_000_000)))
    client.config_set("maxmemory", 3_000_000)
    with pytest.raises(StoreUnavailable, match="full"):
        await store.append(REF, commit(2, data, {b"key": b"digest"}))
    with pytest.raises(StoreUnavailable, match="full"):
        await store.create(Ref("another", "one"), 0, [b"state"], [])
    with pytest.raises(StoreUnavailable, match="full"):
        await store.check()
    assert [head.end for head, _ in await store.heads()] == [last.end]
    assert await receipts_of(store, REF) == {}
    await store.lease(REF, "worker", 60)
    await store.save(REF, "worker", last.end, [b"small", b"state"])
    await store.trim(REF, "worker", last.end.position)
    assert isinstance(await until_available(lambda: store.append(REF, commit(3))), Entry)


async def test_deleting_leaves_nothing_lasting_in_redis(open_store, redis_server):
    store, client = await with_stream(await open_store(redis_url=redis_server.url)), redis_server.client
    await store.append(REF, commit(1, receipts={b"key": b"digest"}))
    await store.delete(REF)
    assert [key for key in client.scan_iter() if not 0 < client.ttl(key) <= 600] == [b"orthostream:format"]


@SIZES
async def test_redis_frozen_then_killed_then_back(open_store, redis_server, data):
    store = await with_stream(await open_store(redis_url=redis_server.url, store_timeout=0.5))
    await until_available(lambda: store.append(REF, commit(1, b"acknowledged")))
    for fault in (redis_server.pause, redis_server.kill):
        fault()
        with pytest.raises(StoreUnavailable):
            await store.append(REF, commit(2, data))
    redis_server.start()
    await until_available(lambda: store.append(REF, commit(3, b"after")))
    assert await log_of(store) == [b"acknowledged", b"after"]


async def test_a_locked_sqlite_file_refuses_writes_and_still_reads(open_store, tmp_path):
    store = await with_stream(await open_store(store_timeout=0.2))
    with closing(sqlite3.connect(tmp_path / "data/orthostream.db")) as stalled:
        stalled.execute("BEGIN IMMEDIATE")
        attempts = await asyncio.gather(
            *(store.append(REF, commit(n)) for n in range(50)), return_exceptions=True
        )
        assert {type(attempt) for attempt in attempts} == {StoreUnavailable}
        assert await log_of(store) == []
    await store.append(REF, commit(50))
    assert await log_of(store) == [b"data"]


async def test_a_full_sqlite_file_refuses_whole_commits(open_store):
    store = await with_stream(await open_store())
    await store._write(lambda database: database.execute("PRAGMA max_page_count = 64").fetchone())
    with pytest.raises(StoreUnavailable, match="full"):
        await store.append(REF, commit(1, bytes(2_000_000), {b"key": b"digest"}))
    assert (await log_of(store), await receipts_of(store, REF)) == ([], {})
    with pytest.raises(StoreUnavailable, match="full"):
        await store.check()
    await store._write(lambda database: database.execute("PRAGMA max_page_count = 10000").fetchone())
    assert await store.check() == []


async def test_an_old_sqlite_is_refused_at_once(open_store, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(InputError, match=r"3\.35"):
        await open_store()


async def test_sqlite_writers_take_turns_under_a_lock_that_covers_checkpoints(open_store, tmp_path):
    store = await with_stream(await open_store(store_timeout=0.2))
    with (tmp_path / "data/orthostream.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StoreUnavailable, match="lock"):
            await store.append(REF, commit(1))
    assert isinstance(await store.append(REF, commit(2)), Entry)


async def test_other_writes_go_between_the_steps_of_an_import_and_a_delete(open_store, tmp_path):
    store, large = await with_stream(await open_store()), Ref("large", "one")
    pages = [{b"%d.%d" % (page, n): b"digest" for n in range(2000)} for page in range(10)]

    def receipts_stored():
        with closing(sqlite3.connect(tmp_path / "data/orthostream.db")) as database:
            return database.execute("SELECT count(*) FROM receipts").fetchone()[0]

    for job, final in ((store.create(large, 0, [b"state"], pages), 20_000), (store.delete(large), 0)):
        running, partly = asyncio.create_task(job), False
        while not running.done() or receipts_stored() != final:
            await store.append(REF, commit(1))
            listed = [head.ref for head, _ in await store.heads()]
            if 0 < receipts_stored() < 20_000:
                partly = True
                assert listed == [REF]
        await running
        assert partly


async def test_sqlite_gives_a_deleted_streams_space_back(open_store, tmp_path):
    store = await with_stream(await open_store())
    await store.append(REF, commit(1, bytes(40_000_000)))
    await store.delete(REF)
    with closing(sqlite3.connect(tmp_path / "data/orthostream.db")) as database:
        assert database.execute("PRAGMA page_count").fetchone()[0] * 16384 < 20_000_000


async def test_a_newer_sqlite_file_is_refused_untouched(open_store, tmp_path):
    path = tmp_path / "data/orthostream.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")
    before = path.read_bytes()
    with pytest.raises(FormatError, match="upgrade"):
        await open_store()
    assert path.read_bytes() == before


async def test_a_newer_redis_store_is_refused_untouched(open_store, redis_server):
    redis_server.client.set("orthostream:format", 99)
    with pytest.raises(FormatError, match="upgrade"):
        await open_store(redis_url=redis_server.url)
    assert redis_server.client.mget(redis_server.client.keys()) == [b"99"]


async def test_a_cluster_waits_for_replicas_and_follows_a_moved_slot(open_store, redis_program, tmp_path):
    with redis_cluster(tmp_path) as nodes:
        store = await with_stream(await open_store(redis_url=nodes[0].url))
        waiting = await open_store(redis_url=nodes[1].url, redis_wait_replicas=1, store_timeout=2)
        with pytest.raises(StoreUnavailable, match="replicas"):
            await waiting.append(REF, commit(1, b"before"))
        source, target, _ = sorted(nodes, key=lambda node: not node.client.keys("*:head"))
        slot = source.client.cluster("KEYSLOT", REF.name)
        source_id, target_id = (node.client.cluster("MYID") for node in (source, target))
        target.client.cluster("SETSLOT", slot, "IMPORTING", source_id)
        source.client.cluster("SETSLOT", slot, "MIGRATING", target_id)
        while keys := source.client.cluster("GETKEYSINSLOT", slot, 100):
            source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
        for node in (target, source):
            node.client.cluster("SETSLOT", slot, "NODE", target_id)
        await until_available(lambda: store.append(REF, commit(2, b"after")))
        assert await log_of(store) == [b"before", b"after"]
        assert target.client.keys("*:log")


async def test_redis_takes_a_large_commit_in_short_commands_and_keeps_none_of_it(open_store, tmp_path):
    with RedisServer(tmp_path, proto_max_bulk_len=CHUNK_BYTES) as redis:
        store, ref = await open_store(redis_url=redis.url), Ref("large", "one")
        await store.create(ref, 0, [b"state"], [])
        data = bytes(CHUNK_BYTES + 1)
        first, again, _, refused = [
            await store.append(ref, Commit("writer", number, data, {key: b"digest"}))
            for number, key in ((1, b"a"), (1, b"a"), (2, b"b"), (3, b"b"))
        ]
        assert (again, refused) == (first, {b"b": b"digest"})
        await store.lease(ref, "holder", 60)
        await store.save(ref, "holder", first.end, [b"state"])
        await store.trim(ref, "holder", first.end.position)
        assert [redis.client.ttl(key) for key in redis.client.keys("*log:*")] == [-1]
        await store.delete(ref)
        assert [key for key in redis.client.keys("*{large}*") if b":writer:" not in key] == []
