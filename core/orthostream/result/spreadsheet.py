"""A stream's history as CSV."""

import csv
import io

from orthostream.result import History, Result
from orthostream.result.wording import ratio
from orthostream.spec.models import declaration_of

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n", "＝", "＋", "－", "＠")


def history_csv(history: History, result: Result) -> str:
    """Every row has its scale and the stream's present status, so that no figure travels without them."""
    scale = declaration_of(result.model).scale
    ratios = ["ratio", "ratio_lower", "ratio_upper"] if scale == "log" else []
    titles = ["n", "time", "outcome", "arm", "term", "estimate", "lower", "upper", "scale", *ratios]
    codes = ", ".join(dict.fromkeys(problem.code for problem in result.problems if problem.serious))
    warning = f"Do not act on these numbers: {codes}" if codes else None
    if result.rebuilding is not None:
        warning = warning or "The stream is being rebuilt, and these are its old numbers"
    text = io.StringIO()
    text.write(",".join([*titles, "status", "warning"]) + "\r\n")
    # Quoted, or a spreadsheet that splits on semicolons would find a new cell inside a label.
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for path in history.effects:
        labels = [_as_text(label) for label in (path.outcome, path.arm, path.term)]
        for n, time, *values in zip(
            history.n, history.time, path.estimate, path.lower, path.upper, strict=True
        ):
            shown = map(_ratio, values) if ratios else ()
            table.writerow((n, time, *labels, *values, scale, *shown, result.status, warning))
    return text.getvalue()


def _ratio(logarithm: float | None) -> float | None:
    return None if logarithm is None else ratio(logarithm)


def _as_text(label: str | None) -> str | None:
    """A leading apostrophe keeps a spreadsheet from running a label as a formula."""
    return f"'{label}" if label and label.lstrip(" ").startswith(_FORMULA_STARTS) else label
