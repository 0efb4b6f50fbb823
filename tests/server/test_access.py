"""Keys, origins and limits."""

import gzip
import json
import socket

import httpx
import pytest

from orthostream.errors import InputError
from orthostream_server.access import Access
from orthostream_server.settings import Settings
from tests.processes import Server
from tests.server.samples import EXPERIMENT, SPEC, create, post, rows, stored, table

KEYS = {"admin": "admin-key-1", "ingest": "ingest-key-1", "read": "read-key-1"}
LIMIT = 100_000


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    keys = {"api_key": KEYS["admin"], "ingest_keys": ["older-key", KEYS["ingest"]], "read_keys": KEYS["read"]}
    limits = {"max_body_bytes": LIMIT, "max_import_bytes": LIMIT, "max_pending": 1000}
    with Server(
        tmp_path_factory.mktemp("guarded"), no_worker=True, log_level="debug", **keys, **limits
    ) as running:
        yield running


@pytest.mark.parametrize(
    ("method", "path", "scopes"),
    [
        ("POST", "/v1/streams/s/events", ["ingest"]),
        ("POST", "/v1/streams/s/nuisance-events", ["ingest"]),
        *(("POST", f"/v1/{kind}/s/files", ["ingest"]) for kind in ("streams", "sources")),
        ("POST", "/v1/sources/s/files/compare", ["ingest"]),
        *(("GET", path, ["ingest", "read"]) for path in ("/v1/streams/s", "/v1/sources/s/positions")),
        *(
            ("GET", f"/v1/streams/s/{part}", ["read"])
            for part in ("estimate", "history", "diagnostics", "live")
        ),
        ("GET", "/v1/streams/s/estimate?wait=1", ["read"]),
        ("POST", "/v1/streams/s/predict", ["read"]),
        ("GET", "/v1/streams", ["read"]),
        ("GET", "/metrics", ["read"]),
        *((method, "/v1/streams/s", []) for method in ("PUT", "PATCH", "DELETE")),
        *(("POST", path, []) for path in ("/v1/streams/s/close", "/v1/streams/s/import", "/v1/specs/infer")),
        *(("GET", path, []) for path in ("/v1/streams/s/export", "/v1/streams/s/export%0A", "/metrics%0A")),
    ],
)
def test_each_request_needs_its_scope(guarded, method, path, scopes):
    def status(authorization):
        return guarded.http.request(method, path, headers={"Authorization": authorization}).status_code

    assert {status(wrong) for wrong in ("", "Bearer", "Bearer wrong", f"Basic {KEYS['admin']}")} == {401}
    assert [scope for scope, key in KEYS.items() if status(f"bearer {key}") not in (401, 403)] == [
        "admin",
        *scopes,
    ]


@pytest.mark.parametrize("path", ["/", "/static/index.html", "/healthz", "/readyz", "/docs", "/openapi.json"])
def test_probes_and_pages_need_no_key(guarded, path):
    assert httpx.get(guarded.url + path, trust_env=False).status_code == 200


def test_logs_are_json_and_hold_no_key(guarded):
    guarded.http.get(f"/v1/streams/{KEYS['read']}?key={KEYS['ingest']}")
    guarded.http.get("/healthz")
    assert "/v1/streams/***" in [json.loads(line).get("path") for line in guarded.log.splitlines()]
    assert not [key for key in KEYS.values() if key in guarded.log]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.com"])
def test_an_address_beyond_loopback_needs_a_key(host):
    with pytest.raises(InputError, match="ORTHOSTREAM_API_KEY"):
        Access(Settings(host=host, api_key=None))
    Access(Settings(host=host, api_key="key"))


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.example.com", "Origin": "http://rebound.example.com"},
        {"Host": "127.0.0.1.example.com"},
    ],
)
def test_without_a_key_another_site_can_neither_read_nor_write(server, name, headers):
    path = create(server, name)
    for method, suffix in (("POST", "/events"), ("GET", "/estimate"), ("DELETE", ""), ("OPTIONS", "/events")):
        response = server.http.request(method, path + suffix, json=rows(1), headers=headers)
        assert (response.status_code, "Access-Control-Allow-Origin" in response.headers) == (403, False)
    own = {"Origin": server.url, "Sec-Fetch-Site": "same-origin"}
    assert server.http.post(f"{path}/events", json=rows(1), headers=own).status_code == 200
    assert stored(server, path) == 1


def test_a_body_past_the_limit_is_refused_however_it_comes(guarded, name):
    path, large = create(guarded, name), json.dumps(rows(2000)).encode()
    for content in (large, iter([large[:LIMIT], large[LIMIT:]]), gzip.compress(b" " * 50 * LIMIT)):
        assert guarded.http.post(f"{path}/events", content=content).status_code == 413
    assert guarded.http.post(f"{path}-copy/import", content=large).status_code == 413
    assert stored(guarded, path) == 0


def test_a_declared_size_is_refused_before_the_body_and_a_cut_one_leaves_no_trace(guarded, name):
    path, event = create(guarded, name, EXPERIMENT), json.dumps(rows(1))
    head = (
        f"POST {path}/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEYS['admin']}\r\nContent-Length: "
    )
    with socket.create_connection(("127.0.0.1", guarded.port)) as connection:
        connection.sendall(f"{head}{10**12}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    for _ in range(6):  # together they would use up the room for bodies, if it were not given back
        with socket.create_connection(("127.0.0.1", guarded.port)) as connection:
            connection.sendall(f"{head}{LIMIT}\r\n\r\n{event:{LIMIT - 1}}".encode())
        assert stored(guarded, path) == 0
    assert post(guarded, path, table(500)).status_code == 200


def test_endless_headers_are_refused(guarded):
    with socket.create_connection(("127.0.0.1", guarded.port), timeout=60) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: ".ljust(64 * 1024 + 1, b"x"))
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_without_a_worker_events_wait_up_to_the_bound(guarded, name):
    path = create(guarded, name, SPEC)
    answers = [post(guarded, path, table(1000, part)) for part in range(3)]
    assert [answer.status_code for answer in answers] == [200, 200, 429]
    assert (answers[1].json()["pending"] >= 1000, answers[2].headers["Retry-After"]) == (True, "1")
    unsettled = guarded.http.get(f"{path}/estimate?wait=0.1").json()
    assert (unsettled["settled"], unsettled["n"] + unsettled["pending"]) == (False, 2000)
    assert guarded.http.get(path).json()["worker_lag"] > 0
