"""Whether an effect departs from a linear function of its modifiers.

What the linear fit leaves is tested against bends in each numeric modifier and against products of two modifiers.
"""

from collections.abc import Iterator
from itertools import combinations, islice
from statistics import NormalDist

import numpy as np

from orthostream.data.observations import Rows
from orthostream.models.base import Findings
from orthostream.numerics.arrays import Array

_KNOTS = (-1.2, -0.6, 0.0, 0.6, 1.2)  # in standard deviations
_MOST_PRODUCTS = 300
_FALSE_ALARMS = 0.001  # at each refit, over all the tests
_FEWEST_ROWS = 500
_MOST_VALUES = 4_000_000  # rows × patterns × blocks; beyond it, some rows are passed over


def misfit_findings(rows: Rows, differences: Array, weights: Array) -> Findings:
    """Per test and block, the sum of the residuals along a pattern, and its variance.

    `differences` are the doubly robust ones and `weights` their rows' weights, both as blocks × rows.
    """
    count = len(differences) * sum(1 for _ in _patterns(rows.take(slice(1))))
    if not count or len(rows) < _FEWEST_ROWS:
        return {}
    some = slice(None, None, min(1 + count * len(rows) // _MOST_VALUES, len(rows) // _FEWEST_ROWS))
    rows, differences, weights = rows.take(some), differences[:, some], weights[:, some]
    patterns = dict(_patterns(rows))
    v, found = rows.v, np.zeros((len(patterns), 2, len(differences)))
    cluster = None if rows.clusters is None else np.unique(rows.clusters, return_inverse=True)[1]
    for block, (difference, weight) in enumerate(zip(differences, weights, strict=True)):
        series = np.array([np.nan_to_num(difference), *patterns.values()])
        weighted = v * (weight := weight * ~np.isnan(difference))
        left = series - series @ weighted.T @ np.linalg.pinv(weighted @ v.T, rcond=1e-10) @ v
        products = left[1:] * (left[0] * weight)
        # A pattern that the modifiers span, as a bend in a 0/1 column is, leaves only rounding error.
        products[left[1:] ** 2 @ weight < 1e-8 * series[1:] ** 2 @ weight] = 0
        if cluster is not None:
            products = np.array([np.bincount(cluster, each) for each in products])
        found[:, :, block] = np.array([products.sum(axis=1), (products**2).sum(axis=1)]).T
    return dict(zip(patterns, found, strict=True))


def strongest_misfit(findings: Findings) -> tuple[str, int] | None:
    """The pattern, in words, and the block in which it shows, if any is beyond chance."""
    if not findings:
        return None
    sums, variances = np.array(list(findings.values())).swapaxes(0, 1)
    t = np.abs(sums) / np.sqrt(variances + 1e-300)
    test, block = np.unravel_index(t.argmax(), t.shape)
    if t.max() < NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / t.size):
        return None
    return list(findings)[test].rpartition("#")[0], int(block)


def _patterns(rows: Rows) -> Iterator[tuple[str, Array]]:
    layout = rows.layout
    columns = [*layout.numeric_modifiers, *(column for column, _ in rows.coordinates.contrasts)]
    names, v = [layout.columns[column].name for column in columns], np.clip(rows.v[1:], -4, 4)
    for name, values in zip(names[: len(layout.numeric_modifiers)], v, strict=False):
        bends = [
            values**2,
            values**3,
            *(np.abs(values - knot) for knot in _KNOTS),
            *(values > knot for knot in _KNOTS),
        ]
        for at, bend in enumerate(bends):
            yield f"bends with {name!r}#{at}", bend
    pairs = ((a, b) for a, b in combinations(range(len(v)), 2) if columns[a] != columns[b])
    for a, b in islice(pairs, _MOST_PRODUCTS):
        yield f"depends on {names[a]!r} and {names[b]!r} together#{a},{b}", v[a] * v[b]
