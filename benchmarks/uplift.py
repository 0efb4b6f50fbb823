"""`uplift` beside EconML's causal forest, and the validity of what it reports: python -m benchmarks.uplift PART

accuracy  the error against each row's true effect, and the CPU time, on five published designs
acic      the same on the 2016 Atlantic Causal Inference Conference's data, as the causallib package ships it
null      how often variation is found where there is none, in streams that are watched throughout
policy    how often `policy` covers the true value of the decisions that `predict` gave
http      rows a second from POST /predict
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import orthostream
from benchmarks.measuring import MEDIA_TYPES, encode
from benchmarks.uplift_designs import OWN, PUBLISHED, Design
from orthostream.stream import warm_up
from tests.processes import Server

HALVES = {"0": 0.5, "1": 0.5}


def predicted(estimator: orthostream.Estimator, table: object) -> np.ndarray:
    return np.array([row.effects[0].estimate for row in estimator.predict(table)], float)


def ours(train: pd.DataFrame, test: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, float]:
    start = time.process_time()
    words = [name for name in names if not pd.api.types.is_numeric_dtype(train[name])]
    estimator = orthostream.Estimator(
        model="uplift", outcomes="y", treatment="d", covariates=names, categorical=words
    )
    estimator.update(train)
    estimator.estimate()
    seconds = time.process_time() - start
    return predicted(estimator, test), seconds


def forest(train: pd.DataFrame, test: pd.DataFrame, names: list[str]) -> tuple[np.ndarray, float]:
    """The forest's own settings are its defaults. Its default nuisances, which are forests too, are far slower."""
    from econml.dml import CausalForestDML
    from lightgbm import LGBMClassifier, LGBMRegressor

    settings = {"n_estimators": 200, "learning_rate": 0.05, "num_leaves": 15, "n_jobs": 1, "verbose": -1}
    models = {"model_y": LGBMRegressor(**settings), "model_t": LGBMClassifier(**settings)}
    x, at = (pd.get_dummies(table[names]).to_numpy(float) for table in (train, test))
    start = time.process_time()
    fitted = CausalForestDML(**models, discrete_treatment=True, n_jobs=1, random_state=0).fit(
        train.y, train.d, X=x
    )
    seconds = time.process_time() - start
    return fitted.effect(at), seconds


def compare(
    name: str, samples: list[tuple[pd.DataFrame, pd.DataFrame]], names: list[str], methods: list
) -> None:
    cells = []
    for method in methods:
        runs = [(method(train, test, names), test.effect) for train, test in samples]
        error = np.mean([np.sqrt(np.mean((effects - truth) ** 2)) for (effects, _), truth in runs])
        cells.append(
            f"{method.__name__}: {error:.3f} in {np.mean([seconds for (_, seconds), _ in runs]):.2f} s"
        )
    print(f"{name}, {len(samples[0][0]):,} rows, {len(samples)} runs |", " | ".join(cells), flush=True)


def accuracy(methods: list) -> None:
    for n, seeds in ((5_000, (1000, 1001, 1002)), (100_000, (1000,))):
        for name, design in PUBLISHED.items():
            test = pd.DataFrame(design.sample(5_000, 999))
            compare(
                name, [(pd.DataFrame(design.sample(n, seed)), test) for seed in seeds], design.names, methods
            )


def acic(folder: Path, methods: list) -> None:
    x, tables = pd.read_csv(folder / "x.csv"), []
    for path in sorted(folder.glob("zymu_*.csv")):
        own = pd.read_csv(path)
        tables.append(x.assign(d=own.z, y=np.where(own.z, own.y1, own.y0), effect=own.mu1 - own.mu0))
    compare("ACIC 2016", [(table, table) for table in tables], list(x), methods)


def watched(design: Design, seed: int, looks: np.ndarray):
    """Each batch, with the effects that were predicted for it before it came, and the result after it."""
    randomised = seed % 2
    if randomised:
        design = Design(design.baseline, lambda x: 0.5, design.effect)
    table = pd.DataFrame(design.sample(looks[-1], seed))
    estimator = orthostream.Estimator(**design.spec, allocation=HALVES if randomised else None, seed=seed)
    for start, stop in zip([0, *looks], looks, strict=False):
        batch = table[start:stop]
        before = predicted(estimator, batch)
        estimator.update(batch)
        yield batch, before, estimator.estimate()


def excludes(interval: list[float] | None, truth: float) -> bool:
    return interval is not None and not interval[0] <= truth <= interval[1]


def null(seeds: range, looks: np.ndarray) -> None:
    """Half the runs are randomised and half confounded. In half of each, the one effect is 0."""
    names = (
        "variation reported",
        "policy above the better blanket one",
        "two fifths apart",
        "a fifth misses, jointly",
    )
    found = np.zeros(len(names))
    for runs, seed in enumerate(seeds, start=1):
        design, ever = OWN["constant" if seed // 2 % 2 else "none"], np.zeros(len(names), bool)
        effect = design.effect(None)
        for _, _, result in watched(design, seed, looks):
            fifths, policy = result.effects[1:6], result.effects[6].cs
            ends = np.array([fifth.cs or [-np.inf, np.inf] for fifth in fifths])
            ever |= [
                result.targeting[0].varies,
                policy is not None and policy[0] > effect,
                ends[:, 0].max() > ends[:, 1].min(),
                any(excludes(fifth.adjusted_cs, effect) for fifth in fifths),
            ]
        found += ever
        if runs % 20 == 0 or runs == len(seeds):
            print(f"{runs} runs:", dict(zip(names, found.tolist(), strict=True)), flush=True)


def policy(seeds: range, looks: np.ndarray) -> None:
    names, found = ("cs throughout", "ci at the end", "variation reported"), np.zeros(3)
    for runs, seed in enumerate(seeds, start=1):
        design, earned, missed = OWN[("faint slope", "square", "corner", "wave")[seed // 2 % 4]], [], False
        for batch, before, result in watched(design, seed, looks):
            earned += list((before > 0) * batch.effect)
            missed |= excludes(result.effects[6].cs, np.mean(earned))
        found += [not missed, not excludes(result.effects[6].ci, np.mean(earned)), result.targeting[0].varies]
        if runs % 20 == 0 or runs == len(seeds):
            print(f"{runs} runs:", dict(zip(names, found.tolist(), strict=True)), flush=True)


def over_http(rows: int = 20_000, requests: int = 10) -> None:
    """From one client that waits for each answer, and does not parse it."""
    design = OWN["wave"]
    table = design.sample(rows, 1)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder)) as server,
        orthostream.Client(server.url) as client,
    ):
        for model in ("uplift", "cate"):
            client.create(model, design.spec | {"model": model, "modifiers": design.names})
            client.send(model, design.sample(30_000, 0))
            client.estimate(model, wait=300)
            for form in ("arrow", "json"):
                body = encode({name: table[name] for name in design.names}, form)
                post = partial(
                    server.http.post,
                    f"/v1/streams/{model}/predict",
                    content=body,
                    headers={"Content-Type": MEDIA_TYPES[form]},
                )
                post().raise_for_status()
                start, used = time.perf_counter(), cpu_seconds(server.pid)
                for _ in range(requests):
                    post().raise_for_status()
                seconds, used = time.perf_counter() - start, cpu_seconds(server.pid) - used
                print(
                    f"{model}, {form}: {rows * requests / seconds:,.0f} rows/s;",
                    f"{rows * requests / used:,.0f} per second of the server's CPU",
                )


def cpu_seconds(pid: int) -> float:
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["accuracy", "acic", "null", "policy", "http"])
    parser.add_argument("--alone", action="store_true", help="without the forest, which takes minutes")
    parser.add_argument("--folder", type=Path, help="causallib/datasets/data/acic_challenge_2016")
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=10_000)
    parser.add_argument("--looks", type=int, default=5, help="at 125 rows, and after each doubling")
    options = parser.parse_args()
    methods = [ours] if options.alone else [ours, forest]
    seeds = range(options.first_seed, options.first_seed + options.runs)
    # A short stream's judging models change at these counts, so `predict` there stands for the policy that it uses.
    looks = 125 * 2 ** np.arange(options.looks)
    warm_up()
    {
        "accuracy": lambda: accuracy(methods),
        "acic": lambda: acic(options.folder, methods),
        "null": lambda: null(seeds, looks),
        "policy": lambda: policy(seeds, looks),
        "http": over_http,
    }[options.part]()
