"""What a stream would make of a file, worked out by admitting its rows to one that is then thrown away."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from orthostream.data.layout import Batch, Layout
from orthostream.data.ordering import table_order
from orthostream.data.readers.frames import Frame
from orthostream.ingest.admission import Admitted
from orthostream.numerics.arrays import Array
from orthostream.reporting.input_checks import absent_outcomes, input_problems
from orthostream.result import Problem
from orthostream.spec.labels import listed
from orthostream.stream import Stream
from orthostream_server.uploads.columns import repeated_user


class FilePreview(msgspec.Struct):
    """`observations` and `arms` count units, if the spec has a unit. `skipped` counts rows by cause."""

    spec: dict[str, Any]
    rows: int
    observations: int
    arms: dict[str, int]
    skipped: dict[str, int]
    problems: list[Problem]


def preview(stream: Stream, batch: Batch, whole: Frame | None) -> FilePreview:
    """`stream` is new. `whole` has the file's other columns too, among which a forgotten user is looked for."""
    layout, spec, admission = stream.layout, stream.spec, stream.state.admission
    values = batch.values[table_order(layout, batch.values)]
    observations = _observations(layout, values, admission.admit(layout, Batch(values, batch.labels)))
    arms = {}
    if spec.arms:
        counts = np.bincount(observations[:, layout.arm].astype(np.int64), minlength=layout.arms)
        arms = dict(zip(spec.arms, counts.tolist(), strict=True))
    found = FilePreview(spec.to_dict(), len(batch), len(observations), arms, dict(admission.skips), [])
    found.problems = [*_slips(stream, found, whole), *input_problems(stream.state, stream.model)]
    found.problems.sort(key=lambda problem: not problem.serious)
    return found


def _observations(layout: Layout, values: Array, admitted: list[Admitted]) -> Array:
    """The rows that count, or each unit's first exposure."""
    if layout.unit is None:
        return np.concatenate([part.complete.values for part in admitted])
    exposures = values[layout.is_exposure(values)]
    return exposures[np.unique(exposures[:, layout.unit], return_index=True)[1]]


def _slips(stream: Stream, found: FilePreview, whole: Frame | None) -> Iterator[Problem]:
    spec, ledger, skipped = stream.spec, stream.state.admission.ledger, sum(found.skipped.values())
    if whole:
        used = {column.name for column in stream.layout.columns}
        if user := repeated_user(
            whole, spec.arm_column, [name for name in whole.columns if name not in used]
        ):
            seen = f"{user[0]!r} has {user[1]:,} values in {found.rows:,} rows, and seems to name the user"
            harm = "Counted as they are, a user's rows would pass for separate people"
            yield Problem(
                "repeated_users", f"{seen}. {harm}. Give it as the user, with a time and a window.", True
            )
    if not found.rows or skipped > found.rows / 2:
        seen = f"Only {found.rows - skipped:,} of the {found.rows:,} rows would count"
        mend = "If exposures and outcomes are in separate rows, give the user, the time and a window."
        yield Problem("rows_left_out", f"{seen}. {mend}", True)
    if absent := absent_outcomes(stream.state, stream.model):
        yield Problem("empty_outcome", f"No row has a value for {listed(absent)}.")
    if ledger and (unfinished := ledger.counts()["open_units"]):
        seen = f"For {unfinished:,} of the {found.observations:,} users, the window is still open when the file ends"
        mend = "They count once later events pass its end. If none is to come, a shorter window keeps more."
        yield Problem("open_windows", f"{seen}. {mend}", unfinished == found.observations)
