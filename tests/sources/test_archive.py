"""The archive's upkeep, with no worker around it."""

import msgspec
import pytest

from orthostream.sources import lines
from orthostream.sources.projection import paths_of
from orthostream.spec.source import Source
from orthostream_server.errors import StoreUnavailable
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.archiving import Archivist
from orthostream_server.sources.catalogue import Sources
from orthostream_server.sources.log import SourceLog
from orthostream_server.sources.stretch import Stretch, posted
from orthostream_server.store import make_store
from orthostream_server.streams.replicas import Replicas
from tests.processes import PATIENT
from tests.sources.samples import SOURCE, buyers

pytestmark = pytest.mark.anyio
PATHS = paths_of(Source.parse(SOURCE), [])


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Bench:
    async def open(self, folder):
        settings = Settings(data_dir=folder, **PATIENT)
        self.store = make_store(settings)
        await self.store.open()
        created, _ = await Sources(Replicas(self.store, 0), settings).create("shop", Source.parse(SOURCE))
        self.log, self.archive = SourceLog(self.store, created.head), Archive(settings, created.ref)
        await self.store.lease(created.ref, "worker", 600)
        self.archivist = Archivist(self.store, self.log, self.archive, "worker", self.log.refresh)
        await self.log.refresh()
        return self

    async def post(self, events):
        arrivals = []
        await self.log.append([posted("batch", *lines.from_json(msgspec.json.encode(events)), [])])
        await self.log.refresh(arrivals.append)
        return Stretch(arrivals)

    def totals(self):
        tables = (table for file in self.log.state.files for table in self.archive.read(file, PATHS))
        return [int(text) for table in tables for text in table["properties.total"].drop_null().to_pylist()]


@pytest.fixture
async def bench(tmp_path):
    yield (opened := await Bench().open(tmp_path))
    await opened.store.close()


async def test_small_files_are_merged_in_order_and_the_log_is_trimmed(bench):
    for user in range(30):
        await bench.archivist.update([last := await bench.post(buyers(user, user + 1))], PATHS)
    assert bench.totals() == list(range(30))
    assert bench.archive.names() == {file.name for file in bench.log.state.files}
    assert len(bench.log.state.files) <= 5
    assert (await bench.store.head(bench.log.ref.name)).trimmed == last.end.position


async def test_a_change_that_timed_out_and_arrives_beside_its_retry_counts_once(bench):
    stretch, append, delayed = await bench.post(buyers(0, 10)), bench.log.append, []

    async def slow_append(records, holder):
        if not delayed:
            delayed.extend(records)
            raise StoreUnavailable("timed out")
        bench.log.append = append
        await append(delayed, holder)
        await append(records, holder)

    bench.log.append = slow_append
    for _ in range(2):
        with pytest.raises(StoreUnavailable):
            await bench.archivist.update([stretch], PATHS)
    await bench.archivist.update([stretch], PATHS)
    assert bench.totals() == list(range(10))
    assert len(bench.archive.names()) == 1
