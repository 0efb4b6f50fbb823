"""What a model is: the nuisances that it needs, and a score with its derivative."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.learners.encoder import Features
from orthostream.learners.predictor import Regress
from orthostream.numerics.arrays import Array
from orthostream.optim.score import Score
from orthostream.result import Problem

Nuisances = dict[str, Array]  # predictions by name; the last axis counts rows
Tasks = dict[str, Regress | Array]  # an array is a nuisance that is the same for every row

Findings = dict[str, Array]  # sums over held-out rows, which add up from one refit to the next


class Predicts(Protocol):
    def predict(self, features: Features) -> Array: ...


class EffectName(NamedTuple):
    outcome: str
    arm: str | None
    term: str | None


class Model:
    linear = True  # in θ
    bound = np.inf  # on coefficients that are standardised and on a log scale
    # A nuisance that depends on θ or on another nuisance is found in rounds: first some with the
    # linear learner, which is quick, and then some with the spec's.
    quick_rounds = 0
    rounds = 1
    builds_up = False  # each round keeps the regressions of the last, and adds those that need them
    takes_nuisances = True  # a user's fitted functions of the covariates may stand in for its own
    pools_arms = False  # every row adds to the Jacobian, whatever its arm
    treatment_nuisance: str | None = None  # the one that is the numeric treatments' mean, for diagnostics
    # A score's bias is a product of errors: in a nuisance of the assignment, and in those listed for it here.
    bias_pairs: Mapping[str, tuple[str, ...]] = {"treatment": ("outcome",)}
    headline = False  # its effects get a recent window and, in an experiment, a verdict
    compares_means = False  # a block is a control's mean and an arm's, rather than effects

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.spec = layout.spec

    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        """θ's blocks, equations and coefficients. By default: a block per outcome, a coefficient per treatment."""
        return len(self.spec.outcomes), 1, coordinates.treatments.shape[1]

    def names(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[EffectName]:
        if self.spec.arm_column == self.spec.treatments[0] and self.spec.arms:
            terms = [(arm, self.spec.treatments[0]) for arm in self.spec.arms[1:]]
            return [EffectName(o.name, *term) for o in self.spec.outcomes for term in terms]
        return [EffectName(o.name, None, term) for o in self.spec.outcomes for term in self.spec.treatments]

    def to_effects(self, coordinates: Coordinates) -> Array:
        """The matrix that takes a block's coefficients to its effects, in the user's units."""
        return np.eye(self.shape(coordinates)[2])

    def by_block(self, per_comparison: Array, combine: Callable[..., Array]) -> Array:
        """Comparisons × outcome columns as blocks × 1 × 1. By default a block makes all the comparisons."""
        return combine(per_comparison, axis=0)[self.layout.outcome_columns[:, 0], None, None]

    def start(self, rows: Rows) -> Array:
        """The θ that the first round starts from."""
        return np.zeros(self.shape(rows.coordinates))

    def tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        """What to learn from `rows`, given the previous round's nuisances, if any, and θ."""
        raise NotImplementedError

    def predict(self, predictors: Mapping[str, Predicts], rows: Rows, features: Features) -> Nuisances:
        return {name: predictor.predict(features) for name, predictor in predictors.items()}

    def score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        raise NotImplementedError

    def weighted_tasks(self, rows: Rows, g: Nuisances | None, theta: Array) -> Tasks:
        """`tasks` for the population that the sampling weights describe."""
        tasks = self.tasks(rows, g, theta)
        for name, task in tasks.items():
            if isinstance(task, Regress) and rows.weight is not None:
                tasks[name] = replace(task, weight=rows.weight * (1 if task.weight is None else task.weight))
        return tasks

    def weighted_score(self, rows: Rows, g: Nuisances, theta: Array) -> Score:
        return weighted(self.score(rows, g, theta), rows)

    def lacks_rows(self, theta: Array, count: int) -> Array | bool:
        """Which coefficients rest on too few of the `count` rows, as only θ shows."""
        return False

    def findings(self, rows: Rows, g: Nuisances) -> Findings:
        """What `problems` needs to know of rows that `g` was not trained on."""
        return {}

    def problems(self, findings: Findings) -> Iterator[Problem]:
        """Trouble that is this model's own."""
        return iter(())

    def shown_nuisances(self, rows: Rows, g: Nuisances) -> Nuisances:
        """Those that `scores` gives the user: by default, the regressions."""
        tasks = self.tasks(rows, g, self.start(rows))
        return {name: g[name] for name, task in tasks.items() if isinstance(task, Regress)}

    def check_table(self, values: Array) -> None:
        """Raise `InputError` if a finished table cannot answer this model's question."""

    def summed_scores(self, rows: Rows, g: Nuisances, theta: Array, pilot: bool = False) -> Iterator[Score]:
        """The scores for Newton's method, whose Jacobians may come already summed over the rows.

        A `pilot` score only moves θ between the rounds in which the nuisances are found.
        """
        return (self.weighted_score(piece, nuisances, theta) for piece, nuisances in self.pieces(rows, g))

    def pieces(self, rows: Rows, g: Nuisances, size: int | None = None) -> Iterator[tuple[Rows, Nuisances]]:
        """The rows in pieces whose scores are small enough to stay in cache."""
        size = size or self.piece_size(rows.coordinates)
        if len(rows) <= size:
            yield rows, g
            return
        for start in range(0, len(rows), size):
            piece = slice(start, start + size)
            yield rows.take(piece), at_rows(g, piece)

    def piece_size(self, coordinates: Coordinates) -> int:
        blocks, equations, coefficients = self.shape(coordinates)
        return max(256, min(35_000, 400_000 // (blocks * equations * coefficients**2)))


def at_rows(g: Nuisances, rows: slice | Array) -> Nuisances:
    return {name: values[..., rows] for name, values in g.items()}


def weighted(score: Score, rows: Rows) -> Score:
    """With each row counted as often as its sampling weight says."""
    return score if rows.weight is None else Score(score.gradient * rows.weight, score.jacobian * rows.weight)


def linear_score(z: Array, x: Array, b: Array, theta: Array) -> Score:
    """S = z·(⟨x, θ⟩ − b). `z` and `x` are arms × coefficients × rows, and `b` is outcomes × arms × rows."""
    residual = index(x, theta, b.shape) - b
    score = Score(per_block(z * residual[:, :, None]), (z[:, :, None] * x[:, None])[:, None])
    missing = np.isnan(b[:, 0])  # wherever the outcome is
    return where_observed(score, ~missing if missing.any() else None)


def where_observed(score: Score, observed: Array | None) -> Score:
    """A row has no weight in the blocks of an outcome that it lacks. `observed` is outcomes × rows."""
    if observed is None:
        return score
    blocks = len(score.gradient)
    kept = np.repeat(observed, blocks // len(observed), axis=0)[:, None, None]
    jacobian = score.jacobian[np.arange(blocks) % len(score.jacobian)]
    return Score(np.where(kept, score.gradient, 0), np.where(kept[:, None], jacobian, 0))


def index(x: Array, theta: Array, shape: tuple[int, ...]) -> Array:
    """⟨x, θ⟩ as outcomes × arms × rows, summed in a fixed order whatever the number of rows."""
    coefficients = theta.reshape(*shape[:2], -1, 1)
    total = x[:, 0] * coefficients[:, :, 0]
    for k in range(1, x.shape[1]):
        total += x[:, k] * coefficients[:, :, k]
    return total


def per_block(array: Array) -> Array:
    """Outcomes × arms × … as blocks × one equation × …"""
    return array.reshape(-1, 1, *array.shape[2:])
