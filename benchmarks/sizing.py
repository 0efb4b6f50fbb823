"""What streams take, measured, beside what the service works out beforehand (Linux)."""

import time

import numpy as np

from benchmarks.measuring import in_fresh_process, print_heading, print_row, stopwatch
from orthostream.data.layout import Batch
from orthostream.spec import Spec
from orthostream.stream import Stream, warm_up
from orthostream_server.streams.limits import measure

ROWS = 10_000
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


if __name__ == "__main__":
    print_heading(f"{ROWS:,} rows", "saved MB", "expected", "refit MB", "expected", "refit CPU seconds")
    for case, shape in CASES.items():
        print_row(case, *in_fresh_process(run, *shape))
