"""SIGKILL at random, while events go in over HTTP and through Kafka, and streams come and go.

No event has an id to drop repeats by, and none revises another. So nothing is mended by a rebuild: the
totals are right only if every commit, offset and position is.
"""

import json
import operator
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from confluent_kafka import Producer

from benchmarks import forked, shop
from orthostream.client import Client, Refusal, Unavailable
from tests.processes import Process, RedisServer, eventually, free_port

TESTS = 3
_SOURCE = {"metrics": {"revenue": shop.METRICS["revenue"]}}


class Command(Process):
    def launch(self, log):
        return forked.Fork(self.command, self.environment, self.log_path)

    def await_ready(self):
        return self


def _events(user):
    """The user is in every test, and spends their own number."""
    common = {"userId": f"u{user}", "timestamp": shop.START + user / 100}
    arms = [
        {"experiment_id": f"test-{test}", "variation_id": ("old", "new")[user % 2]} for test in range(TESTS)
    ]
    exposures = [common | {"event": "Experiment Viewed", "properties": properties} for properties in arms]
    return [*exposures, common | {"event": "Order Completed", "properties": {"total": user}}]


def _send(client, producer, done):
    users = 0
    while not done.wait(0.1):
        events = [event for user in range(users, users + 4) for event in _events(user)]
        client.send_to_source("shop", events)
        for event in (event for user in range(users + 4, users + 8) for event in _events(user)):
            producer.produce("events", json.dumps(event), event["userId"])
        users += 8
    producer.flush()
    return users


def _churn(client, done):
    """A new stream moves the log into the archive, and has the projection made again."""
    while not done.wait(5):
        with suppress(Refusal, Unavailable):
            client.delete("passing")
        client.create("passing", _spec(0))


def _await_progress(client, consumer):
    """Until the consumer has committed and the worker has fed the streams again."""

    def marks():
        if consumer.process.poll() is not None:  # it gives up at its start if the API is down
            consumer.start()
        offsets = sum(offset for offset, _ in client.source_positions("shop").values())
        return offsets, client.estimate("test-0").pending

    before = marks()
    eventually(lambda: all(map(operator.gt, marks(), before)), 240, 0.25)


def _spec(number):
    return shop.stream_spec(number, outcomes=["revenue"], lookback=0, window="30d")


def run(arguments):
    forked.prepare()
    rng, port, killed, done = random.Random(0), free_port(), Counter(), threading.Event()
    url = f"http://127.0.0.1:{port}"
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    producer.produce("events", None)
    producer.flush()
    (broker,) = producer.list_topics(timeout=30).brokers.values()
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp())
        print(f"the logs are in {folder}, which stays if the run fails", flush=True)
        environment = {"ORTHOSTREAM_DATA_DIR": str(folder), "ORTHOSTREAM_LEASE_SECONDS": "2"}
        processes = {}
        if arguments.store == "redis":
            processes["store"] = stack.enter_context(RedisServer(folder))
            environment["ORTHOSTREAM_REDIS_URL"] = processes["store"].url
        kafka = ["--brokers", f"{broker.host}:{broker.port}", "--topic", "events", "--url", url]

        def start(role, *command):
            processes[role] = Command(command, folder / f"{role}.log", environment).start()
            stack.callback(processes[role].kill)

        def is_ready():
            with suppress(Unavailable):
                return client.ready()

        client = stack.enter_context(Client(url))
        start("API", "serve", "--no-worker", "--port", str(port))
        start("worker", "worker")
        eventually(is_ready, 240)
        client.create_source("shop", _SOURCE)
        for number in range(TESTS):
            client.create(f"test-{number}", _spec(number))
            client.estimate(f"test-{number}", wait=120)
        start("consumer", "consume", "--source", "shop", *kafka)
        threads = stack.enter_context(ThreadPoolExecutor(2))
        stack.callback(done.set)
        sending, churning = (
            threads.submit(_send, client, producer, done),
            threads.submit(_churn, client, done),
        )
        for _ in range(arguments.kills):
            if rng.random() < 0.7:  # the others strike during a recovery
                _await_progress(client, processes["consumer"])
            time.sleep(rng.uniform(0, 0.5))
            role = rng.choice(list(processes))
            processes[role].kill()
            processes[role].start()
            killed[role] += 1
            if killed.total() % 20 == 0:
                print(f"{killed.total()} kills", flush=True)
        done.set()
        users, _ = sending.result(), churning.result()
        processes["consumer"].kill()
        processes["consumer"].start()
        eventually(lambda: client.source("shop")["events"] >= users * (TESTS + 1), 120)
        kept = client.source("shop")["events"]
        print(f"kills: {dict(killed)}; events sent: {users * (TESTS + 1):,}; kept: {kept:,}")
        for number in range(TESTS):
            client.close_units(f"test-{number}", until=shop.START + 60 * shop.DAY)
            result = client.estimate(f"test-{number}", wait=120)
            total = round(sum(arm.count * arm.means["revenue"] for arm in result.arms))
            found = result.n, result.counts["outcome_events"], total
            print(
                f"test-{number}: units, orders and revenue {found}; expected {(users, users, sum(range(users)))}"
            )
            assert found == (users, users, sum(range(users)))
        log = [
            json.loads(line) for line in (folder / "worker.log").read_text().splitlines() if line[-1:] == "}"
        ]
        built = Counter(name for line in log for name in line.get("built", []))
        print(f"replays: {sum('built' in line for line in log)}; builds by stream: {dict(built)}")
        print(
            "errors:",
            dict(Counter(line.get("exception", line["message"]) for line in log if line["level"] == "error")),
        )
        assert kept == users * (TESTS + 1)
    shutil.rmtree(folder)
