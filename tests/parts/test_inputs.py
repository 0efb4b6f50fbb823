"""Large files, folders and globs are read in pieces, to the same effect as a table in memory."""

import gzip
import json
import math
import tempfile
import zipfile
from unittest.mock import Mock

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from orthostream import InputError, fit, scores
from orthostream.data.readers import json_text
from orthostream.errors import LimitError
from orthostream.estimator import fit_stream
from tests.parts.tables import AB, DAY, assert_same_report, event_log, in_small_parts, users

SPEC = {"outcomes": ["y"], "treatment": "arm", "control": "A", "segments": ["country"]}
TABLE = users(22_000).sort_by("arm")
# Text that looks like the end of a row or of an event.
NOTES = pl.Series("note", ['a "b"\n},{"c', "plain", "\\", "}\n{"]).gather(np.arange(len(TABLE)) % 4)
FRAME = pl.DataFrame(TABLE).with_columns(NOTES)


@pytest.fixture(scope="module")
def expected():
    return fit(TABLE, **SPEC)


@pytest.fixture(autouse=True)
def small_parts(expected, monkeypatch):
    in_small_parts(monkeypatch)


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("users.csv", FRAME.write_csv())


def nested_json(path):
    events = [{"items": [{"items": 1}, {"items": 2}]} | row for row in FRAME.to_dicts()]
    events[12_345]["items"] = math.nan
    path.write_text(json.dumps(events, indent=1))


def objects_in_two_styles(path):
    rows = FRAME.to_dicts()
    pretty = (json.dumps({"page": {"path": "/"}} | row, indent=0).replace("},\n", "}\n,") for row in rows[2:])
    path.write_text("\n".join([*map(json.dumps, rows[:2]), *pretty]))


WRITERS = {
    "parquet": lambda path: pq.write_table(TABLE, path, row_group_size=1_500),
    "one row group": lambda path: pq.write_table(TABLE, path),
    "arrow": lambda path: pyarrow.feather.write_feather(TABLE, path, chunksize=5_000),
    "csv": FRAME.write_csv,
    "title and semicolons": lambda path: path.write_text(
        "Users\n" + FRAME.write_csv(separator=";", decimal_comma=True)
    ),
    "gzip": lambda path: path.write_bytes(gzip.compress(FRAME.write_csv().encode(), 1)),
    "zip": zipped,
    "utf-16": lambda path: path.write_text(FRAME.write_csv(separator="\t"), "utf-16"),
    "ndjson": FRAME.write_ndjson,
    "ndjson with a mark": lambda path: path.write_text(FRAME.write_ndjson(), "utf-8-sig"),
    "json": nested_json,
    "objects on one line, then on several": objects_in_two_styles,
    "json with a late NaN": lambda path: path.write_text(FRAME.write_json()[:-2] + ',"x":NaN}]', "utf-8-sig"),
}


@pytest.mark.parametrize("form", WRITERS)
def test_a_large_file_gives_the_tables_result(form, expected, tmp_path):
    WRITERS[form](tmp_path / "users")
    assert_same_report(expected, fit(tmp_path / "users", **SPEC))


def test_a_folder_as_spark_writes_it_and_a_glob(expected, tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, partition_cols=["arm"])
    (tmp_path / "_SUCCESS").write_text("done")
    (tmp_path / "arm=A" / ".part.crc").write_text("no table")
    (tmp_path / "README.md").write_text("Our users")
    assert_same_report(expected, fit(tmp_path, **SPEC))
    assert_same_report(expected, fit(f"{tmp_path}/**/*.parquet", **SPEC))
    with pytest.raises(InputError, match="there is no table in"):
        fit(f"{tmp_path}/*.csv", **SPEC)


def test_exposures_and_outcomes_in_files_of_their_own(tmp_path):
    log, spec = pl.DataFrame(event_log(3_000)), AB | {"unit": "user", "time": "time", "window": "3d"}
    log.drop_nulls("arm").drop("y").write_csv(tmp_path / "exposures.csv")
    log.drop_nulls("y").select("user", "time", "y").write_parquet(tmp_path / "orders.parquet")
    assert_same_report(fit(log, **spec), fit(tmp_path, **spec))


def test_a_piece_takes_the_style_of_dates_that_only_others_show(tmp_path):
    log = (
        pl.DataFrame(event_log(3_000))
        .with_columns(pl.from_epoch(pl.col("time").cast(int) - 12 * DAY))
        .sort("time")
    )
    log.write_csv(tmp_path / "log.csv", datetime_format="%d/%m/%Y %H:%M:%S")
    spec = AB | {"unit": "user", "time": "time", "window": "3d"}
    assert_same_report(fit(log, **spec), fit(tmp_path / "log.csv", **spec))


def test_a_last_row_of_totals_is_left_out(tmp_path):
    frame, spec = (
        FRAME.select("before", "y").drop_nulls(),
        {"outcomes": ["y"], "treatment": "before", "model": "plm"},
    )
    pl.concat([frame, frame.sum()]).write_csv(tmp_path / "users.csv")
    assert fit(tmp_path / "users.csv", **spec).n == len(frame)
    pl.concat([frame[:50], frame[:50].sum()]).write_csv(tmp_path / "a few more.csv")
    frame[:20].write_csv(tmp_path / "without totals.csv")
    assert fit(tmp_path, **spec).n == len(frame) + 70


@pytest.mark.parametrize("pattern", ["*", "**", "**/*.parquet"])
def test_a_glob_passes_over_what_spark_leaves_behind(pattern, tmp_path):
    folder = tmp_path / "_exports"
    (folder / "_temporary" / "0").mkdir(parents=True)
    for place in (folder, folder / "_temporary" / "0"):
        pq.write_table(users(300), place / "part-0.parquet")
    assert fit(folder / pattern, **AB).n == fit(users(300), **AB).n


@pytest.mark.parametrize("form", ["csv", "parquet", "ndjson"])
def test_a_bad_value_is_named_with_its_file_row_and_column(form, tmp_path):
    spoilt = FRAME.with_columns(FRAME["y"].cast(str).scatter(20_123, "oops"))
    getattr(FRAME, f"write_{form}")(tmp_path / f"1.{form}")
    getattr(spoilt, f"write_{form}")(tmp_path / f"2.{form}")
    with pytest.raises(InputError, match=rf"2\.{form}', row 20124, column 'y': 'oops' is not a number"):
        fit(tmp_path, **SPEC)


def test_faults_of_a_files_form_are_named_with_their_row(tmp_path):
    lines = pl.DataFrame(TABLE).write_csv().splitlines()
    (tmp_path / "users.csv").write_text("\n".join([*lines[:15_000], "A,1", *lines[15_000:]]))
    with pytest.raises(InputError, match=r"^row 15000: 'A,1' has 2 cells"):
        fit(tmp_path / "users.csv", **SPEC)
    (tmp_path / "users.csv").write_text("\n".join([*lines, "Total,,,,,5"]))
    with pytest.raises(InputError, match=r"^row 22001, column 'arm': this looks like a row of totals"):
        fit(tmp_path / "users.csv", **SPEC)
    with pytest.raises(InputError, match=r"column 'countri'.*did you mean 'country'"):
        fit(tmp_path / "users.csv", **SPEC | {"segments": ["countri"]})


def test_a_large_json_array_that_is_cut_short_is_refused_with_its_row(tmp_path):
    (tmp_path / "users.json").write_text(FRAME[:12_000].write_json()[:-9])
    with pytest.raises(InputError, match=r"^row 12000: the JSON is malformed or cut short"):
        fit(tmp_path / "users.json", **SPEC)


def test_a_large_json_array_is_left_to_the_standard_library_only_around_a_nan(tmp_path, monkeypatch):
    slow = Mock(wraps=json_text.from_dicts)
    monkeypatch.setattr(json_text, "from_dicts", slow)
    (tmp_path / "users.json").write_text(FRAME.write_json().replace('"before":', '"before":NaN,"was":', 1))
    assert fit(tmp_path / "users.json", **SPEC).n == fit(TABLE, **SPEC).n
    assert 0 < sum(len(call.args[0]) for call in slow.call_args_list) < 1_000


def test_an_arm_of_one_row_is_found():
    table = pa.concat_tables([TABLE[:9_000], TABLE[:1].set_column(0, "arm", [["C"]]), TABLE[9_000:]])
    assert {arm.arm: arm.count for arm in fit(table, **SPEC).arms}["C"] == 1


def test_progress_reaches_the_end_of_each_activity():
    told = {}
    fit_stream(TABLE, SPEC, progress=lambda done, total, activity: told.update({activity: done / total}))
    assert told == dict.fromkeys(["Reading", "Sampling", "Learning", "Scoring"], 1)


def test_a_temporary_folder_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(LimitError, match="set TMPDIR"):
        fit(event_log(5_000), **AB, unit="user")


@pytest.mark.parametrize("gap", [None, ""])
def test_a_covariate_that_is_nearly_empty_is_still_found_to_hold_categories(gap):
    coupons = [gap] * len(TABLE)
    coupons[9_001] = coupons[15_002] = "VIP"  # between the rows of the survey's even spread
    table = TABLE.append_column("coupon", [coupons])
    assert fit_stream(table, AB | {"covariates": ["coupon"], "learner": "linear"}).spec.categorical == [
        "coupon"
    ]


def test_scores_reads_a_folder_or_a_glob_in_the_order_of_its_files(tmp_path):
    table, spec = users(900), AB | {"covariates": ["before", "country"], "learner": "linear"}
    for at in range(3):
        pq.write_table(table.slice(300 * at, 300), tmp_path / f"{at}.parquet")
    for path in (tmp_path, tmp_path / "*.parquet"):
        np.testing.assert_allclose(scores(path, **spec)["score"], scores(table, **spec)["score"])
