"""Trouble that belongs to one model, or to sampling weights."""

from collections.abc import Iterator

from orthostream.engine.refits.surrogacy import FEWEST_TEACHERS
from orthostream.engine.reservoir import SHORT_STREAM
from orthostream.engine.state import StreamState
from orthostream.models.base import Model
from orthostream.result import Problem

_FEWEST_TO_JUDGE = 60  # rows; no interval comes sooner


def model_problems(state: StreamState, model: Model) -> Iterator[Problem]:
    spec, findings = model.spec, state.fit.audit.findings if state.fit else {}
    if findings and state.n >= _FEWEST_TO_JUDGE:
        yield from model.problems(findings)
    if state.surrogacy.index:
        yield from state.surrogacy.index.problems(model.layout, findings)
    elif spec.surrogates and state.n and state.surrogacy.teachers < FEWEST_TEACHERS:
        mend = f"at least {FEWEST_TEACHERS} rows that have the surrogates, the covariates and the outcome"
        mend = (
            f"Teach {mend}."
            if state.reservoir.end < SHORT_STREAM
            else f"Start a new stream, and first teach {mend}."
        )
        yield Problem(
            "untrained_nuisances", f"Nothing says how the surrogates lead to the outcome. {mend}", True
        )
    if not state.admission.observations and state.admission.skips.get("zero_weight"):
        seen = f"Every weight in {spec.weights!r} is 0, so no row counts"
        yield Problem("zero_weights", f"{seen}. Give weights above 0, or remove weights from the spec.", True)
