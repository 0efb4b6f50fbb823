"""What an experiment shows now, from complete windows and from early horizons, and what it has shown before."""

import numpy as np

from orthostream.engine.early import look_at
from orthostream.engine.state import StreamState
from orthostream.experiment.established import Established, Look
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model
from orthostream.reporting.effects import Snapshot, intervals, known, overall
from orthostream.result import Early, Effect


def complete_look(snapshot: Snapshot) -> Look:
    assert isinstance(snapshot.model, AverageEffect)
    return look_at(
        snapshot.model, snapshot.accumulator, snapshot.effect, snapshot.means[0], snapshot.boundary
    )


def with_complete(established: Established | None, snapshot: Snapshot) -> Established:
    return (established or Established.start(len(snapshot.shortfalls))).after(complete_look(snapshot))


def note_present(state: StreamState, model: Model) -> None:
    assert isinstance(model, AverageEffect)
    state.add_waiting_early(model)
    if snapshot := overall(state, model):
        state.established = with_complete(state.established, snapshot)
    for horizon in state.early.by_horizon:
        state.early.note(state.early.read(model, horizon, state.family(model, early=True))[0])


def add_early(state: StreamState, model: Model, effects: list[Effect]) -> Established:
    """Give each effect with open windows its early result. Returns all that early results have established.

    The horizon shown is the longest that crosses the margin, or else the longest that has an interval.
    """
    state.add_waiting_early(model)
    established, ledger = state.early.established or Established.start(len(effects)), state.admission.ledger
    if ledger is None or not isinstance(model, AverageEffect):
        return established
    arms, ranks = model.layout.arms - 1, [0] * len(effects)
    is_open = np.repeat(ledger.open_windows()[model.layout.outcome_columns[:, 0]] > 0, arms)
    for horizon, estimation in sorted(state.early.by_horizon.items()):
        look, effect, boundary = state.early.read(model, horizon, state.family(model, early=True))
        established, alone = established.after(look), Established.start(len(effects)).after(look)
        columns = zip(
            estimation.overall.sizes_by_block(model).tolist(),
            known(effect.value),
            intervals(effect, boundary.sequence),
            intervals(effect, boundary.adjusted),
            known(look.control_mean),
            strict=True,
        )
        for at, figures in enumerate(columns):
            early, outcome = Early(horizon, *figures), model.spec.outcomes[at // arms]
            crosses = outcome.role == "guardrail" and alone.harm(at, outcome) is not None
            rank = 1 + 4 * crosses + 2 * (early.cs is not None) + (early.estimate is not None)
            if early.n and is_open[at] and rank >= ranks[at]:
                effects[at].early, ranks[at] = early, rank
    for row, waits in zip(effects, is_open.tolist(), strict=True):
        if waits and not row.n:
            row.reason = "none of its windows has ended"
    return established
