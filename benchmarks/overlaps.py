"""How often a source mistakes a file's events, where they have coarse times and no ids.

A log is cut in two within a day, and the second file repeats the last 0 to 10 rows of the first.
"""

import sys
from collections import defaultdict
from itertools import product

import numpy as np

from orthostream_server.sources.copies import Fate, compare
from orthostream_server.sources.prints import DAY, PRINT

TICKS = {"day": DAY, "minute": 60_000}
SHARED_ROWS = (1, 3, 10)
# Days, events a day, users for each of a day's events, and prices.
SHOPS = list(product((1, 8), (100, 1_000), (0.5, 20), (5, 10**6)))


def simulated(rng, days, daily, users, prices):
    """Page views, orders and rarer acts, in order of time. Some users do much more, and some click twice."""
    size, weights = days * daily, rng.lognormal(size=int(users * daily))
    events = np.zeros(size, PRINT)
    events["time"] = rng.integers(days * DAY, size=size)
    events["user"] = 1 + rng.choice(len(weights), size, p=weights / weights.sum())
    kinds = events["kind"] = (rng.zipf(1.8, size) - 1) % 12
    events["rest"] = (kinds == 0) * (rng.zipf(1.7, size) % 30) + (kinds == 1) * rng.integers(
        prices, size=size
    )
    events["rest"] += events["user"] % rng.choice([1, 1_000]).item() << 32  # such as a city
    again = events[(kinds == 0) & (rng.random(size) < rng.choice([0, 0.03]))]
    again["time"] += rng.exponential(20_000, len(again)).astype(int)
    return np.sort(np.r_[events, again], order="time")


def outcomes(rng, events, tick, order):
    """Whether each kind of mistake was made."""
    events["time"] = events["time"] // tick * tick
    events = np.sort(events, order=["time", "user"]) if order == "by user" else events
    cut, arranged = int(len(events) * rng.uniform(0.3, 0.7)), rng.permutation if order == "none" else np.copy
    for shared in (0, *SHARED_ROWS):
        fates = compare(arranged(events[cut - shared :]), arranged(events[:cut]), False, False)
        taken, had = Fate.DOUBTFUL not in fates, (fates >= Fate.HAD).sum()
        yield "lost", taken and had > shared
        if shared:
            yield f"{shared} twice", taken and had < shared
            yield "twice, unsaid", taken and np.count_nonzero(fates) < shared
        else:
            yield "disjoint refused", not taken


def main(seed=0, runs=25):
    rng = np.random.default_rng(seed)
    for (unit, tick), order in product(TICKS.items(), ("by time", "by user", "none")):
        tally = defaultdict(list)
        for shop in SHOPS * runs:
            for mistake, made in outcomes(rng, simulated(rng, *shop), tick, order):
                tally[mistake].append(made)
        rates = "; ".join(f"{mistake} {np.mean(made):.1%}" for mistake, made in sorted(tally.items()))
        print(f"to the {unit}, order {order}: {rates}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
