import gzip
import io
import json
import shutil
from contextlib import suppress

import httpx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from rudderstack.analytics import Client as RudderClient

import orthostream
from benchmarks import shop
from tests.core import lives
from tests.processes import PATIENT, Server, Worker, eventually, redis_cluster
from tests.sources import scenario
from tests.sources.samples import SOURCE, buyers, event, exposure, order, start_test, total_revenue
from tests.sources.scenario import closed, ok, settled

T = shop.START


def archived(folder):
    return b"".join(
        json.dumps(pq.ParquetFile(path).read().to_pydict()).encode() for path in folder.rglob("*.parquet")
    )


def test_tests_equal_sql_through_a_late_metric_an_exclusion_an_erasure_and_a_retraction(server, name):
    user, devices = scenario.run(server, name, tests=2, users=200)
    folder = next((server.log_path.parent / "data" / "archive").glob(f"{name}-{'?' * 16}"))
    kept = archived(folder)
    assert b"user-" in kept
    assert not any(f'"{one}'.encode() + b'\\"' in kept for one in (user, *devices))


def test_events_that_revise_earlier_ones_give_the_answer_with_hindsight(server, name):
    source, _ = start_test(server, name, lookback=0, window=100, lateness=0)
    ok(server.http.post(f"{source}/events", json=[exposure(T - 1, None, "phone", "old"), *buyers(0, 1000)]))
    assert settled(server, name)["n"] > 800
    # Long after their windows have closed: a purchase, and a login that shows two units to be one.
    ok(server.http.post(f"{source}/events", json=[order(T + 5, "u1", total=1000)]))
    assert settled(server, name)["counts"]["late_outcomes"] == 0
    ok(server.http.post(f"{source}/events", json=[event("Signed In", T + 2000, "u0", "phone")]))
    result = closed(server, name)
    assert (result["n"], result["revision"], total_revenue(result)) == (1000, 0, sum(range(1000)) + 1000)


def test_other_users_events_end_the_windows_of_a_test_that_has_fallen_silent(server, name):
    source, stream = start_test(server, name, window="1h", lookback=0)
    ok(server.http.post(f"{source}/events", json=buyers(0, 100)))
    assert settled(server, name)["pending"] == 100
    ok(server.http.post(f"{source}/events", json=[event("Ping", T + 10_000, f"v{n}") for n in range(40)]))
    ok(server.http.put(f"{stream}-late", json=ok(server.http.get(stream))["spec"]))
    for result in (settled(server, name), settled(server, f"{name}-late")):
        assert (result["n"], result["pending"], total_revenue(result)) == (100, 0, sum(range(100)))


def test_a_ramp_and_a_close_outlive_a_rebuild(server, name):
    source, stream = start_test(server, name, lookback=0)
    ok(server.http.post(f"{source}/events", json=buyers(0, 200)))
    ok(server.http.patch(stream, json={"allocation": {"old": 0.45, "new": 0.55}, "at": T + 200}))
    ok(server.http.post(f"{source}/events", json=buyers(200, 400)))
    before = closed(server, name)
    ok(server.http.post(f"{source}/events", json=[order(T + 9, "u1", total=10**6)]))
    ok(server.http.patch(stream, json={"segments": ["context.locale"]}))
    after = settled(server, name)
    assert (after["closed"], after["revision"], len(after["segments"])) == (True, before["revision"] + 1, 1)
    assert (after["arms"], scenario.estimates(after)) == (before["arms"], scenario.estimates(before))
    assert after["arms"][1]["allocation"] == 0.55


def test_a_close_as_of_an_earlier_time_takes_back_what_came_after(server, name):
    source, stream = start_test(server, name, lookback=0, window=100, lateness=0)
    ok(server.http.post(f"{source}/events", json=buyers(0, 1000)))
    assert settled(server, name)["n"] > 800
    ok(server.http.post(f"{stream}/close", params={"until": T + 499.5}))
    result = settled(server, name)
    assert (result["status"], result["n"], result["effects"][0]["n"]) == ("ready", 500, 400)
    assert [arm["means"]["revenue"] for arm in result["arms"]] == pytest.approx([199, 200])


@pytest.mark.parametrize("fault", ["rows", "scattered"])
def test_a_close_and_an_export_end_where_the_units_fell_silent(server, name, fault):
    log, arms = lives.misdated(fault), {"A": "old", "B": "new"}
    events = [
        exposure(at, str(user), arm=arms[arm]) if arm in arms else order(at, str(user))
        for user, at, arm in zip(log["user"], log["at"], log["arm"], strict=True)
    ]
    source, _ = start_test(server, name, lookback=0, window="3d")
    ok(server.http.post(f"{source}/events", json=events))
    exported = orthostream.fit(
        events, **shop.stream_spec(0, SOURCE, outcomes=["revenue"], lookback=0, window="3d")
    )
    ok(server.http.post(f"/v1/streams/{name}/close"))
    result, table = settled(server, name), orthostream.fit(log, **lives.SPEC)
    assert 0 < result["effects"][0]["n"] == exported.effects[0].n <= lives.complete(log, lives.END)
    assert {problem["code"] for problem in result["problems"]} == {problem.code for problem in table.problems}
    assert result["status"] == exported.status == "unreliable"


def test_a_change_that_an_earlier_split_would_not_fit_is_refused(server, name):
    _, stream = start_test(server, name, arms=["old", "new", "third"])
    ok(server.http.patch(stream, json={"allocation": {"old": 0.5, "third": 0.5}, "at": T}))
    assert "'third'" in ok(server.http.patch(stream, json={"arms": ["old", "new"]}), 422)["message"]
    assert settled(server, name)["status"] != "unreliable"


def test_a_spec_reads_back_and_a_change_of_reading_needs_no_rebuild(server, name):
    _, stream = start_test(server, name)
    spec = ok(server.http.get(stream))["spec"]
    assert (spec["source"], spec["experiment"], spec["lookback"]) == (name, "test-0", 14 * shop.DAY)
    ok(server.http.put(stream, json=spec), 200)
    ok(server.http.put(stream, json=spec | {"experiment": "test-1"}), 409)
    ok(server.http.patch(stream, json={"outcomes": [{"name": "revenue", "margin": "2%"}]}))
    assert ok(server.http.get(f"{stream}/estimate"))["rebuilding"] is None
    assert ok(server.http.get(stream))["spec"]["outcomes"][0]["margin"] == "2%"


def test_every_format_gives_the_same_events(server, name):
    source, _ = start_test(server, name, lookback=0)
    parts = iter([buyers(start, start + 20) for start in range(0, 120, 20)])
    parquet = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(next(parts)), parquet)
    header = "event,timestamp,userId,properties.experiment_id,properties.variation_id,properties.total\n"
    cells = (
        [
            e["event"],
            e["timestamp"],
            e["userId"],
            *map(e["properties"].get, ("experiment_id", "variation_id", "total")),
        ]
        for e in next(parts)
    )
    csv = header + "".join(
        ",".join("" if cell is None else str(cell) for cell in row) + "\n" for row in cells
    )
    for kind, body in [
        ("application/vnd.apache.parquet", parquet.getvalue()),
        ("text/csv", csv),
        ("application/json", json.dumps({"batch": next(parts)}, indent=2)),
        ("application/x-ndjson", "\r\n".join(map(json.dumps, next(parts)))),
        ("application/json", gzip.compress(json.dumps(next(parts)).encode())),
        (
            "application/json",
            json.dumps([one | {"note": "\ud83d", "ratio": float("nan")} for one in next(parts)]),
        ),
    ]:
        assert (
            ok(server.http.post(f"{source}/events", content=body, headers={"Content-Type": kind}))["accepted"]
            == 40
        )
    result = closed(server, name)
    assert (result["n"], total_revenue(result)) == (120, sum(range(120)))


def test_refusals_change_nothing_and_say_what_to_do(server, name):
    source, stream = start_test(server, name)
    http, spec = server.http, shop.stream_spec(0, name, outcomes=["revenu"])
    ok(http.post(f"{source}/events", json=[order(T, "u")], headers={"Idempotency-Key": "k"}))
    for response, status, words in [
        (
            http.post(f"{source}/events", content='{"userId": "a"}\n{"userId": '),
            422,
            "row 2: the JSON is malformed",
        ),
        (http.post(f"{source}/events", json=[order(T, "u"), 7]), 422, "row 2"),
        (http.post(f"{source}/events", content='{"a":' * 5000 + "1" + "}" * 5000), 413, "nested"),
        (
            http.post(f"{source}/events", json=[order(T, "v")], headers={"Idempotency-Key": "k"}),
            409,
            "new key",
        ),
        (http.post(f"{source}/events", content=gzip.compress(b"1 " * 9_000_000, 1)), 422, "not JSON objects"),
        (http.post(f"{source}/events", content=gzip.compress(b"{}" * 17_000_000, 1)), 413, "2,000,000"),
        (http.post(f"{source}-x/events", json=[]), 404, "PUT /v1/sources"),
        (http.post(f"{stream}/events", json=[]), 409, source),
        (http.post(f"{stream}/files", content="a,b\n1,2\n"), 409, source),
        (http.put(f"{stream}-x", json=spec), 422, "did you mean 'revenue'"),
        (http.put(f"{stream}-x", json=spec | {"source": "absent"}), 404, "no source 'absent'"),
        (http.put(source, json={}), 409, "PATCH"),
        (http.put(f"{source}-x", json={"metrics": {"m": {"event": "E", "were": {}}}}), 422, "'where'"),
        (http.patch(source, json={"metrics": {"revenue": None}}), 409, name),
        (http.patch(stream, json={"source": "other"}), 422, "new stream"),
        (http.delete(f"{source}/batches/other"), 404, "check the key"),
        (http.delete(source), 409, "close or delete"),
    ]:
        assert words in ok(response, status)["message"]
    ok(http.put(source, json=SOURCE), 200)
    assert ok(http.post(f"{source}/events", content=b""))["accepted"] == 0
    seen = ok(http.get(source))
    assert (seen["events"], seen["streams"]) == (1, [name])
    assert name in [line["name"] for line in ok(http.get("/v1/sources"))["sources"]]
    assert all(":" not in line["name"] for line in ok(http.get("/v1/streams"))["streams"])
    ok(http.delete(stream))
    ok(http.delete(source))
    ok(http.get(source), 404)


def test_unusable_events_are_shown_and_make_the_stream_unreliable_until_taken_back(server, name):
    source, _ = start_test(server, name)
    ok(server.http.post(f"{source}/events", json=buyers(0, 100)))
    faulty = [order(T + 200, f"u{n}", total="12,50 €") for n in range(30)]
    batch = ok(server.http.post(f"{source}/events", json=faulty))["batch"]
    result, seen = settled(server, name), ok(server.http.get(source))
    assert (result["status"], result["verdict"]) == ("unreliable", None)
    assert seen["unusable"]["not_a_number"]["count"] == 30
    assert seen["unusable"]["not_a_number"]["examples"][0]["properties.total"] == "12,50 €"
    assert seen["experiments"] == {"test-0": {"old": 50, "new": 50}}
    ok(server.http.delete(f"{source}/batches/{batch}"))
    assert settled(server, name)["status"] != "unreliable"


def test_a_rebuild_that_needs_expired_events_is_refused_and_the_stream_goes_on(server, name):
    source, stream = start_test(server, name, SOURCE | {"retention": "0.5s"}, lookback=0)
    ok(server.http.post(f"{source}/events", json=buyers(0, 100)))
    settled(server, name)
    eventually(lambda: ok(server.http.get(source))["expired"] == ["test-0"])
    for response in (
        server.http.patch(stream, json={"window": "1d"}),
        server.http.put(f"{stream}-late", json=shop.stream_spec(0, name, outcomes=["revenue"])),
        server.http.patch(source, json={"metrics": {"revenue": {"value": "properties.net"}}}),
    ):
        assert "retention" in ok(response, 409)["message"]
    ok(server.http.post(f"{source}/events", json=[*buyers(100, 200), order(T + 200, "u1", total=5)]))
    result = settled(server, name)
    assert result["counts"]["outcome_events"] + result["counts"]["held_outcomes"] == 201
    assert result["status"] != "unreliable"

    # Read again, the archive no longer says who its open units are.
    ok(server.http.put(f"{stream}-other", json=shop.stream_spec(1, name, outcomes=["revenue"])))
    settled(server, f"{name}-other")
    result = settled(server, name)
    assert result["status"] == "unreliable"
    assert "events_expired" in [problem["code"] for problem in result["problems"]]


def test_an_erased_id_leaves_every_file_of_the_store(server, name):
    source, _ = start_test(server, name)
    user, folder = f"{name}@example.com", server.log_path.parent / "data"

    def on_disk():
        with suppress(FileNotFoundError):
            return any(user.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())
        return True

    ok(server.http.post(f"{source}/events", json=[exposure(T, user), order(T, user, total="text")]))
    assert user in server.http.get(source).text  # as an example of an unusable event
    assert on_disk()
    ok(server.http.delete(f"{source}/units/{user}"))
    eventually(lambda: not on_disk(), pause=0.5)
    assert settled(server, name)["pending"] == 0


def test_an_export_goes_on_from_the_source_without_an_erased_user(server, name):
    source, stream = start_test(server, name, lookback=0)
    ok(server.http.post(f"{source}/events", json=buyers(0, 100)))
    settled(server, name)
    exported = server.http.get(f"{stream}/export").content
    ok(server.http.post(f"{source}/events", json=buyers(100, 202)))
    for user in ("u0", "u1"):
        ok(server.http.delete(f"{source}/units/{user}"))
    ok(server.http.post(f"{stream}-copy/import", content=exported))
    assert total_revenue(closed(server, f"{name}-copy")) == sum(range(2, 202))


def test_a_stream_without_its_source_says_so_and_can_still_be_read_differently(server, name):
    source, stream = start_test(server, name, lookback=0, window=100, lateness=0)
    own = {
        "name": "big",
        "event": "Order Completed",
        "where": {"properties.total": {">": 5}},
        "role": "secondary",
    }
    ok(server.http.patch(stream, json={"outcomes": ["revenue", own]}))
    ok(server.http.post(f"{source}/events", json=buyers(0, 400)))
    before = settled(server, name)
    exported = server.http.get(f"{stream}/export").content
    ok(server.http.delete(stream))
    ok(server.http.delete(source))
    ok(server.http.post(f"{stream}/import", content=exported))
    change = {"outcomes": [{"name": "revenue", "margin": "2%"}, "big"], "alpha": 0.1}
    revenue, big = ok(server.http.patch(stream, json=change))["spec"]["outcomes"]
    assert revenue["margin"] == "2%"
    assert own.items() <= big.items()
    for fixed in ({"lookback": 5}, {"window": 5}, {"outcomes": ["revenue"]}):
        ok(server.http.patch(stream, json=fixed), 409)
    after = settled(server, name)
    assert (after["alpha"], after["theta"]) == (0.1, before["theta"])
    assert "no_source" in [problem["code"] for problem in after["problems"]]


def test_keys_can_be_limited_to_a_source_and_to_streams(start_server):
    server = start_server(api_key="admin", source_keys=["a=write"], stream_keys=["a=read"], read_keys=["all"])
    for name in "ab":
        start_test(server, name)
    errors, events = [], shop.events(5)
    for key in ("write", "wrong"):
        client = RudderClient(
            key, host=f"{server.url}/v1/sources/a", on_error=lambda error, _: errors.append(error)
        )
        scenario.track(client, events)
    assert {error.status for error in errors} == {401}  # as an APIError, which the client does not retry
    assert ok(server.http.get("/v1/sources/a"))["events"] == len(events)

    def status(key, method, path, **options):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return httpx.request(
            method, f"{server.url}{path}", headers=headers, trust_env=False, **options
        ).status_code

    for key, method, path, expected in [
        ("write", "POST", "/v1/sources/a/events", 200),
        ("write", "POST", "/v1/sources/b/events", 403),
        ("write", "POST", "/v1/sources/a/files", 403),
        ("write", "POST", "/v1/sources/a/files/compare", 403),
        ("write", "POST", "/v1/streams/a/events", 403),
        ("write", "GET", "/v1/sources/a", 403),
        ("write", "DELETE", "/v1/sources/a/units/u", 403),
        ("read", "GET", "/v1/streams/a/estimate", 200),
        ("read", "GET", "/v1/streams/b/estimate", 403),
        ("read", "GET", "/v1/sources/a", 403),
        ("read", "GET", "/metrics", 403),
        (None, "POST", "/v1/sources/a/events", 401),
    ]:
        assert status(key, method, path, json=[]) == expected, (key, path)
    for key, source, expected in [
        ("write", "a", 200),
        ("write", "b", 403),
        ("wrong", "a", 401),
        ("", "a", 401),
    ]:
        body = {"batch": [order(T)], "writeKey": key}
        assert status(None, "POST", f"/v1/sources/{source}/v1/batch", json=body) == expected
    listed = ok(server.http.get("/v1/streams", headers={"Authorization": "Bearer read"}))
    assert [line["name"] for line in listed["streams"]] == ["a"]
    for key, examples in (("admin", 1), ("all", 0)):
        seen = ok(server.http.get("/v1/sources/a", headers={"Authorization": f"Bearer {key}"}))
        assert len(seen["unusable"]["no_id"]["examples"]) == examples


@pytest.mark.usefixtures("redis_program")
def test_on_a_cluster_a_new_worker_carries_on_and_the_old_result_is_marked_meanwhile(tmp_path, name):
    with redis_cluster(tmp_path) as nodes:
        settings = {
            "redis_url": nodes[0].url,
            "archive_url": tmp_path / "shared",
            "lease_seconds": 1,
        } | PATIENT
        with Server(tmp_path, no_worker=True, **settings) as server, Worker(tmp_path, **settings) as worker:
            source, stream = start_test(server, name, lookback=0)
            ok(server.http.post(f"{source}/events", json=buyers(0, 100)))
            other = shop.stream_spec(0, name, outcomes=["revenue"], lookback=0)
            ok(server.http.put(f"{stream}-late", json=other))
            assert settled(server, f"{name}-late")["pending"] == 100
            ok(server.http.post(f"{source}/events", json=buyers(100, 200)))
            settled(server, name)
            worker.kill()

            ok(server.http.post(f"{source}/events", json=buyers(200, 300)))
            assert not ok(server.http.get(f"{stream}/estimate"))["settled"]
            ok(server.http.patch(f"{stream}-late", json={"window": "1d"}))
            old = ok(server.http.get(f"{stream}-late/estimate"))
            assert (old["pending"], old["rebuilding"], old["problems"][0]["code"]) == (200, 0, "rebuilding")

            shutil.move(tmp_path / "shared", tmp_path / "elsewhere")
            worker.start()
            problems = eventually(lambda: ok(server.http.get("/v1/sources"))["sources"][0]["problems"])
            assert problems[0]["code"] == "archive_unreachable"
            shutil.move(tmp_path / "elsewhere", tmp_path / "shared")
            for one in (name, f"{name}-late"):
                result = closed(server, one)
                assert (result["counts"]["outcome_events"], total_revenue(result)) == (300, sum(range(300)))


def test_a_stream_that_outgrows_its_limits_stops_alone_and_a_smaller_spec_has_every_event(server, name):
    source, stream = start_test(server, name, lookback=0)
    arms = dict.fromkeys(("old", "new", *map(str, range(18))), 1 / 20)
    outcomes = [{"name": f"m{number}", **SOURCE["metrics"]["revenue"]} for number in range(50)]
    wide = shop.stream_spec(0, name, lookback=0, allocation=arms, outcomes=outcomes, cluster="userId")
    ok(server.http.put(f"{stream}-wide", json=wide))
    settled(server, f"{name}-wide")
    ok(server.http.post(f"{source}/events", json=buyers(0, 4000)))
    ok(server.http.put(f"{stream}-late", json=wide))
    for one in (f"{name}-wide", f"{name}-late"):
        result = settled(server, one)
        assert (result["status"], result["pending"]) == ("unreliable", 0)
        assert result["problems"][0]["code"] == "too_large"
    halves = {"allocation": {"old": 0.5, "new": 0.5}, "at": T}
    ok(server.http.patch(f"{stream}-wide", json={"outcomes": ["revenue"], "cluster": None} | halves))
    assert settled(server, f"{name}-wide")["pending"] == settled(server, name)["pending"] == 4000
