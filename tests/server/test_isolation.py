"""No stream can hurt another: what is too large is refused before it is logged, and what is slow waits alone."""

import asyncio
import os
import threading
import time
from functools import partial

import numpy as np
import pytest

from benchmarks.measuring import MEDIA_TYPES, encode
from orthostream.data.layout import Batch
from orthostream.errors import LimitError
from orthostream.spec import Spec
from orthostream.stream import Stream
from orthostream_server.errors import Overloaded
from orthostream_server.streams import catalogue, limits, summary
from orthostream_server.streams.state import Kind
from orthostream_server.worker import keeper, scheduler
from tests.server.in_process import Process
from tests.server.samples import EXPERIMENT, SPEC, assert_same, by_library, table

pytestmark = pytest.mark.anyio

OUTCOMES, SEGMENTS = [f"y{n}" for n in range(50)], [f"s{n}" for n in range(10)]
WIDE = {
    "outcomes": OUTCOMES,
    "treatment": "d",
    "control": "0",
    "allocation": dict.fromkeys(map(str, range(20)), 0.05),
}


@pytest.fixture
def process(open_store):
    async def start(**settings):
        return Process(await open_store(), **settings)

    return start


async def send(api, columns, name="s", key=None):
    return await api.ingest.add_events(name, Kind.EVENTS, encode(columns, "arrow"), MEDIA_TYPES["arrow"], key)


def wide_rows(n, levels):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=n) for name in OUTCOMES} | {"d": np.arange(n) % 20, "c": np.arange(n)}
    return columns | {name: np.arange(n) % levels for name in SEGMENTS}


async def until(condition):
    async with asyncio.timeout(120):
        while not await condition():
            await asyncio.sleep(0.02)


@pytest.fixture
async def working(process):
    worker = await process(refit_threads=1, lease_seconds=1)
    running = asyncio.create_task(worker.scheduler().run())
    yield worker
    running.cancel()
    await worker.keeper.resign()


async def is_settled(api, name):
    return (await api.replicas.fresh(name)).progress.settled


async def test_a_spec_with_too_many_effects_is_refused(process):
    api = await process()
    with pytest.raises(LimitError, match="48,450 effects"):
        await api.create(spec=WIDE | {"model": "cate", "modifiers": [f"m{n}" for n in range(50)]})
    assert await api.store.heads() == []
    limits.check_new(segmented := Stream(Spec.parse(WIDE | {"segments": SEGMENTS})))
    with pytest.raises(LimitError, match="475,000 effects"):
        limits.check_new(segmented, fed=True)


@pytest.mark.parametrize(
    ("fields", "rows", "levels", "reason"),
    [({}, 100, 30, "285,000 effects"), ({"cluster": "c"}, 8000, 2, "MiB of sums")],
)
async def test_events_that_would_pass_a_limit_are_not_logged(process, fields, rows, levels, reason):
    api = await process()
    before = (await api.create(spec=WIDE | {"segments": SEGMENTS} | fields)).progress.cursor
    with pytest.raises(LimitError, match=reason):
        await send(api, wide_rows(rows, levels))
    assert (await api.store.head("s")).end == before


async def test_a_stream_at_its_limit_takes_known_clusters_and_retries(process):
    api = await process(max_stream_bytes=30 * 2**20)
    await api.create(spec=EXPERIMENT | {"cluster": "c"})

    def part(number):
        return table(1000, number, randomised=True) | {"c": number * 1000 + np.arange(1000)}

    outcomes = await asyncio.gather(
        *(send(api, part(n), key=b"%d" % n) for n in range(20)), return_exceptions=True
    )
    taken = [not isinstance(outcome, LimitError) for outcome in outcomes]
    assert (taken, 0 < sum(taken) < 20) == (sorted(taken, reverse=True), True)
    assert await api.count() == 1000 * sum(taken)
    assert (await send(api, part(0), key=b"0"))[1].earlier
    await send(api, {name: column[:10] for name, column in part(0).items()})


@pytest.mark.parametrize("fields", [{}, {"cluster": "c"}, {"cluster": "c", "segments": SEGMENTS[:2]}])
def test_the_size_worked_out_beforehand_is_near_the_true_one(fields):
    stream = Stream(Spec.parse(WIDE | {"outcomes": OUTCOMES[:2]} | fields))
    columns = wide_rows(3000, 3)
    values = np.column_stack([columns[column.name] for column in stream.layout.columns]).astype(float)
    expected, worst = limits.measure(stream, values), limits.measure(stream, len(values))
    stream.add(Batch(values))
    stream.settle()
    result = stream.result()
    assert (expected.effects, expected.segment_effects) == (38, sum(len(s.effects) for s in result.segments))
    assert 0.75 * stream.nbytes < expected.state_bytes < 2.5 * stream.nbytes
    assert worst.state_bytes >= expected.state_bytes


@pytest.mark.parametrize("rows", [50, 5000])
async def test_concurrent_requests_cannot_pass_the_pending_limit_together(process, rows):
    api = await process(max_pending=2 * rows)
    await api.create(spec=SPEC)
    await api.post(300)  # any more wait for a refit
    outcomes = await asyncio.gather(*(api.post(rows, seed=n) for n in range(12)), return_exceptions=True)
    assert sum(not isinstance(outcome, Overloaded) for outcome in outcomes) == 2
    assert await api.count() == 300 + 2 * rows


async def test_a_list_waits_for_no_stream_and_shows_one_that_is_stalled(process, monkeypatch):
    api, release = await process(), threading.Event()
    replica = await api.create(spec=SPEC)
    await api.post(500)
    busy = asyncio.create_task(replica.use(lambda _: release.wait(60)))
    await asyncio.sleep(0.01)
    monkeypatch.setattr(summary, "_UNNOTED_SECONDS", 0.05)
    monkeypatch.setattr(api.store, "now", lambda: time.time() + 60)
    ((_, line),) = await summary.summaries(api.replicas)
    assert (busy.done(), line.status, line.n + line.pending) == (False, "stalled", 500)
    release.set()
    await busy


def plan_instead(monkeypatch, job):
    """For streams with the seed 7."""
    plan = Stream.plan_refit
    monkeypatch.setattr(
        Stream, "plan_refit", lambda self, settle: job if self.spec.seed == 7 else plan(self, settle)
    )


async def test_a_refit_that_turns_out_slow_holds_up_no_other(process, working, monkeypatch):
    api, started, release = await process(), threading.Event(), threading.Event()
    plan_instead(monkeypatch, lambda: started.set() or release.wait(120))
    monkeypatch.setattr(scheduler, "_TURN_SECONDS", 0.1)
    await api.create("slow", SPEC | {"seed": 7})
    await api.post(500, "slow")
    await asyncio.to_thread(started.wait, 60)
    await api.create()
    await api.post(500)
    try:
        await until(partial(is_settled, api, "s"))
    finally:
        await catalogue.delete(api.replicas, "slow")
        release.set()


async def test_a_costly_refit_runs_apart_and_ends_with_its_stream(process, working, monkeypatch):
    api, apart = await process(), working.keeper._process
    monkeypatch.setattr(keeper, "_COSTLY_FEATURES", 1)
    plan_instead(monkeypatch, partial(time.sleep, 600))
    await api.create("endless", SPEC | {"seed": 7})
    await api.post(500, "endless")

    async def has_begun():
        return apart.stream == "endless"

    await until(has_begun)
    pid = apart._process.pid
    await api.create("light", SPEC | {"covariates": ["w0"]})
    await api.create("next", SPEC)
    for name in ("next", "light"):
        await send(api, table(500), name)
    await until(partial(is_settled, api, "light"))
    assert not await is_settled(api, "next")

    await catalogue.delete(api.replicas, "endless")
    await until(partial(is_settled, api, "next"))
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
    result = await (await api.replicas.fresh("next")).use(lambda state: state.stream.result())
    assert_same(result.to_dict(), by_library(SPEC, table(500)))
