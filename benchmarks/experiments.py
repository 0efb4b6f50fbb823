"""False alarms under continuous looking, and what adjustment gains: python -m benchmarks.experiments [PART ...]"""

import argparse
import time

import numpy as np
import pandas as pd

import orthostream
from benchmarks.public_data import FOLDER
from orthostream.data import readers
from orthostream.data.layout import Batch
from orthostream.inference.confidence_sequence import Boundary
from orthostream.reporting.effects import overall
from orthostream.stream import Stream

# A look after every 1% of growth misses almost nothing that a look after every event would see.
LOOKS = np.unique(np.geomspace(50, 200_000, 835).astype(int))
_OUTCOMES = 50


def spec_of(shares: list[float], outcomes: list[str], **more: object) -> dict:
    return {
        "outcomes": outcomes,
        "treatment": "d",
        "control": 0,
        "allocation": dict(enumerate(shares)),
        **more,
    }


def looks_at(table: dict, spec: dict):
    """The product's result at each look, as a live stream shows it between refits."""
    parsed, batch = readers.load(table, spec)
    stream, done = Stream(parsed, history=False), 0
    for n in [*LOOKS[len(batch) > LOOKS], len(batch)]:
        stream.add(Batch(batch.values[done:n]))
        done = n
        while refit := stream.plan_refit(settle=False):
            stream.install(refit())
        yield stream


def ever_alarms(table: dict, spec: dict, outcomes: int) -> np.ndarray:
    """For each test of so many `outcomes`, whether any interval that its verdict would use ever leaves 0.

    A stream's outcomes are independent here, so one stream holds several tests.
    """
    family, alarmed = outcomes * (len(spec["allocation"]) - 1), False
    for stream in looks_at(table, spec):
        snapshot = overall(stream.state, stream.model)
        limit = Boundary(0.05, 5000, snapshot.n, family).adjusted
        alarmed = alarmed | (np.abs(snapshot.effect.value) > limit * snapshot.effect.error).reshape(
            -1, family
        ).any(axis=1)
    return alarmed


def false_alarms(runs: int) -> None:
    names = [f"y{k}" for k in range(_OUTCOMES)]

    def plain(draw, n, shares=(0.5, 0.5), outcomes=1):
        def simulate(rng):
            table = {name: draw(rng, n) for name in names} | {"d": rng.choice(len(shares), n, p=shares)}
            return table, spec_of(shares, names), outcomes

        return simulate

    def clusters(count):
        def simulate(rng):
            cluster = rng.integers(count, size=50_000)
            table = {name: rng.normal(size=count)[cluster] / 2 + rng.normal(size=50_000) for name in names}
            table |= {"d": rng.integers(2, size=count)[cluster], "c": cluster}
            return table, spec_of([0.5, 0.5], names, cluster="c"), 1

        return simulate

    def ramp(first, then):
        def simulate(rng):
            share = np.where(np.arange(100_000) < 10_000, first, then)
            d = rng.random(100_000) < share
            table = {name: conversions(rng, 100_000) for name in names} | {
                "d": d,
                "p": np.where(d, share, 1 - share),
            }
            return table, spec_of([0.5, 0.5], names, propensity="p"), 1

        return simulate

    def normal(rng, n):
        return rng.normal(size=n)

    def conversions(rng, n):
        return rng.random(n) < 0.01

    cases = {
        "normal outcomes, to 100,000 events": plain(normal, 100_000),
        "1% conversions, to 200,000": plain(conversions, 200_000),
        "a 95/5 split, normal": plain(normal, 100_000, (0.95, 0.05)),
        "a 95/5 split, 1% conversions": plain(conversions, 200_000, (0.95, 0.05)),
        "5 arms and 10 outcomes, any of the 40, to 50,000": plain(normal, 50_000, [0.2] * 5, 10),
        "a ramp from 99/1 to 50/50, 1% conversions, to 100,000": ramp(0.01, 0.5),
        "a ramp from 50/50 to a 1% holdback, the same": ramp(0.5, 0.99),
        "5,000 fixed clusters, to 50,000 rows": clusters(5000),
        "40 fixed clusters, to 50,000 rows": clusters(40),
    }
    if FOLDER.exists():
        spend = pd.read_csv(FOLDER / "hillstrom.csv.gz").query("segment == 'No E-Mail'").spend.to_numpy()
        cases["resampled Hillstrom `spend`, to 200,000"] = plain(lambda rng, n: rng.choice(spend, n), 200_000)
    print(f"| A/A test | ever alarmed, of {runs:,} runs |\n|---|---|")
    for name, simulate in cases.items():
        alarms = []
        while len(alarms) < runs:
            alarms += ever_alarms(*simulate(np.random.default_rng(len(alarms)))).tolist()
        share = np.mean(alarms[:runs])
        print(f"| {name} | {share:.1%} ± {(share * (1 - share) / runs) ** 0.5:.1%} |", flush=True)


def covariate_table(n: int, seed: int, effect: float, useful: bool) -> tuple[dict, list[str]]:
    """With `useful` covariates, a linear fit explains 14% of the variance and the true baseline 86%."""
    rng = np.random.default_rng(seed)
    w, d = rng.normal(size=(10, n)), rng.integers(2, size=n)
    baseline = w[0] + 1.5 * w[1] * w[2] + 2 * np.abs(w[3]) + 1.6 * np.cos(2 * w[4]) if useful else 0
    names = [f"w{j}" for j in range(10)]
    return dict(zip(names, w, strict=True)) | {"d": d, "y": baseline + effect * d + rng.normal(size=n)}, names


def linear_stop(table: dict, names: list[str]) -> int:
    """CUPED-style: least squares on the covariates at each look, under the same boundary."""
    design = np.column_stack(
        [np.ones(len(table["y"])), table["d"], *(table[name] for name in names), table["y"]]
    )
    gram, done = 0, 0
    for n in LOOKS[(LOOKS >= 60) & (len(design) >= LOOKS)]:
        gram, done = gram + design[done:n].T @ design[done:n], n
        inverse = np.linalg.inv(gram[:-1, :-1])
        beta = inverse @ gram[:-1, -1]
        variance = (gram[-1, -1] - beta @ gram[:-1, -1]) / (n - len(beta)) * inverse[1, 1]
        if abs(beta[1]) > Boundary(0.05, 5000, n).sequence * variance**0.5:
            return n
    return len(design)


def adjustment(runs: int) -> None:
    stops = []
    for seed in range(runs // 20):
        table, names = covariate_table(200_000, seed, effect=0.08, useful=True)
        results = (
            stream.result() for stream in looks_at(table, spec_of([0.5, 0.5], ["y"], covariates=names))
        )
        stops.append(
            [
                next(r.n for r in results if r.verdict and r.verdict.decision != "keep_running"),
                linear_stop(table, names),
            ]
        )
    own, linear = np.median(stops, axis=0)
    print(
        f"Median events to a verdict in {len(stops)} runs: {own:,.0f}, against {linear:,.0f} ({own / linear:.2f})."
    )
    for n in (5_000, 50_000):
        samples = (covariate_table(n, seed, effect=0, useful=False) for seed in range(runs // 40))
        fits = [
            orthostream.fit(table, **spec_of([0.5, 0.5], ["y"], covariates=names)) for table, names in samples
        ]
        excess = [-fit.effects[0].variance_removed for fit in fits]
        worst = f"the worst of {len(fits)} runs {max(excess):.2%}"
        print(f"Useless covariates add {np.mean(excess):.2%} to the variance at n = {n:,}; {worst}.")


def many_outcomes(_: int) -> None:
    for n in (10_000, 500_000):
        table, names = covariate_table(n, 0, effect=0.1, useful=True)
        table |= {f"y{k}": np.roll(table["y"], k) * 0.5 + table[f"w{k}"] ** 2 for k in range(1, 10)}
        times = {}
        for outcomes in (["y"], ["y", *(f"y{k}" for k in range(1, 10))]) * 3:
            start = time.perf_counter()
            orthostream.fit(table, **spec_of([0.5, 0.5], outcomes, covariates=names))
            times[len(outcomes)] = min(time.perf_counter() - start, times.get(len(outcomes), np.inf))
        print(f"Ten outcomes take {times[10] / times[1]:.1f} times one at n = {n:,}.")


PARTS = {"alarms": false_alarms, "adjustment": adjustment, "outcomes": many_outcomes}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    for part in options.parts or PARTS:
        PARTS[part](options.runs)
