"""A source's CSV or workbook, as people save it."""

import json

import pandas as pd
import pytest

import orthostream
from benchmarks import shop
from orthostream import InputError
from tests.sources.samples import SOURCE, buyers, start_test, total_revenue
from tests.sources.scenario import closed, ok
from tests.sources.test_commands import run
from tests.sources.test_fit import PLAIN

TOTAL = sum(range(100)) * 100.5


def saved(first, stop):
    """User n spends 100.5 n, with a tip of a half, under a coupon whose label looks like a number."""
    lines = [
        "Events;;;;;;;",
        "",
        ";UserID;Event;TIMESTAMP;Properties.Total;tip;coupon;properties.experiment_id",
    ]
    lines[-1] += ";properties.variation_id"
    for n in range(first, stop):
        user, time = f"{n + 1},000", pd.Timestamp(shop.START + n, unit="s").strftime("%d.%m.%Y %H:%M:%S")
        total = f"{n * 100.5:,.2f} €".translate(str.maketrans(",.", ".,"))
        lines.append(f"{n};{user};Experiment Viewed;{time};;;;test-0;{('old', 'new')[n % 2]}")
        lines += [
            f"{n};{user}; Order\u00a0Completed ;{time};{total};0,5;{('10%', '1,5')[n % 2]};;",
            ";;;;;;;;",
        ]
    return "\r\n".join(lines).encode("utf-8-sig")


def test_every_door_reads_it_and_a_later_metric_finds_numbers_and_labels(server, name, tmp_path):
    source, stream = start_test(server, name, lookback=0)
    (path := tmp_path / "events.csv").write_bytes(saved(0, 100))
    assert total_revenue(orthostream.fit(path, source=SOURCE, **PLAIN).to_dict()) == TOTAL
    ok(server.http.post(f"{source}/events", content=saved(0, 30), headers={"Content-Type": "text/csv"}))
    assert ok(server.http.post(f"{source}/files", content=saved(30, 60)))["accepted"] == 60
    assert "Sent 80 events" in run(server, "send", path, "--source", name).output
    assert total_revenue(closed(server, name)) == TOTAL
    tips = {"event": "Order Completed", "value": "tip", "where": {"coupon": "10%", "userId": {"!=": "1,000"}}}
    ok(server.http.patch(source, json={"metrics": {"revenue": tips}}))
    assert total_revenue(ok(server.http.get(f"{stream}/estimate", params={"wait": 200}))) == 49 * 0.5
    assert not [field for field in ok(server.http.get(source))["fields"] if field.startswith("_")]


def test_json_has_local_dates_and_numbers_only_in_quotes(server, name, tmp_path):
    source, stream = start_test(server, name, lookback=0)
    events = buyers(0, 100)
    for n, (seen, bought) in enumerate(zip(events[::2], events[1::2], strict=True)):
        seen["timestamp"] = pd.Timestamp(seen["timestamp"], unit="s").strftime("%d.%m.%Y %H:%M:%S")
        bought["properties"] = {"total": "1.234,50 €" if n % 2 else 1.125, "tip": "0,5"}
    (path := tmp_path / "events.json").write_text(json.dumps(events, indent=1))
    total = 50 * (1_234.5 + 1.125)
    assert total_revenue(orthostream.fit(path, source=SOURCE, **PLAIN).to_dict()) == total
    assert ok(server.http.post(f"{source}/files", json=events[:80]))["accepted"] == 80
    assert "Sent 120 events" in run(server, "send", path, "--source", name).output
    assert total_revenue(closed(server, name)) == total
    ok(
        server.http.patch(
            source, json={"metrics": {"revenue": {"event": "Order Completed", "value": "properties.tip"}}}
        )
    )
    assert total_revenue(ok(server.http.get(f"{stream}/estimate", params={"wait": 200}))) == 50


def test_a_workbook_is_read_from_the_sheet_that_has_the_events(tmp_path):
    table = pd.json_normalize(buyers(0, 100))
    table["properties.total"] = table["properties.total"].map("${:,.2f}".format, na_action="ignore")
    with pd.ExcelWriter(path := tmp_path / "events.xlsx") as book:
        pd.DataFrame({"note": ["March"]}).to_excel(book, sheet_name="About")
        table.rename(columns=str.upper).to_excel(book, sheet_name="Events", startrow=2)
    assert total_revenue(orthostream.fit(path, source=SOURCE, **PLAIN).to_dict()) == sum(range(100))


@pytest.mark.parametrize(
    ("time", "total", "words"),
    [
        ("2025-03-01", "1.234", "could have decimals"),
        ("01/03/2025", "1", "month"),
        ("45717", "1", "day number"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, time, total, words):
    (path := tmp_path / "events.csv").write_text(f"timestamp;properties.total;version\n{time};{total};1.2\n")
    with pytest.raises(InputError, match=words):
        orthostream.fit(path, source=SOURCE, **PLAIN)
