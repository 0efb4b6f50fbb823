"""Streams of raw events: the cost of open units, the rate of ingest, and false alarms in A/A tests.

python -m benchmarks.units [scale] [alarms] --units 5000000 --runs 1000
"""

import argparse
import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import orthostream
from benchmarks.measuring import MEDIA_TYPES, encode, print_heading, print_row
from benchmarks.traffic import resident_megabytes
from orthostream.data.readers import Reader
from orthostream.stream import Stream, warm_up
from tests.processes import RedisServer, Server

DAY = 86_400
COVARIATES = [f"w{index}" for index in range(5)]
SPEC = {
    "outcomes": ["y"],
    "treatment": "d",
    "allocation": {"0": 0.5, "1": 0.5},
    "unit": "user",
    "time": "at",
}
OPEN_SPEC = SPEC | {"covariates": COVARIATES, "window": 30 * DAY}
BATCH_UNITS = 25_000


def batches(units: int) -> Iterator[dict]:
    """A week of exposures, as many purchases by users exposed at any earlier time, and no window closed."""
    random = np.random.default_rng(0)
    for start in range(0, units, BATCH_UNITS):
        new = np.arange(start, min(units, start + BATCH_UNITS))
        gap, at = np.full(len(new), np.nan), 1.7e9 + 7 * DAY * new / units
        exposures = {"user": new, "at": at, "d": random.integers(0, 2, len(new)), "y": gap}
        exposures |= {name: random.normal(size=len(new)) for name in COVARIATES}
        purchases = {"user": random.integers(0, new + 1), "at": at, "y": random.exponential(size=len(new))}
        yield {
            name: np.column_stack([exposures[name], purchases.get(name, gap)]).ravel() for name in exposures
        }


def report(where: str, units: int, seconds: list[float], memory: float, stored: int) -> None:
    fifth = max(1, len(seconds) // 5)
    rates = [
        2 * units / len(seconds) / np.mean(part) for part in (seconds, seconds[:fifth], seconds[-fifth:])
    ]
    print_row(where, *(f"{rate:,.0f}" for rate in rates), f"{memory / units:.0f}", f"{stored / units:.0f}")


def in_library(units: int) -> None:
    stream = Stream(orthostream.Spec.parse(OPEN_SPEC))
    reader, seconds = Reader(stream.layout), []
    Stream(stream.spec).add(reader.read(next(batches(100))))  # loads the kernels
    for batch in batches(units):
        started = time.perf_counter()
        stream.add(reader.read(batch))
        seconds.append(time.perf_counter() - started)
    assert stream.pending == units
    report("library", units, seconds, stream.nbytes, len(stream.to_bytes()))


def over_http(units: int, store: str) -> None:
    """Memory is what the API process gained; the store's size includes its log and any old checkpoint."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(folder)) if store == "Redis" else None
        server = stack.enter_context(Server(folder, redis_url=redis and redis.url))

        def send(name: str, size: int) -> Iterator[float]:
            server.http.put(f"/v1/streams/{name}", json=OPEN_SPEC).raise_for_status()
            for batch in batches(size):
                body, headers = encode(batch, "arrow"), {"Content-Type": MEDIA_TYPES["arrow"]}
                started = time.perf_counter()
                while (
                    answer := server.http.post(f"/v1/streams/{name}/events", content=body, headers=headers)
                ).status_code == 429:
                    time.sleep(0.05)
                answer.raise_for_status()
                yield time.perf_counter() - started
            assert answer.json()["pending"] == size

        list(send("warm-up", 100))
        before = resident_megabytes(server.pid)
        seconds = list(send("units", units))
        server.http.get("/v1/streams/units/estimate", params={"wait": 60}).raise_for_status()
        files = (path.stat().st_size for path in (folder / "data").rglob("*"))
        stored = redis.client.info("memory")["used_memory"] if redis else sum(files)
        report(f"HTTP, {store}", units, seconds, 1e6 * (resident_megabytes(server.pid) - before), stored)


def null_log(scenario: str, units: int, random: np.random.Generator) -> dict:
    """Ten days of an experiment whose arms have the same outcomes within a window of one day."""
    arm, exposed = random.integers(0, 2, units), random.uniform(0, 10 * DAY, units)
    if scenario == "correlated repeats":
        buyer = np.repeat(np.arange(units), random.geometric(0.2, units) - 1)
        value = random.exponential(size=units)[buyer] * random.uniform(0.9, 1.1, len(buyer))
        delay = random.uniform(0, DAY, len(buyer))
    else:
        buyer = np.flatnonzero(random.random(units) < 0.3)
        value = np.ones(len(buyer))
        delay = random.uniform(0, np.where(arm[buyer], DAY / 50, DAY))
    log = {
        "user": np.r_[np.arange(units), buyer],
        "at": np.r_[exposed, exposed[buyer] + delay],
        "d": np.r_[arm, np.full(len(buyer), np.nan)],
        "y": np.r_[np.full(units, np.nan), value],
    }
    order = np.argsort(log["at"] + random.uniform(0, 3_600, len(log["at"])))
    return {name: column[order] for name, column in log.items()}


def alarms(log: dict, looks: int) -> bool:
    estimator = orthostream.Estimator(**SPEC, window=DAY)
    for rows in np.array_split(np.arange(len(log["at"])), looks):
        estimator.update({name: column[rows] for name, column in log.items()})
        result = estimator.estimate()
        interval = result.effects[0].cs
        mismatch = any(problem.code == "sample_ratio_mismatch" for problem in result.problems)
        if mismatch or (interval and not interval[0] <= 0 <= interval[1]):
            return True
    assert interval, "a run that never has an interval cannot alarm"
    return False


def naive_alarms(log: dict, looks: int) -> bool:
    """Shows that the scenario bites: the same test, given every event as a row as soon as it comes."""
    arm = np.empty(log["user"].max() + 1)
    exposure = ~np.isnan(log["d"])
    arm[log["user"][exposure]] = log["d"][exposure]
    estimator = orthostream.Estimator(outcomes=["y"], treatment="d", allocation=SPEC["allocation"])
    for rows in np.array_split(np.arange(len(exposure)), looks):
        estimator.update({"y": np.nan_to_num(log["y"][rows]), "d": arm[log["user"][rows]]})
        interval = estimator.estimate().effects[0].cs
        if interval and not interval[0] <= 0 <= interval[1]:
            return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["scale", "alarms"], metavar="scale|alarms")
    parser.add_argument("--units", type=int, default=5_000_000, help="open units, for scale")
    parser.add_argument("--runs", type=int, default=1_000, help="A/A runs per scenario")
    parser.add_argument("--run-units", type=int, default=10_000)
    parser.add_argument("--looks", type=int, default=50)
    options = parser.parse_args()
    warm_up()
    if "scale" in options.parts:
        print_heading("route", "events/s", "first fifth", "last fifth", "bytes per unit in memory", "stored")
        in_library(options.units)
        for store in ("SQLite", "Redis"):
            over_http(options.units, store)
    if "alarms" in options.parts:
        print_heading("A/A scenario", "runs", "ever alarmed", "with events as rows")
        for scenario in ("correlated repeats", "one arm converts sooner"):
            cells = []
            for test, runs in ((alarms, options.runs), (naive_alarms, max(1, options.runs // 5))):
                logs = (
                    null_log(scenario, options.run_units, np.random.default_rng(run)) for run in range(runs)
                )
                share = np.mean([test(log, options.looks) for log in logs])
                cells.append(f"{share:.1%} ± {math.sqrt(share * (1 - share) / runs):.1%}")
            print_row(scenario, f"{options.runs:,}", *cells)


if __name__ == "__main__":
    main()
