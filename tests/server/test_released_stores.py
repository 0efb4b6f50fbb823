"""What a release stored opens whole. Never regenerate `saved/`: a change that breaks it needs a migration.

Each file holds the stream `kept`: `table(500, 1)`, then `ROW` under the key "first", and their refits.
"""

import gzip
from pathlib import Path

import pytest

from tests.processes import RedisServer
from tests.server.samples import SPEC, assert_same, by_library, joined, post, settled, table

SAVED = Path(__file__).parent / "saved"
PATH = "/v1/streams/kept"
ROW = b"y,d,w0,w1,w2,w3,w4\n0.5,1,0.1,0.2,0.3,0.4,0.5\n"
RELEASED = {"n": 501, "pending": 0, "effects": [{"estimate": 0.66762, "std_error": 0.11456}]}


def assert_whole(server):
    assert_same(settled(server, PATH), RELEASED)
    post(server, PATH, table(300, 2))
    names, values = (line.split(",") for line in ROW.decode().split())
    row = {name: [float(value)] for name, value in zip(names, values, strict=True)}
    assert_same(settled(server, PATH), by_library(SPEC, joined([table(500, 1), row, table(300, 2)])))


def test_a_sqlite_store_of_format_1(start_server, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/orthostream.db").write_bytes(gzip.decompress((SAVED / "1.sqlite.gz").read_bytes()))
    assert_whole(start_server())


def test_a_redis_store_of_format_1(start_server, redis_program, tmp_path):
    redis = RedisServer(tmp_path, redis_program, appendonly="no")
    (redis.folder / "dump.rdb").write_bytes(gzip.decompress((SAVED / "1.rdb.gz").read_bytes()))
    with redis:
        assert_whole(start_server(redis_url=redis.url))


@pytest.mark.parametrize(("body", "status"), [(ROW, 200), (ROW.replace(b"0.1", b"0.9"), 409)])
def test_an_export_of_format_1_with_its_receipts(start_server, body, status):
    server = start_server()
    assert server.http.post(f"{PATH}/import", content=(SAVED / "1.export").read_bytes()).status_code == 201
    headers = {"Content-Type": "text/csv", "Idempotency-Key": "first"}
    assert server.http.post(f"{PATH}/events", content=body, headers=headers).status_code == status
    assert_whole(server)
