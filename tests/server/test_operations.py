"""What docs/operations.md tells an operator to do works, and so does the server where it is deployed."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from orthostream_server.settings import Settings
from tests.processes import RedisServer, redis_cluster
from tests.server.samples import EXPERIMENT, create, post, rows, settled, stored, table

MANUAL = (Path(__file__).parents[2] / "docs/operations.md").read_text()


def run_from_manual(phrase, folder, redis=None):
    (code,) = [code for code in re.findall(r"```bash\n(.*?)```", MANUAL, re.DOTALL) if phrase in code]
    code = code.replace("redis-cli", f"redis-cli -e -p {redis.port}") if redis else code
    subprocess.run(["bash", "-ec", code], cwd=folder, check=True, timeout=60, capture_output=True)


@contextmanager
def traffic(server, path):
    stop = threading.Event()

    def send():
        with server.new_client() as http:
            while not stop.is_set():
                http.post(f"{path}/events", json=rows(1))

    (sender := threading.Thread(target=send)).start()
    yield
    stop.set()
    sender.join()


def assert_restored(server, path):
    assert stored(server, path) >= 500
    assert "Idempotent-Replayed" in post(server, path, table(500), key="before").headers


def test_a_sqlite_backup_under_traffic_restores(start_server, tmp_path):
    server = start_server(data_dir=tmp_path / "orthostream-data", no_worker=True)
    post(server, path := create(server, "s", EXPERIMENT), table(500), key="before")
    with traffic(server, path):
        run_from_manual("VACUUM INTO", tmp_path)
    run_from_manual("cp backup.db", tmp_path)
    assert_restored(start_server(data_dir=tmp_path / "restored", no_worker=True), path)


def test_a_redis_backup_under_traffic_restores(start_server, redis_server, tmp_path):
    server = start_server(redis_url=redis_server.url, no_worker=True)
    post(server, path := create(server, "s", EXPERIMENT), table(500), key="before")
    with traffic(server, path):
        run_from_manual("--rdb", tmp_path, redis_server)
    run_from_manual("cp backup.rdb", tmp_path)
    with RedisServer(tmp_path, dir=f'"{tmp_path / "restored"}"') as restored:
        assert_restored(start_server(redis_url=restored.url, no_worker=True), path)


def test_the_manuals_acl_allows_all_that_is_used(start_server, redis_program, tmp_path):
    with redis_cluster(tmp_path) as nodes:
        for node in nodes:
            run_from_manual("ACL SETUSER", tmp_path, node)
        server = start_server(redis_url=nodes[0].url.replace("//", "//orthostream:PASSWORD@"))
        post(server, path := create(server, "s"), table(500), key="key")
        assert settled(server, path)["n"] == 500
        assert server.http.post(
            f"{path}2/import", content=server.http.get(f"{path}/export").content
        ).is_success
        assert server.http.delete(path).is_success
        assert server.http.get("/readyz").json() == {"status": "ready", "warnings": []}
        denied = {entry["object"] for node in nodes for entry in node.client.acl_log()}
        assert denied == set()


@pytest.mark.parametrize("in_one_packet", [True, False])
def test_an_offer_of_http_2_is_declined_and_the_body_is_read(server, name, in_one_packet):
    path, body = create(server, name, EXPERIMENT), "".join(json.dumps(row) + "\n" for row in rows(3)).encode()
    head = (
        f"POST {path}/events HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
        f"HTTP2-Settings: AAMAAABk\r\nContent-Type: application/x-ndjson\r\nContent-Length: {len(body)}\r\n"
    ).encode()
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        for _ in range(2):
            if in_one_packet:
                connection.sendall(head + b"\r\n" + body)
            else:
                connection.sendall(head + b"Expect: 100-continue\r\n\r\n")
                assert connection.recv(4096).startswith(b"HTTP/1.1 100")
                connection.sendall(body)
            answer = b""
            while not answer.endswith(b"}"):
                answer += connection.recv(4096) or pytest.fail(f"closed after {answer}")
            assert b'"accepted":3' in answer
    assert stored(server, path) == 6


def test_the_port_that_kubernetes_sets_is_ignored(monkeypatch):
    monkeypatch.setenv("ORTHOSTREAM_PORT", "tcp://10.0.0.1:80")
    assert Settings().port == 8000


def test_kernels_run_where_no_cache_can_be_written(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file/cache"))
    monkeypatch.setenv("NUMBA_CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")  # and no other folder
    (tmp_path / "use.py").write_text(
        "import orthostream.stream\nfrom orthostream.numerics.arrays import kernel\n"
        "assert kernel()(lambda x: x + 1)(1) == 2"
    )
    subprocess.run([sys.executable, tmp_path / "use.py"], check=True)
