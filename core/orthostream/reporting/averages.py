"""What a model with a coefficient for each modifier adds to a result: its average effect and its base levels."""

from dataclasses import replace

import numpy as np

from orthostream.inference.delta_method import DeltaMethod
from orthostream.models.difference import MeanDifference
from orthostream.reporting.effects import Snapshot
from orthostream.result import Effect


def averages(snapshot: Snapshot | None) -> list[Effect]:
    if snapshot is None or not snapshot.model.spec.declaration.modifier_terms:
        return []
    sums = snapshot.estimation.average
    if sums is None and not snapshot.model.spec.modifiers:
        return []
    moments = snapshot.accumulator.sums.jacobian[:, 0, 0].T
    mean_modifiers = moments / (moments[0] + 1e-300)  # a column for each arm and outcome
    if sums is None:
        # Ratios do not add up, so theirs is the fitted ratio at the modifiers' mean.
        return [
            replace(at.effects[own], term="average") for own, at in enumerate(snapshot.at(mean_modifiers))
        ]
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
    at_mean, _ = snapshot.delta_method.effects_at(mean_modifiers)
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
