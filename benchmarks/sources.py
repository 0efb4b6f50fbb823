"""Sources, on a simulated shop with twelve tests of six metrics.

python -m benchmarks.sources check   # through Segment's client, against a roll-up in DuckDB
python -m benchmarks.sources speed   # durable ingest, the delay to results, and a rebuild
python -m benchmarks.sources scale   # ten times the events, users or tests
python -m benchmarks.sources kills   # of the API, the worker, the Kafka consumer and, with --store redis, Redis
"""

import argparse
import json
import tempfile
import threading
import time
import timeit
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection

import msgspec
import numpy as np
import pyarrow as pa

from benchmarks import shop, source_kills
from benchmarks.measuring import print_heading, print_row
from benchmarks.traffic import cpu_seconds
from orthostream.sources import fields, lines
from orthostream.sources.projection import Projector
from orthostream.spec.filters import JSON
from orthostream.spec.query import Query
from orthostream.spec.source import Source
from orthostream.stream import Stream
from tests.processes import PATIENT, RedisServer, Server
from tests.sources import scenario
from tests.sources.rollup import LATE_METRIC
from tests.sources.scenario import ok, settled

TESTS = 12
NAMES = [f"test-{number}" for number in range(TESTS)]
PATH = "/v1/sources/shop"
LIVE_RATE = 10_000
REBUILDS = {
    "a changed window": {"window": "2d"},
    "a metric on a new field": {"outcomes": [*shop.METRICS, {"name": "browsed", **LATE_METRIC["browsed"]}]},
    "an exclusion on a new field": {"exclude": {"context.traits.bot": True}},
}


@contextmanager
def running(arguments):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = (
            PATIENT
            | {"keep_alive_seconds": 600}
            | (
                {"redis_url": stack.enter_context(RedisServer(folder)).url}
                if arguments.store == "redis"
                else {}
            )
        )
        settings["archive_url"] = arguments.archive_url
        yield stack.enter_context(Server(folder, **settings))


def check(arguments):
    with running(arguments) as server:
        scenario.run(
            server, "shop", TESTS, arguments.users or 2_000, lambda step: print(f"equal: {step}", flush=True)
        )


def bodies_of(events, size):
    return [msgspec.json.encode({"batch": events[at : at + size]}) for at in range(0, len(events), size)]


def processor_seconds(server):
    """The API's and the worker's."""
    return np.array([cpu_seconds(server.pid), cpu_seconds(server.worker_pid)])


def poster(server):
    """A lean client, since it shares the cores with the server. Each thread has its own connection."""
    own = threading.local()

    def post(body):
        own.connection = getattr(own, "connection", None) or HTTPConnection("127.0.0.1", server.port)
        own.connection.request("POST", f"{PATH}/v1/batch", body)
        answer = own.connection.getresponse()
        text = answer.read()
        assert answer.status == 200, text

    return post


def fed(server, names=NAMES):
    """Wait until the streams have every event, though perhaps not yet every refit."""
    while not ok(server.http.get(PATH))["current"]:
        time.sleep(0.05)
    for name in names:
        ok(server.http.get(f"/v1/streams/{name}/estimate"))


def speed(arguments):
    events = shop.events(arguments.users or 40_000)
    count = len(events) - 2 * arguments.seconds * LIVE_RATE
    bulk, live = bodies_of(events[:count], 1_000), bodies_of(events[count:], 100)
    del events
    # At its best: timeit turns the garbage collector off, and each batch is freed before the next.
    passes = timeit.repeat(
        lambda: deque(map(msgspec.json.decode, bulk), 0), timer=time.process_time, repeat=3, number=1
    )
    decoding = count / min(passes)
    print_heading("what", "measured")
    print_row(
        "msgspec alone, decoding", f"{decoding:,.0f} events/s, of {sum(map(len, bulk)) / count:.0f} bytes"
    )

    with running(arguments) as server, ThreadPoolExecutor(4) as senders:
        ok(server.http.put(PATH, json=shop.SOURCE))
        for number, name in enumerate(NAMES):
            ok(server.http.put(f"/v1/streams/{name}", json=shop.stream_spec(number)))
        settle(server)
        post = poster(server)

        start, used = time.perf_counter(), processor_seconds(server)
        list(senders.map(post, bulk))
        rate, (api, _) = count / (time.perf_counter() - start), processor_seconds(server) - used
        print_row(
            f"durable ingest of {count:,} events, 1,000 to a request",
            f"{rate:,.0f}/s, {rate / decoding:.2f} of msgspec; {api / count * 1e6:.1f} µs each in the API",
        )
        fed(server)
        rate, (_, work) = count / (time.perf_counter() - start), processor_seconds(server) - used
        print_row(
            f"the same, into all {TESTS} results",
            f"{rate:,.0f}/s; {work / count * 1e6:.0f} µs each in the worker",
        )
        settle(server)

        def under_load(what, bodies):
            used = processor_seconds(server)
            delays, rate = delays_under_load(server, senders, post, bodies)
            cores = (processor_seconds(server) - used).sum() * rate / (100 * len(bodies))
            spread = f"median {np.median(delays):.2f} s, longest of {len(delays)} {max(delays):.2f} s"
            print_row(what, f"{spread}, at {rate:,.0f}/s on {cores:.1f} cores")

        under_load("from sending an event to reading it in a result", live[: len(live) // 2])
        ok(server.http.put("/v1/streams/late", json=shop.stream_spec(0)))
        under_load("the same, while a new test is built from the archive", live[len(live) // 2 :])
        settle(server)
        for what, change in REBUILDS.items():
            print_row(f"a rebuild for {what}", rebuild(server, change))


def settle(server):
    for name in NAMES:
        settled(server, name)


def rebuild(server, change):
    start = time.perf_counter()
    ok(server.http.patch("/v1/streams/test-1", json=change))
    settled(server, "test-1")
    seconds = time.perf_counter() - start
    replay = [json.loads(line) for line in server.log.splitlines() if "replayed a source" in line][-1]
    return f"reads {replay['events'] / replay['reading_seconds']:,.0f} events/s; settled in {seconds:.1f} s"


def delays_under_load(server, senders, post, bodies):
    """From sending events to reading a result that counts them, in each of the tests in turn.

    A user who is seen in both arms can be told from the rest of the traffic, which has none.
    """
    delays, done = [], threading.Event()

    def in_several_arms(name):
        return ok(server.http.get(f"/v1/streams/{name}/estimate"))["counts"]["several_arms"]

    def probe():
        while not done.wait(0.1):
            name = NAMES[len(delays) % TESTS]
            event = {"userId": f"probe-{uuid.uuid4()}", "event": "Experiment Viewed", "timestamp": now}
            both = [
                event | {"properties": {"experiment_id": name, "variation_id": arm}} for arm in ("old", "new")
            ]
            start = time.perf_counter()
            post(msgspec.json.encode(both))
            while in_several_arms(name) == counted[name]:
                time.sleep(0.02)
            counted[name] += 1
            delays.append(time.perf_counter() - start)

    counted = {name: in_several_arms(name) for name in NAMES}
    now = msgspec.json.decode(bodies[-1])["batch"][-1]["timestamp"]
    with ThreadPoolExecutor(1) as thread:
        probing, start, sent = thread.submit(probe), time.perf_counter(), []
        for number, body in enumerate(bodies):
            time.sleep(max(start + number * 100 / LIVE_RATE - time.perf_counter(), 0))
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
    print_heading(
        "case",
        "events",
        "users",
        "tests",
        "processor seconds",
        "index, bytes a user",
        "all streams, bytes a user",
    )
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
        sizes = f"{projection.nbytes / count:,.0f}", f"{held / count:,.0f}"
        if case != "warm-up":
            print_row(case, f"{total:,}", f"{count:,}", str(tests), f"{seconds:.1f}", *sizes)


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
    parser.add_argument("--seconds", type=int, default=15, help="of each run of steady load")
    parser.add_argument("--kills", type=int, default=200)
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
