"""Delivery to a real receiver on loopback."""

import asyncio
import base64
import logging
from contextlib import aclosing
from itertools import pairwise

import pytest
from standardwebhooks import Webhook

from orthostream.errors import InputError
from orthostream.result import Problem
from orthostream_server.alerts import Notifier, check_destinations, destination, notifier
from tests.alerts.receiver import Receiver
from tests.alerts.results import MISMATCH, result

pytestmark = pytest.mark.anyio
SECRET = "whsec_" + base64.b64encode(b"a secret for signing").decode()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(notifier, "FIRST_RETRY", 0.01)


class Blob:
    """A stream's saved alerts. Whoever loaded them last may save them."""

    def __init__(self):
        self.saved = None
        self.holder = None
        self.broken = False

    async def observe(self, worker, current, uid="first"):
        async def load():
            self.holder = worker
            return self.saved

        async def save(data):
            if self.broken:
                raise ConnectionError
            if self.holder is worker:
                self.saved = data
            return self.holder is worker

        await worker.observe("checkout", uid, current, load, save)


def working(*receivers, secret=SECRET):
    return aclosing(Notifier([receiver.url for receiver in receivers], secret))


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def drained(worker):
    await until(lambda: not worker.undelivered("checkout"))


@pytest.mark.parametrize("secret", [SECRET, "whsec_+/+/", "whsec_QQ=="])
async def test_an_alert_verifies_with_the_standard_library(receiver, secret):
    async with working(receiver, secret=secret) as worker:
        await Blob().observe(worker, result("ship", arm="Ü"))
        await drained(worker)
    [request] = receiver.requests
    assert Webhook(secret).verify(request.body, dict(request.headers))["id"] == request.headers["Webhook-Id"]


async def test_a_receiver_that_answers_410_hears_no_more(receiver):
    receiver.status, blob = 410, Blob()
    with Receiver() as other:
        async with working(receiver, other) as worker:
            for decision in ("ship", "roll_back", "no_effect"):
                await blob.observe(worker, result(decision))
                if decision != "ship":
                    await drained(worker)
        assert (len(receiver.requests), len(other.requests)) == (1, 3)


async def test_failures_are_retried_with_growing_waits_and_alerts_keep_their_order(receiver):
    receiver.script = [500, 404, 302, 503]
    blob = Blob()
    async with working(receiver) as worker:
        await blob.observe(worker, result("ship"))
        await blob.observe(worker, result("roll_back"))
        await drained(worker)
    *tries, last = receiver.requests
    assert [request.body for request in tries] == [tries[0].body] * 5
    assert last.payload["data"]["verdict"]["decision"] == "roll_back"
    assert all(after.at - before.at >= 0.009 * 2**k for k, (before, after) in enumerate(pairwise(tries)))


async def test_retry_after_is_honoured(receiver):
    receiver.script, receiver.headers = [429], {"Retry-After": "1"}
    async with working(receiver) as worker:
        await Blob().observe(worker, result("ship"))
        await drained(worker)
    assert receiver.requests[1].at - receiver.requests[0].at >= 0.99


async def test_a_message_that_the_receiver_rejects_is_given_up_and_the_next_is_sent(receiver):
    receiver.script = [400] * notifier.MAX_REFUSALS
    blob = Blob()
    async with working(receiver) as worker:
        await blob.observe(worker, result("ship"))
        await blob.observe(worker, result(problems=[MISMATCH]))
        await drained(worker)
    kinds = [request.payload["type"] for request in receiver.requests]
    assert kinds == ["verdict"] * notifier.MAX_REFUSALS + ["problem"]


async def test_another_worker_finishes_a_delivery_and_the_first_stands_down(receiver):
    receiver.status = 500
    blob = Blob()
    async with working(receiver) as first, working(receiver) as second, working(receiver) as third:
        await blob.observe(first, result("ship"))
        await until(lambda: receiver.requests)
        await blob.observe(second, result("keep_running"))  # the alert is owed, though the news has passed
        await drained(first)
        assert second.undelivered("checkout") == 1
        receiver.status = 200
        await drained(second)
        await blob.observe(third, result("ship"))
        assert third.undelivered("checkout") == 0
    assert len(receiver.ids) > len(set(receiver.ids)) == 1


async def test_a_hanging_receiver_holds_up_neither_the_worker_nor_another_receiver(receiver):
    receiver.answering.clear()
    blob = Blob()
    with Receiver() as prompt:
        async with working(receiver, prompt) as worker:
            await blob.observe(worker, result("ship"))
            await until(lambda: receiver.requests)
            await blob.observe(worker, result("roll_back"))
            await until(lambda: len(prompt.requests) == 2)
            assert len(receiver.requests) == 1
            receiver.answering.set()
            await drained(worker)
    assert receiver.ids == prompt.ids


async def test_a_receiver_that_never_answers_is_tried_again(receiver, monkeypatch):
    monkeypatch.setattr(destination, "TIMEOUT", 0.2)
    receiver.answering.clear()
    async with working(receiver) as worker:
        await Blob().observe(worker, result("ship"))
        await until(lambda: len(receiver.requests) >= 2)
    assert len(set(receiver.ids)) == 1


async def test_a_failing_store_neither_loses_nor_repeats_an_alert(receiver, caplog):
    blob = Blob()
    async with working(receiver) as worker:
        blob.broken = True
        with pytest.raises(ConnectionError):
            await blob.observe(worker, result("ship"))
        blob.broken = False
        receiver.answering.clear()
        await blob.observe(worker, result("ship"))
        await until(lambda: receiver.requests)
        blob.broken = True
        receiver.answering.set()
        await until(lambda: "wait for the store" in caplog.text)
        blob.broken = False
        await drained(worker)
    assert len(receiver.requests) == 1


async def test_a_recreated_stream_starts_afresh(receiver):
    async with working(receiver) as worker:
        for uid in ("first", "second"):
            await Blob().observe(worker, result("ship"), uid)
            await drained(worker)
    assert len(set(receiver.ids)) == 2


async def test_the_outbox_is_bounded_and_keeps_the_newest(receiver):
    receiver.answering.clear()
    blob = Blob()
    async with working(receiver) as worker:
        await blob.observe(worker, result(problems=[Problem(f"code_{k}", "Look.") for k in range(150)]))
        assert worker.undelivered("checkout") == notifier.MAX_WAITING
    assert b"(code_149)" in blob.saved


async def test_neither_the_address_nor_the_secret_is_logged_or_stored(receiver, caplog):
    caplog.set_level(logging.DEBUG)
    receiver.status = 500
    blob = Blob()
    async with working(receiver) as worker:
        await blob.observe(worker, result("ship"))
        await until(lambda: "webhook 1 failed: status 500" in caplog.text)
    for private in ("path-that-is-secret", "127.0.0.1", SECRET):
        assert private not in caplog.text + blob.saved.decode()


@pytest.mark.parametrize(
    ("url", "secret", "complaint"),
    [
        ("hooks.example/private", SECRET, "URL 1 is not"),
        ("ftp://hooks.example/private", SECRET, "URL 1 is not"),
        ("https://hooks.example:private/", SECRET, "URL 1 is not"),
        ("https://hooks.example/private", "private text", "whsec_"),
        ("https://hooks.example/private", "privateABCDE", "whsec_"),
        ("https://hooks.example/private", "", "ORTHOSTREAM_WEBHOOK_SECRET"),
        ("https://hooks.example/private", "whsec_private!", "base64"),
    ],
)
def test_unusable_settings_are_refused_without_being_repeated(url, secret, complaint):
    with pytest.raises(InputError, match=complaint) as refusal:
        check_destinations([url], secret)
    assert "private" not in str(refusal.value)
