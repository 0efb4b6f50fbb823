"""One suite for every store and every way of reaching one."""

import asyncio
import itertools
import shutil
import subprocess
from contextlib import ExitStack, aclosing

import pytest

from orthostream.errors import LimitError
from orthostream_server.errors import LeaseLost, NoSuchStream
from orthostream_server.store.base import CHUNK_BYTES, Commit, Cursor, Entry, Ref
from tests.processes import RedisServer, Sentinel, free_port, redis_cluster
from tests.server.samples import receipts_of

pytestmark = pytest.mark.anyio

STATE = [b"first", b"second", b"third"]
_sequence = itertools.count(1)


def _with_tls(stack, folder):
    key, certificate, port = folder / "key.pem", folder / "certificate.pem", free_port()
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*command.split(), *names], check=True, capture_output=True)
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    stack.enter_context(RedisServer(folder, requirepass="p@ss/word", **tls))
    return f"rediss://:p%40ss%2Fword@127.0.0.1:{port}/2?ssl_ca_certs={certificate}"


def _through_sentinel(stack, folder):
    primary = stack.enter_context(RedisServer(folder, requirepass="secret"))
    sentinel = stack.enter_context(Sentinel(folder, primary, "main", "secret"))
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # the first is down
    return f"redis+sentinel://:secret@{hosts}/main/1?sentinel_password=sentinel-secret"


def _valkey(stack, folder):
    if not shutil.which("valkey-server"):
        pytest.skip("valkey-server is not on the PATH")
    return stack.enter_context(RedisServer(folder, "valkey-server")).url


DEPLOYMENTS = {
    "sqlite": None,
    "redis": lambda stack, folder: stack.enter_context(RedisServer(folder)).url,
    "valkey": _valkey,
    "cluster": lambda stack, folder: stack.enter_context(redis_cluster(folder, requirepass="secret"))[0].url,
    "tls": _with_tls,
    "sentinel": _through_sentinel,
}


@pytest.fixture(scope="module", params=list(DEPLOYMENTS))
def url(request, tmp_path_factory):
    with ExitStack() as stack:
        if start := DEPLOYMENTS[request.param]:
            request.getfixturevalue("redis_program")
        yield start and start(stack, tmp_path_factory.mktemp(request.param))


@pytest.fixture
async def store(open_store, url):
    return await open_store(redis_url=url)


@pytest.fixture
async def ref(store, name):
    assert await store.create(Ref(name, "one"), 12.5, STATE, [])
    return Ref(name, "one")


def commit(data=b"data", receipts=None, writer="writer"):
    return Commit(writer, next(_sequence), data, receipts or {})


async def everything(store, ref):
    return await store.read(ref, 0, 2**50)


async def test_a_new_stream_is_its_first_checkpoint(store, ref):
    head = await store.head(ref.name)
    assert (head.ref, head.created, head.saved) == (ref, 12.5, head.end.position)
    assert await store.load(ref) == (head.end, STATE)
    assert await everything(store, ref) == []
    assert await store.check() == []


async def test_a_name_is_taken_once(store, name):
    made = await asyncio.gather(*(store.create(Ref(name, f"i{n}"), 0, [b"%d" % n], []) for n in range(8)))
    assert sum(made) == 1
    (head,) = [head for head, _ in await store.heads() if head.ref.name == name]
    assert (await store.load(head.ref))[1] == [b"%d" % made.index(True)]


async def test_writers_on_separate_connections_make_one_chain(store, ref, open_store, url):
    stores, start = [store, await open_store(redis_url=url)], (await store.head(ref.name)).end
    # More at once than redis-py's pool allows.
    commits = [commit(b"%d" % n, writer=f"w{n}") for n in range(300)]
    written = await asyncio.gather(*(stores[n % 2].append(ref, one) for n, one in enumerate(commits)))
    entries = await everything(store, ref)
    assert entries == sorted(written, key=lambda entry: entry.end)
    assert [entry.previous for entry in entries] == [
        start.token,
        *(entry.end.token for entry in entries[:-1]),
    ]
    assert (await store.head(ref.name)).end.position == start.position + sum(one.size for one in commits)


async def test_large_commits_join_the_chain_among_small_ones_and_are_refused_alike(
    store, ref, open_store, url
):
    other, large = await open_store(redis_url=url), bytes(range(256)) * 2048
    commits = [commit(b"%d" % n + large * (n % 3 == 0), {b"%d" % n: b"digest"}, f"w{n}") for n in range(30)]
    written = [await store.append(ref, commits[0])]
    written += await asyncio.gather(*((store, other)[n % 2].append(ref, commits[n]) for n in range(1, 30)))
    assert await store.append(ref, commit(large, {b"0": b"again"})) == {b"0": b"digest"}
    await store.lease(ref, "holder", 60)
    with pytest.raises(LeaseLost):
        await store.append(ref, commit(large), "stalled")
    entries = await everything(store, ref)
    assert entries == sorted(written, key=lambda entry: entry.end)
    assert [entry.previous for entry in entries[1:]] == [entry.end.token for entry in entries[:-1]]
    assert (await store.head(ref.name)).end == entries[-1].end
    assert len(await receipts_of(store, ref)) == 30
    await store.delete(ref)
    with pytest.raises(NoSuchStream):
        await store.append(ref, commit(large))


async def test_a_commit_of_several_chunks_is_one_entry(store, ref):
    large = bytes(range(251)) * (CHUNK_BYTES // 200)
    written = [await store.append(ref, commit(data)) for data in (b"a", large, b"c")]
    assert await everything(store, ref) == written
    await store.lease(ref, "holder", 60)
    await store.save(ref, "holder", written[1].end, STATE)
    await store.trim(ref, "holder", written[0].end.position)
    assert await everything(store, ref) == written[1:]
    await store.trim(ref, "holder", written[1].end.position)
    assert await everything(store, ref) == written[2:]


async def test_a_read_is_bounded_but_never_empty_handed(store, ref):
    large = bytes(range(256)) * 8192
    first, second, third = [await store.append(ref, commit(data)) for data in (b"a", large, b"c")]
    assert await store.read(ref, 1, second.end.position) == [first, second]
    assert await store.read(ref, first.end.position, first.end.position + 10) == [second]
    assert await store.read(ref, third.end.position, 2**50) == []
    assert second.data == large


async def test_a_very_large_commit_is_whole_or_absent_and_is_trimmed(store, ref):
    large = bytes(range(251)) * 40_000
    entry = await store.append(ref, commit(large, {b"k": b"d"}))
    assert await store.append(ref, commit(large, {b"k": b"d"})) == {b"k": b"d"}
    assert [found.data == large for found in await everything(store, ref)] == [True]
    await store.lease(ref, "worker", 60)
    await store.save(ref, "worker", entry.end, STATE)
    await store.trim(ref, "worker", entry.end.position)
    assert (await everything(store, ref), (await store.load(ref))[1]) == ([], STATE)


async def test_a_used_key_stops_the_whole_commit(store, ref):
    await store.append(ref, commit(receipts={b"k1": b"d1"}))
    assert await store.append(ref, commit(receipts={b"k1": b"other", b"k2": b"d2"})) == {b"k1": b"d1"}
    assert len(await everything(store, ref)) == 1
    assert await receipts_of(store, ref) == {b"k1": b"d1"}


async def test_a_commit_takes_more_receipts_than_lua_can_unpack(store, ref):
    receipts = {b"%d" % n: b"digest" for n in range(4500)}
    assert isinstance(await store.append(ref, commit(receipts=receipts)), Entry)
    assert await store.append(ref, commit(receipts=receipts)) == receipts


async def test_imported_receipts_count(store, name):
    await store.create(Ref(name, "one"), 0, STATE, [{b"k": b"d"}])
    assert await store.append(Ref(name, "one"), commit(receipts={b"k": b"d"})) == {b"k": b"d"}


async def test_a_recreated_stream_gets_nothing_of_the_old_one(store, ref):
    await store.lease(ref, "worker", 60)
    entry = await store.append(ref, commit(receipts={b"k": b"d"}))
    await store.set_note(ref, "worker", "note", b"old")
    await store.delete(ref)
    with pytest.raises(NoSuchStream):
        await store.head(ref.name)
    new = Ref(ref.name, "two")
    await store.create(new, 0, [b"new"], [])
    for late in (
        store.append(ref, commit()),
        store.save(ref, "worker", entry.end, STATE),
        store.set_note(ref, "worker", "note", b"late"),
        store.trim(ref, "worker", 10**6),
        store.lease(ref, "worker", 60),
        store.load(ref),
        store.delete(ref),
    ):
        with pytest.raises(NoSuchStream):
            await late
    assert (await store.load(new))[1] == [b"new"]
    assert (await everything(store, new), await receipts_of(store, new)) == ([], {})
    assert await store.note(new, "note") is None
    assert await store.lease(new, "another", 1) == 0
    assert [head.ref for head, _ in await store.heads() if head.ref.name == ref.name] == [new]


async def test_a_lease_has_one_holder_and_fences_the_last(store, ref):
    assert await store.lease(ref, "stalled", 60) == 0
    assert 0 < await store.lease(ref, "next", 60) <= 60
    entry = await store.append(ref, commit(), "stalled")
    assert await store.lease(ref, "stalled", 0) == 0
    assert await store.lease(ref, "next", 60) == 0
    for late in (
        store.append(ref, commit(), "stalled"),
        store.save(ref, "stalled", entry.end, [b"late"]),
        store.set_note(ref, "stalled", "note", b"late"),
        store.trim(ref, "stalled", 10**6),
    ):
        with pytest.raises(LeaseLost):
            await late
    assert (await everything(store, ref), (await store.load(ref))[1]) == ([entry], STATE)


async def test_trimming_stops_at_the_checkpoint(store, ref):
    await store.lease(ref, "worker", 60)
    first, second, third = [await store.append(ref, commit()) for _ in range(3)]
    await store.save(ref, "worker", second.end, [b"a", memoryview(b"b")])
    await store.save(ref, "worker", first.end, [b"older"])
    await store.save(ref, "worker", Cursor(third.end.position, "lost in a failover"), [b"foreign"])
    assert await store.load(ref) == (second.end, [b"a", b"b"])
    await store.trim(ref, "worker", third.end.position)
    assert await everything(store, ref) == [third]
    await store.save(ref, "worker", third.end, [b"c"])
    await store.trim(ref, "worker", third.end.position)
    assert (await store.head(ref.name)).trimmed == third.end.position
    fourth = await store.append(ref, commit())
    assert (await everything(store, ref), fourth.previous) == ([fourth], third.end.token)


async def test_a_reader_never_sees_a_mixed_checkpoint(store, ref):
    await store.lease(ref, "worker", 60)

    async def replace_often():
        for _ in range(10):
            end = (await store.append(ref, commit())).end
            await store.save(ref, "worker", end, [end.token.encode()] * 5)

    saving = asyncio.create_task(replace_often())
    while not saving.done():
        at, chunks = await store.load(ref)
        assert chunks == (STATE if at.token == "one" else [at.token.encode()] * 5)
    await saving


async def test_the_list_spans_every_node_and_carries_a_note(store, name):
    refs = [Ref(f"{name}-{n:02}", "one") for n in range(12)]
    for ref in reversed(refs):
        await store.create(ref, 0, STATE, [])
    await store.lease(refs[0], "worker", 60)
    await store.set_note(refs[0], "worker", "summary", b"note")
    listed = [(head.ref, note) for head, note in await store.heads("summary") if name in head.ref.name]
    assert listed == [(refs[0], b"note"), *((ref, None) for ref in refs[1:])]


async def test_the_number_of_streams_is_limited(store, ref, open_store, url):
    limited = await open_store(redis_url=url, max_streams=len(await store.heads()))
    with pytest.raises(LimitError, match="MAX_STREAMS"):
        await limited.create(Ref("one-more", "one"), 0, STATE, [])
    await store.delete(ref)
    assert await limited.create(ref, 0, STATE, [])


async def test_changes_are_announced(store, ref):
    async with asyncio.timeout(30), aclosing(store.changes()) as changes:
        assert await anext(changes) == set()
        await store.append(ref, commit())
        assert await anext(changes) == {ref.name}
