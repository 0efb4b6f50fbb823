"""Long columns of identifiers and labels go through compiled loops, which must agree with the plain rules."""

import numba  # noqa: F401, without which the compiled loops are passed over
import numpy as np
import pyarrow as pa
import pytest

from orthostream.data.readers import cells
from orthostream.data.readers.arrays import distinct, taken
from orthostream.data.readers.columns import convert
from orthostream.data.readers.rules import Field

RNG = np.random.default_rng(0)
EVERY_LENGTH = ["".join(RNG.choice(list("ab019_-Z"), size)) for size in range(1, 140) for _ in range(20)]
UNUSUAL = [" 12", "12.0", "TRUE", "NA", "", None, "é1", "a.b@c1.org", "null", "7 7"]
UNUSUAL += [*cells.NO_IDENTIFIER, "False", "-3.00", "1.5", "x.0", "a@b.org", "+7", "7\t", "NAN"]
WHOLE = [0, 7, -3, None, 2**63 - 1, *RNG.integers(0, 10 ** RNG.integers(1, 18, 2_000)).tolist()]


@pytest.mark.parametrize("values", [EVERY_LENGTH + UNUSUAL, WHOLE], ids=["text", "integers"])
def test_many_identifiers_hash_as_each_does_alone(values):
    column = pa.array(values * 10)[3:]
    expected = np.array([cells.identifier(value) for value in values] * 10)[3:]
    np.testing.assert_array_equal(convert(Field("identifier"), column, {}), expected)


@pytest.mark.parametrize("count", [2, 200, 300])
@pytest.mark.parametrize("longest", [3, 16, 20, None])
def test_a_long_columns_distinct_values_are_arrows(count, longest):
    rng = np.random.default_rng(count)
    labels = ["".join(rng.choice(["a", "b", "\0"], rng.integers((longest or 1) + 1))) for _ in range(count)]
    column = pa.array(labels if longest else rng.integers(-500, 500, count)).take(
        rng.integers(count, size=20_000)
    )[5:]
    values, codes = distinct(column)
    assert values.equals(column.unique())
    assert values.take(codes).equals(column)


@pytest.mark.parametrize("longest", [0, 5, 12, 13, 40])
def test_text_held_as_views_reads_as_other_text_does(longest):
    rng = np.random.default_rng(longest)
    labels = np.array(["x" * longest, *("".join(rng.choice(["a", "b"], longest)) for _ in range(9))])
    texts = labels[rng.integers(10, size=40_000)]
    rows = rng.integers(39_990, size=50)
    for mask in (None, rng.random(len(texts)) < 0.2):
        column = pa.array(texts.tolist(), pa.large_string(), mask=mask)[5:]
        views = pa.array(texts.tolist(), pa.string_view(), mask=mask)[5:]
        for held in (views, pa.chunked_array([views[:700], views[700:]])):
            assert distinct(held) == distinct(column)
            assert taken(held, rows) == column.take(rows)
            assert not len(taken(held, rows[:0]))
