"""`cate` and `relative_risk`: effects that vary linearly with modifiers v."""

from collections.abc import Iterator, Mapping

import numpy as np

from orthostream.data.observations import Coordinates, Rows
from orthostream.learners.sample import sigmoid
from orthostream.models.arms import ArmModel, while_comparing
from orthostream.models.base import Findings, Nuisances, index, linear_score, per_block, where_observed
from orthostream.models.misfit import misfit_findings, strongest_misfit
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.result import Problem


class ModifiedEffect(ArmModel):
    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        coefficients = 1 + len(self.layout.numeric_modifiers) + len(coordinates.contrasts)
        return len(self.spec.outcomes) * (self.layout.arms - 1), 1, coefficients

    def terms(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[str | None]:
        columns = self.layout.columns
        names = ["intercept", *(columns[column].name for column in self.layout.numeric_modifiers)]
        names += [f"{columns[column].name}={labels[code]}" for column, code in coordinates.contrasts]
        return [names[position] for position in self._in_spec_order(coordinates)]

    def to_effects(self, coordinates: Coordinates) -> Array:
        centre, scale = coordinates.modifiers
        matrix = np.eye(self.shape(coordinates)[2])
        numeric = np.arange(1, 1 + len(scale))
        matrix[numeric, numeric] = 1 / scale
        matrix[0, numeric] = -centre / scale
        return matrix[self._in_spec_order(coordinates)]

    def _in_spec_order(self, coordinates: Coordinates) -> list[int]:
        columns = [*self.layout.numeric_modifiers, *(column for column, _ in coordinates.contrasts)]
        places = [-1, *map(self.layout.modifiers.index, columns)]
        return sorted(range(len(places)), key=places.__getitem__)


class ConditionalEffect(ModifiedEffect):
    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        if self.spec.loss == "r":
            return r_score(self, rows, g, theta)
        v = rows.v[None]
        return linear_score(while_comparing(rows, v), v, self.differences(rows, g), theta)

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        differences = self.differences(rows, g)
        weights = np.broadcast_to(while_comparing(rows, self.precisions(rows, g)), differences.shape)
        return misfit_findings(rows, differences.reshape(-1, len(rows)), weights.reshape(-1, len(rows)))

    def problems(self, findings: Findings) -> Iterator[Problem]:
        if misfit := strongest_misfit(findings):
            pattern, (outcome, arm) = misfit[0], divmod(misfit[1], self.layout.arms - 1)
            label, name = (self.spec.arms or [])[1 + arm], self.spec.outcomes[outcome].name
            seen = f"The effect of arm {label!r} on {name!r} {pattern}"
            mend = (
                "The terms are only its best linear summary, and predictions will be off. Use model 'uplift'."
            )
            yield Problem("nonlinear_effect", f"{seen}. {mend}")


def r_score(model: ArmModel, rows: Rows, g: Nuisances, theta: Array) -> Score:
    """The R-loss on the rows of one arm and the control, whose propensity within the pair is `share`."""
    if model.spec.randomised:  # inverse weights make any known split an even one
        weights = model.weights(rows, g)
        in_pair, share = weights[1:] + weights[0], np.full((1, 1), 0.5)
    else:
        chances = model.propensities(g)
        in_pair, share = rows.in_arm[1:] | rows.in_arm[0], chances[1:] / (chances[1:] + chances[0])
    means = g["outcome"].swapaxes(0, 1)
    residual = rows.y[:, None] - means[:, :1] - share * (means[:, 1:] - means[:, :1])
    x = (rows.in_arm[1:] - share)[:, None] * rows.v
    return linear_score(while_comparing(rows, in_pair[:, None] * x), x, residual, theta)


class RelativeRisk(ModifiedEffect):
    """S = v·((φ₁ + φ₀)·σ(⟨θ, v⟩) − φ₁), whose root makes ⟨θ, v⟩ the log risk ratio."""

    linear = False
    bound = 6.0

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        phi = self.pseudo_outcomes(rows, g)
        both = phi[:, 1:] + phi[:, :1]
        share = sigmoid(index(rows.v[None], theta, both.shape))
        z = while_comparing(rows, rows.v[None])
        gradient = z * (both * share - phi[:, 1:])[:, :, None]
        jacobian = z[:, :, None] * rows.v * (both * share * (1 - share))[:, :, None, None]
        return where_observed(Score(per_block(gradient), per_block(jacobian)), rows.observed)
