"""What a source has seen: its events, experiments and fields, and what could not be used."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orthostream.numerics.arrays import Array
from orthostream.spec import MAX_LABEL_LENGTH
from orthostream.spec.source import Series

MAX_NAMES = 2_000  # listed, of each kind
_MAX_ARMS = 50
_EXAMPLES = 3

CAUSES = {
    "no_id": "has no user id",
    "no_time": "has no time that can be read",
    "no_name": "has no event name",
    "no_experiment": "is an exposure that names no experiment",
    "unknown_arm": "is an exposure with an arm that its stream does not have",
    "bad_exposure": "is an exposure that lacks a value which its stream needs",
    "bad_attribute": "is an exposure with a covariate or a segment that cannot be read",
    "not_a_number": "has something other than a number where a metric takes its value",
}


@dataclass
class Unusable:
    """`examples` show the fields that specs name, from the first few such events."""

    count: int
    meaning: str
    examples: list[dict[str, str]]


@dataclass
class Survey:
    events: int = 0  # without duplicates
    duplicates: int = 0
    names: Counter[str] = field(default_factory=Counter)
    experiments: dict[str, Counter[str]] = field(default_factory=dict)  # exposures by arm
    unusable: dict[str, Unusable] = field(default_factory=dict)
    fields: dict[str, None] = field(default_factory=dict)  # from a sample of the events
    present: Counter[str] = field(default_factory=Counter)  # events with each field that a spec names
    matched: Counter[Series] = field(default_factory=Counter)
    valued: Counter[Series] = field(default_factory=Counter)  # of those, the ones that have a value
    lost: Counter[Series] = field(default_factory=Counter)  # and the ones without an id or a time
    most_ids: int = 0  # of one user

    def note_fields(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.fields) < MAX_NAMES:
                self.fields[name[:MAX_LABEL_LENGTH]] = None

    def note_names(self, names: Any) -> None:
        for entry in pc.value_counts(names.drop_null()).to_pylist():
            _count(self.names, entry["values"], entry["counts"], MAX_NAMES)

    def note_exposures(self, experiments: Any, arms: Any) -> None:
        pairs = pa.table({"experiment": experiments, "arm": arms.fill_null("")})
        counted = pairs.group_by(["experiment", "arm"], use_threads=False).aggregate([([], "count_all")])
        for entry in counted.to_pylist():
            name = entry["experiment"]
            if name and (name in self.experiments or len(self.experiments) < MAX_NAMES):
                arms = self.experiments.setdefault(name[:MAX_LABEL_LENGTH], Counter())
                _count(arms, entry["arm"], entry["count_all"], _MAX_ARMS)

    def note_unusable(self, cause: str, events: Mapping[str, Any], rows: Array) -> None:
        if not len(rows):
            return
        unusable = self.unusable.setdefault(cause, Unusable(0, f"The event {CAUSES[cause]}.", []))
        unusable.count += len(rows)
        for row in rows[: _EXAMPLES - len(unusable.examples)].tolist():
            texts = {path: column[row].as_py() for path, column in events.items()}
            unusable.examples.append({path: text[:MAX_LABEL_LENGTH] for path, text in texts.items() if text})


def _count(counts: Counter[str], name: str, count: int, limit: int) -> None:
    name = name[:MAX_LABEL_LENGTH]
    if name in counts or len(counts) < limit:
        counts[name] += count
