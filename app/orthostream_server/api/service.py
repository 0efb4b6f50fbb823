"""What the routes work with."""

from typing import Annotated

from fastapi import Depends, Path, Request

from orthostream_server.api.bodies import Bodies
from orthostream_server.api.metrics import Metrics
from orthostream_server.settings import Settings
from orthostream_server.sources.catalogue import Sources
from orthostream_server.sources.streams import SourcedStreams
from orthostream_server.store.base import Store
from orthostream_server.streams.ingest import Ingest
from orthostream_server.streams.replicas import NAME_PATTERN, Replicas
from orthostream_server.streams.sharing import Shared
from orthostream_server.streams.summary import summaries
from orthostream_server.streams.watching import Watching


class Service:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings = settings
        self.replicas = Replicas(store, settings.cache_bytes)
        self.ingest = Ingest(self.replicas, settings)
        self.sources = Sources(self.replicas, settings)
        self.watching = Watching(self.replicas)
        self.sourced = SourcedStreams(self.replicas, self.sources, self.watching)
        self.summaries = Shared(lambda: summaries(self.replicas))
        self.check_store = Shared(store.check)
        self.check_every_shard = Shared(lambda: store.check(everywhere=True))
        self.bodies = Bodies(max(4 * settings.max_body_bytes, settings.max_import_bytes))
        self.metrics = Metrics(self.replicas)


async def _service(request: Request) -> Service:
    return request.app.state.service


Serving = Annotated[Service, Depends(_service)]
# The pattern is for the documentation: a name that breaks it is not found, or cannot be created.
Name = Annotated[
    str,
    Path(
        openapi_examples={"checkout": {"value": "checkout"}},
        json_schema_extra={"pattern": f"^{NAME_PATTERN}$"},
    ),
]
