"""Algorithm 1 of Yu, Mehta, Luedtke and Harchaoui (2025): θ ← θ − η·S(θ, ĝ; z), a step for each event.

Averaging, momentum and Adam are its variants. With the gradient of `orthogonalized_gradient` it is Algorithm 2.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from orthostream.numerics.arrays import Array, kernel, widened
from orthostream.numerics.matrices import diagonals
from orthostream.optim.score import Score
from orthostream.optim.sums import ScoreSums
from orthostream.spec import Optimizer
from orthostream.storage import stored

_DEFAULT_RATES = {"sgd": 0.01, "averaged": 0.01, "momentum": 0.001, "adam": 0.001}
_LARGEST_STEP = 20  # times the rate, for the rows that carry a coefficient
_DIVERGED = 1e8  # units from the tangent's point
_WIDEST_RADIUS, _TANGENT_ERROR = 0.05, 0.02
_FEWEST_SCORED = 16


@kernel()
def _sgd(theta: float, direction: float, rate: float) -> float:
    return theta - rate * direction


@kernel()
def _momentum(gradient: float, velocity: Array, k: int, beta: float) -> float:
    velocity[k] = beta * velocity[k] + gradient
    return velocity[k]


@kernel()
def _adam(gradient: float, mean: Array, square: Array, k: int, beta1: float, beta2: float, t: int) -> float:
    mean[k] = beta1 * mean[k] + (1 - beta1) * gradient
    square[k] = beta2 * square[k] + (1 - beta2) * gradient**2
    return mean[k] / (1 - beta1**t) / (np.sqrt(square[k] / (1 - beta2**t)) + 1e-8)


@kernel()
def _averaged(average: float, theta: float, rate: float, t: int) -> float:
    """Polyak's average, which starts once the first iterate is forgotten."""
    return average + (theta - average) / max(t - 5 / rate, 1.0)


@stored("descent")
@dataclass
class Descent:
    """A first-order optimizer's state, in arrays of θ's shape. Its settings are the spec's `optimizer`.

    It steps in standardised units, so that one learning rate suits every table.
    """

    theta: Array
    average: Array
    first_moment: Array
    second_moment: Array
    gain: Array  # takes a gradient to standardised units
    unit: Array  # of θ: the standard deviation of one event's influence on it
    point: Array  # where a nonlinear score is being evaluated
    radius: float  # how many units θ may go from that point before the score is evaluated afresh
    diverged: Array  # per block
    steps: int = 0

    @classmethod
    def start(cls, theta: Array, sums: ScoreSums) -> "Descent":
        """At `theta`, in the units that the `sums` of some unclustered rows show.

        Dividing by the Jacobian's diagonal, sign and all, also orients an instrument by its first stage.
        """
        total, rows = diagonals(sums.jacobian), max(sums.count, 1)
        # A rare level's few rows would otherwise take steps hundreds of times the rate, and diverge.
        carrying = np.maximum(sums.effective_sizes(), 1e-300)
        curvature = np.where(total == 0, 1, total / np.minimum(rows, _LARGEST_STEP * carrying))
        spread = np.sqrt(diagonals(sums.products)[:, : total[0].size].reshape(total.shape) / rows)
        spread = np.where(spread > 0, spread, np.abs(curvature))
        return cls(
            theta.copy(),
            theta.copy(),
            first_moment=np.zeros(theta.shape),
            second_moment=np.zeros(theta.shape),
            gain=np.sign(curvature) / spread,
            unit=spread / np.abs(curvature),
            point=theta.copy(),
            radius=_WIDEST_RADIUS,
            diverged=np.zeros(len(theta), bool),
        )

    def fit_radius(self, score_at: Callable[[Array], Score]) -> None:
        """Narrow the radius until the Jacobians of some rows change by under 2% within it."""
        here = score_at(self.theta).jacobian
        for _ in range(8):
            there = score_at(self.theta + self.radius * self.unit).jacobian
            if np.abs(there - here).sum() <= _TANGENT_ERROR * np.abs(here).sum():
                break
            self.radius /= 2

    def step_linear(self, optimizer: Optimizer, score: Score, anchor: Array) -> None:
        """A linear score at any anchor gives S at the current θ exactly, as S + J·(θ − anchor)."""
        self._run(optimizer, score, anchor, np.inf)

    def step_nonlinear(
        self, optimizer: Optimizer, score_of: Callable[[slice, Array], Score], rows: int
    ) -> None:
        """The same holds closely near the point of evaluation, which follows θ as soon as θ leaves the radius."""
        done, size = 0, _FEWEST_SCORED
        while done < rows and not self.diverged.all():
            score = score_of(slice(done, done + size), self.point)
            taken = self._run(optimizer, score, self.point, self.radius)
            if taken < score.gradient.shape[-1]:
                self.point = self.theta.copy()
            done, size = done + taken, max(2 * taken, _FEWEST_SCORED)

    def estimate(self, optimizer: Optimizer) -> Array:
        """NaN where it has diverged."""
        theta = self.average if optimizer.name == "averaged" else self.theta
        return np.where(self.diverged[:, None, None], np.nan, theta)

    def widen(self, coefficients: int) -> None:
        """Append coefficients, which start at 0 in the intercept's units."""
        old = self.theta.shape[-1]
        for name in ("theta", "average", "first_moment", "second_moment", "gain", "unit", "point"):
            setattr(self, name, widened(getattr(self, name), coefficients))
        self.gain[..., old:], self.unit[..., old:] = self.gain[..., :1], self.unit[..., :1]

    def _run(self, optimizer: Optimizer, score: Score, point: Array, radius: float) -> int:
        name = optimizer.name
        rate = optimizer.learning_rate or _DEFAULT_RATES[name]
        beta1 = optimizer.momentum if name == "momentum" else optimizer.beta1
        settings = (
            name == "momentum",
            name == "adam",
            float(rate),
            float(optimizer.decay),
            beta1,
            optimizer.beta2,
        )
        state = self.theta, self.average, self.first_moment, self.second_moment, self.gain, self.unit
        flat = tuple(array.reshape(-1) for array in state)
        taken = _descend(
            *score.contiguous(), point.ravel(), radius, flat, self.diverged, self.steps, settings
        )
        self.steps += taken
        return taken


@kernel()
def _descend(
    gradient: Array,
    jacobian: Array,
    point: Array,
    radius: float,
    state: tuple[Array, ...],
    diverged: Array,
    steps: int,
    settings: tuple[bool, bool, float, float, float, float],
) -> int:
    """Step through the rows, until θ leaves the radius. Returns how many were taken."""
    theta, average, first_moment, second_moment, gain, unit = state
    momentum, adam, first_rate, decay, beta1, beta2 = settings
    blocks, equations, size, rows = gradient.shape
    offset = np.zeros(len(theta))
    for row in range(rows):
        for k in range(len(theta)):
            offset[k] = theta[k] - point[k]
            if abs(offset[k]) > radius * unit[k]:
                return row
        t = steps + row + 1
        rate = first_rate * (1 + first_rate * t) ** -decay if decay else first_rate
        for k, (b, e, c) in enumerate(np.ndindex(blocks, equations, size)):
            score = gradient[b, e, c, row]
            for m in range(size):
                score += jacobian[b % len(jacobian), e, c, m, row] * offset[k - c + m]
            direction = score * gain[k]
            if momentum:
                direction = _momentum(direction, first_moment, k, beta1)
            elif adam:
                direction = _adam(direction, first_moment, second_moment, k, beta1, beta2, t)
            stepped = _sgd(theta[k], direction * unit[k], rate)
            diverged[b] |= not abs(stepped - point[k]) < _DIVERGED * unit[k]
            if not diverged[b]:
                theta[k], average[k] = stepped, _averaged(average[k], stepped, first_rate, t)
    return rows
