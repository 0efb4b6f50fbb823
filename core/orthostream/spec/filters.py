"""Conditions on an event's fields, as a metric's `where` and a stream's `exclude` give them."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator

from orthostream.spec import MAX_LABEL_LENGTH, Name

MAX_DEPTH = 10  # of a dotted name
MAX_CONDITIONS = 20
MAX_CHOICES = 10_000
# The columns that the service keeps beside an event's own fields.
JSON, RECEIVED, POSITION, BATCH = OWN_COLUMNS = "_json", "_received", "_position", "_batch"
NUMBER = "_number:"  # before a field's name: its value, where a file wrote that in a local style

_WORDS = {"eq": "=", "==": "=", "in": "=", "ne": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_OPERATORS = ("=", "!=", ">", ">=", "<", "<=")

Scalar = str | float | bool | None


class Condition(NamedTuple):
    path: str
    operator: str
    values: tuple[Scalar, ...]  # `=` and `!=` take several


def check_path(path: str) -> str:
    if path in OWN_COLUMNS or path.startswith(NUMBER):
        raise ValueError(f"the name {path!r} is kept for the archive's own use; rename that field")
    if not 0 < len(path) <= MAX_LABEL_LENGTH or path.count(".") >= MAX_DEPTH:
        raise ValueError(f"a field's name has 1 to {MAX_LABEL_LENGTH} characters and up to {MAX_DEPTH} parts")
    if any(character in '"\\' or not character.isprintable() for character in path):
        raise ValueError(f"{path!r} has a quote, a backslash or a control character; rename that field")
    return path


def conditions(where: Mapping[str, Any]) -> tuple[Condition, ...]:
    """An event matches if it meets them all."""
    found = []
    for path, test in sorted(where.items()):
        if test == {}:
            raise ValueError(f'{path}: give a value, a list, or comparisons such as {{">=": 10}}')
        for word, wanted in test.items() if isinstance(test, Mapping) else [("=", test)]:
            found.append(_condition(check_path(path), _WORDS.get(word, word), wanted))
    if len(found) > MAX_CONDITIONS:
        raise ValueError(f"a filter has up to {MAX_CONDITIONS} conditions")
    return tuple(found)


def _condition(path: str, operator: str, wanted: Any) -> Condition:
    if operator not in _OPERATORS:
        raise ValueError(
            f"{path}: unknown comparison {operator!r}; choose from {', '.join(_OPERATORS)}, or reach into "
            f"the object with a dotted name, as in '{path}.{operator}'"
        )
    values = tuple(wanted) if isinstance(wanted, list | tuple) else (wanted,)
    if operator not in ("=", "!="):
        if isinstance(wanted, bool) or not isinstance(wanted, int | float) or not abs(wanted) < 1e100:
            raise ValueError(f"{path}: {operator} compares with a number")
    elif not 0 < len(values) <= MAX_CHOICES or not all(isinstance(value, Scalar | int) for value in values):
        raise ValueError(
            f"{path}: give text, a number, true, false or null, or a list of 1 to {MAX_CHOICES:,}"
        )
    return Condition(path, operator, values)


def _check_filter(where: dict[str, Any]) -> dict[str, Any]:
    conditions(where)
    return where


Path = Annotated[Name, AfterValidator(check_path)]
Filter = Annotated[dict[str, Any], AfterValidator(_check_filter)]
