"""Coverage of effects on p95, and their distance from the exact sample's: python -m benchmarks.quantiles"""

import argparse
from statistics import NormalDist

import numpy as np

import orthostream

SPEC = {
    "outcomes": [{"name": "ms", "quantile": 0.95}],
    "treatment": "arm",
    "control": "A",
    "allocation": {"A": 0.5, "B": 0.5},
    "unit": "user",
}
# The arguments of `page_loads`, and changes to the spec.
DESIGNS = {
    "a row per user": ({"loads": 1}, {"unit": None}),
    "about 5 events per user": ({}, {}),
    "the same, with `cluster` in place of `unit`": ({}, {"unit": None, "cluster": "user"}),
    "the same, adjusted for a covariate": ({}, {"covariates": ["past"]}),
    "the same, tied at multiples of 5 ms": ({"step": 5}, {}),
    "the same, tied at multiples of 50 ms": ({"step": 50}, {}),
}


def page_loads(users: int, seed: int, loads: int = 5, slower: float = 1.0, step: float = 0) -> dict:
    """A day of log-normal load times in order of time, half of whose variance is between users."""
    rng = np.random.default_rng(seed)
    user = np.repeat(np.arange(users), rng.geometric(1 / loads, users))
    in_b, own, exposed = rng.random(users) < 0.5, rng.normal(size=users), 86_000 * rng.random(users)
    ms = 200 * np.exp(0.5 * own[user] + 0.5 * rng.normal(size=len(user))) * np.where(in_b, slower, 1)[user]
    table = {
        "user": user,
        "arm": np.where(in_b, "B", "A")[user],
        "past": (own + 0.2 * rng.normal(size=users))[user],
        "device": rng.choice(["phone", "desk"], users)[user],
        "at": 1.7e9 + exposed[user] + 300 * rng.random(len(user)),
        "ms": step * np.ceil(ms / step) if step else ms,
    }
    return {name: column[np.argsort(table["at"])] for name, column in table.items()}


def true_effect(slower: float, step: float = 0) -> float:
    quantiles = 200 * np.exp(np.sqrt(0.5) * NormalDist().inv_cdf(0.95)) * np.array([1, slower])
    return float(np.diff(step * np.ceil(quantiles / step) if step else quantiles)[0])


def measure(design: str, users: int, runs: int) -> tuple[float, float]:
    """The coverage of `ci`, and the unadjusted estimate's largest distance from the exact, in standard errors."""
    (shape, fields), covered, distances = DESIGNS[design], 0, []
    for seed in range(1_000, 1_000 + runs):
        table = page_loads(users, seed, slower=1.1, **shape)
        effect = orthostream.fit(table, **SPEC | fields).effects[0]
        covered += effect.ci[0] <= true_effect(1.1, shape.get("step", 0)) <= effect.ci[1]
        control, arm = (
            np.quantile(table["ms"][table["arm"] == k], 0.95, method="inverted_cdf") for k in "AB"
        )
        estimate = effect.estimate if effect.unadjusted is None else effect.unadjusted
        distances.append(abs(estimate - (arm - control)) / effect.std_error)
    return covered / runs, max(distances)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=4_000)
    parser.add_argument("--runs", type=int, default=600)
    arguments = parser.parse_args()
    print("| design | coverage | farthest from the exact sample |\n|---|---|---|")
    for name in DESIGNS:
        print("| {} | {:.1%} | {:.2f} |".format(name, *measure(name, **vars(arguments))), flush=True)
