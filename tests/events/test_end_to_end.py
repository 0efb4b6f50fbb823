"""Raw logs through the library and the service, against the same data rolled up by pandas."""

from pathlib import Path

import pytest

import orthostream
from tests.events.logs import SPEC, as_events, roll_up, simulate
from tests.tables.routes import as_ndjson

UDACITY = Path(__file__).parents[3] / "shared" / "data" / "udacity_ab.csv.gz"
UNTIL = 1.8e9
ROLLED_UP_SPEC = {
    name: SPEC[name] for name in ("outcomes", "treatment", "control", "allocation", "covariates")
}


@pytest.fixture(scope="module")
def log():
    return simulate(3_000, seed=7)


@pytest.fixture(scope="module")
def expected(log):
    estimator = orthostream.Estimator(**ROLLED_UP_SPEC)
    estimator.update(roll_up(log))
    return estimator.estimate().effects[0]


def assert_matches(result, expected, log):
    assert (result["n"], result["pending"], result["skipped"], result["status"]) == (3_000, 0, 0, "ready")
    assert result["counts"]["duplicates"] == log.duplicated("id").sum()
    assert result["effects"][0]["estimate"] == pytest.approx(expected.estimate, abs=0.01 * expected.std_error)
    assert result["effects"][0]["std_error"] == pytest.approx(expected.std_error, rel=0.001)


def test_the_library_across_a_restart(log, expected, tmp_path):
    estimator = orthostream.Estimator(**SPEC)
    for event in as_events(log[:4_000]):
        estimator.update(event)
    halfway = estimator.estimate()
    assert halfway.n > 500
    assert halfway.n + halfway.pending == log[:4_000].dropna(subset="variant")["user"].nunique()
    estimator.save(tmp_path / "saved")
    estimator = orthostream.Estimator.load(tmp_path / "saved")
    estimator.update(log[4_000:])
    estimator.close(UNTIL)
    assert_matches(estimator.estimate().to_dict(), expected, log)


def test_fit_takes_the_log_in_any_order(log, expected):
    result = orthostream.fit(log.sample(frac=1, random_state=0), until=UNTIL, **SPEC)
    assert result.n == 3_000
    # The folds differ with the order of the units.
    assert result.effects[0].estimate == pytest.approx(expected.estimate, abs=0.2 * expected.std_error)


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_the_service_across_a_kill(log, expected, start_server, store, request):
    server = start_server(redis_url=request.getfixturevalue("redis_url") if store == "redis" else None)
    stream = "/v1/streams/raw"

    def post(body, media_type):
        return server.http.post(f"{stream}/events", content=body, headers={"Content-Type": media_type})

    server.http.put(stream, json=SPEC).raise_for_status()
    post(as_ndjson(as_events(log[:4_000])), "application/x-ndjson").raise_for_status()
    server.kill()
    server.start()
    refusal = post(
        as_ndjson([*as_events(log[4_000:4_002]), {"user": "u", "at": "noon", "id": 1}]),
        "application/x-ndjson",
    )
    assert (refusal.status_code, refusal.json()["row"], refusal.json()["column"]) == (422, 3, "at")
    post(log[4_000:].to_csv(index=False), "text/csv").raise_for_status()
    server.http.post(f"{stream}/close", params={"until": UNTIL}).raise_for_status()
    assert_matches(server.http.get(f"{stream}/estimate", params={"wait": 50}).json(), expected, log)


@pytest.mark.skipif(not UDACITY.exists(), reason="the Udacity file is not here")
@pytest.mark.parametrize("time", ["timestamp", None])
def test_the_udacity_file_uncleaned(time):
    result = orthostream.fit(
        UDACITY, outcomes=["converted"], treatment="group", control="control", unit="user_id", time=time
    )
    assert (result.n, result.status, result.counts["several_arms"]) == (290_584, "ready", 1_895)
    assert "1,895" in next(problem.message for problem in result.problems if problem.code == "several_arms")
    assert result.effects[0].estimate == pytest.approx(-0.0016, abs=0.5 * 0.0012)
