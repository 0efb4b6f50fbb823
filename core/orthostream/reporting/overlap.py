"""Problems of overlap: rows that have no comparison in another arm."""

from collections.abc import Iterator
from datetime import UTC, datetime

import numpy as np

from orthostream.inference.allowance import LoneGroup
from orthostream.learners.axes import Axis, labels_on
from orthostream.learners.calendar import CYCLES, PERIODS, WEEKDAYS, units_of
from orthostream.models.arms import ArmModel
from orthostream.models.averages import EffectOnTreated
from orthostream.models.overlap import OverlapEffect
from orthostream.reporting.effects import Snapshot
from orthostream.result import Problem
from orthostream.spec.labels import listed

_FEWEST_TO_JUDGE = 60
_FEWEST_FOR_TAILS = 1000
_OFFER = " Model 'ato' gives the effect among the rows that do have a comparison."
# A group matters if an effect that is unusual by so many of the residuals' standard deviations would move the
# estimate by its standard error. It is serious at the first, if it is also too large to be merely unlucky.
_ORDINARY_EFFECT, _LARGE_EFFECT, _SURELY_ALONE = 1.0, 10.0, 150


def overlap_problems(snapshot: Snapshot) -> Iterator[Problem]:
    if isinstance(snapshot.model, OverlapEffect):  # it gives no weight to rows without a comparison
        return
    offer = "" if snapshot.model.spec.instrument else _OFFER
    bias = snapshot.state.bias(snapshot.model)
    groups = bias.measured.lone_groups if bias and bias.measured else []
    on_treated = isinstance(snapshot.model, EffectOnTreated)
    groups = [group for group in groups if not (on_treated and group.arm)]
    largest = max(groups, key=lambda group: group.rows, default=None)
    if (thin := _small_propensities(snapshot)) is not None:
        seen, mend = thin
        yield Problem(
            "poor_overlap",
            f"{seen} {_described(snapshot, largest) + ' ' if largest else ''}{mend}{offer}",
            True,
        )
    elif largest:
        sizes = snapshot.accumulator.sizes
        share = largest.rows / max(sizes[1:].sum() if on_treated else sizes.sum(), 1)
        reach = share / np.sqrt(1 / max(sizes[0], 1) + 1 / max(sizes[1:].max(), 1))
        if reach * _LARGE_EFFECT > 1:
            serious = bool(reach * _ORDINARY_EFFECT > 1 and largest.largest >= _SURELY_ALONE)
            mend = "Their effect is a guess from other rows. Leave them out, or give some of them that arm."
            yield Problem(
                "poor_overlap" if serious else "no_comparison",
                f"{_described(snapshot, largest)} {mend}{offer}",
                serious,
            )


def _described(snapshot: Snapshot, group: LoneGroup) -> str:
    if group.axes[0].view == "index":
        names = listed(snapshot.model.layout.columns[axis.source].name for axis in group.axes)
        where = f"a combination of {names} is in one range"
    else:
        where = " and ".join(
            _condition(snapshot, axis, *ends) for axis, ends in zip(group.axes, group.ranges, strict=True)
        )
    others = ", or in groups like it," if group.rows > group.largest else ""
    arm = (snapshot.model.spec.arms or [])[group.arm]
    return f"None of {group.rows:,} rows in which {where}{others} had arm {arm!r}."


def _condition(snapshot: Snapshot, axis: Axis, low: float, high: float) -> str:
    name = repr(snapshot.model.layout.columns[axis.source].name)
    if np.isnan(low):
        return f"{name} is missing"
    if axis.view == "category":
        label = snapshot.state.admission.labels.get(low)
        return f"{name} is {label!r}" if label else f"{name} has one particular level"
    is_span = axis.view in PERIODS or (axis.view == "bins" and _is_date(snapshot, axis.source))
    units = units_of(low) if is_span and units_of(low) == units_of(high) else None
    if is_span or axis.view in ("bins", "value"):
        first, last = (_shown(end, units) for end in (low, high))
        return f"{name} is {first}" if first == last else f"{name} is from {first} to {last}"
    if axis.view in CYCLES:
        moment = datetime.fromtimestamp(low / axis.size, UTC)
        return f"{name} has the same {axis.view} as {moment:%Y-%m-%d %H:%M}"
    place = int(labels_on(axis, np.array([low]), np.zeros(0))[0])
    if axis.view == "cycle":
        return f"{name} is {place} more than a multiple of {axis.size}"
    shown = WEEKDAYS[place] if axis.view == "weekday" else place + (axis.view != "hour")
    return f"the {axis.view} of {name} is {shown}"


def _is_date(snapshot: Snapshot, source: int) -> bool:
    assert snapshot.state.fit
    encoder = snapshot.state.fit.encoder
    return source in encoder.sources[list(encoder.dated)]


def _shown(value: float, units: int | None) -> str:
    if units:
        return f"{datetime.fromtimestamp(value / units, UTC):%Y-%m-%d}"
    return f"{value:.10g}" if value % 1 == 0 else f"{value:.6g}"


def _small_propensities(snapshot: Snapshot) -> tuple[str, str] | None:
    """What was seen and what to do, if many rows have almost no chance of some arm."""
    model, fit = snapshot.model, snapshot.state.fit
    if not isinstance(model, ArmModel) or fit is None or "clipped" not in fit.audit.means:
        return None
    if fit.audit.rows < _FEWEST_TO_JUDGE:
        return None
    means, tolerated = fit.audit.means, 0.03 + fit.audit.rows**-0.5
    clipped, (treated, treated_clipped) = means["clipped"], means["treated"]
    # An overfitted propensity is contradicted by held-out rows that do receive the arm.
    believed = means.get("clipped in arm", 0 * clipped) <= 0.025 * clipped + 1 / fit.audit.rows
    clipped, att_share = clipped * believed, believed[0] * treated_clipped / max(treated, 1e-12)
    own, constant = fit.audit.losses["propensity"].sum(axis=1)
    if fit.audit.rows < _FEWEST_FOR_TAILS and own < 0.3 * constant:
        # A fit to few rows is too shrunken to reach the floor, but it still foretells the arm.
        clipped, att_share = means["histogram"][:, :3].sum(axis=1), 1.0
    shares, whom = ([att_share], "treated rows") if isinstance(model, EffectOnTreated) else (clipped, "rows")
    arms = model.spec.arms or []
    thin = [arm for arm, share in enumerate(shares) if share > tolerated and snapshot.accumulator.sizes[arm]]
    if not thin:
        return None
    seen = " and ".join(
        f"{shares[k]:.0%} of {whom} have almost no chance of arm {arms[k]!r}" for k in thin[:3]
    )
    mend = "Restrict the events to those that could receive any arm"
    if not isinstance(model, EffectOnTreated) and not model.spec.instrument and att_share <= tolerated:
        mend += ", or use model 'att': the treated rows do have comparable controls"
    return f"Given their covariates, {seen}, so their effect is a guess.", f"{mend}."
