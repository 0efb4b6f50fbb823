"""Start the scratch server, feed it, and clean up."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.live import Live

from orthostream.client import Client, Unavailable
from orthostream_server.demo.display import frame
from orthostream_server.demo.stories import STORIES, Simulation, moment_of

_HOST = "127.0.0.1"
_TICKS_A_SECOND = 4
_TICKS_BETWEEN_LOGGED_FRAMES = 20  # when the output is a pipe or a file
_TICKS = 3600 * _TICKS_A_SECOND  # a forgotten demo stops sending after an hour


def run_demo(port: int) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    console = Console(highlight=False)
    url = f"http://{_HOST}:{port}"
    _require_free(port)
    with suppress(KeyboardInterrupt), _scratch_server(port) as server, Client(url, retry_for=10) as client:
        console.print("Starting. The first run also compiles the estimator, which takes up to a minute.")
        _await_ready(server, url)
        _feed(client, url, console)
        console.print("The simulation has ended. The dashboard stays up until Ctrl-C.")
        server.wait()
    console.print("Stopped, and removed the scratch store.")


def _require_free(port: int) -> None:
    """Otherwise the simulated events could land in somebody's real server."""
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise OSError(
            f"cannot use port {port}: {os.strerror(error.errno or 0)}; choose another with --port"
        ) from None


@contextmanager
def _scratch_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    # The user's own store, keys and webhooks must play no part.
    environment = {
        name: value for name, value in os.environ.items() if not name.upper().startswith("ORTHOSTREAM_")
    }
    command = [sys.executable, "-m", "orthostream_server.cli", "serve", "--port", str(port)]
    with (
        tempfile.TemporaryDirectory(prefix="orthostream-demo-") as folder,
        Path(folder, "log").open("w+") as log,
    ):
        server = subprocess.Popen(
            [*command, "--data-dir", folder], env=environment, cwd=folder, stdout=log, stderr=log
        )
        try:
            yield server
        except Unavailable:
            log.seek(0)
            sys.stderr.write(log.read())
            raise
        finally:
            server.terminate()
            server.wait()


def _await_ready(server: subprocess.Popen[bytes], url: str) -> None:
    with Client(url, retry_for=0) as client:
        while server.poll() is None:
            with suppress(Unavailable):
                client.ready()
                return
            time.sleep(0.1)
    raise Unavailable("the demo's server did not start; its log is above")


def play(client: Client, simulation: Simulation, visitors: int) -> None:
    story, (events, allocation) = simulation.story, simulation.draw(visitors)
    if story.source:
        client.send_to_source(story.spec["source"], events)
    else:
        client.send(story.name, events)
    if allocation:
        client.set_allocation(story.name, allocation, at=moment_of(simulation.sent))


def _feed(client: Client, url: str, console: Console) -> None:
    simulations = [Simulation(story) for story in STORIES]
    for story in STORIES:
        if story.source:
            client.create_source(story.spec["source"], story.source)
        client.create(story.name, story.spec)
    with Live(console=console, auto_refresh=False) as live:
        for tick in range(_TICKS):
            next_tick = time.monotonic() + 1 / _TICKS_A_SECOND
            for simulation in simulations:
                play(client, simulation, simulation.story.rate // _TICKS_A_SECOND)
            view = frame(url, [(story, client.estimate(story.name)) for story in STORIES])
            if console.is_interactive:
                live.update(view, refresh=True)
            elif tick % _TICKS_BETWEEN_LOGGED_FRAMES == 0:
                console.print(view, "")
            time.sleep(max(next_tick - time.monotonic(), 0))
