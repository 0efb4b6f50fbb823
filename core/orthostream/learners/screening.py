"""Find the groupings of rows whose cells differ in their mean residual by more than chance.

A quick χ² statistic ranks hundreds of candidates. The best are then tested one by one, in a way that unequal
noise and clusters do not fool, and each one that passes is taken out of the residuals before the next is tried.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from orthostream.learners.axes import MOST_BINS, Axis, Catalogue, Grouping, numbered
from orthostream.numerics.arrays import Array, kernel

_FEWEST_PAIRS, _MOST_PAIRS = 120, 1500
_MOST_CELLS = 2**18
_SHORTLIST, _EXTENDED = 24, 4
_WIDEST_RESIDUAL = 4.0  # standard deviations
# From two series: each one, their sum and their difference. Faint structure that they share shows in the last two.
MIXES = np.array([[1, 0], [0, 1], [0.5**0.5, 0.5**0.5], [0.5**0.5, -(0.5**0.5)]], np.float32)


@kernel()
def _explained(codes: Array, slopes: Array, plans: Array, series: Array, weight: Array) -> Array:
    """Per plan, the two series' sums of squares and of products between cells, and the number of cells.

    A plan is two rows of `codes`, each with its bits to drop and its size, and a row of `slopes`.
    """
    found = np.zeros((len(plans), 4))
    room = np.empty(((plans[:, 2] * plans[:, 5]).max(), 3), np.float32)
    cells = np.empty(len(weight), np.uint32)
    one, other = series[0], series[1]
    for at in range(len(plans)):
        first, first_drop, first_size, second, second_drop, second_size, slope = plans[at]
        sums, x, major, minor = room[: first_size * second_size], slopes[slope], codes[first], codes[second]
        sums[:] = 0
        for row in range(len(cells)):
            cells[row] = (major[row] >> first_drop) * second_size + (minor[row] >> second_drop)
        for row in range(len(cells)):
            cell, height = cells[row], x[row]
            sums[cell, 0] += height * one[row]
            sums[cell, 1] += height * other[row]
            sums[cell, 2] += height * height * weight[row]
        for a, b, mass in sums:
            if mass > 0:
                found[at, 0] += a * a / mass
                found[at, 1] += b * b / mass
                found[at, 2] += a * b / mass
                found[at, 3] += 1
    return found


def normal_score(ratio: Array, freedom: Array) -> Array:
    """A χ² over its degrees of freedom, as a standard normal (Wilson and Hilferty, 1931)."""
    variance = 2 / (9 * np.maximum(freedom, 1))
    return (np.cbrt(ratio) - 1 + variance) / np.sqrt(variance)


def cell_sums(cells: Array, values: Array, count: int = 0) -> Array:
    return np.array([np.bincount(cells, row, count) for row in values])


@kernel()
def _moments(cells: Array, parts: Array, count: int) -> Array:
    """Each mix's sums of first, second and fourth powers, as cells × powers × mixes."""
    moments = np.zeros((count, 3, len(MIXES)))
    for row, cell in enumerate(cells):
        for mix in range(len(MIXES)):
            value = float(MIXES[mix, 0] * parts[0, row] + MIXES[mix, 1] * parts[1, row])
            moments[cell, 0, mix] += value
            moments[cell, 1, mix] += value**2
            moments[cell, 2, mix] += value**4
    return moments


class _Test(NamedTuple):
    grouping: Grouping
    score: float  # a standard normal, if its cells do not differ
    fit: Callable[[], Array]  # what their means would take out of the residuals


class Screen:
    """A search among the catalogue's rows at `places`. Two series of residuals are searched at once.

    `series` are weighted residuals, and `weight` is proportional to their variance. The search finds about
    `false_finds` groupings in each of its steps by chance. It tries about `passes` pairs × rows, and
    `salience` says which covariates to cross first.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        places: Array,
        series: Array,
        weight: Array,
        false_finds: float,
        passes: int = 8_000_000,
    ) -> None:
        self._catalogue, self._places, self._false_finds = catalogue, places, false_finds
        self._weight = (weight / (weight.mean() + 1e-30)).astype(np.float32)
        self._series = self._standardised(series)
        limit = _WIDEST_RESIDUAL * np.sqrt(np.maximum(self._weight, 1))
        self._series = self._standardised(np.clip(self._series, -limit, limit))
        self._codes = catalogue.codes.take(places, axis=1)
        self._tops = self._codes.max(axis=1, initial=0).tolist()
        self._clusters = None if catalogue.clusters is None else catalogue.clusters[places].view(np.int64)
        self._parts: dict[Axis, tuple[int, int, int] | None] = {}
        self._most_pairs = int(np.clip(passes // len(places), _FEWEST_PAIRS, _MOST_PAIRS))

    def singles(self, numbers: bool = True) -> list[Grouping]:
        """Along one axis. Without `numbers`, only categories and calendars are tried."""
        axes = [axis for axis in self._catalogue.axes if numbers or axis.view not in ("bins", "value")]
        sizes = [size for size in (4, 16, MOST_BINS) if size * 20 < len(self._places)]
        plain = [axis for axis in axes if axis.view != "bins"]
        binned = [axis._replace(size=size) for axis in axes if axis.view == "bins" for size in sizes]
        # Levels and calendars are few and likely, so they are judged apart from the many bins.
        families = ([Grouping((axis,)) for axis in family] for family in (plain, binned))
        return [grouping for family in families for grouping in self._kept(family, 4 * _SHORTLIST)]

    def crossed(self, known: list[Grouping], salience: Array) -> list[Grouping]:
        """Cells of two axes and slopes along one, and then the best of those made finer or crossed with a third."""
        axes = self._catalogue.crossable(4 if len(self._places) < 8000 else 8)
        telling = [g.axes[0] for g in known if len(g.axes) == 1 and g.axes[0].view == "value"]
        axes.sort(key=lambda axis: -salience[axis.source])
        axes = list(dict.fromkeys(telling + axes))
        found = self._kept(list(islice(self._pairs(axes), self._most_pairs)), _SHORTLIST)
        parents = [g for g in found + known[::-1] if len(g.axes) + (g.slope is not None) == 2][:_EXTENDED]
        thirds = [axis._replace(size=4) if axis.view == "bins" else axis for axis in axes]
        wider = [parent.finer(times) for parent in parents for times in (2, 4)] + [
            Grouping((*parent.axes, axis), parent.slope)
            for parent in parents
            for axis in thirds[: self._most_pairs // _EXTENDED]
            if all(axis[:2] != own[:2] for own in parent.axes)
        ]
        return found + self._kept([g for g in dict.fromkeys(wider) if g not in parents], _SHORTLIST // 2)

    def _pairs(self, axes: list[Axis]) -> Iterator[Grouping]:
        for at, second in enumerate(axes):
            for first in axes[:at]:
                yield Grouping(tuple(sorted((first, second))))
                for by, number in ((first, second), (second, first)):
                    if by.view != "bins" and number.view == "bins":
                        yield Grouping((by,), number.source)

    def _standardised(self, series: Array) -> Array:
        centred = series - series.mean(axis=1, keepdims=True) * self._weight
        return (centred / (centred.std(axis=1, keepdims=True) + 1e-30)).astype(np.float32)

    def _kept(self, candidates: list[Grouping], shortlist: int) -> list[Grouping]:
        candidates, scores = self._ranked(candidates)
        hurdle = NormalDist().inv_cdf(1 - self._false_finds / (len(MIXES) * max(len(candidates), 1)))
        best = [at for at in np.argsort(-scores, kind="stable")[:shortlist] if scores[at] > hurdle - 1]
        kept = []
        for at in best:
            test = self._tested(candidates[at])
            if test.score > hurdle:
                others = map(self._tested, test.grouping.with_other_weeks())
                test = max([test, *others], key=lambda each: each.score)
                self._series = self._standardised(self._series - test.fit())
                kept.append(test.grouping)
        return kept

    def _ranked(self, candidates: list[Grouping]) -> tuple[list[Grouping], Array]:
        """Those that can be tried, with their rough normal scores."""
        slopes = list(dict.fromkeys([None, *(grouping.slope for grouping in candidates)]))
        parents: dict[tuple[Axis, ...], tuple[int, int, int]] = {}
        more, plans, tried = [], [], []
        for grouping in candidates:
            parts = [self._part(axis) for axis in grouping.axes]
            if None in parts:
                continue
            if len(parts) > 2:  # the first two axes become one
                if grouping.axes[:2] not in parents:
                    more.append(
                        self._catalogue.cells(Grouping(grouping.axes[:2]), self._places).astype(np.uint16)
                    )
                    parents[grouping.axes[:2]] = len(self._codes) + len(more) - 1, 0, int(more[-1].max()) + 1
                parts = [parents[grouping.axes[:2]], parts[2]]
            first, second = parts[0] or (), parts[-1] if len(parts) > 1 else (0, 16, 1)
            plan = [*first, *(second or ()), slopes.index(grouping.slope)]
            if plan[2] * plan[5] <= min(_MOST_CELLS, 8 * len(self._places)):
                plans.append(plan)
                tried.append(grouping)
        if not tried:
            return [], np.zeros(0)
        heights = np.ones((len(slopes), len(self._places)), np.float32)
        for at, source in enumerate(slopes[1:], start=1):
            heights[at] = self._catalogue.slope(source, self._places)
        codes = np.vstack([self._codes, *more]) if more else self._codes
        one, other, both, cells = _explained(codes, heights, np.array(plans), self._series, self._weight).T
        squares = np.array([one, other, (one + other) / 2 + both, (one + other) / 2 - both])
        variances = (MIXES @ self._series).var(axis=1)[:, None] + 1e-6
        return tried, normal_score(squares / variances / np.maximum(cells, 1), cells).max(axis=0)

    def _part(self, axis: Axis) -> tuple[int, int, int] | None:
        """The axis's part of a plan, unless these rows do not offer it."""
        if axis not in self._parts:
            at = self._catalogue.locate(axis)
            self._parts[axis] = at and (*at, (self._tops[at[0]] >> at[1]) + 1)
        return self._parts[axis]

    def _tested(self, grouping: Grouping) -> _Test:
        """Whether independent parts of a cell agree in sign."""
        cells = self._catalogue.cells(grouping, self._places)
        slope = self._catalogue.slope(grouping.slope, self._places)
        x = np.float32(1) if slope is None else slope
        mass = np.bincount(cells, self._weight * x**2) + 0.01
        parts, cell_of = self._series * x, cells
        if self._clusters is not None:  # a cluster's rows in one cell count as one
            part_of = numbered(cells, self._clusters)
            cluster = numbered(self._clusters)
            if (
                part_of.max() > 1.5 * cluster.max()
            ):  # a cluster's own level would seem to be many cells' agreement
                means = cell_sums(cluster, self._series) / (np.bincount(cluster, self._weight) + 1e-30)
                parts = (self._series - means[:, cluster] * self._weight) * x
            parts, cell_of = cell_sums(part_of, parts), np.zeros(part_of.max() + 1, np.int64)
            cell_of[part_of] = cells
        sums, squares, fourths = _moments(cell_of, parts.astype(np.float32, copy=False), len(mass)).transpose(
            1, 2, 0
        )
        # The statistic's exact mean and variance, were each part's sign drawn at random.
        excess = (sums**2 - squares) @ (1 / mass)
        variance = 2 * np.maximum(squares**2 - fourths, 0) @ mass**-2.0 + 1e-9
        expected = squares @ (1 / mass) + 1e-30
        score = normal_score(1 + excess / expected, 2 * expected**2 / variance).max()
        # Many small cells use up the data, so they need more evidence.
        score -= 2 * len(mass) / len(cell_of)
        return _Test(grouping, float(score), lambda: (sums[:2] / mass)[:, cells] * x * self._weight)


def mixed(series: Array, rng: np.random.Generator) -> Array:
    """Several series as one, each at unit scale and with a random sign."""
    scaled = series / (series.std(axis=1, keepdims=True) + 1e-30)
    return rng.choice([-1.0, 1.0], len(series)) @ scaled
