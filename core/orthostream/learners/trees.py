"""The `trees` learner: LightGBM, boosted from a linear fit, gaining a stage at each refit."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from orthostream.learners.blend import Blend
from orthostream.learners.sample import Sample
from orthostream.numerics.arrays import Array, widened
from orthostream.storage import stored

_MOST_TREES = 240  # per target; after that, refits re-estimate the leaves of one stage in turn
_FEWEST_ROWS = 100
_SETTINGS = {
    "learning_rate": 0.15,
    "num_leaves": 15,
    "min_data_in_leaf": 20,
    "lambda_l2": 5.0,
    "max_bin": 1023,  # coarse bins misplace steps, which biases the effect
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


@lru_cache(maxsize=512)
def _booster(text: str) -> Any:
    import lightgbm  # slow to import, and only this learner needs it

    return lightgbm.Booster(model_str=text)


def _inputs(group: Array, x: Array) -> Array:
    """One model serves all groups, with the group as its first input."""
    return np.vstack([group, x], dtype=np.float32).T


def _boost(stages: list[str], inputs: Array) -> Array:
    total = np.zeros(len(inputs), np.float32)
    for booster in map(_booster, stages):
        total += booster.predict(inputs[:, : booster.num_feature()], raw_score=True, num_threads=1)
    return total


@stored("trees")
@dataclass
class Trees:
    linear: Blend
    stages: list[list[str]]  # per target, models in LightGBM's text format
    refits: int = 0

    @classmethod
    def fit(cls, sample: Sample, rng: np.random.Generator) -> "Trees":
        linear = Blend.fit(sample, rng, searches=False, network=False)
        return cls(linear, [[] for _ in sample.y]).continued(sample, 0, rng)

    def predict(self, x: Array) -> Array:
        heads = self.linear.predict(x)
        for group in range(len(heads)):
            inputs = _inputs(np.full(x.shape[1], group), x)
            heads[group] += [_boost(stages, inputs) for stages in self.stages]
        return heads

    def continued(self, sample: Sample, seen: int, rng: np.random.Generator) -> "Trees":
        linear = replace(self.linear, ridge=widened(self.linear.ridge, 1 + len(sample.x)))
        left = sample.starting_from(sample.offset + sample.own(linear.predict(sample.x)))
        stages = [self._improved(target, left) for target in range(len(sample.y))]
        return Trees(linear, stages, self.refits + 1)

    def _improved(self, target: int, sample: Sample) -> list[str]:
        import lightgbm

        sample = sample.knowing(target)
        stages, inputs = list(self.stages[target]), _inputs(sample.group, sample.x)
        if len(sample) < _FEWEST_ROWS:
            return stages
        start = sample.offset[target] + _boost(stages, inputs)
        room = _MOST_TREES - sum(_booster(stage).num_trees() for stage in stages)
        if room <= 0:
            turn = self.refits % len(stages)
            start -= _boost(stages[turn : turn + 1], inputs)
            old = lightgbm.Booster(model_str=stages[turn])
            known = inputs[:, : old.num_feature()]
            new = old.refit(known, sample.y[target], decay_rate=0.8, weight=sample.weight, init_score=start)
            stages[turn] = new.model_to_string()
            return stages
        training, held_out = (
            lightgbm.Dataset(
                inputs[rows], sample.y[target, rows], weight=sample.weight[rows], init_score=start[rows]
            )
            for rows in sample.split()
        )
        booster = lightgbm.train(
            _SETTINGS | {"objective": "binary" if sample.logistic else "regression"},
            training,
            num_boost_round=min(room, 20 if stages else 100),
            valid_sets=[held_out.set_reference(training)],
            callbacks=[lightgbm.early_stopping(8, verbose=False)],
        )
        return [*stages, booster.model_to_string()]
