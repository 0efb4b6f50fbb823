"""Each format's cost over HTTP, beside another checkout's: `python -m benchmarks.formats CHECKOUT`.

Two servers without workers take the same requests in turn. A cell is this checkout's median time over the other's,
by the clock and then by the server's processor time. Needs Linux.
"""

import argparse
import tempfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.measuring import MEDIA_TYPES, Workload, encode, print_heading, print_row
from tests.processes import Server

ARMS = {"outcomes": ["y"], "treatment": "d", "control": "A", "arms": ["A", "B"]}
WARM_UP = 3


def covariates(n: int) -> tuple[dict, dict]:
    return Workload().sample(n), Workload().spec


def ab_test(n: int) -> tuple[dict, dict]:
    rng = np.random.default_rng(0)
    return {"y": rng.exponential(20, n).round(2), "d": rng.choice(["A", "B"], n)}, ARMS


def raw_events(n: int) -> tuple[dict, dict]:
    rng = np.random.default_rng(0)
    exposures = rng.random(n) < 0.3
    columns = {
        "y": np.where(exposures, None, rng.exponential(20, n).round(2)).tolist(),
        "d": np.where(exposures, rng.choice(["A", "B"], n), None).tolist(),
        "user": [f"user-{number}" for number in rng.integers(0, n, n)],
        "time": (np.datetime64("2025-03-01T00:00:00") + np.arange(n)).astype(str),
        "country": rng.choice(["de", "fr", "us"], n),
    }
    return columns, ARMS | {"unit": "user", "time": "time", "window": 86_400, "segments": ["country"]}


def seconds(server: Server, body: bytes, form: str) -> np.ndarray:
    """One request's, by the clock and by the server's processor time."""
    clocks = time.CLOCK_MONOTONIC, ~server.pid << 3 | 2
    headers = {"Content-Type": MEDIA_TYPES[form], "Idempotency-Key": uuid.uuid4().hex}
    start = np.array(list(map(time.clock_gettime, clocks)))
    server.http.post("/v1/streams/timed/events", content=body, headers=headers).raise_for_status()
    return list(map(time.clock_gettime, clocks)) - start


def compare(servers: list[Server], spec: dict, body: bytes, form: str, requests: int) -> str:
    times = np.zeros((WARM_UP + requests, 2, 2))
    for server in servers:
        server.http.put("/v1/streams/timed", json=spec).raise_for_status()
    for turn, row in enumerate(times):
        for side in (turn % 2, 1 - turn % 2):
            row[side] = seconds(servers[side], body, form)
    for server in servers:
        server.http.delete("/v1/streams/timed").raise_for_status()
    ours, theirs = np.median(times[WARM_UP:], axis=0)
    return "{:.2f}, {:.2f}".format(*ours / theirs) + f" of {theirs[1] * 1e3:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--events", type=int, nargs="+", default=[1, 100, 1_000, 10_000])
    parser.add_argument("--formats", nargs="+", default=list(MEDIA_TYPES))
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        servers = [Server(folder / name, no_worker=True) for name in ("ours", "theirs")]
        servers[1].environment["PYTHONPATH"] = f"{options.checkout}/core:{options.checkout}/app"
        for server in servers:
            stack.enter_context(server)
        print_heading("events", "in a request", *options.formats)
        for shape in (covariates, ab_test, raw_events):
            for n in options.events:
                (columns, spec), requests = shape(n), int(np.clip(150_000 // n, 9, 60))
                cells = [
                    compare(servers, spec, encode(columns, form), form, requests) for form in options.formats
                ]
                print_row(shape.__name__.replace("_", " "), f"{n:,}", *cells)


if __name__ == "__main__":
    main()
