"""What a file holds and what a stream would make of it, before anything is created."""

import io
import json

import numpy as np
import openpyxl
import pytest

TEST = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
CSV = {"Content-Type": "text/csv"}


def log(user_column="user_id", users=300, visits=3):
    rng = np.random.default_rng(0)
    arms = rng.choice(["A", "B"], users)
    rows = [
        f"u{user},2025-03-{1 + user % 10 + visit:02}T10:00:00Z,{arms[user]},{rng.integers(18, 70)},{rng.random():.2f}"
        for visit in range(visits)
        for user in range(users)
    ]
    return "\n".join([f"{user_column},seen,variant,age,revenue", *rows]), arms


def previewed(server, text, spec):
    response = server.http.post(
        "/v1/previews/stream", params={"spec": json.dumps(spec)}, content=text, headers=CSV
    )
    return response.raise_for_status().json()


def test_columns_are_those_that_the_reader_finds_under_a_title(server):
    text = (
        '\ufeffExport of March\n\nvariant;"price, net";day\n'
        + "A;1,50;01.03.2025\na ;2,00;02.03.2025\nB;n/a;\n"
    )
    found = server.http.post("/v1/previews/columns", content=text.encode("utf-16")).json()
    kinds = [(column["name"], column["kind"]) for column in found["columns"]]
    assert kinds == [("variant", "label"), ("price, net", "number"), ("day", "time")]
    assert (found["rows"], found["columns"][0]["levels"]) == (3, {"A": 2, "B": 1})


def test_a_workbooks_columns_are_those_of_its_table_and_not_of_its_notes(server):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Read me first"])
    book.create_sheet("Data").append(["variant", "revenue"])
    book["Data"].append(["A", 1])
    book.save(saved)
    found = server.http.post("/v1/previews/columns", content=saved.getvalue()).json()
    assert [column["name"] for column in found["columns"]] == ["variant", "revenue"]


@pytest.mark.parametrize("column", ["user_id", "who"])
def test_a_forgotten_user_is_noticed_by_its_name_or_by_its_repeats(server, column):
    [problem] = [
        p for p in previewed(server, log(column)[0], TEST)["problems"] if p["code"] == "repeated_users"
    ]
    assert problem["serious"]
    assert f"{column!r} has 300 values in 900 rows" in problem["message"]


def test_a_row_for_each_user_has_no_problem_and_nothing_is_stored(server):
    before = server.http.get("/v1/streams").json()["streams"]
    assert previewed(server, log(visits=1)[0], TEST)["problems"] == []
    assert len(server.http.get("/v1/streams").json()["streams"]) == len(before)


def test_users_are_counted_once_in_their_arms(server):
    text, arms = log()
    found = previewed(server, text, TEST | {"unit": "user_id", "time": "seen", "window": "3d"})
    assert (found["rows"], found["observations"]) == (900, 300)
    assert found["arms"] == {arm: int((arms == arm).sum()) for arm in "AB"}
    assert [(problem["code"], problem["serious"]) for problem in found["problems"]] == [
        ("open_windows", False)
    ]


def test_a_wrong_split_and_rows_that_would_be_skipped_are_found(server):
    found = previewed(server, log(visits=1)[0], TEST | {"allocation": {"A": 0.9, "B": 0.1}})
    assert [problem["code"] for problem in found["problems"]] == ["sample_ratio_mismatch"]
    found = previewed(server, "variant,revenue\n" + "A,\nB,\n,3\n" * 20, TEST)
    assert (found["observations"], found["skipped"]) == (0, {"missing_treatment": 20, "missing_outcome": 40})
    assert found["problems"][0]["code"] == "rows_left_out"


def test_several_files_in_one_body_are_taken_all_or_none_and_a_refusal_names_its_file(server, name):
    def post(path, **files):
        query = {
            "file": list(files),
            "size": [len(text) for text in files.values()],
            "spec": json.dumps(TEST),
        }
        return server.http.post(path, params=query, content="".join(files.values()))

    old, new = ("variant,revenue\n" + "".join(f"{arm},{k}\n" for k in range(100)) for arm in "AB")
    found = post("/v1/previews/stream", old=old, new=new).json()
    assert (found["arms"], found["problems"]) == ({"A": 100, "B": 100}, [])
    server.http.put(f"/v1/streams/{name}", json=TEST).raise_for_status()
    path = f"/v1/streams/{name}/files"
    refusal = post(path, old=old, new=new + "B,lots\n").json()
    assert refusal["message"].startswith("file 'new', row 101, column 'revenue'")
    assert post(path, old=old, new=new, again=old).json() == {"accepted": 200, "rows": 300}
    edited = post(path, old=old, new=new.replace("B,7\n", "B,8\n"))
    assert (edited.status_code, edited.json()["message"][:10]) == (409, "file 'new'")
    assert server.http.post(path, params={"file": "a", "size": 3}, content=old).status_code == 422
