"""Completing a spec from a table: which arms there are, and which columns are categories."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.readers import cells
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.columns import Column, convert
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.rules import Field, Rules
from orthostream.errors import InputError, SpecError
from orthostream.spec import MAX_ARMS, Spec
from orthostream.spec.labels import label_key

_SAMPLE_ROWS = 2_000
_TOTALS = ("total", "totals", "grand total", "sum")


def draft_rules(fields: Mapping[str, Any]) -> Rules:
    """The rules of a spec whose arms are not known yet. They name the columns to read."""
    draft = dict(fields)
    if draft.get("control") is not None and not (draft.get("arms") or draft.get("allocation")):
        draft["arms"] = [draft["control"], "another arm"]
    return Rules(Layout(Spec.parse(draft)))


def complete(fields: Mapping[str, Any], draft: Rules, frame: Frame) -> Spec:
    completed = dict(fields)
    spec = draft.spec
    undecided = [field.name for field in draft.fields if field.kind == "covariate"]
    completed["categorical"] = spec.categorical + [n for n in undecided if _is_text(frame.columns[n])]
    if not (fields.get("arms") or fields.get("allocation")):
        name = spec.arm_column
        if name is None and len(spec.treatments) == 1 and spec.declaration.labels:
            name = spec.treatments[0] if _is_text(frame.columns[spec.treatments[0]]) else None
        if name is not None:
            completed["arms"] = _find_arms(name, frame.columns[name], fields.get("control"))
    return Spec.parse(completed)


def _is_text(column: Column) -> bool:
    """Whether a column holds categories, rather than numbers or dates with perhaps a slip among them."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "fiubMm":
        return False
    if not isinstance(column, np.ndarray | Sequence):
        from orthostream.data.readers.arrow_arrays import is_categorical, sample_values

        if is_categorical(column):
            return True
        column = sample_values(column, _SAMPLE_ROWS)
    present = [value for value in column if not cells.is_null(value)]
    words: Counter[str] = Counter()
    numbers: Counter[float] = Counter()
    for value in present[:: max(1, len(present) // _SAMPLE_ROWS)]:
        try:
            if (number := cells.covariate(value)) == number:
                numbers[number] += 1
        except BadCell:
            words[str(value)] += 1
    # Sizes such as 1, 2, 3+ are categories. Measurements with a word among them are a mistake.
    if words.total() >= numbers.total():
        return bool(words)
    return words.total() > max(1, numbers.total() // 20) and len(numbers) <= max(20, 4 * len(words))


def _find_arms(name: str, column: Column, control: object) -> list[str]:
    labels: dict[str, str] = {}

    def note(value: object) -> float:
        text = cells.label(value)
        labels.setdefault(label_key(text), text)
        if len(labels) > MAX_ARMS + len(cells.NO_NUMBER):
            raise _too_many(name)
        return float(text.casefold() in _TOTALS)

    if len(column):
        totals = np.flatnonzero(convert(Field(0, name, "arm", note, 0, 0, ""), column, 1, {}) == 1)
        if totals.tolist() == [len(column) - 1]:
            message = "this looks like a row of totals; remove it, or give arms"
            raise InputError(message, row=len(column), column=name)
    declared = set() if control is None else {label_key(control)}
    real = labels.keys() - cells.NO_NUMBER
    if "none" in labels and not real <= {"0", "1"}:
        declared.add("none")  # beside "email" and "coupon" it is an arm; beside 0 and 1, a gap
    arms = {key: text for key, text in labels.items() if key in real | declared}
    if not arms and control is not None:
        raise InputError("no row has an arm; check that the table has its rows", column=name)
    if arms.keys() <= {"0", "1"}:
        spelling = ("false", "true") if {"false", "true"} & set(arms.values()) else ("0", "1")
        return list(spelling)
    if len(arms) > MAX_ARMS:
        raise _too_many(name)
    for key, text in arms.items():
        if (bare := key.strip(".,;:'\"")) != key and bare in arms:
            raise InputError(
                f"{text!r} looks like a slip for {arms[bare]!r}; correct it, or give arms", column=name
            )
    ordered = sorted(arms.values(), key=_natural_order)
    if control is None:
        listed = ", ".join(map(repr, ordered))
        raise SpecError(f"say which arm is the control: set control to one of {listed}", column=name)
    if len(ordered) == 1:
        raise InputError(
            f"every row is in arm {ordered[0]!r}; add the other arms' rows, or give arms", column=name
        )
    return ordered


def _too_many(name: str) -> InputError:
    return InputError(
        f"there are more than {MAX_ARMS} arms; for a numeric treatment, use model 'plm' without control",
        column=name,
    )


def _natural_order(text: str) -> tuple[float, list[Any]]:
    """Numbers by size, then text with "v2" before "v10"."""
    size = float(text) if re.fullmatch(cells.NUMBER_PATTERN, text) else float("inf")
    parts = re.split("([0-9]+)", text.casefold())
    return size, [int(part) if index % 2 else part for index, part in enumerate(parts)]
