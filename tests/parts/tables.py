"""Untidy tables, and limits so low that they are fitted in many parts."""

from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pytest

from orthostream.data import ordering
from orthostream.data.readers import blocks
from orthostream.tables import grouping, inputs, learning, parts

DAY = 86_400
AB = {"outcomes": ["y"], "treatment": "arm", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}


def in_small_parts(monkeypatch):
    for module in (inputs, ordering):
        monkeypatch.setattr(module, "SMALL_TABLE", 1_000)
    monkeypatch.setattr(inputs, "_PIECE_VALUES", 50_000)
    monkeypatch.setattr(grouping, "_BUCKET_VALUES", 100_000)
    monkeypatch.setattr(parts, "_KEPT_BYTES", 500_000)
    monkeypatch.setattr(learning, "SMALL_TABLE", 21_000)
    monkeypatch.setattr(learning, "_FOR_BIAS", 1)
    monkeypatch.setattr(learning, "_CHECKED_ROWS", 30_000)
    monkeypatch.setattr(learning, "_MOST_FOR_VARIANCE", 30_000)
    monkeypatch.setattr(learning, "LONGEST_BLOCK", 15_000)
    for name in ("_SMALL_BYTES", "_CSV_BYTES", "_JSON_BYTES", "LONGEST_ROW"):
        monkeypatch.setattr(blocks, name, 30_000)


def users(n, seed=0):
    rng = np.random.default_rng(seed)
    arm, before = rng.integers(0, 2, n), rng.gamma(2, 5, n)
    country = np.where(np.arange(n) == 7, "is", rng.choice(["de", "fr", "us", ""], n))
    return pa.table(
        {
            "arm": pa.array(np.array(["A", "B"])[arm], mask=rng.random(n) < 0.002),
            "before": before,
            "country": country,
            "visits": 1 + rng.poisson(2, n),
            "bought": rng.random(n) < 0.05,
            "y": pa.array(before + 0.4 * arm + 3 * rng.normal(size=n), mask=rng.random(n) < 0.01),
        }
    )


def event_log(units, seed=0):
    """In no order, with repeats, ids that clash, users in both arms, strays and windows that have not ended."""
    rng, count = np.random.default_rng(seed), 3 * units
    shop = rng.integers(0, 200, units)
    arm, exposed = rng.permutation(np.arange(200) % 2)[shop], rng.random(units) * 14 * DAY
    again, buyer = rng.integers(0, units, units // 100), rng.integers(0, units + 50, count)
    user = np.r_[np.arange(units), again, buyer]
    time = np.r_[exposed, exposed[again] + 60, exposed[buyer % units] + rng.uniform(-0.2, 9, count) * DAY]
    is_order = np.arange(len(user)) >= units + len(again)
    log = pa.table(
        {
            "id": np.arange(len(user)),
            "user": np.char.add("u", user.astype(str)),
            "time": 1_700_000_000 + np.minimum(time, 15 * DAY),
            "arm": pa.array(np.array(["A", "B"])[np.r_[arm, 1 - arm[again], buyer * 0]], mask=is_order),
            "shop": pa.array(shop[user % units], mask=is_order),
            "country": pa.array(np.array(["de", "fr", "us"])[user % 3], mask=is_order),
            "y": pa.array(rng.exponential(5, len(user)) + 0.3 * arm[user % units], mask=~is_order),
        }
    )
    log = log.take(rng.permutation(np.r_[np.arange(len(log)), rng.integers(0, len(log), 300)]))
    clashing = log[:20].set_column(1, "user", [["someone else"] * 20])
    return pa.concat_tables([log, clashing])


def assert_same_report(one, other):
    """Every field, to within rounding."""

    def leaves(value, path=""):
        if isinstance(value, dict | list | tuple):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(inner, f"{path}/{key}")
        else:
            yield path, value

    expected = {
        path: pytest.approx(value, rel=1e-6, abs=1e-12) if isinstance(value, float) else value
        for path, value in leaves(asdict(one))
    }
    assert dict(leaves(asdict(other))) == expected
