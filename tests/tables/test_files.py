"""Files as people save them, and what `load` learns from a table."""

import gzip
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from orthostream.data.layout import Layout
from orthostream.data.readers import Reader, load
from orthostream.data.readers.formats import ARROW, CSV, JSON, NDJSON, PARQUET
from orthostream.errors import InputError
from orthostream.spec import Spec
from orthostream_server.decoding import decode, infer_spec
from tests.tables.routes import LIMIT, as_arrow, as_columns, as_csv, as_json, as_ndjson, as_parquet, reader

FIELDS = {
    "outcomes": ["order_value"],
    "treatment": "arm",
    "control": "old",
    "covariates": ["age", "city", "day"],
}
CLEAN = """arm,order_value,age,city,day,note
old,1234.5,31,Köln,2024-01-31,
new,-0.25,,New York,2024-02-01,"a, b"
new,12,45,,2024-02-02,c
"""
UNTIDY = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons and decimal points": CLEAN.replace(",", ";"),
    "thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "money": CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)"),
    "percent": CLEAN.replace("-0.25", "−25%"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "blank rows": CLEAN.replace("\n", '\n\n  \n,,,,,\n"","","","","",""\n'),
    "empty rows": CLEAN + ",,,,,\n",
    "title": 'Orders by arm, age and city\n"Exported today",,,,,\n\n' + CLEAN,
    "spaces": CLEAN.replace('"a, b"', "a").replace(",", " , "),
    "letter case": CLEAN.replace("order_value", "Order Value")
    .replace("arm", "ARM")
    .replace("new,12", "NEW,12"),
    "Unicode form": unicodedata.normalize("NFD", CLEAN).replace("New York", "New\u00a0York"),
    "NA spellings": CLEAN.replace(",,New", ",#N/A,New").replace("45,,", "45,NULL,"),
    "day first": CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-01", "1/2/2024"),
    "month first": CLEAN.replace("2024-01-31", "1/31/2024 12:00 AM").replace("2024-02-01", "2/1/2024"),
    "month names": CLEAN.replace("2024-01-31", "31 Jan 2024"),
    "a stray quote": CLEAN.replace(",c\n", ',5" screen\n'),
}


def load_text(tmp_path, content, fields=FIELDS):
    (tmp_path / "table").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(tmp_path / "table", fields)


@pytest.mark.parametrize(
    "times",
    [
        ("2025-03-01 9:05:00", "2025-03-12 21:05:00"),
        ("2025-3-1 9:05", "2025-3-12 21:05"),
        ("2025-03-01 9:05 AM", "2025-03-12 09:05:00 PM"),
        ("1-Mar-25 9:05", "12-MAR-25 21:05"),
    ],
)
def test_times_as_spreadsheets_show_them(tmp_path, times):
    fields = {"outcomes": ["y"], "treatment": "d", "time": "t"}
    spec, batch = load_text(tmp_path, "t,d,y\n{},0,1\n{},1,2\n".format(*times), fields)
    expected = np.array(["2025-03-01T09:05", "2025-03-12T21:05"], "M8[s]").astype(float)
    np.testing.assert_array_equal(batch.values[:, Layout(spec).time], expected)


def test_the_clean_file(tmp_path):
    spec, batch = load_text(tmp_path, CLEAN)
    assert (spec.arms, spec.categorical) == (["old", "new"], ["city"])
    expected = [[31, 1706659200, 1234.5, 0], [np.nan, 1706745600, -0.25, 1], [45, 1706832000, 12, 1]]
    np.testing.assert_array_equal(batch.values[:, [0, 2, 3, 4]], expected)


@pytest.mark.parametrize("style", UNTIDY)
def test_an_untidy_file_reads_as_the_clean_one(tmp_path, style):
    clean_spec, clean = load_text(tmp_path, CLEAN)
    spec, batch = load_text(tmp_path, UNTIDY[style])
    posted = decode(Reader(Layout(spec)), UNTIDY[style].encode(), CSV, LIMIT)
    assert spec == clean_spec
    assert batch.values.tobytes() == posted.values.tobytes() == clean.values.tobytes()


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (
            b"y;d;x\n1.234;0;1\n12;1;1\n",
            "row 1, column 'y': '1.234' could have decimals or a thousands separator",
        ),
        (b"y\td\tx\n1,234\t0\t1\n", "could have decimals or a thousands separator"),
        (b"y;d;x\n1,5;0;1\n2,5;0;1\n1.5;1;1\n", "row 3, column 'y': .* different decimal marks"),
        (b"y,d,x\n1,0,01/02/2024\n", "row 1, column 'x': .* whether the day or the month comes first"),
        (b"y,d,x\n1,0,1\n\n2,1", "row 2: '2,1' has 2 cells and the header has 3"),
        (b'y,d,x,note\n1,0,1,ok\n1,0,1,"cut\n2,1,1,ok\n', "row 2: a quote is not closed"),
        ("y,d,x\n1,0,1\n".encode("utf-16-le"), "save the file as CSV in UTF-8"),
        ("y,d,x\n1,ä,1\n".encode("latin-1"), "save it as UTF-8"),
        (gzip.compress(b"y,d,x\n1,0,1\n", mtime=0)[:-6], "gzip data is damaged or cut short"),
        (b"", "no header"),
    ],
)
def test_an_ambiguous_or_broken_file_is_explained(content, says):
    with pytest.raises(InputError, match=says):
        decode(reader(covariates=["x"]), content, CSV, LIMIT)


def test_each_column_may_have_its_own_decimal_mark():
    values = decode(reader(covariates=["x"]), b"y;d;x\n1,5;0;0.5\n1.000;1;1.234\n", CSV, LIMIT).values
    assert values.tolist() == [[0.5, 1.5, 0], [1.234, 1000, 1]]


ROWS = [
    {"Y": row / 4, "d": ["v10", "v2", "base"][row % 3], "c": "ab"[row % 2], "x": str(row), "id": 2**60 + row}
    for row in range(30)
]
TABLE = pa.table(as_columns(ROWS))


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("media_type", "content"),
    [
        (CSV, as_csv(ROWS)),
        (JSON, as_json(ROWS)),
        (NDJSON, as_ndjson(ROWS)),
        (ARROW, as_arrow(TABLE)),
        (PARQUET, as_parquet(TABLE)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_format_completes_the_spec_alike(tmp_path, media_type, content, packing):
    fields = {
        "outcomes": "y",
        "treatment": "d",
        "control": "base",
        "covariates": ["c", "x"],
        "event_id": "id",
    }
    spec, batch = load_text(tmp_path, packing(content), fields)
    assert (spec.arms, spec.categorical) == (["base", "v2", "v10"], ["c"])
    assert batch.values.tobytes() == load(ROWS, fields)[1].values.tobytes()
    assert infer_spec(packing(content), media_type, fields, LIMIT) == spec


def test_an_arrow_file(tmp_path):
    pd.DataFrame({"y": [1, 2], "d": [0, 1]}).to_feather(tmp_path / "table")
    assert load(tmp_path / "table", {"outcomes": "y", "treatment": "d"})[1].values.tolist() == [
        [1, 0],
        [2, 1],
    ]
    assert len(decode(reader(), (tmp_path / "table").read_bytes(), ARROW, LIMIT)) == 2


def completed(d=(0, 1), x=None, **fields):
    table = {"d": list(d) if x is None else [0] * len(x), "x": [0] * len(d) if x is None else x}
    return load(
        table | {"y": [1] * len(table["d"])}, {"outcomes": "y", "treatment": "d", "covariates": "x"} | fields
    )[0]


@pytest.mark.parametrize(
    ("d", "fields", "arms"),
    [
        ([1, 1, None], {}, ["0", "1"]),
        (["TRUE", "FALSE"], {}, ["false", "true"]),
        (["0", "1", "None"], {}, ["0", "1"]),
        (["mail", "None", "NA"], {"control": "mail"}, ["mail", "None"]),
        ([10, 2.0, 0, -1], {"control": 0}, ["0", "-1", "2", "10"]),
        ([0.5, 1.5], {"model": "plm"}, None),
        (["b", "a"], {"model": "plm", "control": "b"}, ["b", "a"]),
        (["A"], {"control": "A", "allocation": {"A": 0.5, "B": 0.5}}, ["A", "B"]),
    ],
)
def test_arms_come_from_the_table(d, fields, arms):
    assert completed(d, **fields).arms == arms


def test_the_arms_of_late_are_the_instruments():
    table = {"y": [1, 2], "d": [0, 1], "z": ["offer", "not"]}
    fields = {"model": "late", "outcomes": "y", "treatment": "d", "instrument": "z", "control": "not"}
    assert load(table, fields)[0].arms == ["not", "offer"]


@pytest.mark.parametrize(
    ("d", "fields", "says"),
    [
        (["B", "A"], {}, "set control to one of 'A', 'B'"),
        (["B", "A"], {"model": "plm"}, "set control to one of 'A', 'B'"),
        (["B", "A"], {"control": "C"}, "control 'C' must be one of 'A', 'B'"),
        (["A", "A"], {"control": "A"}, "every row is in arm 'A'"),
        (["A", "B", "B."], {"control": "A"}, "looks like a slip"),
        (np.linspace(0, 1, 100), {}, "more than 20 arms; for a numeric treatment, use model 'plm'"),
    ],
)
def test_arms_are_never_guessed(d, fields, says):
    with pytest.raises(InputError, match=says):
        completed(d, **fields)


@pytest.mark.parametrize(
    ("x", "is_category"),
    [
        (["a", None, "b"], True),
        (["yes", "no"], True),
        (["1", "2", "3+"] * 10, True),
        (pd.Series([1, 2], dtype="category"), True),
        (pd.Series(pd.cut([1, 5, np.nan], 2)), True),
        (pa.array([None] * 9_000 + ["rare"]), True),
        (pa.array([f"level {level}" for level in range(100_000)]), True),
        (["1", "NA", "2.5"], False),
        (["TRUE", "FALSE"], False),
        (["2024-01-01", ""], False),
    ],
)
def test_text_columns_are_categories(x, is_category):
    assert completed(x=x).categorical == ["x"] * is_category


@pytest.mark.parametrize("size", [4, 10_000])
def test_a_stray_word_among_numbers_is_an_error(size):
    with pytest.raises(InputError, match=f"row {size + 1}, column 'x': 'oops' is not a number"):
        completed(x=pa.array([*map(str, range(size)), "oops"]))


def test_a_missing_file_or_key_is_refused(tmp_path):
    fields = {"outcomes": "y", "treatment": "d"}
    with pytest.raises(InputError, match="No such file"):
        load(tmp_path / "absent.csv", fields)
    with pytest.raises(InputError, match="row 2, column 'y': the event has no such key"):
        load([{"y": 1, "d": 0}, {"d": 1}], fields)


def test_a_file_of_spreadsheet_day_numbers_is_not_read_as_seconds(tmp_path):
    (tmp_path / "log.csv").write_text("u,t,d,y\na,45717.375,0,\nb,45717.5,1,\na,45730.25,,3\n")
    fields = {"outcomes": ["y"], "treatment": "d", "unit": "u", "time": "t", "window": 3600}
    with pytest.raises(InputError, match="day number"):
        load(tmp_path / "log.csv", fields)


def test_a_body_of_day_numbers_is_refused_unless_they_may_well_be_seconds():
    def posted(time, window):
        spec = Spec.parse({"outcomes": ["y"], "treatment": "d", "unit": "u", "time": "t", "window": window})
        return decode(Reader(Layout(spec)), f"u,t,d,y\na,{time},0,\n".encode(), CSV, LIMIT)

    assert len(posted(45717, 3_600)) == len(posted(12.5, 86_400)) == 1
    for time, window in ((45717.375, 3_600), (45717, 86_400)):
        with pytest.raises(InputError, match="day number"):
            posted(time, window)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_stray_quotes_never_swallow_rows(ending):
    def posted(*notes):
        text = "y,d,note\n" + "".join(f"1,0,{note}\n" for note in notes)
        layout = Layout(Spec.parse({"outcomes": ["y"], "treatment": "d"}))
        return decode(Reader(layout), text.replace("\n", ending).encode(), CSV, LIMIT)

    with pytest.raises(InputError, match=r"row 2.*quote is not closed"):
        posted('"two\nlines"', '"abc', "x", '"def', "z")
    assert len(posted('"Best" shop', '5" x')) == 2
    assert len(posted('"a ""b""\n\nc"', '"Best" shop', '"' + "long\n" * 30_000 + '"')) == 3


def test_a_last_row_of_totals_is_not_taken_for_an_arm(tmp_path):
    path, fields = tmp_path / "events.csv", {"outcomes": ["y"], "treatment": "d", "control": "A"}
    path.write_text("d,y\nA,1\nB,2\nTotal,3\n")
    with pytest.raises(InputError, match=r"row 3.*totals"):
        load(path, fields)
    path.write_text("d,y\nA,1\nTotal,2\nTotal,3\n")
    assert load(path, fields)[0].arms == ["A", "Total"]


@pytest.mark.parametrize("write", [as_json, as_ndjson])
def test_a_json_file_must_have_every_outcome_somewhere(write):
    with pytest.raises(InputError, match="column 'z': the table has no such column"):
        load(write([{"y": 1, "d": 0}]), {"outcomes": ["y", "z"], "treatment": "d"})
