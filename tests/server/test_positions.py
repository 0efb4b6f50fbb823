"""A commit that names a span of an input applies once, and its position stays with its events."""

import asyncio

import numpy as np
import pytest

from orthostream.data.layout import Batch
from orthostream.spec import Spec
from orthostream_server.streams import catalogue
from orthostream_server.streams.ingest import committer
from orthostream_server.streams.positions import Position, Span
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Kind, positioned

pytestmark = pytest.mark.anyio
SPEC = Spec.parse({"outcomes": ["y"], "treatment": "d", "allocation": {"0": 0.5, "1": 0.5}})


def events(count):
    return [(Kind.EVENTS, Batch(np.c_[np.arange(count), np.arange(count) % 2].astype(float)).to_bytes())]


def count(replica):
    return replica.progress.n + replica.progress.pending


@pytest.fixture
async def copies(open_store, store_settings, name):
    """One stream in each of two processes."""
    one, other = [Replicas(await open_store(**store_settings), 2**30) for _ in range(2)]
    await catalogue.create(one, name, SPEC)
    return one, other


async def test_a_span_applies_only_where_the_stream_has_got_to(copies, name):
    replica = await copies[0].fresh(name)
    advance = committer(replica).advance
    assert await advance([Span("a", 0, 4, b"note")], events(4))
    assert not await advance([Span("a", 0, 4)], events(4))
    assert not await advance([Span("a", 5, 9)], events(4))
    assert not await advance([Span("a", 4, 5), Span("b", 1, 2)], events(2))
    assert await advance([Span("a", 4, 5), Span("b", 0, 70)], events(2))
    assert await advance([Span("b", 70, 90)], [])
    assert (count(replica), replica.progress.positions) == (6, {"a": Position(5, b"note"), "b": Position(90)})


async def test_the_log_settles_a_race_between_processes(copies, name):
    replicas = [await copy.fresh(name) for copy in copies]
    await asyncio.gather(
        *(
            replica.append([positioned([Span("a", 0, 3 + i)], events(3 + i))], {})
            for i, replica in enumerate(replicas)
        )
    )
    for replica in replicas:
        await replica.refresh()
        assert count(replica) == replica.progress.positions["a"].at == count(replicas[0]) > 0


async def test_an_export_holds_the_positions_of_its_own_events(copies, name):
    replica = await copies[0].fresh(name)
    await committer(replica).advance([Span("a", 0, 4, b"\xff")], events(4))
    exported = b"".join(await catalogue.export(copies[0], name))
    await committer(replica).advance([Span("a", 4, 6)], events(2))
    restored = await catalogue.restore(copies[1], f"{name}-restored", exported)
    assert restored.progress.positions == {"a": Position(4, b"\xff")}
    assert await committer(restored).advance([Span("a", 4, 6)], events(2))
    assert count(restored) == count(replica) == 6
