"""What a model with a coefficient for each modifier adds to a result: its average effect and its base levels."""

from dataclasses import replace

import numpy as np

from orthostream.inference.delta_method import DeltaMethod
from orthostream.models.difference import MeanDifference
from orthostream.reporting.effects import Snapshot
from orthostream.result import Effect


def averages(snapshot: Snapshot | None) -> list[Effect]:
    if snapshot is None or (sums := snapshot.estimation.average) is None:
        return []
    model, estimation = MeanDifference(snapshot.model.layout), snapshot.estimation
    coordinates, accumulator = (
        replace(estimation.coordinates, levels=[]),
        replace(snapshot.accumulator, sums=sums),
    )
    alone = replace(
        estimation, coordinates=coordinates, anchor=0 * sums.gradient, overall=accumulator, descent=None
    )
    effect, shortfalls = snapshot.withheld(*DeltaMethod(model, alone, accumulator).effects())
    # The nuisances bias it as they bias the fitted effect at the modifiers' mean.
    moments = snapshot.accumulator.sums.jacobian[:, 0, 0].T
    at_mean, _ = snapshot.delta_method.effects_at(moments / (moments[0] + 1e-300))
    own = slice(None, None, len(shortfalls) + 1)
    effect.value = effect.value + np.nan_to_num(at_mean.correction[own])
    effect.error = np.hypot(effect.error, np.nan_to_num(at_mean.allowance[own]))
    names = [name._replace(term="average") for name in model.names(coordinates, {})]
    return [replace(row, n=min(row.n, sums.count)) for row in snapshot.rows(names, effect, shortfalls)]


def base_levels(snapshot: Snapshot | None) -> dict[str, str]:
    if snapshot is None:
        return {}
    columns, labels = snapshot.model.layout.columns, snapshot.state.admission.labels
    baselines = dict(reversed(snapshot.estimation.coordinates.levels))
    return {columns[column].name: labels[code] for column, code in reversed(baselines.items())}
