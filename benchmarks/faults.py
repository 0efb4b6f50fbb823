"""Kills and pauses real processes while senders retry, then checks that every event was counted once.

Two API replicas, two workers and the store suffer faults independently, so faults overlap. Under Sentinel and in a
cluster, most faults are failovers, one at a time, and the service has its default settings. The seed fixes each
process's sequence of faults; where they land is up to the scheduler.
"""

import argparse
import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import forked
from benchmarks.measuring import MEDIA_TYPES, Workload, print_heading, print_row
from benchmarks.traffic import Sender
from tests.failover import ClusterWithReplicas, Replicated, UnderSentinel
from tests.processes import Process, RedisServer

# Short, so that a pause of a few seconds outlasts a lease and a timeout, and checkpoints are frequent.
SETTINGS = {"lease_seconds": 1, "store_timeout": 1.5, "compact_seconds": 0.5, "max_log_bytes": 8 * 2**20}
REPLICATED = {"sentinel": UnderSentinel, "cluster": ClusterWithReplicas}
STORES = ["redis", "sqlite", *REPLICATED]
FAULTS = ("kills", "pauses", "planned failovers", "unplanned failovers")
SENDER_TIMEOUT = 2
RACING_SENDERS = 4
WORK = Workload(covariates=5)


@dataclass
class Outcome:
    faults: Counter
    traffic: Counter
    miscounted: int  # events lost or counted twice
    gap: float  # between the ordered stream's estimate and an undisturbed run's, in standard errors
    errors_logged: int

    @property
    def passed(self) -> bool:
        return self.miscounted == 0 and self.gap < 0.01 and self.errors_logged == 0


def torment(process: Process, count: int, seed: int, spacing: float) -> Counter:
    rng, done = random.Random(seed), Counter()
    for kind in rng.sample(["kills", "pauses"] * count, 2 * count)[:count]:
        time.sleep(rng.uniform(0.2, 1.8) * spacing)
        if kind == "kills":
            process.kill()
            process.start()
        else:
            process.pause()
            time.sleep(rng.choice([0.2, 0.8, 2.5]))
            process.resume()
        done[kind] += 1
    return done


def fail_over(redis: Replicated, count: int, seed: int) -> Counter:
    rng, done = random.Random(seed), Counter()
    for _ in range(count):
        stream, draw = rng.choice(["ordered", "racing"]), rng.random()
        primary, *replicas = redis.shard(stream)
        time.sleep(rng.uniform(0.3, 1))  # for the senders to find the primary
        if draw < 0.45:
            redis.planned(stream, rng.choice(["", "FORCE", "TAKEOVER"]))
            done["planned failovers"] += 1
        elif draw < 0.85:
            revive = rng.choice([redis.kill_primary, redis.pause_primary])(stream)
            time.sleep(rng.uniform(0, 1))
            revive()
            done["unplanned failovers"] += 1
        else:
            done += torment(rng.choice([primary, *replicas]), 1, rng.getrandbits(32), 0)
    return done


def ordered_batch(part: int) -> tuple[dict, str]:
    rng = random.Random(part)
    return WORK.sample(rng.choice([1, 10, 300, 3000, 6000]), part), rng.choice(list(MEDIA_TYPES))


def send_in_order(sender: Sender, stop: threading.Event, pause: float) -> int:
    parts = 0
    while not stop.wait(pause):
        sender.post("ordered", *ordered_batch(parts))
        parts += 1
    return parts


def send_racing(sender: Sender, number: int, stop: threading.Event, pause: float) -> None:
    """Each event has an id of its own, so that a repeat cannot hide a loss."""
    rng = random.Random(number)
    for part in itertools.count():
        size = rng.choice([1, 1, 20])
        ids = (number * 10**7 + part) * 100 + np.arange(size)
        sender.post("racing", WORK.sample(size, part) | {"id": ids}, "json")
        if stop.wait(pause):
            return


def run(
    folder: Path, store: str, faults: int, seed: int = 0, spacing: float = 1, pause: float = 0.05
) -> Outcome:
    """`spacing` is the mean time between one process's faults, and `pause` that between one sender's requests."""
    forked.prepare()
    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        stores = [stack.enter_context(RedisServer(folder))] if store == "redis" else []
        settings = SETTINGS | {"redis_url": stores[0].url if stores else None}
        if store in REPLICATED:
            replicated = stack.enter_context(REPLICATED[store](folder))
            settings = {"redis_url": replicated.url}
        apis = [
            stack.enter_context(forked.ForkedServer(folder, no_worker=True, **settings)) for _ in range(2)
        ]
        workers = [stack.enter_context(forked.ForkedWorker(folder, **settings)) for _ in range(2)]
        urls, stop = [api.url for api in apis], threading.Event()
        ordered, *racing = senders = [Sender(urls, SENDER_TIMEOUT, n) for n in range(1 + RACING_SENDERS)]
        for name, extra in {"ordered": {}, "undisturbed": {}, "racing": {"event_id": "id"}}.items():
            ordered.request("PUT", f"/{name}", json=WORK.spec | extra)

        sending = [pool.submit(send_in_order, ordered, stop, pause)]
        sending += [pool.submit(send_racing, sender, n, stop, pause) for n, sender in enumerate(racing)]
        tormenting = []
        if store in REPLICATED:
            failovers = faults * 9 // 10
            tormenting.append(pool.submit(fail_over, replicated, failovers, seed))
            faults, spacing = faults - failovers, 100 * spacing  # spread over the failovers' time
        victims = [*apis, *workers, *stores]
        for n, victim in enumerate(victims):
            # Redis restarts at once, so it is given longer between faults, to last as long as the others.
            share, between = len(range(n, faults, len(victims))), spacing * (3 if victim in stores else 1)
            tormenting.append(pool.submit(torment, victim, share, seed * 100 + n, between))
        try:
            done = sum((future.result() for future in tormenting), Counter())
        finally:
            stop.set()
        parts, *_ = [future.result() for future in sending]

        calm = Sender(urls[:1])
        for part in range(parts):
            calm.post("undisturbed", *ordered_batch(part))
        expected = calm.settled("undisturbed")["effects"][0]
        miscounted, gap = 0, 0.0
        for url in urls:
            in_order, raced = (Sender([url]).settled(name) for name in ("ordered", "racing"))
            miscounted += abs(in_order["n"] - ordered.counts["events"]) + raced["counts"]["duplicates"]
            miscounted += abs(raced["n"] - sum(sender.counts["events"] for sender in racing))
            gap = max(gap, abs(in_order["theta"][0] - expected["estimate"]) / expected["std_error"])
        errors = sum(process.log_path.read_text().count("Traceback") for process in (*apis, *workers))
        return Outcome(done, sum((sender.counts for sender in senders), Counter()), miscounted, gap, errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, nargs="+", default=STORES)
    parser.add_argument("--faults", type=int, default=250, help="on each store")
    parser.add_argument("--pause", type=float, default=0.05, help="seconds between one sender's requests")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the stores and logs")
    options = parser.parse_args()
    print_heading(
        *("store", *FAULTS, "events acknowledged", "retries", "retries already stored"),
        *("lost or repeated", "gap to an undisturbed run (SE)", "errors logged", "seconds"),
    )
    passed = True
    for store in options.store:
        with tempfile.TemporaryDirectory() as scratch:
            start = time.monotonic()
            folder = (options.keep or Path(scratch)) / store
            outcome = run(folder, store, options.faults, options.seed, pause=options.pause)
        counts = [outcome.faults[kind] for kind in FAULTS]
        counts += [*(outcome.traffic[kind] for kind in ("events", "retries", "replayed")), outcome.miscounted]
        rest = (f"{outcome.gap:.1e}", str(outcome.errors_logged), f"{time.monotonic() - start:.0f}")
        print_row(store, *(f"{count:,}" for count in counts), *rest)
        passed &= outcome.passed
    raise SystemExit(0 if passed else "the run failed; --keep leaves its logs")


if __name__ == "__main__":
    main()
