"""Every row of a file counts exactly once, whatever happens to the command or the file."""

import hashlib
import json
from pathlib import Path

import click
import pandas as pd
import polars as pl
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
        real, calls = Client.send_file_rows, []

        def flaky(*arguments, **options):
            calls.append(arguments)
            if len(calls) != 2 or taken:
                receipt = real(*arguments, **options)
            if len(calls) == 2:
                raise error
            return receipt

        monkeypatch.setattr(Client, "send_file_rows", flaky)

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
    send(table[:700].round(12), file="copy.csv")
    send(table[:700].sort_values("d"), file="sorted.csv")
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
    assert "--from-row 701" in send(table, status=1).stderr
    assert "--from-row 701" in send(table, status=1, file="copy.csv").stderr
    assert "--from-row" in send(table[:3], status=1).stderr
    assert count() == 700
    send(table, "--from-row 701")
    send(table, "--from-row 701")
    send(table)
    assert count() == 1_000


def test_a_file_that_is_replaced_each_day_takes_from_row(send, count, table):
    send(table[:400])
    assert "--from-row 1" in send(table[400:600], status=1).stderr
    for _ in range(2):
        send(flags="--from-row 1")
    send(table[400:])
    assert count() == 1_000


@pytest.mark.parametrize("taken", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, Unavailable])
def test_an_interrupted_send_resumes_although_the_file_has_grown(
    send, count, table, fail_second_batch, error, taken
):
    fail_second_batch(error, taken)
    assert "Run the same command" in send(table[:500], status=1).stderr
    send(table)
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


def test_an_interrupted_log_resumes_in_the_same_order(send, log, assert_each_once, fail_second_batch):
    fail_second_batch(Unavailable, taken=True)
    send(log[:700], UNITS, status=1)
    assert "Sent 400 rows" in send(log, "").stderr
    assert_each_once(1_000)


def test_a_log_goes_in_time_order(send, log, client, name):
    send(log, f"{UNITS} --window 5")
    assert client.estimate(name).counts["late_units"] == 0


def test_a_file_of_outcomes_alone_joins_a_stream_of_units(send, log, assert_each_once):
    send(log[["u", "t", "y"]], UNITS, status=1, file="outcomes.csv")
    send(log.drop(columns="y"), UNITS)
    send(log[["u", "t", "y"]][:500], "", file="outcomes.csv")
    log[["u", "t", "y"]][500:].to_json("outcomes.json", orient="records")
    send(flags="", file="outcomes.json")
    assert_each_once(1_000)


def test_rows_sent_to_one_copy_of_a_stream_are_not_taken_to_be_in_another(send, client, name, count, table):
    send(table[:700])
    saved = client.export_stream(name)
    send(table)
    client.delete(name)
    client.import_stream(name, saved)
    client.send(name, table[:5])
    assert "Sent 300 rows" in send().stderr
    assert count() == 1_005


def test_polars_categories_and_a_workbooks_sheet_are_sent(send, count, table):
    coded = pl.from_pandas(table[:500]).with_columns(w1=pl.Series(["a", "b"] * 250, dtype=pl.Categorical))
    coded.write_ipc("events.arrow")
    send(file="events.arrow")
    with pd.ExcelWriter("events.xlsx") as book:
        table[500:600].to_excel(book, sheet_name="March")
        table[600:650].to_excel(book, sheet_name="April")
    assert "'March', 'April' could each be meant" in send(file="events.xlsx", status=1).stderr
    send(file="events.xlsx", flags="--sheet april")
    assert count() == 550


def test_rows_that_an_earlier_release_sent_are_not_sent_again(send, client, name, count, table):
    client.create(name, outcomes=["y"], treatment="d", covariates=["w0", "w1"])
    client.send(name, table[:700])
    stream = hashlib.sha256(json.dumps([name, client.stream(name)["created"]]).encode()).hexdigest()[:32]
    folder = Path(click.get_app_dir("orthostream"), "sent", stream)
    folder.mkdir(parents=True)
    digest = hashlib.sha256(table[["w0", "w1", "y", "d"]][:700].to_numpy(float).tobytes()).hexdigest()
    (folder / "entry.json").write_text(json.dumps({"sent": 700, "offered": 700, "digest": digest}))
    assert "Sent 100 rows" in send(table[:800]).stderr
    assert "Sent 200 rows" in send(table).stderr
    assert count() == 1_000
