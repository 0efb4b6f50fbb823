"""How each of a layout's columns is read, and what makes an event valid."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Field:
    """One column of the matrix. Its kind is the layout's, or `covariate`: a number that may be a date."""

    position: int
    name: str
    kind: str
    read: Callable[[Any], float]
    low: float
    high: float
    complaint: str
    is_label: bool
    is_number: bool

    @classmethod
    def of_kind(cls, kind: str, position: int = 0, name: str = "", arms: Sequence[str] = ()) -> "Field":
        read = cells.Arms(arms).position if kind == "arm" else _READERS.get(kind, cells.number)
        is_label = kind in ("arm", "category", "level", "identifier")
        is_number = not is_label and kind != "time"
        return cls(position, name, kind, read, *_RANGES.get(kind, _ANY_NUMBER), is_label, is_number)

    def excludes(self, values: Any) -> Any:
        return (values < self.low) | (values > self.high)

    def refusal(self, cell: Any, typed: Any) -> BadCell:
        """Why a cell, which was `typed` before any local style was rewritten, is not a valid value."""
        try:
            self.read(cell)
        except BadCell as bad:
            return BadCell(bad.message.replace(cells.shown(cell), cells.shown(typed), 1), bad.error)
        return BadCell(f"{cells.shown(typed)} {self.complaint}")


@dataclass(frozen=True)
class Required:
    """A field that may not be missing: in any event, or in those that have a value at position `given`."""

    field: Field
    role: str
    given: int | None = None

    def is_unmet(self, values: Any) -> Any:
        """For one event's values, or for each event if they are columns."""
        value, given = values[self.field.position], 0 if self.given is None else values[self.given]
        return (value != value) & (given == given)

    def refusal(self) -> BadCell:
        events = "every event" if self.given is None else "every event with a treatment"
        return BadCell(f"the {self.role} is missing; give one in {events}")


class Rules:
    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        self.spec = spec = layout.spec
        self.width = layout.width
        self.fields = []
        for at, column in enumerate(layout.columns):
            kind = "covariate" if column.kind == "number" and at < layout.covariates.stop else column.kind
            self.fields.append(Field.of_kind(kind, at, column.name, spec.arms or ()))
        self.outcomes = [field.name for field in self.fields[layout.outcomes]]
        self.required = self._required(layout)
        # A table of later events needs only these columns and one of the outcomes.
        self._follow_up = [name for name in (spec.unit, spec.time, spec.event_id) if name and spec.unit]
        # An event needs at least one key of each group, even if its value is null.
        self.key_groups = [self.outcomes, *([name] for name in [*spec.treatments, spec.instrument] if name)]
        if spec.surrogates:  # an event has a treatment, and a taught row an outcome
            self.key_groups = [[*spec.treatments, *self.outcomes], *([name] for name in spec.surrogates)]
        if spec.unit:
            self.key_groups = []
        if only_modifiers:
            self.required = [Required(self.fields[position], "modifier") for position in layout.modifiers]
            self.fields = [self.fields[position] for position in layout.effect_inputs]
            self.key_groups = [] if self.required else [[field.name] for field in self.fields]
            self._follow_up = []
        self._keyed = {name for group in self.key_groups for name in group}
        self.names = list(dict.fromkeys(field.name for field in self.fields))
        others = {field.name for field in self.fields if not field.is_number}
        self.number_names = [name for name in self.names if name not in others]
        undated = {field.name for field in self.fields if field.kind not in ("time", "covariate")}
        self.date_names = [name for name in self.names if name not in undated]
        self.bounded = [field for field in self.fields if field.kind in _RANGES]

    def absent(self, name: str) -> float | None:
        """What stands for the value of a key that an event lacks."""
        return ABSENT if name in self._keyed else None

    def require(self, present: Collection[str], header: Sequence[str]) -> None:
        """Refuse a table that lacks a column which it must have."""
        if any(name not in present for name in self.names):
            require_columns(self.needed(present, header), present, header)

    def needed(self, present: Collection[str], header: Sequence[str]) -> list[str]:
        """With a unit, a table may hold only outcomes, or only exposures; with surrogates, only taught rows."""
        spec, has_outcome = self.spec, any(name in present for name in self.outcomes)
        others = set(present) - set(self._follow_up)
        spared: Collection[str | None] = ()
        if spec.surrogates:
            of_events = (
                *spec.treatments,
                spec.propensity,
                spec.weights,
                spec.cluster,
                spec.event_id,
                spec.time,
            )
            spared = of_events if has_outcome and spec.treatments[0] not in present else self.outcomes
        elif self._follow_up and others and others <= set(self.outcomes):
            return self._follow_up
        elif self._follow_up and others and not has_outcome:
            spared = (
                () if any(lookalike(name, present, header, 0.8) for name in self.outcomes) else self.outcomes
            )
        return [name for name in self.names if name not in spared]

    def _required(self, layout: Layout) -> list[Required]:
        treated, by_unit = layout.assigned, layout.unit is not None
        roles = [
            (layout.unit, "unit", None),
            (layout.time if by_unit else None, "time", None),
            (layout.event_id, "event id", treated if self.spec.surrogates else None),
            (layout.cluster, "cluster", treated if by_unit or self.spec.surrogates else None),
            (layout.propensity, "propensity", treated),
            (layout.weight, "weight", treated),
        ]
        return [Required(self.fields[at], role, given) for at, role, given in roles if at is not None]

    def first_fault(self, values: NDArray[np.float64], first_row: int) -> tuple[Field, int] | None:
        """The first value of a block that is out of range, by its field and index.

        Failing that, refuses a row that lacks a required value. Gives all the block's NaNs the same bits.
        """
        plain = values.min() >= -MAX_NUMBER and values.max() <= MAX_NUMBER
        suspects = self.bounded if plain or not (np.abs(values) > MAX_NUMBER).any() else self.fields
        outside = [(field, field.excludes(values[:, field.position])) for field in suspects]
        if faults := [(field, int(rows.argmax())) for field, rows in outside if rows.any()]:
            return min(faults, key=lambda fault: fault[1])
        if not plain:
            np.copyto(values, math.nan, where=np.isnan(values))
            for rule in self.required:
                if (unmet := rule.is_unmet(values.T)).any():
                    raise rule.refusal().at(first_row + int(unmet.argmax()), rule.field.name)
        return None


def lacks_key(values: Sequence[Any], slots: list[int]) -> bool:
    """Given where an event has its values for one of the `key_groups`."""
    return all(values[slot] is ABSENT for slot in slots)
