"""A table in parts beside one stream that learns from every row: `python -m benchmarks.parts [DESIGN ...]`.

The parts read a Parquet file that is sorted by treatment and then by a confounder. Each design is also run as a
randomised test. Errors and gaps are in standard errors.
"""

import argparse
import tempfile
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import polars as pl

import orthostream
from benchmarks.designs import DESIGNS
from benchmarks.measuring import Workload, print_heading, print_row
from orthostream.data import readers
from orthostream.stream import Stream
from orthostream.tables.whole import finish
from tests.spark.cluster import spark_session


def effect_in_one_stream(table, fields: dict):
    spec, batch = readers.load(table, fields)
    return finish(Stream(spec, finished=True, history=False), batch).result().effects[0]


def compare(work: Workload, rows: int, path: Path, spark) -> list[str]:
    table = work.sample(rows)
    whole = effect_in_one_stream(table, work.spec)
    pl.DataFrame(table).sort("d", "w0").write_parquet(path)
    parts = orthostream.fit(spark.read.parquet(str(path)) if spark else path, **work.spec).effects[0]
    errors = (f"{(found.estimate - work.truth) / found.std_error:+.2f}" for found in (whole, parts))
    gap = abs(parts.estimate - whole.estimate) / whole.std_error
    return [*errors, f"{gap:.2f}", f"{parts.std_error / whole.std_error:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", default=list(DESIGNS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--covariates", type=int, default=10)
    parser.add_argument("--spark", action="store_true", help="on two executors, in place of threads")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_heading(
        "design", "one stream's error", "the parts' error", "gap", "the parts' interval over the stream's"
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        spark_session(2) if options.spark else nullcontext() as spark,
    ):
        for name, randomised in product(options.designs, (False, True)):
            work = Workload(name, options.seed, options.covariates, randomised)
            cells = compare(work, options.rows, Path(folder, "sorted.parquet"), spark)
            print_row(f"{name}, randomised" if randomised else name, *cells)


if __name__ == "__main__":
    main()
