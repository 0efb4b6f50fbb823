"""The same events give the same bits, and the same refusals, whichever way they come."""

import math
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from orthostream.data.layout import Layout
from orthostream.data.readers import Reader, json_text
from orthostream.data.readers.formats import CSV, JSON, NDJSON
from orthostream.errors import InputError, LimitError
from orthostream.spec import Spec
from orthostream_server.decoding import decode
from tests.tables.routes import LIMIT, ROUTES, SINGLE_ROUTES, as_json, as_ndjson, reader

EVERY_KIND = reader(
    control="A",
    arms=["A", "7"],
    covariates=["x", "c"],
    categorical=["c"],
    segments=["s"],
    event_id="id",
    time="t",
)
GOOD = {"y": 1.5, "d": "A", "x": 2.0, "c": "red", "s": "web", "id": "event-1", "t": "2024-03-01T10:00:00"}

words = st.text('abZé9 ,."-', min_size=1, max_size=8) | st.sampled_from(["TRUE", "7.0", "NA", " 7", "null"])
wholes = st.integers(-(2**53) + 1, 2**53 - 1)
moments = st.datetimes(datetime(1980, 1, 1), datetime(2200, 1, 1))
numbers = [st.floats(-1e100, 1e100).map(lambda x: x + 0.0), st.integers(-(2**63), 2**63 - 1), st.booleans()]
labels = [words, wholes, st.integers(0, 9).map(float), st.booleans()]
# Per column, the types that it may have.
TYPES = {
    "y": [*numbers, st.floats(-1e9, 1e9).map(repr) | st.sampled_from(["NA", " 3 ", "TRUE", "+.5"])],
    "d": [st.sampled_from(["A", " a", "7.0", "NA"]), st.just(7), st.just(7.0)],
    "x": [*numbers, moments, st.dates(date(1700, 1, 1), date(2200, 1, 1))],
    "c": labels,
    "s": labels,
    "id": [words.map("u{}".format), st.sampled_from(["7.0", " 7", "True"]), st.integers(-(2**63), 2**63 - 1)],
    "t": [
        moments,
        moments.map(lambda moment: moment.isoformat() + "+02:00"),
        st.integers(0, 2**63 - 1),
        st.floats(0, 4e12),
    ],
}


@st.composite
def tables(draw):
    cells = {name: draw(st.sampled_from(types)) for name, types in TYPES.items()}
    gappy = {name: cell if name == "id" else st.one_of(cell, cell, st.none()) for name, cell in cells.items()}
    return draw(st.lists(st.fixed_dictionaries(gappy), min_size=1, max_size=5)) * draw(
        st.sampled_from([1, 13])
    )


@patch.object(EVERY_KIND._packer, "few", 12)  # so that the longer lists and JSON go through Arrow
@settings(max_examples=150, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(tables())
def test_every_route_gives_the_same_bits(rows):
    labels = {}
    packed = [EVERY_KIND.pack_row(row, labels) for row in rows]
    assume(all(packed))  # not so if a time may be a date such as 20250301
    expected = b"".join(packed)
    for name, route in (ROUTES | SINGLE_ROUTES).items():
        batch = route(EVERY_KIND, rows)
        assert (batch.values.tobytes(), batch.labels) == (expected, labels), name
        assert batch.values.flags.c_contiguous
        assert batch.values.flags.writeable


@pytest.mark.parametrize("odd", [{}, {"x": None}, {"y": "7"}, {"d": None}, {"s": "NA"}])
def test_plain_events_give_the_same_bits_in_bulk(odd):
    others = dict.fromkeys(map(str, range(10)), 1.5)
    plain = reader(covariates=["x", *others], segments=["s"], propensity="p", time="t")
    rows = [
        {"y": row, "d": row % 2, "x": row / 7, "s": ["Web", "web", 3][row % 3], "p": 0.5}
        for row in range(300)
    ]
    rows = [row | others | {"t": 1_700_000_000_123} for row in rows]
    rows[150] |= odd
    assert ROUTES["json"](plain, [row | {"t": 20231114} for row in rows]).values[0, -1] == 1_699_920_000
    assert ROUTES["json"](plain, rows).to_bytes() == ROUTES["dicts"](plain, rows).to_bytes()
    for column, bad in (("p", 1.5), ("y", 1e200), ("d", 2)):
        with pytest.raises(InputError, match=f"row 301, column '{column}'"):
            ROUTES["json"](plain, [*rows, rows[0] | {column: bad}])


def value_of(column, cell):
    position = [column.name for column in EVERY_KIND.layout.columns].index(column)
    if isinstance(cell, np.ndarray | pd.Series | pl.Series | pa.Array):
        table = {name: [value] for name, value in GOOD.items()} | {column: cell}
        return EVERY_KIND.read(table).values[0, position]
    return EVERY_KIND.read(GOOD | {column: cell}).values[0, position]


@pytest.mark.parametrize("column", ["d", "c", "s", "id"])
def test_seven_is_one_label_in_any_type(column):
    sevens = [7, 7.0, "7", " 7.0", Decimal("7.00"), np.int8(7), np.array([7], "f4"), np.array(["7"])]
    sevens += [
        pa.array([Decimal("7.0")]),
        pd.Series([7], dtype="category"),
        pl.Series(["7"], dtype=pl.Categorical),
    ]
    assert len({value_of(column, seven) for seven in sevens}) == 1


def test_letter_case_matters_to_identifiers_alone():
    assert value_of("c", "Red ") == value_of("c", "red")
    assert value_of("id", "Red") != value_of("id", "red")


def test_large_identifiers_keep_their_digits():
    assert value_of("id", 2**62) != value_of("id", 2**62 + 1) == value_of("id", str(2**62 + 1))
    body = as_json(GOOD | {"id": 10**30 + 1})
    assert decode(EVERY_KIND, body, JSON, LIMIT).values[0, -1] == value_of("id", str(10**30 + 1))
    with pytest.raises(InputError, match="lost digits"):
        value_of("id", np.array([2.0**62]))


def test_hashes_are_fixed_normal_and_well_mixed():
    assert value_of("id", 851104).hex() == "0x1.e81603e32805ep+130"  # saved streams depend on it
    ids = np.arange(50_000)
    hashes = reader(event_id="id").read({"id": ids, "y": ids, "d": ids % 2}).values[:, -1].copy()
    assert ((np.abs(hashes) > 1e-78) & (np.abs(hashes) < 1e78)).all()
    bits = np.unpackbits(hashes.view(np.uint8)).reshape(-1, 64).mean(axis=0)
    assert (np.abs(bits - 0.5) < 0.02).all()


@pytest.mark.parametrize(
    "instant",
    [
        "2023-11-14T22:13:20.123Z",
        "2023-11-14 22:13:20.123",
        "2023-11-15T00:13:20.123+02:00",
        "2023-11-14 22:13:20.123 UTC",
        1_700_000_000.123,
        1_700_000_000_123,
        "1700000000123000",
        1_700_000_000_123_000_000,
        datetime(2023, 11, 14, 22, 13, 20, 123_000, UTC),
        pd.Timestamp("2023-11-14 17:13:20.123", tz="America/New_York"),
        pd.Series([pd.Timestamp("2023-11-14 17:13:20.123", tz="America/New_York")]),
        np.array(["2023-11-14T22:13:20.123"], "M8[ns]"),
    ],
)
def test_times_in_any_spelling(instant):
    assert value_of("t", instant) == 1_700_000_000.123


def test_dates_and_durations_are_seconds():
    for size in (1, 20):
        rows = [GOOD | {"x": np.datetime64(1_700_000_000, "s").astype("M8[ns]")}] * size
        assert EVERY_KIND.read(rows).values[-1, 0] == 1.7e9
    assert value_of("x", date(1970, 1, 3)) == value_of("x", "1970-01-03") == 2 * 86_400
    assert value_of("y", timedelta(minutes=1)) == value_of("y", np.array([1], "m8[m]")) == 60


@pytest.mark.parametrize("gap", [None, math.nan, "", " NA", "null", pd.NA, pd.NaT, np.ma.masked_all(1)])
@pytest.mark.parametrize("column", ["y", "d", "x", "c", "t"])
def test_missing_values(column, gap):
    assert math.isnan(value_of(column, gap))


def test_words_for_nothing_can_be_arms_and_segments():
    assert reader(control="none", arms=["none", "NA"]).read({"y": [1, 1], "d": ["None", "NA"]}).values[
        :, 1
    ].tolist() == [0, 1]
    assert list(EVERY_KIND.read(GOOD | {"s": "NA"}).labels.values()) == ["NA"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("size", [3, 1_500])
@pytest.mark.parametrize(
    ("column", "others", "bad", "says"),
    [
        ("y", "1.5", "1_0", "not a number"),
        ("y", 1.5, math.inf, "infinite"),
        ("x", 1.5, -2e100, "beyond"),
        ("x", "1.5", "red", "list the column in categorical"),
        ("d", "A", "C", "unknown arm 'C'; the arms are 'A', '7'"),
        ("t", "2024-03-01", "2024-13-01", "not a time"),
        ("id", "event-1", None, "missing"),
        ("c", "red", "r" * 257, "over 256 characters"),
    ],
)
def test_refusals_name_the_row_and_column(route, size, column, others, bad, says):
    rows = [GOOD | {column: others}] * size
    rows[-2] = GOOD | {column: bad}
    with pytest.raises(InputError, match=says) as refusal:
        ROUTES[route](EVERY_KIND, rows)
    assert (refusal.value.row, refusal.value.column) == (size - 1, column)
    assert isinstance(refusal.value, LimitError) == (column == "c")


@pytest.mark.parametrize("size", [1, 20])
@pytest.mark.parametrize(
    ("fields", "event", "column", "says"),
    [
        ({}, {"y": 1, "d": "B"}, "d", "set control and arms"),
        ({}, {"d": 1}, "y", "no such key"),
        ({}, {"y": 1}, "d", "no such key"),
        ({}, {"y": [1], "d": 1, "extra": 1}, "y", "not a number"),
        ({"outcomes": ["y", "z"]}, {"d": 1}, "y", "no such key"),
        ({"propensity": "p"}, {"y": 1, "d": 1, "p": 0}, "p", "not a probability"),
        ({"propensity": "p"}, {"y": 1, "d": 1}, "p", "missing"),
        ({"cluster": "g"}, {"y": 1, "d": 1, "g": ""}, "g", "missing"),
        ({"unit": "u", "time": "t"}, {"y": 1, "t": 0}, "u", "missing"),
        ({"unit": "u", "time": "t"}, {"y": 1, "u": 0}, "t", "missing"),
        ({"model": "logistic_plm"}, {"y": 2, "d": 1}, "y", "from 0 to 1"),
        ({"model": "relative_risk"}, {"y": -1, "d": 1}, "y", "out of range"),
    ],
)
def test_invalid_events(size, fields, event, column, says):
    for route in ("dicts", "json"):
        with pytest.raises(InputError, match=says) as refusal:
            ROUTES[route](reader(**fields), [event] * size)
        assert (refusal.value.row, refusal.value.column) == (1, column)


def test_an_event_may_lack_covariates_and_all_but_one_outcome():
    values = reader(outcomes=["y", "z"], covariates=["x"]).read({"z": None, "d": True, "extra": {}}).values
    np.testing.assert_array_equal(values, [[np.nan, np.nan, np.nan, 1]])


def test_later_events_of_a_unit_need_only_an_outcome():
    units = reader(unit="u", time="t", covariates=["x"], propensity="p", cluster="g")
    purchase = {"u": 1, "t": 5, "y": 2}
    for route in ROUTES.values():
        assert np.isnan(route(units, [purchase]).values).sum() == 4
    with pytest.raises(InputError, match="column 'x': the table has no such column"):
        ROUTES["csv"](units, [purchase | {"d": 1}])


@pytest.mark.parametrize(
    ("table", "says"),
    [
        ({"y": [1], "dd": [1]}, "column 'd': the table has no such column; did you mean 'dd'"),
        ({"y": [1, 2], "d": [1]}, "equally long"),
        ({"y": np.ones((2, 2)), "d": [0, 1]}, "not a column"),
        (pd.DataFrame([[1, 1, 1]], columns=["y", "y", "d"]), "2 columns of this name"),
        (pa.table({"y": [[1]], "d": [1]}), r"row 1, column 'y': \[1\] is not a number"),
        ([{"y": 1, "d": 1}, 5], "row 2: 5 is not an event"),
        ("y,d", "cannot read a str"),
    ],
)
def test_invalid_tables(table, says):
    with pytest.raises(InputError, match=says):
        reader().read(table)


def test_no_rows_make_an_empty_batch():
    batches = [reader().read([]), reader().read({"y": [], "d": []})]
    batches += [decode(reader(), b"[]", JSON, LIMIT), decode(reader(), b"y,d", CSV, LIMIT)]
    assert [batch.values.shape for batch in batches] == [(0, 2)] * 4


@pytest.mark.parametrize(("write", "media_type"), [(as_json, JSON), (as_ndjson, NDJSON)])
@pytest.mark.parametrize("extra", [0, "}, {", "} {", [{}, {}], [{"y": 0}, {"y": 1}], math.nan])
@pytest.mark.parametrize("block_bytes", [50, LIMIT])
def test_json_that_is_cut_short_is_refused_with_its_row(monkeypatch, write, media_type, extra, block_bytes):
    monkeypatch.setattr(json_text, "_BLOCK_BYTES", block_bytes)
    rows = [{"y": row, "extra": extra, "d": 1} for row in range(40)]
    assert decode(reader(), write(rows), media_type, LIMIT).values[:, 0].tolist() == list(range(40))
    with pytest.raises(InputError, match="row 40: the JSON is malformed or cut short"):
        decode(reader(), write(rows)[:-4], media_type, LIMIT)


@pytest.mark.parametrize(
    "form", ["[%s,]", "[%s", "[%s] x", "[%s %s]", "%s,%s", "%s,", "%s]", "[%s][%s]", " "]
)
def test_json_with_a_stray_or_missing_mark_is_refused(form):
    with pytest.raises(InputError, match="JSON"):
        decode(reader(), form.replace("%s", '{"y": 1, "d": 0}').encode(), JSON, LIMIT)


@pytest.mark.parametrize("name", ["größe", 'a "b"', "a\\b"])
def test_json_keys_that_need_escaping(name):
    assert ROUTES["json"](reader(covariates=[name]), [{name: 3, "y": 1, "d": 0}]).values.tolist() == [
        [3, 1, 0]
    ]


def test_predictions_need_the_modifiers_alone():
    layout = reader(model="cate", covariates=["x"], modifiers=["m", "k"], categorical=["k"]).layout
    batch = Reader(layout, only_modifiers=True).read({"m": 2, "k": "Web"})
    assert batch.values[0, 1] == 2
    assert batch.labels == {batch.values[0, 2]: "Web"}
    assert np.isnan(batch.values).sum() == 3
    assert np.isnan(Reader(reader().layout, only_modifiers=True).read([{"m": 2}]).values).all()
    with pytest.raises(InputError, match="row 1, column 'k': the modifier is missing"):
        Reader(layout, only_modifiers=True).read([{"m": 2}])


def test_reading_a_csv_does_not_import_numba(tmp_path):
    (tmp_path / "t.csv").write_text("y,d,c,u,t\n1,A,x,1,2024-01-01\nNA,B,,2,2024-01-02\n")
    script = (
        "import sys; from orthostream.data.readers import load;"
        "load('t.csv', dict(outcomes='y', treatment='d', control='A', covariates='c', unit='u', time='t'));"
        "sys.exit('numba' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("count", [1, 30])
def test_a_short_duration_in_nanoseconds_is_read_as_seconds(count):
    reader, span = (
        Reader(Layout(Spec.parse({"outcomes": ["y"], "treatment": "d"}))),
        np.timedelta64(1_500_000_000, "ns"),
    )
    for rows in ([{"y": span, "d": 1}] * count, {"y": [span] * count, "d": [1] * count}):
        assert reader.read(rows).values[:, 0].tolist() == [1.5] * count
    assert np.frombuffer(reader.pack_row({"y": span, "d": 1}, {}))[0] == 1.5
