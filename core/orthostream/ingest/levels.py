"""Which levels of segments and modifiers are reported: the first to arrive, up to a limit."""

from collections import Counter

import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.observations import MISSING_LEVEL

MAX_LEVELS = 50  # reported, per segment column and over all modifiers


def register_levels(
    layout: Layout, batch: Batch, levels: dict[int, list[float]], labels: dict[float, str]
) -> Counter[str]:
    """Add the batch's new levels to `levels` and `labels`. Returns counts for the admission's notes.

    In the batch itself, missing levels are named, and those that come after the limit are blanked.
    """
    values, notes = batch.values, Counter[str]()
    for column in [*layout.level_modifiers, *range(layout.segments.start, layout.segments.stop)]:
        codes, known, name = values[:, column], levels.setdefault(column, []), layout.columns[column].name
        exposure = np.ones(len(values), bool) if layout.arm is None else ~np.isnan(values[:, layout.arm])
        if layout.unit is not None:  # a unit's level is its exposure's
            notes[f"given_on_exposures:{name}"] += int(np.count_nonzero(~np.isnan(codes) & exposure))
            notes[f"given_on_outcomes:{name}"] += int(np.count_nonzero(~np.isnan(codes) & ~exposure))
            codes[~exposure] = np.nan
        codes[np.isnan(codes) & exposure] = MISSING_LEVEL
        new = np.flatnonzero(~np.isin(codes, known) & ~np.isnan(codes))
        if not len(new):
            continue
        room = MAX_LEVELS // len(layout.level_modifiers) if column in layout.level_modifiers else MAX_LEVELS
        first = np.sort(np.unique(codes[new], return_index=True)[1])
        for code in codes[new[first[: max(room, 2) - len(known)]]].tolist():
            known.append(code)
            labels.setdefault(code, batch.labels.get(code, ""))
        surplus = new[~np.isin(codes[new], known)]
        codes[surplus] = np.nan
        notes[f"surplus_levels:{name}"] += len(surplus)
    return notes
