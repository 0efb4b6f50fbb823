"""The worker: refits, checkpoints and alerts, for the streams whose lease it holds."""

from orthostream_server import logs
from orthostream_server.settings import Settings
from orthostream_server.startup import run


def run_worker(settings: Settings) -> None:
    """Work until SIGTERM or SIGINT."""
    from orthostream_server.worker.scheduler import work

    logs.configure(settings)
    run(work(settings))
