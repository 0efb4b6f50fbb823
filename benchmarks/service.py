"""The service over HTTP: real processes, with the load generator sharing their machine."""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from signal import SIGINT

from benchmarks.measuring import MEDIA_TYPES, Measurement, Workload, encode, stopwatch
from benchmarks.start_up import wait_until_ready
from orthostream import Client, Result
from orthostream.client.transport import Transport
from tests.processes import RedisServer, Server, free_port

_STREAM = "/v1/streams/benchmark"
_BATCH_ROWS = 10_000
CONNECTIONS = 64
_MOST_REQUESTS_A_SECOND = 60_000  # enough distinct events are made for this


@contextmanager
def running(store: str = "redis") -> Iterator[str]:
    """The URL of `orthostream serve`, with its worker, on a fresh store that syncs every commit."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        settings = (
            {"redis_url": stack.enter_context(RedisServer(Path(folder))).url} if store == "redis" else {}
        )
        yield stack.enter_context(Server(Path(folder), **settings)).url


@contextmanager
def warm_stream(work: Workload, store: str = "redis") -> Iterator[tuple[Client, str]]:
    """An empty stream, on a server whose API and worker have finished starting."""
    with running(store) as url, Client(url) as client:
        client.create("warm-up", work.spec)
        client.send("warm-up", work.sample(2_000, part=999_999))
        settled(client, "warm-up", 2_000)
        client.delete("warm-up")
        client.create("benchmark", work.spec)
        yield client, url


def settled(client: Client, stream: str, at_least: int) -> Result:
    result = client.estimate(stream, wait=300)
    if not result.settled or result.n < at_least:
        raise RuntimeError(
            f"{at_least} events were acknowledged; n is {result.n}, with {result.pending} pending"
        )
    return result


def _post_all(url: str, bodies: list[bytes], form: str) -> None:
    """In order, from one sender, with the client's keys and retries."""
    transport = Transport(url, None, timeout=60, retry_for=300)
    for body in bodies:
        headers = {"Content-Type": MEDIA_TYPES[form], "Idempotency-Key": uuid.uuid4().hex}
        transport.request("POST", f"{_STREAM}/events", content=body, headers=headers)


def batches(
    work: Workload, n: int, form: str, store: str = "redis", beside: Callable = nullcontext
) -> Measurement:
    """`beside(url)` is a context that holds other load on the server meanwhile."""
    bodies = [encode(part, form) for part in work.parts(n, _BATCH_ROWS)]
    with warm_stream(work, store) as (client, url), beside(url), stopwatch(n) as measurement:
        _post_all(url, bodies, form)
        measurement.note(settled(client, "benchmark", n))
    measurement.added_bytes = None  # that was only the sender's
    return measurement


def _start_wrk(url: str, seconds: int, connections: int, *mode: str) -> subprocess.Popen:
    script = Path(__file__).with_name("load.lua")
    load = [
        "--threads",
        "1",
        "--connections",
        str(connections),
        "--duration",
        str(seconds),
        "--timeout",
        "30",
    ]
    return subprocess.Popen(["wrk", *load, "--script", script, url, "--", *mode], stdout=subprocess.PIPE)


def _finish(wrk: subprocess.Popen) -> Measurement:
    summary = json.loads(wrk.communicate()[0].splitlines()[-1])
    if summary["failures"]:
        raise RuntimeError(f"some requests failed: {summary}")
    return Measurement(summary["requests"], summary["seconds"], p99=summary["p99"])


@contextmanager
def _single_event_load(
    work: Workload, seconds: int, beside: Callable = nullcontext
) -> Iterator[tuple[Client, str, subprocess.Popen]]:
    with tempfile.NamedTemporaryFile() as events:
        events.writelines(
            encode(part, "ndjson") for part in work.parts(seconds * _MOST_REQUESTS_A_SECOND, 50_000)
        )
        events.flush()
        with warm_stream(work) as (client, url), beside(url):
            yield client, url, _start_wrk(f"{url}{_STREAM}/events", seconds, CONNECTIONS, "post", events.name)


def single_events(work: Workload, seconds: int, beside: Callable = nullcontext) -> Measurement:
    with _single_event_load(work, seconds, beside) as (client, _, wrk):
        measurement = _finish(wrk)
        return measurement.note(settled(client, "benchmark", measurement.count))


def idle_estimates(work: Workload, seconds: int) -> Measurement:
    with warm_stream(work) as (client, url):
        client.send("benchmark", work.sample(100_000))
        result = settled(client, "benchmark", 100_000)
        return _finish(_start_wrk(f"{url}{_STREAM}/estimate", seconds, CONNECTIONS)).note(result)


def estimates_under_single_events(work: Workload, seconds: int) -> Measurement:
    with _single_event_load(work, seconds) as (client, url, wrk):
        probes = _finish(_start_wrk(f"{url}{_STREAM}/estimate", seconds, 4, "probe"))
        return probes.note(settled(client, "benchmark", _finish(wrk).count))


def estimates_under_batches(work: Workload, n: int) -> Measurement:
    bodies = [encode(part, "arrow") for part in work.parts(n, _BATCH_ROWS)]
    with warm_stream(work) as (client, url):
        wrk = _start_wrk(f"{url}{_STREAM}/estimate", 600, 4, "probe")
        try:
            _post_all(url, bodies, "arrow")
            result = settled(client, "benchmark", n)
        finally:
            wrk.send_signal(SIGINT)  # it stops and reports
        return _finish(wrk).note(result)


def many_streams(work: Workload, streams: int, events: int) -> Measurement:
    """Create the streams, send each a batch from eight senders, and wait until all have settled."""
    tables = {f"stream-{index}": work.sample(events, index) for index in range(streams)}
    with (
        warm_stream(work) as (client, _),
        ThreadPoolExecutor(8) as senders,
        stopwatch(streams * events) as measurement,
    ):
        list(
            senders.map(
                lambda name: (client.create(name, work.spec), client.send(name, tables[name])), tables
            )
        )
        list(senders.map(lambda name: settled(client, name, events), tables))
    measurement.added_bytes = None
    return measurement


def empty_app():
    from fastapi import FastAPI

    app = FastAPI()

    @app.get("/readyz")
    async def nothing():
        return {}

    return app


def empty_route(seconds: int) -> Measurement:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    options = ["--factory", "--port", str(port), "--no-access-log", "--log-level", "error"]
    with subprocess.Popen([sys.executable, "-m", "uvicorn", f"{__name__}:empty_app", *options]) as uvicorn:
        try:
            wait_until_ready(port, uvicorn)
            return _finish(_start_wrk(f"{url}/readyz", seconds, CONNECTIONS))
        finally:
            uvicorn.terminate()
