"""A simulated shop's whole event stream, in Segment's convention, with twelve tests running at once."""

import random
from datetime import UTC, datetime

DAY = 86_400
START = datetime(2025, 3, 1, tzinfo=UTC).timestamp()
WINDOW = 3 * DAY
METRICS = {
    "revenue": {"event": "Order Completed", "value": "properties.total"},
    "orders": {"event": "Order Completed", "aggregate": "count"},
    "basket": {"numerator": "revenue", "denominator": "orders"},
    "checkout": {"steps": ["Cart Viewed", "Order Completed"]},
    "returned": {"event": "Page Loaded", "aggregate": "any", "window": ["1d", "2d"]},
    "slowest": {
        "event": "Page Loaded",
        "where": {"context.device.type": "mobile", "properties.ms": {">": 0}},
        "value": "properties.ms",
        "aggregate": "max",
        "direction": "down",
    },
}
SOURCE = {"metrics": METRICS}
_PAGES = ("/", "/search", "/product/1042", "/product/77", "/help")


def stream_spec(number, source="shop", **more):
    return {
        "source": source,
        "experiment": f"test-{number}",
        "control": "old",
        "allocation": {"old": 0.5, "new": 0.5},
        "window": WINDOW,
        "outcomes": list(METRICS),
    } | more


def events(users, seed=0, tests=12, days=10, visits=4, exposed=0.5, lateness=600, prefix=""):
    """In order of arrival, which is up to `lateness` seconds from the order of their times.

    Visitors browse anonymously on up to two devices, and some log in part of the way through. Each is in
    each test with probability `exposed`, and spends more in the new arm of test 0. A few are bots.
    """
    rng, timed = random.Random(seed), []
    for user in range(users):
        timed += _life(rng, f"{prefix}{user}", tests, days, visits, exposed)
    timed.sort(key=lambda pair: pair[0] + rng.random() * lateness)
    return [event for _, event in timed]


def _life(rng, user, tests, days, visits, exposed):
    arms = {test: rng.choice(("old", "new")) for test in range(tests) if rng.random() < exposed}
    devices = [(f"{rng.getrandbits(128):032x}", rng.choice(("mobile", "desktop"))) for _ in range(2)]
    habit, bot = rng.lognormvariate(3, 0.7), rng.random() < 0.03
    logs_in = START + rng.random() * days * DAY * 1.5
    starts = sorted(START + rng.random() * days * DAY for _ in range(rng.randint(1, 2 * visits - 1)))
    timed, seen = [], set()

    def track(name, **properties):
        nonlocal now
        now = round(now + rng.uniform(1, 40), 3)
        event = {
            "type": "track",
            "event": name,
            "userId": f"user-{user}" if now > logs_in else None,
            "anonymousId": anonymous,
            "messageId": f"{rng.getrandbits(128):032x}",
            "timestamp": datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds"),
            "properties": properties,
            "context": {
                "device": {"type": device},
                "library": {"name": "analytics.js", "version": "4.1.0"},
                "locale": "en-GB",
                "page": {"path": rng.choice(_PAGES), "referrer": "https://example.com/"},
                "traits": {"bot": bot},
            },
            "integrations": {},
        }
        timed.append((now, event))

    for now in starts:  # noqa: B007
        anonymous, device = devices[rng.random() < 0.2]
        for _ in range(rng.randint(1, 3)):
            track("Page Loaded", ms=round(rng.lognormvariate(5, 0.5)))
        for test, arm in arms.items():
            if rng.random() < 1.2 / visits:
                track("Experiment Viewed", experiment_id=f"test-{test}", variation_id=arm)
                seen.add((test, arm))
        for _ in range(rng.randint(0, 3)):
            track("Product Viewed", sku=f"sku-{rng.randint(1, 500)}", price=round(rng.uniform(2, 90), 2))
        if rng.random() < 0.5:
            track("Cart Viewed", items=rng.randint(1, 5))
        if rng.random() < 0.4:
            total = habit * rng.uniform(0.8, 1.2) + 5 * ((0, "new") in seen)
            track("Order Completed", total=round(total, 2), currency="GBP", products=[{"sku": "sku-1"}])
    return timed
