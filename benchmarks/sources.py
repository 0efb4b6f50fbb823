"""Sources, on a simulated shop with twelve tests of six metrics.

python -m benchmarks.sources check   # through Segment's client, against a roll-up in DuckDB
python -m benchmarks.sources speed   # durable ingest, the delay to results, and a rebuild
python -m benchmarks.sources scale   # ten times the events, users or tests
python -m benchmarks.sources kills   # of the API, the worker, the Kafka consumer and, with --store redis, Redis
"""

import argparse
import json
import os
import tempfile
import threading
import time
import timeit
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from benchmarks import shop, source_kills
from orthostream.sources import fields, lines
from orthostream.sources.projection import Projector
from orthostream.spec.filters import JSON
from orthostream.spec.query import Query
from orthostream.spec.source import Source
from orthostream.stream import Stream
from tests.processes import PATIENT, RedisServer, Server, Worker
from tests.sources import scenario
from tests.sources.rollup import LATE_METRIC
from tests.sources.scenario import ok, settled

TESTS = 12
NAMES = [f"test-{number}" for number in range(TESTS)]
PATH = "/v1/sources/shop"


@contextmanager
def running(arguments):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = PATIENT | (
            {"redis_url": stack.enter_context(RedisServer(folder)).url} if arguments.store == "redis" else {}
        )
        settings["archive_url"] = arguments.archive_url
        server = stack.enter_context(Server(folder, no_worker=True, **settings))
        yield server, stack.enter_context(Worker(folder, **settings))


def check(arguments):
    with running(arguments) as (server, _):
        scenario.run(
            server, "shop", TESTS, arguments.users or 2_000, lambda step: print(f"equal: {step}", flush=True)
        )


def bodies_of(events, size):
    return [msgspec.json.encode({"batch": events[at : at + size]}) for at in range(0, len(events), size)]


def processor_seconds(*processes):
    ticks = (Path(f"/proc/{process.pid}/stat").read_text().split()[13:15] for process in processes)
    return np.array([sum(map(int, pair)) / os.sysconf("SC_CLK_TCK") for pair in ticks])


def fed(server, names=NAMES):
    """Wait until the streams have every event, though perhaps not yet every refit."""
    while not ok(server.http.get(PATH))["current"]:
        time.sleep(0.05)
    for name in names:
        ok(server.http.get(f"/v1/streams/{name}/estimate"))


def speed(arguments):
    events = shop.events(arguments.users or 40_000)
    steady = arguments.seconds * 10_000
    bulk, live = bodies_of(events[:-steady], 1_000), bodies_of(events[-steady:], 100)
    total, count = len(events), len(events) - steady
    del events
    # At its best: timeit turns the garbage collector off, and each batch is freed before the next.
    passes = timeit.repeat(
        lambda: deque(map(msgspec.json.decode, bulk), 0), timer=time.process_time, repeat=3, number=1
    )
    decoding = count / min(passes)
    print(f"msgspec alone: {decoding:,.0f} events/s, of {sum(map(len, bulk)) / count:.0f} bytes")

    with running(arguments) as (server, worker), ThreadPoolExecutor(4) as senders:
        ok(server.http.put(PATH, json=shop.SOURCE))
        for number, name in enumerate(NAMES):
            ok(server.http.put(f"/v1/streams/{name}", json=shop.stream_spec(number)))
            settled(server, name)

        def post(body):
            ok(server.http.post(f"{PATH}/v1/batch", content=body))

        start, used = time.perf_counter(), processor_seconds(server, worker)
        list(senders.map(post, bulk))
        durable = count / (time.perf_counter() - start)
        fed(server)
        through = count / (time.perf_counter() - start)
        api, work = (processor_seconds(server, worker) - used) / count * 1e6
        print(
            f"durable, {count:,} in batches of 1,000: {durable:,.0f}/s, {durable / decoding:.2f} of msgspec"
        )
        print(f"and into all {TESTS} results: {through:,.0f}/s, {through / decoding:.2f} of msgspec")
        print(f"processor time for an event: {api:.1f} µs in the API, {work:.1f} µs in the worker")
        for name in NAMES:
            settled(server, name)

        used = processor_seconds(server, worker)
        delays, rate = delays_under_load(server, senders, post, live)
        cores = (processor_seconds(server, worker) - used).sum() * rate / steady
        median, p99, longest = np.quantile(delays, [0.5, 0.99, 1])
        print(
            f"at {rate:,.0f}/s in batches of 100, on {cores:.2f} cores, {len(delays)} exposures reached a result in:"
        )
        print(f"  {median:.2f} s at the median, {p99:.2f} s at the 99th percentile, {longest:.2f} s at most")

        for name in NAMES:
            settled(server, name)
        for what, change in (
            ("a changed window", {"window": "2d"}),
            (
                "a metric on a new field",
                {"outcomes": [*shop.METRICS, {"name": "browsed", **LATE_METRIC["browsed"]}]},
            ),
            ("an exclusion on a new field", {"exclude": {"context.traits.bot": True}}),
        ):
            start, used = time.perf_counter(), processor_seconds(worker)
            ok(server.http.patch("/v1/streams/test-1", json=change))
            settled(server, "test-1")
            seconds, (work,) = time.perf_counter() - start, processor_seconds(worker) - used
            replays = [json.loads(line) for line in worker.log.splitlines() if "replayed a source" in line]
            print(
                f"rebuild for {what}: read {replays[-1]['events'] / replays[-1]['reading_seconds']:,.0f} events/s;"
                f" {total:,} events to a settled result in {seconds:.2f} s, {work:.2f} s of processor time"
            )
        archive = ok(server.http.get(PATH))["archive"]
        print(f"archive: {archive['bytes'] / archive['events']:.0f} bytes an event")


def delays_under_load(server, senders, post, bodies):
    """From sending events to reading a result that counts them, in each of the tests in turn.

    A user who is seen in both arms can be told from the rest of the traffic, which has none.
    """
    delays, done = [], threading.Event()

    def probe():
        while not done.wait(0.1):
            turn, name = len(delays) // TESTS, NAMES[len(delays) % TESTS]
            event = {"userId": f"probe-{len(delays)}", "event": "Experiment Viewed", "timestamp": now}
            both = [
                event | {"properties": {"experiment_id": name, "variation_id": arm}} for arm in ("old", "new")
            ]
            start = time.perf_counter()
            post(msgspec.json.encode(both))
            while ok(server.http.get(f"/v1/streams/{name}/estimate"))["counts"]["several_arms"] <= turn:
                time.sleep(0.02)
            delays.append(time.perf_counter() - start)

    now = msgspec.json.decode(bodies[-1])["batch"][-1]["timestamp"]
    with ThreadPoolExecutor(1) as thread:
        probing, start, sent = thread.submit(probe), time.perf_counter(), []
        for number, body in enumerate(bodies):
            time.sleep(max(start + number / 100 - time.perf_counter(), 0))
            sent.append(senders.submit(post, body))
        for request in sent:
            request.result()
        rate = 100 * len(bodies) / (time.perf_counter() - start)
        done.set()
        probing.result()
    return delays, rate


def scale(arguments):
    """In one process: from JSON to each stream's settled result, fed 10,000 events at a time."""
    users, source = arguments.users or 4_000, Source.parse(shop.SOURCE)
    print("| case | events | users | tests | processor seconds | projection's bytes | streams' bytes |")
    for case, count, visits, tests, exposed in (
        ("warm-up", 300, 4, 2, 0.5),
        ("base", users, 4, arguments.tests, 0.5),
        ("10 × events", users, 50, arguments.tests, 0.5),
        ("10 × users", 10 * users, 4, arguments.tests, 0.5),
        ("10 × tests", users, 4, 10 * arguments.tests, 0.5),
    ):
        events = shop.events(count, tests=tests, visits=visits, exposed=exposed)
        bodies, total = bodies_of(events, 10_000), len(events)
        del events
        start = time.process_time()
        queries = {str(number): Query.parse(source, shop.stream_spec(number)) for number in range(tests)}
        projection, streams = (
            Projector(source, queries),
            {name: Stream(q.spec) for name, q in queries.items()},
        )
        for body in bodies:
            table = pa.table({JSON: lines.as_column(lines.from_json(body)[0] + b"\n")})
            projection.add(fields.with_fields(table, projection.paths))
            for name, cohort in projection.cohorts.items():
                for batch in cohort.rows():
                    streams[name].add(batch)
        for stream in streams.values():
            stream.settle()
            stream.result()
        seconds, held = time.process_time() - start, sum(stream.nbytes for stream in streams.values())
        sizes = f"{projection.nbytes / count:,.0f} a user, {projection.nbytes / total:.0f} an event"
        if case != "warm-up":
            print(
                f"| {case} | {total:,} | {count:,} | {tests} | {seconds:.2f} | {sizes} | {held / count:,.0f} a user |"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = {"check": check, "speed": speed, "scale": scale, "kills": source_kills.run}
    parser.add_argument("command", choices=commands)
    parser.add_argument("--store", choices=["sqlite", "redis"], default="sqlite")
    parser.add_argument("--archive-url", help="by default a temporary folder")
    parser.add_argument("--users", type=int)
    parser.add_argument("--tests", type=int, default=TESTS, help="in the base case of scale")
    parser.add_argument("--seconds", type=int, default=20, help="of steady load")
    parser.add_argument("--kills", type=int, default=200)
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
