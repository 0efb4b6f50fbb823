"""A regression's design matrix, which is made a batch at a time and never held whole."""

import numpy as np

from orthostream.learners.passes import design_sums, forward
from orthostream.learners.sample import Sample, columns_of
from orthostream.learners.terms import as_products, evaluate
from orthostream.numerics.arrays import Array

_CENTRED_ON = 2048  # rows


class Design:
    """An intercept, an indicator of each group but the first, the terms, and optionally the features."""

    def __init__(self, sample: Sample, terms: Array, *, with_features: bool, centred: bool = False) -> None:
        self._sample, self._products = sample, as_products(terms)
        self.centre = np.zeros(sample.groups + len(terms) + with_features * len(sample.x), np.float32)
        if centred:
            some = sample.group[:_CENTRED_ON], columns_of(sample.x, slice(_CENTRED_ON))
            shares = np.bincount(some[0], minlength=sample.groups)[1:] / len(some[0])
            self.centre[1 : sample.groups + len(terms)] = np.append(
                shares, evaluate(terms, some[1]).mean(axis=1)
            )

    def sums(self, weight: Array, vectors: Array) -> tuple[Array, Array]:
        """The weighted Gram matrix, and the design times each of `vectors`, as columns."""
        gram, moments = self._sums(np.sqrt(weight), vectors, squared=False)
        return np.tril(gram) + np.tril(gram, -1).T, moments

    def squares_times(self, vectors: Array) -> Array:
        return self._sums(np.zeros(0), vectors, squared=True)[1]

    def fit(self, coefficients: Array) -> Array:
        """Targets × rows, from targets × the design's columns."""
        sample = self._sample
        linear = self.by_group(coefficients)
        shifts = linear[:, :, 0] - linear[0, :, 0]
        fit = forward(linear[0], sample.x, self._products)
        return fit + shifts.T.astype(np.float32).take(sample.group, axis=1) if sample.groups > 1 else fit

    def by_group(self, coefficients: Array) -> Array:
        """The same fit as groups × targets × (intercept and the uncentred terms and features)."""
        groups = self._sample.groups
        linear = np.repeat(coefficients[None, :, groups - 1 :], groups, axis=0)
        linear[:, :, 0] = coefficients[:, 0] - coefficients @ self.centre
        linear[1:, :, 0] += coefficients[:, 1:groups].T
        return linear

    def _sums(self, roots: Array, vectors: Array, squared: bool) -> tuple[Array, Array]:
        sample, width = self._sample, len(self.centre)
        gram, moments = np.zeros((width, width)), np.zeros((width, len(vectors)))
        roots, vectors = (np.ascontiguousarray(array, np.float32) for array in (roots, vectors))
        columns = sample.group, sample.groups, self._products, sample.x, self.centre
        design_sums(columns, squared, roots, vectors, gram, moments)
        return gram, moments
