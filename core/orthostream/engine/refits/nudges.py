"""From what the bias check's regression found to a change in any model's scores, by a small step in its nuisances."""

import numpy as np

from orthostream.data.observations import Rows
from orthostream.engine.refits.stages import Stage
from orthostream.learners.predictor import Regress
from orthostream.models.base import Model, Nuisances
from orthostream.numerics.arrays import Array

NUDGE = 1e-3
Piece = tuple[list[int], slice | Array, Stage]  # some targets, the rows that have them, and their stage


def joined_stage(pieces: list[Piece], shape: tuple[int, ...]) -> Stage:
    """Over all targets and rows, with zeros where a target is missing."""
    by_row = any(stage.slopes.shape[2] > 1 for *_, stage in pieces)
    errors = np.zeros(shape)
    slopes = np.zeros((len(errors), pieces[0][2].slopes.shape[1], shape[1] if by_row else 1))
    for targets, rows, stage in pieces:
        for target, error, slope in zip(targets, stage.errors, stage.slopes, strict=True):
            errors[target, rows] = error
            slopes[target][:, rows if by_row else slice(None)] = slope
    return Stage(errors, slopes)


def uncontrasted(
    tasks: dict[str, Regress], g: Nuisances, without: Nuisances, outcomes: tuple[str, ...]
) -> Nuisances:
    """The arms' differences, moved a little towards those `without` some levels, where the regression starts."""
    moved = {}
    for name in outcomes:
        if (by := tasks[name].by) is not None:
            change = without[name] - g[name]
            moved[name] = g[name] + NUDGE * (change - np.take_along_axis(change, by[None, None], axis=0))
    return moved


def nudged(
    tasks: dict[str, Regress], g: Nuisances, assignment: str, outcomes: tuple[str, ...], stage: Stage
) -> Nuisances:
    """The outcomes' nuisances, each moved a little towards its estimated error."""
    moved, end = {}, 0
    for name in outcomes:
        task = tasks[name]
        own = slice(end, end := end + len(task.targets))
        error, slopes = stage.errors[own], stage.slopes[own]
        if task.by is not None:  # each arm's mean also takes the assignment's slope
            control = error - np.einsum("tan,an->tn", slopes, g[assignment][-slopes.shape[1] :])
            error = control + np.insert(slopes.swapaxes(0, 1), 0, 0, axis=0)
        moved[name] = g[name] + NUDGE * error
    return moved


def responses(model: Model, rows: Rows, g: Nuisances, trials: list[Nuisances], theta: Array) -> Array:
    """How far each nudge lowers the sum of the rows' scores."""
    totals = [
        sum(score.gradient.sum(axis=-1) for score in model.summed_scores(rows, each, theta))
        for each in (g, *trials)
    ]
    return totals[0] - np.array(totals[1:])
