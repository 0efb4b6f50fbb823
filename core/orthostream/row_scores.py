"""`scores`: each row's cross-fitted nuisances and score, for analyses of the user's own."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import Rows
from orthostream.data.readers.completion import draft_rules
from orthostream.data.readers.files import load_frame
from orthostream.engine.refits.effect_models import judge_in_stages
from orthostream.engine.refits.refit import FEWEST_TO_LEARN, Job, steady_arithmetic
from orthostream.engine.refits.short import learn_in_folds
from orthostream.engine.refits.training import Trainer
from orthostream.errors import InputError, SpecError
from orthostream.estimator import separate_code
from orthostream.ingest.admission import Admission
from orthostream.learners.predictor import LEARNERS, scikit_learner
from orthostream.models import model_for
from orthostream.models.arms import ArmModel
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances
from orthostream.models.conditional import ConditionalEffect
from orthostream.models.difference import MeanDifference
from orthostream.models.uplift import EFFECT, Uplift
from orthostream.numerics.arrays import Array
from orthostream.optim import newton
from orthostream.optim.score import Totals
from orthostream.progress import unseen
from orthostream.spec import Spec
from orthostream.spec.keywords import SpecKeywords
from orthostream.tables.fitting import all_rows
from orthostream.tables.inputs import LocalInput
from orthostream.tables.parts import Spool
from orthostream.tables.survey import TableSurvey
from orthostream.tables.whole import check_table, with_periods

Columns = Iterator[tuple[str, Array]]


def scores(table: object, **spec: Unpack[SpecKeywords]) -> Any:
    """A table of the same kind and row order, with each row's cross-fitted nuisances and its `score`.

    The scores' mean is the estimate before any correction for bias, and their spread gives its sampling error.
    A row that `fit` would skip has no values.
    """
    fields, code = separate_code(spec)
    parsed, batch = _load(table, fields)
    if parsed.unit or parsed.takes_taught_rows:
        raise SpecError("scores needs an observation in each row; remove unit, schedule and surrogates")
    if parsed.quantiles:
        raise SpecError("scores has none for a quantile; remove quantile, or leave that outcome out")
    parsed, batch, periods = with_periods(parsed, batch, code)
    layout = Layout(parsed)
    model, number = model_for(layout, code.loss), layout.add_row_numbers()
    check_table(model, batch)
    admission = Admission.start(layout, finished=True)
    admission.periods = len(periods or ())
    numbered = Batch(np.column_stack([batch.values, np.arange(len(batch))]), batch.labels)
    values = admission.admit(layout, numbered)[0].complete.values
    if len(values) < FEWEST_TO_LEARN:
        raise InputError(f"scores needs at least {FEWEST_TO_LEARN} rows that have a treatment and an outcome")
    learner = LEARNERS[parsed.learner] if code.learner is None else scikit_learner(code.learner)
    job = Job(
        Trainer(model, learner, code.nuisances),
        [values],
        len(values),
        admission.assignment.allocations,
        False,
    )
    with steady_arithmetic():
        fit, _, pilot, rows, features, g = learn_in_folds(job, admission.labels)
        judge_in_stages(job.trainer, fit.folds, rows, features, g)
        found = dict([*_scores(model, rows, g, pilot, admission.labels), *_nuisances(model, rows, g)])
    columns = np.full((len(found), len(batch)), np.nan)
    columns[:, values[:, number].astype(np.int64)] = list(found.values())
    return _like(table, dict(zip(found, columns, strict=True)))


def _load(table: object, fields: Mapping[str, Any]) -> tuple[Spec, Batch]:
    """Every row in memory. Those of a folder or a glob follow the order of its files' paths."""
    draft = draft_rules(fields)
    with Spool() as spool:
        source = LocalInput(table, draft, None, spool, unseen)
        if source.whole is not None:
            return load_frame(source.whole, fields, draft, source.from_files)
        survey = TableSurvey.of(source, fields, draft)
        return survey.layout.spec, Batch(all_rows(source, survey), survey.sample.labels)


def _scores(model: Model, rows: Rows, g: Nuisances, theta: Array, labels: dict[float, str]) -> Columns:
    """Each effect plus the row's influence on it. Where the effect varies, that is the doubly robust difference."""
    if isinstance(model, ConditionalEffect | Uplift):
        model, theta = MeanDifference(model.layout), theta[..., :1]
    summed = partial(model.summed_scores, rows, g)
    theta = newton.solve(summed, theta, model.linear, model.bound).theta
    totals = Totals.of(summed(theta), theta.shape)
    present = ~np.isnan(rows.y[model.layout.outcome_columns[:, 0]])
    present = np.repeat(present, len(theta) // len(present), axis=0)
    counts = (present * (1 if rows.weight is None else rows.weight)).sum(axis=1)
    gradient = np.concatenate(
        [model.score(*piece, theta).gradient for piece in model.pieces(rows, g)], axis=-1
    )
    influence = (
        -counts[:, None, None, None] * newton.step(totals.gradient, totals.jacobian).inverse @ gradient
    )
    if isinstance(model, AverageEffect):
        means = theta[..., 0, None] + influence[:, :, 0]
        if model.is_ratio.any():  # by the delta method
            ratios = theta[:, :2] / theta[:, 2:]
            of_ratios = ratios + (influence[:, :2, 0] - ratios * influence[:, 2:, 0]) / theta[:, 2:]
            means = np.where(
                np.repeat(model.is_ratio, model.layout.arms - 1)[:, None, None], of_ratios, means[:, :2]
            )
        effects = np.diff(means, axis=1)
    else:
        effects = model.to_effects(rows.coordinates) @ (theta[:, 0, :, None] + influence[:, 0])
    names = model.names(rows.coordinates, labels)
    return _named("score", [list(name) for name in names], np.where(present[:, None], effects, np.nan))


def _nuisances(model: Model, rows: Rows, g: Nuisances) -> Columns:
    spec, arms = model.spec, model.spec.arms or []
    targets = [column for outcome in spec.outcomes for column in outcome.columns]
    if isinstance(model, ArmModel):
        chances = np.broadcast_to(rows.in_arm.mean(axis=1, keepdims=True), rows.in_arm.shape)
        if "propensity" in g:
            chances = model.propensities(g)
        elif spec.propensity and rows.probability is not None:  # of other arms, only two make it known
            chances = np.where(
                rows.in_arm, rows.probability, 1 - rows.probability if len(arms) == 2 else np.nan
            )
        elif spec.allocation:
            chances = rows.shares
        first = int(len(arms) == 2)
        yield from _named("propensity", [[arm] for arm in arms[first:]], chances[first:])
        if "outcome" in g:
            targets = [*targets, *spec.treatments][: g["outcome"].shape[1]]
            yield from _named("outcome", [[target, arm] for arm in arms for target in targets], g["outcome"])
        if EFFECT in g:
            effects = np.where(np.isinf(g[EFFECT][0]), np.nan, g[EFFECT][0])
            yield from _named(EFFECT, [[target, arm] for target in targets for arm in arms[1:]], effects)
        return
    for name, values in model.shown_nuisances(rows, g).items():
        values = values.reshape(-1, len(rows))
        parts = (
            targets if name == "outcome" else [name.term or "" for name in model.names(rows.coordinates, {})]
        )
        parts = (
            parts[: len(values)]
            if len(set(parts[: len(values)])) == len(values)
            else list(map(str, range(len(values))))
        )
        is_propensity = name == model.treatment_nuisance == "treatment" and len(arms) == 2
        yield from _named("propensity" if is_propensity else name, [[part] for part in parts], values)


def _named(stem: str, labels: list[list[Any]], values: Array) -> Columns:
    """A column for each row of `values`, named by only those of its labels that tell it from the others."""
    telling = [at for at, column in enumerate(zip(*labels, strict=True)) if len(set(column)) > 1]
    names = (":".join([stem, *(own[at] for at in telling)]) for own in labels)
    return zip(names, values.reshape(len(labels), -1), strict=True)


def _like(table: object, columns: dict[str, Array]) -> Any:
    import narwhals as nw

    if isinstance(table, Mapping):
        return columns
    arrow = pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
    if isinstance(table, list | tuple):
        return arrow.to_pylist()
    if isinstance(table, str | os.PathLike):
        return arrow.to_pandas() if find_spec("pandas") else arrow
    if nw.dependencies.is_pandas_dataframe(table):
        return arrow.to_pandas().set_axis(table.index)
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.LazyFrame) and frame.implementation.is_polars():
        own = nw.from_arrow(arrow, backend="polars")
        return (own.lazy() if isinstance(frame, nw.LazyFrame) else own).to_native()
    return arrow
