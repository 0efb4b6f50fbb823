"""All that a stream knows, as plain data."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orthostream.engine.history import HistoryLog
from orthostream.engine.refits.refit import Fit
from orthostream.engine.reservoir import SHORT_STREAM, Reservoir
from orthostream.inference.accumulators import Estimation
from orthostream.inference.allowance import Bias, Doubt
from orthostream.ingest.admission import Admission
from orthostream.models.base import Model
from orthostream.storage import stored

PROVISIONAL_REACH = 2  # nuisances fitted on c rows may score 2c, before their bias could show


@stored("stream_state")
@dataclass
class StreamState:
    spec: dict[str, Any]
    ordered: bool  # false for a finished table, whose row order means nothing
    admission: Admission
    history_log: HistoryLog | None
    reservoir: Reservoir = field(default_factory=Reservoir)
    stepped: int = 0  # rows of the reservoir, taught ones included
    fit: Fit | None = None
    estimation: Estimation | None = None
    first_event_at: int | None = None  # in the reservoir, after any taught rows
    arrivals: list[float] = field(default_factory=list)  # the first and the latest, in seconds
    drifted: str | None = None  # what showed that the order of events is not random
    # As of the last report, with the rows since the last refit. It is derived, and so is not saved.
    doubt: Doubt | None = field(default=None, init=False)

    @property
    def n(self) -> int:
        return self.estimation.n if self.estimation else 0

    @property
    def pending(self) -> int:
        ledger = self.admission.ledger
        return self.admission.observations - self.n + (ledger.open_units if ledger else 0)

    @property
    def is_long(self) -> bool:
        return self.fitted >= SHORT_STREAM

    @property
    def fitted(self) -> int:
        """The rows that the last real refit had."""
        return 0 if self.fit is None or self.fit.starter else self.fit.rows

    def awaits_refit(self, model: Model) -> bool:
        """Whether the estimate leans on nuisances that are not yet fit to carry an interval."""
        return self.stepped > PROVISIONAL_REACH * self.fitted and leans_on_nuisances(model)

    def bias(self, doubt: Doubt | None) -> Bias | None:
        if self.fit is None or self.estimation is None:
            return None
        return self.fit.audit.bias(self.n, self.estimation.anchor.shape, self.estimation.novel, doubt)

    def duration(self) -> float | None:
        """Seconds from the first event to the latest: by their own times where they have them."""
        if "time" in self.spec:
            return self.admission.duration()
        return float(np.ptp(self.arrivals)) if self.arrivals else None


def leans_on_nuisances(model: Model) -> bool:
    """With known probabilities, or nothing to adjust for, any nuisance gives a valid linear score."""
    return not model.linear or (not model.spec.randomised and model.layout.covariates.stop > 0)
