"""Tables too large for memory: `python -m benchmarks.large [file] [spark]`, about four minutes.

The file is Parquet, sorted by arm, and takes 17 bytes a row in the temporary folder. Spark needs the `spark` extra
and Java; its executors are processes on this machine, with one core each.
"""

import argparse
import resource
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

import orthostream
from benchmarks import ab_tests
from benchmarks.measuring import Measurement, in_fresh_process, print_heading, print_row, stopwatch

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


def fit_on_spark(path: Path, n: int, executors: int) -> Measurement:
    from tests.spark.cluster import spark_session

    with spark_session(executors, {"spark.sql.files.minPartitionNum": "4"}) as spark:
        table = spark.read.parquet(str(path))
        orthostream.fit(table.sample(0.03, seed=0), **_SPEC)  # starts every executor's Python
        with stopwatch(n) as measurement:
            measurement.note(orthostream.fit(table, **_SPEC))
    return measurement


def _error(measurement: Measurement) -> str:
    return f"{measurement.estimate - ab_tests.EFFECT:+.4f} ± {measurement.std_error:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=["file", "spark"], help="file, spark, or both by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of rows")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_heading("work", "time", "error ± s.e.", "")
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
            print_row(f"Spark, {n:,} users, one executor", f"{one.seconds:.1f} s", _error(one), "")
            gain = f"{one.seconds / two.seconds:.2f} times as fast"
            print_row("the same, two executors", f"{two.seconds:.1f} s", _error(two), gain)


if __name__ == "__main__":
    main()
