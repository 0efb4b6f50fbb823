"""A stream's true bias and ideal width, computed from a design's own functions rather than by repetition."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np

from benchmarks.designs import Design
from orthostream.inference.accumulators import Estimation


@dataclass
class Oracle:
    """Sums over the rows that are in the estimate."""

    design: Design
    rows: int = 0
    bias_sum: float = 0.0
    variance_sum: float = 0.0

    def add(self, w, means, chances) -> None:
        """`means` and `chances` are the control's and the treated arm's, as predicted for covariates `w`."""
        propensity, baseline, effect = self.design.truth(w)
        errors = means - (baseline + np.array([[-0.5], [0.5]]) * effect)
        control, treated = errors * (1 - np.array([1 - propensity, propensity]) / chances)
        self.rows += len(propensity)
        self.bias_sum += float(np.sum(treated - control))
        self.variance_sum += float(
            np.sum(1 / propensity + 1 / (1 - propensity) + (effect - self.design.effect) ** 2)
        )

    @property
    def bias(self) -> float:
        return self.bias_sum / self.rows

    @property
    def std_error(self) -> float:
        """With the true nuisances."""
        return self.variance_sum**0.5 / self.rows


@contextmanager
def watching(design: Design) -> Iterator[Oracle]:
    """Follow the nuisances with which an observational `ate` stream scores its rows."""
    oracle, advance = Oracle(design), Estimation.advance

    def watched(estimation, model, rows, g, *, ordered):
        if not estimation.n:  # a short stream's refit starts afresh
            oracle.rows = oracle.bias_sum = oracle.variance_sum = 0
        chances = np.maximum(model.propensities(g), g["floor"])
        oracle.add(rows.values[:, model.layout.covariates].T, g["outcome"][:, 0], chances)
        advance(estimation, model, rows, g, ordered=ordered)

    with patch.object(Estimation, "advance", watched):
        yield oracle
