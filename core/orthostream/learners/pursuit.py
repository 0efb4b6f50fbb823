"""Projection pursuit (Friedman and Stuetzle, 1981): weighted sums along which a target bends or jumps.

A score that must pass a bar, a ratio of two amounts and points for several conditions are such indexes. Rules and
small networks only blur them. Once an index is a feature, a single step or a few kinks fit it.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

from orthostream.learners.links import BrokenLine, LinkFitter
from orthostream.learners.sample import Sample, columns_of
from orthostream.learners.search import strongest_pairs
from orthostream.learners.terms import LINE, Factor, Term, as_array, evaluate
from orthostream.numerics.arrays import Array
from orthostream.numerics.scaling import standardised

_LINES, _STEPS, _PRODUCTS = range(3)  # the kinds of coordinate
_MOST_LINES, _MOST_STEPS, _MOST_PRODUCTS, _MOST_PAIRS = 24, 12, 3, 6
_MOST_TRIPLED = 40
_ROUGH_ROWS, _ROUGH_TURNS, _ROUGH_PRICE = 6_000, 3, 4.0
_FOLLOWED = 4  # of the starting directions
_PROMISING = 25.0  # the χ² at which a direction is worth polishing
_LEAST_BIAS = 0.3  # in standard errors, that an index must be able to cause. A χ² of k can cause k/√n
_REACHES, _FEWEST_NEAR = (0.8, 0.6, 0.5, 0.4), 300  # the former in the index's standard deviations
_WIDEST_RESIDUAL = 5.0  # standard deviations


class Index(NamedTuple):
    terms: list[Term]
    weights: Array
    ramps: Array  # the pieces of its link, on the sample's rows


class Offer(NamedTuple):
    """What an index may be made of."""

    usable: Array  # a mask of the features
    ranked: dict[int, int]  # a skewed feature → the feature of its ranks, which is like its logarithm


class _Coordinates:
    """What an index may add up: the likeliest features, or the steps that a fit uses, or a product and its factors."""

    def __init__(self, x: Array, residual: Array, terms: list[Term], offer: Offer) -> None:
        usable = offer.usable
        terms = [term for term in terms if all(usable[factor.feature] for factor in term)]
        allowed = np.flatnonzero(usable)
        pairs = allowed[strongest_pairs(x[allowed], residual, min(3, len(allowed) - 1))].tolist()
        noisy = allowed[_by_noise(x[allowed, :_ROUGH_ROWS], residual[:_ROUGH_ROWS])].tolist()
        used = [factor.feature for term in sorted(terms, key=lambda term: len(term) == 1) for factor in term]
        likely = [*dict.fromkeys([*np.ravel(pairs).tolist(), *noisy[:3], *used, *noisy])]
        triples = _strong_triples(x, residual, likely[:_MOST_TRIPLED])
        likely = [factor.feature for term in triples for factor in term] + likely
        other_form = offer.ranked | {ranks: raw for raw, ranks in offer.ranked.items()}
        lines = [*dict.fromkeys(each for f in likely for each in (f, other_form.get(f, f)))][:_MOST_LINES]
        forms = [[*map(lines.index, both)] for both in offer.ranked.items() if {*both} <= {*lines}]
        self._forms = np.array(forms, int).reshape(-1, 2).T
        steps = [*dict.fromkeys(f.split for term in terms for f in term if f.split)][:_MOST_STEPS]
        products = [t for t in terms if len({f.feature for f in t if f.shape == LINE}) == len(t) > 1]
        products = products[:_MOST_PRODUCTS] + triples
        self.terms: list[Term] = [*((Factor(f, LINE),) for f in lines), *((s,) for s in steps), *products]
        self.kinds = np.repeat([_LINES, _STEPS, _PRODUCTS], [len(lines), len(steps), len(products)])
        raw = evaluate(as_array(self.terms), x)
        self.values, self.scales = standardised(raw), raw.std(axis=1) + 1e-30
        pairs += [sorted(factor.feature for factor in term) for term in terms if len(term) == 2]
        places = [(lines.index(a), lines.index(b)) for a, b in pairs if a != b and {a, b} <= {*lines}]
        self._pairs = [*dict.fromkeys(places)][:_MOST_PAIRS]

    def mates(self) -> Array:
        """Given the choice, a search would patch a poor index with coordinates of other kinds, and stay there."""
        mates = self.kinds[:, None] == self.kinds
        for at in np.flatnonzero(self.kinds == _PRODUCTS):
            mates[at] = mates[:, at] = [set(term) <= set(self.terms[at]) for term in self.terms]
        mates[tuple(self._forms)] = mates[tuple(self._forms[::-1])] = False
        return mates

    def restarts(self, weights: Array) -> list[Array]:
        """Simpler directions nearby: without the small weights, and with every skewed feature in one form."""
        found = [_main_part(weights, 0.4)]
        for kept, dropped in (self._forms, self._forms[::-1]):
            found.append(weights.copy())
            found[-1][kept], found[-1][dropped] = weights[kept] + weights[dropped], 0
        return [each for each in found if np.any(each != weights)]

    def starts(self, target: Array, curved: Array) -> list[Array]:
        """Directions to try first: sums and differences of pairs, each product, and some that regressions give.

        Those are the slopes of `target`, and the principal Hessian directions (Li, 1992) of `curved`.
        """
        unit = np.eye(len(self.terms))
        starts = [unit[a] + sign * unit[b] for a, b in self._pairs for sign in (1, -1)]
        starts += list(unit[self.kinds == _PRODUCTS])
        for chosen in (self.kinds == _LINES, self.kinds == _STEPS):
            if chosen.sum() < 2:
                continue
            own = np.clip(self.values[chosen, : len(curved)], -3, 3)
            sizes, directions = np.linalg.eigh((own @ own.T).astype(float) / len(curved))
            whitening = directions / np.sqrt(sizes + 0.1) @ directions.T
            hessian = whitening @ ((own * curved) @ own.T) @ whitening
            np.fill_diagonal(hessian, 0)
            slopes, involved = whitening @ whitening @ (own @ target), np.linalg.norm(hessian, axis=0)
            bends = whitening @ np.linalg.eigh(hessian)[1][:, [0, -1]]
            found = *bends.T, slopes, slopes * (involved > np.median(involved))
            starts += [_main_part(each, 0.2) @ unit[chosen] for each in found if each.any()]
        return starts


def _main_part(weights: Array, share: float) -> Array:
    return np.where(np.abs(weights) > share * np.abs(weights).max(), weights, 0)


def _by_noise(x: Array, residual: Array) -> Array:
    """The features, led by those that the residual's size follows. It does so in any interaction that a fit lacks."""
    x, size = standardised(np.clip(x, -3, 3)), np.abs(residual) - np.abs(residual).mean()
    return np.argsort(-np.maximum(np.abs(standardised(np.abs(x)) @ size), np.abs(x @ size)), kind="stable")


def _strong_triples(x: Array, residual: Array, features: list[int]) -> list[Term]:
    """The product of three that the residual follows most, unless chance could explain that."""
    if len(features) < 3:
        return []
    own = np.clip(standardised(np.tanh(x[features] / 1.5)), -2, 2)
    sums = np.concatenate(
        [
            ((own[at] * residual * own[at + 1 :]) @ own[at + 1 :].T)[np.triu_indices(len(own) - at - 1, 1)]
            for at in range(len(own) - 2)
        ]
    )
    best = [*combinations(features, 3)][np.abs(sums).argmax()]
    return [tuple(Factor(f, LINE) for f in best)] * bool(np.max(sums**2) > 22 * (residual @ residual))


def find_index(
    sample: Sample, terms: list[Term], coefficients: Array, offer: Offer, found: list[Index]
) -> Index | None:
    """One that explains more than chance of the `sample`'s one target, beyond the indexes already `found`.

    That target is the residual of a fit with these terms and coefficients.
    """
    x, root = sample.x, np.sqrt(sample.weight / sample.weight.mean())
    noise = np.sqrt(np.mean((sample.y[0] * root) ** 2)) + 1e-30
    limit = _WIDEST_RESIDUAL / np.maximum(root, 1e-6)
    residual = np.clip(sample.y[0] / noise, -limit, limit)
    coordinates = _Coordinates(x, residual * root**2, terms, offer)
    z, mates, values = coordinates.values, coordinates.mates(), evaluate(as_array(terms), x)
    joint, heights = np.array([len(term) > 1 for term in terms], bool), coefficients / noise
    earlier = [index.ramps for index in found]
    additive = np.vstack([z[coordinates.kinds != _PRODUCTS], standardised(values[~joint]), *earlier])
    exact = LinkFitter(z, mates, np.vstack([additive, standardised(values[joint])]), residual, root)

    # The fit's interactions may have blurred the index. With them put back it shows from further away.
    some = slice(_ROUGH_ROWS)
    blurred = residual + heights[joint] @ values[joint]
    rough = LinkFitter(columns_of(z, some), mates, additive[:, some], blurred[some], root[some])
    starts = coordinates.starts(((residual + heights @ values) * root**2)[some], rough.left * root[some])
    price = 2 * np.log(len(x) + len(z)) + 2
    link = max(_followed(starts, rough, exact), key=lambda link: link.worth(price / 2))
    if link.gain < _PROMISING:
        return None
    link = exact.polished(link, price)
    if link.worth(price) > 0:
        again = [exact.polished(exact.along(start), price) for start in coordinates.restarts(link.weights)]
        link = max([link, *again], key=lambda link: link.worth(price))

    worth = link._replace(gain=_evidence(link, exact, sample, noise, residual)).worth(price)
    if worth < _LEAST_BIAS * len(sample) ** 0.5:
        return None
    # Near its jump the index may drop coordinates, and take back only those of the same kind.
    kin = mates & (coordinates.kinds[:, None] == coordinates.kinds) & (link.weights != 0)

    def on_rows(rows: Array) -> LinkFitter:
        return LinkFitter(columns_of(z, rows), kin, additive[:, rows], blurred[rows], root[rows])

    for weights in (_along_jump(link, z, on_rows, price), link.weights):
        used = np.flatnonzero(weights)
        chosen = [coordinates.terms[at] for at in used]
        if len({f.feature for term in chosen for f in term}) > 1:
            return Index(chosen, weights[used] / coordinates.scales[used], exact.ramps(link))
    return None


def _along_jump(link: BrokenLine, z: Array, on_rows: Callable[[Array], LinkFitter], price: float) -> Array:
    """The link's weights, or those that fit the rows near its jump clearly better.

    A jump may hold along only part of its line, as at a corner. Least squares on all rows then bends the line.
    """
    simpler = link._replace(weights=_main_part(link.weights, 0.4))
    tried = [link, simpler] if np.any(simpler.weights != link.weights) else [link]
    for reach in _REACHES:
        best = max(tried, key=lambda each: each.worth(price))
        near = np.flatnonzero(np.abs(best.weights.astype(np.float32) @ z - best.jump) < reach)
        if len(near) < _FEWEST_NEAR:
            return link.weights
        fitter, knots = on_rows(near), reach * np.array([-0.5, -0.15, 0.15, 0.5])
        tried = [fitter.polished(fitter.fitted(each.weights, each.jump + knots), price) for each in tried]
    best = max(tried, key=lambda each: each.worth(price))
    return best.weights if best.gain > fitter.fitted(link.weights, link.knots).gain + price else link.weights


def _evidence(link: BrokenLine, fitter: LinkFitter, sample: Sample, noise: float, residual: Array) -> float:
    """The link's χ², with noise measured where it acts, and in full, or a few wild rows would earn an index."""
    fit = fitter.beyond_given(link.rises.astype(np.float32) @ fitter.ramps(link))
    left = fitter.beyond_given(sample.y[0] / noise)
    evidence = (fit @ left) ** 2 / (fit**2 @ (left - fit) ** 2 + 1e-30)
    if sample.clusters is not None:
        evidence /= sample.design_effects(fit[None], residual[None])[0]
    return min(link.gain, evidence)


def _followed(starts: list[Array], rough: LinkFitter, exact: LinkFitter) -> list[BrokenLine]:
    """The best starts by either fitter, before and after a few turns by the rough one."""
    links = [rough.along(start) for start in starts]
    checked = [exact.fitted(link.weights, link.knots) for link in links]
    by_rough, by_exact = (
        np.argsort([-link.worth(_ROUGH_PRICE) for link in each]) for each in (links, checked)
    )
    ends = []
    for at in [*dict.fromkeys([*by_rough[: _FOLLOWED // 2], *by_exact])][:_FOLLOWED]:
        link = links[at]
        for _ in range(_ROUGH_TURNS):
            turned = rough.along(rough.turned(link, _ROUGH_PRICE))
            if turned.worth(_ROUGH_PRICE) < link.worth(_ROUGH_PRICE) + 1:
                break
            link = turned
        ends += [checked[at], exact.fitted(link.weights, link.knots)]
    return ends
