"""Orthostream beside its peers, in one run: `python -m benchmarks.speed [ROW ...]`, about five minutes.

Defaults throughout, 20 covariates, an observational design, and Redis syncing every commit to disk.
Needs the `peers` dependency group, redis-server and wrk; `make benchmark` installs them.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from benchmarks import in_process, service, start_up
from benchmarks.designs import DESIGNS
from benchmarks.measuring import Measurement, Workload, in_fresh_process, print_heading, print_row

Job = tuple  # a function and its arguments


def _seconds(measurement: Measurement) -> tuple[float, str]:
    return measurement.seconds, f"{measurement.seconds:.3g} s"


def _rate(measurement: Measurement) -> tuple[float, str]:
    return 1 / measurement.rate, f"{measurement.rate:,.0f}/s"


def _memory(measurement: Measurement) -> tuple[float, str]:
    added = max(measurement.added_bytes or 0, 1)
    return added, f"{added / 2**20:,.0f} MiB"


def _p99(measurement: Measurement) -> tuple[float, str]:
    return measurement.p99, f"{1000 * measurement.p99:.1f} ms"


@dataclass
class Line:
    row: str
    work: str
    ours: Job
    peer: str
    theirs: Job | Measurement  # a Measurement is a fixed bar
    target: float  # how many times better than the peer
    cost: Callable[[Measurement], tuple[float, str]] = _rate  # less is better; and how it is shown


def table(work: Workload, scale: float, seconds: int) -> list[Line]:
    def sized(function: Callable, n: int, *more) -> Job:
        return function, work, max(round(n * scale), 2_000), *more

    lines = []
    for row, n, targets in (
        ("fit-1m", 10**6, (10, 10)),
        ("fit-100k", 10**5, (1, 2)),
        ("fit-10k", 10**4, (1, 2)),
    ):
        ours = sized(in_process.our_fit, n)
        peers = {"EconML": sized(in_process.econml_fit, n), "DoubleML": sized(in_process.doubleml_fit, n)}
        for (peer, theirs), target in zip(peers.items(), targets, strict=True):
            lines.append(Line(row, f"`fit`, {ours[2]:,} rows", ours, peer, theirs, target, _seconds))
            if (row, peer) == ("fit-1m", "EconML"):  # the faster of the two
                lines.append(Line(row, "memory that it adds", ours, peer, theirs, 2, _memory))

    bar = Measurement(20_000_000, seconds=1)
    lines.append(Line("loop", "the step loop, 4 coefficients", (in_process.step_loop,), "the target", bar, 1))
    ours, theirs = sized(in_process.our_fixed_steps, 4 * 10**6), sized(in_process.vowpal_wabbit, 4 * 10**6)
    lines.append(Line("fixed", "predict and step, one core", ours, "Vowpal Wabbit", theirs, 2))
    ours, theirs = sized(in_process.our_updates, 10**6), sized(in_process.onlinecml, 10**6)
    lines.append(Line("update", f"`update`, {ours[2]:,} dicts one at a time", ours, "OnlineCML", theirs, 2))

    river = sized(in_process.river, 10**6)
    for form, name, target in (
        ("arrow", "Arrow", 2),
        ("json", "JSON", 1),
        ("ndjson", "NDJSON", 1),
        ("csv", "CSV", 1),
    ):
        ours = sized(service.batches, 4 * 10**6, form)
        lines.append(
            Line(form, f"HTTP, {ours[2]:,} events as {name}, until settled", ours, "River", river, target)
        )

    empty = "an empty FastAPI route", (service.empty_route, seconds)
    single = service.single_events, work, seconds
    idle = service.idle_estimates, work, seconds
    under_singles = service.estimates_under_single_events, work, seconds
    under_batches = sized(service.estimates_under_batches, 4 * 10**6)
    lines += [
        Line("single", "HTTP, single durable events, 64 connections", single, *empty, 0.8),
        Line("single", "their p99", single, "the target", Measurement(p99=0.020), 1, _p99),
        Line("estimate", "`GET /estimate`, idle", idle, *empty, 0.5),
        Line(
            "estimate",
            "its p99 under single events",
            under_singles,
            "the target",
            Measurement(p99=0.025),
            1,
            _p99,
        ),
        Line(
            "estimate",
            "its p99 under Arrow batches",
            under_batches,
            "the target",
            Measurement(p99=0.025),
            1,
            _p99,
        ),
    ]

    imports = "importing NumPy, numba and FastAPI", (start_up.imports,)
    return [
        *lines,
        Line("start", "`orthostream --help`", (start_up.help_text,), *imports, 3, _seconds),
        Line("start", "`orthostream fit`, 1,000 rows", (start_up.small_fit, work), *imports, 1 / 3, _seconds),
        Line("start", "`orthostream serve` until ready", (start_up.serve,), *imports, 1 / 4, _seconds),
    ]


@cache
def _run(job: Job) -> Measurement:
    return in_fresh_process(*job)


def _error(measurement: Measurement, truth: float) -> str:
    if measurement.estimate is None or measurement.std_error is None:
        return "-"
    return f"{measurement.estimate - truth:+.4f} ± {measurement.std_error:.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    known = list(dict.fromkeys(line.row for line in table(Workload(), 1, 1)))
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="multiplies every number of events")
    parser.add_argument("--seconds", type=int, default=10, help="how long each load test lasts")
    parser.add_argument("--design", choices=list(DESIGNS), default="smooth")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.rows) - set(known):
        parser.error(f"no row is named {min(unknown)}; choose from {', '.join(known)}")

    work = Workload(options.design, options.seed)
    in_fresh_process(in_process.compile_kernels)
    print_heading(
        "work", "Orthostream", "error ± s.e.", "beside", "theirs", "error ± s.e.", "ratio", "target"
    )
    for line in table(work, options.scale, options.seconds):
        if options.rows and line.row not in options.rows:
            continue
        ours = _run(line.ours)
        theirs = line.theirs if isinstance(line.theirs, Measurement) else _run(line.theirs)
        (our_cost, our_text), (their_cost, their_text) = line.cost(ours), line.cost(theirs)
        ratio = their_cost / our_cost
        print_row(
            *(line.work, our_text, _error(ours, work.truth)),
            *(line.peer, their_text, _error(theirs, work.truth)),
            *(f"{ratio:.2f}", f"{line.target:.2g}, {'met' if ratio >= line.target else '**missed**'}"),
        )
    print(
        f"\nA ratio above 1 favours Orthostream. Errors are against the `{work.design}` design's true effect."
    )


if __name__ == "__main__":
    main()
