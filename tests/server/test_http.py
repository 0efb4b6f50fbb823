"""The HTTP interface, as a user meets it."""

import csv
import gzip
import hashlib
import io
import json
import struct

import numpy as np
import pytest

from benchmarks.measuring import MEDIA_TYPES, encode
from orthostream import Estimator
from tests.server.samples import (
    EXPERIMENT,
    SPEC,
    assert_same,
    by_library,
    create,
    post,
    rows,
    settled,
    stored,
    table,
)


def test_a_stream_is_created_listed_and_deleted(server, name):
    path, http = create(server, name), server.http
    assert http.put(path, json=SPEC | {"alpha": 0.05}).status_code == 200
    other = http.put(path, json=SPEC | {"alpha": 0.1})
    assert (other.status_code, "alpha" in other.json()["message"]) == (409, True)
    assert http.get(path).json()["last_event_age"] is None

    post(server, path, table(500))
    result, info = settled(server, path), http.get(path).json()
    (line,) = [line for line in http.get("/v1/streams").json()["streams"] if line["name"] == name]
    assert (line["n"], line["status"], line["leading"]) == (500, result["status"], result["effects"][0])
    assert (info["spec"]["covariates"], info["worker_lag"]) == (SPEC["covariates"], 0)
    assert info["event_rate"] > 0

    assert http.delete(path).status_code == 204
    for gone in (http.get(path), http.delete(path), post(server, path, table(1)), http.get(f"{path}/live")):
        assert (gone.status_code, name in gone.json()["message"]) == (404, True)
    assert http.put(path, json=SPEC).json()["created"] > info["created"]
    assert stored(server, path) == 0


@pytest.mark.parametrize("bad", ["a b", "{tag}", "-x", ".hidden", "é", "x" * 129, "a%0A", "<b>", "a%00"])
def test_a_name_that_is_not_plain_is_refused(server, bad):
    assert server.http.put(f"/v1/streams/{bad}", json=SPEC).status_code == 422
    assert server.http.get(f"/v1/streams/{bad}/estimate").status_code == 404


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        (json.dumps(SPEC | {"covariate": []}), "covariates"),
        (json.dumps(SPEC | {"model": "os.system"}), "model"),
        ("[]", "spec"),
        ('{"outcomes": ', "JSON"),
        ("[" * 100_000, "JSON"),
        (b'{"\xff": 1}', "JSON"),
    ],
    ids=["misspelt", "model", "array", "cut", "deep", "bytes"],
)
def test_a_bad_spec_is_explained(server, name, body, hint):
    response = server.http.put(f"/v1/streams/{name}", content=body)
    assert (response.status_code, hint in response.json()["message"]) == (422, True)
    assert server.http.get(f"/v1/streams/{name}").status_code == 404


@pytest.mark.parametrize(("column", "value"), [("w1", "text"), ("d", 7), ("y", "inf")])
def test_a_bad_row_is_named_and_its_request_leaves_no_trace(server, name, column, value):
    path, events, key = create(server, name), rows(5), {"Idempotency-Key": "k"}
    events[3][column] = value
    response = server.http.post(f"{path}/events", json=events, headers=key)
    assert (response.status_code, response.json()["row"], response.json()["column"]) == (422, 4, column)
    assert stored(server, path) == 0
    assert server.http.post(f"{path}/events", json=rows(5), headers=key).json()["accepted"] == 5


def test_content_types(server, name):
    path = create(server, name, EXPERIMENT)

    def send(body, **headers):
        return server.http.post(f"{path}/events", content=body, headers=headers)

    as_curl, as_csv = {"content-type": "application/x-www-form-urlencoded"}, encode(table(3), "csv")
    assert send(json.dumps(rows(1)[0]), **as_curl).json()["accepted"] == 1
    assert send(json.dumps(rows(2))).json()["accepted"] == 2
    assert send(b"[]").json()["accepted"] == 0
    zipped = {"content-type": "Text/CSV; charset=utf-8", "content-encoding": "gzip"}
    assert send(gzip.compress(as_csv), **zipped).json()["n"] == 6
    assert "Content-Type: text/csv" in send(as_csv, **as_curl).json()["message"]
    assert send(b"<a/>", **{"content-type": "text/xml"}).status_code == 415
    assert send(b"{}", **{"content-encoding": "br"}).status_code == 415
    for form in ("json", "arrow", "parquet"):
        assert send(encode(table(50), form)[:-30], **{"content-type": MEDIA_TYPES[form]}).status_code == 422
    assert stored(server, path) == 6


def test_an_idempotency_key_counts_once(server, name):
    path = create(server, name)
    first, again = (post(server, path, table(10), "csv", key="k") for _ in range(2))
    assert first.json()["accepted"] == again.json()["accepted"] == 10
    assert ["Idempotent-Replayed" in answer.headers for answer in (first, again)] == [False, True]
    assert post(server, path, table(10, seed=1), "csv", key="k").status_code == 409
    assert post(server, path, table(1), key="k" * 2000).status_code == 422
    assert stored(server, path) == 10


@pytest.mark.parametrize("query", ["wait=301", "wait=-1", "wait=soon", "wait=nan"])
def test_a_bad_wait_is_refused(server, name, query):
    response = server.http.get(f"{create(server, name)}/estimate?{query}")
    assert (response.status_code, response.json()["message"][:5]) == (422, "wait:")


def test_a_change_of_allocation_matches_the_library(server, name):
    path, split = create(server, name, EXPERIMENT), {"0": 0.2, "1": 0.8}
    before, after = table(400, 1, randomised=True), table(400, 2, randomised=True)
    estimator = Estimator(**EXPERIMENT)
    estimator.update(before)
    estimator.set_allocation(split)
    estimator.update(after)

    post(server, path, before)
    for bad in (
        {"allocation": {"0": 0.5}},
        {"allocation": {"Z": 1}},
        {"alpha": 7},
        {"allocation": None},
        [],
    ):
        assert server.http.patch(path, json=bad).status_code == 422
    assert server.http.patch(path, json={"allocation": split}).status_code == 200
    post(server, path, after)
    assert_same(settled(server, path), estimator.estimate().to_dict())
    marks = server.http.get(f"{path}/history").json()["marks"]
    assert [(mark["n"], mark["allocation"]) for mark in marks if mark["kind"] == "allocation"] == [
        (400, split)
    ]


def test_requests_that_a_stream_has_no_use_for_are_refused(server, name):
    path = create(server, name)
    assert server.http.patch(path, json={"allocation": {"0": 0.5, "1": 0.5}}).status_code == 422
    assert server.http.post(f"{path}/close?until=1700000000").status_code == 422
    assert server.http.post(f"{path}/predict", json={"w0": 1}).status_code == 422
    assert post(server, path, table(5), to="nuisance-events").status_code == 409
    assert server.http.get(f"{path}/events").status_code == 405
    assert stored(server, path) == 0


def test_a_test_is_ramped_revised_and_closed_as_in_the_library(server, name):
    spec = EXPERIMENT | {"unit": "user", "time": "at", "window": "1h"}
    path, estimator = create(server, name, spec), Estimator(**spec)
    events = table(300, randomised=True) | {"user": np.arange(300), "at": 1.7e9 + np.arange(300)}
    ramp, until = {"allocation": {"0": 0.4, "1": 0.6}, "at": 1.7e9 + 100}, "2023-11-14T23:17:29Z"
    assert server.http.patch(path, json=ramp).status_code == 200
    assert post(server, path, events).json()["pending"] == 300
    assert server.http.patch(path, json={"min_size": 500}).json()["spec"]["min_size"] == 500
    assert server.http.patch(path, json={"window": "2h"}).status_code == 409
    assert server.http.post(f"{path}/close", params={"until": "noon"}).status_code == 422
    assert server.http.post(f"{path}/close", params={"until": until}).status_code == 200
    assert server.http.patch(path, json=ramp).status_code == 409
    post(server, path, events)
    estimator.set_allocation(**ramp)
    estimator.update(events)
    estimator.close(until)
    result = settled(server, path)
    assert_same(result, estimator.estimate().to_dict())
    assert (result["n"], result["effects"][0]["n"], result["skipped"]) == (300, 250, 300)
    assert (result["closed"], result["revision"]) == (True, 1)
    assert "250 of the 500" in result["verdict"]["reason"]


def test_nuisance_events_teach_and_are_not_counted(server, name):
    spec = SPEC | {"schedule": "separate"}
    path, estimator = create(server, name, spec), Estimator(**spec)
    estimator.teach(table(1000, 1))
    estimator.update(table(500, 2))
    assert post(server, path, table(1000, 1), to="nuisance-events").json()["accepted"] == 1000
    post(server, path, table(500, 2))
    result = settled(server, path)
    assert result["n"] == 500
    assert_same(result, estimator.estimate().to_dict())


def test_predictions_and_diagnostics_match_the_library(server, name):
    spec, at = SPEC | {"model": "cate", "modifiers": ["w0"]}, [{"w0": 0.1}, {"w0": 0.9}]
    path, estimator = create(server, name, spec), Estimator(**spec)
    estimator.update(table(1500))
    post(server, path, table(1500))
    assert_same(settled(server, path), estimator.estimate().to_dict())
    answers = server.http.post(f"{path}/predict", json=at).json()["predictions"]
    for ours, theirs in zip(answers, estimator.predict(at), strict=True):
        assert ours["effects"][0]["ci"] == pytest.approx(theirs.effects[0].ci, abs=1e-3)
    assert server.http.post(f"{path}/predict", json=[{"w0": 1}, {}]).json()["row"] == 2
    balance = server.http.get(f"{path}/diagnostics").json()["balance"]
    expected = [line.before for line in estimator.diagnostics().balance]
    assert [line["before"] for line in balance] == pytest.approx(expected, abs=1e-3)


def test_history_filters_and_exports_labels_as_text(server, name):
    formula, arm = '=HYPERLINK("x");=1', "@B"
    spec = {"outcomes": ["y", formula], "treatment": "d", "control": "A", "allocation": {"A": 0.5, arm: 0.5}}
    path, columns = create(server, name, spec), table(300, randomised=True)
    post(server, path, {"y": columns["y"], formula: -columns["y"], "d": np.array(["A", arm])[columns["d"]]})
    result = settled(server, path)
    history = server.http.get(f"{path}/history", params={"outcome": formula}).json()
    assert ([line["outcome"] for line in history["effects"]], history["n"][-1]) == ([formula], 300)
    lines = list(csv.DictReader(io.StringIO(server.http.get(f"{path}/history?format=csv").text)))
    assert {(line["outcome"], line["arm"]) for line in lines} == {("y", "'@B"), (f"'{formula}", "'@B")}
    assert float(lines[-1]["estimate"]) == pytest.approx(result["theta"][1])
    assert server.http.get(f"{path}/history?outcome=z").status_code == 422


def test_live_follows_a_stream_until_it_is_deleted(server, name):
    path = create(server, name, EXPERIMENT)
    with server.http.stream("GET", f"{path}/live") as live:
        results = (json.loads(line[6:]) for line in live.iter_lines() if line.startswith("data: "))
        assert next(results)["n"] == 0
        post(server, path, table(20))
        assert next(results)["n"] == 20
        server.http.delete(path)
        assert {result["n"] for result in results} <= {20}


def test_a_spec_is_completed_from_a_file(server):
    fields = json.dumps({"outcomes": ["y"], "treatment": "arm", "control": "A", "covariates": ["city"]})
    options = {"content": "y,arm,city\n1,A,Rome\n2,B,Oslo\n", "headers": {"Content-Type": "text/csv"}}
    spec = server.http.post("/v1/specs/infer", params={"spec": fields}, **options).json()
    assert (spec["arms"], spec["categorical"]) == (["A", "B"], ["city"])
    assert server.http.post("/v1/specs/infer", params={"spec": "[]"}, **options).status_code == 422


def test_an_export_moves_from_sqlite_to_redis_with_its_receipts(server, name, start_server, redis_url):
    path, target = create(server, name), start_server(redis_url=redis_url, no_worker=True)
    post(server, path, table(800), key="k")
    settled(server, path)
    exported = server.http.get(f"{path}/export").content

    newer = exported[:8] + struct.pack("<I", 99) + exported[12:]
    emptied = exported[:20] + hashlib.sha256(b"").digest()
    flipped = exported[:-1] + bytes([exported[-1] ^ 1])
    refused = {
        newer: "upgrade",
        exported[:-9]: "damaged",
        flipped: "damaged",
        emptied: "damaged",
        b"": "not an",
    }
    for body, hint in refused.items():
        response = target.http.post(f"{path}/import", content=body)
        assert (response.status_code, hint in response.json()["message"]) == (422, True)
    assert target.http.get("/v1/streams").json() == {"streams": []}

    assert [target.http.post(f"{path}/import", content=exported).status_code for _ in range(2)] == [201, 409]
    assert "Idempotent-Replayed" in post(target, path, table(800), key="k").headers
    assert_same(settled(target, path), by_library(SPEC, table(800)))


def test_metrics_count_events_and_show_each_stream(server, name):
    def read():
        lines = server.http.get("/metrics").text.splitlines()
        return {key: float(value) for key, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}

    path, before = create(server, name, EXPERIMENT), read()
    for _ in range(2):
        post(server, path, table(7), key="k")
    after = read()
    assert after["orthostream_events_total"] - before["orthostream_events_total"] == 7
    assert after[f'orthostream_stream_observations{{stream="{name}"}}'] == 7
    assert after['orthostream_request_seconds_count{route="post_events",status="200"}'] >= 2


def test_a_marked_spec_tabs_and_empty_ndjson_are_taken(server, name):
    path, spec = f"/v1/streams/{name}", '{"outcomes": ["y"], "treatment": "d"}'
    assert server.http.put(path, content=spec.encode("utf-8-sig")).status_code == 201
    for kind, body, count in (
        ("text/tab-separated-values", "y\td\n1\t0\n", 1),
        ("application/x-ndjson", "", 0),
    ):
        response = server.http.post(f"{path}/events", content=body, headers={"Content-Type": kind})
        assert response.json()["accepted"] == count


def test_a_reused_key_is_told_how_to_retry(server, name):
    path = create(server, name)
    post(server, path, table(3), key="once")
    assert "the same bytes" in post(server, path, table(4), key="once").json()["message"]
