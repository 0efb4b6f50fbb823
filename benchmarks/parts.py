"""A table in parts beside one stream that learns from every row: `python -m benchmarks.parts [DESIGN ...]`.

The parts get the rows sorted by treatment and then by a confounder. Errors and gaps are in standard errors.
"""

import argparse

import numpy as np

import orthostream
from benchmarks.designs import DESIGNS, spec_for
from benchmarks.measuring import print_heading, print_row
from orthostream.data import readers
from orthostream.stream import Stream
from orthostream.tables.whole import finish


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("designs", nargs="*", metavar="DESIGN", default=list(DESIGNS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--covariates", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print_heading(
        "design", "one stream's error", "the parts' error", "gap", "the parts' interval over the stream's"
    )
    for name in options.designs:
        table, fields = (
            DESIGNS[name].sample(options.rows, options.covariates, options.seed),
            spec_for(options.covariates),
        )
        spec, batch = readers.load(table, fields)
        whole = finish(Stream(spec, finished=True, history=False), batch).result().effects[0]
        order = np.lexsort((table["w0"], table["d"]))
        parts = orthostream.fit({key: column[order] for key, column in table.items()}, **fields).effects[0]
        errors = (
            f"{(found.estimate - DESIGNS[name].effect) / found.std_error:+.2f}" for found in (whole, parts)
        )
        gap = abs(parts.estimate - whole.estimate) / whole.std_error
        print_row(name, *errors, f"{gap:.2f}", f"{parts.std_error / whole.std_error:.2f}")


if __name__ == "__main__":
    main()
