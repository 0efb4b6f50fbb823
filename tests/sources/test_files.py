"""Files into a source: each event counts once, or the file is refused and changes nothing."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from benchmarks import shop
from orthostream.client import Client
from orthostream.sources import fields, lines
from orthostream.spec.filters import BATCH, JSON, POSITION, RECEIVED
from orthostream.spec.source import Source
from orthostream_server.cli import source_upload
from orthostream_server.settings import Settings
from orthostream_server.sources.archive import Archive
from orthostream_server.sources.nearby import nearby
from orthostream_server.sources.prints import FilePrints, naming_paths
from orthostream_server.sources.state import SourceState
from orthostream_server.store.base import Ref
from tests.processes import eventually
from tests.sources.samples import SOURCE, buyers, event, order, start_test, total_revenue
from tests.sources.scenario import closed, ok, settled
from tests.sources.test_commands import run


def as_table(events):
    table = pd.json_normalize(events)
    return table.assign(timestamp=pd.to_datetime(table["timestamp"], unit="s"))


ENCODINGS = [
    lambda events: json.dumps(events).encode(),
    lambda events: "\n".join(json.dumps(one, sort_keys=True) for one in events).encode(),
    lambda events: as_table(events).to_csv().encode(),
    lambda events: as_table(events).to_csv(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M:%S").encode(),
    lambda events: (as_table(events).to_parquet(file := io.BytesIO()), file.getvalue())[1],
]


class Shop:
    def __init__(self, server, name):
        self.http, self.path = server.http, f"/v1/sources/{name}"

    def post(self, events, status=200, **choices):
        body = events if isinstance(events, bytes) else json.dumps(events)
        return ok(self.http.post(f"{self.path}/files", content=body, params=choices), status)

    def added(self, events, **choices):
        return self.post(events, **choices)["accepted"]

    def take_back(self, batch):
        ok(self.http.delete(f"{self.path}/batches/{batch}"), 202)

    def once(self, test):
        eventually(lambda: test(ok(self.http.get(self.path))))


@pytest.fixture
def source(server, name):
    ok(server.http.put(f"/v1/sources/{name}", json=SOURCE))
    return Shop(server, name)


def month(rng, tick, size=600, users=40):
    """Some events have ids, and some users do a thing twice in a tick."""
    times = shop.START + np.sort(rng.integers(30 * shop.DAY, size=size)) // tick * tick
    events = [
        order(at, f"u{user}", total=user / 4) if user % 3 else event("Page Viewed", at, f"u{user}")
        for at, user in zip(times.tolist(), rng.integers(users, size=size).tolist(), strict=True)
    ]
    return [one | {"messageId": f"m{row}" if row % 7 == 0 else None} for row, one in enumerate(events)]


@pytest.mark.parametrize("tick", [1, 60, shop.DAY])
def test_random_pieces_in_any_order_and_format_count_each_event_once(source, tick):
    rng = np.random.default_rng(tick)
    events, batches, refused = month(rng, tick), {}, 0
    days = np.array([(one["timestamp"] - shop.START) // shop.DAY for one in events])
    for _ in range(12):
        first = rng.integers(30)
        rows = np.flatnonzero((days >= first) & (days <= first + rng.integers(8)))
        rows = [rows, rows[::-1], rng.permutation(rows)][rng.integers(3)].tolist()
        body = ENCODINGS[rng.integers(len(ENCODINGS))]([events[row] for row in rows])
        new = set(rows).difference(*batches.values())
        answer = source.http.post(f"{source.path}/files", content=body)
        refused += answer.status_code == 409
        answer = source.post(body, skip_matches=True) if answer.status_code == 409 else ok(answer)
        assert (answer["accepted"], answer["edited"]) == (len(new), False)
        batches |= {answer["batch"]: new} if new else {}
        if new and rng.random() < 0.15:
            source.take_back(gone := list(batches)[rng.integers(len(batches))])
            del batches[gone]
    assert refused <= (5 if tick == shop.DAY else 0)
    source.once(lambda info: info["current"] and info["events"] == sum(map(len, batches.values())))


@pytest.mark.parametrize("tick", [1, 60, shop.DAY])
def test_disjoint_files_are_taken_whole(source, tick):
    events = [one | {"messageId": None} for one in month(np.random.default_rng(0), tick, 1_500)]
    for users in ("01234", "56789"):  # over the same days, and cut within a day
        own = [one for one in events if one["userId"][-1] in users]
        for piece in (own[:400], own[400:]):
            assert source.added(piece) == len(piece)


def test_the_same_act_twice_in_the_minute_where_files_meet_counts_twice(source):
    at = shop.START + 600
    assert source.added([*buyers(0, 50), order(at + 10, "ada")]) == 101
    assert source.added([order(at + 40, "ada"), *buyers(700, 750)]) == 101


@pytest.mark.parametrize("shared", [1, 3, 40])
def test_an_overlap_of_any_size_is_left_out(source, shared):
    events = buyers(0, 200)
    source.post(events[:200])
    assert source.added(sorted(events[200 - shared :], key=lambda one: one["event"])) == 200


def test_an_export_adds_only_its_new_events_however_it_was_saved_cut_or_edited(server, name, source):
    start_test(server, name, lookback=0)
    assert source.added([]) == 0
    ok(source.http.post(f"{source.path}/events", json=buyers(0, 20)))
    assert source.added(buyers(0, 100)) == 160
    assert source.added(as_table(buyers(0, 100)).to_csv(date_format="%d.%m.%Y %H:%M").encode()) == 0
    assert source.added(buyers(0, 50)) == source.added(buyers(30, 60)) == 0
    assert source.added(buyers(0, 10) + buyers(11, 110)) == 20
    assert source.added(buyers(0, 120)[::-1]) == 20
    edited = [buyers(0, 1)[0], order(shop.START, "u0", total=1_000), *buyers(1, 130)]
    assert source.post(edited).items() >= {"accepted": 20, "edited": True}.items()
    with_ids = [one | {"messageId": f"m{at}"} for at, one in enumerate(buyers(120, 140))]
    assert [source.added(events) for events in (with_ids, with_ids[30:], buyers(130, 140))] == [20, 0, 0]
    with_ids[-1]["properties"]["total"] = 0
    assert source.post(with_ids[20:]).items() >= {"accepted": 0, "edited": True}.items()
    assert total_revenue(closed(server, name)) == sum(range(140))


@pytest.mark.parametrize("change", [{"timestamp": shop.START + 5}, {"userId": "ada"}, {"event": "Seen"}])
def test_an_event_that_may_have_been_edited_is_the_users_to_settle(server, name, source, tmp_path, change):
    source.post(buyers(0, 100))
    events = [buyers(0, 1)[0] | change, *buyers(0, 110)[1:]]
    (path := tmp_path / "events.json").write_text(json.dumps(events))
    assert source.post(events, 409)["row"] == 201
    refusal = run(server, "send", path, "--source", name).output
    assert "--from-row 201, or --from-row 1 if all are new; or --skip-matches" in refusal
    assert "Sent 20 events" in run(server, "send", path, "--source", name, "--from-row", 201).output
    assert "Sent 0 events" in run(server, "send", path, "--source", name, "--skip-matches").output
    assert [source.added(events, from_row=1) for _ in range(2)] == [1, 0]


def test_a_day_whose_values_were_all_changed_is_refused(source):
    source.post([order(shop.START, f"u{n}", total=100 * n) for n in range(1, 50)])
    assert source.post([order(shop.START, f"u{n}", total=n) for n in range(1, 60)], 409)["row"] == 50


def test_a_few_events_are_known_without_their_seconds(source):
    source.post(events := [order(shop.START + 100 * n + 7.6, "ada") for n in range(3)])
    assert source.added(as_table(events).to_csv(date_format="%d.%m.%Y %H:%M").encode()) == 0


def test_a_copy_in_another_time_zone_is_refused(source):
    source.post(buyers(0, 50))
    later = [one | {"timestamp": one["timestamp"] + 3_600} for one in buyers(0, 60)]
    assert source.post(later, 409)["row"] == 101


def test_a_window_that_overlaps_a_little_in_another_time_zone_is_refused(source):
    source.post(buyers(0, 100))
    later = [one | {"timestamp": one["timestamp"] - 5 * 3_600} for one in buyers(90, 200)]
    assert source.post(later, 409)["row"] == 21


def test_events_that_recur_each_hour_are_not_taken_for_another_time_zone(source):
    for hours in (range(36), range(36, 72)):
        assert (
            source.added([order(shop.START + 3_600 * hour, f"u{n}") for hour in hours for n in range(5)])
            == 180
        )


def test_one_whole_day_that_two_windows_share_is_left_out(source):
    rng = np.random.default_rng(0)
    events = [order(shop.START + n // 100 * shop.DAY, f"u{rng.integers(200)}") for n in range(300)]
    source.post(events[:200])
    assert source.added(sorted(events[100:], key=lambda one: one["userId"])) == 100


def test_one_order_that_two_files_of_a_day_share_is_not_taken_for_chance(source):
    events = [order(shop.START, f"u{n}", total=n) for n in range(100)]
    source.post(events[:50])
    source.post([*events[50:70], events[20], *events[70:]], 409)


def test_one_shared_row_is_doubted_where_users_seldom_repeat_within_a_minute(source):
    events = [order(shop.START + n // 10 * 60, f"u{n // 2 if n < 8 else n}") for n in range(200)]
    source.post(events[:105])
    assert source.post([*events[105:108], events[102], *events[108:]], 409)["message"].startswith("1 of the")


def test_users_who_often_repeat_in_a_day_are_taken_and_reported(server, name, source, tmp_path):
    users = np.random.default_rng(0).integers(30, size=300)
    events = [order(shop.START, f"u{user}") for user in users]
    alike = np.minimum(np.bincount(users[:200]), np.bincount(users[200:], minlength=30)).sum()
    assert source.post(events[:200])["alike"] == 0
    answer = source.post(events[200:])
    assert answer.items() >= {"accepted": 100, "alike": alike}.items()
    source.take_back(answer["batch"])
    (path := tmp_path / "events.json").write_text(json.dumps(events[200:]))
    assert f"{alike} of the new events match" in run(server, "send", path, "--source", name).output


def test_a_json_file_matches_events_that_came_live_with_local_numbers(source):
    events = [order(shop.START + n, f"u{n}", total=f"{n},50 €") for n in range(30)]
    ok(source.http.post(f"{source.path}/events", json=events[:20]))
    assert source.post(events).items() >= {"accepted": 10, "edited": False}.items()


def test_only_a_files_days_and_ids_are_read_from_the_archive(tmp_path, monkeypatch):
    source, archive = Source.parse(SOURCE), Archive(Settings(data_dir=tmp_path), Ref("shop", "0"))
    archive.create()

    def text(days, **more):
        return lines.encode([order(shop.START + day * shop.DAY, "ada") | more for day in days])

    def written(days, **more):
        table = pa.table({JSON: lines.as_column(text(days, **more))})
        for column, value in {RECEIVED: 0.0, POSITION: 0, BATCH: "one"}.items():
            table = table.append_column(column, [[value] * len(days)])
        return archive.write(fields.with_fields(table, naming_paths(source)), source)

    files = [written(range(10)), written(range(10, 20)), written([30], messageId="m")]
    state, opened, read = SourceState(b"", None, files=files), set(), archive.read
    monkeypatch.setattr(archive, "read", lambda file, *a, **k: opened.add(file) or read(file, *a, **k))

    def days(text, source=source):
        found = nearby(FilePrints.of(text, source), archive, [], state, source)["one"]
        return ((found["time"] // 1_000 - shop.START) // shop.DAY).tolist()

    assert (days(text([5])), opened) == ([4, 5, 6], {files[0]})
    assert days(text([9], messageId="m")) == [8, 9, 10, 30]
    assert len(days(text([5]), Source.parse(SOURCE | {"time": "at"}))) == 21  # which none of them has


def test_overlapping_files_that_come_at_once_count_once(source):
    with ThreadPoolExecutor(4) as senders:
        assert (
            sum(senders.map(source.added, [buyers(first, first + 50) for first in range(0, 80, 20)])) == 220
        )
    source.once(lambda info: info["current"] and info["events"] == 220)


def test_a_half_sent_file_goes_on_in_the_same_batch(server, name, source, tmp_path, monkeypatch):
    (path := tmp_path / "events.json").write_text(json.dumps([order(shop.START, "ada")] * 100))
    monkeypatch.setattr(source_upload, "BODY_BYTES", 2_000)
    monkeypatch.setattr(source_upload, "_PRINT_BYTES", 2_000)

    def stop(*_):
        raise KeyboardInterrupt

    with Client(server.url) as client, pytest.raises(KeyboardInterrupt):
        (upload := source_upload.SourceUpload(client, name, path, None)).run(None, False, stop)
    output = run(server, "send", path, "--source", name).output
    assert 0 < upload.sent < 100
    assert f"Sent {100 - upload.sent} events" in output
    ok(server.http.delete(output.split()[-1]))
    assert source.added(path.read_bytes()) == 100


def test_a_file_is_known_after_the_fields_are_corrected(server, name):
    ok(server.http.put(f"/v1/sources/{name}", json={"unit": "user", "time": "at"}))
    source = Shop(server, name)
    assert [source.added(buyers(0, 50)) for _ in range(2)] == [100, 0]
    ok(server.http.patch(source.path, json={"unit": "userId", "time": "timestamp"}))
    assert source.added(buyers(0, 60)) == 20


def test_a_file_does_not_bring_back_an_erased_user(server, name, source):
    start_test(server, name, lookback=0)
    events = [
        event("Seen", shop.START, None, "phone"),
        event("Login", shop.START, "u7", "phone"),
        *buyers(0, 50),
    ]
    source.post(events)
    ok(server.http.delete(f"{source.path}/units/u7"))
    assert source.added(events) == 0
    source.once(lambda info: not info["removals"])
    assert source.added([*events[::-1], order(shop.START + 99, "u7")]) == 1
    assert settled(server, name)["n"] + settled(server, name)["pending"] == 49


def test_expired_events_do_not_count_again(server, source):
    source.post(buyers(0, 50))
    ok(server.http.patch(source.path, json={"retention": 0.01}))
    source.once(lambda info: info["expired"])
    ok(server.http.patch(source.path, json={"retention": "90d"}))
    assert source.post(buyers(0, 60), 409)["row"] == 101
    assert source.added(buyers(0, 60), from_row=101) == 20
    assert source.added(buyers(0, 70)) == 20
