"""Parts that are summed apart and merged give what one pass gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orthostream import Spec
from orthostream.data import readers
from orthostream.inference.accumulators import Estimation
from orthostream.inference.delta_method import DeltaMethod
from orthostream.ingest.admission import Admission
from orthostream.stream import Stream

ROWS = 1_500
AB = {"treatment": "d", "allocation": {0: 0.7, 1: 0.3}, "covariates": ["w"], "learner": "linear"}
SPECS = {
    "segments": AB | {"outcomes": ["y", "rare"], "segments": ["kind"]},
    "clustered ratio": AB
    | {"outcomes": [{"name": "r", "numerator": "y", "denominator": "x"}], "cluster": "c"},
    "cate": AB | {"model": "cate", "outcomes": ["y"], "modifiers": ["x", "kind"], "categorical": ["kind"]},
    "logistic": {"model": "logistic_plm", "outcomes": ["rare"], "treatment": ["x", "d"], "covariates": ["w"]},
}


@pytest.fixture(scope="module", params=SPECS)
def scored(request):
    """A model, some rows, their nuisances and the θ to score them at."""
    rng = np.random.default_rng(0)
    w, noise = rng.normal(size=(2, ROWS))
    d = 1 * (rng.random(ROWS) < 0.3)
    table = {"w": w, "d": d, "x": 1 + rng.random(ROWS), "y": 1e4 + d + w + noise, "rare": 1 * (noise > 1)}
    table |= {"kind": rng.integers(3, size=ROWS), "c": rng.integers(200, size=ROWS)}
    stream = Stream(Spec.parse(SPECS[request.param]))
    batch = readers.Reader(stream.layout).read(table)
    stream.add(batch)
    stream.settle()
    values = Admission.start(stream.layout, finished=True).admit(stream.layout, batch)[0].complete.values
    return stream, values


def estimation_of(stream, values, offset=0.0):
    rows, g = stream.with_nuisances(values)
    estimation = Estimation.start(stream.model, rows, stream.state.estimation.anchor + offset)
    estimation.advance(stream.model, rows, g, ordered=False)
    return estimation


def readings(stream, estimation):
    segments = [own for levels in estimation.segments.values() for _, own in sorted(levels.items())]
    for accumulator in [estimation.overall, *segments]:
        effect, shortfalls = DeltaMethod(stream.model, estimation, accumulator).effects()
        yield from [
            *effect.value,
            *effect.error,
            *shortfalls,
            *accumulator.sizes,
            accumulator.fewest_clusters(),
        ]


@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 1000), parts=st.integers(2, 5))
def test_merged_parts_equal_one_pass(scored, seed, parts):
    stream, values = scored
    rng = np.random.default_rng(seed)
    pieces = np.split(
        values[rng.permutation(ROWS)], np.sort(rng.choice(np.arange(1, ROWS), parts - 1, False))
    )
    # Where the sums are exact at any anchor, each part may have its own.
    exact = stream.state.estimation.at_last_refit is None
    merged, *others = (estimation_of(stream, piece, exact * rng.normal()) for piece in pieces)
    for other in others:
        merged.merge(other)
    whole = estimation_of(stream, values)
    assert list(readings(stream, merged)) == pytest.approx(
        list(readings(stream, whole)), rel=1e-7, nan_ok=True
    )
    assert merged.extremes.spread == pytest.approx(whole.extremes.spread)
    assert np.isfinite(list(readings(stream, whole))[:4]).all()
