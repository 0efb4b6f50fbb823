"""Coverage of effects on p95, and their distance from the exact sample's: python -m benchmarks.quantiles"""

import argparse
from collections.abc import Callable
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
PRICES = np.array([99, 199, 249, 299, 399, 499, 549, 599, 649, 699, 799, 999, 1_499, 1e9])
TIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "whole milliseconds": np.ceil,
    "multiples of 5 ms": lambda ms: 5 * np.ceil(ms / 5),
    "multiples of 10 ms": lambda ms: 10 * np.ceil(ms / 10),
    "80% zeros": lambda ms: np.maximum(ms - 380, 0),
    "multiples of 50 ms": lambda ms: 50 * np.ceil(ms / 50),
    "a list of 14 prices": lambda ms: PRICES[PRICES.searchsorted(ms)],
    "multiples of 63 ms, with each p95 at the edge of a tie": lambda ms: 63 * np.ceil((ms - 640.4) / 63),
    "five values": lambda ms: np.digitize(ms, [100, 200, 400, 680]) * 1.0,
    "97% zeros": lambda ms: np.maximum(ms - 800, 0),
}
# The arguments of `page_loads`, and changes to the spec.
DESIGNS = {
    "a row per user": ({"loads": 1}, {"unit": None}),
    "about 5 events per user": ({}, {}),
    "the same, with `cluster` in place of `unit`": ({}, {"unit": None, "cluster": "user"}),
    "the same, adjusted for a covariate": ({}, {"covariates": ["past"]}),
} | {f"the same, tied: {name}": ({"tied": tied}, {}) for name, tied in TIES.items()}


def page_loads(
    users: int, seed: int, loads: int = 5, slower: float = 1.0, tied: Callable = np.asarray
) -> dict:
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
        "ms": tied(ms),
    }
    return {name: column[np.argsort(table["at"])] for name, column in table.items()}


def true_effect(slower: float, tied: Callable = np.asarray) -> float:
    quantiles = 200 * np.exp(np.sqrt(0.5) * NormalDist().inv_cdf(0.95)) * np.array([1, slower])
    return float(np.diff(tied(quantiles))[0])


def measure(design: str, users: int, runs: int, first_seed: int) -> tuple[float, float, float]:
    """How often `ci` covers, and the estimate is the truth itself; and its largest distance from the exact sample's.

    That distance is of the unadjusted estimate, in standard errors.
    """
    (shape, fields), covered, exact, distances = DESIGNS[design], 0, 0, []
    truth = true_effect(1.1, shape.get("tied", np.asarray))
    for seed in range(first_seed, first_seed + runs):
        table = page_loads(users, seed, slower=1.1, **shape)
        effect = orthostream.fit(table, **SPEC | fields).effects[0]
        covered += effect.ci[0] <= truth <= effect.ci[1]
        exact += effect.estimate == truth
        control, arm = (
            np.quantile(table["ms"][table["arm"] == k], 0.95, method="inverted_cdf") for k in "AB"
        )
        estimate = effect.estimate if effect.unadjusted is None else effect.unadjusted
        distances.append(abs(estimate - (arm - control)) / effect.std_error)
    return covered / runs, exact / runs, max(distances)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=4_000)
    parser.add_argument("--runs", type=int, default=600)
    parser.add_argument("--first-seed", type=int, default=5_000)
    arguments = parser.parse_args()
    print("| design | coverage | exactly right | farthest from the exact sample |\n|---|---|---|---|")
    for name in DESIGNS:
        print("| {} | {:.1%} | {:.0%} | {:.2f} |".format(name, *measure(name, **vars(arguments))), flush=True)
