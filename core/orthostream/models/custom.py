"""The model of a user's own loss, which is orthogonalized like the built-in ones."""

from collections.abc import Iterator, Mapping

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.errors import SpecError
from orthostream.models.base import EffectName, Nuisances
from orthostream.models.loss import Loss
from orthostream.models.orthogonalized import SUMMED_ROWS, Orthogonalized
from orthostream.numerics.arrays import Array
from orthostream.optim.orthogonalized_gradient import Derivatives

_FEW_ROWS = 64


class CustomModel(Orthogonalized):
    linear = False

    def __init__(self, layout: Layout, loss: Loss) -> None:
        super().__init__(layout)
        self.loss = loss
        # A g that minimises the loss is found by Newton's steps, one to a round. A target's mean takes one.
        self.quick_rounds = 2 if loss.target else 6
        columns = [layout.columns[at] for at in layout.modifiers]
        self._compiled = loss.compiled(tuple((column.name, column.kind != "number") for column in columns))
        treatments = layout.treatments.stop - layout.treatments.start or layout.arms - 1
        self._coefficients = len(loss.terms) if loss.terms else treatments
        self.nuisance_count = self._compiled.target_size(self._coefficients, treatments)
        self._require_curvature(treatments)

    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes), 1, self._coefficients

    def piece_size(self, coordinates: Coordinates) -> int:
        return SUMMED_ROWS

    def names(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[EffectName]:
        if not self.loss.terms:
            return super().names(coordinates, labels)
        return [
            EffectName(outcome.name, None, term) for outcome in self.spec.outcomes for term in self.loss.terms
        ]

    def g_at(self, rows: Rows, outcome: int, theta: Array, g: Nuisances | None) -> Array:
        """A target's mean does not minimise the loss, so γ says nothing of how it moves with θ."""
        if g is not None and self.loss.target:
            return g[self.g_name(outcome)]
        return super().g_at(rows, outcome, theta, g)

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        parts = [self._compiled.derivatives(theta, *batch) for _, batch in self._batches(rows, outcome, g)]
        at = Derivatives(*_joined(parts, len(rows)))
        return at._replace(moment_by_g=None) if self.loss.target else at

    def hessian(self, rows: Rows, outcome: int, theta: Array, g: Array, summed: bool) -> Array:
        batches = self._batches(rows, outcome, g)
        if summed:
            parts = [self._compiled.hessian_sum(theta, real, *batch)[0] for real, batch in batches]
            return np.sum(parts, axis=0)[..., None]
        return _joined([self._compiled.hessians(theta, *batch) for _, batch in batches], len(rows))[0]

    def _batches(self, rows: Rows, outcome: int, g: Array) -> Iterator[tuple[Array, list[Array]]]:
        """JAX compiles once per shape, so rows are padded to one of two sizes. Each comes with which are real."""
        size = _FEW_ROWS if len(rows) <= 4 * _FEW_ROWS else SUMMED_ROWS
        modifiers = (
            rows.values[:, self.layout.modifiers].T if self.layout.modifiers else np.zeros((0, len(rows)))
        )
        for start in range(0, len(rows), size):
            places = np.arange(start, start + size)
            real = places < len(rows)
            taken = slice(start, start + size) if real[-1] else np.minimum(places, len(rows) - 1)
            yield real * 1.0, [array[..., taken] for array in (g, rows.y[outcome], rows.d, modifiers)]

    def _require_curvature(self, treatments: int) -> None:
        """Try the loss at points of many sizes. Made-up levels match no label, so those losses wait for data."""
        if any(self.layout.columns[at].kind != "number" for at in self.layout.modifiers):
            return
        rng, sizes = np.random.default_rng(0), np.logspace(-4, 4, _FEW_ROWS)
        shapes = (self.nuisance_count,), (), (treatments,), (len(self.layout.modifiers),)
        batch = [rng.random((*shape, _FEW_ROWS)) * sizes for shape in shapes]
        if not self._compiled.hessians(rng.random(self._coefficients), *batch)[0].any():
            raise SpecError(
                "the loss has no curvature in theta, as an absolute or pinball loss has none, so it gives neither "
                "Newton's steps nor intervals. Smooth it, as Huber's loss or log cosh does"
            )


def _joined(parts: list[list[Array]], rows: int) -> list[Array]:
    return [
        (arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1))[..., :rows]
        for arrays in zip(*parts, strict=True)
    ]
