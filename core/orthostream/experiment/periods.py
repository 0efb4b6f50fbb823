"""Finding a ramp in a finished table that declares no split, so that the estimate can adjust for it."""

from dataclasses import dataclass

import numpy as np

from orthostream.data.layout import Layout
from orthostream.errors import InputError
from orthostream.numerics.arrays import Array
from orthostream.spec import Spec
from orthostream.spec.durations import as_date

_CLEAR = 30.0  # a likelihood-ratio statistic; the best of all cuts of a steady split passes it once in 50,000
_MOST_PERIODS = 40
_SAMPLED_ROWS = 400_000


@dataclass
class Periods:
    """Stretches of time with different shares. They take out each step exactly; the time serves a gradual change."""

    starts: Array  # of all but the first
    spec: Spec  # with the period and the time as its first covariates
    time: int  # the column that the time has without them
    added: int  # how many columns that is, since the time may be a modifier already

    @classmethod
    def find(cls, layout: Layout, sample: Array) -> "Periods | None":
        """`sample` is made of `assignments`."""
        spec, sample = layout.spec, _earliest(sample)
        starts = _starts(sample[:, 0], sample[:, 1], layout.arms)
        if not len(starts) or layout.time is None:
            return None
        if spec.quantiles:
            raise InputError(
                f"the arms' shares change at {as_date(starts[0])}, as in a ramp, and a quantile needs to know the"
                " split. Give each row's propensity, or declare each split to an Estimator with set_allocation"
            )
        name = f"period of {spec.time}"
        added = [name] if spec.time in spec.modifiers else [name, spec.time]
        fields = {"covariates": [*added, *spec.covariates], "categorical": [*spec.categorical, name]}
        return cls(starts, Spec.parse(spec.to_dict() | fields), layout.time, len(added))

    def __len__(self) -> int:
        return len(self.starts) + 1

    def added_to(self, values: Array) -> Array:
        times = values[:, self.time]
        columns = [np.searchsorted(self.starts, times, "right") + 1.0, times]
        return np.column_stack([*columns[: self.added], values])


def may_ramp(layout: Layout) -> bool:
    spec = layout.spec
    may_adjust = "covariates" in spec.declaration.fields and not spec.randomised
    return (
        may_adjust and layout.time is not None and layout.arm is not None and spec.time not in spec.covariates
    )


def assignments(layout: Layout, values: Array, exposures: int) -> Array:
    """The time, the arm and any key of a sample of the assignments, in a table with about so many `exposures`."""
    assert layout.time is not None
    assert layout.arm is not None
    rows = np.flatnonzero(~np.isnan(values[:, layout.arm] + values[:, layout.time]))
    stride = 1 + exposures // _SAMPLED_ROWS
    key = layout.unit if layout.cluster is None else layout.cluster
    if key is None:
        return values[rows[::stride]][:, [layout.time, layout.arm]]
    rows = rows[(values[rows, key].view(np.uint64) >> np.uint64(8)) % stride == 0]  # keys are hashes
    return _earliest(values[rows][:, [layout.time, layout.arm, key]])


def _earliest(sample: Array) -> Array:
    """In order of time, and only the first for each unit or cluster."""
    sample = sample[sample[:, 0].argsort(kind="stable")]
    return sample if sample.shape[1] == 2 else sample[np.sort(np.unique(sample[:, 2], return_index=True)[1])]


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
