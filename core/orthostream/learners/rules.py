"""Rules: terms that are products of several steps, as a decision tree's leaves or a business's conditions are.

They grow a step at a time. The steps of the terms so far mark out regions, and each region is searched for the
range of a feature in which the residual differs most from the rest.
"""

import numpy as np

from orthostream.learners.axes import bins_of
from orthostream.learners.terms import DROP, LINE, STEP, Factor, Term, as_array, evaluate
from orthostream.numerics.arrays import Array, kernel

_BINS = 64
_DEEPEST = 4
_MOST_REGIONS, _MOST_FEATURES, _MOST_PROPOSALS = 48, 32, 12
_PROMISING = 14.0  # the squared t statistic at which a proposal is worth an exact look


@kernel()
def _best_ranges(regions: Array, bins: Array, residual: Array, weight: Array) -> Array:
    """Per region: the greatest gain, its feature, and the first bin of its range and the first after it.

    `bins` are rows × features. A range reaches an end, or is a power of two wide.
    """
    best, rows = np.zeros((len(regions), 4)), np.empty(len(residual) + 1, np.uint32)
    sums = np.empty((bins.shape[1], _BINS + 1, 2), np.float32)
    for at, region in enumerate(regions):
        count = 0
        for row in range(len(region)):
            rows[count] = row
            count += region[row] > 0
        sums[:] = 0
        for row in rows[:count]:
            own, mass = residual[row], weight[row]
            for feature in range(len(sums)):
                place = bins[row, feature] + np.uint8(1)
                sums[feature, place, 0] += own
                sums[feature, place, 1] += mass
        for feature, below in enumerate(sums):
            for end in range(1, _BINS + 1):
                below[end, 0] += below[end - 1, 0]
                below[end, 1] += below[end - 1, 1]
            total, whole = below[_BINS, 0], below[_BINS, 1] + 1e-9
            for width in (_BINS, 1, 2, 4, 8, 16):
                cost = 0.0 if width == _BINS else 5.0  # of choosing a second knot
                for start in range(1, _BINS):
                    end = min(start + width, _BINS)
                    inside, mass = below[end, 0] - below[start, 0], below[end, 1] - below[start, 1]
                    gain = (inside - total * mass / whole) ** 2 / (mass * (1 - mass / whole) + 2) - cost
                    if gain > best[at, 0]:
                        best[at, 0], best[at, 1], best[at, 2], best[at, 3] = gain, feature, start, end
    return best


class RuleProposer:
    def __init__(self, x: Array, ordered: Array) -> None:
        """`ordered` is a sorted sample of each feature."""
        self._x = x
        self._edges = ordered.take(np.arange(1, _BINS) * ordered.shape[1] // _BINS, axis=1)
        self._lowest = ordered[:, 0]
        self._two_valued = ((ordered == ordered[:, :1]) | (ordered == ordered[:, -1:])).all(axis=1)
        self._bins: dict[int, Array] = {}

    def propose(self, residual: Array, weight: Array, terms: list[Term]) -> list[Term]:
        """`residual` is weighted, and `weight` is proportional to its variance."""
        used = [factor.feature for term in terms for factor in term]
        stepped = [factor.feature for term in terms for factor in term if factor.split]
        others = np.argsort(
            self._two_valued, kind="stable"
        ).tolist()  # numbers before the levels of categories
        features = list(dict.fromkeys([*stepped, *used, *others]))[:_MOST_FEATURES]
        for feature in set(features) - self._bins.keys():
            self._bins[feature] = bins_of(self._x[feature], self._edges[feature]).astype(np.uint8)
        regions = self._regions(terms)
        best = _best_ranges(
            evaluate(as_array(regions), self._x),
            np.stack([self._bins[feature] for feature in features], axis=1),
            (residual / (np.sqrt(np.mean(residual**2)) + 1e-30)).astype(np.float32),
            (weight / (weight.mean() + 1e-30)).astype(np.float32),
        )
        steps = list(dict.fromkeys(factor.split for term in terms for factor in term if factor.split))
        proposals = []
        for at in np.argsort(-best[:, 0], kind="stable")[:_MOST_PROPOSALS]:
            gain, place, *ends = best[at]
            if gain > _PROMISING:
                feature, region = features[int(place)], regions[at]
                cuts = [self._step(feature, int(end) - 1, steps) for end in ends if end < _BINS]
                if len(set(cuts)) < len(cuts):
                    cuts = [self._step(feature, int(end) - 1, []) for end in ends]
                proposals += [region, *(_joined(region, cut) for cut in cuts)]
                proposals += [_joined(region, cuts[0].opposite)] * (len(cuts) == 1)
        return [term for term in proposals if term]

    def _regions(self, terms: list[Term]) -> list[Term]:
        """Everything, then where each term's steps hold, with any one of them dropped or reversed."""
        regions: list[Term] = [()]
        for term in terms:
            steps = tuple(sorted(step for factor in term if (step := self._as_step(factor))))
            regions.append(steps)
            for at, step in enumerate(steps):
                others = steps[:at] + steps[at + 1 :]
                regions += [others, tuple(sorted((*others, step.opposite)))]
        return [region for region in dict.fromkeys(regions) if len(region) < _DEEPEST][:_MOST_REGIONS]

    def _as_step(self, factor: Factor) -> Factor | None:
        if factor.shape == LINE and self._two_valued[factor.feature]:
            return Factor(factor.feature, STEP, float(self._lowest[factor.feature]))
        return factor if factor.shape in (STEP, DROP) else None

    def _step(self, feature: int, edge: int, known: list[Factor]) -> Factor:
        """A step that is already placed in a neighbouring bin is the same step."""
        low, knot, high = self._edges[feature, [max(edge - 1, 0), edge, min(edge + 1, _BINS - 2)]]
        near = [
            step
            for step in known
            if step.feature == feature and (low < step.knot < high or step.knot == knot)
        ]
        return near[0] if near else Factor(feature, STEP, float(knot))


def _joined(region: Term, step: Factor) -> Term:
    """Of two steps that face the same way on one feature, only the narrower is needed."""
    alike = [factor for factor in (*region, step) if factor[:2] == step[:2]]
    narrower = max(alike) if step.shape == STEP else min(alike)
    return tuple(sorted([*(factor for factor in region if factor not in alike), narrower]))
