"""Orthostream beside its peers, in one run: `python -m benchmarks.speed [ROW ...]`, about ten minutes.

Defaults throughout. Apart from the A/B tests there are 20 covariates, an observational design, and
Redis syncing every commit to disk.
Needs the `peers` dependency group, redis-server and wrk; `make benchmark` installs them.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from benchmarks import ab_tests, in_process, service, start_up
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


def _p99_and_mean(measurement: Measurement) -> tuple[float, str]:
    """Each connection always has one request open, so the mean follows from the rate."""
    cost, shown = _p99(measurement)
    return cost, f"{shown}, {cost * measurement.rate / service.CONNECTIONS:.1f} times their mean"


@dataclass
class Line:
    row: str
    work: str
    ours: Job
    peer: str = "-"
    theirs: Job | None = None
    cost: Callable[[Measurement], tuple[float, str]] = _rate  # less is better; and how it is shown


def _ab_lines(seed: int, scale: float) -> list[Line]:
    n = max(round(10**7 * scale), 2_000)
    users = [
        Line(
            row,
            work,
            (ab_tests.our_users, n, seed, before),
            peer,
            (ab_tests.their_users, n, seed, before),
            _seconds,
        )
        for row, work, before, peer in (
            ("ab", f"`fit`, an A/B test of {n:,} users", None, "tea-tasting on polars"),
            ("ab-covariate", "the same with one covariate", "before", "tea-tasting's CUPED"),
        )
    ]
    ours, theirs = (ab_tests.our_events, n, seed), (ab_tests.their_events, n, seed)
    work = f"`fit`, {n:,} raw events of {n // 10:,} users, from Parquet"
    return [*users, Line("ab-events", work, ours, "DuckDB, then tea-tasting", theirs, _seconds)]


def table(work: Workload, scale: float, seconds: int) -> list[Line]:
    def sized(function: Callable, n: int, *more) -> Job:
        return function, work, max(round(n * scale), 2_000), *more

    lines = _ab_lines(work.seed, scale)
    for row, n in (("fit-1m", 10**6), ("fit-100k", 10**5), ("fit-10k", 10**4)):
        ours = sized(in_process.our_fit, n)
        peers = {"EconML": sized(in_process.econml_fit, n), "DoubleML": sized(in_process.doubleml_fit, n)}
        for peer, theirs in peers.items():
            lines.append(Line(row, f"`fit`, {ours[2]:,} observational rows", ours, peer, theirs, _seconds))
            if (row, peer) == ("fit-1m", "EconML"):  # the faster of the two
                lines.append(Line(row, "memory that it adds", ours, peer, theirs, _memory))

    lines.append(Line("loop", "the step loop, 4 coefficients", (in_process.step_loop,)))
    ours, theirs = sized(in_process.our_fixed_steps, 4 * 10**6), sized(in_process.vowpal_wabbit, 4 * 10**6)
    lines.append(Line("fixed", "predict and step, one core", ours, "Vowpal Wabbit", theirs))
    ours, theirs = sized(in_process.our_updates, 10**6), sized(in_process.onlinecml, 10**6)
    lines.append(Line("update", f"`update`, {ours[2]:,} dicts one at a time", ours, "OnlineCML", theirs))

    river = sized(in_process.river, 10**6)
    for name in ("Arrow", "JSON", "NDJSON", "CSV"):
        ours = sized(service.batches, 4 * 10**6, name.lower())
        lines.append(
            Line(name.lower(), f"HTTP, {ours[2]:,} events as {name}, until settled", ours, "River", river)
        )

    ours = service.batches, replace(work, randomised=True), *sized(service.batches, 4 * 10**6, "arrow")[2:]
    about = f"HTTP, {ours[2]:,} events of an A/B test as Arrow, until settled"
    lines.append(Line("ab-arrow", about, ours, "River", river))

    streams = max(round(1_000 * scale), 2)
    ours, theirs = (
        (service.many_streams, work, streams, 200),
        (in_process.many_estimators, work, streams, 200),
    )
    about = f"HTTP, {streams:,} streams of 200 events, until settled"
    lines.append(Line("streams", about, ours, "our library", theirs, _seconds))

    empty = "an empty FastAPI route", (service.empty_route, seconds)
    single = service.single_events, work, seconds
    under_singles = service.estimates_under_single_events, work, seconds
    under_batches = sized(service.estimates_under_batches, 4 * 10**6)
    imports = "importing NumPy, numba and FastAPI", (start_up.imports,)
    return [
        *lines,
        Line("single", "HTTP, single durable events, 64 connections", single, *empty),
        Line("single", "their p99", single, cost=_p99_and_mean),
        Line("estimate", "`GET /estimate`, idle", (service.idle_estimates, work, seconds), *empty),
        Line("estimate", "its p99 under single events", under_singles, cost=_p99),
        Line("estimate", "its p99 under Arrow batches", under_batches, cost=_p99),
        Line("start", "`orthostream --help`", (start_up.help_text,), *imports, _seconds),
        Line("start", "`orthostream fit`, 1,000 rows", (start_up.small_fit, work), *imports, _seconds),
        Line("start", "`orthostream serve` until ready", (start_up.serve,), *imports, _seconds),
    ]


@cache
def _run(job: Job) -> Measurement:
    return in_fresh_process(*job)


def _error(line: Line, measurement: Measurement, truth: float) -> str:
    repeats_the_line_above = line.cost in (_memory, _p99_and_mean)
    if measurement.estimate is None or measurement.std_error is None or repeats_the_line_above:
        return "-"
    return f"{measurement.estimate - (measurement.truth or truth):+.4f} ± {measurement.std_error:.4f}"


def _ratio(line: Line, ours: Measurement, theirs: Measurement) -> str:
    """With its range, where the work was repeated."""
    ratio = f"{line.cost(theirs)[0] / line.cost(ours)[0]:.2f}"
    if line.cost is not _seconds or not ours.runs:
        return ratio
    return f"{ratio} ({min(theirs.runs) / max(ours.runs):.2f} to {max(theirs.runs) / min(ours.runs):.2f})"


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
        "work", "Orthostream", "our error ± s.e.", "beside", "theirs", "their error ± s.e.", "ratio"
    )
    for line in table(work, options.scale, options.seconds):
        if options.rows and line.row not in options.rows:
            continue
        ours, beside = _run(line.ours), ["-"] * 3
        if line.theirs:
            theirs = _run(line.theirs)
            beside = [line.cost(theirs)[1], _error(line, theirs, work.truth), _ratio(line, ours, theirs)]
        print_row(line.work, line.cost(ours)[1], _error(line, ours, work.truth), line.peer, *beside)
    print("\nA ratio above 1 favours Orthostream. Errors are against the true effect.")


if __name__ == "__main__":
    main()
