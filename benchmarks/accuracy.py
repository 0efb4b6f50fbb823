"""Coverage, error and memory with default settings: python -m benchmarks.accuracy [PART ...]

Bias is computed from each design's true functions, for DoubleML too. So one run gives its own coverage and
squared error over the outcomes' noise, and few runs are needed. Each part saves its runs as JSON, and `report`
makes the tables from whatever has been saved.
"""

import argparse
import json
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy.stats import norm

import orthostream
from benchmarks.designs import DESIGNS, spec_for
from benchmarks.oracle import Oracle, watching

COVARIATES = 20
RANDOMISED_RUNS = {500: 1000, 5_000: 200}
OUR_RUNS = {2_000: 24, 10_000: 10, 100_000: 3, 1_000_000: 1, 10_000_000: 1}
DOUBLEML_RUNS = {2_000: 8, 10_000: 6, 100_000: 2, 1_000_000: 1}
_PIECE = 100_000
_ORIGINS = 1_000, 1_000_000


def seed_of(n: int, run: int, piece: int = 0) -> int:
    return (n * 10_000 + run) * 1000 + piece


def pieces(design: str, n: int, run: int):
    for piece in range(-(-n // _PIECE)):
        yield DESIGNS[design].sample(min(n, _PIECE), COVARIATES, seed_of(n, run, piece))


def randomised(design: str, n: int, run: int) -> dict:
    table = DESIGNS[design].sample(n, COVARIATES, seed_of(n, run), randomised=True)
    low, high = orthostream.fit(table, **spec_for(COVARIATES, allocation={0: 0.5, 1: 0.5})).effects[0].ci
    return {"covered": low < DESIGNS[design].effect < high}


def ours(design: str, n: int, run: int) -> dict:
    peaks = {}
    with watching(DESIGNS[design]) as oracle:
        estimator = orthostream.Estimator(**spec_for(COVARIATES))
        for count, table in enumerate(pieces(design, n, run), start=1):
            estimator.update(table)
            if count * _PIECE in (3_000_000, 10_000_000):
                unit = 1 if sys.platform == "darwin" else 1024
                peaks[f"peak {count}"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
        result, health = estimator.estimate(), estimator.diagnostics().effects[0]
    effect = result.effects[0]
    return peaks | {
        "bias": oracle.bias + health.bias_correction,
        "sampling": health.sampling_error,
        "std_error": effect.std_error,
        "ideal": oracle.std_error,
        "covered": effect.ci[0] < DESIGNS[design].effect < effect.ci[1],
        "ready": result.status == "ready",
    }


def doubleml(design: str, n: int, run: int) -> dict:
    """Its interactive regression model with default LightGBM and five folds."""
    from doubleml import DoubleMLData, DoubleMLIRM
    from lightgbm import LGBMClassifier, LGBMRegressor

    tables = list(pieces(design, n, run))
    y, d, *w = (np.concatenate([table[name] for table in tables]) for name in tables[0])
    np.random.seed(run)  # DoubleML draws its folds from the global generator
    learners = LGBMRegressor(verbose=-1, n_jobs=1), LGBMClassifier(verbose=-1, n_jobs=1)
    model = DoubleMLIRM(DoubleMLData.from_arrays(np.transpose(w), y, d), *learners).fit()
    control, treated, chance = (model.predictions[name].ravel() for name in ("ml_g0", "ml_g1", "ml_m"))
    chance = np.clip(chance, 0.01, 0.99)
    oracle = Oracle(DESIGNS[design])
    oracle.add(np.array(w), np.array([control, treated]), np.array([1 - chance, chance]))
    return {"bias": oracle.bias, "sampling": model.se[0], "std_error": model.se[0], "ideal": oracle.std_error}


def units(design: str, n: int, run: int) -> dict:
    """Give every column but the treatment other units, and an origin up to so many of its own units away."""
    table, rng = DESIGNS[design].sample(n, COVARIATES, seed_of(n, run)), np.random.default_rng(run)
    scales = {name: 10 ** rng.uniform(-6, 6) for name in table if name != "d"}
    before, found = orthostream.fit(table, **spec_for(COVARIATES)).effects[0], {}
    for distance in _ORIGINS:
        moved = {
            name: scale * (table[name] + distance * rng.uniform(-1, 1)) for name, scale in scales.items()
        }
        after = orthostream.fit(table | moved, **spec_for(COVARIATES)).effects[0]
        found[str(distance)] = abs(after.estimate / scales["y"] - before.estimate) / before.std_error
    return found


PARTS = {
    "randomised": (randomised, RANDOMISED_RUNS),
    "ours": (ours, OUR_RUNS),
    "doubleml": (doubleml, DOUBLEML_RUNS),
    "units": (units, {2_000: 5, 100_000: 2}),
}


def run_part(name: str, folder: Path, designs: list[str]) -> None:
    function, runs = PARTS[name]
    for design in designs:
        saved = []
        for n, count in runs.items():
            for run in range(count):
                if n < 3_000_000:
                    found = function(design, n, run)
                else:  # in a process of its own, whose peak memory is then the stream's
                    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
                        found = pool.submit(function, design, n, run).result()
                saved.append({"design": design, "n": n} | found)
        (folder / f"{name}-{design}.json").write_text(json.dumps(saved))


def summarised(folder: Path, name: str):
    import pandas as pd

    runs = pd.DataFrame(
        [run for path in folder.glob(f"{name}*.json") for run in json.loads(path.read_text())]
    )
    if "bias" in runs:
        upper, lower = ((sign * 1.96 * runs.std_error - runs.bias) / runs.sampling for sign in (1, -1))
        runs["coverage"] = norm.cdf(upper) - norm.cdf(lower)
        runs["width"], runs["off"] = runs.std_error / runs.ideal, runs.bias / runs.ideal
        runs["square"] = (runs.bias**2 + runs.sampling**2) / runs.ideal**2
    return runs.groupby(["design", "n"])


def percent(values) -> str:
    error = f" ± {100 * values.sem():.1f}" if len(values) > 1 else ""
    return f"{100 * values.mean():.1f}{error}"


def report(folder: Path) -> None:
    groups = {name: summarised(folder, name) for name in PARTS}
    print("| design |", " | ".join(f"n = {n:,} ({runs:,} runs)" for n, runs in RANDOMISED_RUNS.items()), "|")
    print("|---" * (1 + len(RANDOMISED_RUNS)) + "|")
    for design in DESIGNS:
        cells = [percent(groups["randomised"].get_group((design, n)).covered) for n in RANDOMISED_RUNS]
        print(f"| {design} | {' | '.join(cells)} |")
    print("\n| design | n | coverage, % | width | bias | RMSE | DoubleML: coverage, % | bias | RMSE |")
    print("|---" * 9 + "|")
    for design in DESIGNS:
        for n in OUR_RUNS:
            own = groups["ours"].get_group((design, n))
            cells = [percent(own.coverage), f"{own.width.mean():.2f}", f"{own.off.mean():.2f}"]
            cells += [f"{own.square.mean() ** 0.5:.2f}", "", "", ""]
            if n in DOUBLEML_RUNS:
                peer = groups["doubleml"].get_group((design, n))
                cells[4:] = (
                    f"{100 * peer.coverage.mean():.0f}",
                    f"{peer.off.mean():.2f}",
                    f"{peer.square.mean() ** 0.5:.2f}",
                )
            print(f"| {design} | {n:,} | {' | '.join(cells)} |")
    own = groups["ours"].obj
    counted = own[own.n == 10_000].groupby("design", sort=False).covered
    print("\nCounted coverage at 10,000:", ", ".join(f"{design} {percent(hits)}" for design, hits in counted))
    print(f"Status ready in {own.ready.sum()} of {len(own)} runs.")
    print(
        f"Peak memory: {own['peak 30'].max():.0f} MB at 3M, {own['peak 100'].max():.0f} MB at 10M;", end=" "
    )
    print(f"the most growth in a run {(own['peak 100'] / own['peak 30']).max() - 1:.1%}.")
    for distance in _ORIGINS:
        moves = groups["units"].obj.groupby("design")[str(distance)].max().round(3).to_dict()
        print(
            f"With origins moved by up to {distance:,}, the effect's largest move in standard errors: {moves}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}, report; all by default")
    parser.add_argument("--designs", nargs="+", default=list(DESIGNS), choices=DESIGNS)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "orthostream-accuracy"))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    for part in options.parts or [*PARTS, "report"]:
        report(options.folder) if part == "report" else run_part(part, options.folder, options.designs)


if __name__ == "__main__":
    main()
