"""Tables too large for memory: `python -m benchmarks.large [file] [spark]`, about three minutes.

The file is Parquet, sorted by arm, and takes 17 bytes a row in the temporary folder. Spark needs the `spark` extra
and Java; its executors are processes on this Linux machine, which run one task at a time.
"""

import argparse
import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import orthostream
from benchmarks import ab_tests
from benchmarks.measuring import (
    Measurement,
    in_fresh_process,
    print_heading,
    print_row,
    repeatedly,
    stopwatch,
)

_SPEC = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "covariates": ["before"]}
_SPEC |= {"allocation": {"A": 0.5, "B": 0.5}}
_PART_ROWS = 2_000_000


def write_users(path: Path, n: int, seed: int) -> None:
    """All of one arm and then all of the other, made a part at a time."""
    with pq.ParquetWriter(path, ab_tests.users(1, 0).to_arrow().schema, use_dictionary=["variant"]) as file:
        for arm in "AB":
            for part, start in enumerate(range(0, n, _PART_ROWS)):
                table = ab_tests.users(min(_PART_ROWS, n - start), seed * 1_000 + part)
                file.write_table(table.filter(variant=arm).to_arrow())


def fit_file(path: Path, n: int) -> tuple[Measurement, int]:
    """Also returns the most memory that the whole process has held."""
    with stopwatch(n) as measurement:
        measurement.note(orthostream.fit(path, **_SPEC))
    return measurement, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _children(pid: int | str) -> list[str]:
    return subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout.split()


def _descendants(pid: int | str) -> list[str]:
    return [each for child in _children(pid) for each in (child, *_descendants(child))]


def _hold_executors_to_a_core_each() -> None:
    """Left alone, one executor already spreads over two: its JVM, its compiler and its Python run side by side."""
    executors = [
        pid
        for pid in _descendants(os.getpid())
        if "ExecutorBackend" in Path(f"/proc/{pid}/cmdline").read_text()
    ]
    for core, executor in zip(sorted(os.sched_getaffinity(0)), executors, strict=False):
        for pid in (executor, *_descendants(executor)):
            subprocess.run(
                ["taskset", "--all-tasks", "--pid", "--cpu-list", str(core), pid],
                capture_output=True,
                check=True,
            )


def fit_on_spark(path: Path, n: int, executors: int) -> dict[str, Measurement]:
    from tests.spark.cluster import spark_session

    with spark_session(executors, {"spark.sql.files.minPartitionNum": "4"}) as spark:
        table = spark.read.parquet(str(path))

        def fit() -> tuple[float, float]:
            effect = orthostream.fit(table, **_SPEC).effects[0]
            return effect.estimate, effect.std_error

        fit()  # starts every executor's Python, and has its JVM compile the hot loops
        found = {"free to use any core": repeatedly(n, fit)}
        _hold_executors_to_a_core_each()
        return found | {"held to a core each": repeatedly(n, fit)}


def _error(measurement: Measurement) -> str:
    return f"{measurement.estimate - ab_tests.EFFECT:+.4f} ± {measurement.std_error:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["file", "spark"], help="file, spark, or both by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_heading("work", "time", "error ± s.e.", "note")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "users.parquet")
        if "file" in options.cases:
            n = round(10**8 * options.scale)
            in_fresh_process(write_users, path, n, options.seed)
            found, peak = in_fresh_process(fit_file, path, n)
            work = f"`fit`, {n:,} users, {path.stat().st_size / 1e9:.1f} GB of Parquet"
            print_row(work, f"{found.seconds:.1f} s", _error(found), f"peak memory {peak / 2**20:,.0f} MiB")
        if "spark" in options.cases:
            n = round(2 * 10**7 * options.scale)
            in_fresh_process(write_users, path, n, options.seed)
            one, two = (in_fresh_process(fit_on_spark, path, n, executors) for executors in (1, 2))
            for placed, alone in one.items():
                gain = f"{alone.seconds / two[placed].seconds:.2f} times as fast as one, at {alone.seconds:.1f} s"
                work = f"Spark, {n:,} users, two executors {placed}"
                print_row(work, f"{two[placed].seconds:.1f} s", _error(two[placed]), gain)


if __name__ == "__main__":
    main()
