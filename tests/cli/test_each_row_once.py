"""A growing file goes by both doors, in any encoding, through kills and restores. Each row counts once."""

import gzip
import io
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import orthostream
from orthostream import Client
from orthostream.client import Unavailable
from orthostream.data.ordering import SMALL_TABLE
from orthostream_server.cli import remote, upload

ROWS = 400
SPEC = {"outcomes": ["y"], "treatment": "arm", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}


def zipped(rows):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("export/rows.csv", rows.to_csv(index=False))
    return sink.getvalue()


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


ENCODINGS = [
    lambda rows: rows.to_csv(index=False).encode(),
    lambda rows: rows.to_csv(sep=";", decimal=",", lineterminator="\r\n").encode("utf-16"),
    lambda rows: gzip.compress(rows.to_json(orient="records", lines=True).encode()),
    lambda rows: written(rows.astype({"y": "float32"}).to_parquet),
    lambda rows: written(rows.reset_index(drop=True).to_feather),
    lambda rows: written(rows.to_excel),
    zipped,
]


def log(seed, binary):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, ROWS) if binary else rng.gamma(2, 20, ROWS).round(2)
    return pd.DataFrame({"arm": rng.choice(["A", "B"], ROWS), "y": y})


def send(client, name, path, dies_at=None, arrives=False):
    """As the command does. It is killed at a request, before or after the server has that."""
    real, requests = client.send_file_rows, []

    def mortal(*arguments):
        requests.append(arguments)
        accepted = real(*arguments) if len(requests) != dies_at or arrives else 0
        if len(requests) == dies_at:
            raise Unavailable
        return accepted

    with (
        patch.object(upload, "BATCH_ROWS", 50),
        patch.object(client, "send_file_rows", mortal),
        suppress(Unavailable),
    ):
        remote._send_file(client, path, name, {}, None, None)


def assert_holds(client, name, rows):
    result = client.estimate(name, wait=300)
    means = rows.groupby("arm").y.mean()
    assert (result.n, result.pending) == (len(rows), 0)
    assert result.effects[0].estimate == pytest.approx(means["B"] - means["A"], abs=1e-5)


steps = st.fixed_dictionaries(
    {
        "growth": st.sampled_from([0, 0, 1, 3, 40, 120]),
        "encoding": st.sampled_from(ENCODINGS),
        "by_page": st.booleans(),
        "dies_at": st.none() | st.integers(1, 3),
        "arrives": st.booleans(),
        "then": st.sampled_from([None, None, "export", "restore"]),
    }
)


@settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.integers(0, 99), st.booleans(), st.booleans(), st.lists(steps, min_size=3, max_size=8))
def test_every_row_counts_once(run, server, client, seed, binary, newest_first, steps):
    name, rows, size = uuid.uuid4().hex, log(seed, binary), 60
    client.create(name, SPEC)
    saved = client.export_stream(name)
    last = {
        "growth": ROWS,
        "encoding": ENCODINGS[0],
        "by_page": False,
        "dies_at": None,
        "arrives": True,
        "then": None,
    }
    for step in [*steps, last]:
        size = min(size + step["growth"], ROWS)
        body = step["encoding"](rows[:size][:: -1 if newest_first else 1])
        if step["by_page"]:
            server.http.post(f"/v1/streams/{name}/files", content=body).raise_for_status()
        else:
            path = Path(uuid.uuid4().hex)  # as if on another machine
            path.write_bytes(body)
            send(client, name, path, step["dies_at"], step["arrives"])
        if step["then"] == "export":
            saved = client.export_stream(name)
        if step["then"] == "restore":
            client.delete(name)
            client.import_stream(name, saved)
    assert_holds(client, name, rows)


def test_versions_of_a_file_that_race_count_once(run, server, client, name):
    rows = log(1, False)
    client.create(name, SPEC)

    def attempt(size):
        rows[:size].to_csv(path := Path(uuid.uuid4().hex))
        with suppress(orthostream.InputError):  # a shorter version is refused after a longer one
            remote._send_file(client, path, name, {}, None, None)
        server.http.post(f"/v1/streams/{name}/files", content=path.read_bytes())

    with patch.object(upload, "BATCH_ROWS", 20), ThreadPoolExecutor() as threads:
        list(threads.map(attempt, [200, ROWS, 300, ROWS]))
    assert_holds(client, name, rows)
    assert server.http.post(f"/v1/streams/{name}/files", content="arm,y\n").json() == {
        "accepted": 0,
        "rows": 0,
    }


def test_a_sending_goes_on_after_the_server_is_killed(run, start_server):
    server, rows = start_server(no_worker=True), log(0, False)
    rows.to_csv("rows.csv")
    with Client(server.url) as client:
        client.create("killed", SPEC)
        send(client, "killed", Path("rows.csv"), dies_at=3, arrives=True)
        server.kill()
        server.start()
        assert [part["taken"] for part in client.files("killed")] == [150]
        send(client, "killed", Path("rows.csv"))
        result = client.estimate("killed")
        assert result.n + result.pending == ROWS


@pytest.mark.parametrize(("by", "n"), [("arm", 2_000), ("age", 2_000), ("at", 2_000), ("arm", 201_000)])
def test_a_sorted_file_gives_fits_answer_by_each_door(run, server, client, name, by, n):
    rng = np.random.default_rng(1)
    age = rng.normal(size=n)
    treated = rng.random(n) < 1 / (1 + np.exp(-age))
    rows = pd.DataFrame({"user": range(n), "at": 1.7e9 + 60 * rng.permutation(n), "age": age, "arm": treated})
    rows["y"] = treated + np.sin(age) + rng.normal(size=n)
    spec = {"outcomes": ["y"], "treatment": "arm", "covariates": ["age"], "arms": ["false", "true"]}
    spec |= {"time": "at"} if by == "at" else {}
    if n > SMALL_TABLE:  # which `fit` takes in parts; an experiment spares the test most of the learning
        rows["arm"], spec["allocation"] = rng.random(n) < 0.5, {"false": 0.5, "true": 0.5}
    pl.from_pandas(rows.sort_values(by, ascending=False)).write_csv("rows.csv")
    expected = orthostream.fit("rows.csv", **spec).effects[0]
    for door in ("send", "files", "events"):
        client.create(stream := f"{name}-{door}", spec)
        if door == "send":
            run(f"send rows.csv --url {server.url} --stream {stream} --wait 0")
        else:
            body, headers = Path("rows.csv").read_bytes(), {"Content-Type": "text/csv"}
            server.http.post(f"/v1/streams/{stream}/{door}", content=body, headers=headers).raise_for_status()
        estimate = client.estimate(stream, wait=300).effects[0].estimate
        assert estimate == pytest.approx(expected.estimate, abs=0.5 * expected.std_error)
