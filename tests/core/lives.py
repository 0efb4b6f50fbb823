"""Logs of tests that run over days."""

import numpy as np
import pandas as pd

HOUR, DAY, START = 3_600, 86_400, 1.7e9 + 17
AB = {"treatment": "arm", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
UNITS = AB | {"unit": "user", "time": "at"}
SPEC, END = UNITS | {"outcomes": ["y"], "window": "3d"}, START + 6 * DAY


def enrolled(n, days, seed=0, share=0.5, first_day=0):
    rng = np.random.default_rng(seed)
    at = START + DAY * (first_day + np.sort(rng.uniform(0, days, n)))
    arm = np.where(rng.random(n) < share, "B", "A")
    return pd.DataFrame({"user": seed * 10**6 + np.arange(n), "at": at, "arm": arm, "x": rng.normal(size=n)})


def acts(users, name, rate, within, extra=0.0, seed=0):
    """Each user's events of value 1, at times up to `within` after exposure. Arm B has `extra` more."""
    rng = np.random.default_rng(seed + 100)
    who = users.loc[users.index.repeat(rng.poisson(rate + extra * (users["arm"] == "B")))]
    return who[["user"]].assign(at=who["at"] + rng.uniform(0, within, len(who)), **{name: 1.0})


def log_of(*parts, until=np.inf):
    log = pd.concat(parts).sort_values("at", kind="stable")
    return log[log["at"] <= until].reset_index(drop=True)


def export(users=None, until=END):
    """Of a running test, in which B acts within an hour and A within the window, and no less."""
    users = enrolled(4_000, 6) if users is None else users
    is_b = users["arm"] == "B"
    events = acts(users[is_b], "y", 2, HOUR), acts(users[~is_b], "y", 2, 3 * DAY, seed=1)
    return log_of(users, *events, until=until)


def misdated(fault):
    log = export()
    draw = np.random.default_rng(0).random(len(log))
    if fault == "outcomes cut short":
        return log_of(export(enrolled(5_333, 8), np.inf).query("arm == arm or at <= @END"))
    ahead = {
        "scattered": (draw < 0.15) * draw * 40 * DAY,
        "rows": (draw < 0.2) * 2 * DAY,
        "outcomes": (draw < 0.2) * (log["y"] == 1) * 2 * DAY,
        "users": (log["user"] % 6 == 0) * 2 * DAY,
    }[fault]
    return log_of(log.assign(at=log["at"] + ahead))


def complete(log, end):
    return int((log["arm"].notna() & (log["at"] + 3 * DAY <= end)).sum())
