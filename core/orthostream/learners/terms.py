"""Terms: the splits and kinks that trees find, written as features. Each is a product of two factors."""

from typing import NamedTuple

import numpy as np

from orthostream.learners.passes import multiply_ramps
from orthostream.learners.sample import Sample
from orthostream.numerics.arrays import Array

ONE, LINE, STEP, RISE, FALL = range(5)  # 1, x, [x > knot], max(x − knot, 0), max(knot − x, 0)
# Each shape's gain and limits. A step is a very steep ramp.
_RAMPS = np.array(
    [[0, 1, 1], [1, -np.inf, np.inf], [1e30, 0, 1], [1, 0, np.inf], [-1, 0, np.inf]], np.float32
)
_PRODUCT_LIMIT = 5.0  # on a line within a product, whose tails would otherwise multiply


class Factor(NamedTuple):
    feature: int
    shape: int
    knot: float = 0.0


UNIT = Factor(0, ONE)
Term = tuple[Factor, Factor]


def as_array(terms: list[Term]) -> Array:
    return np.array(terms, np.float32).reshape(-1, 2, 3)


def as_terms(array: Array) -> list[Term]:
    factors = [
        Factor(int(feature), int(shape), knot) for feature, shape, knot in array.reshape(-1, 3).tolist()
    ]
    return list(zip(factors[::2], factors[1::2], strict=True))


def as_products(terms: Array) -> Array:
    """For the compiled passes: each factor as a ramp's feature, knot, gain and limits."""
    ramps = np.concatenate([terms[..., [0, 2]], _RAMPS[terms[..., 1].astype(int)]], axis=2)
    limited = (terms[..., 1] == LINE) & (terms[:, :1, 1] != ONE)
    ramps[limited, 3:] = -_PRODUCT_LIMIT, _PRODUCT_LIMIT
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
    pairs = [(a.feature, b.feature) for a, b in terms if a != UNIT and a.feature != b.feature]
    wanted = [(i, j) for a, b in list(dict.fromkeys(pairs))[:2] for i, j in ((a, b), (a, a), (b, b))]
    found = [(Factor(i, LINE), Factor(j, LINE)) for i, j in dict.fromkeys(wanted)]
    return [term for term in found if term not in terms][: max(most, 0)]


def sharpened(terms: list[Term], coefficients: Array, sample: Sample, fit: Array, pace: float) -> list[Term]:
    """Move each step `pace` of the way to where the rows near it fit best.

    A misplaced step biases the effect by the share of rows on its wrong side, so bins are not fine enough.
    `coefficients` are groups × targets × terms, and `fit` includes them.
    """
    slope, curvature = sample.working(fit)
    noise = (np.sum(slope**2, axis=1) / (np.sum(curvature, axis=1) + 1e-30))[:, None] + 1e-12
    moved = {}
    for step in dict.fromkeys(factor for term in terms for factor in term if factor.shape == STEP):
        values = sample.x[step.feature]
        reach = 0.25 * min(1.0, 10_000 / len(sample))
        near = np.flatnonzero(np.abs(values - step.knot) < reach)
        if len(near) < 4:
            continue
        near = near[np.argsort(values[near], kind="stable")]
        ordered = values[near]
        users = [index for index, term in enumerate(terms) if step in term]
        partners = [(UNIT, terms[index][terms[index][0] == step]) for index in users]
        heights = evaluate(as_array(partners), sample.x.take(near, axis=1))
        jump = np.einsum("ntu,un->tn", coefficients[:, :, users][sample.group[near]], heights)
        side = np.where(ordered > step.knot, -1, 1)
        # What each row gains by standing above the knot rather than below it.
        gain = (2 * slope[:, near] * jump - side * curvature[:, near] * jump**2) / noise
        above = np.cumsum(gain.sum(axis=0)[::-1])[::-1][1:]
        # The mean of the knot's posterior is steadier than its mode.
        chance = np.exp((above - above.max()) / 2) * np.diff(ordered)
        if chance.sum() > 0:
            best = np.average((ordered[1:] + ordered[:-1]) / 2, weights=chance)
            moved[step] = step._replace(knot=float(np.float32(step.knot + pace * (best - step.knot))))
    return [(moved.get(first, first), moved.get(second, second)) for first, second in terms]
