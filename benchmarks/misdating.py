"""Where a log is taken to end, on logs of many shapes, clean and with misdated rows: python -m benchmarks.misdating

Each log is an export of a test in which B acts sooner, but no more. Its traffic, delays, window and the way that
its enrolment ends are drawn at random. A result is compared with that of the same log given its true end.
"""

import argparse

import numpy as np

import orthostream
from orthostream.result import Effect

HOUR, DAY, START = 3_600, 86_400, 1_750_000_000
SPEC = {"treatment": "arm", "allocation": {0: 0.5, 1: 0.5}, "unit": "user", "time": "at", "outcomes": ["y"]}
ENROLMENTS = ("steady", "stopped", "ramped down", "fading", "growing", "mailings")
FAULTS = ("none", "scattered", "shifted rows", "shifted users", "shifted outcomes", "outcomes cut short")


def export(rng: np.random.Generator) -> tuple[dict[str, np.ndarray], float, float, bool]:
    """A clean log, its window, its end, and whether it all but stops at weekends."""
    window = rng.choice([6 * HOUR, DAY, 3 * DAY, 7 * DAY, 14 * DAY])
    span = max(window * rng.uniform(1.2, 3), rng.uniform(2, 20) * DAY)
    night, weekend, phase = rng.choice([0, 0.5, 0.95]), rng.choice([1, 1, 0.6, 0.1]), rng.uniform(0, 7 * DAY)

    def is_awake(times: np.ndarray) -> np.ndarray:
        daily = (1 + night * np.sin(2 * np.pi * (times + phase) / DAY)) / (1 + night)
        return rng.random(len(times)) < daily * np.where((times + phase) // DAY % 7 < 5, 1, weekend)

    kind, turn = rng.choice(ENROLMENTS), rng.uniform(0.4, 0.9)
    share = rng.random(int(np.exp(rng.uniform(np.log(3_000), np.log(60_000)))))
    share = {
        "steady": share,
        "stopped": share * turn,
        "ramped down": share[(share < turn) | (rng.random(len(share)) < rng.uniform(0.02, 0.3))],
        "fading": share**3,
        "growing": share**0.4,
        "mailings": np.minimum(share // 0.25 / 4 + rng.exponential(3 * HOUR / span, len(share)), 1),
    }[kind]
    at = span * share[is_awake(span * share)]
    arm = rng.integers(2, size=len(at))
    rate = rng.choice([0.1, 0.5, 3]) * rng.lognormal(0, rng.choice([0, 0.5, 1.3]), len(at))
    user = np.repeat(np.arange(len(at)), rng.poisson(rate))
    delays = [rng.random(len(user)), rng.exponential(0.3, len(user)), rng.lognormal(-2.5, 1.5, len(user))]
    delay = window * delays[rng.integers(3)] * np.where(arm[user], rng.choice([0.001, 0.15, 1]), 1)
    is_kept = (at[user] + delay <= span) & is_awake(at[user] + delay)
    log = {
        "user": np.r_[np.arange(len(at)), user[is_kept]],
        "at": START + np.r_[at, (at[user] + delay)[is_kept]],
        "arm": np.r_[arm, np.full(is_kept.sum(), np.nan)],
        "y": np.r_[np.full(len(at), np.nan), np.ones(is_kept.sum())],
    }
    return rows_of(log, log["at"].argsort()), window, START + span, weekend < 0.5


def rows_of(log: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column[rows] for name, column in log.items()}


def with_fault(rng: np.random.Generator, log: dict, fault: str, end: float) -> tuple[dict, float]:
    """In the order of arrival, and the time up to which it is complete."""
    at, is_outcome = log["at"], np.isnan(log["arm"])
    if fault == "outcomes cut short":
        end -= rng.uniform(0.05, 0.3) * (end - START)
        return rows_of(log, ~is_outcome | (at <= end)), end
    share, shift = (
        rng.choice([0.01, 0.04, 0.1, 0.2]),
        rng.choice([9 * HOUR, DAY, 3 * DAY, 10 * DAY, 30 * DAY]),
    )
    is_drawn = rng.random(len(at)) < share
    ahead = {
        "none": 0,
        "scattered": is_drawn * rng.random(len(at)),
        "shifted rows": is_drawn,
        "shifted users": is_drawn[log["user"]],
        "shifted outcomes": is_drawn & is_outcome,
    }[fault]
    return log | {"at": at + shift * ahead}, end


def effects(log: dict, window: float) -> list[Effect]:
    """From `fit`; and from a stream that has the log sorted by time, before it is closed and after."""
    estimator = orthostream.Estimator(**SPEC, window=window)
    estimator.update(rows_of(log, log["at"].argsort()))
    running = estimator.estimate()
    estimator.close()
    return [
        result.effects[0]
        for result in (orthostream.fit(log, **SPEC, window=window), running, estimator.estimate())
    ]


def measure(seed: int, fault: str) -> list[float]:
    """Whether weekends are quiet, the share of complete windows that `fit` lost, and each of the `effects`' errors."""
    rng = np.random.default_rng(seed)
    clean, window, end, is_quiet = export(rng)
    log, end = with_fault(rng, clean, fault, end)
    right = orthostream.fit(log, **SPEC, window=window, until=min(end, clean["at"].max())).effects[0]
    found = effects(log, window)
    moves = [
        abs(own.estimate - (right.estimate or 0)) / own.std_error if own.n > right.n and own.std_error else 0
        for own in found
    ]
    return [is_quiet, (right.n - found[0].n) / max(right.n, 1), *moves]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="of each fault")
    parser.add_argument("--first-seed", type=int, default=20_000)
    options = parser.parse_args()
    print(
        "| fault | lose over 5% of windows | over 2 standard errors off: `fit` | a sorted stream | once closed |"
    )
    print("|---|---|---|---|---|")
    for at, fault in enumerate(FAULTS):
        seeds = options.first_seed + at * options.runs + np.arange(options.runs)
        is_quiet, lost, *moves = np.array([measure(seed, fault) for seed in seeds]).T
        cells = [f"{(own > 2).sum()} (at most {own.max():.1f})" for own in moves]
        losses = f"{(lost > 0.05).sum()} ({is_quiet @ (lost > 0.05):g} with quiet weekends)"
        print(f"| {' | '.join([fault, losses, *cells])} |", flush=True)
