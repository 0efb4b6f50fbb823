"""`iv` and `late`: the effect of a treatment, seen through an instrument."""

from collections.abc import Mapping

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.learners.predictor import Regress
from orthostream.models.arms import ArmModel
from orthostream.models.base import EffectName, Model, Nuisances, Tasks, linear_score
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score


class PartiallyLinearInstrument(Model):
    """z, x and b are the instrument, the treatment and the outcome, each less its mean given the covariates."""

    treatment_nuisance = "treatment"
    bias_pairs: Mapping[str, tuple[str, ...]] = {"instrument": ("outcome", "treatment")}

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        instrument = rows.values[None, :, self.layout.instrument]
        return {"outcome": Regress(rows.y), "treatment": Regress(rows.d), "instrument": Regress(instrument)}

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        z = rows.values[:, self.layout.instrument] - g["instrument"]
        return linear_score(z[None], (rows.d - g["treatment"])[None], (rows.y - g["outcome"])[:, None], theta)


class LocalAverageEffect(ArmModel):
    """The instrument is the arm; the effect is its effect on the outcome over its effect on the treatment."""

    def names(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[EffectName]:
        return [EffectName(outcome.name, None, None) for outcome in self.spec.outcomes]

    def targets(self, rows: Rows) -> Array:
        return np.concatenate([rows.y, rows.d])

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        effects = self.differences(rows, g)
        z = np.ones((1, 1, len(rows))) if rows.comparing is None else rows.comparing[None]
        return linear_score(z, effects[-1:], effects[:-1], theta)
