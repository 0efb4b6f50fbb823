"""Every row of a file counts exactly once, whatever happens to the command or the file."""

import json
import shutil
import time
from pathlib import Path

import click
import pandas as pd
import pytest

import orthostream
from orthostream import Client
from orthostream.client import Unavailable
from orthostream_server.cli import upload

FLAGS = "--outcome y --treatment d --covariates w0,w1"


@pytest.fixture
def send(run, server, name, monkeypatch):
    monkeypatch.setattr(upload, "BATCH_ROWS", 300)

    def command(rows=None, flags=FLAGS, status=0, file="events.csv"):
        if rows is not None:
            rows.to_csv(file, index=False)
        return run(f"send {file} --url {server.url} --stream {name} --wait 0 {flags}", status)

    return command


@pytest.fixture
def count(client, name):
    def received():
        result = client.estimate(name)
        return result.n + result.pending

    return received


@pytest.fixture
def fail_second_batch(monkeypatch):
    def arrange(error, taken):
        real, calls = Client.send, []

        def flaky(*arguments, **options):
            calls.append(arguments)
            if len(calls) != 2 or taken:
                receipt = real(*arguments, **options)
            if len(calls) == 2:
                raise error
            return receipt

        monkeypatch.setattr(Client, "send", flaky)

    return arrange


def test_it_creates_the_stream_and_shows_the_librarys_estimate(send, table):
    shown = json.loads(send(table, f"{FLAGS} --wait 300 --json").stdout)["effects"][0]
    estimator = orthostream.Estimator(outcomes=["y"], treatment="d", covariates=["w0", "w1"])
    estimator.update(table)
    assert shown["estimate"] == pytest.approx(estimator.estimate().theta[0], abs=0.01 * shown["std_error"])


def test_an_existing_stream_needs_no_flags_and_refuses_contrary_ones(send, count, table):
    assert "add --outcome" in send(table, "", status=1).stderr
    send(table[:400].assign(w1="text"))
    send(table[400:].assign(w1="text"), "", file="more.csv")
    send(file="more.csv")
    assert "other seed" in send(flags=f"{FLAGS} --seed 1", status=1).stderr
    assert count() == 1_000


def test_a_bad_last_row_leaves_no_trace(send, client, name, table):
    table.loc[999, "y"] = float("inf")
    assert "row 1000, column 'y'" in send(table, status=1).stderr
    assert name not in [stream["name"] for stream in client.streams()]


def test_a_rerun_a_copy_and_a_grown_file_add_only_new_rows(send, count, table):
    send(table[:700])
    send()
    send(table[:700], file="copy.csv")
    assert count() == 700
    assert "Sent 300 rows" in send(table).stderr
    assert count() == 1_000


def test_equal_batches_and_files_that_begin_alike_all_count(send, count, table):
    table[:] = 0
    send(table)
    table.loc[999, "y"] = 1
    send(table, file="next-day.csv")
    assert count() == 2_000


def test_an_edited_file_is_refused_until_its_new_rows_are_pointed_out(send, count, table):
    send(table[:700])
    table.loc[5, "y"] = 0
    assert "--from-row" in send(table, status=1).stderr
    assert "--from-row" in send(table[:3], status=1).stderr
    assert count() == 700
    send(table, "--from-row 701")
    send(table, "--from-row 701")
    send(table)
    assert count() == 1_000


def test_without_the_journal_the_receipts_still_prevent_repeats(send, count, table):
    send(table[:700])
    shutil.rmtree("home")
    assert "Sent 0 rows" in send().stderr
    shutil.rmtree("home")
    assert "from row 601 on" in send(table, status=1).stderr
    send(table, status=1)
    assert count() == 700


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, Unavailable])
def test_an_interrupted_send_resumes_although_the_file_has_grown(
    send, count, table, fail_second_batch, error, taken
):
    fail_second_batch(error, taken)
    assert "Run the same command" in send(table[:500], status=1).stderr
    send(table)
    assert count() == 1_000


def test_a_batch_left_unanswered_for_days_is_not_guessed_at(
    send, count, table, fail_second_batch, monkeypatch
):
    fail_second_batch(Unavailable, taken=True)
    send(table, status=1)
    later = time.time() + 3 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert "--from-row 601 if it has them" in send(status=1).stderr
    send(flags="--from-row 601")
    assert count() == 1_000


def test_a_recreated_stream_gets_the_file_again(send, client, name, count, table):
    send(table)
    client.delete(name)
    send()
    assert count() == 1_000


def test_export_and_import_move_a_stream(send, run, server, client, name, table):
    send(table)
    before = client.estimate(name, wait=300)
    run(f"export saved --url {server.url} --stream {name}")
    run(f"import saved --url {server.url} --stream {name}-moved")
    assert client.estimate(f"{name}-moved", wait=300).effects == before.effects
    saved = Path("saved").read_bytes()
    run(f"export saved --url {server.url} --stream absent", status=1)
    assert Path("saved").read_bytes() == saved


UNITS = "--outcome y --treatment d --unit u --time t --window 100000"


@pytest.fixture
def log():
    """One exposure for each of 1,000 units, the latest first."""
    return pd.DataFrame({"u": range(1_000), "t": range(1_000, 0, -1), "d": [0, 1] * 500, "y": 1})


@pytest.fixture
def assert_each_once(client, name):
    def check(events):
        client.close_units(name)
        counts = client.estimate(name).counts
        assert (counts["units"], counts["outcome_events"]) == (events, events)

    return check


def test_late_events_appended_to_a_log_are_its_new_rows(send, log, assert_each_once):
    send(log[:700], UNITS)
    assert "Sent 100 rows" in send(log[:800], "").stderr
    send(log, "--from-row 801")
    assert_each_once(1_000)


@pytest.mark.parametrize("days_later", [0, 3])
def test_an_interrupted_log_resumes_in_the_same_order(
    send, log, assert_each_once, fail_second_batch, monkeypatch, days_later
):
    fail_second_batch(Unavailable, taken=True)
    send(log[:700], UNITS, status=1)
    later = time.time() + days_later * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    for _ in range(2):
        send(log, "--from-row 601" if days_later else "")
    assert_each_once(1_000)


def test_a_log_goes_in_time_order(send, log, client, name):
    send(log, f"{UNITS} --window 5")
    assert client.estimate(name).counts["late_units"] == 0


def test_a_file_of_outcomes_alone_joins_a_stream_of_units(send, log, assert_each_once):
    send(log[["u", "t", "y"]], UNITS, status=1, file="outcomes.csv")
    send(log.assign(y=None), UNITS)
    send(log[["u", "t", "y"]][:500], "", file="outcomes.csv")
    log[["u", "t", "y"]][500:].to_json("outcomes.json", orient="records")
    send(flags="", file="outcomes.json")
    assert_each_once(1_000)


def test_a_grown_copy_of_a_short_file_is_not_guessed_at(send, count, table):
    send(table[:700])
    assert "--from-row 701" in send(table, status=1, file="copy.csv").stderr
    send(flags="--from-row 701", file="copy.csv")
    assert count() == 1_000


def test_an_imported_stream_keeps_its_record_of_files(send, client, name, count, table):
    send(table)
    saved = client.export_stream(name)
    client.delete(name)
    client.import_stream(name, saved)
    send(table, file="copy.csv")
    assert count() == 1_000


@pytest.mark.parametrize("others", [0, 5])
def test_rows_that_an_older_export_lacks_are_not_passed_over(send, client, name, count, table, others):
    send(table[:700])
    saved = client.export_stream(name)
    send(table)
    client.delete(name)
    client.import_stream(name, saved)
    client.send(name, table[:others])
    assert "restored from an export" in send(status=1).stderr
    send(flags="--from-row 701")
    send()
    assert count() == 1_000 + others


def test_rows_sent_to_one_copy_of_a_stream_are_not_taken_to_be_in_another(
    send, client, name, table, run, start_server
):
    send(table[:700])
    other = start_server(no_worker=True)
    with Client(other.url) as moved:
        moved.import_stream(name, client.export_stream(name))
        send(table)
        moved.send(name, table[:5])
    command = f"send events.csv --url {other.url} --stream {name} --wait 0"
    assert "restored from an export" in run(command, 1).stderr
    run(f"{command} --from-row 701")
    client.send(name, table[:5])
    assert "restored from an export" in send(pd.concat([table, table[:9]]), status=1).stderr


def test_a_journal_of_format_1_still_prevents_repeats(send, count, table):
    send(table[:700])
    (file,) = Path(click.get_app_dir("orthostream")).rglob("*.json")
    file.write_text(
        json.dumps(
            {k: v for k, v in json.loads(file.read_text()).items() if k not in ("taken_at", "imported_at")}
        )
    )
    assert "the first 700 were not sent again" in send(table).stderr
    assert count() == 1_000
