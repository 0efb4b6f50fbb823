"""A company's month with the shop's tests, checked against SQL at each step. The benchmark runs it at full size."""

import copy
from datetime import datetime

from segment.analytics import Client as SegmentClient

from benchmarks import shop
from tests.sources.rollup import LATE_METRIC, RollUp

UNTIL = shop.START + 30 * shop.DAY


def ok(response, *statuses):
    assert response.status_code in (statuses or (200, 201, 202, 204)), response.text
    return response.json() if response.content else None


def track(client, events):
    """Through Segment's or RudderStack's own client."""
    for event in events:
        client.track(
            user_id=event["userId"],
            anonymous_id=event["anonymousId"],
            event=event["event"],
            properties=event["properties"],
            context=copy.deepcopy(event["context"]),
            timestamp=datetime.fromisoformat(event["timestamp"]),
            message_id=event["messageId"],
        )
    client.shutdown()


def settled(server, name):
    result = ok(server.http.get(f"/v1/streams/{name}/estimate", params={"wait": 200}))
    assert result["settled"], result["problems"]
    assert result["rebuilding"] is None
    return result


def closed(server, name):
    settled(server, name)  # which waits longer than `close` does, for a busy machine
    ok(server.http.post(f"/v1/streams/{name}/close", params={"until": UNTIL}))
    return settled(server, name)


def estimates(result):
    return [(effect["n"], effect["estimate"], effect["std_error"]) for effect in result["effects"]]


def run(server, source, tests, users, say=lambda step: None):
    http, path = server.http, f"/v1/sources/{source}"
    names = [f"{source}-{number}" for number in range(tests)]
    events = shop.events(users, tests=tests, exposed=0.8)
    in_cents = [copy.deepcopy(event) for event in events if event["event"] == "Order Completed"][::5]
    for event in in_cents:
        event["messageId"] += "-again"
        event["properties"]["total"] *= 100

    def check(step, kept, **how):
        expected = RollUp(kept, **how)
        results = [settled(server, name) for name in names]
        for number, result in enumerate(results):
            expected.check(f"test-{number}", result)
        say(step)
        return results

    ok(http.put(path, json=shop.SOURCE), 201)
    for number, name in enumerate(names):
        ok(http.put(f"/v1/streams/{name}", json=shop.stream_spec(number, source)), 201)
    for name in names:
        settled(server, name)
    track(SegmentClient("key", host=server.url + path, max_queue_size=len(events) + 1), events)
    ok(http.post(f"{path}/events", json=in_cents, headers={"Idempotency-Key": "in/cents"}))
    for name in names:
        closed(server, name)
    assert {result["revision"] for result in check("fed live", events + in_cents)} == {0}

    ok(http.patch(path, json={"metrics": LATE_METRIC}))
    outcomes = [*shop.METRICS, *LATE_METRIC]
    for name in names:
        ok(http.patch(f"/v1/streams/{name}", json={"outcomes": outcomes}))
    assert all(len(result["effects"]) == 7 for result in check("a late metric", events + in_cents))

    for name in names:
        ok(http.patch(f"/v1/streams/{name}", json={"exclude": {"context.traits.bot": True}}))
    check("an exclusion", events + in_cents, without_bots=True)

    # One who was exposed before logging in, and who is erased by the id that they had afterwards.
    logins = {event["anonymousId"]: event["userId"] for event in events if event["userId"]}
    exposed = (e for e in events if e["event"] == "Experiment Viewed" and not e["context"]["traits"]["bot"])
    user = next(logins[e["anonymousId"]] for e in exposed if not e["userId"] and e["anonymousId"] in logins)
    ok(http.delete(f"{path}/units/{user}"))
    events, in_cents = (
        [e for e in some if logins.get(e["anonymousId"]) != user] for some in (events, in_cents)
    )
    check("an erasure", events + in_cents, without_bots=True)

    ok(http.delete(f"{path}/batches/in%2Fcents"))
    rebuilt = check("a retraction", events, without_bots=True)
    assert {result["revision"] for result in rebuilt} == {4}

    twin = f"{source}-twin"
    ok(http.put(f"/v1/sources/{twin}", json={"metrics": shop.METRICS | LATE_METRIC}))
    for number in range(tests):
        spec = shop.stream_spec(number, twin, outcomes=outcomes, exclude={"context.traits.bot": True})
        ok(http.put(f"/v1/streams/{twin}-{number}", json=spec))
        settled(server, f"{twin}-{number}")
    for start in range(0, len(events), 500):
        ok(http.post(f"/v1/sources/{twin}/events", json=events[start : start + 500]))
    for number, result in enumerate(rebuilt):
        assert estimates(closed(server, f"{twin}-{number}")) == estimates(result)
    say("the same as streams fed live")
    return user, [device for device, login in logins.items() if login == user]
