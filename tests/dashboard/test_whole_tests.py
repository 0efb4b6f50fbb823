"""Tests run from start to end in a browser, with no call to the API."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import cut_labels, serious_violations
from tests.dashboard.firefox import find_firefox, firefox
from tests.dashboard.steps import as_csv, describe_test, drop, outcome, pick, press, product_events, visits


def send(page, file_name, rows):
    drop(page, {file_name: as_csv(rows)})
    expect(page.locator(".outcome").last).to_contain_text(re.compile(f"Sent{file_name}"))


def test_a_test_of_raw_events_runs_to_its_end_while_the_proxy_moves(page, site, name, tmp_path):
    page.goto(site.url)
    page.get_by_role("link", name="New stream").click()
    drop(page, {f"{name}.csv": as_csv(visits(600, day=0))})
    describe_test(page, "revenue, delay")
    page.get_by_label("Window").fill("2h")
    outcome(page, "delay").get_by_label("Which way is better").select_option("down")
    outcome(page, "delay").get_by_label("Role").select_option("guardrail")
    outcome(page, "delay").get_by_label("Margin").fill("1%")
    press(page, "Check the file")
    press(page, "Create and send")
    expect(page.locator(".headline")).to_have_text("Roll back B.")
    expect(page.locator(".figure.bad")).to_contain_text("B on delay")
    expect(page.locator(".early")).to_contain_text("no reason to ship")

    site.move()
    press(page, "Stop B")
    press(page, "Save")
    expect(page.locator(".stats")).to_contain_text("A 50%, B 0%, C 50%")
    send(page, "later.csv", visits(400, day=1.1, arms="AC", first=600, seed=1))
    expect(page.locator(".words")).to_contain_text("harm to delay is not ruled out")
    expect(page.locator(".words")).to_contain_text("B crossed the guardrail on delay, and has been stopped.")
    expect(page.locator(".figure")).to_contain_text("C on revenue")
    expect(page.locator(".effects").first).to_contain_text("guardrail crossed · stopped")

    site.move()
    press(page, "Edit roles and margins")
    outcome(page, "delay").get_by_label("Margin").fill("25%")
    press(page, "Save")
    expect(page.locator(".headline")).to_have_text("Ship C.")
    press(page, "Close the test")
    press(page, "Close for good")
    expect(page.locator(".words")).to_contain_text("Closed")
    expect(page.get_by_role("button", name="Change the split")).to_have_count(0)
    assert serious_violations(page) == []
    with page.expect_download() as download:
        press(page, "Download report")
    download.value.save_as(tmp_path / "report.html")

    press(page, "Archive")
    expect(page.locator(".page-head")).to_contain_text("Archived")
    page.get_by_role("link", name="Streams").click()
    expect(page.get_by_role("group", name="Which streams")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text=name)).to_have_count(0)
    press(page, "Archived")
    expect(page.get_by_role("row").filter(has_text=name)).to_contain_text(
        re.compile("closed.*Ship.*C on revenue")
    )
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".headline")).to_have_text("Ship C.")
    expect(page.locator(".page-head")).to_contain_text(re.compile(r"report of \d+ \w+ 20\d\d"))


def test_the_main_path_works_in_firefox_and_on_sqlite(server, name, tmp_path):
    if not find_firefox():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no firefox on PATH")
    (tmp_path / f"{name}.csv").write_text(as_csv(visits(300, day=0, arms="AC")))
    with firefox(tmp_path) as tab:
        tab.go(server.url)
        tab.click("a", "New stream")
        tab.choose_file(tmp_path / f"{name}.csv")
        for field, chip in {"treatment": "variant", "control": "A", "outcomes": "revenue"}.items():
            tab.click(f"[data-field={field}] button", chip)
        tab.click("label", "At random")
        tab.type("[name=window]", "20m")
        tab.type("[name=direction]", "H")
        tab.click("button", "Check the file")
        tab.find(".review", "900 rows make 300 users")
        tab.click("button", "Create and send")
        tab.find(".headline", "Ship C.")
        tab.find(".plot canvas")
        tab.click("button", "Close the test")
        tab.click("button", "Close for good")
        tab.find(".words", "Closed")
        tab.find(".stats", "Units300")
        tab.click("nav a", "Streams")
        tab.find("tr", name)


def test_a_source_is_set_up_and_feeds_a_test_that_gains_a_metric(page, site, name):
    page.goto(site.url)
    page.get_by_role("link", name="Sources").click()
    page.get_by_role("link", name="New source").click()
    page.get_by_label("Name", exact=True).fill(name)
    assert serious_violations(page) == []
    press(page, "Create source")
    drop(page, {"events.ndjson": product_events()})
    expect(page.locator(".outcome")).to_contain_text(
        re.compile(r"1 of its [\d,]+ events did not count: no id")
    )
    drop(page, {"events (1).ndjson": product_events()})
    expect(page.locator(".outcome").last).to_contain_text("Already sent")
    expect(page.locator("main")).to_contain_text(re.compile("Experiment Viewed400.*No id: 1"))

    press(page, "Add a metric")
    page.get_by_label("Name", exact=True).fill("revenue")
    pick(page, event="Order Completed", value="properties.total")
    page.get_by_label("Which way is better").select_option("up")
    assert serious_violations(page) == []
    press(page, "Add")
    expect(page.locator("main")).to_contain_text("Total of properties.total in Order Completed")
    page.set_viewport_size({"width": 390, "height": 800})
    assert (serious_violations(page), cut_labels(page)) == ([], [])

    page.get_by_role("link", name="Analyse checkout").click()
    page.get_by_label("Name", exact=True).fill(name)
    pick(page, control="old", outcomes="revenue")
    page.get_by_label(re.compile("^At random")).check()
    page.get_by_label("Window").fill("1h")
    expect(page.locator(".review")).to_contain_text(re.compile(r"Exposures.*old\d{3}.*No id"))
    press(page, "Create stream")
    expect(page.locator(".headline")).to_have_text("Ship new.")

    site.move()
    press(page, "Add a metric")
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("refunds")
    page.get_by_label("What to measure").select_option("count")
    pick(page, event="Refund")
    page.get_by_label("Which way is better").select_option("down")
    press(page, "Add")
    expect(page.locator(".effects").first).to_contain_text("refundssecondary · lower is better")
    press(page, "Edit roles and margins")
    outcome(page, "refunds").get_by_label("Role").select_option("guardrail")
    press(page, "Save")
    expect(page.locator(".effects").first).to_contain_text("refundsguardrail")
    page.get_by_role("link", name="Sources").click()
    expect(page.locator(".source").filter(has_text=name)).to_contain_text("1 experiment · 2 metrics")
    assert serious_violations(page) == []


def test_a_source_with_its_own_names_is_mended_and_gets_its_first_metric_in_the_form(page, site, name):
    site.http.put(f"/v1/sources/{name}", json={}).raise_for_status()
    page.goto(f"{site.url}/#/sources/{name}")
    drop(page, {"log.csv": as_csv([row | {"did": "visit", "test": name} for row in visits(200, 0, "AC")])})
    expect(page.locator(".summary")).to_contain_text("No id")
    expect(page.locator(".badge.good")).to_have_count(0)
    press(page, "Edit its fields")
    answers = {"User ids": "user_id", "Time": "seen", "Event name": "did", "The exposure event": "visit"}
    for label, text in (answers | {"Its experiment": "test", "Its arm": "variant"}).items():
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Save")

    page.get_by_role("link", name=f"Analyse {name}").click()
    expect(page.locator("[data-field=covariates] button")).to_have_text(["delay", "revenue"])
    press(page, "Define a metric")
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("spend")
    pick(page, event="visit", value="revenue")
    page.get_by_label("Which way is better").select_option("up")
    press(page, "Add")
    expect(outcome(page, "spend").get_by_label("Which way is better")).to_have_value("up")
    pick(page, control="A")
    page.get_by_label(re.compile("^At random")).check()
    page.get_by_label("Window").fill("1h")
    press(page, "Create stream")
    expect(page.locator(".headline")).to_have_text("Ship C.")
