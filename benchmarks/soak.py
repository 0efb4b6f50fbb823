"""Steady, mixed traffic for a long time, watching the memory of the API, the worker and the store (Linux).

One long stream takes batches in every format and single events, each with an idempotency key, while a
dashboard's requests read it. Short streams are created, filled, settled and deleted beside it.
"""

import argparse
import itertools
import sqlite3
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.measuring import MEDIA_TYPES, Workload, print_heading, print_row
from benchmarks.traffic import Sender, resident_megabytes
from tests.processes import RedisServer, Server

WORK = Workload()
PERIODS = 4
BATCHES_A_SECOND = 4


def redis_megabytes(redis: RedisServer) -> tuple[float, float]:
    """The store without its receipts, and the receipts."""
    keys = redis.client.keys("*receipts")
    receipts = sum(redis.client.memory_usage(key, samples=0) or 0 for key in keys)
    return (redis.client.info("memory")["used_memory"] - receipts) / 1e6, receipts / 1e6


def sqlite_megabytes(path: Path) -> tuple[float, float]:
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT sum(pgsize) FROM dbstat WHERE name = ?"
        receipts = sum(
            database.execute(query, (name,)).fetchone()[0] for name in ("receipts", "receipts_by_expiry")
        )
    return (sum(file.stat().st_size for file in path.parent.iterdir()) - receipts) / 1e6, receipts / 1e6


def repeat(action: Callable[[int], object], a_second: float, seconds: float) -> None:
    start = time.monotonic()
    for count in itertools.count():
        time.sleep(max(start + count / a_second - time.monotonic(), 0))
        if time.monotonic() - start >= seconds:
            return
        action(count)


def run(folder: Path, store: str, seconds: float, rate: int) -> bool:
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        redis = stack.enter_context(RedisServer(folder)) if store == "redis" else None
        server = stack.enter_context(Server(folder, redis_url=redis.url if redis else None))
        batches, singles, others = (Sender([server.url]) for _ in range(3))
        others.request("PUT", "/long", json=WORK.spec)
        forms, worker, readings = list(MEDIA_TYPES), server.worker_pid, []

        def send_batch(count: int) -> None:
            batches.post("long", WORK.sample(rate // BATCHES_A_SECOND, count), forms[count % len(forms)])

        def send_single(count: int) -> None:
            singles.post("long", WORK.sample(1, 10**8 + count), "json")

        def look(_: int) -> None:
            for path in ("", "/long", "/long/estimate", "/long/history", "/long/diagnostics"):
                others.request("GET", path)
            server.http.get("/metrics").raise_for_status()
            with server.http.stream("GET", "/v1/streams/long/live") as live:
                next(live.iter_lines())

        def churn(count: int) -> None:
            others.request("PUT", f"/short-{count}", json=WORK.spec)
            others.post(f"short-{count}", WORK.sample(1000, count))
            others.settled(f"short-{count}")
            others.request("DELETE", f"/short-{count}")

        def measure(_: int) -> None:
            stored = redis_megabytes(redis) if redis else sqlite_megabytes(folder / "data/orthostream.db")
            readings.append((resident_megabytes(server.pid), resident_megabytes(worker), *stored))

        paces = {send_batch: BATCHES_A_SECOND, send_single: 10, look: 0.5, churn: 0.2, measure: 0.5}
        for future in [pool.submit(repeat, action, pace, seconds) for action, pace in paces.items()]:
            future.result()
        sent, counted = batches.counts["events"] + singles.counts["events"], others.settled("long")["n"]

    size, flat = len(readings) // PERIODS, sent == counted
    for column, part in enumerate(("API", "worker", "store", "receipts")):
        peaks = [max(row[column] for row in readings[k * size : (k + 1) * size]) for k in range(PERIODS)]
        print_row(store, part, *(f"{peak:.1f}" for peak in peaks), f"{counted:,} of {sent:,}")
        flat &= part == "receipts" or peaks[-1] <= 1.1 * max(peaks[:2])
    return flat


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["redis", "sqlite"], default="redis")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--rate", type=int, default=5000, help="events a second")
    options = parser.parse_args()
    print_heading("store", "peak MB of", *(f"quarter {k + 1}" for k in range(PERIODS)), "events counted")
    with tempfile.TemporaryDirectory() as folder:
        flat = run(Path(folder), options.store, 60 * options.minutes, options.rate)
    raise SystemExit(0 if flat else "events were miscounted, or memory grew by over 10% after the first half")


if __name__ == "__main__":
    main()
