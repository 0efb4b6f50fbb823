"""An ordinary stream beside a heavy one: how long its posts and /healthz take, and how soon it settles (Linux).

The server has the limits that it would choose with 2 GB of memory. It is ended, and the case fails, if the API, the
worker and its refits together pass that.
"""

import argparse
import io
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.measuring import MEDIA_TYPES, Workload, encode, print_heading, print_row
from benchmarks.traffic import resident_megabytes
from orthostream.spec import Spec
from orthostream.stream import Stream
from orthostream_server.settings import memory_shares
from orthostream_server.store.base import Cursor
from orthostream_server.streams import exports
from orthostream_server.streams.state import Activity, State
from tests.processes import START_SECONDS, RedisServer, Server, eventually

CAP = 2 * 10**9
HEAVY, ORDINARY = "/v1/streams/heavy", "/v1/streams/ordinary"
WORK = Workload(covariates=5)
RNG = np.random.default_rng(0)
Load = Callable[[Server], list[int]]  # gives the statuses that it was answered with


def posting(spec: dict, bodies: list[bytes], form: str = "arrow", senders: int = 1) -> Load:
    def load(server: Server) -> list[int]:
        def post(body: bytes) -> int:
            with server.new_client() as http:
                return http.post(
                    f"{HEAVY}/events", content=body, headers={"Content-Type": MEDIA_TYPES[form]}
                ).status_code

        with server.new_client() as http, ThreadPoolExecutor(senders) as pool:
            if not (created := http.put(HEAVY, json=spec)).is_success:
                return [created.status_code]
            statuses = list(pool.map(post, bodies))
            for path in (f"{HEAVY}/estimate?wait=10", f"{HEAVY}/history", "/metrics", "/v1/streams"):
                http.get(path).raise_for_status()
        return statuses

    return load


def categories() -> Load:
    names = [f"c{n}" for n in range(300)]
    columns = WORK.sample(500) | {name: RNG.integers(0, 30, 500) for name in names}
    return posting(WORK.spec | {"covariates": names, "categorical": names}, [encode(columns, "arrow")])


def many_effects(segments: int = 0, levels: int = 0, modifiers: int = 0, arms: int = 20, **fields) -> Load:
    """8,000 rows with 50 outcomes, in eight requests."""
    sizes = {"y": 50, "s": segments, "m": modifiers}
    outcomes, segment_names, modifier_names = (
        [f"{kind}{n}" for n in range(size)] for kind, size in sizes.items()
    )
    spec = {"outcomes": outcomes, "treatment": "d", "allocation": {str(arm): 1 / arms for arm in range(arms)}}
    spec |= {"control": "0", "segments": segment_names, "modifiers": modifier_names} | fields

    def part(number: int) -> bytes:
        columns = {name: RNG.normal(size=1000) for name in outcomes + modifier_names}
        columns |= {name: RNG.integers(0, levels, 1000) for name in segment_names}
        return encode(
            columns | {"d": RNG.integers(0, arms, 1000), "c": number * 1000 + np.arange(1000)}, "arrow"
        )

    return posting(spec, [part(number) for number in range(8)])


def receipts() -> Load:
    raw = RNG.bytes(28 * 2_000_000)
    pages = (
        {raw[at : at + 16]: raw[at + 16 : at + 28] for at in range(start, start + 28_000, 28)}
        for start in range(0, len(raw), 28_000)
    )
    state = State(Stream(Spec.parse(WORK.spec)), Activity(), Cursor(0, "")).to_chunks()
    exported = b"".join(exports.pack(0.0, state, [exports.pack_receipts(page) for page in pages]))

    def load(server: Server) -> list[int]:
        with server.new_client() as http:
            answers = [
                http.post(f"{HEAVY}/import", content=exported),
                http.get(f"{HEAVY}/export"),
                http.delete(HEAVY),
            ]
        time.sleep(5)  # the receipts are cleared after the answer
        return [answer.status_code for answer in answers]

    return load


def dense_parquet(count: int) -> Load:
    rows, body = np.arange(count), io.BytesIO()
    table = pyarrow.table(
        {"y": (rows // 7 % 3).astype("int8"), "d": (rows % 2).astype("int8"), "w0": rows // 10**5}
    )
    pyarrow.parquet.write_table(table, body, compression="zstd")
    return posting(WORK.spec | {"covariates": ["w0"]}, [body.getvalue()] * 12, "parquet", senders=12)


CASES: dict[str, Callable[[], Load]] = {
    "categories": categories,
    "clusters": lambda: many_effects(segments=10, levels=50, cluster="c"),
    "clusters-to-the-limit": lambda: many_effects(segments=2, levels=2, arms=5, cluster="c"),
    "segments": lambda: many_effects(segments=10, levels=50),
    "segments-to-the-limit": lambda: many_effects(segments=10, levels=2),
    "modifiers": lambda: many_effects(modifiers=50, model="cate"),
    "modifiers-to-the-limit": lambda: many_effects(modifiers=50, arms=2, model="cate"),
    "receipts": receipts,
    "parquet": lambda: dense_parquet(5_000_000),
    "parquet-to-the-limit": lambda: dense_parquet(2_500_000),
}


def family(pid: int) -> list[int]:
    children = [
        child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
    ]
    return [pid, *(member for child in children for member in family(int(child)))]


def run(folder: Path, store: str, load: Load) -> list[str]:
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        url = stack.enter_context(RedisServer(folder)).url if store == "redis" else None
        server, done = (
            stack.enter_context(Server(folder, redis_url=url, **memory_shares(CAP))),
            threading.Event(),
        )
        body, headers = encode(WORK.sample(1), "json"), {"Content-Type": "application/json"}

        def settle(name: str) -> float:
            server.http.put(path := f"{ORDINARY}{name}", json=WORK.spec)
            server.http.post(f"{path}/events", content=encode(WORK.sample(500), "json"), headers=headers)
            start = time.monotonic()
            server.http.get(f"{path}/estimate?wait=60").raise_for_status()
            return time.monotonic() - start

        def probe(method: str, path: str, **options) -> list[float]:
            seconds = []
            with server.new_client() as http:
                while not done.wait(0.02):
                    start = time.monotonic()
                    http.request(method, path, **options).raise_for_status()
                    seconds.append(time.monotonic() - start)
            return seconds

        def weigh() -> float:
            peak = 0.0
            while not done.wait(0.05):
                with suppress(OSError, TypeError):  # a process has just ended
                    peak = max(peak, sum(map(resident_megabytes, family(server.pid))))
                if peak * 1e6 > CAP:
                    server.kill()
            return peak

        eventually(lambda: "the worker is ready" in server.log, START_SECONDS)
        settle("")
        probes = [pool.submit(probe, "POST", f"{ORDINARY}/events", content=body, headers=headers)]
        probes += [pool.submit(probe, "GET", "/healthz")]
        peak, loading, settling = pool.submit(weigh), pool.submit(load, server), []
        try:
            while not loading.done() or len(settling) < 3:
                time.sleep(1)
                settling.append(settle(str(len(settling))))
        finally:
            done.set()
        answers = ", ".join(f"{count} × {status}" for status, count in Counter(loading.result()).items())
        times = [f"{1000 * np.quantile(p.result(), 0.99):.0f} ({1000 * max(p.result()):.0f})" for p in probes]
        return [answers, *times, f"{max(settling):.1f}", f"{peak.result():.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=["redis", "sqlite"], default="sqlite")
    parser.add_argument("--cases", choices=list(CASES), nargs="+", default=list(CASES))
    options = parser.parse_args()
    latencies = ("posts, p99 (most) ms", "/healthz, p99 (most) ms")
    print_heading("beside", "its answers", *latencies, "slowest to settle, s", "peak MB")
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            print_row(case, *run(Path(folder), options.store, CASES[case]()))


if __name__ == "__main__":
    main()
