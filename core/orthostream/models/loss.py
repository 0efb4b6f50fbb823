"""A user's own loss, and its derivatives by JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from orthostream.data.readers.cells import category
from orthostream.errors import SpecError
from orthostream.numerics.arrays import Array

Modifiers = tuple[tuple[str, bool], ...]  # each one's name, and whether it is categorical


class Level:
    """A categorical modifier's value, which can only be compared with a label."""

    def __init__(self, code: Any) -> None:
        self._code = code

    def __eq__(self, label: object) -> Any:
        return self._code == category(label)

    def __ne__(self, label: object) -> Any:
        return self._code != category(label)


@dataclass
class Observation:
    """The z of a loss: the outcome `z.y`, the treatments `z.d`, and any modifier as `z["name"]`."""

    y: Any
    d: Any
    modifiers: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        if name not in self.modifiers:
            raise SpecError(f"the loss reads z[{name!r}]; list that column in modifiers")
        return self.modifiers[name]


class Compiled(NamedTuple):
    """Functions of θ and a batch of g, y, d and the modifiers, with rows last."""

    derivatives: Callable[..., list[Array]]  # the arrays of `Derivatives`
    hessians: Callable[..., list[Array]]
    hessian_sum: Callable[..., list[Array]]  # takes the rows' weights too, so that padding can be left out
    target_size: Callable[[int, int], int]


@dataclass
class Loss:
    """ℓ(θ, g; z) for one event, written with `jax.numpy`.

    `function(theta, g, z)` gets the coefficients, the nuisance's value at the event's covariates, and the
    event: its outcome `z.y`, its treatments as the vector `z.d`, and each of the spec's modifiers as `z["name"]`.

    By default g is the function of the covariates that minimises the loss, which must be convex in it.
    Given `target(theta, z)`, g is instead that target's mean given the covariates, and may be a vector.
    `terms` names the coefficients, where they are not one per treatment.
    """

    function: Callable[[Any, Any, Any], Any]
    target: Callable[[Any, Any], Any] | None = field(default=None, kw_only=True)
    terms: Sequence[str] | None = field(default=None, kw_only=True)
    _compiled: dict[Modifiers, Compiled] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def name(self) -> str:
        return f"loss:{getattr(self.function, '__name__', 'function')}"

    def compiled(self, modifiers: Modifiers) -> Compiled:
        if modifiers not in self._compiled:
            self._compiled[modifiers] = _compile(self, modifiers)
        return self._compiled[modifiers]


def _compile(own: Loss, modifiers: Modifiers) -> Compiled:
    try:
        import jax
    except ImportError:
        raise SpecError("a user's loss needs JAX: install the 'autodiff' extra") from None

    def observation(y: Any, d: Any, v: Any) -> Observation:
        named = {name: Level(v[at]) if coded else v[at] for at, (name, coded) in enumerate(modifiers)}
        return Observation(y, d, named)

    def target(theta: Any, *event: Any) -> Any:
        return jax.numpy.asarray(own.target(theta, observation(*event)) if own.target else 0.0, float)

    def loss(theta: Any, g: Any, *event: Any) -> Any:
        return jax.numpy.sum(own.function(theta, g.reshape(target(theta, *event).shape), observation(*event)))

    def moment(theta: Any, g: Any, *event: Any) -> Any:
        return g - target(theta, *event).ravel() if own.target else jax.grad(loss, 1)(theta, g, *event)

    def derivatives(*point: Any) -> tuple[Any, ...]:
        gradient, cross = jax.grad(loss), jax.jacfwd(jax.grad(loss), 1)
        by_theta, by_g = jax.jacrev(moment, (0, 1))(*point)
        return gradient(*point), cross(*point).T, moment(*point), by_theta, by_g[0, 0]

    def by_row(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.vmap(function, (None, -1, -1, -1, -1), -1)

    def total(theta: Any, weights: Any, *batch: Any) -> Any:
        return by_row(loss)(theta, *batch) @ weights

    def in_double_precision(function: Callable[..., Any]) -> Callable[..., list[Array]]:
        compiled = jax.jit(function)

        def call(*arrays: Array) -> list[Array]:
            with jax.enable_x64(True):
                return [np.asarray(array) for array in jax.tree.leaves(compiled(*arrays))]

        return call

    def target_size(coefficients: int, treatments: int) -> int:
        with jax.enable_x64(True):
            zeros = np.zeros(coefficients), np.float64(0), np.zeros(treatments), np.zeros(len(modifiers))
            return int(jax.eval_shape(target, *zeros).size)

    functions = by_row(derivatives), by_row(jax.hessian(loss)), jax.hessian(total)
    each, hessians, hessian_sum = map(in_double_precision, functions)
    return Compiled(each, hessians, hessian_sum, target_size)
