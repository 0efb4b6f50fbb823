"""Find the few terms that explain a sample: propose many from histograms, keep those that hold up jointly."""

from itertools import combinations

import numpy as np

from orthostream.learners.design import Design
from orthostream.learners.elimination import eliminate
from orthostream.learners.ridge import stabilised
from orthostream.learners.rules import RuleProposer
from orthostream.learners.sample import Sample
from orthostream.learners.sharpening import sharpened
from orthostream.learners.terms import (
    DROP,
    FALL,
    LINE,
    RISE,
    STEP,
    Factor,
    Term,
    as_array,
    evaluate,
)
from orthostream.numerics.arrays import Array, kernel

_BINS = 16
_SHAPES = np.repeat([LINE, STEP, RISE, FALL], [1, _BINS - 1, _BINS - 1, _BINS - 1])
_STEPS, _RISES = np.flatnonzero(_SHAPES == STEP), np.flatnonzero(_SHAPES == RISE)
_PAIRED_FEATURES = 7
_SCREENED_FEATURES, _SCREENED_PRODUCTS = 1024, 500_000_000  # the latter counts pairs × rows
_TARGETS_PER_ROUND = 3
_DRAWS_PER_TERM, _FEWEST_FOR_RULES = 15, 300
_WORTH_A_ROUND = (
    40.0  # the χ² by which a round must change the fit. Less only swaps terms that chance supplied
)
_PROMISING = 6.0  # the squared t statistic at which a proposal is worth an exact look


@kernel()
def _bin(x: Array, edges: Array, bins: Array, counts: Array, sums: Array) -> None:
    for feature in range(len(x)):
        values, positions = x[feature], bins[feature]
        for edge in edges[feature]:
            for row in range(len(values)):
                positions[row] += values[row] > edge
        for row in range(len(values)):
            counts[feature, positions[row]] += 1
            sums[feature, positions[row]] += values[row]


@kernel()
def _histograms(bins: Array, pairs: Array, residual: Array) -> Array:
    sums = np.zeros((len(pairs), _BINS, _BINS))
    for index in range(len(pairs)):
        first, second, cells = bins[pairs[index, 0]], bins[pairs[index, 1]], sums[index]
        for row in range(len(residual)):
            cells[first[row], second[row]] += residual[row]
    return sums


class _Proposer:
    """Scores every factor, and every product of factors of the likeliest features, on binned features."""

    def __init__(self, x: Array, ordered: Array, thorough: bool) -> None:
        self.x, self.thorough = x, thorough
        self.edges = ordered.take(np.arange(1, _BINS) * ordered.shape[1] // _BINS, axis=1)
        self.bins = np.zeros(x.shape, np.uint8)
        counts, sums = np.zeros((2, len(x), _BINS))
        _bin(x, self.edges, self.bins, counts, sums)
        shares = (counts / x.shape[1])[:, None]
        centres = (sums / np.maximum(counts, 1))[:, None]
        past = centres - self.edges[:, :, None]
        shapes = np.concatenate([centres, past > 1e-6, np.maximum(past, 0), np.maximum(-past, 0)], axis=1)

        def standardised(table: Array) -> Array:
            table = table - (table * shares).sum(axis=2, keepdims=True)
            variance = (table**2 * shares).sum(axis=2, keepdims=True)
            return table * np.where(variance > 1e-6, (variance + 1e-12) ** -0.5, 0)

        self.factors = standardised(shapes)  # features × factors × bins
        line = self.factors[:, :1]
        self.bends = standardised(self.factors - line * (self.factors * line * shares).sum(axis=2)[..., None])
        self.bends[:, :1] = line
        self.interacting: list[int] = []

    def propose(self, residual: Array, terms: list[Term], pairs: bool) -> list[Term]:
        residual = residual - residual.mean()
        residual /= np.sqrt(residual @ residual) + 1e-12
        alone = np.repeat(np.arange(len(self.x)), 2).reshape(-1, 2)
        sums = _histograms(self.bins, alone, residual).sum(axis=2)
        gains = np.einsum("fkb,fb->fk", self.bends, sums) ** 2
        proposals = []
        for family, most in ((np.zeros(1, int), 20), (_STEPS, 5), (_RISES, 5)):
            best = family[gains[:, family].argmax(axis=1)]
            for feature in _leaders(gains[np.arange(len(best)), best], most):
                proposals.append((self._factor(feature, best[feature], terms),))
        return proposals + (self._products(residual, terms) if pairs and len(self.x) > 1 else [])

    def _products(self, residual: Array, terms: list[Term]) -> list[Term]:
        if (
            not self.interacting or self.thorough
        ):  # a pair may matter though neither of its features does alone
            self.interacting = [*strongest_pairs(self.x, residual, 1)[0]]
        used = [factor.feature for term in terms for factor in term]
        features = [*dict.fromkeys([*self.interacting, *used, *range(len(self.x))])][:_PAIRED_FEATURES]
        pairs = np.array([*combinations(sorted(features), 2)])
        sums = _histograms(self.bins, pairs, residual)
        gains = (self.factors[pairs[:, 0]] @ sums @ self.factors[pairs[:, 1]].transpose(0, 2, 1)) ** 2
        proposals = []
        for pair in _leaders(gains.max(axis=(1, 2)) / 2, 3):
            for family in (np.zeros(1, int), _STEPS, np.arange(len(_SHAPES))):
                table = gains[pair][np.ix_(family, family)]
                best = family[list(np.unravel_index(table.argmax(), table.shape))]
                first, second = (self._factor(f, k, terms) for f, k in zip(pairs[pair], best, strict=True))
                proposals += [(first, second), (first,), (second,)]
        return proposals

    def _factor(self, feature: int, index: int, terms: list[Term]) -> Factor:
        if index == 0:
            return Factor(int(feature), LINE)
        edges, position = self.edges[feature], (index - 1) % (_BINS - 1)
        if _SHAPES[index] == STEP:  # a step already placed in a neighbouring bin is the same step
            low, high = edges[max(position - 1, 0)], edges[min(position + 1, _BINS - 2)]
            for known in (factor for term in terms for factor in term):
                if known.split and known.feature == feature and low < known.knot < high:
                    return known.split
        return Factor(int(feature), int(_SHAPES[index]), float(edges[position]))


def strongest_pairs(x: Array, residual: Array, most: int) -> Array:
    """The pairs of features whose products follow the residual most closely, as `most` × 2."""
    x = x[:_SCREENED_FEATURES]
    rows = max(_SCREENED_PRODUCTS // len(x) ** 2, 1000)
    x = np.clip(x[:, :rows], -3, 3)
    x -= x.mean(axis=1, keepdims=True)
    x /= np.maximum(np.sqrt(np.einsum("fn,fn->f", x, x) / x.shape[1]), 0.3)[
        :, None
    ]  # rare levels are too noisy to scale up
    strength = np.abs(np.triu((x * residual[:rows].astype(np.float32)) @ x.T, 1)).ravel()
    best = np.argpartition(-strength, min(most, len(strength)) - 1)[:most]
    return np.transpose(np.unravel_index(best, (len(x), len(x))))


def _leaders(gains: Array, most: int) -> list[int]:
    return [int(index) for index in np.argsort(-gains, kind="stable")[:most] if gains[index] > _PROMISING]


def find_terms(
    sample: Sample, known: list[Term], most: int, rounds: int, strictness: float = 1.0
) -> tuple[list[Term], Array]:
    """Up to `most` terms to add to the offset, and the fit with them. `known` ones are refitted alongside.

    At a `strictness` of 1, a term needs so much evidence that chance hardly ever supplies it.
    """
    ordered = np.sort(sample.x[:, :2048], axis=1)
    proposer = _Proposer(sample.x, ordered, sample.thorough)
    targets = len(sample.y)
    terms: list[Term] = []
    fit = _select(sample, known, [], 0, sample.offset)[2]
    draws = sample.effective_size(fit)
    most = min(most, int(draws // _DRAWS_PER_TERM))
    rules = RuleProposer(sample.x, ordered) if sample.thorough and draws >= _FEWEST_FOR_RULES else None
    for turn in range(rounds):
        slope, curvature = sample.working(fit)
        candidates = list(terms)
        for target in range(min(targets, _TARGETS_PER_ROUND)):
            at = (turn * _TARGETS_PER_ROUND + target) % targets
            candidates += proposer.propose(slope[at], terms + known, pairs=bool(turn or known))
            if rules and (turn or known):
                candidates += rules.propose(slope[at], curvature[at], terms + known)
        candidates = [term for term in dict.fromkeys(candidates) if term not in known]
        earlier = fit
        kept, coefficients, fit = _select(sample, known, candidates, most, fit, strictness)
        may_stop = (turn or known) and (turn + 1) * _TARGETS_PER_ROUND >= targets
        if may_stop and set(kept) == set(terms):
            break
        gain = (
            (curvature * (fit - earlier) ** 2).sum(axis=1)
            * curvature.sum(axis=1)
            / ((slope**2).sum(axis=1) + 1e-30)
        )
        terms = sharpened(
            kept, np.broadcast_to(coefficients, (sample.groups, *coefficients.shape)), sample, fit, 1
        )
        if terms != kept:
            change = evaluate(as_array(terms), sample.x) - evaluate(as_array(kept), sample.x)
            fit = fit + coefficients @ change
        if may_stop and sample.thorough and gain.max() < _WORTH_A_ROUND:
            break
    return terms, fit


def _select(
    sample: Sample, known: list[Term], candidates: list[Term], most: int, fit: Array, strictness: float = 1.0
) -> tuple[list[Term], Array, Array]:
    """Take a Newton step with all candidates, and drop the weakest until each one left is significant.

    Returns those, strongest first, with their coefficients and the new fit.
    """
    fixed = sample.groups + len(known)
    design = Design(sample, as_array(known + candidates), with_features=False, centred=True)
    slope, curvature = sample.working(fit)
    # The targets share one weight. Where some are missing it is the largest, so that no step overshoots.
    weight = curvature.mean(axis=0) if sample.missing is None else curvature.max(axis=0)
    gram, moments = design.sums(weight, slope + weight * (fit - sample.offset))
    inverse = np.linalg.inv(stabilised(gram, sample.logistic))
    coefficients = inverse @ moments
    if not candidates:
        return [], coefficients[fixed:].T.astype(np.float32), sample.offset + design.fit(coefficients.T)
    # Noise is measured where each term is large, or a few wild rows would earn a term of their own.
    squares = (slope + weight * (fit - sample.offset - design.fit(coefficients.T))) ** 2
    sizes = design.squares_times(np.vstack([weight, squares]))
    local = sizes[:, 1:] / (sizes[:, :1] + 1e-12)
    draws = sample.effective_size(fit)
    noise = np.maximum(np.maximum(local, local[0]), 1e-6) * draws / max(draws - len(gram), 1)
    if sample.clusters is not None:
        noise[fixed:] *= sample.design_effects(evaluate(as_array(candidates), sample.x), slope)[:, None]
    chance_level = 2 * np.log(len(sample.x) * len(sample.y))
    hurdles = np.array([-np.inf] * fixed + [strictness * (chance_level + _complexity(t)) for t in candidates])
    margins = eliminate(coefficients, inverse, noise, hurdles, most)[fixed:]
    strongest = np.argsort(-margins, kind="stable")[: np.count_nonzero(margins > 0)]
    kept, alive = [candidates[at] for at in strongest], fixed + strongest
    return kept, coefficients[alive].T.astype(np.float32), sample.offset + design.fit(coefficients.T)


def _complexity(term: Term) -> float:
    """The further evidence that a term needs, for the choices that went into it."""
    knots = sum({STEP: 8, DROP: 8, RISE: 4, FALL: 4}.get(factor.shape, 0) for factor in term)
    # A longer term takes all but one of its knots from the term that it grew from.
    return 2 + min(knots, 16) + (len(term) > 1) * 4 + len(term) / 10
