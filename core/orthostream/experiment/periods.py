"""Finding a ramp in a finished table that declares no split, so that the estimate can adjust for it."""

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.numerics.arrays import Array
from orthostream.spec import Spec

_CLEAR = 30.0  # a likelihood-ratio statistic; the best of all cuts of a steady split passes it once in 50,000
_MOST_PERIODS = 40
_SAMPLED_ROWS = 400_000


def with_periods(spec: Spec, batch: Batch) -> tuple[Spec, Batch, int]:
    """If the arms' shares change over time, the time and its periods become covariates. Also returns how many.

    The periods take out each step exactly, and the time itself serves a gradual change.
    """
    layout = Layout(spec)
    may_adjust = "covariates" in spec.declaration.fields and not spec.randomised
    if not may_adjust or layout.time is None or layout.arm is None or spec.time in spec.covariates:
        return spec, batch, 0
    starts = _starts(*_assignments(layout, batch.values), layout.arms)
    if not len(starts):
        return spec, batch, 0
    name, times = f"period of {spec.time}", batch.values[:, layout.time]
    added = [name] if spec.time in spec.modifiers else [name, spec.time]
    fields = {"covariates": [*added, *spec.covariates], "categorical": [*spec.categorical, name]}
    columns = [np.searchsorted(starts, times, "right") + 1.0, times][: len(added)]
    values = np.column_stack([*columns, batch.values])
    return Spec.parse(spec.to_dict() | fields), Batch(values, batch.labels), len(starts) + 1


def _assignments(layout: Layout, values: Array) -> tuple[Array, Array]:
    """The time and the arm of each independent assignment, in order of time."""
    rows = np.flatnonzero(~np.isnan(values[:, layout.arm] + values[:, layout.time]))
    key = layout.unit if layout.cluster is None else layout.cluster
    if key is None:
        rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
    else:  # keys are hashes, so this samples whole units
        rows = rows[
            (values[rows, key].view(np.uint64) >> np.uint64(8)) % (1 + len(rows) // _SAMPLED_ROWS) == 0
        ]
    rows = rows[values[rows, layout.time].argsort(kind="stable")]
    if key is not None:
        rows = rows[np.sort(np.unique(values[rows, key], return_index=True)[1])]
    return values[rows, layout.time], values[rows, layout.arm]


def _starts(times: Array, arm: Array, arms: int) -> Array:
    """Binary segmentation: cut where two splits fit far better than one, and then look within each part."""
    edges = np.append(np.unique(times, return_index=True)[1], len(times))
    counts = np.array([np.r_[0, np.cumsum(arm == k)][edges] for k in range(arms)])
    cuts, parts = list[int](), [(0, len(edges) - 1)]
    while parts and len(cuts) + 1 < _MOST_PERIODS:
        low, high = parts.pop(0)
        if high - low < 2:
            continue
        whole, before = counts[:, [high]] - counts[:, [low]], counts[:, low + 1 : high] - counts[:, [low]]
        gain = 2 * (_log_likelihood(before) + _log_likelihood(whole - before) - _log_likelihood(whole))
        if gain.max() > _CLEAR + 3 * (arms - 2):
            cuts.append(low + 1 + int(gain.argmax()))
            parts += [(low, cuts[-1]), (cuts[-1], high)]
    return times[edges[sorted(cuts)]] if cuts else times[:0]


def _log_likelihood(counts: Array) -> Array:
    return (counts * np.log(np.maximum(counts, 1) / counts.sum(axis=0))).sum(axis=0)
