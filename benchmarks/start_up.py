"""How long commands take to start, with warm caches: the median of five runs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

from benchmarks.measuring import Measurement, Workload, encode
from tests.processes import free_port

_ORTHOSTREAM = Path(sys.executable).with_name("orthostream")


def _median(timed_run: Callable[[], float]) -> Measurement:
    timed_run()
    return Measurement(seconds=statistics.median(timed_run() for _ in range(5)))


def _time(*command) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def imports() -> Measurement:
    return _median(lambda: _time(sys.executable, "-c", "import numpy, numba, fastapi"))


def help_text() -> Measurement:
    return _median(lambda: _time(_ORTHOSTREAM, "--help"))


def small_fit(work: Workload) -> Measurement:
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        Path(file.name).write_bytes(encode(work.sample(1_000), "csv"))
        flags = ["--outcome", "y", "--treatment", "d", "--covariates", ",".join(work.names)]
        command = [_ORTHOSTREAM, "fit", file.name, *flags]
        measurement = _median(lambda: _time(*command))
        effect = json.loads(subprocess.check_output([*command, "--json"]))["effects"][0]
    measurement.estimate, measurement.std_error = effect["estimate"], effect["std_error"]
    return measurement


def serve() -> Measurement:
    def timed_run() -> float:
        port = free_port()
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            command = [_ORTHOSTREAM, "serve", "--port", str(port), "--data-dir", folder]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
                try:
                    wait_until_ready(port, server)
                    return time.perf_counter() - start
                finally:
                    server.terminate()

    return _median(timed_run)


def wait_until_ready(port: int, server: subprocess.Popen) -> None:
    """Polls often and cheaply, since the wait is itself measured."""
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/readyz")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.005)
    raise RuntimeError("the server did not become ready")
