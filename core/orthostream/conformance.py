"""One set of checks for every model, built in or a user's own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orthostream.data import readers
from orthostream.data.layout import Batch
from orthostream.data.observations import Rows
from orthostream.estimator import separate_code
from orthostream.ingest.admission import Admission
from orthostream.learners.predictor import Regress
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array
from orthostream.stream import Stream

_STEP = 1e-4
_PROBED_ROWS = 20_000


class ConformanceError(AssertionError):
    """A model failed a check."""


@dataclass
class Conformance:
    derivative_error: float  # the Jacobian against finite differences, relative to its size
    sensitivity: (
        float  # the mean score's slope in a nuisance, over its typical size for one event; 0 is orthogonal
    )
    standard_errors_off: float  # from the truth


def check_model(table: object, truth: Sequence[float], **spec: Any) -> Conformance:
    """Check a spec's model on a simulated `table` of 10,000 rows or more, whose true θ is `truth`.

    Raises `ConformanceError` if its derivatives are wrong, its score is not orthogonal, it misses the truth,
    or a stream that is saved and resumed ends with another result.
    """
    fields, code = separate_code(spec)
    parsed, batch = readers.load(table, fields)
    half = len(batch) // 2
    first, second = (Batch(values, batch.labels) for values in (batch.values[:half], batch.values[half:]))
    stream = _settled(Stream(parsed, code), first)
    assert stream.state.estimation
    events = (
        Batch(stream.state.surrogacy.imputed(stream.layout, second.values)) if parsed.surrogates else second
    )
    unseen = Admission.start(stream.layout, finished=True).admit(stream.layout, events)[0].complete.values
    rows, g = stream.with_nuisances(unseen[:_PROBED_ROWS])
    theta = stream.state.estimation.anchor
    derivative_error, sensitivity = (
        _derivative_error(stream.model, rows, g, theta),
        _sensitivity(stream.model, rows, g, theta),
    )
    _require(
        derivative_error < 0.01, f"its Jacobian is {derivative_error:.1%} from the score's finite differences"
    )
    _require(
        sensitivity < 0.1, f"its score is not orthogonal: its sensitivity to a nuisance is {sensitivity:.2f}"
    )

    resumed = Stream.from_bytes(stream.to_bytes(), code)
    result = _settled(stream, second).result()
    _require(_settled(resumed, second).result() == result, "a saved and resumed stream gave another result")
    _require(
        len(truth) == len(result.effects), f"it has {len(result.effects)} effects, and the truth {len(truth)}"
    )
    misses = []
    for effect, true in zip(result.effects, truth, strict=True):
        if effect.estimate is None or effect.std_error is None:
            raise ConformanceError(f"the model does not conform: it gave no interval, as {effect.reason}")
        misses.append(abs(effect.estimate - true) / effect.std_error)
    _require(
        max(misses) < 4, f"it estimates {result.theta}, {max(misses):.1f} standard errors from {list(truth)}"
    )
    return Conformance(derivative_error, sensitivity, max(misses))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ConformanceError(f"the model does not conform: {otherwise}")


def _settled(stream: Stream, batch: Batch) -> Stream:
    stream.add(batch)
    stream.settle()
    return stream


def _derivative_error(model: Model, rows: Rows, g: Nuisances, theta: Array) -> float:
    claimed = model.score(rows, g, theta).jacobian.mean(axis=-1)
    claimed = np.resize(claimed, (*theta.shape, theta.shape[-1]))
    measured = np.zeros_like(claimed)
    for k, nudge in enumerate(_STEP * np.eye(theta.shape[-1])):
        above, below = (model.score(rows, g, theta + sign * nudge).gradient.mean(axis=-1) for sign in (1, -1))
        measured[..., k] = (above - below) / (2 * _STEP)
    return float(np.abs(measured - claimed).max() / np.abs(measured).max())


def _sensitivity(model: Model, rows: Rows, g: Nuisances, theta: Array) -> float:
    """Move each nuisance along a constant and along each of a few covariates."""
    covariates = np.nan_to_num(rows.values[:, model.layout.covariates][:, :5].T)
    directions = [np.ones(len(rows)), *(np.sign(column - np.median(column)) for column in covariates)]
    worst = 0.0
    for name, task in model.tasks(rows, g, theta).items():
        is_chance = isinstance(task, Regress) and task.logistic
        size = g[name] * (1 - g[name]) if is_chance else np.abs(g[name]).mean() + g[name].std()
        for head in np.ndindex(g[name].shape[:-1]):
            for direction in directions if isinstance(task, Regress) else directions[:1]:
                nudge = np.zeros(g[name].shape)
                nudge[head] = _STEP * direction
                above, below = (
                    model.score(rows, g | {name: g[name] + s * size * nudge}, theta).gradient for s in (1, -1)
                )
                slope = above - below
                typical = np.sqrt((slope**2).mean(axis=-1))
                beyond_chance = (
                    np.abs(slope.mean(axis=-1)) / np.where(typical > 0, typical, 1) - 3 * len(rows) ** -0.5
                )
                worst = max(worst, float(beyond_chance.max()))
    return worst
