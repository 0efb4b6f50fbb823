import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import orthostream
from orthostream_server.cli import main

DAY, START = 86_400, 1.7e9


def past(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame(
        {"x": x, "y": 10 + 3**0.5 * x + rng.normal(size=n), "at": START + rng.uniform(0, 10 * DAY, n)}
    )


def test_the_units_and_days_follow_the_known_variance():
    plan = orthostream.plan(past(8_000), outcomes="y", covariates="x", time="at", detect="1%")
    assert plan.units == pytest.approx(4 * ((3.04 + 0.84) / 0.1) ** 2, rel=0.06)
    assert plan.unadjusted_units == pytest.approx(16 * ((3.14 + 0.84) / 0.1) ** 2, rel=0.06)
    assert plan.days == pytest.approx(plan.units / 800, rel=0.01)


def test_a_test_of_the_planned_size_has_the_planned_power():
    split = {"control": "A", "allocation": {"A": 0.8, "B": 0.2}}
    units, rng = (
        orthostream.plan(past(8_000), outcomes="y", detect=0.5, **split).units,
        np.random.default_rng(1),
    )
    found = []
    for _ in range(200):
        is_b = rng.random(units) < 0.2
        table = {"arm": np.where(is_b, "B", "A"), "y": rng.normal(0.5 * is_b, 2)}
        found.append(
            orthostream.fit(table, outcomes="y", treatment="arm", **split).verdict.decision == "ship"
        )
    assert 0.72 < np.mean(found) < 0.88


def test_raw_events_are_rolled_up_and_the_window_is_waited_for():
    users = past(6_000).assign(user=np.arange(6_000))
    events = pd.concat([users[["user", "at"]], users[["user", "y"]].assign(at=users["at"] + 3_600)])
    raw = orthostream.plan(events, outcomes="y", unit="user", time="at", window="2d", detect=0.1)
    rolled_up = orthostream.plan(users, outcomes="y", time="at", detect=0.1)
    assert raw.units == pytest.approx(rolled_up.units, rel=0.03)
    assert raw.days == pytest.approx(raw.units / 600 + 2, rel=0.01)


def test_the_command_line(tmp_path):
    past(2_000).to_csv(tmp_path / "past.csv", index=False)
    words = ["plan", str(tmp_path / "past.csv"), "--outcome", "y", "--units-per-day", "500"]
    refused = CliRunner().invoke(main, words)
    assert (refused.exit_code, "give detect" in refused.output) == (1, True)
    plan = json.loads(CliRunner().invoke(main, [*words, "--detect", "2%", "--json"]).output)
    assert plan["days"] == plan["units"] / 500
    assert f"{plan['units']:,} units" in CliRunner().invoke(main, [*words, "--detect", "2%"]).output
