"""An estimate of θ in progress, with the sums that its interval needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthostream.arrays import Array
from orthostream.keys import KeyIndex, with_room
from orthostream.nuisance.sample import widened
from orthostream.optim import step
from orthostream.spec import Optimizer
from orthostream.storage import stored

_CODES = {"sgd": step.SGD, "averaged": step.AVERAGED, "momentum": step.MOMENTUM, "adam": step.ADAM}
_DEFAULT_RATES = {"sgd": 0.01, "averaged": 0.01, "momentum": 0.001, "adam": 0.001}


class Score(NamedTuple):
    """Each event's gradient at some θ, and its derivative in θ."""

    gradient: Array  # blocks × equations × coefficients × rows
    jacobian: Array  # the same with coefficients twice; fewer blocks are reused in rotation


def inverses_of(jacobians: Array) -> tuple[Array, Array]:
    """Generalised inverses over the last two axes, and whether each matrix has full rank."""
    size = jacobians.shape[-1]
    inverses, ranks = step.invert_each(np.ascontiguousarray(jacobians).reshape(-1, size, size))
    return inverses.reshape(jacobians.shape), ranks.reshape(jacobians.shape[:-2]) == size


def times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


@stored
@dataclass
class Tally:
    """Newton's iterate always runs, since it supplies the sandwich. Another optimizer `walk`s beside it."""

    shift: Array  # θ − anchor
    leftover: Array
    jacobian: Array
    inverse: Array
    staleness: Array
    moments: Array
    clusters: KeyIndex
    cluster_sums: Array
    walk: Array
    clock: Array  # per block: the walk's steps, or −1 once it has diverged; and Adam's β₁ᵗ and β₂ᵗ
    settings: Array
    count: int = 0
    left_out: int = 0

    @classmethod
    def start(cls, shape: tuple[int, ...]) -> "Tally":
        blocks, r, q = shape
        return cls(
            shift=np.zeros(shape),
            leftover=np.zeros(shape),
            jacobian=np.zeros((*shape, q)),
            inverse=np.zeros((*shape, q)),
            staleness=np.ones((blocks, r)),
            moments=np.zeros((blocks, r * q, r * q)),
            clusters=KeyIndex(),
            cluster_sums=np.zeros((0, blocks, r * q)),
            walk=np.zeros((blocks, 0, r, q)),
            clock=np.tile([0.0, 1.0, 1.0], (blocks, 1)),
            settings=np.zeros(5),
        )

    def start_walk(self, optimizer: Optimizer, shift: Array, totals: "Totals") -> None:
        """Run a first-order optimizer from `shift`, on columns standardised by `totals`.

        Dividing by the Jacobian's diagonal, sign and all, also orients an instrument by its first stage.
        """
        curvature = np.diagonal(totals.jacobian, axis1=-2, axis2=-1) / max(totals.rows, 1)
        curvature = np.where(curvature == 0, 1, curvature)
        spread = np.sqrt(totals.squares / max(totals.rows, 1))
        spread = np.where(spread > 0, spread, np.abs(curvature))
        zero = np.zeros_like(shift)
        self.walk = np.stack(
            [shift, shift, zero, zero, np.sign(curvature) / spread, spread / np.abs(curvature)], 1
        )
        rate = optimizer.learning_rate or _DEFAULT_RATES[optimizer.name]
        first_beta = optimizer.momentum if optimizer.name == "momentum" else optimizer.beta1
        self.settings = np.array([_CODES[optimizer.name], rate, optimizer.decay, first_beta, optimizer.beta2])

    def step(self, score: Score, rows: Array, clusters: Array | None = None, at_anchor: bool = False) -> None:
        """Take one step for each of `rows`. `at_anchor` says that the anchor is these rows' solution."""
        cluster_of = rows[:0] if clusters is None else self.clusters.add(clusters[rows])
        self.cluster_sums = with_room(self.cluster_sums, self.clusters.size)
        self.left_out += step.step(
            np.ascontiguousarray(score.gradient),
            np.require(score.jacobian, float, ["C", "W"]),
            rows,
            (self.shift, self.leftover, self.jacobian, self.inverse, self.staleness, self.moments),
            (cluster_of, self.cluster_sums),
            (self.walk, self.clock, self.settings),
            at_anchor,
        )
        self.count += len(rows)

    def solution(self) -> tuple[Array, Array, Array]:
        """The shift at which the scores sum to zero, the inverse Jacobians, and which have full rank."""
        inverse, identified = inverses_of(self.jacobian)
        return self.shift - times(inverse, self.leftover), inverse, identified

    def walked(self) -> Array | None:
        """The first-order optimizer's shift, NaN where it has diverged."""
        if not self.walk.shape[1]:
            return None
        shown = self.walk[:, step.AVERAGE if self.settings[0] == step.AVERAGED else step.ITERATE]
        return np.where(self.clock[:, :1, None] < 0, np.nan, shown)

    def move_anchor(self, by: Array) -> None:
        self.shift -= by
        self.walk[:, [step.ITERATE, step.AVERAGE][: self.walk.shape[1]]] -= by[:, None]

    def widen(self, q: int) -> None:
        """Append coefficients. Only models with one equation to a block have levels."""
        self.shift, self.leftover, self.cluster_sums = (
            widened(array, q) for array in (self.shift, self.leftover, self.cluster_sums)
        )
        self.jacobian, self.inverse, self.moments = (
            widened(widened(array, q), q, axis=-2) for array in (self.jacobian, self.inverse, self.moments)
        )
        old = self.walk.shape[-1]
        self.walk = widened(self.walk, q)
        self.walk[:, step.GAIN :, :, old:] = self.walk[:, step.GAIN :, :, :1]
        self.staleness[:] = 1


class Totals(NamedTuple):
    gradient: Array
    jacobian: Array
    squares: Array
    rows: int

    @classmethod
    def of(cls, scores: Iterable[Score], shape: tuple[int, ...]) -> "Totals":
        gradient, squares, jacobian, count = (
            np.zeros(shape),
            np.zeros(shape),
            np.zeros((*shape, shape[-1])),
            0,
        )
        for score in scores:
            gradient += score.gradient.sum(axis=-1)
            squares += np.einsum("...n,...n", score.gradient, score.gradient)
            jacobian += np.resize(score.jacobian.sum(axis=-1), jacobian.shape)
            count += score.gradient.shape[-1]
        return cls(gradient, jacobian, squares, count)


def solve(scores: Callable[[Array], Iterable[Score]], theta: Array, linear: bool) -> tuple[Array, bool]:
    """The θ at which a batch of scores sums to zero, by damped Newton steps, and whether they converged."""
    totals = Totals.of(scores(theta), theta.shape)
    for _ in range(20):
        inverse = inverses_of(totals.jacobian)[0]
        move = np.nan_to_num(times(inverse, totals.gradient), posinf=0, neginf=0)
        error = np.sqrt(times(inverse**2, totals.squares))
        if linear or np.all(np.abs(move) <= 0.01 * error + 1e-12 * np.abs(theta)):
            return theta - move, True
        scale = np.sqrt(totals.squares) + 1e-300
        distance = np.sum((totals.gradient / scale) ** 2)
        for _ in range(12):
            totals = Totals.of(scores(theta - move), theta.shape)
            if np.sum((totals.gradient / scale) ** 2) < distance:
                break
            move /= 2
        else:
            break
        theta = theta - move
    return theta, False
