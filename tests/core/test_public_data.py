"""Against DoubleML's estimates on public files. See docs/accuracy.md for their sources."""

import pytest

from benchmarks.public_data import FOLDER, REFERENCES

pytestmark = pytest.mark.skipif(not FOLDER.exists(), reason="the public data files are not here")


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_is_met(name):
    reference = REFERENCES[name]
    result = reference.fit(seed=0)
    assert result.status == "ready"
    for effect, (estimate, error, lift) in reference.paired_with(result):
        assert effect.estimate == pytest.approx(estimate, abs=0.75 * error)
        assert effect.std_error == pytest.approx(error, rel=0.25)
        if lift is not None:
            assert effect.lift.estimate == pytest.approx(lift, rel=0.06)
