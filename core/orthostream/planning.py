"""How many units and days a test will need, from past data.

The past units are split at random and estimated as a test would be, so windows, caps, ratios, clusters and the
gain from covariates all count as they will. Standard errors then shrink with the root of the size.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from orthostream.data.changes import event_time
from orthostream.data.layout import Batch, Layout
from orthostream.data.readers import Reader
from orthostream.data.readers.completion import complete, draft_rules
from orthostream.data.readers.files import open_frame
from orthostream.errors import InputError, SpecError
from orthostream.estimator import separate_code
from orthostream.inference.confidence_sequence import Boundary
from orthostream.result import Effect
from orthostream.result.plan import Plan, Requirement
from orthostream.spec import Outcome, Spec, absolute, as_size
from orthostream.spec.keywords import Moment, SpecKeywords
from orthostream.stream import Stream
from orthostream.tables.whole import finish

_DAY = 86_400
_HALVES = {"control": 0.5, "other": 0.5}
_MADE_UP_ARM = "arm of the plan"


def plan(
    table: object,
    *,
    detect: float | str | None = None,
    units_per_day: float | None = None,
    power: float = 0.8,
    sheet: str | None = None,
    until: Moment | None = None,
    **spec: Unpack[SpecKeywords],
) -> Plan:
    """The size of the test that `spec` describes. The past data need no arms.

    The effect to detect is an outcome's own `detect`, or else this one, or else its `margin`. The pace is that of
    the past data, unless `units_per_day` gives another.
    """
    if not 0.5 <= power < 1:
        raise SpecError("power: give a chance from 0.5 to under 1, such as 0.8")
    if units_per_day is not None and not 0 < units_per_day < math.inf:
        raise SpecError("units_per_day: give a number above 0")
    if spec.get("source") is not None:
        raise SpecError(
            "plan does not read a source; give it a table with a column for each outcome, and name any unit and time"
        )
    fields, code = separate_code({name: value for name, value in spec.items() if value is not None})
    planned = _planned_test(fields)
    asked = _asked(planned, _size(detect))
    trial, batch = _split_at_random(table, fields, sheet)
    stream = finish(
        Stream(trial, code, finished=True, history=False, until=event_time(trial, "until", until)), batch
    )
    result, admission = stream.result(), stream.state.admission
    enrolled = result.n + result.counts.get("missing_outcome", 0)
    if units_per_day is None and (span := admission.timeline.enrolment()) and span[1] > span[0]:
        units_per_day = enrolled * _DAY / _covered(span, batch.values[:, stream.layout.time])
    waiting = admission.ledger.open_windows() if admission.ledger else np.zeros(stream.layout.outcomes.stop)
    requirements = [
        _requirement(planned, outcome, size, effect, enrolled - waiting[column], power, units_per_day)
        for outcome, size, effect, column in zip(
            planned.outcomes, asked, result.effects, stream.layout.outcome_columns[:, 0], strict=True
        )
        if size
    ]
    units, unadjusted = (
        max(getattr(r, name) for r in requirements) for name in ("units", "unadjusted_units")
    )
    days = [max(getattr(r, name) or 0 for r in requirements) or None for name in ("days", "unadjusted_days")]
    return Plan(units, days[0], unadjusted, days[1], units_per_day, power, requirements)


def _planned_test(fields: Mapping[str, Any]) -> Spec:
    arms = fields.get("allocation") or fields.get("arms") or _HALVES
    allocation = fields.get("allocation") or dict.fromkeys(arms, 1 / len(arms))
    named = fields.get("control") if arms is not _HALVES else None
    split = {"allocation": allocation, "control": next(iter(allocation)) if named is None else named}
    spec = Spec.parse({"treatment": _MADE_UP_ARM, **fields, **split, "propensity": None})
    shares = spec.shares(spec.allocation)
    if not spec.has_verdict:
        raise SpecError(
            f"plan sizes a randomised test of model 'ate', not {spec.model!r}; leave the model out"
        )
    if not shares[0] or not any(shares[1:]):
        raise SpecError("allocation: to plan a test, give a share to the control and to another arm")
    return spec


def _size(detect: float | str | None) -> float | str | None:
    try:
        return None if detect is None else as_size(detect)
    except ValueError as error:
        raise SpecError(f"detect: {error}") from None


def _asked(spec: Spec, detect: float | str | None) -> list[float | str | None]:
    """A guardrail is planned for its margin, which it must be able to rule out."""
    sizes = [o.detect or (detect if o.role == "goal" else None) or o.margin for o in spec.outcomes]
    if not any(absolute(size, 1) for size in sizes):
        raise SpecError('give detect, the smallest effect that the test must find, as 0.5 or "2%"')
    return [size if absolute(size, 1) else None for size in sizes]


def _split_at_random(table: object, fields: Mapping[str, Any], sheet: str | None) -> tuple[Spec, Batch]:
    """Every row is an exposure, unless the table has the treatment's column: then only its rows with a value are."""
    treatment = fields.get("treatment", _MADE_UP_ARM)
    split = {"allocation": _HALVES, "control": "control", "arms": None, "propensity": None, "segments": None}
    fields = {**fields, **split, "treatment": treatment}
    frame = open_frame(table, draft := draft_rules(fields), sheet)
    (name,) = draft.spec.treatments
    exposed = np.ones(frame.rows, bool)
    if name in frame.columns:
        exposed = np.array(
            [value not in (None, "") and value == value for value in frame.columns[name].to_pylist()], bool
        )
    arms = pa.array(np.full(frame.rows, "control"), mask=~exposed)
    frame = replace(
        frame, columns=frame.columns | {name: arms}, header=list(dict.fromkeys([*frame.header, name]))
    )
    spec = complete(fields, draft, frame)
    layout = Layout(spec)
    batch, rng = Reader(layout).read_frame(frame), np.random.default_rng(spec.seed)
    key = layout.unit if layout.cluster is None else layout.cluster
    groups = np.arange(len(batch)) if key is None else np.unique(batch.values[:, key], return_inverse=True)[1]
    batch.values[:, layout.arm] += rng.integers(2, size=len(batch))[groups]
    return spec, batch


def _covered(span: tuple[float, float], times: Any) -> float:
    """The seconds that the exposures cover. Times that are whole days stand for all of their last day too."""
    return span[1] - span[0] + _DAY * bool(np.all(times[times == times] % _DAY == 0))


def _requirement(
    spec: Spec,
    outcome: Outcome,
    asked: float | str,
    effect: Effect,
    units: float,
    power: float,
    pace: float | None,
) -> Requirement:
    """`units` are those behind the effect, whether or not they had a value."""
    mean = (
        None
        if effect.estimate is None or effect.control_mean is None
        else effect.control_mean + effect.estimate / 2
    )
    if effect.std_error is None or not (size := absolute(asked, mean)):
        reason = effect.reason or "its mean is 0"
        raise InputError(f"the past data cannot size a test of {outcome.name!r}: {reason}; give more of them")
    control, *others = spec.shares(spec.allocation)
    others = [share for share in others if share]
    error = effect.std_error * math.sqrt((1 / control + 1 / min(others)) / 4)
    deciding = sum(o.role != "secondary" for o in spec.outcomes) * len(others)
    family = max(deciding, 1) if spec.correction == "bonferroni" else 1
    removed = max(effect.variance_removed or 0, 0)
    t = size / error * np.sqrt([1, 1 - removed])
    with_value = Boundary(spec.alpha, spec.planned_size, effect.n, family).size_to_detect(t, power)
    needed = [max(math.ceil(rows * units / effect.n), spec.min_size) for rows in with_value.tolist()]
    window = end if math.isfinite(end := spec.window_of(outcome)[1]) else 0
    days = [max(count / pace + window / _DAY, spec.min_duration / _DAY) if pace else None for count in needed]
    return Requirement(outcome.name, mean, size, needed[0], days[0], needed[1], days[1], removed)
