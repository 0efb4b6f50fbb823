"""Simulated logs of raw events, and their roll-up by pandas, which shares no code with the ledger."""

import numpy as np
import pandas as pd

WINDOW, LATENESS = 3_600, 600
SPEC = {
    "outcomes": ["revenue"],
    "treatment": "variant",
    "control": "A",
    "allocation": {"A": 0.5, "B": 0.5},
    "covariates": ["age"],
    "unit": "user",
    "time": "at",
    "event_id": "id",
    "window": WINDOW,
    "lateness": LATENESS,
}


def simulate(units, seed, span=50_000, repeats=0.1):
    """Exposures (some repeated, a few in the other arm) and purchases before, within and after the window.

    Events are duplicated, and each copy is delayed by up to the lateness.
    """
    random = np.random.default_rng(seed)
    first = pd.DataFrame(
        {
            "user": [f"user-{number}" for number in range(units)],
            "at": 1.7e9 + random.uniform(0, span, units),
            "variant": random.choice(["A", "B"], units),
            "age": random.normal(40, 10, units),
        }
    )
    again = first.sample(frac=0.3, random_state=random)
    again["at"] += random.exponential(LATENESS, len(again))
    again["age"] += 1
    again.loc[random.random(len(again)) < 0.02, "variant"] = "B"
    buyers = first.loc[first.index.repeat(random.poisson(1.5, units))]
    purchases = buyers[["user"]].assign(
        at=buyers["at"] + random.uniform(-0.2 * WINDOW, 1.3 * WINDOW, len(buyers)),
        revenue=random.normal(buyers["age"] / 4 + 2 * (buyers["variant"] == "B"), 8).round(),
    )
    strangers = purchases.head(units // 20).assign(user=lambda rows: "not-" + rows["user"])
    log = pd.concat([first, again, purchases, strangers], ignore_index=True)
    log["id"] = 2**60 + np.arange(len(log))
    log = pd.concat([log, log.sample(frac=repeats, random_state=random)], ignore_index=True)
    return log.iloc[np.argsort(log["at"] + random.uniform(0, LATENESS, len(log)))].reset_index(drop=True)


def roll_up(log, aggregate="sum", window=WINDOW, start=0):
    """One row per unit, in order of exposure."""
    log = log.drop_duplicates("id").sort_values("at")
    units = log.dropna(subset="variant").drop_duplicates("user").set_index("user")
    purchases = log.dropna(subset="revenue")
    delay = purchases["at"] - purchases["user"].map(units["at"])
    totals = purchases[delay.between(start, window)].groupby("user")["revenue"].agg(aggregate)
    units = units.assign(revenue=totals.astype(float)).reset_index()
    return units if aggregate in ("mean", "min", "max") else units.fillna({"revenue": 0.0})


def as_events(log):
    """Each row as a dict of only the keys that it has."""
    return [{key: value for key, value in row.items() if value == value} for row in log.to_dict("records")]
