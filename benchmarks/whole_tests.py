"""Whole A/B tests as they really go, with a look every day: python -m benchmarks.whole_tests [PART ...]

A test has a weekly season in its traffic and its outcomes, and a ramp from 10% to 50%. Events arrive late, and some
are misdated, singly or in a burst. Arm B makes users buy sooner, but no more. One test in three stops B midway.
Every test ends with `close`, while windows are still open.
"""

import argparse
from collections import Counter
from collections.abc import Iterator

import numpy as np

import orthostream

HOUR, DAY, START = 3_600, 86_400, 1_750_000_000
DAYS, WINDOW = 21, 7 * DAY


def weekly(times: np.ndarray) -> np.ndarray:
    return 1 + 0.4 * np.sin(2 * np.pi * (times - START) / (7 * DAY))


def exposure_times(rng: np.random.Generator, per_day: float, days: int) -> np.ndarray:
    times = START + rng.uniform(0, days * DAY, int(2.3 * per_day * days))
    daily = 1 + 0.6 * np.sin(2 * np.pi * times / DAY)
    return np.sort(times[rng.random(len(times)) < weekly(times) * daily / 2.3])


def joined(columns: list[str], *parts: dict) -> dict:
    """Events of several kinds as one table, with NaN for what a kind lacks."""
    return {
        name: np.concatenate([part.get(name, np.full(len(part["user"]), np.nan)) for part in parts])
        for name in columns
    }


def whole_test(seed: int, gain: float) -> Iterator[orthostream.Result]:
    """The result on each day, and after `close`. B raises the chance of buying by the share `gain`."""
    rng = np.random.default_rng(seed)
    ramp_day, stop_day = rng.integers(1, 6), rng.integers(12, DAYS) if seed % 3 == 0 else np.inf
    at = exposure_times(rng, rng.uniform(300, 900), DAYS)
    days, users, habit = (at - START) / DAY, np.arange(len(at)), rng.normal(size=len(at))
    arm = 1.0 * (rng.random(len(at)) < np.select([days < ramp_day, days < stop_day], [0.1, 0.5], 0))
    chance = 0.2 * weekly(at) * (1 + 0.5 * np.tanh(habit)) * (1 + days / 60) * (1 + gain * arm)
    buyers = np.flatnonzero(rng.random(len(at)) < chance)
    bought_at = at[buyers] + rng.uniform(0, np.where(arm[buyers], DAY, WINDOW))
    failing, rating = (
        np.repeat(users, rng.poisson(0.3 * weekly(at))),
        users[rng.random(len(at)) < 0.2 * weekly(at)],
    )
    events = joined(
        ["user", "at", "arm", "habit", "device", "bought", "errors", "rating"],
        {"user": users, "at": at, "arm": arm, "habit": habit, "device": rng.integers(3, size=len(at))},
        {"user": buyers, "at": bought_at, "bought": np.ones(len(buyers))},
        {
            "user": failing,
            "at": at[failing] + rng.uniform(0, 2 * DAY, len(failing)),
            "errors": np.ones(len(failing)),
        },
        {"user": rating, "at": at[rating] + HOUR, "rating": rng.integers(1, 6, len(rating))},
    )
    count = len(events["at"])
    # Most arrive within minutes, and 2% after hours, which is past the lateness.
    arrival = events["at"] + rng.exponential(np.where(rng.random(count) < 0.02, 5 * HOUR, 300))
    order = arrival.argsort()
    events, arrival = {name: column[order] for name, column in events.items()}, arrival[order]
    burst = rng.integers(count // 20, count // 2)
    misdated = np.r_[np.flatnonzero(rng.random(count) < 0.001), burst : burst + rng.integers(16, 100)]
    events["at"][misdated] += rng.choice([-365, 30, 365]) * DAY

    estimator = orthostream.Estimator(
        outcomes=[
            "bought",
            {"name": "errors", "role": "guardrail", "direction": "down", "margin": "25%", "window": "2d"},
            {"name": "rating", "role": "secondary", "aggregate": "mean"},
        ],
        treatment="arm",
        allocation={0: 0.9, 1: 0.1},
        unit="user",
        time="at",
        window=WINDOW,
        segments=["device"],
        covariates=["habit"] if seed % 10 == 0 else [],  # refits are most of a run's cost
    )
    for day in range(DAYS):
        if day in (ramp_day, stop_day):
            share = 0.5 if day == ramp_day else 0
            estimator.set_allocation({0: 1 - share, 1: share}, at=START + day * DAY)
        today = slice(*np.searchsorted(arrival, START + DAY * np.array([day, day + 1])))
        estimator.update({name: column[today] for name, column in events.items()})
        yield estimator.estimate()
    estimator.close()
    yield estimator.estimate()


def _run(runs: int, first_seed: int, gain: float) -> None:
    ever, causes = Counter[str](), Counter[str]()
    for seed in range(first_seed, first_seed + runs):
        results = list(whole_test(seed, gain))
        ever.update({result.verdict.decision if result.verdict else result.status for result in results})
        causes.update({problem.code for result in results for problem in result.problems if problem.serious})
    shares = ", ".join(f"{name} {ever[name] / runs:.1%}" for name in ("ship", "roll_back", "unreliable"))
    print(
        f"Of {runs:,} tests with a gain of {gain:.0%}, on any day: {shares}. Causes: {dict(causes)}",
        flush=True,
    )


def no_gain(runs: int, first_seed: int) -> None:
    _run(runs, first_seed, gain=0)


def true_gain(runs: int, first_seed: int) -> None:
    _run(runs // 10, first_seed, gain=0.3)


def hours_to_roll_back(seed: int, slowdown: float, guardrail: dict) -> int | None:
    """At 2,000 users a day under a 14-day window, looking every hour of the first day."""
    rng = np.random.default_rng(seed)
    at = START + np.sort(rng.uniform(0, DAY, 2_000))
    users, arm = np.arange(2_000), 1.0 * (rng.random(2_000) < 0.5)
    loads = np.repeat(users, rng.poisson(3, 2_000))
    ms = (
        300
        * np.exp(rng.normal(0, 0.5, 2_000)[loads] + rng.normal(0, 0.7, len(loads)))
        * slowdown ** arm[loads]
    )
    events = joined(
        ["user", "at", "arm", "ms", "bought"],
        {"user": users, "at": at, "arm": arm},
        {"user": loads, "at": at[loads] + rng.exponential(4 * HOUR, len(loads)), "ms": ms},
    )
    events = {name: column[events["at"].argsort()] for name, column in events.items()}
    slow = {"name": "ms", "role": "guardrail", "direction": "down", "margin": "10%"} | guardrail
    estimator = orthostream.Estimator(
        outcomes=["bought", slow],
        treatment="arm",
        allocation={0: 0.5, 1: 0.5},
        unit="user",
        time="at",
        window="14d",
    )
    for hour in range(24):
        rows = slice(*np.searchsorted(events["at"], START + HOUR * np.array([hour, hour + 1])))
        estimator.update({name: column[rows] for name, column in events.items()})
        if (verdict := estimator.estimate().verdict) and verdict.decision == "roll_back":
            return hour + 1
    return None


LATENCIES = {"mean": {"aggregate": "mean"}, "p95": {"quantile": 0.95}}


def slow_arm(runs: int, first_seed: int) -> None:
    for name, guardrail in LATENCIES.items():
        for slowdown in (2, 1):
            hours = [hours_to_roll_back(first_seed + seed, slowdown, guardrail) for seed in range(runs // 10)]
            found = [hour for hour in hours if hour]
            when = f", after a median of {np.median(found):g} hours" if found else ""
            print(
                f"With {slowdown} times the {name} latency, {len(found)} of {len(hours)} roll back on day 1{when}."
            )


PARTS = {"none": no_gain, "gain": true_gain, "slow": slow_arm}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=10_000)
    options = parser.parse_args()
    for part in options.parts or PARTS:
        PARTS[part](options.runs, options.first_seed)
