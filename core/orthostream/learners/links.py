"""Fitting a single-index model: a broken line, the link, along a weighted sum of some coordinates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from orthostream.learners.elimination import eliminate
from orthostream.numerics.arrays import Array

_QUANTILES = np.array([0.01, 0.06, 0.16, 0.3, 0.43, 0.57, 0.7, 0.84, 0.94, 0.99])
_KNOT_PRICE = 1.5
_MOST_MOVES = 20


class BrokenLine(NamedTuple):
    weights: Array  # of the coordinates
    knots: Array
    rises: Array  # from each knot to the next
    gain: float  # the χ² that it explains

    @property
    def steepest(self) -> int:
        """The piece that is likeliest to hold a jump."""
        return int(np.argmax(self.rises**2 / np.sqrt(np.diff(self.knots))))

    @property
    def jump(self) -> float:
        return float(self.knots[self.steepest : self.steepest + 2].mean())

    def worth(self, price: float) -> float:
        """Its gain, less the `price` of each coordinate that it uses and a little for each knot."""
        return self.gain - price * np.count_nonzero(self.weights) - _KNOT_PRICE * len(self.knots)


class LinkFitter:
    """Least squares on what the `given` columns leave of a target, whose noise is about 1 once times `root`.

    `mates` says which pairs of coordinates may stand in one index.
    """

    def __init__(self, coordinates: Array, mates: Array, given: Array, target: Array, root: Array) -> None:
        self._coordinates, self._mates, self._root = coordinates, mates, root
        given = np.vstack([root, given * root])
        sizes, directions = np.linalg.eigh((given @ given.T).astype(float))
        kept = sizes > 1e-5 * len(root)
        self._basis = (directions[:, kept] / np.sqrt(sizes[kept])).T.astype(np.float32) @ given
        self.left = self.beyond_given(target)

    def beyond_given(self, series: Array) -> Array:
        rooted = series * self._root
        return rooted - (self._basis @ rooted) @ self._basis

    def ramps(self, link: BrokenLine) -> Array:
        """For each piece of the link, how far along it each row is, from 0 to 1."""
        knots = link.knots.astype(np.float32)[:, None]
        ramps = link.weights.astype(np.float32) @ self._coordinates - knots[:-1]
        ramps /= np.diff(knots, axis=0)
        return np.clip(ramps, 0, 1, out=ramps)

    def along(self, weights: Array) -> BrokenLine:
        """With knots at the index's quantiles."""
        index = np.sort(weights.astype(np.float32) @ self._coordinates[:, :2000])
        scale = index.std() + 1e-9
        knots = np.unique(np.round(index[(_QUANTILES * len(index)).astype(int)] / scale, 2))
        return self.fitted(weights / scale, knots)

    def fitted(self, weights: Array, knots: Array) -> BrokenLine:
        link = BrokenLine(weights, knots, np.zeros(0), 0.0)
        rises, _, gain = self._solve(self.ramps(link))
        return link._replace(rises=rises, gain=gain)

    def turned(self, link: BrokenLine, hurdle: float) -> Array:
        """The weights after a Gauss-Newton step, without those whose χ² is under the `hurdle`."""
        ramps = self.ramps(link)
        slope = (link.rises / np.diff(link.knots)).astype(np.float32) @ ((ramps > 0) & (ramps < 1))
        used = link.weights != 0
        free = np.flatnonzero(used | self._mates[used].all(axis=0))
        free = free[free != np.abs(link.weights).argmax()]  # that one fixes the index's scale
        step, inverse, _ = self._solve(np.vstack([ramps, self._coordinates[free] * slope]))
        wanted = (link.weights[free] + step[len(ramps) :])[:, None].copy()
        inverse = inverse[len(ramps) :, len(ramps) :].copy()
        eliminate(wanted, inverse, np.ones_like(wanted), np.full(len(free), hurdle), len(free))
        weights = link.weights.copy()
        weights[free] = wanted[:, 0]
        return weights

    def polished(self, link: BrokenLine, price: float) -> BrokenLine:
        """Turn the index while that pays, then sharpen the link where it is steepest, and so on."""
        for _ in range(_MOST_MOVES):
            moves = self._moves(link, price)
            better = next((move for move in moves if move.worth(price) > link.worth(price) + 1), None)
            if better is None:
                break
            link = better
        return link

    def _moves(self, link: BrokenLine, price: float) -> Iterator[BrokenLine]:
        if not len(link.rises):
            return
        weights = self.turned(link, 0.7 * price)
        for pace in (1.5, 0.7):  # beside a jump, a step tends to fall short
            yield self.fitted((link.weights + pace * (weights - link.weights)) * (weights != 0), link.knots)
        thirds = np.linspace(link.knots[link.steepest], link.knots[link.steepest + 1], 4)[1:3]
        if thirds[1] - thirds[0] > 1e-4:
            yield self.fitted(link.weights, np.sort(np.r_[link.knots, thirds]))

    def _solve(self, columns: Array) -> tuple[Array, Array, float]:
        """The coefficients, their covariance and the gain. `columns` are overwritten."""
        columns *= self._root
        shared, gram = columns @ self._basis.T, (columns @ columns.T).astype(float)
        inverse = np.linalg.inv(gram - shared @ shared.T + np.diag(0.3 + 1e-5 * np.diag(gram)))
        moments = columns @ self.left
        coefficients = inverse @ moments
        return coefficients, inverse, float(coefficients @ moments)
