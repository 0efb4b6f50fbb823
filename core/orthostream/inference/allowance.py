"""What an estimate and its interval do about the bias that the check has measured, and about unchecked rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from orthostream.learners.axes import Axis
from orthostream.numerics.arrays import Array
from orthostream.storage import stored
from orthostream.storage.format_2_bias import Format2Bias

# What may lower the sum of the scores: the first stage, its slopes varying, the second stage, simpler nuisances, the
# pull of the rows on which the folds disagree, and errors that are as large as the noise and agree as the two sides'
# fits do. The first three are the correction.
CHANGES = "known", "varied", "searched", "spread", "contested", "agreement"
_MOST_GROUPS = 8
_INEXACT = 0.05  # of the first stage's correction, which takes each error to be the same in every arm
_EXTENDED = 0.2  # of what varying its slopes adds, since they are extended to cells that lack an arm
_FAINT = 25.0  # the χ² of a term that a search just fails to find
_LEFT_BY_LEARNERS = 0.4  # squared bias that is left, for each standard error of bias that they removed
_UNCLEAR = 0.1  # a refinement or a correlation whose square is below this says little of a direction
_CLEAR = 2.0  # in multiples of a measure's noise
_CLEAR_MOVE = 2.5  # the same for unchecked rows, which are looked at again and again


@stored("lone_group")
@dataclass
class LoneGroup:
    """Cells of some axes in which no row had `arm` (engine/refits/overlap.py)."""

    arm: int
    axes: list[Axis]
    ranges: list[list[float]]  # of the largest cell's values on each axis
    largest: int  # that cell's rows
    rows: int  # those of all the cells

    def __post_init__(self) -> None:
        self.axes = [Axis(*axis) for axis in self.axes]  # they are saved as lists


@stored("bias")
@dataclass
class Bias:
    """What the bias check found in some rows, stage by stage (engine/refits/bias.py)."""

    rows: int
    changes: Array  # `CHANGES` × θ's shape
    variances: Array  # 2 × blocks: the variance that each stage adds, in rows' worth
    faint_terms: float = (
        0.0  # presumed missed. Each biases an estimate on n rows by `_FAINT`/√n standard errors
    )
    sources: list[int] = field(default_factory=list)  # the covariates along which the search found anything
    lone_groups: list[LoneGroup] = field(default_factory=list)

    def followed_by(self, later: "Bias") -> "Bias":
        changes = padded(self.changes, later.changes.shape) + later.changes
        groups = {(group.arm, *group.axes): group for group in self.lone_groups}
        for group in later.lone_groups:
            if earlier := groups.get(key := (group.arm, *group.axes)):
                larger = max(earlier, group, key=lambda each: each.largest)
                group = replace(larger, rows=earlier.rows + group.rows)
            groups[key] = group
        largest = sorted(groups.values(), key=lambda group: -group.rows)[:_MOST_GROUPS]
        variances, faint = self.variances + later.variances, self.faint_terms + later.faint_terms
        return Bias(self.rows + later.rows, changes, variances, faint, later.sources, largest)

    def scaled_to(self, rows: int) -> "Bias":
        """For so many rows, of which these were a random sample."""
        times = rows / self.rows
        groups = [
            replace(g, largest=round(g.largest * times), rows=round(g.rows * times)) for g in self.lone_groups
        ]
        return Bias(
            rows,
            self.changes * times,
            self.variances * times**2,
            self.faint_terms * times,
            self.sources,
            groups,
        )


@stored("move")
@dataclass
class Move:
    """How far some rows that were never checked have pulled the sum of the scores."""

    sums: Array  # θ's shape
    noise: Array  # their covariance within each block

    def padded(self, extra: int) -> "Move":
        """For more coefficients, in a model with one equation to a block."""
        none, more = (0, 0), (0, extra)
        return Move(np.pad(self.sums, [none, none, more]), np.pad(self.noise, [none, more, more]))

    def allowance(self, pull: Array) -> Array:
        """The whole of the move, once it is beyond chance."""
        move = (pull * self.sums.reshape(len(pull), 1, -1)).sum(axis=-1)
        return np.sqrt(np.maximum(move**2 - _CLEAR_MOVE**2 * (pull @ self.noise * pull).sum(axis=-1), 0))


def direction(correlation: Array) -> Array:
    """Its sign, or less where it is near 0."""
    return correlation / np.sqrt(correlation**2 + _UNCLEAR)


class _Reading(NamedTuple):
    """What the check's findings mean for some estimates. The last three are variances."""

    correction: Array
    refinement: Array  # how far the estimates have come from those of simpler nuisances
    agreement: Array  # up to about √n standard errors, if the two sides fully agree
    noise: Array  # the correction's own
    left: Array  # the bias that is presumed left, and to be more of what was found
    other: Array


class Evidence(NamedTuple):
    """All that is known of the bias in a stream's first `n` rows."""

    n: int
    shape: tuple[int, ...]  # θ's
    measured: Bias | None
    move: Move | None = None
    inherited: Format2Bias | None = None
    share: float = 1.0  # of those rows, in a segment or a window
    of_index: tuple[Array, Array] | None = None  # a surrogate index's correction and variance, per block
    further: Sequence[Array | float] = (0.0, 0.0)  # per block, the shares of the refinement and the agreement

    def extrapolated(self, pull: Array, sampling: Array) -> "Evidence":
        """With the bias that is presumed left in these effects taken out, as far as its direction is clear.

        The refinements so far and the two sides' agreement have one vote each, and the step is no longer than those
        refinements were. A block has the same shares for all its estimates, so that an effect remains the difference of
        its arms' means.
        """
        if not self.measured:
            return self
        own = self._read(self.measured, pull, sampling)
        moved = own.refinement**2
        further = np.minimum(own.left, np.maximum(moved - own.noise, 0))
        scales = moved + own.noise + _UNCLEAR * sampling**2, sampling**2 * self.n * self.share
        shares = (np.nan_to_num(further / scale, posinf=0).mean(axis=-1, keepdims=True) for scale in scales)
        return self._replace(further=[np.sqrt(share) / 2 for share in shares])

    def answer(self, pull: Array, sampling: Array) -> tuple[Array, Array]:
        """What to add to each estimate, and the allowance for the bias that may then be left.

        `pull` takes a block's scores to its estimates, whose sampling errors are `sampling`.
        """
        correction, variance = np.zeros_like(sampling), np.zeros_like(sampling)
        if self.inherited:
            inherited = replace(self.inherited, novel=0) if self.measured else self.inherited
            correction, allowance = inherited.answer(
                self._inherited_rows, self.shape, self.share, pull, sampling
            )
            variance = allowance**2
        if self.measured:
            own = self._read(self.measured, pull, sampling)
            further = self.further[0] * own.refinement + self.further[1] * own.agreement
            correction = correction + own.correction + further
            variance = variance + own.noise + own.left + own.other
        return correction, np.sqrt(variance + (self.move.allowance(pull) ** 2 if self.move else 0))

    @property
    def _inherited_rows(self) -> int:
        """Until a refit checks the rows that followed an earlier format's, they are answered for in the same way."""
        if not self.inherited:
            return 0
        return self.inherited.rows if self.measured else self.n

    def _read(self, measured: Bias, pull: Array, sampling: Array) -> _Reading:
        # Rows that have not been checked yet are taken to be like the rest.
        checked = measured.rows / max(self.n - self._inherited_rows, 1)
        changes = padded(measured.changes, (len(CHANGES), *self.shape)) * self.share / checked
        changes = changes.reshape(len(CHANGES), len(pull), 1, -1)
        known, varied, searched, spread, contested, agreement = (pull * changes).sum(axis=-1)
        noises = sampling**2 * (measured.variances / checked / self.n)[..., None]
        total, noise = known + varied + searched, noises[0] + noises[1]
        # Refinements that changed the answer show how much the next ones might.
        refined = searched**2 - noises[1]
        # So do the learners' own approximations, though what they leave grows more slowly than what they removed.
        approximated = np.minimum(
            _LEFT_BY_LEARNERS * np.abs(spread) * sampling, np.maximum(spread**2 - 2 * sampling**2, 0) / 2
        )
        one_term = (_FAINT * sampling) ** 2 * self.share / self.n
        faint = one_term * (measured.faint_terms / checked) ** 2
        inexact = (_INEXACT * known) ** 2 + (_EXTENDED * varied) ** 2
        # The bias may lie unevenly: over time, or inside and outside a segment.
        uneven = _clear(total, _CLEAR**2 * noise) ** 2 * ((1 - checked) ** 2 + 1 / self.share - 1)
        # A search shows which way the rest lies only if it moved the answer by more than one false find would. If it
        # moved it far, it has probably removed all of some pattern.
        alike = np.maximum(approximated, np.minimum(refined - one_term, (_CLEAR * sampling) ** 2))
        other = np.maximum(refined - alike, 0) + contested**2 + inexact + uneven
        return _Reading(total, total - spread, agreement, noise, alike + faint, other)


def padded(array: Array, shape: tuple[int, ...]) -> Array:
    """With zeros for the features or the coefficients that have been added since."""
    if array.shape == shape:
        return array
    return np.pad(array, [(0, new - old) for old, new in zip(array.shape, shape, strict=True)])


def _clear(measure: Array, noise_variance: Array) -> Array:
    """The measure, shrunk to 0 where chance could explain it."""
    return measure * np.maximum(1 - np.nan_to_num(noise_variance / measure**2, nan=1), 0)
