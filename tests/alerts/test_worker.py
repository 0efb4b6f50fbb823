"""Alerts from real workers."""

from tests.processes import Worker, eventually

SPEC = {"outcomes": ["y"], "treatment": "arm", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
CLEAR_WIN = [{"arm": "AB"[k % 2], "y": k % 2 + k * 37 % 101 / 50} for k in range(1_000)]


def decide(server, name):
    server.http.put(f"/v1/streams/{name}", json=SPEC).raise_for_status()
    server.http.post(f"/v1/streams/{name}/events", json=CLEAR_WIN).raise_for_status()
    assert server.http.get(f"/v1/streams/{name}/estimate?wait=200").json()["verdict"]["decision"] == "ship"


def test_an_undelivered_alert_passes_to_the_next_worker_and_is_not_repeated(start_server, receiver, tmp_path):
    settings = {"webhook_urls": [receiver.url], "webhook_secret": "whsec_dGVzdA==", "lease_seconds": 1}
    server = start_server(no_worker=True)

    def alerts_about(name):
        return [request for request in receiver.requests if request.payload["data"]["stream"] == name]

    receiver.answering.clear()
    with Worker(tmp_path, log_level="debug", **settings) as first:
        decide(server, "early")
        eventually(lambda: alerts_about("early"))
        decide(server, "meanwhile")  # refits go on while the receiver hangs
        first.kill()
    before = len(alerts_about("early"))
    receiver.answering.set()

    with Worker(tmp_path, **settings):
        eventually(lambda: len(alerts_about("early")) > before and alerts_about("meanwhile"))
        server.http.post("/v1/streams/early/events", json=CLEAR_WIN).raise_for_status()
        server.http.get("/v1/streams/early/estimate?wait=200")
        decide(server, "later")
        eventually(lambda: alerts_about("later"))

    bodies = [request.body for request in alerts_about("early")]
    assert bodies == [bodies[0]] * (before + 1)
    assert alerts_about("early")[0].payload["data"]["verdict"]["arm"] == "B"
    assert "path-that-is-secret" not in first.log
