"""What a stream would cost with more rows, worked out before it takes them."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from orthostream.data.observations import MISSING_LEVEL, Coordinates
from orthostream.engine.history import MAX_POINTS
from orthostream.engine.reservoir import SHORT_STREAM, next_refit
from orthostream.engine.state import StreamState
from orthostream.ingest.levels import MAX_LEVELS
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.optim.sums import ScoreSums

_WHOLE_SUMS = 3  # the overall sums, the unadjusted ones and the recent windows' each hold most clusters
_CLUSTER_KEY_BYTES = 20
_OPEN_UNIT_BYTES = 80  # beyond its columns
_LEVEL_FEATURES = 32, 320  # of one categorical covariate, and of them all
# A refit's working memory for each feature or nuisance of each row. Cross-fitting keeps a copy for each fold.
_SHORT_CELL_BYTES, _LONG_CELL_BYTES = 64, 32


class Footprint(NamedTuple):
    effects: int
    segment_effects: int
    state_bytes: int  # without the rows that wait for a refit
    refit_bytes: int  # what a refit hands back, if that is all of the sums
    working_bytes: int  # while a refit runs
    features: int


def footprint(state: StreamState, model: Model, held_bytes: int, more: Array | int = 0) -> Footprint:
    """`more` is the rows to come; or only their number, and the worst is then assumed of them."""
    layout, reservoir, estimation = model.layout, state.reservoir, state.estimation
    count = more if isinstance(more, int) else len(more)
    coordinates = Coordinates.measure(layout, np.zeros((0, layout.width)), {})
    for column in layout.level_modifiers:
        levels = min(_levels(state, column, more), max(MAX_LEVELS // len(layout.level_modifiers), 2))
        coordinates.levels += [(column, code) for code in range(levels)]
    segments = sum(_levels(state, column, more) for column in range(layout.width)[layout.segments])
    effects = len(model.names(coordinates, defaultdict(str)))

    empty, present = ScoreSums.start(model.shape(coordinates)), estimation.all_sums if estimation else []
    cluster_bytes = empty.cluster_sums.itemsize * math.prod(empty.cluster_sums.shape[1:]) + _CLUSTER_KEY_BYTES
    clusters = sum(own.clusters.size for own in present) + _new_clusters(state, model, more)
    sums = max(1 + 2 * model.headline + segments, len(present)) * empty.nbytes + clusters * cluster_bytes

    rows, row_bytes = reservoir.end + count, 8 * (layout.width + 2)
    first, block = min(rows, SHORT_STREAM), min(rows, next_refit(rows) - rows)
    rest = held_bytes - reservoir.nbytes - sum(own.nbytes for own in present)
    units = 0 if layout.unit is None else count * (_OPEN_UNIT_BYTES + row_bytes)
    history = 16 * MAX_POINTS * effects
    categorical = len(model.spec.categorical)
    features = layout.covariates.stop + min(categorical * _LEVEL_FEATURES[0], _LEVEL_FEATURES[1])
    cells = features + (layout.outcomes.stop - layout.outcomes.start + 1) * layout.arms
    working = cells * max(0 if state.is_long else first * _SHORT_CELL_BYTES, block * _LONG_CELL_BYTES)
    state_bytes = rest + sums + units + history + max(first, block) * row_bytes
    return Footprint(
        effects, effects * segments, state_bytes, 0 if state.is_long else sums, working, features
    )


def _levels(state: StreamState, column: int, more: Array | int) -> int:
    known = state.admission.levels.get(column, [])
    if isinstance(more, int):
        return min(max(len(known) + more, 2), MAX_LEVELS)
    return min(max(len(np.union1d(known, np.nan_to_num(more[:, column], nan=MISSING_LEVEL))), 2), MAX_LEVELS)


def _new_clusters(state: StreamState, model: Model, more: Array | int) -> int:
    """How many rows of per-cluster sums are yet to be made, over all the accumulators."""
    layout, estimation, reservoir = model.layout, state.estimation, state.reservoir
    if layout.cluster is None:
        return 0
    segments = range(layout.width)[layout.segments]
    in_open_units = state.admission.ledger.pending if state.admission.ledger else 0
    stepped = estimation.overall.sums.clusters.size if estimation else 0
    unstepped = max(state.admission.assignment.clusters.size - stepped, 0)
    waiting = min(in_open_units, unstepped) * (_WHOLE_SUMS + len(segments))
    if isinstance(more, int):
        return waiting + (reservoir.end - state.stepped + more) * (_WHOLE_SUMS + len(segments))

    def unknown(keys: Array, sums: ScoreSums | None) -> int:
        keys = np.unique(keys)
        return len(keys) if sums is None else int(np.count_nonzero(sums.clusters.find(keys) < 0))

    parts = [*reservoir.between(state.stepped, reservoir.end), more]
    keys = np.concatenate([part[:, layout.cluster] for part in parts])
    total = waiting + _WHOLE_SUMS * unknown(keys, estimation.overall.sums if estimation else None)
    for column in segments:
        codes = np.nan_to_num(np.concatenate([part[:, column] for part in parts]), nan=MISSING_LEVEL)
        levels, sizes = np.unique(codes, return_counts=True)
        by_level = estimation.segments.get(column, {}) if estimation else {}
        for code in levels[np.argsort(-sizes)[:MAX_LEVELS]].tolist():
            total += unknown(keys[codes == code], by_level[code].sums if code in by_level else None)
    return total
