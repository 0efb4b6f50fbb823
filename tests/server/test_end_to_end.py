"""The promises, on real processes: the library's answer, no lost step, and recovery from every stop."""

import itertools
import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks import faults
from benchmarks.measuring import MEDIA_TYPES
from tests.processes import Server, eventually
from tests.server.samples import (
    EXPERIMENT,
    SPEC,
    assert_same,
    by_library,
    create,
    post,
    rows,
    settled,
    stored,
    table,
)


@pytest.fixture(scope="module")
def backfill():
    events = table(200_000)
    return events, by_library(SPEC, events)


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def test_mixed_batches_and_racing_senders_are_exact_across_a_kill(start_server, store_settings, backfill):
    (events, expected), server = backfill, start_server(**store_settings)
    path, rng, start = create(server, "backfill"), random.Random(0), 0
    for form in itertools.cycle(MEDIA_TYPES):
        end = start + rng.choice([1, 17, 1000, 20_000])
        assert post(
            server, path, {name: column[start:end] for name, column in events.items()}, form
        ).is_success
        if (start := end) >= 200_000:
            break
    assert_same(settled(server, path), expected)

    racing = create(server, "racing", EXPERIMENT | {"event_id": "id"})
    singles = [row | {"id": number} for number, row in enumerate(rows(64 * 10))]

    def send(share):
        with (
            server.new_client() as http
        ):  # a shared one can close a connection that another thread is reading
            return {http.post(f"{racing}/events", json=row).json()["accepted"] for row in singles[share::64]}

    with ThreadPoolExecutor(64) as senders:
        assert set().union(*senders.map(send, range(64))) == {1}

    worker = server.worker_pid
    server.kill()
    eventually(lambda: has_ended(worker))
    server.start()
    assert_same(settled(server, path), expected)
    result = settled(server, racing)
    assert (result["n"], result["counts"]["duplicates"]) == (len(singles), 0)


def test_a_worker_that_dies_is_replaced(server, name):
    path = create(server, name)
    os.kill(first := eventually(lambda: server.worker_pid), signal.SIGKILL)
    post(server, path, table(500))
    assert settled(server, path)["n"] == 500
    assert server.worker_pid != first


def test_another_replica_serves_live_results_and_sigterm_drains_it(start_server, redis_server):
    one, other = (start_server(redis_url=redis_server.url, no_worker=True) for _ in range(2))
    path = create(one, "s", EXPERIMENT)

    redis_server.kill()
    for refused in (post(one, path, table(5)), one.http.get(f"{path}/estimate"), one.http.get("/readyz")):
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert "orthostream_store_up 0" in one.http.get("/metrics").text
    redis_server.start()

    with other.http.stream("GET", f"{path}/live") as live, ThreadPoolExecutor() as pool:
        results = (json.loads(line[6:]) for line in live.iter_lines() if line.startswith("data: "))
        assert next(results)["n"] == 0
        post(one, path, table(20))
        assert next(results)["n"] == 20
        entries = redis_server.client.xlen("orthostream:{s}:log")
        waiting = pool.submit(other.http.get, f"{path}/estimate?wait=300")
        eventually(lambda: redis_server.client.xlen("orthostream:{s}:log") > entries)  # it asks for a refit

        def body_that_spans_the_signal():
            yield b" " * 10**7  # more than a socket's buffers, so the server has begun to read it
            other.process.terminate()
            assert list(results) == []
            yield json.dumps(rows(3)).encode()

        assert other.http.post(f"{path}/events", content=body_that_spans_the_signal()).json()["accepted"] == 3
        assert waiting.result().json()["settled"] is False
    assert other.process.wait(60) == 0
    assert stored(one, path) == 23


def test_refusals_at_start_up_say_what_to_do(tmp_path, server, redis_server):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    for settings, hint in (
        ({"redis_url": redis_server.url}, "noeviction"),
        ({"port": server.port}, "--port"),
    ):
        refused = Server(tmp_path, **settings).start(wait=False)
        assert refused.process.wait(60) == 1
        assert (hint in refused.log, "Traceback" in refused.log) == (True, False)


def test_a_short_fault_run(tmp_path, store_settings):
    store = "redis" if store_settings else "sqlite"
    outcome = faults.run(tmp_path, store, faults=8, spacing=0.4)
    assert outcome.passed, outcome
    assert (outcome.faults["kills"] > 0, outcome.faults["pauses"] > 0) == (True, True)
