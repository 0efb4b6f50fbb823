"""The models that have fields of their own give the library's answer on the command line and over HTTP."""

import json

import pandas as pd
import pytest

import orthostream
from benchmarks.model_designs import CASES, COVARIATES

FLAGS = {
    "uplift": "--model uplift --cost 0.5",
    "shift, by a share": "--model shift --by 10%",
    "surrogate": "--model surrogate --surrogates s0,s1",
    "plm, second order": "--model plm --gradient second_order",
    "ate, weighted": "--weights weight",
}


@pytest.mark.parametrize("case", FLAGS)
def test_every_door_gives_one_answer(case, run, client, name):
    table = pd.DataFrame(CASES[case].table(1000, 0))
    spec = CASES[case].spec | {"learner": "linear"} | ({"cost": 0.5} if case == "uplift" else {})
    expected = orthostream.fit(table, **spec)
    assert expected.status == "ready"
    table.to_parquet("rows.parquet")
    line = f"fit rows.parquet --outcome y --treatment d --covariates {','.join(COVARIATES)} --learner linear --json"
    assert json.loads(run(f"{line} {FLAGS[case]}").stdout)["theta"] == expected.theta
    client.create(name, spec)
    client.send(name, table)
    assert client.estimate(name, wait=120).theta == pytest.approx(expected.theta)
    if case == "uplift":
        predictions = client.predict(name, table[COVARIATES][:50])
        assert [row.effects[0].estimate for row in predictions] == pytest.approx([1] * 50, abs=0.7)


def test_surrogates_are_taught_by_nuisance_events(server, client, name):
    table, spec = (
        pd.DataFrame(CASES["surrogate"].table(1000, 0)),
        CASES["surrogate"].spec | {"learner": "linear"},
    )
    client.create(name, spec)
    client.send(name, table[table.y.isna()].drop(columns="y").to_dict("records"))
    assert client.estimate(name, wait=120).status == "unreliable"
    taught = table[table.d.isna()].drop(columns="d").to_dict("records")
    assert server.http.post(f"/v1/streams/{name}/nuisance-events", json=taught).is_success
    assert client.estimate(name, wait=120).theta == pytest.approx(orthostream.fit(table, **spec).theta)
