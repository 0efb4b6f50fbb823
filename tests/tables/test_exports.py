"""What spreadsheets, warehouses and other libraries write gives the clean table's values."""

import bz2
import io
import zipfile
from datetime import date, datetime, timedelta
from decimal import Decimal

import duckdb
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from orthostream.data.readers import load
from orthostream.data.readers.columns import read_leniently
from orthostream.data.readers.files import open_frame
from orthostream.data.readers.formats import ARROW, CSV, JSON, WORKBOOK
from orthostream.errors import InputError, LimitError
from orthostream_server.decoding import decode
from tests.tables.routes import LIMIT, ROUTES, as_arrow, as_csv, as_parquet, reader

FIELDS = {
    "outcomes": ["y"],
    "treatment": "d",
    "control": "A",
    "arms": ["A", "B"],
    "segments": ["s"],
    "time": "t",
}
READER = reader(**FIELDS)
START = datetime(2025, 3, 10)
ROWS = [{"y": i / 4, "d": "AB"[i // 30], "s": "xy"[i % 2], "t": START + timedelta(days=i)} for i in range(60)]
CLEAN = READER.read(ROWS).to_bytes()


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def workbook(change=lambda book: None):
    book = openpyxl.Workbook()
    for row in [[], [None, "Orders"], [None, *ROWS[0]], *([None, *row.values()] for row in ROWS)]:
        book.active.append(row)
    change(book)
    return written(book.save)


def archive(**members):
    def write(sink):
        with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, content in members.items():
                zipped.writestr(name, content)

    return written(write)


def polars_table():
    types = {"y": pl.Decimal(10, 2), "d": pl.Enum(["B", "unused", "A"]), "s": pl.Categorical, "t": pl.Date}
    return pl.DataFrame(ROWS).cast(types)


def duckdb_table():
    rows = pa.Table.from_pylist(ROWS)  # noqa: F841, which the query reads
    return duckdb.sql(
        "select y::decimal(9, 2) y, d::enum('A', 'B') d, s, t::timestamp_ns t, [1] more from rows"
    )


def encoded():
    table = pa.Table.from_pylist([row | {"y": Decimal(row["y"])} for row in [ROWS[0], *ROWS]])
    runs = {name: pc.run_end_encode(table[name]) for name in "dst"}
    return pa.table(runs | {"y": table["y"].dictionary_encode()})[1:]


FILES = {
    "workbook": workbook,
    "workbook with notes": lambda: workbook(
        lambda book: book.create_sheet("Notes", 0).append(["y", "is spend"])
    ),
    "merged cells": lambda: workbook(lambda book: book.active.merge_cells("C4:C33")),
    "zip": lambda: archive(**{"out/rows.csv": as_csv(ROWS), "__MACOSX/._rows.csv": "", "README.txt": ""}),
    "zipped workbook": lambda: archive(**{"rows.xlsx": workbook()}),
    "bzip2": lambda: bz2.compress(as_csv(ROWS)),
    "zstd": lambda: pa.compress(as_csv(ROWS), "zstd", asbytes=True),
    "UTF-16": lambda: as_csv(ROWS).decode().encode("utf-16"),
    "polars' Arrow file": lambda: written(polars_table().write_ipc),
    "polars' compressed file": lambda: written(
        lambda sink: polars_table().write_ipc(sink, compression="lz4")
    ),
    "polars' Arrow stream": lambda: written(polars_table().write_ipc_stream),
    "polars' Parquet": lambda: written(polars_table().write_parquet),
    "DuckDB's Arrow": lambda: as_arrow(pa.table(duckdb_table())),
    "runs and decimals": lambda: as_arrow(encoded()),
}


@pytest.mark.parametrize("name", FILES)
def test_files(name):
    body = FILES[name]()
    assert load(body, FIELDS)[1].to_bytes() == decode(READER, body, CSV, LIMIT).to_bytes() == CLEAN


@pytest.mark.parametrize("table", [polars_table, lambda: polars_table().lazy(), duckdb_table, encoded])
def test_tables(table):
    assert load(table(), FIELDS)[1].to_bytes() == CLEAN


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "style",
    ["%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M%S", "%Y-%m-%d %H:%M:%S.000 +0000", "%d/%m/%Y", "%m/%d/%y %H:%M"],
)
def test_times(route, style):
    spell = int if style[2] == "%" and "json" in route else str
    rows = [row | {"t": spell(row["t"].strftime(style))} for row in ROWS]
    assert ROUTES[route](READER, rows).to_bytes() == CLEAN


def test_a_compact_date_is_told_from_a_count_of_seconds():
    def times(*values):
        return READER.read([ROWS[0] | {"t": value} for value in values]).values[:, -1].tolist()

    assert times(20250310) == times("2025-03-10 01:00:00 +01:00") == times(START)
    assert times(20250310, 20250350, 20250390) == [20250310, 20250350, 20250390]
    assert times(2025031012) == [2025031012]
    with pytest.raises(InputError, match="row 3, column 't': '20251310' is not a date"):
        times(20250310, 20250311, 20251310)
    with pytest.raises(InputError, match="row 2, column 't': 20250231 is not a time"):
        times(20250310, 20250231)
    with pytest.raises(InputError, match="whether the day or the month"):
        times("25/03/14", "25/03/15")


@pytest.mark.parametrize("words", ["tf", "YN", ["yes", "no"]])
def test_answers_are_ones_and_zeros(words):
    spec, batch = load({"y": list(words), "d": list(words)}, {"outcomes": "y", "treatment": "d"})
    assert (spec.arms, batch.values.tolist()) == (["false", "true"], [[1, 1], [0, 0]])


def test_exposures_alone_are_taken_unless_the_outcome_seems_misspelt():
    units = reader(outcomes=["revenue"], unit="u", time="t")
    assert len(units.read({"u": [1], "t": [5], "d": [1]})) == 1
    with pytest.raises(InputError, match="did you mean 'revenu'"):
        units.read({"u": [1], "t": [5], "d": [1], "revenu": [2]})


@pytest.mark.parametrize("route", ["dicts", "polars", "parquet", "json", "csv"])
@pytest.mark.parametrize(("typed", "shown"), [(1.0000001, "1.0000001"), ("150%", "'150%'")])
def test_a_refusal_shows_the_value_as_it_was_typed(route, typed, shown):
    with pytest.raises(InputError, match=f"'p': {shown} is not a probability"):
        ROUTES[route](reader(propensity="p"), [{"y": 1, "d": 1, "p": typed}])


def test_an_identifier_that_a_spreadsheet_rounded_is_refused():
    with pytest.raises(InputError, match="lost digits"):
        decode(reader(cluster="u"), b"y,d,u\n1,0,1.23457E+17\n", CSV, LIMIT)


def test_a_row_of_totals_under_a_file_is_left_out(tmp_path):
    (tmp_path / "t.csv").write_text(
        "id,y,d\n" + "".join(f"{i},{i},{i / 2}\n" for i in range(20)) + "Total,190,95\n"
    )
    assert len(load(tmp_path / "t.csv", {"outcomes": "y", "treatment": "d", "model": "plm"})[1]) == 20


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (lambda: written(pd.DataFrame({"y": [1]}).to_stata), "a Stata file.*export delimited"),
        (lambda: b"$FL2@(#) IBM SPSS STATISTICS", "an SPSS file"),
        (lambda: archive(**{"a.csv": "y", "b.csv": "y"}), "holds 'a.csv', 'b.csv'"),
        (lambda: workbook(lambda book: book.copy_worksheet(book.active)), "'Sheet', 'Sheet Copy' could each"),
        (lambda: workbook()[:-200], "damaged or cut short"),
    ],
)
def test_what_is_not_read_is_named(body, says):
    for read in (lambda: load(body(), FIELDS), lambda: decode(READER, body(), JSON, LIMIT)):
        with pytest.raises(InputError, match=says):
            read()


def test_the_service_measures_archives_workbooks_and_arrow_files():
    bombs = [
        (CSV, archive(**{"rows.csv": b"0,0\n" * 1_000_000})),
        (WORKBOOK, workbook(lambda book: book.active.cell(1_000_000, 90, 1))),
        (
            ARROW,
            written(lambda sink: pl.DataFrame({"y": np.zeros(10**6)}).write_ipc(sink, compression="zstd")),
        ),
    ]
    for media_type, body in bombs:
        with pytest.raises(LimitError):
            decode(READER, body, media_type, 1 << 20)


def test_a_lenient_reading_marks_what_it_cannot_read():
    numbers = read_leniently("number", pa.array(["oops", "2", None, "t", "1e200", "NA"]))
    np.testing.assert_array_equal(numbers, [np.inf, 2, np.nan, 1, np.inf, np.nan])
    times = ["soon", "20250310", "20250310000000", "1741564800000", "2025-03-10 01:00:00 +0100"]
    assert read_leniently("time", pa.array(times)).tolist() == [np.inf] + [1741564800] * 4


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#NAME?", "#NV", "#WERT!", "#N/D", "#¡DIV/0!"])
def test_a_failed_formula_is_missing_in_a_csv_as_it_is_in_a_workbook(error):
    fields = {"outcomes": ["y"], "treatment": "arm", "covariates": ["x"], "segments": ["shop"]}
    rows = "arm,y,x,shop\n0,1,{0},a\n1,{0},2,b\n{0},3,4,a\n1,5,6,{0}\n"
    saved, blank = (load(rows.format(cell).encode(), fields)[1].values for cell in (error, ""))
    np.testing.assert_array_equal(saved, blank)
    assert np.isnan(read_leniently("identifier", pa.array([error] * 200))).all()


def read_arrow(source):
    return pa.table(open_frame(source, None).columns)


def test_every_column_can_be_read_without_a_spec():
    nested = pa.table({"user": ["a"], "properties": [{"total": 2.5}]})
    assert read_arrow(as_parquet(nested)) == read_arrow(nested.to_pylist()) == nested
    assert read_arrow(b"Orders\n\nday;n\n2025-03-01;07\n").to_pylist() == [{"day": "2025-03-01", "n": "07"}]
    assert read_arrow(workbook())["t"][0].as_py() == date(2025, 3, 10)
