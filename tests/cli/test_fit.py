import json
import subprocess
import sys
from pathlib import Path

import pytest

import orthostream

FLAGS = "--outcome y --treatment d --covariates w0,w1"


def test_json_is_the_librarys_result(run, table):
    table.to_parquet("events.parquet")
    shown = json.loads(run(f"fit events.parquet {FLAGS} --seed 3 --json").stdout)
    expected = orthostream.fit(table, outcomes=["y"], treatment="d", covariates=["w0", "w1"], seed=3)
    assert shown == expected.to_dict()
    lower, upper = shown["effects"][0]["cs"]
    assert 0.5 < lower < 1 < upper < 1.5


def test_flags_repeat_split_at_commas_and_override_the_spec_file(run, table):
    table.assign(d=["new", "old"] * 500).to_csv("events.csv")
    Path("spec.json").write_text(json.dumps({"outcomes": ["absent"], "treatment": "d", "control": "old"}))
    line = "fit events.csv --spec spec.json --outcome y,w0 --outcome w1 --allocation old=0.5,new=0.5"
    shown = json.loads(run(f"{line} --json").stdout)
    assert [(e["outcome"], e["arm"]) for e in shown["effects"]] == [
        ("y", "new"),
        ("w0", "new"),
        ("w1", "new"),
    ]
    assert run(line).stdout.startswith(shown["verdict"]["message"][:30])


def test_the_report_holds_the_printed_estimate(run, table):
    table.to_csv("events.csv")
    shown = json.loads(run(f"fit events.csv {FLAGS} --json --report report.html").stdout)
    assert str(shown["theta"][0])[:8] in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("fit events.csv --treatment d", "--outcome"),
        ("fit events.csv --outcome y --treatment d", "row 2, column 'y'"),
        ("fit events.csv --outcome yy --treatment d", "'yy'"),
        ("fit events.csv --spec events.csv", "is not JSON"),
        ("fit events.csv --outcome y --treatment d --learner tree", "learner"),
        ("send events.csv --stream s --url localhost:8000", "must look like http://"),
        ("serve --data-dir here --redis-url redis://127.0.0.1", "not both"),
    ],
)
def test_an_error_is_one_line_on_stderr(run, line, expected):
    Path("events.csv").write_text("y,d\n1,0\n\x1b[2Joops,1\n")
    outcome = run(line, status=1)
    assert outcome.stdout == ""
    assert expected in outcome.stderr
    assert outcome.stderr.removesuffix("\n").isprintable()


def test_a_report_never_replaces_the_data(run):
    Path("events.csv").write_text("y,d\n1,0\n")
    run("fit events.csv --outcome y --treatment d --report ./events.csv", status=2)
    assert Path("events.csv").read_text() == "y,d\n1,0\n"


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "orthostream_server.cli", "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split()[-1] for line in log.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "numba", "pyarrow", "pydantic", "fastapi", "httpx", "rich"}
