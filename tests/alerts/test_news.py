"""What counts as news, and how it reads."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orthostream.data.readers import Reader
from orthostream.result import Problem
from orthostream.spec import Spec
from orthostream.stream import Stream
from orthostream_server.alerts.news import QUIET_PERIOD, compose, review
from tests.alerts.results import MISMATCH, result


def payloads(results, every=1.0, uid="first"):
    announced, sent = [], []
    for step, current in enumerate(results):
        now = 1.7e9 + step * every
        announced, news = review(announced, current, now)
        sent += [json.loads(alert.body) for alert in compose("checkout", uid, current, news, now)]
    return sent


def test_a_test_that_is_still_running_or_warming_up_is_not_news():
    assert payloads([result(problems=[Problem("no_variation", "All 0.")]), result("keep_running")]) == []


@pytest.mark.parametrize("design", [{}, {"allocation": {"0": 0.5, "1": 0.5}}, {"cluster": "shop"}])
def test_a_real_stream_says_nothing_before_its_first_refit(design):
    stream = Stream(Spec.parse({"outcomes": ["y"], "treatment": "d", "covariates": ["w"], **design}))
    rng = np.random.default_rng(0)
    results = [stream.result()]
    for size in (1, 20, 200):
        rows = {"y": rng.random(size), "w": rng.random(size), "d": rng.integers(0, 2, size)}
        stream.add(Reader(stream.layout).read(rows | {"shop": rng.integers(0, 10**6, size)}))
        results.append(stream.result())
    assert any(current.problems for current in results)
    assert payloads(results) == []


def test_each_kind_of_change_is_announced_once():
    crossed = result("keep_running", crossed=["latency", "errors"])
    sent = payloads([crossed] * 3 + [result("ship")] * 3 + [result(problems=[MISMATCH])] * 3)
    assert [payload["type"] for payload in sent] == ["guardrail", "verdict", "problem"]
    assert [breach["outcome"] for breach in sent[0]["data"]["guardrails"]] == ["latency", "errors"]
    assert sent[1]["text"] == "checkout: ship B.\nThe reason.\nAfter 1,000 observations."
    assert "unreliable" in sent[2]["text"]
    assert MISMATCH.message in sent[2]["text"]


def test_a_verdict_that_hovers_at_its_boundary_is_announced_once():
    assert len(payloads([result("ship"), result("keep_running")] * 50, every=60)) == 1


def test_a_problem_that_returns_after_a_quiet_period_is_announced_again_under_a_new_id():
    broken = result(problems=[MISMATCH])
    first, second = payloads([broken, result(), broken], every=QUIET_PERIOD)
    assert first["id"] != second["id"]


def test_ids_depend_on_the_stream_and_the_change_but_not_on_the_time():
    def ship_id(waits, uid):
        return payloads([result("keep_running")] * waits + [result("ship")], uid=uid)[0]["id"]

    assert ship_id(0, "first") == ship_id(5, "first") != ship_id(0, "recreated")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["ship", "roll_back", "no_effect", "keep_running", None]), max_size=20))
def test_every_change_of_decision_is_announced_in_order_and_nothing_else(decisions):
    reached = [decision for decision in decisions if decision not in ("keep_running", None)]
    changes = [now for before, now in zip([None, *reached], reached, strict=False) if now != before]
    sent = payloads([result(decision) for decision in decisions])
    assert [payload["data"]["verdict"]["decision"] for payload in sent] == changes
    assert len({payload["id"] for payload in sent}) == len(sent)


def test_a_label_stays_text_in_slack_and_exact_in_the_data():
    label = "<!channel> & <https://example.com|*here*>"
    [payload] = payloads([result("ship", arm=label)])
    assert "&lt;!channel&gt; &amp; &lt;https://example.com|*here*&gt;" in payload["text"]
    assert payload["mrkdwn"] is False
    assert payload["data"]["verdict"]["arm"] == label


def test_many_guardrails_at_once_make_one_short_message():
    [payload] = payloads([result("keep_running", crossed=[f"outcome {k}" for k in range(50)])])
    assert "And 40 more." in payload["text"]
    assert len(payload["data"]["guardrails"]) == 50
