"""Linear and logistic ridge regression, with the penalty chosen by generalised cross-validation."""

from dataclasses import replace

import numpy as np

from orthostream.learners.design import Design
from orthostream.learners.sample import Sample
from orthostream.numerics.arrays import Array

_PENALTIES = np.logspace(-5, 3, 25)[:, None]  # per row
_NEWTON_STEPS = 8


def stabilised(gram: Array, logistic: bool) -> Array:
    """Safe to invert in spite of repeated columns. A weak prior keeps separated logits finite."""
    return gram + np.diag(1e-5 * np.diag(gram) + (0.3 if logistic else 1e-6))


def fit_ridge(terms: Array, sample: Sample, start: Array | None = None) -> Array:
    """Coefficients as groups × targets × (intercept, terms and features). Only the features are penalised.

    Groups share one fit, and each then departs from it as far as its own rows justify.
    `start` is a fit near the answer, which saves Newton steps.
    """
    design = Design(sample, terms, with_features=True)
    pooled = _newton(design, sample.groups + len(terms), sample, sample.offset if start is None else start)
    coefficients = design.by_group(pooled)
    if sample.groups == 1:
        return coefficients
    remaining = replace(sample.starting_from(sample.offset + design.fit(pooled)), groups=1)
    for group in range(sample.groups):
        own = remaining.take(np.flatnonzero(sample.group == group))
        if len(own) >= 20:
            coefficients[group] += _newton(Design(own, terms, with_features=True), 1, own, own.offset)
    return coefficients


def _newton(design: Design, free: int, sample: Sample, fit: Array) -> Array:
    for _ in range(_NEWTON_STEPS if sample.logistic else 1):
        slope, curvature = sample.working(fit)
        weighted = slope + curvature * (fit - sample.offset)
        squares = (weighted**2 / np.maximum(curvature, 1e-20)).sum(axis=1, dtype=float)
        costs = np.ones(len(design.centre) - free)
        if sample.clusters is not None and len(sample.x):
            costs[-len(sample.x) :] = sample.design_effects(sample.x, slope)
        coefficients = np.zeros((len(fit), len(design.centre)))
        for part in _alike_in_curvature(sample):
            weight = curvature[part[0]]
            if count := int(np.count_nonzero(weight)):
                gram, moments = design.sums(weight, weighted[part])
                coefficients[part] = _solve(gram, moments, squares[part], costs, count, sample.logistic)
        if sample.logistic:
            previous, fit = fit, sample.offset + design.fit(coefficients)
            if np.mean(curvature * (fit - previous) ** 2) < 2e-3 * np.mean(curvature):
                break
    return coefficients


def _alike_in_curvature(sample: Sample) -> list[list[int]]:
    """Linear targets that are known on the same rows share one Gram matrix."""
    parts: dict[object, list[int]] = {}
    for target in range(len(sample.y)):
        rows = None if sample.missing is None else sample.missing[target].tobytes()
        parts.setdefault(target if sample.logistic else rows, []).append(target)
    return list(parts.values())


def _solve(gram: Array, moments: Array, squares: Array, costs: Array, count: int, logistic: bool) -> Array:
    """Fit the free columns exactly, and shrink the rest after partialling those out.

    The rest are the last columns, and each has a cost in degrees of freedom, which clusters may raise above 1.
    """
    free = len(gram) - len(costs)
    cross = gram[:free, free:]
    inverse = np.linalg.inv(stabilised(gram[:free, :free], logistic))
    projection, explained = inverse @ cross, inverse @ moments[:free]
    sizes, directions = np.linalg.eigh(gram[free:, free:] - cross.T @ projection)
    sizes = np.maximum(sizes, 0)
    signal = directions.T @ (moments[free:] - cross.T @ explained)
    shrink = 1 / (sizes + _PENALTIES * count)
    left = squares - (moments[:free] * explained).sum(axis=0) - (shrink * (2 - sizes * shrink)) @ signal**2
    # Counting each degree of freedom 1.4 times is the usual guard against GCV's occasional overfit.
    spare = np.maximum(count - free - 1.4 * (sizes * shrink) @ (costs @ directions**2), 1e-6)
    best = np.argmin(np.maximum(left, 1e-6 * squares) / spare[:, None] ** 2, axis=0)
    rest = directions @ (shrink[best].T * signal)
    return np.concatenate([explained - projection @ rest, rest]).T
