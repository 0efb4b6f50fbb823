"""An API replica or a worker, inside the test's own process."""

from benchmarks.measuring import MEDIA_TYPES, encode
from orthostream.spec import Spec
from orthostream_server.settings import Settings
from orthostream_server.sources.feeders import Feeders
from orthostream_server.streams import catalogue
from orthostream_server.streams.ingest import Ingest
from orthostream_server.streams.replicas import Replicas
from orthostream_server.streams.state import Kind
from orthostream_server.worker.keeper import Keeper
from orthostream_server.worker.scheduler import Scheduler
from tests.server.samples import EXPERIMENT, table


class Process:
    """What an API replica or a worker holds, with a count of its calls to the store."""

    def __init__(self, store, **settings):
        self.store, self.settings = store, Settings(**settings)
        self.replicas = Replicas(store, self.settings.cache_bytes)
        self.ingest = Ingest(self.replicas, self.settings)
        self.keeper = Keeper(self.replicas, self.settings, None)
        self.calls = {"append": 0, "read": 0, "load": 0, "save": 0}
        for method in self.calls:
            setattr(store, method, self._counted(method, getattr(store, method)))

    def scheduler(self):
        return Scheduler(self.replicas, self.keeper, Feeders(self.replicas, self.settings), self.settings)

    def _counted(self, method, call):
        def counted(*args):
            self.calls[method] += 1
            return call(*args)

        return counted

    async def create(self, name="s", spec=EXPERIMENT):
        return (await catalogue.create(self.replicas, name, Spec.parse(spec)))[0]

    async def post(self, n, name="s", key=None, seed=0):
        body = encode(table(n, seed, randomised=True), "json")
        return (await self.ingest.add_events(name, Kind.EVENTS, body, MEDIA_TYPES["json"], key))[1]

    async def count(self, name="s"):
        progress = (await self.replicas.fresh(name)).progress
        return progress.n + progress.pending
