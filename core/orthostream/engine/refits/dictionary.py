"""The functions of the covariates along which the bias check compares residuals."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.learners.axes import Axis, Grouping, numbered
from orthostream.learners.blend import Blend
from orthostream.learners.encoder import Features, on_grid
from orthostream.learners.network import Network
from orthostream.learners.passes import multiply_ramps
from orthostream.learners.predictor import Predictor
from orthostream.learners.sample import Sample
from orthostream.learners.screening import MIXES
from orthostream.learners.search import find_terms
from orthostream.learners.terms import RISE, Factor, Term, as_array, as_products, as_terms, evaluate
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised

_KNOTS = 0.05, 0.2, 0.4, 0.6, 0.8, 0.95  # quantiles of a fitted nuisance
_FEWEST_IN_A_CELL = 12
_MOST_SEARCHED_TERMS, _STRICTNESS = 32, 0.45
_MOST_FEATURES = 0.75  # per row
_MANY_RULES = 6
_MANY_STEPS, _MOST_CROWDED, _ROWS_PER_FINE_CELL = 8, 3, 24
_MOST_LEADERS = 4
_FEWEST_TO_REFINE, _REFINING_ROWS, _MOST_PASSES = 500, 150_000, 75
_PROBED_FEATURES, _PROBED_ROWS, _PROBE_STEP = 32, 128, 0.7


def columns(features: Features, predictors: list[Predictor], fitted: Array, draws: int) -> Array:
    """Every feature, every term that either side's learner found, and a spline in each `fitted` nuisance.

    Here and below, `draws` is the number of rows, or of clusters, that were assigned independently.
    """
    x = features.matrix
    known = known_terms(predictors)
    # A staircase may stand in for a curve, and a kink at each of its steps makes it one.
    kinks = [(term[0]._replace(shape=RISE),) for term in known if len(term) == 1 and term[0].split]
    terms = as_array(list(dict.fromkeys(known + kinks)))
    fits = standardised(fitted)
    knots = np.quantile(fits[:, :2000], _KNOTS[:: 1 if draws > 500 else 3], axis=1).astype(np.float32)
    splines = np.concatenate([fits, *(np.maximum(fits - knot[:, None], 0) for knot in knots)])
    if len(x) > _MOST_FEATURES * len(features):
        # Least squares could then fit anything, and a fitted nuisance all but repeats its own targets.
        x, splines = _leading(features, fitted, len(features) // 20), splines[:0]
    stacked = np.empty((len(x) + len(terms) + len(splines), x.shape[1]), np.float32)
    stacked[: len(x)], stacked[len(x) + len(terms) :] = x, splines
    multiply_ramps(as_products(terms), features.matrix, 0, stacked[len(x) : len(x) + len(terms)])
    return stacked


def leading_columns(features: Features, fitted: Array) -> Array:
    """The `fitted` nuisances, and the features that follow them most closely."""
    return np.vstack([standardised(fitted), _leading(features, fitted, min(len(features) // 20, 32))])


def _leading(features: Features, fitted: Array, most: int) -> Array:
    return features.matrix[np.sort(np.argsort(-features.correlations(fitted), kind="stable")[:most])]


def known_terms(predictors: list[Predictor]) -> list[Term]:
    found = [as_terms(p.regressor.terms) for p in predictors if isinstance(p.regressor, Blend)]
    return list(dict.fromkeys(term for terms in found for term in terms))


def searched_terms(
    features: Features, predictors: list[Predictor], sides: Array, weight: Array, draws: int
) -> Array:
    """Further terms that the sum of the two sides' residuals follows, or their difference, or either one."""
    y = MIXES[::-1] @ standardised(sides)  # the first round takes the first three, so the sum goes early
    sample = Sample.plain(features.matrix, y, weight, features.clusters)
    sample.thorough = True
    most = min(_MOST_SEARCHED_TERMS, draws // 30)
    found, _ = find_terms(sample, known_terms(predictors), most, rounds=6, strictness=_STRICTNESS)
    return evaluate(as_array(found), features.matrix)


def has_many_rules(predictors: list[Predictor]) -> bool:
    rules = [
        term for term in known_terms(predictors) if len(term) > 1 and any(factor.split for factor in term)
    ]
    return len(rules) >= _MANY_RULES


def known_groupings(features: Features, predictors: list[Predictor]) -> list[Grouping]:
    """Those that either side's learner uses, and the cells of categories whose levels its terms multiply."""
    assert features.catalogue
    used = [each.grouping for p in predictors for each in p.levels if each.matters]
    sources, is_level = features.encoder.sources.tolist(), features.of_categories
    pairs = [
        sorted({sources[factor.feature] for factor in term})
        for term in known_terms(predictors)
        if len(term) == 2 and all(is_level[factor.feature] for factor in term)
    ]
    for cells in dict.fromkeys(
        Grouping(tuple(Axis(source, "category") for source in pair)) for pair in pairs
    ):
        if features.catalogue.cells(cells, features.places).max() * _FEWEST_IN_A_CELL < len(features):
            used.append(cells)
    return list(dict.fromkeys(used))


def crowded_cells(features: Features, predictors: list[Predictor], draws: int) -> Iterator[Array]:
    """Finer cells wherever the learners have needed many steps, since there they have run out before the truth did.

    Along one covariate these hold a few dozen rows each. In several, they are all the cells that those steps cut.
    """
    steps, x = defaultdict[frozenset[int], set[Factor]](set), features.matrix
    for term in known_terms(predictors):
        if splits := {factor.split for factor in term if factor.split}:
            steps[frozenset().union(*(features.encoder.sources_of(f.feature) for f in term))] |= splits
    crowded = [sources for sources in steps if len(steps[sources]) >= _MANY_STEPS]
    for sources in sorted(crowded, key=lambda each: -len(steps[each]))[:_MOST_CROWDED]:
        if len(sources) == 1:
            column = features.column(*sources)
            edges = np.sort(column)[:: _ROWS_PER_FINE_CELL * len(column) // draws]
            cells = numbered(np.searchsorted(edges, column))
        else:
            cuts = [step for within, own in steps.items() if within <= sources for step in own]
            places = np.zeros((len(x), len(features)), np.int16)
            for step in cuts:
                places[step.feature] += x[step.feature] > step.knot
            cells = numbered(*places[sorted({step.feature for step in cuts})])
        if cells.max() * _FEWEST_IN_A_CELL < draws:
            yield cells


def sparse_groupings(features: Features, predictors: list[Predictor]) -> list[Grouping]:
    """The learners' levels and cells that hold only a few rows each."""
    assert features.catalogue
    exact = dict.fromkeys(
        each.grouping for p in predictors for each in p.levels if each.grouping.exact and each.matters
    )
    return [
        grouping
        for grouping in exact
        if features.catalogue.cells(grouping, features.places).max() * _FEWEST_IN_A_CELL >= len(features)
    ]


class Bends:
    """Where the fitted functions depart from a line, found by moving a few rows along each likely feature."""

    def __init__(self, features: Features, predictors: list[Predictor], outcome: Array) -> None:
        self._x, self._predictors = features.matrix, predictors
        sample, signal = self._x[:, :2000], outcome[:2000] - outcome[:2000].mean()
        strength = np.abs(sample @ signal) + np.abs(sample**2 @ signal) / 2
        self._probed = np.argsort(-strength, kind="stable")[:_PROBED_FEATURES]
        probes = np.tile(self._x[:, None, None, :_PROBED_ROWS], (1, 3, len(self._probed), 1))
        for place, feature in enumerate(self._probed):
            probes[feature, :, place] += np.float32(_PROBE_STEP) * np.array([[-1], [0], [1]], np.float32)
        flat = probes.reshape(len(self._x), -1)
        # Predictors × (below, at, above) × features × rows. A logit moves further than a standardised mean.
        self._heads = np.array(
            [
                p.regressor.predict(flat[: p.width])[0, 0].reshape(probes.shape[1:])
                * (1 if p.bounds is None else 0.3)
                for p in predictors
            ]
        )
        below, middle, above = self._heads.swapaxes(0, 1)
        # A slope counts a little, to break ties.
        self._bends = (
            ((below - 2 * middle + above) ** 2 + 0.01 * (above - below) ** 2).mean(axis=-1).sum(axis=0)
        )

    def index(self) -> Array:
        """The mixture of features along which the fits' slopes vary most."""
        slopes = self._heads[:, 2] - self._heads[:, 0]
        slopes = np.concatenate(slopes - slopes.mean(axis=-1, keepdims=True), axis=-1)
        return np.linalg.eigh(slopes @ slopes.T)[1][:, -1] @ self._x[self._probed]

    def surface(self, residual: Array | None, weight: Array, rng: np.random.Generator) -> Array:
        """The first predictor in the few features that bend most, without the others' slopes to blur its edges.

        If it has seen few rows, a network refines it from its `residual`, and learns far sooner in so few features.
        """
        x, predictor = self._x, self._predictors[0]
        order = np.argsort(-self._bends, kind="stable")[:_MOST_LEADERS]
        leaders = self._probed[order[: max(np.count_nonzero(self._bends[order] > self._bends.max() / 5), 2)]]
        still = np.repeat(x[:, :2000].mean(axis=1, keepdims=True), x.shape[1], axis=1)
        still[leaders] = x[leaders]
        surface = predictor.regressor.predict(still[: predictor.width])[0, 0]
        if residual is None or len(surface) < _FEWEST_TO_REFINE or predictor.seen > SHORT_STREAM:
            return surface.astype(float)
        y = surface + residual / predictor.scale[0]
        y = on_grid((y - y.mean()) / (y.std() + 1e-30)).astype(np.float32)[None]
        sample = Sample.plain(x[leaders], y, weight)
        network = Network.start(sample, np.zeros((1, 1, 1 + len(leaders))), np.ones(len(leaders)), rng)
        network.train(sample, passes=min(-(-_REFINING_ROWS // len(sample)), _MOST_PASSES))
        return network.fit_of(sample)[0].astype(float)

    def fine_cells(self, surface: Array, draws: int) -> Array:
        """A dozen rows each: a grid over the features that bend most, cut along the contours of `surface`."""
        x, splits = self._x, np.zeros(len(self._bends), int)
        for _ in range(int(0.55 * np.log2(draws))):
            splits[np.argmax(self._bends / 2.0**splits)] += 1
        grid = np.zeros(x.shape[1], np.int64)
        for feature, bits in zip(self._probed, splits, strict=True):
            ordered = np.sort(x[feature, :2000])
            grid *= 2**bits
            for edge in np.unique(ordered[np.arange(1, 2**bits) * len(ordered) // 2**bits]):
                grid += x[feature] > edge
        order, sizes = _ranking(grid, surface / (3 * np.abs(surface).max() + 1e-300)), np.bincount(grid)
        rank = np.empty(len(grid), np.int64)
        # Rows that tie stay together, since to part them would only add noise.
        differs = np.r_[True, (np.diff(grid[order]) != 0) | (np.diff(surface[order]) != 0)]
        rank[order] = (
            np.maximum.accumulate(np.arange(len(grid)) * differs) - (np.cumsum(sizes) - sizes)[grid[order]]
        )
        pieces = np.maximum(sizes * draws // (_FEWEST_IN_A_CELL * len(grid)), 1)
        return (np.cumsum(pieces) - pieces)[grid] + rank * pieces[grid] // sizes[grid]


def even_bins(values: Array, draws: int) -> Array:
    """Bins of one width, about √draws/2 of them over eight standard deviations."""
    return numbered(np.rint(np.clip(standardised(values[None])[0], -4, 4) * draws**0.5 / 14).astype(np.int64))


def _ranking(cell: Array, height: Array) -> Array:
    """The order of `cell + height`, for heights within ±1/3. Each row's number rides in its key's last bits."""
    place_bits = len(cell).bit_length()
    scale = 2.0 ** min(62 - place_bits - int(cell.max()).bit_length(), 40)
    keys = ((cell + 0.5 + height) * scale).astype(np.int64) << place_bits | np.arange(len(cell))
    keys.sort()
    return keys & (2**place_bits - 1)
