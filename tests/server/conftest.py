import uuid

import pytest

from orthostream_server.settings import Settings
from orthostream_server.store import make_store
from tests.processes import PATIENT


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def name():
    """A stream name that no other test uses."""
    return f"stream-{uuid.uuid4().hex[:12]}"


@pytest.fixture
async def open_store(tmp_path):
    """Opens a store with the given settings: by default the test's own SQLite file."""
    opened = []

    async def open_(**settings):
        opened.append(make_store(Settings(**{"data_dir": tmp_path / "data"} | PATIENT | settings)))
        await opened[-1].open()
        return opened[-1]

    yield open_
    for store in opened:
        await store.close()


@pytest.fixture(params=["sqlite", "redis"])
def store_settings(request):
    """The settings for each kind of store in turn."""
    return {"redis_url": request.getfixturevalue("redis_url")} if request.param == "redis" else {}
