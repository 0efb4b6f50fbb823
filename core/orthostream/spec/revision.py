"""Changing the spec of a stream that is under way."""

from collections.abc import Mapping
from typing import Any

from orthostream.errors import FixedError, SpecError
from orthostream.spec import Spec

# These say how the estimates are read, and play no part in making them.
READING_FIELDS = frozenset({"alpha", "correction", "min_duration", "min_size", "planned_size"})
OUTCOME_READING_FIELDS = frozenset({"detect", "direction", "margin", "role"})


def outcome_reading_fields(spec: Spec) -> frozenset[str]:
    """A learned policy has already acted on which way is better."""
    return (
        OUTCOME_READING_FIELDS - {"direction"} if spec.declaration.learns_effects else OUTCOME_READING_FIELDS
    )


def check_allocation(spec: Spec, allocation: object) -> list[float]:
    """A new split, as one share per arm."""
    if not spec.randomised:
        raise SpecError("this stream is observational; only one created with an allocation can change it")
    return spec.shares(allocation)


def revised(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """Each field given replaces the spec's own, `outcomes` as a whole. None restores a default."""
    return Spec.parse(spec.to_dict() | dict(changes))


def counting_changes(old: Spec, new: Spec) -> list[str]:
    """The fields that differ and affect how events are counted."""
    before, after = _counting_fields(old), _counting_fields(new)
    return sorted(name for name in before | after if before.get(name) != after.get(name))


def reread(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """The revised spec, provided that the events need not be counted again."""
    new = revised(spec, changes)
    if fields := counting_changes(spec, new):
        raise FixedError(
            f"changing {', '.join(fields)} needs the events again, so create a new stream. What can change is"
            f" {', '.join(sorted(READING_FIELDS))} and, with every outcome listed as before, their"
            f" {', '.join(sorted(outcome_reading_fields(spec)))}"
        )
    return new


def _counting_fields(spec: Spec) -> dict[str, Any]:
    fields = {name: value for name, value in spec.to_dict().items() if name not in READING_FIELDS}
    fields["outcomes"] = [
        {name: value for name, value in outcome.items() if name not in outcome_reading_fields(spec)}
        for outcome in fields["outcomes"]
    ]
    return fields
