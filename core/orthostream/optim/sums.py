"""The running sums of scores from which θ and its sandwich variance follow. Sums over separate rows merge."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.numerics.arrays import Array, kernel, widened, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.numerics.matrices import diagonals, times
from orthostream.optim import newton
from orthostream.optim.score import Score
from orthostream.storage import stored

_LARGEST = 1e140  # a score whose square could overflow is left out, and reported


@stored("score_sums")
@dataclass
class ScoreSums:
    """Every score is taken at one θ, the anchor, which the holder keeps.

    The variance needs the scores at the solution instead. Moving θ changes a row's score S in proportion to its
    curvature D, the diagonal of its Jacobian, so the products of (S, D) with itself are kept.
    """

    gradient: Array  # ΣS: blocks × equations × coefficients
    jacobian: Array  # ΣJ
    products: Array  # per block, Σ(S, D)(S, D)ᵀ over the rows, or over the clusters' sums
    clusters: KeyIndex
    cluster_sums: Array  # per cluster and block, Σ(S, D)
    count: int = 0
    left_out: int = 0
    # Clusters that will get no more rows, and so need no sums of their own. Only `fit` has any, and it saves nothing.
    closed_clusters: int = field(default=0, init=False)

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "ScoreSums":
        blocks, equations, coefficients = shape
        size = 2 * equations * coefficients
        products, cluster_sums = np.zeros((blocks, size, size)), np.zeros((0, blocks, size))
        return cls(np.zeros(shape), np.zeros((*shape, coefficients)), products, KeyIndex(), cluster_sums)

    def add(self, score: Score, rows: Array | None = None, clusters: Array | None = None) -> None:
        """Add the scores of `rows`, or of all. `clusters` has a key for each of the score's rows."""
        rows = np.arange(score.gradient.shape[-1]) if rows is None else rows
        places = rows[:0] if clusters is None else self._places(clusters[rows])
        sums = self.gradient, self.jacobian, self.products, self.cluster_sums
        self.left_out += _add(*score.contiguous(), rows, places, *sums)
        self.count += len(rows)

    def merge(self, other: "ScoreSums") -> None:
        """Add the sums of other rows, taken at the same anchor. A cluster may have rows in both."""
        places = self._places(other.clusters.keys[: other.clusters.size])
        theirs = other.cluster_sums[: len(places)]
        shared = np.einsum("cbk,cbm->bkm", self.cluster_sums[places], theirs)
        self.cluster_sums[places] += theirs
        self.products += other.products + shared + shared.swapaxes(1, 2)
        self.gradient += other.gradient
        self.jacobian += other.jacobian
        self.count += other.count
        self.left_out += other.left_out
        self.closed_clusters += other.closed_clusters

    def close_clusters(self, still_open: KeyIndex) -> Array:
        """Drop the sums of all other clusters. Returns which of them are kept."""
        keys = self.clusters.keys[: self.clusters.size]
        kept = still_open.find(keys) >= 0
        self.clusters = KeyIndex(keys[kept], int(kept.sum()))
        self.cluster_sums = self.cluster_sums[: len(keys)][kept]
        self.closed_clusters += len(keys) - self.clusters.size
        return kept

    @property
    def cluster_count(self) -> int:
        return int(self.clusters.size + self.closed_clusters)

    def solution(self) -> newton.Step:
        return newton.step(self.gradient, self.jacobian)

    def score_squares(self) -> Array:
        """Per block, ΣSSᵀ at the solution: the middle of the sandwich.

        This is exact with one coefficient to an equation, and otherwise needs the anchor near the solution.
        """
        size = self.gradient[0].size
        return _shifted(self.products, self._per_curvature(-self.gradient))[:, :size, :size]

    def curvature_squares(self) -> Array:
        """Per block, ΣDDᵀ."""
        size = self.gradient[0].size
        return self.products[:, size:, size:]

    def effective_sizes(self) -> Array:
        """Per coefficient, how many equal rows or clusters would tell as much as these (Kish's formula)."""
        squares = diagonals(self.curvature_squares()).reshape(self.gradient.shape)
        return (diagonals(self.jacobian) / np.sqrt(squares + 1e-300)) ** 2

    def move_anchor(self, by: Array) -> None:
        """Carry the scores along their tangents. The solution and its variance stay as they are."""
        change = times(self.jacobian, by)
        factor = self._per_curvature(change)
        scores, curvatures = np.split(self.cluster_sums, 2, axis=-1)
        scores += factor * curvatures
        self.products = _shifted(self.products, factor)
        self.gradient += change

    def widen(self, coefficients: int) -> None:
        """Append coefficients. Only models with one equation to a block have levels."""

        def halves_widened(array: Array) -> Array:
            return np.concatenate(
                [widened(half, coefficients) for half in np.split(array, 2, axis=-1)], axis=-1
            )

        self.gradient = widened(self.gradient, coefficients)
        self.jacobian = widened(widened(self.jacobian, coefficients), coefficients, axis=-2)
        self.products = np.ascontiguousarray(halves_widened(halves_widened(self.products).swapaxes(1, 2)))
        self.cluster_sums = halves_widened(self.cluster_sums)

    @property
    def nbytes(self) -> int:
        return self.products.nbytes + self.jacobian.nbytes + self.cluster_sums.nbytes + self.clusters.nbytes

    def _places(self, clusters: Array) -> Array:
        places = self.clusters.add(clusters)
        self.cluster_sums = with_room(self.cluster_sums, self.clusters.size)
        return places

    def _per_curvature(self, change: Array) -> Array:
        """The multiple of each row's D that, added to its S, changes ΣS by `change`."""
        curvature = diagonals(self.jacobian)
        return np.divide(change, curvature, np.zeros_like(change), where=curvature != 0).reshape(
            len(change), -1
        )


def _shifted(products: Array, factor: Array) -> Array:
    """The products after S ← S + factor·D."""
    size, products = factor.shape[1], products.copy()
    products[:, :size] += factor[:, :, None] * products[:, size:]
    products[:, :, :size] += factor[:, None] * products[:, :, size:]
    return products


@kernel()
def _add(
    gradients: Array,
    jacobians: Array,
    rows: Array,
    places: Array,
    gradient_sum: Array,
    jacobian_sum: Array,
    products: Array,
    cluster_sums: Array,
) -> int:
    """Rows are added one at a time, so that no sum depends on how they were batched."""
    blocks, equations, coefficients, length = gradients.shape
    size = equations * coefficients
    own = np.empty((2 * size, len(rows)))  # each row's (S, D)
    kept, left_out = np.empty(len(rows), np.bool_), 0
    for block in range(blocks):
        gradient = gradients[block].reshape(size, length)
        jacobian = jacobians[block % len(jacobians)].reshape(size, coefficients, length)
        kept[:] = True
        for k in range(2 * size):
            terms = gradient[k] if k < size else jacobian[k - size, k % coefficients]
            for at, row in enumerate(rows):
                own[k, at] = terms[np.uint64(row)]
            for at in range(len(rows)):
                kept[at] &= abs(own[k, at]) < _LARGEST
        for at in range(len(rows)):
            if not kept[at]:
                own[:, at] = 0
                left_out += 1
        for k in range(size):
            e, c = divmod(k, coefficients)
            total, curvature = gradient_sum[block, e, c], jacobian_sum[block, e, c, c]
            for at in range(len(rows)):
                total, curvature = total + own[k, at], curvature + own[size + k, at]
            gradient_sum[block, e, c], jacobian_sum[block, e, c, c] = total, curvature
            for m in range(coefficients):
                total = jacobian_sum[block, e, c, m]
                for at in range(len(rows) if m != c else 0):
                    total += jacobian[k, m, rows[at]] if kept[at] else 0.0
                jacobian_sum[block, e, c, m] = total
        if len(places):
            _add_to_clusters(own, places, cluster_sums[:, block], products[block])
        else:
            _add_products(own, products[block])
    return left_out


@kernel()
def _add_products(own: Array, products: Array) -> None:
    """Four sums at a time, since each addition must wait for the one before it."""
    for k in range(0, len(own), 2):
        for m in range(0, len(own), 2):
            a, b, c, d = products[k, m], products[k, m + 1], products[k + 1, m], products[k + 1, m + 1]
            for at in range(own.shape[1]):
                a += own[k, at] * own[m, at]
                b += own[k, at] * own[m + 1, at]
                c += own[k + 1, at] * own[m, at]
                d += own[k + 1, at] * own[m + 1, at]
            products[k, m], products[k, m + 1], products[k + 1, m], products[k + 1, m + 1] = a, b, c, d


@kernel()
def _add_to_clusters(own: Array, places: Array, cluster_sums: Array, products: Array) -> None:
    """A row u takes its cluster's product from ccᵀ to (c + u)(c + u)ᵀ."""
    u, before = np.empty(len(own)), np.empty(len(own))
    for at, place in enumerate(places):
        for k in range(len(own)):
            u[k], before[k] = own[k, at], cluster_sums[place, k]
            cluster_sums[place, k] += u[k]
        for k in range(len(own)):
            term, after = u[k], before[k] + u[k]
            for m in range(len(own)):
                products[k, m] += after * u[m] + term * before[m]
