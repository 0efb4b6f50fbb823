import pytest

from orthostream_server.settings import Settings
from orthostream_server.store import make_store
from orthostream_server.store.base import BARRIER_BYTES, Commit, Ref
from tests.processes import PATIENT, eventually


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
async def test_what_was_trimmed_or_replaced_leaves_the_stores_files(kind, tmp_path, request, anyio_backend):
    url = request.getfixturevalue("redis_url") if kind == "redis" else None
    store, ref = make_store(Settings(data_dir=tmp_path / "data", redis_url=url, **PATIENT)), Ref("s", "one")

    def holds(word):
        try:
            return any(word in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
        except FileNotFoundError:  # Redis is swapping its files
            return True

    await store.open()
    await store.create(ref, 0, [b"secret" * 10_000], ())
    await store.lease(ref, "worker", 60)
    await store.set_note(ref, "worker", "note", b"secret")
    for sequence, data in enumerate((b"secret", b"secret" * 100_000, b"secret", bytes(BARRIER_BYTES)), 1):
        entry = await store.append(ref, Commit("writer", sequence, data, {}))
    await store.append(ref, Commit("writer", 5, b"later", {}))
    await store.set_note(ref, "worker", "note", b"another, longer note")
    await store.save(ref, "worker", entry.end, [b"kept"])
    await store.trim(ref, "worker", entry.end.position)
    assert holds(b"secret")
    await store.scrub()
    eventually(lambda: not holds(b"secret"), 20)
    assert holds(b"later")
    await store.close()
