"""The `rff` learner: ridge regression on random Fourier features, as in the paper's experiments."""

from dataclasses import dataclass, replace

import numpy as np

from orthostream.learners.blend import Blend
from orthostream.learners.passes import forward
from orthostream.learners.sample import Sample, columns_of
from orthostream.numerics.arrays import Array, widened
from orthostream.storage import stored

_WAVES = 192
_PIECE = 2_000  # rows whose waves stay in cache


@stored("fourier")
@dataclass
class Fourier:
    waves: Array  # a row each: the phase, then a frequency per feature
    ridge: Blend

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator) -> "Fourier":
        # Several bandwidths around the typical distance between rows, so that none needs tuning.
        bandwidths = np.resize([0.5, 1.0, 2.0], (_WAVES, 1)) / np.sqrt(max(len(sample.x), 1))
        frequencies = bandwidths * rng.normal(size=(_WAVES, len(sample.x)))
        waves = np.hstack([rng.uniform(0, 2 * np.pi, (_WAVES, 1)), frequencies])
        expanded = replace(sample, x=_expand(waves, sample.x))
        return cls(waves, Blend.fit(expanded, rng, searches=False, network=False))

    def predict(self, x: Array) -> Array:
        heads = [self.ridge.predict(_expand(self.waves, columns_of(x, rows))) for rows in _pieces(x.shape[1])]
        return np.concatenate(heads, axis=2)

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Fourier":
        waves = widened(self.waves, 1 + len(sample.x))
        return Fourier(waves, self.ridge.continued(replace(sample, x=_expand(waves, sample.x)), seen, rng))


def _expand(waves: Array, x: Array) -> Array:
    expanded = np.empty((len(waves) + len(x), x.shape[1]), np.float32)
    for rows in _pieces(x.shape[1]):
        np.cos(forward(waves, columns_of(x, rows)), out=expanded[: len(waves), rows])
    expanded[len(waves) :] = x
    return expanded


def _pieces(count: int) -> list[slice]:
    return [slice(start, start + _PIECE) for start in range(0, max(count, 1), _PIECE)]
