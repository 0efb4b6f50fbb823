"""Covariates as features of about unit scale, whatever their units, origins, gaps and outliers."""

from copy import copy
from dataclasses import dataclass, field, replace
from itertools import combinations
from statistics import NormalDist

import numpy as np

from orthostream.learners import calendar
from orthostream.learners.axes import Catalogue
from orthostream.learners.passes import forward
from orthostream.learners.relations import discrepancy, near_products, near_twins
from orthostream.learners.sample import columns_of
from orthostream.numerics.arrays import Array, kernel
from orthostream.numerics.scaling import centre_and_scale, tail_limits
from orthostream.storage import stored

_SCALED, _GAP, _LEVEL, _INDEX = range(4)
_OWN_FEATURE_LEVELS = 32  # a column's further levels get an additive effect each (levels.py)
_LEVEL_FEATURES = 64, 320  # the least and the most that all categories may share; between, one to five rows
_CORRELATED_ROWS = 4_000
# Standardised values are rounded to this many steps a unit. Other units or origins then give the very same
# numbers, where a difference in the last bits would send training down another path.
GRID = 2.0**14
_MOST_DATES, _DATED_ROWS = 4, 4096
_PART_LENGTHS = {"weekday": 7, "quarter hour": 96, "day of the month": 31, "day of the year": 365}
_WIDEST_INDEX = 5.0
_TILE = 128  # rows, which stay in cache while each feature reads them
_RANKS = np.array([0.002, 0.01, 0.03, 0.07, 0.15, 0.25, 0.37, 0.5, 0.63, 0.75, 0.85, 0.93, 0.97, 0.99, 0.998])
_NORMAL_SCORES = np.array([NormalDist().inv_cdf(rank) for rank in _RANKS])


def on_grid(standardised: Array) -> Array:
    return np.rint(standardised * GRID) / GRID


@kernel()
def _encode(values: Array, places: Array, recipes: Array, features: Array) -> None:
    column, tile = np.empty(_TILE), np.empty((_TILE, values.shape[1]))
    for start in range(0, len(places), _TILE):
        rows = tile[: len(places) - start]
        for row in range(len(rows)):  # whole rows first, which memory delivers many at a time
            source_row = values[places[start + row]]
            for at in range(len(source_row)):
                rows[row, at] = source_row[at]
        for index in range(len(recipes)):
            source, kind, centre = np.uint64(recipes[index, 0]), recipes[index, 1], recipes[index, 2]
            gain, low, high = recipes[index, 3], recipes[index, 4], recipes[index, 5]
            out = features[index, start : start + _TILE]
            for row in range(len(rows)):  # gathered first, so that the arithmetic runs on vectors
                column[row] = rows[row, source]
            if kind == _SCALED:
                for row in range(len(rows)):
                    value = column[row]
                    value = min(max((value - centre) * gain, low), high) if value == value else 0.0
                    out[row] = np.rint(value * GRID) / GRID
            else:
                for row in range(len(rows)):
                    value = column[row]
                    out[row] = value == centre if kind == _LEVEL else value != value


@kernel()
def _ranked(column: Array, quantiles: Array, scores: Array) -> Array:
    """`np.interp`, on the grid and with 0 for a gap. Adding up every segment is quicker than searching for one."""
    ranked = np.full(len(column), scores[0])
    for at in range(len(quantiles) - 1):
        low, width = quantiles[at], quantiles[at + 1] - quantiles[at]
        slope = (scores[at + 1] - scores[at]) / width
        for row in range(len(column)):
            ranked[row] += slope * min(max(column[row] - low, 0.0), width)
    for row in range(len(column)):
        ranked[row] = np.rint(ranked[row] * GRID) / GRID if column[row] == column[row] else 0.0
    return ranked


@dataclass
class Features:
    """Some rows as a learner sees them."""

    matrix: Array  # features × rows
    encoder: "Encoder"
    values: Array  # the events that they are among, at `places`
    places: Array
    catalogue: Catalogue | None = None  # of `values`, where confounding is worth a search

    def __len__(self) -> int:
        return len(self.places)

    @property
    def of_categories(self) -> Array:
        """Which rows of the matrix are indicators of a level."""
        kinds = self.encoder.recipes[:, 1]
        return np.r_[np.zeros(len(self.matrix) - len(kinds), bool), kinds == _LEVEL]

    @property
    def clusters(self) -> Array | None:
        """Each row's, where a search must not let a cluster's rows vouch for each other."""
        clusters = self.catalogue.clusters if self.catalogue else None
        return None if clusters is None else clusters[self.places]

    def encoded_by(self, encoder: "Encoder") -> "Features":
        if encoder is self.encoder:
            return self
        return replace(encoder.encode(self.values, self.places), catalogue=self.catalogue)

    def column(self, source: int) -> Array:
        return self.values[self.places, source]

    def take(self, rows: slice | Array) -> "Features":
        return replace(self, matrix=columns_of(self.matrix, rows), places=self.places[rows])

    def led_by(self, inputs: Array) -> "Features":
        return replace(self, matrix=np.concatenate([on_grid(inputs), self.matrix], dtype=np.float32))

    def correlations(self, series: Array) -> Array:
        """Each of the encoder's features' strongest correlation with any of the series, on the first rows."""
        x = self.matrix[len(self.matrix) - len(self.encoder.recipes) :, :_CORRELATED_ROWS]
        x, series = (each - each.mean(axis=1, keepdims=True) for each in (x, series[:, :_CORRELATED_ROWS]))
        sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(series, axis=1))
        return (np.abs(x @ series.T.astype(np.float32)) / (sizes + 1e-30)).max(axis=1)


@stored("encoder")
@dataclass
class Encoder:
    """Features are only ever appended, so that a model can train on when a column comes to life."""

    # A row per feature: its source column, kind, centre (or level), 1/scale, and limits.
    recipes: Array = field(default_factory=lambda: np.zeros((0, 6)))
    ranked: dict[int, Array] = field(default_factory=dict)  # feature → quantiles, for skewed columns
    crowded: list[int] = field(default_factory=list)
    # Feature → the column that is taken from its source.
    subtracted: dict[int, int] = field(default_factory=dict)
    # Feature → the part of its source's date that it is, and the date's units.
    dated: dict[int, tuple[str, int]] = field(default_factory=dict)
    # Feature → products of earlier features, and an intercept and their weights (pursuit.py).
    indexes: dict[int, list[Array]] = field(default_factory=dict)
    # Feature → the two columns whose product its source is compared with.
    factors: dict[int, list[int]] = field(default_factory=dict)

    @property
    def sources(self) -> Array:
        return self.recipes[:, 0].astype(int)

    @property
    def combined(self) -> list[int]:
        """The features that mix several covariates, and so say nothing of their `sources` alone."""
        return [*self.subtracted, *self.factors, *self.indexes]

    def sources_of(self, feature: int) -> set[int]:
        if feature in self.indexes:
            ramps = self.indexes[feature][0].reshape(-1, 5)
            return {source for at in ramps[ramps[:, 2] != 0, 0] for source in self.sources_of(int(at))}
        source = int(self.recipes[feature, 0])
        return {source, self.subtracted.get(feature, source), *self.factors.get(feature, [])}

    def encode(self, values: Array, places: Array | None = None) -> Features:
        """Of all the rows, or of those at `places`."""
        places = np.arange(len(values)) if places is None else places
        matrix = np.empty((len(self.recipes), len(places)), np.float32)
        _encode(values, places, self.recipes, matrix)
        for index in self.ranked.keys() | self.subtracted.keys() | self.dated.keys() | self.factors.keys():
            source, _, centre, gain, low, high = self.recipes[index]
            column = values[:, int(source)].take(places)
            if index in self.subtracted:
                column -= values[:, self.subtracted[index]].take(places)
            if index in self.factors:
                column = discrepancy(column, *(values[:, at].take(places) for at in self.factors[index]))
            if index in self.dated:
                parts = calendar.part_of(column, *self.dated[index])
                column = np.where(parts < 0, np.nan, parts)
            if index in self.ranked:
                matrix[index] = _ranked(column, *self.ranked[index])
            else:
                matrix[index] = on_grid(np.nan_to_num(np.clip((column - centre) * gain, low, high)))
        for at, (products, weights) in self.indexes.items():
            matrix[at] = on_grid(
                np.clip(forward(weights[None], matrix, products)[0], -_WIDEST_INDEX, _WIDEST_INDEX)
            )
        return Features(matrix, self, values, places)

    def with_index(self, products: Array, weights: Array, matrix: Array) -> "Encoder":
        """With one more feature: a weighted sum of products of the others, standardised on the rows of `matrix`."""
        index = forward(np.r_[0, weights][None], matrix, products)[0]
        standardised = (np.r_[-index.mean(), weights] / index.std()).astype(np.float32)
        source = self.recipes[int(products[0, 0, 0]), 0]
        recipes = np.vstack([self.recipes, [source, _INDEX, 0, 0, 0, 0]])
        return replace(
            self, recipes=recipes, indexes=self.indexes | {len(self.recipes): [products, standardised]}
        )

    def extended(self, values: Array, categorical: list[bool], bends: bool = False) -> "Encoder":
        """With features for whatever `values` show that has none yet. Covariates are the first columns.

        Parts of dates and discrepancies from products are only for a learner that `bends`.
        """
        grown = Encoder(**{name: copy(value) for name, value in vars(self).items()})
        recipes = self.recipes.tolist()
        known = {(int(source), kind) for source, kind, *_ in recipes}
        shared = int(np.clip(len(values) // 5, *_LEVEL_FEATURES))
        own_levels = min(_OWN_FEATURE_LEVELS, shared // max(sum(categorical), 1))
        gaps = np.isnan(np.ones(len(values)) @ values)  # the quickest sum down the columns
        for source, is_category in enumerate(categorical):
            if gaps[source] and (source, _GAP) not in known and not np.isnan(values[:, source]).all():
                recipes.append([source, _GAP, 0, 0, 0, 0])
            if source in self.crowded or (source, _SCALED) in known:
                continue
            ordered = np.sort(values[:, source])
            ordered = ordered[: np.searchsorted(ordered, np.nan)]
            if len(ordered) and is_category:
                grown._add_levels(recipes, source, ordered, own_levels)
            elif len(ordered):
                grown._add_number(recipes, source, ordered)
        added = dict.fromkeys(int(row[0]) for row in recipes[len(self.recipes) :] if row[1] == _SCALED)
        for source, other in near_twins(values, list(added)):
            grown._add_difference(recipes, source, other, values)
        if bends:
            for source, *factors in near_products(values, list(added)):
                column = discrepancy(*(values[:, at] for at in (source, *factors)))
                grown.factors |= dict.fromkeys(grown._add_derived(recipes, source, column), factors)
            grown._add_dates(recipes, values)
        grown.recipes = np.array(recipes, float).reshape(-1, 6)
        return grown

    def _add_difference(self, recipes: list[list[float]], source: int, other: int, values: Array) -> None:
        added = self._add_derived(recipes, source, values[:, source] - values[:, other])
        self.subtracted |= dict.fromkeys(added, other)

    def _add_derived(self, recipes: list[list[float]], source: int, column: Array) -> range:
        """Gives the new features."""
        first, ordered = len(recipes), np.sort(column)
        if len(ordered := ordered[: np.searchsorted(ordered, np.nan)]):
            self._add_number(recipes, source, ordered)
        return range(first, len(recipes))

    def _add_dates(self, recipes: list[list[float]], values: Array) -> None:
        """The parts of a date that recur, for rules about weekends or paydays, and the time between two dates."""
        known, dates = {(recipes[at][0], part) for at, (part, _) in self.dated.items()}, dict[int, int]()
        for source in sorted({int(row[0]) for row in recipes if row[1] == _SCALED}):
            for part, units in calendar.parts_of(values[:: -(-len(values) // _DATED_ROWS), source]):
                dates[source] = units
                if (length := _PART_LENGTHS.get(part)) and (source, part) not in known:
                    self.dated[len(recipes)] = part, units
                    recipes.append([source, _SCALED, (length - 1) / 2, 12**0.5 / length, -5, 5])
        spans = {(recipes[at][0], other) for at, other in self.subtracted.items()}
        for other, source in combinations(list(dates)[:_MOST_DATES], 2):
            if dates[source] == dates[other] and (source, other) not in spans:
                self._add_difference(recipes, source, other, values)

    def _add_number(self, recipes: list[list[float]], source: int, ordered: Array) -> None:
        centre, scale = centre_and_scale(ordered)
        if scale < 1e-150:
            return
        low, high = ((limit - centre) / scale for limit in tail_limits(ordered))
        recipes.append([source, _SCALED, centre, 1 / scale, min(low, -5), max(high, 5)])
        quantiles = ordered[(_RANKS * len(ordered)).astype(int)]
        below, above = quantiles[7] - quantiles[2], quantiles[-3] - quantiles[7]
        distinct, first = np.unique(quantiles, return_index=True)
        if len(distinct) > 4 and max(below, above) > 2.3 * min(below, above):
            self.ranked[len(recipes)] = np.array([distinct, _NORMAL_SCORES[first]])
            recipes.append(recipes[-1])

    def _add_levels(self, recipes: list[list[float]], source: int, ordered: Array, most: int) -> None:
        known = [code for column, kind, code, *_ in recipes if (column, kind) == (source, _LEVEL)]
        codes, counts = np.unique(ordered, return_counts=True)
        new = np.flatnonzero(~np.isin(codes, known))
        common = new[counts[new] >= max(2, len(ordered) // 500)]
        chosen = common[np.argsort(-counts[common], kind="stable")][: max(most - len(known), 0)]
        recipes += [[source, _LEVEL, code, 0, 0, 0] for code in codes[chosen]]
        if counts[new].sum() - counts[chosen].sum() > len(ordered) // 200:
            self.crowded.append(source)
