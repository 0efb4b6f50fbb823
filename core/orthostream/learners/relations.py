"""Columns that all but follow from others. What matters is often the discrepancy, which no learner could make out."""

import numpy as np

from orthostream.numerics.arrays import Array

_CLOSE = 0.2  # the most that a discrepancy may spread, beside its column
_CLOSE_PRODUCT = 0.4  # the same beside the lesser factor, on the scale of logarithms
_SAMPLED_ROWS, _FEWEST_ROWS, _MOST_TWINS = 256, 20, 16
_MOST_AMOUNTS, _MOST_PRODUCTS = 100, 3


def near_twins(values: Array, sources: list[int]) -> list[tuple[int, int]]:
    """Pairs of columns that differ little beside their spread, as a start and an end do, or a price and a cost."""
    some = values[:: -(-len(values) // _SAMPLED_ROWS), sources]
    known = ~np.isnan(some)
    centred = np.where(known, some - np.nansum(some, axis=0) / np.maximum(known.sum(axis=0), 1), 0)
    squares = (centred**2).T @ known  # of each column, on the rows that the other has too
    both = known.T.astype(float) @ known
    sums = centred.T @ known
    spread = squares + squares.T - 2 * centred.T @ centred - (sums - sums.T) ** 2 / np.maximum(both, 1)
    share = np.where(np.tril(both, -1) >= _FEWEST_ROWS, spread / (squares + 1e-300), np.inf)
    share[share < 1e-14] = np.inf  # a copy has no difference
    nearest = [(at, int(row.argmin())) for at, row in enumerate(share) if row.min() < _CLOSE**2]
    return [(sources[at], sources[other]) for at, other in nearest[:_MOST_TWINS]]


def near_products(values: Array, sources: list[int]) -> list[tuple[int, int, int]]:
    """Columns that are close to the product of two others, as a total is to a quantity and a price, with those two."""
    some = values[:: -(-len(values) // _SAMPLED_ROWS), sources]
    amounts = np.flatnonzero((some > 0).mean(axis=0) > 0.9)[:_MOST_AMOUNTS]
    some = some[:, amounts]
    some = some[(some > 0).all(axis=1)]
    if len(amounts) < 3 or len(some) < _FEWEST_ROWS:
        return []
    shared = np.cov(np.log(some.T))
    own = np.diag(shared)
    # The variance of log(total / (first · second)), by total, first and second.
    left = own[:, None, None] + own[:, None] + own + 2 * (shared - shared[:, :, None] - shared[:, None])
    share = left / (np.minimum(own[:, None], own) + 1e-300)
    share[:, *np.tril_indices(len(own))] = np.inf
    share[share < 1e-14] = np.inf  # an exact product has no discrepancy
    found = np.argwhere(share < _CLOSE_PRODUCT**2)
    closest = found[np.argsort(share[*found.T], kind="stable")[:_MOST_PRODUCTS]]
    return [(total, first, second) for total, first, second in np.array(sources)[amounts[closest]].tolist()]


def discrepancy(total: Array, first: Array, second: Array) -> Array:
    """As a logarithm, and missing unless all three are positive."""
    with np.errstate(all="ignore"):
        return np.where(
            (total > 0) & (first > 0) & (second > 0), np.log(total) - np.log(first) - np.log(second), np.nan
        )
