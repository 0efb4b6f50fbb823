"""Events as one matrix of floats: the form in which they are validated, stored and estimated from."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from orthostream.spec import Spec

# number:      the value; true and false are 1 and 0
# nonnegative: a number that is 0 or more
# fraction:    a number from 0 to 1
# probability: a number above 0 and at most 1
# weight:      a sampling weight, which is 0 or more
# arm:         the label's position in `spec.arms`
# category:    a hash of the label's key, as a finite float
# level:       a category whose label is reported, and so is kept in `Batch.labels`
# identifier:  a hash of the text, letter case included
# time:        seconds since 1970, UTC
Kind = Literal[
    "number",
    "nonnegative",
    "fraction",
    "probability",
    "weight",
    "arm",
    "category",
    "level",
    "identifier",
    "time",
]


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind


class Layout:
    """Where each of a spec's columns stands in the matrix. NaN is a missing value of any kind.

    A source column that has several roles stands once for each.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.columns: list[Column] = []
        # Effects that vary with a modifier are only identified given it, so the nuisances see modifiers too.
        adjusted = dict.fromkeys([*spec.covariates, *spec.modifiers])
        self.covariates = self._span([Column(name, self._covariate_kind(name)) for name in adjusted])
        # The columns that effects are predicted from. Those that a score reads itself may have no gaps.
        self.modifiers = self.effect_inputs = [list(adjusted).index(name) for name in spec.modifiers]
        if spec.declaration.learns_effects:
            self.modifiers, self.effect_inputs = [], self.modifiers or list(range(len(adjusted)))
        outcome_kind: Kind = "number" if spec.unit else spec.declaration.outcome
        self.outcomes = self._span([Column(name, outcome_kind) for o in spec.outcomes for name in o.columns])
        self.treatments = self._span([Column(t, "number") for t in spec.treatments if t != spec.arm_column])
        self.instrument = self._slot(
            spec.instrument if spec.instrument != spec.arm_column else None, "number"
        )
        self.arm = self._slot(spec.arm_column, "arm")
        self.assigned = (
            self.treatments.start if self.arm is None else self.arm
        )  # an exposure has a value here
        self.propensity = self._slot(spec.propensity, "probability")
        self.segments = self._span([Column(name, "level") for name in spec.segments])
        self.cluster = self._slot(spec.cluster, "identifier")
        self.unit = self._slot(spec.unit, "identifier")
        self.time = self._slot(spec.time, "time")
        self.event_id = self._slot(spec.event_id, "identifier")
        self.surrogates = self._span([Column(name, "number") for name in spec.surrogates])
        self.weight = self._slot(spec.weights, "weight")
        self.width = len(self.columns)
        self.arms = len(spec.arms or [None])
        self.numeric_modifiers = [at for at in self.modifiers if self.columns[at].kind == "number"]
        self.level_modifiers = [at for at in self.modifiers if self.columns[at].kind == "level"]
        # Per outcome, its first and last place among the outcome columns. They differ for a ratio.
        ends = np.cumsum([len(outcome.columns) for outcome in spec.outcomes])
        self.outcome_columns = np.stack([np.r_[0, ends[:-1]], ends - 1], axis=1)
        # Per outcome column, the seconds after exposure from which and to which a unit's events count.
        self.windows = np.array([spec.window_of(o) for o in spec.outcomes for _ in o.columns], float)
        self.window_ends = np.unique(self.windows[:, 1])
        # A unit gives a row as each window ends. `observations` describes the stamps that follow a row's columns.
        several_rows = len(self.window_ends) > 1
        self.stamps = 3 if several_rows else 2
        # Rows that share this column must never be scored by a nuisance that has learned from one of them.
        self.fold_key = self.unit if several_rows and self.cluster is None else self.cluster

    def is_exposure(self, values: NDArray[np.float64]) -> NDArray[np.bool_]:
        return ~np.isnan(values[:, self.assigned])

    def add_row_numbers(self) -> int:
        """A last column, by which observations can be traced to a table's rows."""
        self.width += 1
        return self._span([Column("row", "number")]).start

    def _covariate_kind(self, name: str) -> Kind:
        if name not in self.spec.categorical:
            return "number"
        return "level" if name in self.spec.modifiers and self.spec.declaration.modifier_terms else "category"

    def _span(self, columns: list[Column]) -> slice:
        self.columns += columns
        return slice(len(self.columns) - len(columns), len(self.columns))

    def _slot(self, name: str | None, kind: Kind) -> int | None:
        return None if name is None else self._span([Column(name, kind)]).start


@dataclass
class Batch:
    """Valid events: a C-ordered row each, and the text of each `level` hash among them."""

    values: NDArray[np.float64]
    labels: dict[float, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.values)

    def to_bytes(self) -> bytes:
        return pack_rows(np.ascontiguousarray(self.values).data, self.labels)

    @classmethod
    def from_bytes(cls, parts: Sequence[bytes | memoryview], width: int) -> "Batch":
        """Several packed batches as one."""
        labels: dict[float, str] = {}
        bodies = []
        for part in parts:
            (size,) = _LABELS_SIZE.unpack_from(part)
            start = _LABELS_SIZE.size + size
            if size:
                labels = dict(json.loads(bytes(part[_LABELS_SIZE.size : start]))) | labels
            bodies.append(np.frombuffer(part, np.uint8)[start:])
        return cls(np.concatenate([np.empty(0, np.uint8), *bodies]).view("<f8").reshape(-1, width), labels)


_LABELS_SIZE = struct.Struct("<I")


def pack_rows(rows: bytes | memoryview, labels: dict[float, str]) -> bytes:
    """`Batch.to_bytes` for rows that are already little-endian doubles."""
    text = json.dumps(list(labels.items())).encode() if labels else b""
    return b"".join((_LABELS_SIZE.pack(len(text)), text, rows))
