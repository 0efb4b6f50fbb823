"""Many active streams on a three-node Redis Cluster, with two API replicas and two workers (Linux).

Each round sends every stream a batch. The streams outgrow each process's cache, so its memory must level off.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measuring import Workload, print_heading, print_row
from benchmarks.traffic import Sender, cpu_seconds, resident_megabytes
from tests.processes import Server, Worker, eventually, redis_cluster

WORK = Workload()
IDLE_SECONDS = 20


def run(folder: Path, streams: int, rounds: int, events: int, cache_megabytes: int, learner: str) -> None:
    with ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        nodes = stack.enter_context(redis_cluster(folder))
        settings = {"redis_url": nodes[0].url, "cache_bytes": cache_megabytes * 10**6}
        apis = [stack.enter_context(Server(folder, no_worker=True, **settings)) for _ in range(2)]
        workers = [stack.enter_context(Worker(folder, **settings)) for _ in range(2)]
        sender, names = Sender([api.url for api in apis]), [f"stream-{n}" for n in range(streams)]

        spec = WORK.spec | {"learner": learner}

        def report(stage: str, start: float) -> None:
            sizes = [
                " / ".join(f"{resident_megabytes(p.pid):.0f}" for p in group) for group in (apis, workers)
            ]
            stored = " / ".join(f"{node.client.info('memory')['used_memory'] / 1e6:.0f}" for node in nodes)
            print_row(stage, f"{time.monotonic() - start:.0f}", *sizes, stored)

        print_heading("after", "seconds", "API MB", "worker MB", "Redis MB")
        start = time.monotonic()
        list(pool.map(lambda name: sender.request("PUT", f"/{name}", json=spec), names))
        report(f"creating {streams:,} streams", start)
        for number in range(rounds):
            start = time.monotonic()
            parts = range(number * streams, (number + 1) * streams)
            list(pool.map(lambda name, part: sender.post(name, WORK.sample(events, part)), names, parts))
            counts = {result["n"] for result in pool.map(sender.settled, names)}
            if counts != {(number + 1) * events}:
                raise SystemExit(f"each stream should have {(number + 1) * events} events, not {counts}")
            report(f"{(number + 1) * events:,} events each, settled", start)

        start = time.monotonic()
        eventually(lambda: not any(node.client.keys("*:log") for node in nodes), 600, 1)
        report("going idle and compact", start)
        before = [cpu_seconds(worker.pid) for worker in workers]
        time.sleep(IDLE_SECONDS)
        idle = max(cpu_seconds(worker.pid) - was for worker, was in zip(workers, before, strict=True))
        start = time.monotonic()
        listed = len(sender.request("GET", "").json()["streams"])
        print(f"\nListing {listed:,} streams takes {time.monotonic() - start:.2f} s.")
        print(f"Streams on each node: {', '.join(str(len(node.client.keys('*:head'))) for node in nodes)}.")
        print(f"An idle worker uses {idle / IDLE_SECONDS:.1%} of a core.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--events", type=int, default=500, help="for each stream in each round")
    parser.add_argument("--cache-megabytes", type=int, default=100)
    parser.add_argument("--learner", default="auto", help="linear makes the run several times shorter")
    with tempfile.TemporaryDirectory() as folder:
        run(Path(folder), **vars(parser.parse_args()))


if __name__ == "__main__":
    main()
