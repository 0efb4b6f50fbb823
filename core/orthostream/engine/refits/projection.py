"""Least squares on a growing set of columns and groupings, by taking each out of the residuals in turn."""

import numpy as np

from orthostream.numerics.arrays import Array, kernel

_MOST_SWEEPS = 30
_SETTLED = 0.05  # of a standard error, the most that the last sweep may still move an estimate


@kernel()
def _remove_cell_means(cells: Array, x: Array, weight: Array, mass: Array, left: Array) -> Array:
    """Returns each series' sum of squares that this removes."""
    removed = np.zeros(len(left))
    for at, series in enumerate(left):
        sums = np.zeros(len(mass))
        for row, cell in enumerate(cells):
            sums[cell] += series[row] * x[row] * weight[row]
        removed[at] = np.sum(sums**2 / mass)
        sums /= mass
        for row, cell in enumerate(cells):
            series[row] -= sums[cell] * x[row]
    return removed


class Projection:
    """`left` is what the columns and the groupings added so far leave of each series."""

    def __init__(self, series: Array, columns: Array, weight: Array) -> None:
        """`columns` is overwritten. An intercept is implied."""
        self._weight = (weight / weight.mean()).astype(np.float32)
        self._blocks: list[tuple[Array, Array]] = []  # columns, and the inverse of their Gram matrix
        self._groupings: list[tuple[Array, Array, Array]] = []
        self.left = (series - (series @ self._weight / len(weight))[:, None]).astype(np.float32)
        self.add_columns(columns)

    def add_columns(self, columns: Array) -> None:
        """They are overwritten with what the earlier ones leave of them."""
        columns -= (columns @ self._weight / len(self._weight))[:, None]
        sizes = np.einsum("cn,cn->c", columns, columns)
        for earlier, inverse in self._blocks:
            columns -= ((columns * self._weight) @ earlier.T @ inverse).astype(np.float32) @ earlier
        rooted = columns if np.ptp(self._weight) == 0 else columns * np.sqrt(self._weight)
        gram = (rooted @ rooted.T).astype(float)
        self._blocks.append((columns, np.linalg.inv(gram + np.diag(1e-5 * sizes + 1e-6))))

    def add(self, cells: Array, slope: Array | None = None) -> None:
        x = np.ones(len(cells), np.float32) if slope is None else slope
        self._groupings.append((cells, x, np.bincount(cells, self._weight * x**2) + 1e-6))

    def settle(self) -> Array:
        """Sweep until all are taken out together. The newest grouping goes first, as it has most to take."""
        for _ in range(_MOST_SWEEPS):
            removed = np.zeros(len(self.left))
            for at, (cells, x, mass) in enumerate(self._groupings[::-1]):
                removed += _remove_cell_means(cells, x, self._weight, mass, self.left) * (at > 0)
            for columns, inverse in self._blocks:
                # One series at a time, since a product of two matrices would first copy the large one.
                moments = (columns @ (self.left * self._weight)[..., None])[..., 0]
                coefficients = moments @ inverse
                self.left -= (coefficients.astype(np.float32)[:, None] @ columns)[:, 0]
                removed += (moments * coefficients).sum(axis=1)
            limit = _SETTLED * (self.left**2 @ self._weight) / len(self._weight) ** 0.5
            if not self._groupings or np.all(removed <= limit):
                break
        return self.left
