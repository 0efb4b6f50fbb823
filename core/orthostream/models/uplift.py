"""`uplift`: a flexible effect for each row, and what it would earn to act on it.

The effect model regresses the doubly robust difference φₖ − φ₀ on the modifiers (Kennedy's DR-learner). Each row is
ranked by a model that never saw it, so the means of that difference by rank are free of the winner's curse.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.learners.encoder import Encoder, Features
from orthostream.learners.predictor import Predictor, Regress, learn
from orthostream.learners.sample import Learner
from orthostream.models.arms import ArmModel, while_comparing
from orthostream.models.base import Nuisances, per_block, where_observed
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.storage import stored

EFFECT = "effect"  # the effect model's name among the predictors
TERMS = ["average", *(f"fifth {k}" for k in range(1, 6)), "policy"]
# θ holds the terms, and then the policy's gain over treating everyone and the share that it treats.
FIFTHS, POLICY, OVER_EVERYONE, SHARE_TREATED = slice(1, 6), 6, 7, 8
COEFFICIENTS = 9
_RANKED_ROWS = 5_000
_FEWEST_TARGETED = 30
_QUANTILES = 200
_TESTED_VALUES, _MOST_TESTED = 150_000, 20  # rows × modifiers, and modifiers, in one test of which matter


@stored("effect_model")
@dataclass
class EffectModel:
    inputs: list[int]  # the modifiers' columns
    encoder: Encoder
    predictors: list[Predictor]  # per arm but the control
    quantiles: Array  # of its predictions: outcomes × arms × quantiles
    evidence: Array  # that each modifier matters: sums and their variances, as 2 × modifiers × blocks

    @classmethod
    def learn(
        cls,
        layout: Layout,
        values: Array,
        tasks: list[Regress],
        learner: Learner,
        previous: "EffectModel | None",
        rng: np.random.Generator,
    ) -> "EffectModel":
        """From shuffled rows, and a task for each arm."""
        inputs = layout.effect_inputs
        modifiers = values.take(inputs, axis=1)
        encoder = previous.encoder if previous else Encoder()
        encoder = encoder.extended(modifiers, [layout.columns[at].kind != "number" for at in inputs])
        features = encoder.encode(modifiers)
        predictors = [
            learn(task, features, learner, previous.predictors[arm] if previous else None, rng)
            for arm, task in enumerate(tasks)
        ]
        evidence = (
            previous.evidence if previous else np.zeros((2, len(inputs), len(tasks) * len(tasks[0].targets)))
        )
        model = cls(inputs, encoder, predictors, np.zeros(0), evidence)
        predicted = np.sort(model.at(modifiers[:_RANKED_ROWS]))
        places = (np.arange(_QUANTILES) + 0.5) / _QUANTILES * predicted.shape[-1]
        model.quantiles = predicted[..., places.astype(int)]
        return model

    def at(self, modifiers: Array) -> Array:
        """The effects as outcomes × arms × rows."""
        features = self.encoder.encode(modifiers)
        return np.stack([predictor.predict(features) for predictor in self.predictors], axis=1)

    def predict(self, features: Features) -> Array:
        """Each effect, and the shares of all rows whose effect is lower, and no higher."""
        effects = self.at(features.values.take(features.places, axis=0).take(self.inputs, axis=1))
        ranks = np.empty((2, *effects.shape))
        for block in np.ndindex(effects.shape[:2]):
            ranks[0][block] = self.quantiles[block].searchsorted(effects[block], "left")
            ranks[1][block] = self.quantiles[block].searchsorted(effects[block], "right")
        return np.concatenate([effects[None], ranks / _QUANTILES])

    def test(self, values: Array, tasks: list[Regress]) -> Array:
        """On unseen rows, how much worse it predicts when a modifier is taken from another row: as `evidence`."""
        modifiers = values[: max(_TESTED_VALUES // len(self.inputs), 500)].take(self.inputs, axis=1)
        targets = np.stack([task.targets for task in tasks], axis=1)[..., : len(modifiers)]
        weights = np.array([1 if task.weight is None else task.weight[: len(modifiers)] for task in tasks])
        weights = weights * self.predictors[0].seen  # or the noise of early models would drown the later ones
        effects, evidence = self.at(modifiers), np.zeros_like(self.evidence)
        for column in self._likeliest(modifiers, effects):
            mixed = modifiers.copy()
            mixed[:, column] = np.roll(mixed[:, column], len(mixed) // 2)
            worse = np.nan_to_num((targets - self.at(mixed)) ** 2 - (targets - effects) ** 2) * weights
            evidence[:, column] = np.reshape([worse.sum(axis=-1), (worse**2).sum(axis=-1)], (2, -1))
        return evidence

    def _likeliest(self, modifiers: Array, effects: Array) -> list[int]:
        """Among many modifiers, those that the predictions follow most."""
        features, series = self.encoder.encode(modifiers), effects.reshape(-1, len(modifiers))
        strength = features.correlations(series) + replace(features, matrix=features.matrix**2).correlations(
            series
        )
        return list(dict.fromkeys(self.encoder.sources[np.argsort(-strength)].tolist()))[:_MOST_TESTED]


class Uplift(ArmModel):
    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes) * (self.layout.arms - 1), 1, COEFFICIENTS

    def terms(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[str | None]:
        return [*TERMS]

    def to_effects(self, coordinates: Coordinates) -> Array:
        return np.eye(COEFFICIENTS)[: len(TERMS)]

    def effect_tasks(self, rows: Rows, g: Nuisances) -> list[Regress]:
        """What the effect model learns for each arm. `g` was not trained on these rows."""
        differences = self.differences(rows, g)
        precisions = np.ones((self.layout.arms - 1, len(rows)))
        # Weights that varied among rows with the same modifiers would change what is estimated for them.
        if len(self.layout.effect_inputs) == self.layout.covariates.stop:
            precisions = self.precisions(rows, g)
        weights = while_comparing(rows, precisions if rows.weight is None else precisions * rows.weight)
        return [Regress(differences[:, arm], weight=weight) for arm, weight in enumerate(weights)]

    def lacks_rows(self, theta: Array, count: int) -> Array:
        thin, share = np.zeros(theta.shape, bool), theta[..., SHARE_TREATED]
        thin[..., POLICY], thin[..., OVER_EVERYONE] = np.array([share, 1 - share]) * count < _FEWEST_TARGETED
        return thin

    def unjudged(self, count: int) -> Array:
        """What stands for an effect model's predictions until there is one: all rows tie, and none is treated."""
        shape = 3, len(self.spec.outcomes), self.layout.arms - 1, count
        return np.broadcast_to(np.array([-np.inf, 0, 1])[:, None, None, None], shape)

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        """Each coefficient is a weighted mean."""
        differences = self.differences(rows, g)
        effect, below, up_to = g.get(EFFECT, self.unjudged(len(rows)))
        better = np.array([1 if o.direction == "up" else -1 for o in self.spec.outcomes])[:, None, None]
        treats = np.isfinite(effect) & (better * effect > self.spec.cost)
        gain = better * differences - self.spec.cost
        values = np.repeat(differences[:, :, None], COEFFICIENTS, axis=2)
        values[:, :, POLICY], values[:, :, OVER_EVERYONE] = treats * gain, ~treats * -gain
        values[:, :, SHARE_TREATED] = treats
        weights = np.ones(values.shape)
        weights[:, :, FIFTHS] = _fifths(below, up_to)
        if rows.comparing is not None:
            weights *= rows.comparing[:, None]
        weights = per_block(weights)
        jacobian = np.zeros((*theta.shape, COEFFICIENTS, len(rows)))
        jacobian[:, :, range(COEFFICIENTS), range(COEFFICIENTS)] = weights
        return where_observed(
            Score(weights * (theta[..., None] - per_block(values)), jacobian), rows.observed
        )


def _fifths(below: Array, up_to: Array) -> Array:
    """Each row's part in each fifth. Rows that tie are shared among the fifths that they span."""
    edges = np.linspace(0, 1, 6)[:, None]
    # A rank that falls between two quantiles has no width, and counts as just above the lower.
    low = np.minimum(below, 1 - 1 / _QUANTILES)[:, :, None]
    high = np.maximum(up_to[:, :, None], low + 1 / _QUANTILES)
    return np.diff(np.clip((edges - low) / (high - low), 0, 1).round(9), axis=2)
