"""How each of a layout's columns is read, and what makes an event valid."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orthostream.data.layout import Layout
from orthostream.data.readers import cells
from orthostream.data.readers.limits import MAX_NUMBER
from orthostream.errors import InputError

_RANGES = {
    "nonnegative": (0.0, MAX_NUMBER, "is out of range; this model needs an outcome from 0 to 1e100"),
    "fraction": (0.0, 1.0, "is out of range; this model needs an outcome from 0 to 1"),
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

    @property
    def is_label(self) -> bool:
        return self.kind in ("arm", "category", "level", "identifier")

    @property
    def is_number(self) -> bool:
        return not self.is_label and self.kind != "time"

    def out_of_range(self, value: float, row: int) -> InputError:
        return InputError(f"{value:g} {self.complaint}", row=row, column=self.name)


@dataclass(frozen=True)
class Required:
    """A field that may not be missing: in any event, or in those that have a value at position `given`."""

    field: Field
    role: str
    given: int | None = None

    def missing(self, row: int) -> InputError:
        events = "every event" if self.given is None else "every event with a treatment"
        return InputError(
            f"the {self.role} is missing; give one in {events}", row=row, column=self.field.name
        )


class Rules:
    def __init__(self, layout: Layout, *, only_modifiers: bool = False) -> None:
        self.spec = spec = layout.spec
        self.width = layout.width
        self.fields = [_field(layout, position) for position in range(layout.width)]
        outcomes = [field.name for field in self.fields[layout.outcomes]]
        # An event needs at least one key of each group, even if its value is null.
        self.key_groups = [outcomes, *([name] for name in [*spec.treatments, spec.instrument] if name)]
        # A table of later events needs only these columns and one of the outcomes.
        self.follow_up = [name for name in (spec.unit, spec.time, spec.event_id) if name and spec.unit]
        self.outcomes = outcomes
        self.required = self._required(layout)
        if spec.unit or only_modifiers:
            self.key_groups = []
        if only_modifiers:
            self.fields = [self.fields[position] for position in layout.modifiers]
            self.required = [Required(field, "modifier") for field in self.fields]
            self.follow_up = []
        self.names = list(dict.fromkeys(field.name for field in self.fields))
        others = {field.name for field in self.fields if not field.is_number}
        self.number_names = [name for name in self.names if name not in others]
        undated = {field.name for field in self.fields if field.kind not in ("time", "covariate")}
        self.date_names = [name for name in self.names if name not in undated]
        self.bounded = [field for field in self.fields if field.kind in _RANGES]

    def needed(self, present: Collection[str]) -> list[str]:
        """The columns that a table must have, given those that it has."""
        others = set(present) - set(self.follow_up)
        return self.follow_up if self.follow_up and others and others <= set(self.outcomes) else self.names

    def _required(self, layout: Layout) -> list[Required]:
        treated = layout.treatments.start if layout.arm is None else layout.arm
        by_unit = layout.unit is not None
        roles = [
            (layout.unit, "unit", None),
            (layout.time if by_unit else None, "time", None),
            (layout.event_id, "event id", None),
            (layout.cluster, "cluster", treated if by_unit else None),
            (layout.propensity, "propensity", treated),
        ]
        return [Required(self.fields[at], role, given) for at, role, given in roles if at is not None]

    def check(self, values: NDArray[np.float64], first_row: int) -> None:
        """Refuse the first invalid row of a block, and give all its NaNs the same bits."""
        suspects = self.bounded
        if not (values.min() >= -MAX_NUMBER and values.max() <= MAX_NUMBER):
            missing = np.isnan(values)
            np.copyto(values, math.nan, where=missing)
            if (np.abs(values) > MAX_NUMBER).any():
                suspects = self.fields
            for rule in self.required:
                lacking = missing[:, rule.field.position]
                if rule.given is not None:
                    lacking = lacking & ~missing[:, rule.given]
                if lacking.any():
                    raise rule.missing(first_row + int(lacking.argmax()))
        for field in suspects:
            column = values[:, field.position]
            outside = (column < field.low) | (column > field.high)
            if outside.any():
                raise field.out_of_range(column[outside.argmax()], first_row + int(outside.argmax()))


def _field(layout: Layout, position: int) -> Field:
    column = layout.columns[position]
    kind = "covariate" if column.kind == "number" and position < layout.covariates.stop else column.kind
    read = cells.Arms(layout.spec.arms or []).position if kind == "arm" else _READERS.get(kind, cells.number)
    return Field(position, column.name, kind, read, *_RANGES.get(kind, _ANY_NUMBER))
