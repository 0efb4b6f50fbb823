"""Every optimizer, learner, shape, format and store, at a usual size and at ten times that.

`python -m benchmarks.wide [GROUP or CASE ...]`, about three minutes. It shows what grows faster than its
work, and what stands out from its neighbours. Library cases are streams, fed in batches until settled.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

import orthostream
from benchmarks import in_process, service
from benchmarks.designs import sigmoid
from benchmarks.measuring import (
    MEDIA_TYPES,
    Measurement,
    Workload,
    in_fresh_process,
    print_heading,
    print_row,
    stopwatch,
)

_BATCH_ROWS = 10_000
_EVENTS_A_STREAM = 200
Change = Callable[[dict, np.random.Generator], tuple[dict, dict]]  # gives columns and spec fields to add


def _two_covariates(columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    return {}, {"covariates": ["w0", "w1"]}


def _levels(count: int, columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    city = np.char.add("city-", rng.integers(count, size=len(columns["y"])).astype(str))
    return {"city": city}, {"covariates": [*Workload().names, "city"], "categorical": ["city"]}


def _arms(count: int, columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    arm = rng.binomial(1, sigmoid(columns["w0"] - 0.5)) + 2 * rng.integers(count // 2, size=len(columns["y"]))
    return {"d": arm}, {"arms": list(range(count)), "control": 0}


def _outcomes(count: int, columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    outcomes = {f"y{index}": columns["y"] + rng.standard_normal(len(columns["y"])) for index in range(count)}
    return outcomes, {"outcomes": list(outcomes)}


def _clusters(columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    n = len(columns["y"])
    return {"household": rng.integers(n // 4, size=n)}, {"cluster": "household"}


def _units(columns: dict, rng: np.random.Generator) -> tuple[dict, dict]:
    """Four events a user, a second apart, in windows of ten minutes."""
    row = np.arange(len(columns["y"]))
    added = {"user": row // 4, "at": 1.7e9 + row, "id": row, "d": columns["d"][row // 4 * 4]}
    return added, {"unit": "user", "time": "at", "window": 600, "event_id": "id"}


@dataclass
class Library:
    fields: dict = field(default_factory=dict)
    change: Change | None = None
    covariates: int = 20

    def __call__(self, work: Workload, n: int) -> Measurement:
        work = replace(work, covariates=self.covariates)
        columns = work.sample(n)
        added, fields = (
            self.change(columns, np.random.default_rng(work.seed + 1)) if self.change else ({}, {})
        )
        columns |= added
        with stopwatch(n) as measurement:
            estimator = orthostream.Estimator(**work.spec | fields | self.fields)
            for start in range(0, n, _BATCH_ROWS):
                estimator.update(
                    {name: column[start : start + _BATCH_ROWS] for name, column in columns.items()}
                )
            measurement.note(estimator.estimate())
        return measurement


def _streams(work: Workload, n: int) -> Measurement:
    return service.many_streams(work, max(n // _EVENTS_A_STREAM, 1), _EVENTS_A_STREAM)


GROUPS: dict[str, dict[str, Callable[[Workload, int], Measurement]]] = {
    "optimizer": {name: Library({"optimizer": name}) for name in ("sgd", "averaged", "momentum", "adam")},
    "learner": {name: Library({"learner": name}) for name in ("linear", "trees", "network", "rff")},
    "shape": {
        "2-covariates": Library(change=_two_covariates),
        "100-covariates": Library(covariates=100),
        "500-covariates": Library(covariates=500),
        "1000-levels": Library(change=partial(_levels, 1_000)),
        "100000-levels": Library(change=partial(_levels, 100_000)),
        "20-arms": Library(change=partial(_arms, 20)),
        "50-outcomes": Library(change=partial(_outcomes, 50)),
        "clusters": Library(change=_clusters),
        "units": Library(change=_units),
    },
    "format": {form: partial(service.batches, form=form) for form in MEDIA_TYPES},
    "store": {"sqlite": partial(service.batches, form="arrow", store="sqlite"), "many-streams": _streams},
}


def _both_sizes(group: str, case: str, work: Workload, n: int) -> list[Measurement]:
    measure = GROUPS[group][case]
    if isinstance(measure, Library):
        in_process.compile_kernels()
        measure(work, 1_000)
    return [measure(work, size) for size in (n, 10 * n)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a case, or a group: {', '.join(GROUPS)}")
    parser.add_argument(
        "--events", type=int, default=20_000, help="the usual size; many-streams has 200 in each"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = [(group, case) for group, members in GROUPS.items() for case in members]
    if unknown := set(options.names).difference(*cases):
        parser.error(f"nothing is named {min(unknown)}; the cases are {', '.join(case for _, case in cases)}")

    n = options.events
    print_heading(
        "group", "case", f"{n:,} events", f"{10 * n:,} events", "growth", "events/s", "memory added"
    )
    for group, case in cases:
        if options.names and not {group, case} & set(options.names):
            continue
        usual, large = in_fresh_process(_both_sizes, group, case, Workload(seed=options.seed), n)
        memory = "-" if large.added_bytes is None else f"{large.added_bytes / 2**20:,.0f} MiB"
        times = f"{usual.seconds:.2f} s", f"{large.seconds:.2f} s", f"{large.seconds / usual.seconds:.1f}×"
        print_row(group, case, *times, f"{large.rate:,.0f}", memory)
    print("\nGrowth above 10× is faster than the work. The last two columns are for the larger size.")
    print("Formats and many-streams go over HTTP to Redis.")


if __name__ == "__main__":
    main()
