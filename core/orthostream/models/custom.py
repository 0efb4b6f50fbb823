"""A user's own loss, differentiated by JAX and orthogonalized like the built-in ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import Coordinates, Rows
from orthostream.errors import SpecError
from orthostream.models.base import EffectName
from orthostream.models.orthogonalized import Derivatives, Orthogonalized
from orthostream.numerics.arrays import Array

_BATCH_SIZES = (64, 4096)  # JAX compiles once per shape, so rows are padded to one of these


@dataclass
class Loss:
    """ℓ(θ, g; z) for one event, written with `jax.numpy`.

    `function(theta, g, z)` gets the coefficients, the nuisance's value at the event's covariates, and the
    event, with its outcome as `z.y` and its treatments as the vector `z.d`.

    By default g is the function of the covariates that minimises the loss, which must be convex in it.
    Given `target(theta, z)`, g is instead that target's mean given the covariates, and may be a vector.
    `terms` names the coefficients, where they are not one per treatment.
    """

    function: Callable[[Any, Any, Any], Any]
    target: Callable[[Any, Any], Any] | None = field(default=None, kw_only=True)
    terms: Sequence[str] | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        return f"loss:{getattr(self.function, '__name__', 'function')}"

    def __call__(self, layout: Layout) -> "CustomModel":
        return CustomModel(layout, self)

    def target_shape(self, coefficients: int, treatments: int) -> tuple[int, ...]:
        if self.target is None:
            return ()
        return tuple(
            np.shape(self.target(np.zeros(coefficients), Observation(np.float64(0), np.zeros(treatments))))
        )

    @cached_property
    def derivatives(self) -> Callable[..., Any]:
        """(θ, g, y, d) for a batch, to the arrays of `Derivatives`, with rows last."""
        try:
            import jax
        except ImportError:
            raise SpecError("a user's loss needs JAX: install the 'autodiff' extra") from None

        def for_event(theta: Any, g: Any, y: Any, d: Any) -> tuple[Any, ...]:
            z = Observation(y, d)
            shape = jax.numpy.shape(self.target(theta, z)) if self.target else ()

            def loss(theta: Any, g: Any) -> Any:
                return jax.numpy.sum(self.function(theta, g.reshape(shape), z))

            def moment(theta: Any, g: Any) -> Any:
                return (
                    g - jax.numpy.ravel(self.target(theta, z)) if self.target else jax.grad(loss, 1)(theta, g)
                )

            hessian, cross = jax.jacfwd(jax.grad(loss), (0, 1))(theta, g)
            by_theta, by_g = jax.jacfwd(moment, (0, 1))(theta, g)
            return jax.grad(loss)(theta, g), hessian, cross.T, moment(theta, g), by_theta, by_g[0, 0]

        compiled = jax.jit(jax.vmap(for_event, (None, -1, -1, -1), -1))

        def in_double_precision(*arrays: Array) -> list[Array]:
            with jax.enable_x64(True):
                return [np.asarray(array) for array in compiled(*arrays)]

        return in_double_precision


@dataclass
class Observation:
    y: Any
    d: Any


class CustomModel(Orthogonalized):
    linear = False
    quick_rounds = 6

    def __init__(self, layout: Layout, loss: Loss) -> None:
        super().__init__(layout)
        self.loss = loss
        self._derivatives = loss.derivatives
        treatments = layout.treatments.stop - layout.treatments.start or layout.arms - 1
        self._coefficients = len(loss.terms) if loss.terms else treatments
        self.nuisance_count = int(np.prod(loss.target_shape(self._coefficients, treatments)))

    def shape(self, coordinates: Coordinates) -> tuple[int, int, int]:
        return len(self.spec.outcomes), 1, self._coefficients

    def names(self, coordinates: Coordinates, labels: Mapping[float, str]) -> list[EffectName]:
        if not self.loss.terms:
            return super().names(coordinates, labels)
        return [
            EffectName(outcome.name, None, term) for outcome in self.spec.outcomes for term in self.loss.terms
        ]

    def derivatives(self, rows: Rows, outcome: int, theta: Array, g: Array) -> Derivatives:
        size = _BATCH_SIZES[len(rows) > 4 * _BATCH_SIZES[0]]
        padded = [
            np.take(a, np.arange(-len(rows) // size * -size), -1, mode="clip")
            for a in (g, rows.y[outcome], rows.d)
        ]
        parts = [
            self._derivatives(theta, *(array[..., start : start + size] for array in padded))
            for start in range(0, len(rows), size)
        ]
        at = Derivatives(
            *(np.concatenate(arrays, axis=-1)[..., : len(rows)] for arrays in zip(*parts, strict=True))
        )
        return at._replace(moment_by_g=None) if self.loss.target else at
