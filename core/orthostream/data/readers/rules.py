"""How each of a layout's columns is read, and what makes an event valid."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Layout
from orthostream.data.readers import cells
from orthostream.data.readers.cells import MAX_NUMBER, BadCell
from orthostream.data.readers.names import lookalike, require_columns

Record = tuple[Any, ...]  # one event's values, in the order of some names
# Stands for a key that the event lacks: missing, like any NaN, yet told from a null by identity.
ABSENT = float("nan")

_RANGES = {
    "nonnegative": (0.0, MAX_NUMBER, "is out of range; this model needs an outcome from 0 to 1e100"),
    "fraction": (0.0, 1.0, "is out of range; this model needs an outcome from 0 to 1"),
    "weight": (0.0, MAX_NUMBER, "is not a sampling weight; give a number from 0 to 1e100"),
    "probability": (1 / MAX_NUMBER, 1.0, "is not a probability; give a number above 0 and at most 1"),
}
_ANY_NUMBER = (-MAX_NUMBER, MAX_NUMBER, "is infinite or beyond ±1e100; correct it, or leave it empty")
_READERS: dict[str, Callable[[Any], float]] = {
    "category": cells.category,
    "level": lambda value: cells.hashed_label(value)[0],
    "identifier": cells.identifier,
    "time": cells.time,
    "covariate": cells.covariate,
}


@dataclass
class Field:
    """One column of the matrix. Its kind is the layout's, or `covariate`: a number that may be a date."""

    kind: str
    position: int = 0
    name: str = ""
    arms: Sequence[str] = ()
    role: str | None = None  # set if its value may not be missing
    given: int | None = None  # that applies only to events which have a value at this position

    def __post_init__(self) -> None:
        kind = self.kind
        self.read = (
            partial(cells.arm, tuple(self.arms)) if kind == "arm" else _READERS.get(kind, cells.number)
        )
        self.is_label = kind in ("arm", "category", "level", "identifier")
        self.is_number = not self.is_label and kind != "time"
        self._low, self._high, self._complaint = _RANGES.get(kind, _ANY_NUMBER)

    def excludes(self, values: Any) -> Any:
        return (values < self._low) | (values > self._high)

    def is_faulty(self, values: Any) -> Any:
        """Given one event's values, or a column for each field."""
        value, given = values[self.position], 0 if self.given is None else values[self.given]
        return (
            self.excludes(value) | ((value != value) & (given == given))
            if self.role
            else self.excludes(value)
        )

    def refusal(self, cell: Any, typed: Any) -> BadCell:
        """Why a faulty cell, which was `typed` before any local style was rewritten, is refused."""
        try:
            cells.as_text(cell)  # which refuses a list or an object
            is_missing = math.isnan(self.read(cell))
        except BadCell as bad:
            return BadCell(bad.message.replace(cells.shown(cell), cells.shown(typed), 1), bad.error)
        if is_missing:
            events = "every event" if self.given is None else "every event with a treatment"
            return BadCell(f"the {self.role} is missing; give one in {events}")
        return BadCell(f"{cells.shown(typed)} {self._complaint}")


class Rules:
    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        self.spec = spec = layout.spec
        self.width = layout.width
        roles = dict.fromkeys(layout.modifiers, ("modifier", None)) if only_modifiers else _roles(layout)
        self.fields = []
        for at in layout.effect_inputs if only_modifiers else range(layout.width):
            column = layout.columns[at]
            kind = "covariate" if column.kind == "number" and at < layout.covariates.stop else column.kind
            self.fields.append(Field(kind, at, column.name, spec.arms or (), *roles.get(at, (None, None))))
        self.names = list(dict.fromkeys(field.name for field in self.fields))
        others = {field.name for field in self.fields if not field.is_number}
        self.number_names = [name for name in self.names if name not in others]
        undated = {field.name for field in self.fields if field.kind not in ("time", "covariate")}
        self.date_names = [name for name in self.names if name not in undated]
        self.bounded = [field for field in self.fields if field.kind in _RANGES]
        self.required = [field for field in self.fields if field.role]
        self.outcomes = [column.name for column in layout.columns[layout.outcomes]]
        # An event needs at least one key of each group, even if its value is null.
        self.key_groups = [self.outcomes, *([name] for name in [*spec.treatments, spec.instrument] if name)]
        if only_modifiers:
            self.key_groups = [] if roles else [[name] for name in self.names]
        elif spec.unit:
            self.key_groups = []
        elif spec.surrogates:  # an event has a treatment, and a taught row an outcome
            self.key_groups = [[*spec.treatments, *self.outcomes], *([name] for name in spec.surrogates)]
        self.absent = dict.fromkeys(self.names) | dict.fromkeys(chain(*self.key_groups), ABSENT)

    def require(self, present: Collection[str], header: Sequence[str]) -> None:
        """Refuse a table that lacks a column which it must have."""
        if any(name not in present for name in self.names):
            spared = self.spared(present, header)
            require_columns([name for name in self.names if name not in spared], present, header)

    def spared(self, present: Collection[str], header: Sequence[str]) -> Collection[str | None]:
        """With a unit, a table may hold only outcomes, or only exposures; with surrogates, only taught rows."""
        spec, outcomes = self.spec, set(self.outcomes)
        keys = {spec.unit, spec.time, spec.event_id}
        others = set(present) - keys
        if spec.surrogates and others & outcomes and spec.treatments[0] not in present:
            return {*spec.treatments, spec.propensity, spec.weights, spec.cluster, *keys}
        if spec.surrogates:
            return outcomes
        if not (spec.unit and others and outcomes <= set(self.names)):
            return ()
        if others <= outcomes:
            return set(self.names) - keys
        is_misspelt = any(lookalike(name, present, header, 0.8) for name in outcomes)
        return () if others & outcomes or is_misspelt else outcomes

    def first_fault(self, values: NDArray[np.float64]) -> tuple[int, Field] | None:
        """The first value that is out of range or may not be missing. Gives all the NaNs the same bits."""
        suspects = self.bounded
        if not (values.min() >= -MAX_NUMBER and values.max() <= MAX_NUMBER):
            np.putmask(values, np.isnan(values), math.nan)
            is_wild = max(-np.fmin.reduce(values, None), np.fmax.reduce(values, None)) > MAX_NUMBER
            suspects = self.fields if is_wild else suspects + self.required
        faults = [(int(rows.argmax()), f) for f in suspects if (rows := f.is_faulty(values.T)).any()]
        return min(faults, key=lambda fault: (fault[0], bool(fault[1].role)), default=None)


def _roles(layout: Layout) -> Mapping[int | None, tuple[str, int | None]]:
    """The `role` and `given` of each position that may not be missing."""
    treated, by_unit, surrogates = layout.assigned, layout.unit is not None, layout.spec.surrogates
    return {
        layout.unit: ("unit", None),
        layout.time if by_unit else None: ("time", None),
        layout.event_id: ("event id", treated if surrogates else None),
        layout.cluster: ("cluster", treated if by_unit or surrogates else None),
        layout.propensity: ("propensity", treated),
        layout.weight: ("weight", treated),
    }


def lacks_key(record: Record, slots: list[int]) -> bool:
    """Given where an event has its values for one of the `key_groups`."""
    return all(record[slot] is ABSENT for slot in slots)
