"""Terms: the splits and kinks that trees find, written as features. Each is a product of a few factors."""

from typing import NamedTuple

import numpy as np

from orthostream.learners.encoder import GRID
from orthostream.learners.passes import multiply_ramps
from orthostream.numerics.arrays import Array

# 1, x, [x > knot], max(x − knot, 0), max(knot − x, 0), [x ≤ knot]
ONE, LINE, STEP, RISE, FALL, DROP = range(6)
# Each shape's gain and limits. A step is a very steep ramp.
_RAMPS = np.array(
    [[0, 1, 1], [1, -np.inf, np.inf], [1e30, 0, 1], [1, 0, np.inf], [-1, 0, np.inf], [-1e30, 0, 1]],
    np.float32,
)
_PRODUCT_LIMIT = 5.0  # on a line within a product, whose tails would otherwise multiply


class Factor(NamedTuple):
    feature: int
    shape: int
    knot: float = 0.0

    @property
    def split(self) -> "Factor | None":
        """The step that a step or a drop is one side of."""
        return self._replace(shape=STEP) if self.shape in (STEP, DROP) else None

    @property
    def opposite(self) -> "Factor":
        return self._replace(shape=STEP + DROP - self.shape)


Term = tuple[Factor, ...]


def as_array(terms: list[Term]) -> Array:
    """Terms × factors × a factor's fields. Shorter terms are padded with ones."""
    depth = max([1, *map(len, terms)])
    padded = [(*term, *[Factor(0, ONE)] * (depth - len(term))) for term in terms]
    return np.array(padded, np.float32).reshape(-1, depth, 3)


def as_terms(array: Array) -> list[Term]:
    return [
        tuple(Factor(int(feature), int(shape), knot) for feature, shape, knot in term if shape != ONE)
        for term in array.tolist()
    ]


def as_products(terms: Array) -> Array:
    """For the compiled passes: each factor as a ramp's feature, knot, gain and limits."""
    shapes = terms[..., 1].astype(int)
    ramps = np.concatenate([terms[..., [0, 2]], _RAMPS[shapes]], axis=2)
    limited = (shapes == LINE) & ((shapes != ONE).sum(axis=1, keepdims=True) > 1)
    ramps[limited, 3:] = -_PRODUCT_LIMIT, _PRODUCT_LIMIT
    # A drop includes its knot, so its ramp starts before the next value on the features' grid.
    drops = shapes == DROP
    ramps[drops, 1] = (np.floor(ramps[drops, 1] * GRID) + 0.5) / GRID
    return np.ascontiguousarray(ramps)


def evaluate(terms: Array, x: Array) -> Array:
    """Terms × rows."""
    out = np.empty((len(terms), x.shape[1]), np.float32)
    multiply_ramps(as_products(terms), x, 0, out)
    return out


def quadratics(terms: list[Term], most: int) -> list[Term]:
    """The product and squares of the first features that interact in `terms`, where those are missing.

    They make a curved boundary straight, and a network sharpens a straight one far sooner.
    """
    pairs = [(term[0].feature, term[1].feature) for term in terms if len(term) == 2]
    pairs = [(a, b) for a, b in pairs if a != b]
    wanted = [(i, j) for a, b in list(dict.fromkeys(pairs))[:2] for i, j in ((a, b), (a, a), (b, b))]
    found: list[Term] = [(Factor(i, LINE), Factor(j, LINE)) for i, j in dict.fromkeys(wanted)]
    return [term for term in found if term not in terms][: max(most, 0)]
