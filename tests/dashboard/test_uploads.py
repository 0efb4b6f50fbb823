"""Files dropped on a stream's page, and what the page says became of them."""

import json
import re
import subprocess
import sys

from playwright.sync_api import expect

from tests.dashboard.site import BODY_LIMIT
from tests.dashboard.steps import as_csv, drop, events, open_stream, press, settled
from tests.sources.samples import buyers

FILES = re.compile(r"/files\?")
# The pauses between attempts, though not the longer timers that watch the connection.
SHORT_PAUSES = "{ const set = setTimeout; window.setTimeout = (f, ms) => set(f, ms <= 1500 ? ms / 10 : ms); }"


def received(site, name):
    result = site.http.get(f"/v1/streams/{name}/estimate").json()
    return result["n"] + result["pending"]


def test_each_of_several_files_is_sent_once_and_gets_its_own_answer(page, site, name):
    open_stream(page, site, name)
    blank = [{"variant": arm, "revenue": None} for arm in "AB" * 20]
    drop(page, {"blank.csv": as_csv(blank)})
    expect(page.locator(".outcome .badge.bad")).to_have_text("Nothing counted")
    expect(page.locator(".headline")).to_have_text("Events have come, but none has counted.")
    press(page, "Dismiss")

    rows = events(100)
    some_blank = json.dumps([*events(50, seed=1), {"variant": "A", "revenue": None}])
    drop(page, {"one.csv": as_csv(rows), "bad.csv": "variant,revenue\nA,1\nB,lots\n", "two.json": some_blank})
    expect(page.locator(".outcome .badge")).to_have_text(["Sent", "Refused", "Some skipped"])
    expect(page.locator(".outcome").nth(1)).to_contain_text("row 2, column 'revenue'")
    expect(page.locator(".outcome").nth(2)).to_contain_text(
        "1 of its 51 events did not count: missing outcome (1)"
    )
    drop(page, {"one.csv": as_csv(rows)})
    expect(page.locator(".outcome").last).to_contain_text("Already sent")

    drop(page, {"one.csv": as_csv([rows[0] | {"revenue": 0}, *rows[1:], *events(30, seed=2)])})
    expect(page.get_by_label("First new row")).to_have_value("101")
    press(page, "Send")
    expect(page.locator(".outcome").last).to_contain_text("30 events accepted")
    assert received(site, name) == 180


def test_a_refusal_that_comes_after_the_page_was_left_is_kept(page, site, name):
    held = []
    page.route(FILES, lambda route: held.append(route))
    open_stream(page, site, name)
    with page.expect_request(FILES):
        drop(page, {"bad.csv": "variant,revenue\nB,lots\n"})
    page.get_by_role("link", name="Streams").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Streams")
    held.pop().continue_()
    refusal = re.compile(f"Refused.*bad.csv to {name}: row 1, column 'revenue'")
    expect(page.locator(".outcome")).to_contain_text(refusal)
    page.reload()
    expect(page.locator(".outcome")).to_contain_text(refusal)


def test_a_file_whose_answer_is_lost_is_not_confirmed_and_counts_once(page, site, name):
    def lose_the_answer(route):
        site.http.post(route.request.url.removeprefix(site.url), content=text)
        route.fulfill(status=504, body="<h1>Gateway Timeout</h1>")

    text = as_csv(events(10))
    page.add_init_script(SHORT_PAUSES)
    page.route(FILES, lose_the_answer)
    open_stream(page, site, name)
    drop(page, {"few.csv": text})
    expect(page.locator(".outcome .badge")).to_have_text("Not confirmed")
    page.unroute(FILES)
    press(page, "Send again")
    expect(page.locator(".outcome")).to_contain_text("10 events accepted")
    assert received(site, name) == 10


def test_a_file_past_the_body_limit_is_refused_with_a_command_that_sends_it(page, site, name, tmp_path):
    text = as_csv(events(BODY_LIMIT // 14))
    assert len(text) > BODY_LIMIT
    open_stream(page, site, name)
    drop(page, {"it's large.csv": text})
    expect(page.locator(".outcome")).to_contain_text(
        re.compile("Refused.*over this server's limit of 200 kB")
    )
    assert received(site, name) == 0
    command = page.locator(".outcome > span").last.inner_text().rpartition(": orthostream ")[2]
    (tmp_path / "it's large.csv").write_text(text)
    subprocess.run(
        ["sh", "-c", f"{sys.executable} -m orthostream_server.cli {command}"], cwd=tmp_path, check=True
    )
    assert settled(site, name)["n"] == BODY_LIMIT // 14


def test_a_source_asks_about_events_that_it_may_have_had(page, site, name):
    site.http.put(f"/v1/sources/{name}", json={}).raise_for_status()
    site.http.post(f"/v1/sources/{name}/files", json=buyers(0, 50)).raise_for_status()
    page.goto(f"{site.url}/#/sources/{name}")
    first, second, *others = buyers(0, 60)
    edited = [first | {"userId": "ada"}, second | {"properties": {"total": 9}}, *others]
    drop(page, {"march.json": json.dumps(edited)})
    expect(page.get_by_label("First new row")).to_have_value("101")
    press(page, "Skip matches")
    expect(page.locator(".outcome")).to_contain_text(re.compile("Repeats dropped.*20 events accepted"))
