"""What the speed benchmarks share: fresh processes, a stopwatch that also weighs memory, and their input."""

import io
import multiprocessing
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.designs import DESIGNS, spec_for

MEDIA_TYPES = {
    "arrow": "application/vnd.apache.arrow.stream",
    "parquet": "application/vnd.apache.parquet",
    "json": "application/json",
    "ndjson": "application/x-ndjson",
    "csv": "text/csv",
}


@dataclass(frozen=True)
class Workload:
    """A design with a known effect, analysed with default settings."""

    design: str = "smooth"
    seed: int = 0
    covariates: int = 20
    randomised: bool = False

    @property
    def names(self) -> list[str]:
        return self.spec["covariates"]

    @property
    def spec(self) -> dict:
        return spec_for(self.covariates) | ({"allocation": {"0": 0.5, "1": 0.5}} if self.randomised else {})

    @property
    def truth(self) -> float:
        return DESIGNS[self.design].effect

    def sample(self, n: int, part: int = 0) -> dict:
        """Columns y, d, w0, w1... Different parts are independent."""
        return DESIGNS[self.design].sample(n, self.covariates, self.seed * 1_000_000 + part, self.randomised)

    def parts(self, n: int, size: int) -> Iterator[dict]:
        for part, start in enumerate(range(0, n, size)):
            yield self.sample(min(size, n - start), part)


@dataclass
class Measurement:
    count: int = 1  # of events, requests or runs
    seconds: float = 0
    added_bytes: int | None = None  # the peak, over what the process held at the start
    p99: float | None = None  # seconds
    estimate: float | None = None
    std_error: float | None = None
    runs: tuple[float, ...] = ()  # the seconds of each, where `seconds` is their median
    truth: float | None = None  # if it is not the workload's

    @property
    def rate(self) -> float:
        return self.count / self.seconds

    def note(self, result) -> "Measurement":
        """Record the answer, since speed bought with bias does not count."""
        self.estimate, self.std_error = result.effects[0].estimate, result.effects[0].std_error
        return self


@contextmanager
def stopwatch(count: int) -> Iterator[Measurement]:
    measurement = Measurement(count)
    weighs = platform.system() == "Linux"
    if weighs:
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak of making the input
        before = _resident("VmRSS")
    start = time.perf_counter()
    yield measurement
    measurement.seconds = time.perf_counter() - start
    if weighs:
        measurement.added_bytes = _resident("VmHWM") - before


def repeatedly(count: int, fit: Callable[[], tuple[float, float]]) -> Measurement:
    """Up to five runs of something that gives an estimate and its standard error, or as many as start in 5 seconds."""
    runs = []
    while len(runs) < 5 and sum(run.seconds for run in runs) < 5:
        with stopwatch(count) as run:
            run.estimate, run.std_error = map(float, fit())
        runs.append(run)
    seconds = tuple(run.seconds for run in runs)
    return replace(runs[0], seconds=statistics.median(seconds), runs=seconds)


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def processor_time(pid: int | str = "self") -> float:
    """The seconds that a process and all that it started have used so far, on Linux."""
    folder = Path("/proc", str(pid))
    ticks = (
        (folder / "stat").read_text().rpartition(")")[2].split()[11:15]
    )  # its own, and its ended children's
    children = [child for listed in folder.glob("task/*/children") for child in listed.read_text().split()]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK") + sum(map(processor_time, children))


def in_fresh_process(function: Callable, *arguments):
    """So that no measurement inherits another's threads, caches or heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def encode(columns: dict, form: str) -> bytes:
    import polars

    writer = "write_ipc_stream" if form == "arrow" else f"write_{form}"
    body = io.BytesIO()
    getattr(polars.DataFrame(columns), writer)(body)
    return body.getvalue()


def print_heading(*columns: str) -> None:
    system = f"{platform.system()} {platform.machine()}"
    print(f"{os.cpu_count()} cores, {system}, Python {platform.python_version()}\n")
    print_row(*columns)
    print("|" + "---|" * len(columns))


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
