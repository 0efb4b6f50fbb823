"""What the browser tests do over and over, and the events that they do it with."""

import csv
import io
import json
import re

import numpy as np
from playwright.sync_api import expect

SPEC = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
DAY, MARCH = 86_400, 1_740_787_200


def events(n, effect=1.0, share=0.5, seed=0):
    rng = np.random.default_rng(seed)
    treated, age = rng.random(n) < share, rng.integers(18, 70, n)
    revenue = 5 + effect * treated + age / 50 + rng.normal(size=n)
    return [
        {
            "variant": "AB"[int(d)],
            "age": int(years),
            "country": ["DE", "FR"][years % 2],
            "revenue": round(y, 3),
        }
        for d, years, y in zip(treated, age, revenue, strict=True)
    ]


def visits(users, day, arms="ABC", first=0, seed=0):
    """A day's log with three rows a user. B and C raise revenue, and B makes pages slow."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        arm, start = rng.choice(list(arms)), MARCH + DAY * (day + user / users)
        for visit in range(3):
            revenue, delay = rng.normal([5 + (arm != "A"), 2 + (arm == "B")])
            moment = np.datetime64(int(start + 600 * visit), "s")
            row = {"user_id": f"u{first + user}", "seen": f"{moment}Z", "variant": arm}
            rows.append(row | {"revenue": round(revenue, 2), "delay": round(delay, 2)})
    return rows


def product_events(users=400):
    rng, lines = np.random.default_rng(0), [{"event": "Order Completed"}]
    for user in range(users):
        arm, time = rng.choice(["old", "new"]), MARCH + 200 * user
        exposure = {"experiment_id": "checkout", "variation_id": arm}
        order = {"total": round(rng.normal(20 + 3 * (arm == "new"), 2), 2)}
        happened = [("Experiment Viewed", exposure), ("Order Completed", order)]
        happened += [("Refund", {})] * rng.poisson(1)
        for step, (event, properties) in enumerate(happened):
            lines.append(
                {"userId": f"u{user}", "event": event, "timestamp": time + step, "properties": properties}
            )
    return "\n".join(map(json.dumps, lines))


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def post(server, name, rows):
    server.http.post(f"/v1/streams/{name}/events", json=rows).raise_for_status()


def settled(server, name):
    return server.http.get(f"/v1/streams/{name}/estimate?wait=120").raise_for_status().json()


def create(server, name, spec=SPEC, rows=()):
    server.http.put(f"/v1/streams/{name}", json=spec).raise_for_status()
    if rows:
        post(server, name, rows)


def open_stream(page, server, name, spec=SPEC, rows=()):
    create(server, name, spec, rows)
    page.goto(f"{server.url}/#/streams/{name}")


def drop(page, files):
    """`files` has each one's text by its name."""
    page.locator(".drop").wait_for()
    page.evaluate(
        """(files) => {
            const dataTransfer = new DataTransfer();
            for (const [name, text] of files) dataTransfer.items.add(new File([text], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        list(files.items()),
    )


def press(scope, label):
    scope.get_by_role("button", name=label, exact=True).click()


def pick(page, **chips):
    for field, names in chips.items():
        for name in names.split(", "):
            press(page.locator(f"[data-field={field}]"), name)


def outcome(page, name):
    return page.get_by_role("group", name=name, exact=True)


def describe_test(page, outcomes="revenue", direction="up"):
    """Fills in the form for a file of `events`."""
    pick(page, treatment="variant", control="A", outcomes=outcomes)
    page.get_by_label(re.compile("^At random")).check()
    for name in outcomes.split(", ") if direction else ():
        outcome(page, name).get_by_label("Which way is better").select_option(direction)


def expect_charted(page, n):
    expect(page.locator(".plot").first).to_have_attribute("aria-label", re.compile(f"up to {n:,} obs"))
