"""What the models that compare arms share: an outcome model per arm, propensities and the doubly robust score."""

from collections.abc import Callable, Mapping

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Predictor, Regress
from orthostream.learners.sample import sigmoid
from orthostream.models.base import EffectName, Model, Nuisances, Predicts, Tasks
from orthostream.numerics.arrays import Array

UNBOUNDED = "unbounded propensity"


class ArmModel(Model):
    bias_pairs: Mapping[str, tuple[str, ...]] = {"propensity": ("outcome",)}
    pools_arms = True

    def names(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[EffectName]:
        arms = (self.spec.arms or [])[1:]
        terms = self.terms(coordinates, labels)
        return [EffectName(o.name, arm, term) for o in self.spec.outcomes for arm in arms for term in terms]

    def terms(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[str | None]:
        return [None]

    def by_block(self, per_comparison: Array, combine: Callable[..., Array]) -> Array:
        return per_comparison[:, self.layout.outcome_columns[:, 0]].T.reshape(-1, 1, 1)

    def targets(self, rows: Rows) -> Array:
        return rows.y

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        tasks: Tasks = {"outcome": Regress(self.targets(rows), by=rows.arm, groups=self.layout.arms)}
        if not self.spec.randomised:
            tasks["propensity"] = Regress(
                rows.in_arm[1:] if self.layout.arms == 2 else rows.in_arm, logistic=True
            )
            # A rare arm has small propensities everywhere, so its floor is lower.
            tasks["floor"] = np.minimum(0.01, 0.05 * (rows.in_arm.sum(axis=1) + 1) / (len(rows) + 1))
        return tasks

    def predict(self, predictors: Mapping[str, Predicts], rows: Rows, features: Features) -> Nuisances:
        g, propensity = super().predict(predictors, rows, features), predictors.get("propensity")
        if isinstance(propensity, Predictor) and propensity.bounds is not None:
            # Bounds steady the weights, but overlap must be judged without them.
            g[UNBOUNDED] = g["propensity"]
            g["propensity"] = np.clip(g[UNBOUNDED], *sigmoid(propensity.bounds))
        return g

    def propensities(self, g: Nuisances, name: str = "propensity") -> Array:
        """Each arm's learned probability, before the floor, as arms × rows."""
        learned = g[name]
        return np.concatenate([1 - learned, learned]) if len(learned) == 1 else learned / learned.sum(axis=0)

    def weights(self, rows: Rows, g: Nuisances) -> Array:
        """1[d = k] / eₖ."""
        if rows.probability is not None:
            return rows.in_arm / rows.probability
        return rows.in_arm / np.maximum(self.propensities(g), g["floor"])

    def balancing_weights(self, rows: Rows, g: Nuisances) -> Array:
        """Those under which each arm should resemble the population that the effect is about."""
        return self.weights(rows, g)

    def pseudo_outcomes(self, rows: Rows, g: Nuisances) -> Array:
        """φₖ = mₖ + 1[d = k]·(y − mₖ)/eₖ, as targets × arms × rows."""
        means = g["outcome"].swapaxes(0, 1)
        phi = self.targets(rows)[:, None] - means
        phi *= self.weights(rows, g)
        phi += means
        return phi

    def precisions(self, rows: Rows, g: Nuisances) -> Array:
        """Weights that even out the noise which learned propensities put into `differences`."""
        if self.spec.randomised:
            return np.ones((self.layout.arms - 1, len(rows)))
        chances = np.maximum(self.propensities(g), g["floor"])
        return 1 / (1 / chances[1:] + 1 / chances[0])

    def differences(self, rows: Rows, g: Nuisances) -> Array:
        """φₖ − φ₀, whose mean given the covariates is the arm's effect, as targets × arms but the control × rows."""
        phi = self.pseudo_outcomes(rows, g)
        return phi[:, 1:] - phi[:, :1]


def while_comparing(rows: Rows, array: Array) -> Array:
    """`array`, arms × … × rows, with zeros where the arm's comparison had stopped."""
    if rows.comparing is None:
        return array
    return array * rows.comparing.reshape(-1, *[1] * (array.ndim - 2), len(rows))
