"""The client against a server that answers from a script."""

import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import islice

import numpy as np
import pandas as pd
import pytest

from orthostream import Client, InputError
from orthostream.client import Unavailable
from orthostream.result import Effect, Result

RECEIPT = (200, {"accepted": 1, "n": 1, "pending": 0, "theta": [None]})
HANG_UP = None


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        step = self.server.script.pop(0)
        if step is not HANG_UP:
            status, body, *headers = step
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def mock():
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    return taken


def test_every_retry_of_a_send_carries_the_same_key_and_the_next_send_another(mock, pauses):
    mock.script = [HANG_UP, (429, {}, ("Retry-After", "7")), (503, {}), (502, b"<html>"), RECEIPT, RECEIPT]
    client = Client(mock.url)
    assert client.send("s", {"y": 1, "d": 0}).accepted == 1
    client.send("s", {"y": 1, "d": 0})
    *tries, following = [request.headers["Idempotency-Key"] for request in mock.seen]
    assert tries == [tries[0]] * 5
    assert following != tries[0]
    assert pauses[1] >= 7


def test_a_large_body_arrives_whole_on_each_try(mock, pauses):
    mock.script = [(503, {}), (201, {})]
    data = np.random.default_rng(0).bytes(2_500_000)
    Client(mock.url).import_stream("s", data)
    assert [request.body == data for request in mock.seen] == [True, True]


def test_it_gives_up_when_told_to_wait_longer_than_it_may(mock, pauses):
    mock.script = [(429, {"message": "the worker is behind"}, ("Retry-After", "30"))]
    with pytest.raises(Unavailable, match="the worker is behind"):
        Client(mock.url, retry_for=10).send("s", {"y": 1})
    assert pauses == []


def test_a_delete_that_may_have_arrived_is_not_repeated(mock, pauses):
    mock.script = [(503, {}), HANG_UP]
    with pytest.raises(Unavailable):
        Client(mock.url).delete("s")
    assert len(mock.seen) == 2


def test_an_address_where_nothing_listens_is_named_without_its_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(Unavailable, match=rf"^{address} is unavailable.*orthostream serve"):
            Client(f"http://me:secret@{address}", retry_for=0).streams()


def test_a_login_page_is_not_taken_for_an_answer(mock):
    mock.script = [(200, b"<html>", ("Content-Type", "text/html"))]
    with pytest.raises(InputError, match="did not come from Orthostream"):
        Client(mock.url).teach("s", [])


def test_the_key_comes_from_the_environment_unless_given(mock, monkeypatch):
    monkeypatch.setenv("ORTHOSTREAM_API_KEY", "from-environment")
    mock.script = [(401, {}), RECEIPT]
    with pytest.raises(InputError, match="set ORTHOSTREAM_API_KEY"):
        Client(mock.url).send("s", [])
    Client(mock.url, "given").send("s", [])
    assert [seen.headers["Authorization"] for seen in mock.seen] == [
        "Bearer from-environment",
        "Bearer given",
    ]


@pytest.mark.parametrize("name", ["", "..", "other/estimate"])
def test_a_name_that_would_address_something_else_is_refused(mock, name):
    with pytest.raises(InputError, match="cannot name a stream"):
        Client(mock.url).delete(name)


def test_values_from_tables_travel_as_plain_json_and_an_infinity_does_not_pass_for_missing(mock):
    mock.script = [RECEIPT]
    row = {"a": np.float64(1.5), "b": np.int8(2), "c": np.True_, "d": pd.NA, "e": np.nan, "f": -np.inf}
    Client(mock.url).send("s", row | {"t": pd.Timestamp("2026-01-02T04:04:05+01:00"), "g": np.str_("x")})
    sent = json.loads(mock.seen[0].body)
    assert sent.pop("t") == "2026-01-02 03:04:05"  # in UTC, as the library spells it
    assert sent == {"a": 1.5, "b": 2, "c": True, "d": None, "e": None, "f": "-inf", "g": "x"}


def test_live_skips_pings_and_reconnects(mock, pauses):
    results = [
        Result(n, 0, 0, "ready", [], [1.0], [Effect("y", "a\u2028b", None)], "ate", True) for n in (1, 2)
    ]
    events = [f": ping\n\ndata: {json.dumps(r.to_dict(), ensure_ascii=False)}\n\n".encode() for r in results]
    mock.script = [(200, events[0]), HANG_UP, (200, events[1])]
    assert list(islice(Client(mock.url).live("s"), 2)) == results
