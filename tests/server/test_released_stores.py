"""What a release stored opens whole. Never regenerate `saved/`: a change that breaks it needs a migration.

Each file of format 1 holds the stream `kept`: `table(500, 1)`, then `ROW` under the key "first", and their refits.

Those of format 2 hold the streams of `released.py`, and 2.results.json is what that release made of them. In the
stores everything is still in the log: events, taught rows, refits, a change of allocation before part 2, and a
close before part 3.
"""

import gzip
import json
from pathlib import Path

import pytest

from tests.processes import RedisServer
from tests.server import released
from tests.server.samples import SPEC, assert_same, by_library, joined, post, settled, stored, table

SAVED = Path(__file__).parent / "saved"
PATH = "/v1/streams/kept"
ROW = b"y,d,w0,w1,w2,w3,w4\n0.5,1,0.1,0.2,0.3,0.4,0.5\n"
FORMAT_1 = {"n": 501, "pending": 0, "effects": [{"estimate": 0.66762, "std_error": 0.11456}]}
FORMAT_2 = json.loads((SAVED / "2.results.json").read_text())


def unzipped(name):
    return gzip.decompress((SAVED / name).read_bytes())


def post_csv(server, path, body, key):
    headers = {"Content-Type": "text/csv", "Idempotency-Key": key}
    return server.http.post(f"{path}/events", content=body, headers=headers)


def assert_format_1_is_whole(server, path=PATH):
    assert_same(settled(server, path), FORMAT_1)
    post(server, path, table(300, 2))
    names, values = (line.split(",") for line in ROW.decode().split())
    row = {name: [float(value)] for name, value in zip(names, values, strict=True)}
    assert_same(settled(server, path), by_library(SPEC, joined([table(500, 1), row, table(300, 2)])))


def assert_format_2_is_whole(server, prefix=""):
    for name, expected in FORMAT_2.items():
        path = f"/v1/streams/{prefix}{name}"
        assert_same(server.http.get(f"{path}/estimate").json(), expected)
        last, new = (released.as_csv(released.part(name, number)) for number in (3, 4))
        assert "Idempotent-Replayed" in post_csv(server, path, last, "part-3").headers
        assert post_csv(server, path, new, "part-3").status_code == 409

        added = post_csv(server, path, new, "part-4").json()["accepted"]
        assert stored(server, path) == expected["n"] + expected["pending"] + added
        result = settled(server, path)
        (effect,) = result["effects"]
        assert result["n"] == expected["n"] + added
        assert abs(effect["estimate"] - 1) < 3 * effect["std_error"] < 3 * expected["effects"][0]["std_error"]


WHOLE = pytest.mark.parametrize(
    ("version", "assert_whole"), [(1, assert_format_1_is_whole), (2, assert_format_2_is_whole)]
)


@WHOLE
def test_a_sqlite_store(start_server, tmp_path, version, assert_whole):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/orthostream.db").write_bytes(unzipped(f"{version}.sqlite.gz"))
    assert_whole(start_server())


@WHOLE
def test_a_redis_store(start_server, redis_program, tmp_path, version, assert_whole):
    redis = RedisServer(tmp_path, redis_program, appendonly="no")
    (redis.folder / "dump.rdb").write_bytes(unzipped(f"{version}.rdb.gz"))
    with redis:
        redis.client.config_set("appendonly", "yes")
        assert_whole(start_server(redis_url=redis.url))


def test_an_export_of_format_1_keeps_its_receipts_through_another_export(server, name):
    exported = (SAVED / "1.export").read_bytes()
    for path in (f"/v1/streams/{name}", f"/v1/streams/{name}-again"):
        assert server.http.post(f"{path}/import", content=exported).status_code == 201
        exported = server.http.get(f"{path}/export").content
        assert "Idempotent-Replayed" in post_csv(server, path, ROW, "first").headers
        assert post_csv(server, path, ROW.replace(b"0.1", b"0.9"), "first").status_code == 409
        assert_format_1_is_whole(server, path)


def test_exports_of_format_2(server, name):
    for saved in FORMAT_2:
        exported = unzipped(f"2-{saved}.export.gz")
        assert server.http.post(f"/v1/streams/{name}{saved}/import", content=exported).status_code == 201
    assert_format_2_is_whole(server, name)
