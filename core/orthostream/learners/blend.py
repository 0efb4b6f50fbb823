"""The `linear`, `network` and `auto` learners.

`auto` has two members. A ridge fit on found terms is exact for splits and low-order structure. A network
learns the rest, and has the same terms beside it, so that it need not blur a split to learn it.
Rows that neither has seen decide how far each is trusted.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from orthostream.learners.network import Network
from orthostream.learners.passes import Hidden, forward
from orthostream.learners.ridge import fit_ridge
from orthostream.learners.sample import Sample
from orthostream.learners.search import find_terms
from orthostream.learners.sharpening import sharpened
from orthostream.learners.terms import (
    LINE,
    as_array,
    as_products,
    as_terms,
    quadratics,
)
from orthostream.numerics.arrays import Array, widened
from orthostream.storage import stored

_FEWEST_TO_SEARCH, _FEWEST_FOR_NETWORK, _FEWEST_TO_REVISE = 50, 300, 1000
_REVISION_GROWTH = 1.9  # between revisions the network takes up the slack, which is cheaper
_TWO_PASSES_UNTIL, _CONTEST_UNTIL = 100_000, 200_000
_FEWEST_FOR_TWO_NETWORKS = 2000
_DULL = 0.1  # the salience of an input that nothing points to


class _Effort(NamedTuple):
    first_terms: int
    later_terms: int  # at each revision
    most_terms: int
    first_rounds: int


# By `Sample.thorough`. There a missed term biases the estimate, and elsewhere it only adds a little noise.
_EFFORTS = {False: _Effort(40, 8, 56, 6), True: _Effort(64, 16, 96, 10)}


@stored("blend")
@dataclass
class Blend:
    searches: bool
    wants_network: bool
    terms: Array
    ridge: Array  # groups × targets × (intercept, terms, features)
    trust: Array  # per target, the network's share of the prediction
    revised_at: int
    network: Network | None = None
    # Terms can mislead a network, as when the truth is a smooth function of many covariates at once. So for a
    # while one without them trains alongside, and takes over if it does better on rows that neither has seen.
    challenger: Network | None = None

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator, *, searches: bool, network: bool) -> "Blend":
        terms, start = as_array([]), None
        if searches and len(sample.x) and len(sample) >= _FEWEST_TO_SEARCH:
            effort = _EFFORTS[sample.thorough]
            found, start = find_terms(sample, [], effort.first_terms, effort.first_rounds)
            terms = as_array(found + quadratics(found, int(sample.effective_size(start) // 500)))
        ridge = fit_ridge(terms, sample, start)
        blend = cls(searches, network, terms, ridge, np.ones((len(sample.y), 1), np.float32), len(sample))
        blend._start_network(sample, rng)
        return blend

    def predict(self, x: Array) -> Array:
        linear, products, hidden = self._served
        return forward(linear, x, products, hidden)

    @cached_property
    def _served(self) -> tuple[Array, Array, Hidden | None]:
        """Both members' linear parts as one, the terms, and the rest of the network. In use, none changes."""
        if self.network is None or not self.trust.any():
            return self.ridge, as_products(self.terms), None
        linear = self.ridge + self.trust * (self.network.linear - self.ridge)
        return linear, as_products(self.terms), self.network.hidden_path(self.trust)

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Blend":
        blend = replace(self, ridge=widened(self.ridge, 1 + len(self.terms) + len(sample.x)))
        blend.network = self.network and self.network.grown(len(self.terms) + len(sample.x))
        blend.challenger = (
            self.challenger.grown(len(sample.x)) if self.challenger and seen < _CONTEST_UNTIL else None
        )
        if blend.challenger:
            blend._hold_contest(sample)
        total, new_features = seen + len(sample), blend.ridge.shape != self.ridge.shape
        due = new_features or total >= _REVISION_GROWTH * self.revised_at
        if blend.network is None or (self.searches and due and len(sample) >= _FEWEST_TO_REVISE):
            blend._revise(sample, 1.0 if new_features else len(sample) / total)
            blend.revised_at = total
        if blend.network is None:
            blend._start_network(sample, rng)
            return blend
        if sample.clusters is not None:  # a network would in time learn each cluster by heart
            sample, unseen = map(sample.take, sample.split())
            blend._weigh(unseen)
        passes = 2 if total < _TWO_PASSES_UNTIL else 1
        blend.network.train(blend._with_terms(sample), passes, sparing=True)
        if blend.challenger:
            blend.challenger.train(sample, passes, sparing=True)
        return blend

    def _with_terms(self, sample: Sample) -> Sample:
        return replace(sample, products=as_products(self.terms))

    def _ridge_fit(self, sample: Sample) -> Array:
        return sample.offset + sample.own(forward(self.ridge, sample.x, as_products(self.terms)))

    def _start_network(self, sample: Sample, rng: np.random.Generator) -> None:
        if not (self.wants_network and len(sample.x) and len(sample) >= _FEWEST_FOR_NETWORK):
            return
        if (
            sample.clusters is not None
            and sample.effective_size(self._ridge_fit(sample)) < _FEWEST_FOR_NETWORK
        ):
            return  # it would learn the clusters by heart
        # It starts without the terms: it could not unlearn a staircase that stands in for a slope.
        linear = fit_ridge(self.terms[:0], sample) if len(self.terms) else self.ridge
        terms = as_terms(self.terms)
        salience = np.full(len(sample.x), _DULL)
        salience[[factor.feature for term in terms for factor in term]] = 1
        salience = np.r_[
            [1 if [factor.shape for factor in term] == [LINE, LINE] else _DULL for term in terms], salience
        ]
        training, held_out = map(sample.take, sample.split())
        widened_linear = np.insert(linear, [1] * len(terms), 0, axis=2)
        own, unseen = self._with_terms(training), self._with_terms(held_out)
        self.network = Network.start(own, widened_linear, salience, rng).trained(own, unseen)
        if terms and sample.thorough and len(sample) >= _FEWEST_FOR_TWO_NETWORKS:
            self.challenger = Network.start(training, linear, np.ones(len(sample.x)), rng).trained(
                training, held_out
            )
            self._hold_contest(held_out)
        if self.searches:
            self._weigh(unseen)

    def _hold_contest(self, unseen: Sample) -> None:
        assert self.network
        assert self.challenger
        fits = self.network.fit_of(self._with_terms(unseen)), self.challenger.fit_of(unseen)
        held, challenged = (np.log(unseen.loss(fit) + 1e-12).mean() for fit in fits)
        if challenged < held - 1 / len(unseen) ** 0.5 / 10:
            self.network, self.challenger = self.challenger.grown(len(unseen.x), 0, len(self.terms)), None
            self._weigh(unseen)

    def _weigh(self, unseen: Sample) -> None:
        """Set the trust by one Newton step from an even mix, pulled a little towards that mix."""
        assert self.network
        own = self._ridge_fit(unseen)
        gap = self.network.fit_of(self._with_terms(unseen)) - own
        slope, curvature = unseen.working(own + gap / 2)
        noise = np.sum(slope**2, axis=1) / (np.sum(curvature, axis=1) + 1e-30)
        step = np.sum(slope * gap, axis=1) / (np.sum(curvature * gap**2, axis=1) + 4 * noise + 1e-30)
        self.trust = np.clip(0.5 + step, 0, 1).astype(np.float32)[:, None]

    def _revise(self, sample: Sample, pace: float) -> None:
        """On rows that nothing has seen: weigh the members, correct the ridge fit and look for terms it lacks."""
        if self.network is not None:
            self._weigh(sample)
        left = sample.starting_from(self._ridge_fit(sample))
        if self.searches and len(sample.x) and len(sample) >= _FEWEST_TO_SEARCH:
            known = sharpened(as_terms(self.terms), self.ridge[:, :, 1:], sample, left.offset, pace=0.5)
            self.terms = as_array(known)
            left = sample.starting_from(self._ridge_fit(sample))
            effort = _EFFORTS[sample.thorough]
            room = max(effort.most_terms - len(known), 0)
            found, _ = find_terms(left, known, min(effort.later_terms, room), 2)
            found += quadratics(known + found, room - len(found))
            self.terms = as_array(known + found)
            self.ridge = np.insert(self.ridge, [1 + len(known)] * len(found), 0, axis=2)
            self.network = self.network and self.network.grown(
                len(known) + len(sample.x), len(known), len(found)
            )
            pace = 1.0 if found else pace
        self.ridge = self.ridge + pace * fit_ridge(self.terms, left)
