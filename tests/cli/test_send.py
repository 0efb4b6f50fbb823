"""Every row of a file counts exactly once, whatever happens to the command or the file."""

import json
import shutil
import time
from pathlib import Path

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
                real(*arguments, **options)
            if len(calls) == 2:
                raise error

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
    send()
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
