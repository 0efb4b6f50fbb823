"""Coverage on random business tables: python -m benchmarks.random_tables [PART ...] [--count N]

Each table's outcome is saved as it comes, so a run can be stopped and resumed, and `report` shows what there is.
Change the learners against `development` alone. Once any other part has guided a change, raise `--first`.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import orthostream
from benchmarks.published import published_table
from benchmarks.tables import Table, random_table

_FRESH = 100_000  # development seeds are below this
_LARGEST_FOR_DOUBLEML = 1_000_000  # rows × covariates


def ours(table: Table) -> dict:
    if table.streamed:
        estimator = orthostream.Estimator(**table.spec)
        estimator.update(table.columns)
        result = estimator.estimate()
    else:
        result = orthostream.fit(table.columns, **table.spec)
    effect, problems = result.effects[0], [problem.code for problem in result.problems]
    return {
        "estimate": effect.estimate,
        "error": effect.std_error,
        "ready": result.status == "ready",
        "problems": problems,
    }


def doubleml(table: Table) -> dict | None:
    """With default LightGBM and five folds. Categories are declared to it, and a date is a number."""
    from doubleml import DoubleMLData, DoubleMLIRM, DoubleMLPLR
    from lightgbm import LGBMClassifier, LGBMRegressor

    names, cluster = table.spec["covariates"], table.spec.get("cluster")
    if len(names) * len(table.columns["y"]) > _LARGEST_FOR_DOUBLEML:
        return None
    frame = pd.DataFrame({name: column.astype(float) for name, column in table.columns.items()})
    data = DoubleMLData(frame, "y", "d", names, cluster_cols=cluster, force_all_x_finite="allow-nan")
    categories = [names.index(name) for name in table.spec.get("categorical", [])]
    settings = {"verbose": -1, "n_jobs": 1} | ({"categorical_column": categories} if categories else {})
    np.random.seed(0)  # DoubleML draws its folds from the global generator
    if table.spec["model"] == "ate":
        model = DoubleMLIRM(data, LGBMRegressor(**settings), LGBMClassifier(**settings)).fit()
    else:
        model = DoubleMLPLR(data, LGBMRegressor(**settings), LGBMRegressor(**settings)).fit()
    return {"estimate": model.coef[0], "error": model.se[0], "ready": True, "problems": []}


PARTS = {
    "development": (ours, random_table),
    "fresh": (ours, lambda seed: random_table(_FRESH + seed)),
    "set-aside": (ours, lambda seed: random_table(_FRESH + seed, set_aside=True)),
    "mixed-signs": (ours, lambda seed: random_table(_FRESH + seed, aligned=0.5)),
    "published": (ours, published_table),
    "doubleml": (doubleml, lambda seed: random_table(_FRESH + seed)),
}


def saved(folder: Path, part: str) -> list[dict]:
    path = folder / f"{part}.ndjson"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def run(folder: Path, part: str, seeds: range) -> None:
    method, table_of = PARTS[part]
    for seed in sorted(set(seeds) - {each["seed"] for each in saved(folder, part)}):
        table = table_of(seed)
        if found := method(table):
            truth = {
                "effect": table.effect,
                "ideal": table.ideal_error,
                "ideal_estimate": table.ideal_estimate,
            }
            about = {"seed": seed, "n": len(table.columns["y"]), "traits": table.traits}
            with (folder / f"{part}.ndjson").open("a") as file:
                print(json.dumps(about | truth | found), file=file)


def line(label: str, runs: pd.DataFrame) -> str:
    ready = runs[runs.ready]
    off = ((ready.estimate - ready.effect) / ready.error).abs()
    ideal_off = ((ready.ideal_estimate - ready.effect) / ready.ideal).abs()
    shares = runs.ready.mean(), (off < 1.96).mean(), (ideal_off < 1.96).mean()
    cells = label, len(runs), *(f"{100 * share:.1f}" for share in shares), (off > 4).sum()
    return f"| {' | '.join(map(str, cells))} | {(ready.error / ready.ideal).median():.2f} |"


def report(folder: Path) -> None:
    parts = {part: pd.DataFrame(runs) for part in PARTS if (runs := saved(folder, part))}
    print(
        "| tables | count | ready, % | cover, % | true nuisances cover, % | over 4 errors off | median width |"
    )
    print("|---" * 7 + "|")
    for part, runs in parts.items():
        print(line(f"**{part}**", runs))
        if part == "doubleml" and "fresh" in parts:
            print(line("Orthostream on those", parts["fresh"][parts["fresh"].seed.isin(runs.seed)]))
            continue
        for key, own in runs.groupby(runs.traits.str[0] if part == "published" else "n"):
            print(line(key if part == "published" else f"{key:,} rows", own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}, report")
    parser.add_argument("--count", type=int, default=500, help="tables in each part")
    parser.add_argument("--first", type=int, default=0, help="the first table's number")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "orthostream-tables"))
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)
    for part in options.parts or ["fresh", "set-aside", "report"]:
        if part == "report":
            report(options.folder)
        else:
            run(options.folder, part, range(options.first, options.first + options.count))


if __name__ == "__main__":
    main()
