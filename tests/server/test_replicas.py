"""Copies of a stream in several processes, played here by several `Replicas` on one store."""

import asyncio
import json
import pickle
import shutil

import pytest

from orthostream import storage
from orthostream_server.errors import BrokenStream, Conflict, LeaseLost, Overloaded, StoreUnavailable
from orthostream_server.store.base import Commit
from orthostream_server.streams import catalogue
from orthostream_server.streams.state import Kind
from orthostream_server.streams.summary import summaries
from orthostream_server.streams.watching import Watching
from orthostream_server.worker import keeper, refits
from tests.server.in_process import Process
from tests.server.samples import EXPERIMENT, SPEC

pytestmark = pytest.mark.anyio


@pytest.fixture
def process(open_store, store_settings):
    async def start(**settings):
        return Process(await open_store(**store_settings), **settings)

    return start


async def test_concurrent_requests_with_their_own_keys_share_a_commit(process):
    api = await process()
    await api.create()
    await asyncio.gather(*(api.post(1, key=b"%d" % n, seed=n) for n in range(64)))
    assert (api.calls["append"], api.calls["read"], await api.count()) == (1, 0, 64)


async def test_repeats_within_and_across_commits_count_once(process):
    one, other = await process(), await process()
    await one.create()
    await other.post(3, key=b"old")
    requests = [(3, b"old"), (5, b"new"), (5, b"new"), (7, b"new"), (4, b"old"), (1, None), (1, None)]
    answers = await asyncio.gather(*(one.post(n, key=key) for n, key in requests), return_exceptions=True)
    kinds = ["conflict" if isinstance(a, Conflict) else "repeat" if a.earlier else "new" for a in answers]
    assert kinds == ["repeat", "new", "repeat", "conflict", "conflict", "new", "new"]
    assert await one.count() == await other.count() == 3 + 5 + 2


async def test_interleaved_writers_reach_one_state(process):
    apis = [await process(), await process()]
    await apis[0].create()
    await asyncio.gather(*(apis[n % 2].post(1 + 40 * (n % 7), seed=n) for n in range(40)))
    first, second = [(await api.replicas.fresh("s")).progress for api in apis]
    assert (first.cursor, first.n) == (second.cursor, sum(1 + 40 * (n % 7) for n in range(40)))
    assert first.theta == pytest.approx(second.theta, abs=1e-5)


async def test_a_replica_notices_that_a_stream_was_recreated_with_another_spec(process):
    stale, other = await process(), await process()
    for old in (EXPERIMENT | {"covariates": ["w0"]}, EXPERIMENT | {"outcomes": ["absent"]}):
        await stale.create(spec=old)
        await catalogue.delete(other.replicas, "s")
        await other.create()
        await stale.post(10)
        assert await other.count() == 10
        await catalogue.delete(other.replicas, "s")


async def test_a_replica_forgets_what_a_failover_lost(open_store, redis_server):
    folder = redis_server.folder
    ahead, other = [Process(await open_store(redis_url=redis_server.url)) for _ in range(2)]
    await ahead.create()
    await ahead.post(10)
    shutil.copytree(folder / "appendonlydir", folder / "backup")
    # The log then ends before, at and past the place that `ahead` had reached.
    for replacement in (0, 5, 50):
        await ahead.post(5, seed=1)
        redis_server.kill()
        shutil.copytree(folder / "backup", folder / "appendonlydir", dirs_exist_ok=True)
        redis_server.start()
        if replacement:
            await other.post(replacement, seed=2)
        ours, theirs = [(await api.replicas.fresh("s")).progress for api in (ahead, other)]
        assert (ours.cursor, ours.n) == (theirs.cursor, 10 + replacement)
        assert ours.theta == pytest.approx(theirs.theta, abs=1e-5)


async def test_a_durable_write_is_acknowledged_even_if_the_store_then_fails(process):
    one, other = await process(), await process()
    await one.create()
    await other.post(3)

    async def down(*_):
        raise StoreUnavailable("down")

    one.store.read = down
    await one.post(4)
    assert await other.count() == 7


async def test_the_cache_is_bounded_and_evicted_streams_lose_nothing(process):
    api = await process(cache_bytes=300_000)
    names = [f"s{n}" for n in range(10)]
    for name in names:
        await api.create(name)
    for _ in range(3):
        await asyncio.gather(*(api.post(100, name) for name in names))
    assert [await api.count(name) for name in names] == [300] * 10
    assert api.replicas.nbytes <= 300_000


async def test_a_stalled_workers_refit_is_refused(process):
    api, stalled, successor = [await process() for _ in range(3)]
    await api.create()
    await api.post(200)
    assert (await stalled.keeper.visit("s")).refit
    assert (await successor.keeper.visit("s")).elsewhere
    await stalled.keeper.resign()  # as if its lease had run out, without its noticing
    assert (await successor.keeper.visit("s")).refit
    with pytest.raises(LeaseLost):
        await stalled.keeper.refit("s")
    assert not (await api.replicas.fresh("s")).progress.settled
    await successor.keeper.refit("s")
    assert (await api.replicas.fresh("s")).progress.settled


async def test_checkpoints_are_rare_and_make_no_live_replica_reload(process):
    writer, reader, worker = [await process(compact_seconds=1000, max_log_bytes=400_000) for _ in range(3)]
    writer.settings.max_log_bytes = 10**9
    await writer.create()
    for part in range(40):
        await writer.post(400, seed=part)
        await worker.keeper.visit("s")
        if part % 3 == 0:
            await reader.count()
    head = await worker.store.head("s")
    assert 2 <= worker.calls["save"] <= 5
    assert 0 < head.end.position - head.trimmed < 500_000
    assert writer.calls["load"] == reader.calls["load"] == 1
    assert await reader.count() == await (await process()).count() == 16_000


async def test_an_idle_stream_is_settled_compacted_and_listed_without_loading(process):
    api, worker, lister = await process(), await process(compact_seconds=0.1), await process()
    await api.create()
    await api.post(50)  # too few for a refit, but for the pause
    running = asyncio.create_task(worker.scheduler().run())
    async with asyncio.timeout(120):
        while (head := await api.store.head("s")).trimmed < head.end.position:
            await asyncio.sleep(0.05)
    running.cancel()
    assert await api.store.read(head.ref, 0, 2**50) == []
    assert (await api.replicas.fresh("s")).progress.settled
    assert ([summary.n for _, summary in await summaries(lister.replicas)], lister.calls["load"]) == ([50], 0)


async def test_a_crowds_small_refits_use_the_process_unless_it_is_busy(process, monkeypatch):
    monkeypatch.setattr(refits, "_SMALL_TURN_SECONDS", 0.01)
    monkeypatch.setattr(keeper, "_CROWD", 2)
    api, worker, names = await process(), await process(), ["one", "other"]
    for name in names:
        await api.create(name)
        await api.post(70, name)
        await worker.keeper.visit(name)
    elsewhere = []

    async def in_place_of_the_process(job, stream):
        elsewhere.append(stream)
        return storage.dumps(pickle.loads(pickle.dumps(job))())

    monkeypatch.setattr(worker.keeper._process, "run", in_place_of_the_process)
    await worker.keeper.refit("one")
    async with worker.keeper._process.turn:
        await worker.keeper.refit("other")
    one, other = [(await api.replicas.fresh(name)).progress for name in names]
    assert elsewhere == ["one"]
    assert one.settled
    assert one.theta == other.theta


async def test_waiters_go_before_routine_refits_and_a_broken_stream_stops_nobody(process):
    api, worker = await process(), await process(refit_threads=1)
    names = [f"routine-{n}" for n in range(4)]
    for name in [*names, "broken", "waited-for"]:
        replica = await api.create(name)
        await api.post(70, name)
        if name == "broken":
            await api.store.append(replica.ref, Commit("vandal", 1, b"not an entry", {}))
    await api.ingest.change("waited-for", lambda _: (Kind.WAITING, b""))
    order, refit = [], worker.keeper.refit

    async def noted_refit(name, step_aside):
        while len(worker.replicas) < 6 or scheduler._visiting:  # until the queue is complete
            await asyncio.sleep(0.01)
        order.append(name)
        return await refit(name, step_aside)

    worker.keeper.refit = noted_refit
    scheduler = worker.scheduler()
    running = asyncio.create_task(scheduler.run())
    async with asyncio.timeout(120):
        while not all([(await api.replicas.fresh(name)).progress.settled for name in names]):
            await asyncio.sleep(0.05)
    running.cancel()
    assert "waited-for" in order[:2]
    with pytest.raises(BrokenStream):
        await api.count("broken")
    statuses = {head.ref.name: summary.status for head, summary in await summaries(api.replicas)}
    assert [name for name, status in statuses.items() if status == "broken"] == ["broken"]
    await catalogue.delete(api.replicas, "broken")


async def test_without_a_worker_the_log_is_bounded_too(open_store):
    api = Process(await open_store(), max_log_bytes=1024)
    await api.create()
    await api.post(30)
    with pytest.raises(Overloaded):
        await api.post(1)
    assert await api.count() == 30


async def test_a_result_served_during_a_backfill_holds_every_acknowledged_event(open_store):
    api = Process(await open_store())
    await api.create(spec=SPEC)
    watching, acknowledged = Watching(api.replicas), 0

    async def backfill():
        nonlocal acknowledged
        for part in range(20):
            await api.post(2000 if part % 2 else 1, seed=part)
            acknowledged += 2000 if part % 2 else 1

    sending = asyncio.create_task(backfill())
    while not sending.done():
        at_least = acknowledged
        result = json.loads(await watching.result("s"))
        assert result["n"] + result["pending"] >= at_least
        await asyncio.sleep(0.001)
    await sending


async def test_a_full_stream_still_answers_the_retry_of_a_stored_request(process, name):
    api = await process(max_log_bytes=1024)
    await api.create(name)
    await api.post(30, name, key=b"stored")
    assert (await api.post(30, name, key=b"stored")).earlier
    with pytest.raises(Overloaded):
        await api.post(30, name, key=b"new")
    assert await api.count(name) == 30
