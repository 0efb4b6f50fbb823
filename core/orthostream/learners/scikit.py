"""Any scikit-learn estimator as a learner. It lives in memory only, since saving it would need pickle."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthostream.errors import SpecError
from orthostream.learners.blend import Blend
from orthostream.learners.sample import Sample
from orthostream.numerics.arrays import Array

_MEMBERS = 4  # an estimator without partial_fit is averaged over this many of the latest refits
_FEWEST_ROWS = 20


@dataclass
class Scikit:
    estimators: list[Any]  # a regressor, a classifier, or one of each
    constants: Blend  # for heads with too few rows to fit
    heads: dict[tuple[int, int], list[Any]]
    logistic: bool

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator, estimators: list[Any]) -> "Scikit":
        bare = Sample(
            sample.x[:0], sample.y, sample.weight, sample.offset, sample.group, sample.groups, sample.logistic
        )
        constants = Blend.fit(bare, rng, searches=False, network=False)
        return cls(estimators, constants, {}, sample.logistic).continued(sample, 0, rng)

    def predict(self, x: Array) -> Array:
        out = self.constants.predict(x[:0])
        for head, members in self.heads.items():
            mean = np.mean([_predict(member, x) for member in members], axis=0)
            if self.logistic:
                mean = np.clip(mean, 1e-4, 1 - 1e-4)
                mean = np.log(mean / (1 - mean))
            out[head] = mean
        return out

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Scikit":
        heads = dict(self.heads)
        for group in range(sample.groups):
            in_group = sample.take(np.flatnonzero(sample.group == group))
            for target in range(len(sample.y)):
                own = in_group.knowing(target)
                y = own.y[target] if sample.logistic else own.y[target] - own.offset[target]
                if len(own) >= _FEWEST_ROWS and len(own.x) and y.min() < y.max():
                    heads[group, target] = self._improved(heads.get((group, target), []), own, y, rng)
        return Scikit(self.estimators, self.constants, heads, self.logistic)

    def _improved(self, members: list[Any], sample: Sample, y: Array, rng: np.random.Generator) -> list[Any]:
        from sklearn.base import clone, is_classifier
        from sklearn.utils.validation import has_fit_parameter

        suited = [e for e in self.estimators if is_classifier(e) == sample.logistic]
        if not suited and not sample.logistic:
            raise SpecError("learner: a classifier cannot learn a mean; pass [regressor, classifier]")
        template = (suited or self.estimators)[0]
        weights = {} if np.all(sample.weight == 1) else {"sample_weight": sample.weight}
        if weights and not has_fit_parameter(template, "sample_weight"):
            raise SpecError("learner: this model needs an estimator whose fit takes sample_weight")
        if members and hasattr(template, "partial_fit") and members[-1].n_features_in_ == len(sample.x):
            return [deepcopy(members[-1]).partial_fit(sample.x.T, y, **weights)]
        member = clone(template)
        unseeded = [k for k, v in member.get_params().items() if k.endswith("random_state") and v is None]
        member.set_params(**dict.fromkeys(unseeded, int(rng.integers(2**31))))
        return [*members, member.fit(sample.x.T, y, **weights)][-_MEMBERS:]


def _predict(member: Any, x: Array) -> Array:
    inputs = x[: getattr(member, "n_features_in_", len(x))].T
    return member.predict_proba(inputs)[:, 1] if hasattr(member, "predict_proba") else member.predict(inputs)
