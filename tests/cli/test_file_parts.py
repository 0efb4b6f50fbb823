"""Which rows of a file are new, given the files that came before it."""

import numpy as np
import pytest

from orthostream.data.layout import Layout
from orthostream.spec import Spec
from orthostream_server.uploads.fingerprints import row_hashes
from orthostream_server.uploads.parts import KnownPart, ParsedFile, UnclearFile

LAYOUT = Layout(Spec.parse({"outcomes": ["y"], "treatment": "d"}))
OUTCOMES = {
    "measured": lambda rng, n: rng.normal(size=n),
    "mostly zero": lambda rng, n: rng.gamma(2, 20, n).round(2) * (rng.random(n) < 0.1),
    "counts": lambda rng, n: rng.poisson(3, n),
    "yes or no": lambda rng, n: rng.random(n) < 0.05,
}


def rows(kind, n, seed=0):
    rng = np.random.default_rng(seed)
    return np.c_[OUTCOMES[kind](rng, n), rng.integers(0, 2, n)].astype(float)


def added(*files, layout=LAYOUT, from_row=None):
    """How many rows each file adds. `from_row` is for the last."""
    known, counts = [], []
    for values in files:
        tasks = ParsedFile(layout, values, "file").tasks(known, from_row if values is files[-1] else None)
        known += [KnownPart(task.part, task.part.rows) for task in tasks]
        counts.append(sum(len(task.rows) for task in tasks if task.rows is not None))
    return counts


def test_the_hashes_of_rows_are_fixed():
    assert row_hashes(LAYOUT, np.array([[2.5, 1], [-0.0, np.nan]])).tolist() == [
        9957721688887440470,
        13652455238834556846,
    ]  # streams keep them


@pytest.mark.parametrize("kind", OUTCOMES)
def test_pieces_and_the_whole_count_once(kind):
    whole = rows(kind, 3_000)
    assert added(whole[:900], whole[900:1_000], whole[:2_000], whole[1_000:2_000], whole) == [
        900,
        100,
        1_000,
        0,
        1_000,
    ]


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize(
    "change",
    [
        lambda v: np.r_[1 - v[:1], v[1:2_500]],
        lambda v: np.r_[v[:1_999], 1 - v[1_999:2_000]],
        lambda v: np.delete(v[:2_500], range(700, 710), axis=0),
        lambda v: v[:600],
        lambda v: v[1_400:],
    ],
    ids=["first row edited", "last row edited", "rows removed", "cut short", "overlapping"],
)
def test_a_changed_file_is_refused(kind, change):
    whole = rows(kind, 3_000)
    with pytest.raises(UnclearFile):
        added(whole[:2_000], change(whole))


@pytest.mark.parametrize("kind", OUTCOMES)
@pytest.mark.parametrize("by_arm", [False, True])
def test_unrelated_files_all_count(kind, by_arm):
    sizes = [50, 300, 2_000, 40, 2_000, 10_000, 300] * 3
    files = [rows(kind, size, seed) for seed, size in enumerate(sizes)]
    files = [values[values[:, 1].argsort(kind="stable")] if by_arm else values for values in files]
    assert added(*files) == sizes


@pytest.mark.parametrize(("kind", "size"), [("measured", 10), ("counts", 25), ("yes or no", 60)])
def test_a_short_file_with_an_edit_is_refused(kind, size):
    whole = rows(kind, 2 * size)
    with pytest.raises(UnclearFile):
        added(whole[:size], np.r_[whole[:4], 1 - whole[4:5], whole[5:]])


def test_a_short_start_that_may_be_chance_is_not_guessed_at():
    whole = rows("yes or no", 100)
    with pytest.raises(UnclearFile, match="by chance") as refusal:
        added(whole[:3], whole)
    assert added(whole[:3], whole, from_row=refusal.value.first_new) == [3, 97]
    assert added(whole[:3], whole, from_row=1) == [3, 100]
    assert added(rows("measured", 3), np.r_[rows("measured", 3), whole]) == [3, 100]


def test_a_log_that_is_sorted_by_something_else_grows_in_time():
    layout = Layout(Spec.parse({"outcomes": ["y"], "treatment": "d", "time": "t"}))
    whole = np.c_[rows("counts", 500), np.arange(500)]
    files = [part[part[:, 0].argsort()] for part in (whole[:300], whole)]
    assert added(*files, layout=layout) == [300, 200]
