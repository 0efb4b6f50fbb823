"""What streams take, measured, beside what the service works out beforehand (Linux)."""

import asyncio
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measuring import in_fresh_process, print_heading, print_row, stopwatch
from benchmarks.traffic import resident_megabytes
from orthostream.data.layout import Batch
from orthostream.spec import Spec
from orthostream.stream import Stream, warm_up
from orthostream_server.settings import Settings
from orthostream_server.store import make_store
from orthostream_server.store.base import Ref
from orthostream_server.streams.limits import measure
from tests.processes import RedisServer, Server, Worker

ROWS, RECEIPTS = 10_000, 100_000
CASES = {  # arms, outcomes, numeric covariates, categorical ones, segments, clusters
    "20 covariates": (2, 1, 20, 0, 0, False),
    "200 covariates": (2, 1, 200, 0, 0, False),
    "100 categorical covariates": (2, 1, 0, 100, 0, False),
    "1 effect": (2, 1, 2, 0, 0, False),
    "1 effect, a cluster to a row": (2, 1, 2, 0, 0, True),
    "10 effects, 3 segments": (3, 5, 2, 0, 3, False),
    "10 effects, 3 segments, a cluster to a row": (3, 5, 2, 0, 3, True),
}


def run(arms: int, outcomes: int, numeric: int, categorical: int, segments: int, clusters: bool) -> list[str]:
    def names(kind: str, count: int) -> list[str]:
        return [f"{kind}{number}" for number in range(count)]

    fields = {
        "outcomes": names("y", outcomes),
        "treatment": "d",
        "control": "0",
        "segments": names("s", segments),
    }
    fields |= {
        "covariates": names("w", numeric) + names("c", categorical),
        "categorical": names("c", categorical),
    }
    fields |= {"arms": names("", arms), "cluster": "cluster" if clusters else None}
    stream, rng = Stream(Spec.parse(fields)), np.random.default_rng(0)
    levels = {"arm": arms, "category": 30, "level": 5}
    values = np.column_stack(
        [
            rng.integers(levels[column.kind], size=ROWS) if column.kind in levels else rng.normal(size=ROWS)
            for column in stream.layout.columns
        ]
    )
    expected = measure(stream, values)
    warm_up()
    stream.add(Batch(values))
    with stopwatch(ROWS) as refit:
        start = time.process_time()
        stream.settle()
        seconds = time.process_time() - start
    sizes = len(stream.to_bytes()), expected.state_bytes, refit.added_bytes, expected.working_bytes
    return [*(f"{size / 1e6:.1f}" for size in sizes), f"{seconds:.1f}"]


async def store_receipts(settings: Settings) -> None:
    await (store := make_store(settings)).open()
    pages = ({os.urandom(16): os.urandom(12) for _ in range(1000)} for _ in range(RECEIPTS // 1000))
    await store.create(Ref("receipts", "one"), 0, [b""], pages)
    await store.close()


def service(folder: Path) -> None:
    with Server(folder, no_worker=True) as api, Worker(folder) as worker:
        print(
            f"\nidle: the API {resident_megabytes(api.pid):.0f} MB, a worker {resident_megabytes(worker.pid):.0f} MB"
        )
    with RedisServer(folder) as redis:
        before = redis.client.info("memory")["used_memory"]
        asyncio.run(store_receipts(Settings(redis_url=redis.url)))
        in_redis = redis.client.info("memory")["used_memory"] - before
    asyncio.run(store_receipts(Settings(data_dir=folder / "receipts")))
    in_sqlite = (folder / "receipts" / "orthostream.db").stat().st_size
    print(f"a receipt: {in_redis / RECEIPTS:.0f} bytes in Redis, {in_sqlite / RECEIPTS:.0f} in SQLite")


if __name__ == "__main__":
    print_heading(f"{ROWS:,} rows", "saved MB", "expected", "refit MB", "expected", "refit CPU seconds")
    for case, shape in CASES.items():
        print_row(case, *in_fresh_process(run, *shape))
    with tempfile.TemporaryDirectory() as scratch:
        service(Path(scratch))
