"""The dashboard in a browser, against real servers."""

import csv
import re
import subprocess

from playwright.sync_api import expect

from tests.dashboard.browser import cut_labels, serious_violations
from tests.dashboard.steps import (
    SPEC,
    as_csv,
    create,
    describe_test,
    drop,
    events,
    expect_charted,
    open_stream,
    post,
    press,
    settled,
)

PICTURE = "document.querySelector('.plot canvas').toDataURL()"


def test_keys_are_asked_for_where_they_are_needed_and_the_page_recovers_from_a_restart(
    page, start_server, name
):
    key, read_key = "a-key-for-this-test-only", "a-key-that-only-reads"
    server = start_server(api_key=key, read_keys=[read_key], no_worker=True)
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))

    def give(one):
        page.get_by_label("API key").fill(one)
        page.keyboard.press("Enter")

    page.goto(f"{server.url}/#/new")
    give("wrong")
    expect(page.locator("main")).to_contain_text("That key was refused")
    assert serious_violations(page) == []
    give(read_key)
    drop(page, {f"{name}.csv": as_csv(events(50))})
    expect(page.locator("form > .error").first).to_contain_text("Your key is not allowed to do this.")
    give(key)
    describe_test(page)
    press(page, "Check the file")
    press(page, "Create and send")
    expect(page.locator(".outcome")).to_contain_text("50 events accepted")

    server.kill()
    expect(page.locator("#connection")).to_have_text("Disconnected")
    press(page, "Export CSV")
    expect(page.locator("main > .error")).to_contain_text("could not be reached")
    server.start()
    post(server, name, events(5, seed=1))
    expect(page.locator(".stats dd").first).to_have_text("55")
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#banner")).to_be_empty()
    expect(page.locator("main > .error")).to_be_hidden()
    assert key not in page.content() + "".join(addresses)

    press(page, "Key")
    give(read_key)
    page.get_by_text("Spec and settings").click()
    page.once("dialog", lambda dialog: dialog.accept())
    press(page, "Delete this stream")
    expect(page.locator(".deleting .error")).to_contain_text("Your key is not allowed to do this.")
    expect(page.locator(".deleting .error")).to_be_in_viewport()


def test_a_frozen_server_is_not_called_live(page, site, name):
    page.clock.install()
    open_stream(page, site, name)
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator(".headline")).to_be_visible()
    site.serving.pause()
    try:
        page.wait_for_timeout(300)  # for answers that are on their way
        page.clock.run_for(7_000)
        assert page.locator("#connection").inner_text() == "No answer"
    finally:
        site.serving.resume()
    expect(page.locator("#connection")).to_have_text("Live")


def test_an_unreliable_result_says_what_to_do_and_gives_no_verdict(page, site, name):
    open_stream(page, site, name, rows=events(2_000, share=0.8))
    result = settled(site, name)
    [advice] = [problem["message"] for problem in result["problems"] if problem["serious"]]
    expect(page.locator(".headline")).to_have_text("Do not act on these numbers.")
    expect(page.locator(".faults")).to_contain_text(advice)
    expect(page.locator(".panels")).to_contain_text("Mismatch")
    expect(page).to_have_title(re.compile("^Unreliable"))
    assert serious_violations(page) == []


def test_an_export_has_the_pages_ratio_and_its_warning(page, site, name):
    create(site, name, SPEC | {"model": "relative_risk"}, events(2_000, share=0.8))
    settled(site, name)
    page.goto(f"{site.url}/#/streams/{name}")
    shown = page.locator(".effects .value").inner_text()
    with page.expect_download() as download:
        press(page, "Export CSV")
    *_, last = csv.DictReader(download.value.path().read_text().splitlines())
    assert shown == f"×{float(last['ratio']):.3f}"
    assert float(last["ratio_lower"]) < 6.87 / 5.87 < float(last["ratio_upper"])
    assert (last["scale"], last["status"]) == ("log", "unreliable")
    assert last["warning"] == "Do not act on these numbers: sample_ratio_mismatch"


def test_a_roll_back_leads_with_the_crossed_guardrail_though_the_goal_improved(page, site, name):
    outcomes = ["revenue", {"name": "age", "role": "guardrail", "direction": "down"}]
    rows = [row | {"age": row["age"] + 20 * (row["variant"] == "B")} for row in events(1_000)]
    open_stream(page, site, name, SPEC | {"outcomes": outcomes}, rows)
    expect(page.locator(".headline")).to_contain_text("Roll back")
    expect(page.locator(".figure.bad")).to_contain_text("B on age")
    expect(page.locator(".effects .crossed")).to_have_count(1)


def test_a_ramp_shows_each_step_and_the_split_in_force(page, site, name):
    create(site, name, SPEC | {"allocation": {"A": 0.9, "B": 0.1}}, events(400, share=0.1))
    for share in (0.25, 0.5):
        site.http.patch(
            f"/v1/streams/{name}", json={"allocation": {"A": 1 - share, "B": share}}
        ).raise_for_status()
        post(site, name, events(400, share=share, seed=int(100 * share)))
    page.goto(f"{site.url}/#/streams/{name}")
    steps = [
        "A 90%, B 10%at the start",
        "A 75%, B 25%from observation 400 on",
        "A 50%, B 50%from observation 800 on",
    ]
    expect(page.locator(".ramp li")).to_contain_text(steps)
    expect(page.locator(".stats")).to_contain_text("Split nowA 50%, B 50%")
    expect(page.locator(".panel").first.locator("thead")).to_have_text("ArmCountShareExpected")


def test_a_stream_of_units_explains_its_open_windows(page, site, name):
    rows = [row | {"user": k, "time": 1.7e9 + k} for k, row in enumerate(events(20))]
    open_stream(page, site, name, SPEC | {"unit": "user", "time": "time", "window": 3_600}, rows)
    expect(page.locator(".words")).to_contain_text("once its window has closed. Still open: 20.")


def test_a_tab_out_of_sight_gives_up_its_connection_and_catches_up_on_return(page, site, name):
    turn = """(hidden) => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange", { bubbles: true }));
    }"""
    with page.expect_response("**/live"):
        open_stream(page, site, name, rows=events(500))
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/live")):
        page.evaluate(turn, True)
    post(site, name, events(500, seed=1))
    with page.expect_response("**/live"):
        page.evaluate(turn, False)
    expect_charted(page, 1_000)


def test_the_theme_is_switched_with_its_charts_and_remembered(page, site, name):
    open_stream(page, site, name, rows=events(500))
    settled(site, name)
    expect_charted(page, 500)
    light = page.evaluate(PICTURE)
    page.get_by_role("button", name="Switch between light and dark").click()
    assert page.evaluate(PICTURE) != light
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    expect_charted(page, 500)
    assert serious_violations(page) == []


def test_the_list_leads_with_what_needs_attention_and_keeps_its_filter(page, site, name):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    for suffix in ("a-idle", "b-good", "c-broken"):
        create(site, f"{name}-{suffix}")
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto(site.url)
    page.get_by_label("Filter streams").fill(name)
    rows = page.locator(".streams tbody tr")
    expect(rows).to_contain_text(["No events yet"] * 3)
    post(site, f"{name}-b-good", events(600))
    post(site, f"{name}-c-broken", events(600, share=0.8))
    expected = ["c-broken.*Unreliable.*where 300 were planned", "b-good.*Ship B.*B on revenue.*600", "a-idle"]
    expect(rows).to_contain_text([re.compile(pattern) for pattern in expected])
    assert {address for address in addresses if "/v1/" in address} == {f"{site.url}/v1/streams"}
    assert (cut_labels(page), serious_violations(page)) == ([], [])

    rows.nth(1).get_by_role("link").press("Enter")
    expect_charted(page, 600)
    assert cut_labels(page) == []
    page.go_back()
    expect(page.get_by_label("Filter streams")).to_have_value(name)
    expect(rows).to_have_count(3)
    page.go_forward()
    expect_charted(page, 600)
    site.http.delete(f"/v1/streams/{name}-b-good").raise_for_status()
    expect(page.get_by_role("heading", level=1)).to_have_text("No such stream")


def test_many_outcomes_are_charted_one_at_a_time_and_the_keyboard_keeps_its_place(page, site, name):
    outcomes = [{"name": f"outcome & {k}", "column": "revenue"} for k in range(7)]
    open_stream(page, site, name, SPEC | {"outcomes": outcomes}, events(500))
    expect_charted(page, 500)
    menu = page.get_by_label("Outcome", exact=True)
    menu.focus()
    with page.expect_response(re.compile(r"history\?outcome=outcome\+%26\+1")):
        page.keyboard.press("ArrowDown")
    post(site, name, events(500, seed=1))
    expect_charted(page, 1_000)
    expect(menu).to_be_focused()
    expect(page.locator(".chart .title")).to_have_text(["B on outcome & 1"])
    page.locator(".plot").press("End")
    expect(page.locator(".chart .title")).to_have_text("At 1,000 observations")


def test_labels_stay_text_in_the_page_the_command_and_the_export(page, site, name, tmp_path):
    arm, outcome = "<img src=x onerror=alert(1)>", "=1+1 it's $(touch ran) <b>"
    spec = SPEC | {"outcomes": [outcome], "allocation": {"A": 0.5, arm: 0.5}}
    rows = [
        {"variant": arm if row["variant"] == "B" else "A", outcome: row["revenue"]} for row in events(500)
    ]
    open_stream(page, site, name, spec, rows)
    expect(page.locator(".chart .title")).to_have_text(f"{arm} on {outcome}")
    expect(page.locator(".headline")).to_contain_text(arm)
    assert page.locator("main img, main b").count() == 0

    subprocess.run(["sh", "-c", page.get_by_label("One event").inner_text()], cwd=tmp_path, check=True)
    expect_charted(page, 501)
    assert not (tmp_path / "ran").exists()

    with page.expect_download() as download:
        page.get_by_role("button", name="Export CSV").click()
    cells = {cell for row in csv.reader(download.value.path().read_text().splitlines()) for cell in row}
    assert any(outcome in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)

    page.get_by_role("link", name="Streams").click()
    expect(page.get_by_role("row").filter(has_text=name)).to_contain_text(f"{arm} on {outcome}")
    assert page.locator("main img, main b").count() == 0


def test_the_files_are_served_under_a_strict_policy_and_revalidated(site):
    response = site.http.get("/static/pages/main.js")
    assert response.headers["Content-Type"].startswith("text/javascript")
    assert "default-src 'none'; script-src 'self';" in site.http.get("/").headers["Content-Security-Policy"]
    unchanged = site.http.get("/static/pages/main.js", headers={"If-None-Match": response.headers["ETag"]})
    assert unchanged.status_code == 304
    assert site.http.get("/static/..%2Freport.py").status_code == 404
