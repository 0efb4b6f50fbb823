"""The dashboard in a browser, against real servers."""

import csv
import io
import json
import re
import subprocess
import uuid

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import fits_the_screen

SPEC = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
PICTURE = "document.querySelector('.plot canvas').toDataURL()"


@pytest.fixture
def name():
    return f"page-{uuid.uuid4().hex[:8]}"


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


def as_csv(rows):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0])
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def post(server, name, rows):
    server.http.post(f"/v1/streams/{name}/events", json=rows).raise_for_status()


def open_stream(page, server, name, spec=SPEC, rows=()):
    server.http.put(f"/v1/streams/{name}", json=spec).raise_for_status()
    if rows:
        post(server, name, rows)
    page.goto(f"{server.url}/#/streams/{name}")


def drop(page, file_name, text):
    page.locator(".drop").wait_for()
    page.evaluate(
        """([name, text]) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([text], name));
            document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
        }""",
        [file_name, text],
    )


def expect_charted(page, n):
    expect(page.locator(".plot").first).to_have_attribute("aria-label", re.compile(f"up to {n:,} obs"))


def test_a_stream_is_created_from_a_file_and_its_chart_moves_with_new_events(page, server, name):
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(server.url)
    page.get_by_role("link", name="New stream").click()
    drop(page, f"{name}.csv", as_csv(events(1_000)))
    page.locator("[data-field=outcomes]").get_by_role("button", name="revenue").click()
    page.get_by_label("Treatment").fill("variant")
    page.get_by_label("Covariates", exact=True).fill("age, country")
    page.get_by_label(re.compile("^At random")).check()
    page.get_by_role("button", name="Create and send").click()
    expect(page.locator("form .error")).to_contain_text("'A', 'B'")  # the control is never guessed
    page.get_by_label("Control").fill("A")
    page.get_by_label("Control").press("Enter")

    expect(page.locator(".outcome")).to_contain_text("1,000 events accepted")
    expect_charted(page, 1_000)
    expect(page.locator(".headline")).to_contain_text("Ship B")
    spec = server.http.get(f"/v1/streams/{name}").json()["spec"]
    assert (spec["allocation"], spec["categorical"]) == (SPEC["allocation"], ["country"])

    before = page.evaluate(PICTURE)
    post(server, name, events(1_000, effect=3, seed=1))
    expect_charted(page, 2_000)
    assert page.evaluate(PICTURE) != before
    assert all(request.url.startswith(server.url) for request in requests)


def test_a_bad_file_is_refused_and_a_good_one_counts_once(page, server, name):
    open_stream(page, server, name)
    expect(page.locator(".headline")).to_have_text("Waiting for the first events.")
    drop(page, "bad.csv", "variant,revenue\nA,1\nB,lots\n")
    expect(page.locator(".outcome")).to_contain_text("row 2, column 'revenue'")

    # The first answer is lost on its way back, after the server has taken the events.
    page.route("**/files?*", lambda route: (route.fetch(), route.abort()), times=1)
    file = {"name": "few.json", "mimeType": "", "buffer": json.dumps(events(10)).encode()}
    page.locator("input[type=file]").set_input_files(file)
    expect(page.locator(".outcome")).to_contain_text("the stream has its 10 rows")
    expect(page.locator(".headline")).to_have_text("Too early to say.")
    page.locator("input[type=file]").set_input_files(file)
    expect(page.locator(".outcome")).to_contain_text("Already sent")
    result = server.http.get(f"/v1/streams/{name}/estimate").json()
    assert result["n"] + result["pending"] == 10


def test_a_grown_file_adds_its_new_rows_and_an_edited_one_asks_which_they_are(page, server, name):
    open_stream(page, server, name)
    rows, outcome = events(90), page.locator(".outcome")
    drop(page, "orders.csv", as_csv(rows[:50]))
    expect(outcome).to_contain_text("50 events accepted")
    drop(page, "orders.json", json.dumps(rows[:70]))
    expect(outcome).to_contain_text("20 events accepted")
    rows[60]["revenue"] = 0
    drop(page, "orders (1).json", json.dumps(rows))
    expect(outcome).to_contain_text("edited")
    expect(page.get_by_label("First new row")).to_have_value("71")
    outcome.get_by_role("button", name="Send").click()
    expect(outcome).to_contain_text("20 events accepted")
    result = server.http.get(f"/v1/streams/{name}/estimate").json()
    assert result["n"] + result["pending"] == 90


def test_a_key_is_asked_for_and_the_page_recovers_from_a_restart(page, start_server, name):
    key = "a-key-for-this-test-only"
    server = start_server(api_key=key)
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(server.url)
    for attempt in ("wrong", key):
        page.get_by_label("API key").fill(attempt)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("No streams yet" if attempt == key else "refused")

    open_stream(page, server, name, rows=events(500))
    expect_charted(page, 500)
    server.kill()
    expect(page.locator("#connection")).to_have_text("Disconnected")
    expect_charted(page, 500)
    server.start()
    post(server, name, events(500, seed=1))
    expect_charted(page, 1_000)
    expect(page.locator("#connection")).to_have_text("Live")
    expect(page.locator("#banner")).to_be_empty()
    assert key not in page.content() + "".join(addresses)


def test_an_unreliable_result_says_what_to_do_and_gives_no_verdict(page, server, name):
    open_stream(page, server, name, rows=events(2_000, share=0.8))
    result = server.http.get(f"/v1/streams/{name}/estimate?wait=120").json()
    [advice] = [problem["message"] for problem in result["problems"] if problem["serious"]]
    expect(page.locator(".headline")).to_have_text("Do not act on these numbers.")
    expect(page.locator(".faults")).to_contain_text(advice)
    expect(page.locator(".panels")).to_contain_text("Mismatch")
    expect(page).to_have_title(re.compile("^Unreliable"))


def test_a_roll_back_leads_with_the_crossed_guardrail_though_the_goal_improved(page, server, name):
    outcomes = ["revenue", {"name": "age", "role": "guardrail", "direction": "down"}]
    rows = [row | {"age": row["age"] + 20 * (row["variant"] == "B")} for row in events(1_000)]
    open_stream(page, server, name, SPEC | {"outcomes": outcomes}, rows)
    expect(page.locator(".headline")).to_contain_text("Roll back")
    expect(page.locator(".figure.bad")).to_contain_text("B on age")
    expect(page.locator(".effects .crossed")).to_have_count(1)


def test_the_form_alone_creates_a_stream_and_a_mistake_creates_nothing(page, server, name):
    page.goto(f"{server.url}/#/new")
    page.get_by_label(re.compile("^At random")).check()
    typed = {"Name": name, "Outcomes": '"price, net", clicks', "Treatment": "variant", "Control": "old"}
    for label, text in (typed | {"Planned split": "old 90, new 10"}).items():
        page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("form .error")).to_contain_text("Write the planned split as")
    assert server.http.get(f"/v1/streams/{name}").status_code == 404
    page.get_by_label("Planned split", exact=True).fill("old: 90%, new: 10%")
    page.keyboard.press("Enter")
    expect(page.locator(".headline")).to_have_text("Waiting for the first events.")
    spec = server.http.get(f"/v1/streams/{name}").json()["spec"]
    assert spec["allocation"] == {"old": 0.9, "new": 0.1}
    assert [outcome["name"] for outcome in spec["outcomes"]] == ["price, net", "clicks"]

    page.get_by_text("Spec and settings").click()
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Delete this stream").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Streams")
    assert server.http.get(f"/v1/streams/{name}").status_code == 404


def test_a_stream_of_units_explains_its_open_windows(page, server, name):
    rows = [row | {"user": k, "time": 1.7e9 + k} for k, row in enumerate(events(20))]
    open_stream(page, server, name, SPEC | {"unit": "user", "time": "time", "window": 3_600}, rows)
    expect(page.locator(".words")).to_contain_text("once its window has closed. Still open: 20.")


def test_a_tab_out_of_sight_gives_up_its_connection_and_catches_up_on_return(page, server, name):
    turn = """(hidden) => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange", { bubbles: true }));
    }"""
    with page.expect_response("**/live"):
        open_stream(page, server, name, rows=events(500))
    with page.expect_event("requestfailed", lambda request: request.url.endswith("/live")):
        page.evaluate(turn, True)
    post(server, name, events(500, seed=1))
    with page.expect_response("**/live"):
        page.evaluate(turn, False)
    expect_charted(page, 1_000)


def test_the_theme_is_switched_with_its_charts_and_remembered(page, server, name):
    open_stream(page, server, name, rows=events(500))
    server.http.get(f"/v1/streams/{name}/estimate?wait=120")
    expect_charted(page, 500)
    light = page.evaluate(PICTURE)
    page.get_by_role("button", name="Switch between light and dark").click()
    assert page.evaluate(PICTURE) != light
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_the_list_follows_every_stream_without_a_connection_to_any(page, server, name):
    addresses = []
    page.on("request", lambda request: addresses.append(request.url))
    server.http.put(f"/v1/streams/{name}", json=SPEC).raise_for_status()
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    row = page.get_by_role("row").filter(has_text=name)
    expect(row).to_contain_text("No events yet")
    post(server, name, events(600))
    expect(row).to_contain_text(re.compile("Ship.*B on revenue.*600"))
    assert {address for address in addresses if "/v1/" in address} == {f"{server.url}/v1/streams"}
    assert fits_the_screen(page)

    row.get_by_role("link").press("Enter")
    expect_charted(page, 600)
    assert fits_the_screen(page)
    server.http.delete(f"/v1/streams/{name}").raise_for_status()
    expect(page.get_by_role("heading", level=1)).to_have_text("No such stream")


def test_many_outcomes_are_charted_one_at_a_time_and_the_keyboard_keeps_its_place(page, server, name):
    outcomes = [{"name": f"outcome & {k}", "column": "revenue"} for k in range(7)]
    open_stream(page, server, name, SPEC | {"outcomes": outcomes}, events(500))
    expect_charted(page, 500)
    server.http.patch(f"/v1/streams/{name}", json={"allocation": {"A": 0.2, "B": 0.8}}).raise_for_status()
    menu = page.get_by_label("Outcome", exact=True)
    menu.focus()
    with page.expect_response(re.compile(r"history\?outcome=outcome\+%26\+1")):
        page.keyboard.press("ArrowDown")
    post(server, name, events(500, share=0.8, seed=1))
    expect_charted(page, 1_000)
    expect(menu).to_be_focused()
    expect(page.locator(".chart .title")).to_have_text(["B on outcome & 1"])
    expect(page.locator(".legend")).to_contain_text("New split: from 500 on, A 20%, B 80%")
    page.locator(".plot").press("End")
    expect(page.locator(".chart .title")).to_have_text("At 1,000 observations")


def test_labels_stay_text_in_the_page_the_command_and_the_export(page, server, name, tmp_path):
    arm, outcome = "<img src=x onerror=alert(1)>", "=1+1 it's $(touch ran) <b>"
    spec = SPEC | {"outcomes": [outcome], "allocation": {"A": 0.5, arm: 0.5}}
    rows = [
        {"variant": arm if row["variant"] == "B" else "A", outcome: row["revenue"]} for row in events(500)
    ]
    open_stream(page, server, name, spec, rows)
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


def test_the_files_are_served_under_a_strict_policy_and_revalidated(server):
    response = server.http.get("/static/pages/main.js")
    assert response.headers["Content-Type"].startswith("text/javascript")
    assert "default-src 'none'; script-src 'self';" in server.http.get("/").headers["Content-Security-Policy"]
    unchanged = server.http.get("/static/pages/main.js", headers={"If-None-Match": response.headers["ETag"]})
    assert unchanged.status_code == 304
    assert server.http.get("/static/..%2Freport.py").status_code == 404
