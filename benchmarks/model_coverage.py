"""Each model's coverage of its known truth, or its CPU time beside `ate`'s: python -m benchmarks.model_coverage"""

import argparse
import time

import jax.numpy as jnp
import numpy as np

import orthostream
from benchmarks.model_designs import CASES, COVARIATES, poisson_table


def coverage(cases: dict, n: int, runs: int, first_seed: int) -> None:
    print("| model | coverage, % | bias, in standard errors | ready, % |\n|---|---|---|---|")
    for name, case in cases.items():
        results = [
            orthostream.fit(case.table(n, seed), **case.spec) for seed in range(first_seed, first_seed + runs)
        ]
        errors = np.array([[effect.std_error for effect in result.effects] for result in results], float)
        misses = (np.array([result.theta for result in results]) - case.theta) / errors
        covered = ", ".join(f"{share:.0f}" for share in 100 * (np.abs(misses) < 1.96).mean(axis=0))
        ready = np.mean([result.status == "ready" for result in results])
        print(
            f"| {name} | {covered} | {np.abs(misses.mean(axis=0)).max():.2f} | {100 * ready:.0f} |",
            flush=True,
        )


def seconds(table: dict, spec: dict) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        orthostream.fit(table, **spec)
        times.append(time.process_time() - start)
    return min(times)


def poisson(theta, g, z):
    log_mean = theta @ z.d + g
    return jnp.exp(log_mean) - z.y * log_mean


def timing(cases: dict, sizes: list[int]) -> None:
    print("| model |", " | ".join(f"time over `ate`'s, {n:,} rows" for n in sizes), "|")
    print("|---" * (1 + len(sizes)) + "|")
    plain = [seconds(CASES["ate"].table(n, 0), CASES["ate"].spec) for n in sizes]
    for name, case in cases.items():
        ratios = [seconds(case.table(n, 0), case.spec) / base for n, base in zip(sizes, plain, strict=True)]
        print(f"| {name} |", " | ".join(f"{ratio:.1f}" for ratio in ratios), "|", flush=True)
    spec = {"model": orthostream.Loss(poisson), "outcomes": ["y"], "treatment": "d", "covariates": COVARIATES}
    if len(cases) == len(CASES):
        print(
            f"\nA user's Poisson loss: {sizes[-1] / seconds(poisson_table(sizes[-1], 0), spec):,.0f} events/s."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--rows", type=int, nargs="+", help="20,000 by default, and 500,000 too with --time")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--models", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    cases = {name: CASES[name] for name in options.models}
    if options.time:
        timing(cases, options.rows or [20_000, 500_000])
    else:
        for n in options.rows or [20_000]:
            coverage(cases, n, options.runs, options.first_seed)
