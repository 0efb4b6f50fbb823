"""The `linear`, `network` and `auto` learners: a ridge fit, with found terms or without, plus a network."""

from dataclasses import dataclass, replace

import numpy as np

from orthostream.arrays import Array
from orthostream.nuisance.network import Network, forward
from orthostream.nuisance.ridge import fit_ridge
from orthostream.nuisance.sample import Sample, widened
from orthostream.nuisance.search import find_terms
from orthostream.nuisance.terms import as_array, as_terms, evaluate, sharpened
from orthostream.storage import stored

_FIRST_TERMS, _MOST_TERMS = 40, 56
_FEWEST_TO_SEARCH, _FEWEST_FOR_NETWORK = 50, 300
TUNE = dict(revise=1.6, passes=100_000, pace=0.5)


@stored
@dataclass
class Blend:
    searches: bool
    wants_network: bool
    terms: Array
    coefficients: Array  # groups × targets × (intercept, terms, features)
    network: Network | None = None
    revised_at: int = 0

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator, *, searches: bool, network: bool) -> "Blend":
        terms, start = as_array([]), None
        if searches and len(sample.x) and len(sample) >= _FEWEST_TO_SEARCH:
            found, start = find_terms(sample, [], min(_FIRST_TERMS, len(sample) // 15), rounds=6)
            terms = as_array(found)
        coefficients = fit_ridge(evaluate(terms, sample.x, with_features=True), len(terms), sample, start)
        blend = cls(searches, network, terms, coefficients, revised_at=len(sample))
        if blend._can_start_network(sample):
            blend.network = Network.fit(blend._left_for_network(sample), rng)
        return blend

    def predict(self, x: Array) -> Array:
        linear = self._linear(x)
        return linear if self.network is None else linear + self.network.predict(x)

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Blend":
        coefficients = widened(self.coefficients, 1 + len(self.terms) + len(sample.x))
        blend = replace(
            self, coefficients=coefficients, network=self.network and self.network.continued(sample, 0)
        )
        total = seen + len(sample)
        grown = coefficients.shape != self.coefficients.shape
        # Between revisions the network takes up the slack, which is cheaper.
        if blend.network is None or (
            len(sample) >= 1000 and (grown or total >= TUNE["revise"] * self.revised_at)
        ):
            blend._revise(sample, 1.0 if grown else len(sample) / total)
            blend.revised_at = total
        if blend.network is not None:
            passes = 2 if total < TUNE["passes"] else 1
            blend.network = blend.network.continued(blend._left_for_network(sample), passes)
        elif blend._can_start_network(sample):
            blend.network = Network.fit(blend._left_for_network(sample), rng)
        return blend

    def _can_start_network(self, sample: Sample) -> bool:
        return self.wants_network and len(sample.x) > 0 and len(sample) >= _FEWEST_FOR_NETWORK

    def _linear(self, x: Array) -> Array:
        groups, targets, width = self.coefficients.shape
        design = evaluate(self.terms, x, with_features=True) if len(self.terms) else x
        return forward([self.coefficients.reshape(-1, width)], design).reshape(groups, targets, -1)

    def _left_for_network(self, sample: Sample) -> Sample:
        return sample.starting_from(sample.offset + sample.own(self._linear(sample.x)))

    def _revise(self, sample: Sample, pace: float) -> None:
        """Correct the ridge fit on rows that nothing has seen, and look there for terms that it lacks."""
        left = sample.starting_from(sample.offset + sample.own(self.predict(sample.x)))
        if self.searches and len(sample.x) and len(sample) >= _FEWEST_TO_SEARCH:
            count = len(self.terms)
            before = sample.own(self._linear(sample.x))
            known = sharpened(
                as_terms(self.terms), self.coefficients[:, :, 1:], sample, left.offset, TUNE["pace"]
            )
            self.terms = as_array(known)
            left.offset += sample.own(self._linear(sample.x)) - before
            found, _ = find_terms(left, known, min(8, _MOST_TERMS - count), rounds=2)
            self.terms = as_array(known + found)
            self.coefficients = np.insert(self.coefficients, [1 + count] * len(found), 0, axis=2)
            pace = 1.0 if found else pace
        design = evaluate(self.terms, sample.x, with_features=True)
        self.coefficients = self.coefficients + pace * fit_ridge(design, len(self.terms), left)
