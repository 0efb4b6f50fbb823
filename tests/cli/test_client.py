"""The client against a real server."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from orthostream import Estimator, InputError, Result
from orthostream.client import Refusal
from orthostream.client.bodies import rows_body
from orthostream.data.layout import Layout
from orthostream.data.readers import Reader
from orthostream.spec import Spec
from orthostream_server.decoding import decode

SPEC = {"outcomes": ["y"], "treatment": "d", "covariates": ["w0", "w1"]}


def test_every_kind_of_rows_gives_the_librarys_result(client, name, table):
    assert client.create(name, **SPEC)
    assert not client.create(name, SPEC)
    parts = [
        dict(table.iloc[0]),
        table[1:200].to_dict("records"),
        table[200:400].assign(notes=[1, "mixed"] * 100),
        pl.from_pandas(table[400:600]),
        pa.table(table[600:800]),
        {column: values.to_numpy() for column, values in table[800:].items()},
    ]
    assert [client.send(name, part).accepted for part in parts] == [1, 199, 200, 200, 200, 200]
    estimator = Estimator(**SPEC)
    estimator.update(table)
    expected, result = estimator.estimate().effects[0], client.estimate(name, wait=300)
    assert result.effects[0].cs == pytest.approx(expected.cs, abs=0.01 * expected.std_error)
    assert isinstance(result, Result)
    assert next(client.live(name)).effects == result.effects
    assert client.diagnostics(name).balance[0].covariate == "w0"
    assert client.history(name).effects[0].outcome == "y"


@pytest.mark.parametrize("bad", ["oops", float("inf")])
@pytest.mark.parametrize("as_dicts", [True, False])
def test_a_refusal_is_an_input_error_with_its_row_and_column(client, name, table, bad, as_dicts):
    client.create(name, SPEC)
    rows = table[:3].assign(y=[1.0, 2.0, bad])
    with pytest.raises(InputError, match=r"^row 3, column 'y': (?!row)") as refusal:
        client.send(name, rows.to_dict("records") if as_dicts else rows)
    assert (refusal.value.row, refusal.value.column, refusal.value.status) == (3, "y", 422)


def test_a_key_of_ones_own_makes_a_repeat_count_once(client, name, table):
    client.create(name, SPEC)
    client.send(name, table[:10], key="día 1")
    receipt = client.send(name, table[:10], key="día 1")
    assert receipt.n + receipt.pending == 10


def test_a_stream_is_listed_changed_and_deleted(client, name, table):
    spec = client.infer_spec(table.assign(w1="text"), **SPEC, allocation={0: 0.5, 1: 0.5})
    client.create(name, spec)
    assert client.stream(name)["spec"]["categorical"] == ["w1"]
    client.set_allocation(name, {0: 0.1, 1: 0.9})
    assert [arm.allocation for arm in client.estimate(name).arms] == [0.1, 0.9]
    assert name in [stream["name"] for stream in client.streams()]
    assert "orthostream" in client.metrics()
    client.delete(name)
    with pytest.raises(Refusal) as refusal:
        client.estimate(name)
    assert refusal.value.status == 404


def test_predictions_follow_the_modifier(client, name, table):
    client.create(name, SPEC, model="cate", modifiers=["w0"])
    client.send(name, table.assign(y=table.y + 2 * table.d * table.w0))
    client.estimate(name, wait=300)
    predictions = client.predict(name, [{"w0": -1}, {"w0": 1}])
    assert [p.effects[0].estimate for p in predictions] == pytest.approx([-1, 3], abs=0.6)


def test_taught_events_stay_out_of_the_estimate(client, name, table):
    client.create(name, SPEC, schedule="separate")
    client.teach(name, table[:600])
    client.send(name, table[600:])
    assert client.estimate(name, wait=300).n == 400


def test_closing_units_brings_them_into_the_estimate(client, name, table):
    client.create(name, SPEC, unit="user", time="at", window=3600)
    assert client.send(name, table.assign(user=table.index, at=1.7e9)).n == 0
    client.close_units(name, until=1.7e9 + 3600)
    assert client.estimate(name, wait=300).effects[0].n == 1_000


def test_a_generator_is_taken_and_a_repeated_column_is_not(client, name, table):
    client.create(name, SPEC)
    assert client.send(name, (row for row in table[:3].to_dict("records"))).accepted == 3
    with pytest.raises(InputError, match="2 columns of this name"):
        client.send(name, table[["y", "d", "w0", "w1", "y"]])


def as_the_server_reads(reader, rows):
    body = rows_body(rows)
    return decode(reader, body["content"], body["headers"]["Content-Type"], 2**20)


@pytest.mark.parametrize("seconds", [0, 1.5, -90, 86_400, 90_000.25])
@pytest.mark.parametrize(
    "kind", [lambda span: span, pd.Timedelta, np.timedelta64, lambda span: np.timedelta64(span, "ns")]
)
def test_a_duration_in_a_dict_is_sent_as_seconds(kind, seconds):
    layout = Layout(Spec.parse({"outcomes": ["y"], "treatment": "d"}))
    batch = as_the_server_reads(Reader(layout), {"d": 1, "y": kind(timedelta(seconds=seconds))})
    assert batch.values[:, layout.outcomes].item() == seconds


@pytest.mark.parametrize(
    "bins",
    [
        pd.cut([1, 5, np.nan], [0, 2, 6]),
        pd.Categorical(pd.PeriodIndex(["2025-01", "2025-02", None], freq="M")),
    ],
)
def test_binned_categories_are_sent_as_the_library_reads_them(bins):
    reader = Reader(Layout(Spec.parse({"outcomes": ["y"], "treatment": "d", "segments": ["bin"]})))
    columns = {"y": [1, 2, 3], "d": [0, 1, 0], "bin": bins}
    expected = reader.read(columns | {"bin": [str(bins[0]), str(bins[1]), None]}).to_bytes()
    for rows in (columns, pd.DataFrame(columns)):
        assert reader.read(rows).to_bytes() == expected
        assert as_the_server_reads(reader, rows).to_bytes() == expected


@pytest.mark.parametrize(
    "moment",
    [
        datetime(2025, 3, 1),
        datetime(2025, 3, 1, 9, 30, tzinfo=UTC),
        pd.Timestamp("2025-03-01 09:30", tz="Asia/Tokyo"),
        np.datetime64("2025-03-01T09:30:00.5"),
    ],
)
def test_a_time_that_is_a_category_is_spelt_as_the_library_spells_it(moment):
    reader = Reader(Layout(Spec.parse({"outcomes": ["y"], "treatment": "d", "segments": ["s"], "time": "t"})))
    event = {"y": 1, "d": 0, "s": moment, "t": moment}
    table = pd.DataFrame([event])
    for rows in (event, [event], table, table.astype({"s": "category"})):
        assert (
            as_the_server_reads(reader, rows).to_bytes()
            == reader.read(rows).to_bytes()
            == reader.read(event).to_bytes()
        )
