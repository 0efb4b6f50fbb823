"""An estimate of θ in progress, with the sums that its interval needs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orthostream.numerics.arrays import Array, widened, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.optim import step
from orthostream.spec import Optimizer
from orthostream.storage import stored

_CODES = {"sgd": step.SGD, "averaged": step.AVERAGED, "momentum": step.MOMENTUM, "adam": step.ADAM}
_DEFAULT_RATES = {"sgd": 0.01, "averaged": 0.01, "momentum": 0.001, "adam": 0.001}
_LARGEST_STEP = 20  # times the rate, for the rows that carry a coefficient


class Score(NamedTuple):
    """Each event's gradient at some θ, and its derivative in θ."""

    gradient: Array  # blocks × equations × coefficients × rows
    jacobian: Array  # the same with coefficients twice; fewer blocks are reused in rotation


def inverses_of(jacobians: Array) -> tuple[Array, Array]:
    """Generalised inverses over the last two axes, and the matrices' ranks."""
    size = jacobians.shape[-1]
    inverses, ranks = step.invert_each(np.ascontiguousarray(jacobians).reshape(-1, size, size))
    return inverses.reshape(jacobians.shape), ranks.reshape(jacobians.shape[:-2])


def diagonals(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


@stored("tally")
@dataclass
class Tally:
    """Newton's iterate always runs, since it supplies the sandwich. Another optimizer `walk`s beside it."""

    shift: Array  # θ − anchor
    leftover: Array
    jacobian: Array
    inverse: Array
    staleness: Array
    moments: Array
    heft: Array  # the sum over rows, or clusters, of the square of their Jacobian's diagonal
    clusters: KeyIndex
    cluster_sums: Array  # per cluster and block: of the scores, and of that diagonal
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
            heft=np.zeros(shape),
            clusters=KeyIndex(),
            cluster_sums=np.zeros((0, blocks, 2, r * q)),
            walk=np.zeros((blocks, 0, r, q)),
            clock=np.tile([0.0, 1.0, 1.0], (blocks, 1)),
            settings=np.zeros(5),
        )

    def start_walk(self, optimizer: Optimizer, shift: Array, totals: "Totals") -> None:
        """Run a first-order optimizer from `shift`, on columns standardised by `totals`.

        Dividing by the Jacobian's diagonal, sign and all, also orients an instrument by its first stage.
        """
        total = diagonals(totals.jacobian)
        # A rare level's few rows would otherwise take steps hundreds of times the rate, and diverge.
        size = np.maximum(
            np.abs(total) / max(totals.rows, 1), totals.heft / (np.abs(total) + 1e-300) / _LARGEST_STEP
        )
        curvature = np.where(total == 0, 1, np.sign(total) * size)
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
            (self.shift, self.leftover, self.jacobian, self.inverse, self.staleness, self.moments, self.heft),
            (cluster_of, self.cluster_sums),
            (self.walk, self.clock, self.settings),
            at_anchor,
        )
        self.count += len(rows)

    def solution(self) -> tuple[Array, Array, Array]:
        """The shift at which the scores sum to zero, the inverse Jacobians, and which coefficients they identify."""
        inverse, ranks = inverses_of(self.jacobian)
        seen = (
            diagonals(self.jacobian) != 0
        )  # a coefficient that no row has touched leaves the others as they are
        identified = seen & (ranks == seen.sum(axis=-1))[..., None]
        return self.shift - times(inverse, self.leftover), inverse, identified

    def effective_sizes(self) -> Array:
        """Per coefficient, how many equal rows or clusters would tell as much as these (Kish's formula)."""
        return (diagonals(self.jacobian) / np.sqrt(self.heft + 1e-300)) ** 2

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
        self.shift, self.leftover, self.heft, self.cluster_sums = (
            widened(array, q) for array in (self.shift, self.leftover, self.heft, self.cluster_sums)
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
    squares: Array  # of the gradients
    heft: Array  # the squares of the Jacobians' diagonals
    rows: int

    @classmethod
    def of(cls, scores: Iterable[Score], shape: tuple[int, ...]) -> "Totals":
        gradient, squares, heft = np.zeros((3, *shape))
        jacobian, count = np.zeros((*shape, shape[-1])), 0
        for score in scores:
            gradient += score.gradient.sum(axis=-1)
            squares += np.einsum("...n,...n", score.gradient, score.gradient)
            jacobian += np.resize(score.jacobian.sum(axis=-1), jacobian.shape)
            heft += np.resize(np.einsum("...kkn,...kkn->...k", score.jacobian, score.jacobian), shape)
            count += score.gradient.shape[-1]
        return cls(gradient, jacobian, squares, heft, count)


class Solution(NamedTuple):
    theta: Array
    converged: bool
    at_once: bool  # the start was already within the tolerance


def solve(
    scores: Callable[[Array], Iterable[Score]],
    theta: Array,
    linear: bool,
    bound: float,
    tolerance: float = 0.01,
) -> Solution:
    """The θ at which a batch of scores sums to zero, by damped Newton steps, to within `tolerance` standard errors.

    Given a `bound`, a coefficient that the rows push past it, or give no upward curvature, is held still.
    """
    totals = Totals.of(scores(theta), theta.shape)
    for turn in range(20):
        pushed_out = (np.abs(theta) >= bound) & (theta * totals.gradient < 0)
        free = ~(pushed_out | ((diagonals(totals.jacobian) <= 0) & (bound < np.inf)))
        inverse = inverses_of(totals.jacobian * free[..., None] * free[..., None, :])[0]
        move = np.nan_to_num(times(inverse, totals.gradient), posinf=0, neginf=0)
        error = np.sqrt(times(inverse**2, totals.squares))
        if linear or np.all(np.abs(move) <= tolerance * error + 1e-12 * np.abs(theta)):
            return Solution(theta - move, True, turn == 0)
        move = np.clip(move, -bound / 3, bound / 3)
        scale = free / (np.sqrt(totals.squares) + 1e-300)
        distance = np.sum((totals.gradient * scale) ** 2)
        for _ in range(12):
            tried = np.clip(theta - move, -bound, bound)
            totals = Totals.of(scores(tried), theta.shape)
            if np.sum((totals.gradient * scale) ** 2) < distance:
                break
            move /= 2
        else:
            break
        theta = tried
    return Solution(theta, False, False)
