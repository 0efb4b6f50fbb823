"""Moving a fit's steps to where the rows near them fit best.

A misplaced step biases the effect by the share of rows on its wrong side, however long a stream grows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthostream.learners.sample import Sample
from orthostream.learners.terms import DROP, Factor, Term, as_array, evaluate
from orthostream.numerics.arrays import Array

REACH = 0.25  # from a step, in standard deviations, of the rows that can move it
_FEWEST_NEAR = 4


class Edge(NamedTuple):
    """A step, and the rows near it."""

    step: Factor
    rows: Array
    distances: Array  # above the knot
    gains: Array  # the χ² that each gains by standing above the knot rather than below it


def edges(terms: list[Term], coefficients: Array, sample: Sample, fit: Array, reach: float) -> Iterator[Edge]:
    """`coefficients` are groups × targets × terms, and `fit` includes them."""
    slope, curvature = sample.working(fit)
    noise = (np.sum(slope**2, axis=1) / (np.sum(curvature, axis=1) + 1e-30))[:, None] + 1e-12
    users: dict[Factor, list[tuple[int, Factor]]] = {}
    for index, term in enumerate(terms):
        for factor in term:
            if factor.split:
                users.setdefault(factor.split, []).append((index, factor))
    for step, uses in users.items():
        distances = sample.x[step.feature] - step.knot
        near = np.flatnonzero(np.abs(distances) < reach)
        if len(near) < _FEWEST_NEAR:
            continue
        partners = [tuple(other for other in terms[index] if other != own) for index, own in uses]
        heights = evaluate(as_array(partners), sample.x.take(near, axis=1))
        heights[[own.shape == DROP for _, own in uses]] *= -1
        own_coefficients = coefficients[:, :, [index for index, _ in uses]][sample.group[near]]
        jump = np.einsum("ntu,un->tn", own_coefficients, heights)
        side = np.where(distances[near] > 0, -1, 1)
        gains = (2 * slope[:, near] * jump - side * curvature[:, near] * jump**2) / noise
        yield Edge(step, near, distances[near], gains.sum(axis=0))


def sharpened(terms: list[Term], coefficients: Array, sample: Sample, fit: Array, pace: float) -> list[Term]:
    """With each knot moved `pace` of the way. The other arguments are those of `edges`."""
    knots = {
        edge.step: float(np.float32(edge.step.knot + pace * _best_cut(edge.distances, edge.gains)))
        for edge in edges(terms, coefficients, sample, fit, REACH * min(1.0, 10_000 / len(sample)))
    }
    return [
        tuple(
            factor._replace(knot=knots[factor.split]) if factor.split in knots else factor for factor in term
        )
        for term in terms
    ]


def turn(coordinates: Array, distances: Array, gains: Array) -> Array:
    """What to add to an index's weights, given its `coordinates` on the rows of all the edges along it.

    The first weight is the intercept. A jump has no slope to follow, so it tries each direction in turn.
    """
    change, reach = np.zeros(1 + len(coordinates)), np.abs(distances).max() / 2
    # A jump may hold along only part of its line, and the rows beside the rest have no say.
    say = np.abs(gains) + 1e-12
    centre = np.average(coordinates, axis=1, weights=say)
    # Near an edge the index is all but constant, so its coordinates are collinear and their own axes would zigzag.
    axes = np.linalg.eigh(np.atleast_2d(np.cov(coordinates, aweights=say)))[1].T[:0:-1]
    for direction in [*np.c_[-axes @ centre, axes], np.eye(len(change))[0]] * 2:
        lever = direction[0] + direction[1:] @ coordinates
        crosses = np.abs(distances) * np.sqrt(np.mean(lever**2)) < np.abs(lever) * reach
        if crosses.sum() >= _FEWEST_NEAR:
            cut = _best_cut(distances[crosses] / lever[crosses], gains[crosses] * np.sign(lever[crosses]))
            distances, change = distances - cut * lever, change - cut * direction
    return change


def _best_cut(places: Array, gains: Array) -> float:
    """Where to cut, if each row has its gain when its place is above the cut."""
    order = np.argsort(places, kind="stable")
    ordered, above = places[order], np.cumsum(gains[order][::-1])[::-1][1:]
    # The mean of the cut's posterior is steadier than its mode.
    chance = np.exp((above - above.max()) / 2) * np.diff(ordered)
    return float(np.average((ordered[1:] + ordered[:-1]) / 2, weights=chance)) if chance.sum() > 0 else 0.0
