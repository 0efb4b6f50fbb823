"""The rarer states of a stream: being rebuilt, waiting for a worker, and damaged."""

import re
import sqlite3
from contextlib import closing

from playwright.sync_api import expect

from tests.dashboard.browser import serious_violations
from tests.dashboard.steps import MARCH, SPEC, create, events, open_stream, press, product_events, settled

TEST = {"experiment": "checkout", "control": "old", "allocation": {"old": 0.5, "new": 0.5}, "window": "1h"}
METRICS = {
    "revenue": {"event": "Order Completed", "value": "properties.total"},
    "refunds": {"event": "Refund"},
}


def test_no_verdict_leads_during_a_rebuild_and_a_damaged_stream_can_be_deleted(page, start_server, tmp_path):
    server = start_server()
    server.http.put("/v1/sources/shop", json={"metrics": METRICS}).raise_for_status()
    server.http.post("/v1/sources/shop/files", content=product_events()).raise_for_status()
    create(server, "changed", TEST | {"source": "shop", "outcomes": ["revenue"]})
    assert settled(server, "changed")["headline"]["text"] == "Ship new."
    create(server, "damaged")
    server.stop()
    with closing(sqlite3.connect(tmp_path / "data" / "orthostream.db")) as store, store:
        its = "(SELECT id FROM streams WHERE name = 'damaged')"
        store.execute(
            f"UPDATE chunks SET data = x'00' WHERE upload IN (SELECT id FROM uploads WHERE stream = {its})"
        )
        store.execute(f"DELETE FROM notes WHERE stream = {its}")

    server = start_server(no_worker=True)  # so that the rebuild never ends
    server.http.patch(
        "/v1/streams/changed", json={"outcomes": ["refunds"], "window": "2h"}
    ).raise_for_status()
    create(server, "late", TEST | {"source": "shop", "outcomes": ["revenue"]})
    page.goto(server.url)
    rows = ["damagedDamaged.*read.[^0]*$", "changed.*Rebuilding–", "late.*Rebuilding"]
    expect(page.locator(".streams tbody tr")).to_contain_text([re.compile(row) for row in rows])
    page.get_by_role("link", name="changed").click()
    expect(page.locator(".headline")).to_have_text("Counting the source's events again.")
    expect(page.locator(".effects").first).to_contain_text("revenuegoal · higher is better · window 1 h")
    expect(page.locator(".panel").last).to_contain_text("Refits")
    expect(page.get_by_text("Keeping up")).to_have_count(0)
    assert "being rebuilt" in server.http.get("/v1/streams/changed/history?format=csv").text
    expect(page.locator(":is(.summary, .figure, .value).good")).to_have_count(0)
    assert serious_violations(page) == []

    page.goto(f"{server.url}/#/streams/damaged")
    expect(page.get_by_role("heading", level=1)).to_have_text("This stream cannot be read")
    assert serious_violations(page) == []
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete this stream")
    expect(page.locator(".streams tbody tr")).to_have_count(2)


def test_an_overdue_refit_is_told_beside_the_result(page, site, name):
    def behind(route):
        route.fulfill(json=route.fetch().json() | {"worker_lag": 45})

    page.route(f"**/v1/streams/{name}", behind)
    open_stream(page, site, name, rows=events(200))
    expect(page.locator(".remarks")).to_contain_text("check that a worker is running")
    page.unroute_all(behavior="ignoreErrors")


def test_a_split_that_is_still_to_come_is_shown_once_it_is_saved(page, site, name):
    create(site, name, SPEC | {"time": "at"}, [row | {"at": MARCH + k} for k, row in enumerate(events(200))])
    settled(site, name)
    page.goto(f"{site.url}/#/streams/{name}")
    press(page, "Change the split")
    for label, text in {"A": "20", "B": "80", "Since (UTC)": "2025-06-20T12:00"}.items():
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Save")
    expect(page.locator(".ramp li").last).to_contain_text(re.compile(r"A\s20%, B\s80%from 2[01] Jun 2025"))
    expect(page.locator(".stats")).to_contain_text("Split nowA 50%, B 50%")
