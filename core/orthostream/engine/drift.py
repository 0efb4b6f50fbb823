"""Noticing that a long stream's order is far from random, so that earlier rows mislead its nuisances."""

import numpy as np

from orthostream.engine.state import StreamState
from orthostream.models.base import Model


def shifted_treatment(state: StreamState, model: Model) -> str | None:
    """What shows that a long stream's order is far from random, if anything does."""
    estimation, spec = state.estimation, model.spec
    if state.drifted or estimation is None or not state.is_long or not model.layout.covariates.stop:
        return state.drifted
    count = estimation.drift[0]
    # A cluster's rows may come together and move together, so they count as one.
    count_per_draw = state.n / (estimation.overall.sums.clusters.size or max(state.n, 1))
    if count < max(500, 150 * count_per_draw) or spec.propensity or (spec.randomised and spec.cluster):
        return None
    limits = 0.25 if model.layout.arm is not None else 0.5 * estimation.coordinates.treatments[1]
    if np.any(np.abs(estimation.drift[1:]) / count > limits):
        column = spec.arm_column or spec.treatments[0]
        expected = "its allocation" if spec.allocation else "where it began"
        return f"By event {state.n:,}, {column!r} had shifted far from {expected}"
    return None
