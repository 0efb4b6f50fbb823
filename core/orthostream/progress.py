"""Everything that stepping through observations accumulates."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.arrays import Array
from orthostream.inference.census import Census
from orthostream.keys import KeyIndex, with_room
from orthostream.models.averages import AverageEffect
from orthostream.models.base import Model, Nuisances
from orthostream.optim.tally import Score, Tally
from orthostream.rows import Frame, Rows
from orthostream.storage import stored

_FIRST_WINDOW, _WINDOW_GROWTH = 500, 1.3  # the older of two windows holds the latest 23-41% of the rows


@stored
@dataclass
class Account:
    """The estimate on some of the rows."""

    tally: Tally
    census: Census
    cluster_arms: Array  # per cluster, a bit for each arm that it has had

    @classmethod
    def start(cls, model: Model, frame: Frame) -> "Account":
        layout = model.layout
        numeric_treatments = layout.treatments.stop - layout.treatments.start if layout.arm is None else 0
        census = Census.start(layout.arms, layout.outcomes.stop - layout.outcomes.start + numeric_treatments)
        return cls(Tally.start(model.shape(frame)), census, np.zeros(0, np.int32))

    def step(self, rows: Rows, score: Score, which: Array, at_anchor: bool = False) -> None:
        clusters = rows.clusters
        self.tally.step(score, which, clusters, at_anchor)
        self.census.add(
            rows.y if rows.layout.arm is not None else np.vstack([rows.y, rows.d]), rows.arm, which
        )
        if clusters is not None:
            index: KeyIndex = self.tally.clusters
            self.cluster_arms = with_room(self.cluster_arms, index.size)
            np.bitwise_or.at(
                self.cluster_arms, index.find(clusters[which]), (1 << rows.arm[which]).astype(np.int32)
            )

    def clusters_per_arm(self) -> Array:
        return np.array(
            [np.count_nonzero(self.cluster_arms & (1 << k)) for k in range(len(self.census.sizes))]
        )


@stored
@dataclass
class Progress:
    frame: Frame
    anchor: Array
    overall: Account
    unadjusted: Tally | None  # the same comparison without covariates
    capped: Array  # per outcome, how many values its cap has changed
    first_treatment: Array  # the mean treatments when the reservoir filled, to tell drift by
    drift: Array  # since the last refit: the rows, then the treatments' sums less what was expected
    segments: dict[int, dict[float, Account]] = field(default_factory=dict)  # by column and level
    windows: list[Account] = field(default_factory=list)
    next_window: int = _FIRST_WINDOW

    @classmethod
    def start(cls, model: Model, rows: Rows, anchor: Array) -> "Progress":
        adjusts = isinstance(model, AverageEffect) and bool(model.spec.covariates)
        treatments = rows.assigned
        return cls(
            rows.frame,
            anchor,
            Account.start(model, rows.frame),
            Tally.start(anchor.shape) if adjusts else None,
            capped=np.zeros(len(model.spec.outcomes), np.int64),
            first_treatment=treatments.sum(axis=1) / max(len(rows), 1),
            drift=np.zeros(1 + len(treatments)),
        )

    @property
    def n(self) -> int:
        return self.overall.tally.count

    @property
    def tallies(self) -> list[Tally]:
        accounts = [
            self.overall,
            *self.windows,
            *(a for levels in self.segments.values() for a in levels.values()),
        ]
        return [account.tally for account in accounts] + ([self.unadjusted] if self.unadjusted else [])

    def advance(self, model: Model, rows: Rows, g: Nuisances, *, replay: bool, ordered: bool) -> None:
        """One step for each row. In a `replay` the anchor is the rows' solution; `ordered` rows have a "recent"."""
        self._make_room(model, rows)
        for piece, nuisances in model.pieces(rows, g):
            score, every = model.score(piece, nuisances, self.anchor), np.arange(len(piece))
            if ordered and model.spec.model == "ate":
                self._step_windows(model, piece, score)
            self.overall.step(piece, score, every, replay)
            if self.unadjusted and isinstance(model, AverageEffect):
                self.unadjusted.step(model.unadjusted_score(piece, self.anchor), every, piece.clusters)
            self._step_segments(model, piece, score)
        self.capped += rows.capped()
        expected = rows.shares[1:] if model.spec.allocation else self.first_treatment[:, None]
        self.drift[0] += len(rows)
        self.drift[1:] += (rows.assigned - expected).sum(axis=1)

    def move_anchor(self, anchor: Array) -> None:
        for tally in self.tallies:
            tally.move_anchor(anchor - self.anchor)
        self.anchor = anchor

    def _make_room(self, model: Model, rows: Rows) -> None:
        if model.layout.level_modifiers:
            self.frame.add_levels(model.layout, rows.values)
            extra = model.shape(self.frame)[2] - self.anchor.shape[2]
            if extra:
                self.anchor = np.pad(self.anchor, [(0, 0), (0, 0), (0, extra)])
                self.overall.tally.widen(self.anchor.shape[2])

    def _step_windows(self, model: Model, rows: Rows, score: Score) -> None:
        starts = [0] * len(self.windows)
        while self.next_window < self.n + len(rows):
            self.windows = [*self.windows[-1:], Account.start(model, self.frame)]
            starts = [*starts[-1:], self.next_window - self.n]
            self.next_window = int(self.next_window * _WINDOW_GROWTH)
        for window, start in zip(self.windows, starts, strict=True):
            window.step(rows, score, np.arange(start, len(rows)))

    def _step_segments(self, model: Model, rows: Rows, score: Score) -> None:
        for column in range(model.layout.segments.start, model.layout.segments.stop):
            accounts, codes = self.segments.setdefault(column, {}), rows.values[:, column].copy()
            for code in np.unique(codes[~np.isnan(codes)]).tolist():
                if code not in accounts:
                    accounts[code] = Account.start(model, self.frame)
                accounts[code].step(rows, score, np.flatnonzero(codes == code))
