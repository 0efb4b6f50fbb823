"""`orthostream serve`: the API and the dashboard in this process, and a worker in another."""

import asyncio
import logging
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from orthostream_server import logs
from orthostream_server.access import Access
from orthostream_server.settings import Settings
from orthostream_server.startup import open_store, prepare_process, run
from orthostream_server.store import make_store
from orthostream_server.worker.supervisor import Supervisor

_DRAIN_SECONDS = 20

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    on_signal: Callable[[], None]

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Drain, and exit with 0. A second signal stops the wait for open requests."""
        self.force_exit, self.should_exit = self.should_exit, True
        self.on_signal()


def serve(settings: Settings) -> None:
    """Serve until SIGTERM or SIGINT. Refuses to start with `InputError` or `OSError`."""
    logs.configure(settings)
    access = Access(settings)
    if settings.webhook_urls:
        from orthostream_server.alerts import check_destinations

        check_destinations(settings.webhook_urls, settings.webhook_secret or "")
    with _bind(settings.host, settings.port) as listener:
        run(_serve(settings, access, listener))


def _bind(host: str, port: int) -> socket.socket:
    """Claims the port, but leaves it closed to connections until the server is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise OSError(f"cannot listen on {host}:{port} ({error.strerror}); change --host or --port") from None
    return listener


async def _serve(settings: Settings, access: Access, listener: socket.socket) -> None:
    store, supervisor = make_store(settings), Supervisor(settings)
    try:
        await open_store(store)
        if not settings.no_worker:
            supervisor.start()
        # Imported only now, so that a refusal comes at once and the worker starts up alongside.
        from orthostream_server.api.app import make_app
        from orthostream_server.api.protocol import Protocol
        from orthostream_server.api.service import Service

        service = Service(settings, store)
        config = uvicorn.Config(
            make_app(service, access),
            http=Protocol,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_seconds,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        config.load()
        prepare_process()

        def drain() -> None:
            service.watching.draining = True
            supervisor.stop()

        server = _Server(config)
        server.on_signal = drain
        upkeep = asyncio.create_task(service.replicas.keep_up(follow=True))
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        where = "Redis" if settings.redis_url else settings.data_dir
        log.info("serving on http://%s:%d, with streams in %s", host, listener.getsockname()[1], where)
        await server.serve([listener])
        upkeep.cancel()
    finally:
        supervisor.stop()
        supervisor.join()
        await store.close()
