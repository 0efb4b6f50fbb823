"""Importing this leaves a process ready to fork servers and workers."""

import orthostream_server.api.app
import orthostream_server.cli.kafka
import orthostream_server.serve
import orthostream_server.worker.scheduler  # noqa: F401
from orthostream.sources.projection import warm_up as warm_up_sources
from orthostream.stream import warm_up

warm_up()
warm_up_sources()
