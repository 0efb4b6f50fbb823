"""Creating a stream through the form."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import serious_violations
from tests.dashboard.site import BODY_LIMIT
from tests.dashboard.steps import (
    SPEC,
    as_csv,
    create,
    describe_test,
    drop,
    events,
    expect_charted,
    outcome,
    pick,
    post,
    press,
    settled,
    visits,
)

PICTURE = "document.querySelector('.plot canvas').toDataURL()"


def test_a_stream_is_created_from_a_file_and_its_chart_moves_with_new_events(page, site, name):
    requests, rows = [], events(1_000)
    page.on("request", lambda request: requests.append(request))
    page.goto(site.url)
    page.get_by_role("link", name="New stream").click()
    drop(page, {f"{name}.csv": "Exported in March\n\n" + as_csv(rows).replace(",", ";")})
    expect(page.locator("[data-field=treatment] .chips button")).to_have_text(list(rows[0]))
    describe_test(page)
    pick(page, covariates="age, country")
    press(page, "Check the file")
    treated = sum(row["variant"] == "B" for row in rows)
    expect(page.locator(".review")).to_contain_text(
        re.compile(f"1,000 observations.*B{treated}.*No problems found")
    )
    assert site.http.get(f"/v1/streams/{name}").status_code == 404
    assert serious_violations(page) == []
    press(page, "Create and send")

    expect(page.locator(".outcome")).to_contain_text("1,000 events accepted")
    expect_charted(page, 1_000)
    expect(page.locator(".headline")).to_contain_text("Ship B")
    spec = site.http.get(f"/v1/streams/{name}").json()["spec"]
    assert (spec["allocation"], spec["categorical"]) == (SPEC["allocation"], ["country"])

    before = page.evaluate(PICTURE)
    post(site, name, events(1_000, effect=3, seed=1))
    expect_charted(page, 2_000)
    assert page.evaluate(PICTURE) != before
    assert all(request.url.startswith(site.url) for request in requests)


def test_a_log_with_several_rows_a_user_gives_one_observation_a_user(page, site, name):
    page.goto(f"{site.url}/#/new")
    drop(page, {f"{name}.csv": as_csv(visits(300, day=0, arms="AC"))})
    describe_test(page)
    expect(page.get_by_label("User", exact=True)).to_have_value("user_id")
    page.get_by_label("User", exact=True).clear()
    press(page, "Check the file")
    expect(page.locator(".review")).to_contain_text("'user_id' has 300 values in 900 rows")
    expect(page.locator("button.primary")).to_have_text("Create and send anyway")

    pick(page, unit="user_id")
    page.get_by_label("Window").fill("20m")
    press(page, "Check the file")
    expect(page.locator(".review")).to_contain_text("900 rows make 300 users")
    page.get_by_label("These are all the events").check()
    press(page, "Create and send")
    expect(page.locator(".words")).to_contain_text(re.compile("Closed.*Ship C"))
    assert settled(site, name)["n"] == 300


def test_exposures_and_outcomes_in_separate_files_are_merged_by_time(page, site, name):
    def in_two_files(log):
        parts = {"orders": (log, "revenue"), "users": (log[::3], "variant")}
        return {
            f"{title}.csv": as_csv([{key: row[key] for key in ("user_id", "seen", own)} for row in rows])
            for title, (rows, own) in parts.items()
        }

    log = visits(300, day=0, arms="AC")
    page.goto(f"{site.url}/#/new")
    drop(page, in_two_files(log))
    describe_test(page)
    page.get_by_label("Name", exact=True).fill(name)
    page.get_by_label("Window").fill("1h")
    press(page, "Check the files")
    expect(page.locator(".review")).to_contain_text("1,200 rows make 300 users")
    press(page, "Create and send")
    expect(page.locator(".outcome")).to_contain_text("1,200 events accepted")
    drop(page, in_two_files(log + visits(100, day=1, arms="AC", first=300, seed=1)))  # the next day's export
    expect(page.locator(".outcome")).to_contain_text(
        "400 events accepted. The stream already had its other 1,200"
    )
    result = settled(site, name)
    assert (result["counts"]["late_outcomes"], result["effects"][0]["estimate"]) == (
        0,
        pytest.approx(3, abs=0.5),
    )


def test_which_way_is_better_must_be_said(page, site, name):
    rng = np.random.default_rng(0)
    rows = [{"variant": arm, "churned": int(rng.random() < 0.2 + 0.2 * (arm == "B"))} for arm in "AB" * 600]
    page.goto(f"{site.url}/#/new")
    drop(page, {f"{name}.csv": as_csv(rows)})
    describe_test(page, "churned", direction=None)
    press(page, "Check the file")
    question = outcome(page, "churned").get_by_label("Which way is better")
    expect(question).to_be_focused()
    page.get_by_label("Model").select_option("uplift")
    expect(question).to_be_visible()
    page.get_by_label("Model").select_option("ate")
    question.select_option(label="Lower is better")
    press(page, "Check the file")
    press(page, "Create and send")
    expect(page.locator(".headline")).to_have_text("Roll back B.")


def test_a_refusal_keeps_the_form_and_a_taken_name_is_never_added_to(page, site, name):
    outcomes = [{"name": "price, net", "direction": "down"}]
    create(site, name, SPEC | {"outcomes": outcomes, "allocation": {"A": 0.9, "B": 0.1}})
    page.goto(f"{site.url}/#/new")
    page.get_by_label(re.compile("^At random")).check()
    typed = {
        "Outcomes": '"price, net"',
        "Treatment": "variant",
        "Arms": "A, B",
        "Control": "A",
        "A": "90",
        "B": "20",
    }
    for label, text in typed.items():
        page.get_by_label(label, exact=True).fill(text)
    page.get_by_label("Which way is better").select_option("down")

    def refusal(tried):
        page.get_by_label("Name", exact=True).fill(tried)
        page.keyboard.press("Enter")
        return expect(page.locator("form > .error").last)

    refusal("  ").to_have_text("Give it a name.")
    refusal("A/B test").to_contain_text("Try “A-B-test”.")
    refusal(name).to_contain_text("The shares add up to 110%")
    page.get_by_label("B", exact=True).clear()
    refusal(name).to_contain_text("That name is taken")  # with the very same spec
    page.get_by_label("A", exact=True).fill("80")
    refusal(f"{name}-2").to_have_count(0)
    expect(page.locator(".headline")).to_have_text("Waiting for the first events.")
    spec = site.http.get(f"/v1/streams/{name}-2").json()["spec"]
    assert (spec["allocation"], spec["outcomes"][0]["name"]) == ({"A": 0.8, "B": 0.2}, "price, net")

    page.get_by_text("Spec and settings").click()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete this stream")
    expect(page.get_by_role("heading", level=1)).to_have_text("Streams")
    assert site.http.get(f"/v1/streams/{name}-2").status_code == 404

    page.get_by_role("link", name="New stream").click()
    drop(page, {"large.csv": "x" * (BODY_LIMIT + 1)})
    expect(page.locator("form > .error").first).to_contain_text("orthostream send 'large.csv'")
    drop(page, {f"{name}.csv": as_csv(events(100))})
    describe_test(page)
    press(page, "Check the file")
    expect(page.locator("form > .error").last).to_contain_text("That name is taken")
