"""Each model's coverage of its known truth, or its time beside `ate`'s: python -m benchmarks.model_coverage"""

import argparse
import time

import jax.numpy as jnp
import numpy as np

import orthostream
from benchmarks.model_designs import CASES, COVARIATES, poisson_table


def coverage(n: int, runs: int) -> None:
    print("| model | coverage, % | bias, in standard errors | ready, % |\n|---|---|---|---|")
    for name, case in CASES.items():
        results = [orthostream.fit(case.table(n, seed), **case.spec) for seed in range(1000, 1000 + runs)]
        errors = np.array([[effect.std_error for effect in result.effects] for result in results])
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
        start = time.perf_counter()
        orthostream.fit(table, **spec)
        times.append(time.perf_counter() - start)
    return min(times)


def poisson(theta, g, z):
    log_mean = theta @ z.d + g
    return jnp.exp(log_mean) - z.y * log_mean


def timing(sizes: list[int]) -> None:
    print("| model |", " | ".join(f"time over `ate`'s, {n:,} rows" for n in sizes), "|")
    print("|---" * (1 + len(sizes)) + "|")
    plain = [seconds(CASES["ate"].table(n, 0), CASES["ate"].spec) for n in sizes]
    for name, case in list(CASES.items())[1:]:
        ratios = [seconds(case.table(n, 0), case.spec) / base for n, base in zip(sizes, plain, strict=True)]
        print(f"| {name} |", " | ".join(f"{ratio:.1f}" for ratio in ratios), "|", flush=True)
    spec = {"model": orthostream.Loss(poisson), "outcomes": ["y"], "treatment": "d", "covariates": COVARIATES}
    print(f"\nA user's Poisson loss: {sizes[-1] / seconds(poisson_table(sizes[-1], 0), spec):,.0f} events/s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--time", action="store_true")
    options = parser.parse_args()
    timing([20_000, 500_000]) if options.time else coverage(20_000, options.runs)
