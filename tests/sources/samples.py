"""Small, hand-made event streams."""

from benchmarks import shop
from tests.sources.scenario import ok, settled

SOURCE = {"metrics": {"revenue": shop.METRICS["revenue"]}}


def event(name, at, user=None, device=None, **properties):
    return {"event": name, "timestamp": at, "userId": user, "anonymousId": device, "properties": properties}


def exposure(at, user=None, device=None, arm="new"):
    return event("Experiment Viewed", at, user, device, experiment_id="test-0", variation_id=arm)


def order(at, user=None, device=None, total=1):
    return event("Order Completed", at, user, device, total=total)


def buyers(first, stop):
    """In order of time and with no event ids. User n is exposed, and spends n."""
    pairs = (
        (
            exposure(shop.START + n, f"u{n}", arm=("old", "new")[n % 2]),
            order(shop.START + n, f"u{n}", total=n),
        )
        for n in range(first, stop)
    )
    return [one for pair in pairs for one in pair]


def start_test(server, name, source=SOURCE, **spec):
    """A source, and a stream of the same name that is being fed. Returns their paths."""
    ok(server.http.put(f"/v1/sources/{name}", json=source))
    ok(server.http.put(f"/v1/streams/{name}", json=shop.stream_spec(0, name, outcomes=["revenue"], **spec)))
    settled(server, name)
    return f"/v1/sources/{name}", f"/v1/streams/{name}"


def total_revenue(result):
    """Of a closed stream with two arms of one size, no covariates, and `buyers`."""
    return round(sum(arm["count"] * arm["means"]["revenue"] for arm in result["arms"]), 6)
