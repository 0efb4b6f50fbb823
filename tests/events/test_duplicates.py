import numpy as np
import pytest

from orthostream import storage
from orthostream.data.layout import Layout
from orthostream.data.readers import Reader
from orthostream.ingest import duplicates
from orthostream.ingest.duplicates import Deduplicator
from orthostream.spec import Spec

PLAIN = Layout(Spec.parse({"outcomes": ["y"], "treatment": "d", "event_id": "id"}))
WINDOWED = Layout(
    Spec.parse(PLAIN.spec.to_dict() | {"unit": "id", "time": "at", "window": 1_000, "lateness": 0})
)


def events(ids, y=1.0, layout=PLAIN):
    ids = np.asarray(ids)
    table = {"id": ids, "at": ids, "y": np.broadcast_to(y, len(ids)), "d": ids % 2}
    # A last column, as the stream appends, that differs between an event's copies.
    return np.column_stack([Reader(layout).read(table).values, np.arange(len(ids))])


@pytest.fixture
def short_memory(monkeypatch):
    monkeypatch.setattr(duplicates, "MIN_REMEMBERED", 100)
    monkeypatch.setattr(duplicates, "_RUN_EVENTS", 32)


def test_a_repeat_counts_once_and_one_with_other_values_is_reported():
    seen = Deduplicator.start(PLAIN)
    assert seen.admit(PLAIN, events([1, 2, 1, 2], [0.0, np.nan, -0.0, np.nan]))[:, -1].tolist() == [0, 1]
    assert seen.problems(PLAIN) == []
    assert seen.admit(PLAIN, events([1, 3], 7))[:, -1].tolist() == [1]
    assert seen.counts() == {"duplicates": 3, "conflicting_duplicates": 1}
    assert [problem.code for problem in seen.problems(PLAIN)] == ["conflicting_duplicates"]


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize("layout", [PLAIN, WINDOWED])
def test_batches_and_restarts_change_nothing(layout):
    random = np.random.default_rng(0)
    ids = np.arange(5_000) + random.integers(0, 3_000, 5_000) * (random.random(5_000) < 0.5)
    values = events(ids, random.integers(0, 2, 5_000), layout)
    whole, pieces, admitted = Deduplicator.start(layout), Deduplicator.start(layout), []
    for part in np.split(values, sorted(random.integers(0, len(values), 300))):
        admitted.append(pieces.admit(layout, part))
        pieces = storage.loads(storage.dumps(pieces))
    np.testing.assert_array_equal(np.concatenate(admitted), whole.admit(layout, values))
    assert pieces.counts() == whole.counts()


@pytest.mark.usefixtures("short_memory")
@pytest.mark.parametrize(("layout", "remembered"), [(PLAIN, 100), (WINDOWED, 1_000)])
def test_recent_ids_are_remembered_in_bounded_memory(layout, remembered):
    seen = Deduplicator.start(layout)
    for stop in range(1_000, 20_000, 1_000):
        assert len(seen.admit(layout, events(range(stop - 1_000, stop), layout=layout))) == 1_000
        copy = storage.loads(storage.dumps(seen))
        assert len(copy.admit(layout, events(range(stop - remembered, stop), layout=layout))) == 0
    assert seen.nbytes < 100 * remembered


@pytest.mark.usefixtures("short_memory")
def test_a_finished_table_forgets_no_id():
    assert len(Deduplicator.start(PLAIN, finished=True).admit(PLAIN, events([*range(2_000)] * 2))) == 2_000
