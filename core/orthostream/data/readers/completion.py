"""Completing a spec from a table: which arms there are, and which columns are categories."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from orthostream.data.layout import Layout
from orthostream.data.readers import cells
from orthostream.data.readers.arrays import Array, distinct, is_text, plain, python_values, sample
from orthostream.data.readers.cells import BadCell
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import require_columns
from orthostream.data.readers.reader import standardised
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError, SpecError
from orthostream.spec import MAX_ARMS, Spec
from orthostream.spec.labels import label_key, natural_order

_SAMPLE_ROWS = 2_000
_TOTALS = ("total", "totals", "grand total", "sum")


def draft_rules(fields: Mapping[str, Any]) -> Rules:
    """The rules of a spec whose arms are not known yet. They name the columns to read."""
    draft = dict(fields)
    if draft.get("control") is not None and not (draft.get("arms") or draft.get("allocation")):
        draft["arms"] = [draft["control"], "another arm"]
    return Rules(Layout(Spec.parse(draft)))


def complete(fields: Mapping[str, Any], draft: Rules, frame: Frame) -> Spec:
    # Outcomes alone, which a stream of units takes, cannot say what its arms are.
    spared = set(draft.outcomes).intersection(draft.spared(frame.columns, frame.header))
    require_columns([name for name in draft.names if name not in spared], frame.columns, frame.header)
    completed, spec, columns = dict(fields), draft.spec, standardised(frame, draft)
    undecided = [field.name for field in draft.fields if field.kind == "covariate"]
    completed["categorical"] = spec.categorical + [n for n in undecided if _holds_words(columns[n])]
    if not (fields.get("arms") or fields.get("allocation")):
        name = spec.arm_column
        if name is None and len(spec.treatments) == 1 and spec.declaration.labels:
            name = spec.treatments[0] if _holds_words(columns[spec.treatments[0]]) else None
        if name is not None:
            completed["arms"] = _find_arms(name, frame.columns[name], fields.get("control"))
    return Spec.parse(completed)


def _holds_words(column: Array) -> bool:
    """Whether a column holds categories, rather than numbers or dates with perhaps a slip among them."""
    if not is_text(column.type):
        return bool(pa.types.is_dictionary(plain(column[:1]).type)) or column.type == pa.uuid()
    words: Counter[str] = Counter()
    numbers: Counter[float] = Counter()
    for value in sample(column, _SAMPLE_ROWS):
        try:
            if (number := cells.covariate(value)) == number:
                numbers[number] += 1
        except BadCell:
            words[str(value)] += 1
    # Sizes such as 1, 2, 3+ are categories. Measurements with a word among them are a mistake.
    if words.total() >= numbers.total():
        return bool(words)
    return words.total() > max(1, numbers.total() // 20) and len(numbers) <= max(20, 4 * len(words))


def _labels_of(name: str, column: Array) -> dict[str, str]:
    """The first spelling of each label, by its key."""
    labels: dict[str, str] = {}
    if column.null_count == len(column) or pa.types.is_nested(plain(column[:1]).type):
        return labels
    values, codes = distinct(column)
    for code, value in enumerate(python_values(values[: 100 * MAX_ARMS])):
        try:
            text = cells.label(value)
            if text.casefold() in _TOTALS and codes.index(code).as_py() == len(column) - 1:
                raise BadCell("this looks like a row of totals; remove it, or give arms")
        except BadCell as bad:
            raise bad.at(codes.index(code).as_py() + 1, name) from None
        labels.setdefault(label_key(text), text)
    return labels


def _find_arms(name: str, column: Array, control: object) -> list[str]:
    labels = _labels_of(name, column)
    declared = set() if control is None else {label_key(control)}
    real = labels.keys() - cells.NO_NUMBER
    if "none" in labels and not real <= {"0", "1"}:
        declared.add("none")  # beside "email" and "coupon" it is an arm; beside 0 and 1, a gap
    arms = {key: text for key, text in labels.items() if key in real | declared}
    if not arms and control is not None:
        raise InputError("no row has an arm; check that the table has its rows", column=name)
    if arms.keys() <= {"0", "1"}:
        return ["false", "true"] if {"false", "true"} & set(arms.values()) else ["0", "1"]
    if control is None and sorted(cells.ANSWERS.get(key, -1) for key in arms) == [0, 1]:
        return ["false", "true"]
    if len(arms) > MAX_ARMS:
        mend = "for a numeric treatment, use model 'plm' without control"
        raise InputError(f"there are more than {MAX_ARMS} arms; {mend}", column=name)
    for key, text in arms.items():
        if (bare := key.strip(".,;:'\"*\0")) != key and bare in arms:
            raise InputError(
                f"{text!r} looks like a slip for {arms[bare]!r}; correct it, or give arms", column=name
            )
    ordered = sorted(arms.values(), key=natural_order)
    if control is None:
        listed = ", ".join(map(repr, ordered))
        raise SpecError(f"say which arm is the control: set control to one of {listed}", column=name)
    if len(ordered) == 1:
        raise InputError(
            f"every row is in arm {ordered[0]!r}; add the other arms' rows, or give arms", column=name
        )
    return ordered
