"""What a release saved opens with the same results, and the format never changes unannounced."""

import importlib
import json
import pkgutil
import struct
from pathlib import Path

import numpy as np
import pytest

import orthostream
from orthostream import Estimator, InputError, storage
from tests.core.samples import EXPERIMENT, confounded, errors_off

SAVED = Path(__file__).parent / "saved"
# Never regenerate these files: a change that breaks them needs a migration.
RELEASED = pytest.mark.parametrize("path", sorted(SAVED.glob("*.ostream")), ids=lambda path: path.stem)


def test_the_schema_is_the_one_announced_for_this_format():
    """After a change to a stored class, write its migration, and then enter the change in the schema's file.

    A released format's file stays as it is: the change then needs the next version.
    """
    for module in pkgutil.walk_packages(orthostream.__path__, "orthostream."):
        if module.name != "orthostream.tables.spark":  # it needs an extra, and stores nothing
            importlib.import_module(module.name)
    lines = (SAVED / f"schema-{storage.FORMAT_VERSION}.txt").read_text().splitlines()
    assert [f"{tag}: {' '.join(fields)}" for tag, fields in storage.schema().items()] == lines


@RELEASED
def test_released_state_opens_with_the_results_that_it_had(path):
    expected = json.loads((SAVED / "results.json").read_text())[path.stem]
    result = Estimator.load(path).estimate()
    effects = result.effects + [effect for segment in result.segments for effect in segment.effects]
    assert result.n == expected["n"]
    assert [effect.estimate for effect in effects] == pytest.approx(expected["estimates"], rel=1e-9)
    assert [effect.std_error for effect in effects] == pytest.approx(expected["std_errors"], rel=1e-6)


@RELEASED
def test_released_state_carries_on(path):
    estimator = Estimator.load(path)
    before = estimator.estimate()
    assert errors_off(before, 1) < 3
    more = confounded(25_000, seed=9)
    estimator.update(
        more | {"user": np.arange(25_000) + 10**6, "at": np.full(25_000, 2e9), "kind": more["other"] > 0}
    )
    if estimator.spec.unit:
        estimator.close(until=3e9)
    after = estimator.estimate()
    assert after.n == before.n + before.pending + 25_000
    assert errors_off(after, 1) < 3


def test_newer_or_damaged_state_is_refused(tmp_path):
    Estimator(**EXPERIMENT).save(tmp_path / "state")
    data = (tmp_path / "state").read_bytes()
    for bad, words in (
        (data[:8] + struct.pack("<I", storage.FORMAT_VERSION + 1) + data[12:], "upgrade"),
        (data[:-5], "damaged"),
        (data.replace(b'"stepped": 0, ', b" " * 14), "damaged"),
        (b"x", "not"),
    ):
        (tmp_path / "bad").write_bytes(bad)
        with pytest.raises(InputError, match=words):
            Estimator.load(tmp_path / "bad")
