"""Learning on a random sample of a table, by an ordinary stream, and how large that sample must be."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from itertools import chain

from orthostream.data.layout import Layout
from orthostream.data.ordering import SMALL_TABLE
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.training import leans_on_nuisances
from orthostream.engine.reservoir import LONGEST_BLOCK, SHORT_STREAM, joined, next_refit
from orthostream.engine.state import StreamState
from orthostream.inference.allowance import Bias
from orthostream.ingest.admission import Admission
from orthostream.models.base import Model
from orthostream.numerics.arrays import Array
from orthostream.progress import OnProgress
from orthostream.stream import Stream
from orthostream.tables.admitting import Table
from orthostream.tables.parts import Work, gathered
from orthostream.tables.sampling import Drawn, checksum
from orthostream.tables.scoring import draw_sample

_FOR_BIAS = 10
_MOST_FOR_VARIANCE, _FOR_A_NUMBER = 500_000, 20_000  # rows in all, and of each arm for a numeric covariate
# The bias check sees at least this share of the other rows. It sees up to this many, while more would steady it.
_CHECKED_SHARE, _CHECKED_ROWS = 0.2, 2_000_000
_CHECK_NOISE = 0.015  # the share of the variance that it may add by standing for unchecked rows
_COMPARED_ROWS = 12_000
_NEARLY_ALL = 0.95
_MOST_BUCKETS = 4_096


def only_narrows(model: Model) -> bool:
    """Whether better nuisances do no more than narrow the interval, as in a randomised test."""
    return not (leans_on_nuisances(model) or model.spec.declaration.learns_effects)


def rows_to_learn(stream: Stream, rows: int) -> int:
    """The most that the stream may need. It is a count at which the stream refits, or all of them."""
    spec = stream.spec
    if rows <= SMALL_TABLE or spec.optimizer.name != "newton":  # a first-order optimizer's path is no sum
        return rows
    if learns_on := not only_narrows(stream.model):
        # The bias is a product of two errors. If each falls as the cube root of the sample, or faster, this keeps
        # it from growing beside the standard error of the whole table.
        wanted = max(_FOR_BIAS * rows**0.75, SMALL_TABLE)
    else:
        wanted = min(_rows_for_variance(stream.layout), _MOST_FOR_VARIANCE)
    count = SHORT_STREAM
    while count < wanted:
        count = next_refit(count)
    return rows if learns_on and count + 2 * LONGEST_BLOCK > rows else min(count, rows)


def _rows_for_variance(layout: Layout) -> float:
    """In a randomised test, a smaller sample only widens the interval, by about its coefficients over its rows."""
    spec, covariates = layout.spec, layout.columns[layout.covariates]
    if any(outcome.cap and outcome.cap.percentile for outcome in spec.outcomes):
        return math.inf
    if not covariates:
        return 0
    if not spec.allocation or any(column.kind != "number" for column in covariates):
        return math.inf
    return _FOR_A_NUMBER * len(covariates) / min(filter(None, spec.allocation.values()))


@dataclass
class Learned:
    share: float = 0.0  # the stream has had the rows that drew up to this
    checksum: int = 0  # of those


class TableSample:
    """The rows that draw least, in buckets by their draws. The stream takes the first, and the bias check the rest."""

    def __init__(self, stream: Stream, table: Table, usable: float = 1.0) -> None:
        """`usable` is about the share of the rows that are observations."""
        self._stream, self._table = stream, table
        rows = max(table.rows * usable, 1)
        self._wanted = rows_to_learn(stream, round(rows))
        self._takes_all = self._wanted == round(rows)
        share = self._wanted / _NEARLY_ALL**2 / rows
        if stream.trainer.measures_bias:
            share += max(_CHECKED_SHARE, _CHECKED_ROWS / rows)
        else:
            share += _COMPARED_ROWS / rows
        share = 1.0 if self._takes_all else min(share, 1.0)
        self._count = min(max(round(share * rows / LONGEST_BLOCK), 1), _MOST_BUCKETS)
        self._per_bucket = math.nextafter(share / self._count, 2)
        work = partial(draw_sample, table.read, stream.spec.seed, share, self._per_bucket)
        self.buckets = table.parts.for_sample(share).deal(work, self._count, "Sampling")
        in_order = map(Drawn.in_order, self.buckets.fetch(range(self._count)))
        self._untaught = _up_to_each_refit(in_order, stream.state)

    @classmethod
    def of(cls, stream: Stream, table: Table, admission: Admission) -> "TableSample":
        """A larger one is drawn if many rows turn out to be no observations."""
        sample = cls(stream, table)
        if not sample._takes_all:
            first = next(sample._untaught)
            sample._untaught, values = chain([first], sample._untaught), first.values
            if (usable := len(table.observations(admission, values)) / len(values)) < _NEARLY_ALL:
                return cls(stream, table, usable)
        return sample

    def teach(self, admission: Admission, progress: OnProgress) -> Learned:
        """Give the stream rows until it needs no more."""
        stream, learned = self._stream, Learned()
        for rows in self._untaught:
            learned.share, learned.checksum = rows.draws[-1], learned.checksum + checksum(rows.values)
            stream.add_observations(self._table.observations(admission, rows.values))
            progress(min(stream.state.reservoir.end, self._wanted), self._wanted, "Learning")
            if stream.blocked:
                stream.settle()
                if not self._takes_all and (stream.state.fitted >= self._wanted or stream.has_learned):
                    return learned
        stream.settle()
        learned.share = 1.0 if self._takes_all else learned.share
        return learned

    def unseen(self, admission: Admission) -> Array | None:
        """After `teach`, enough observations that the stream has not had to compare two fits by."""
        observations = (self._table.observations(admission, rows.values) for rows in self._untaught)
        some = next(gathered(observations, len, _COMPARED_ROWS), [])
        return joined(some)[:_COMPARED_ROWS] if sum(map(len, some)) >= _COMPARED_ROWS else None

    def audit(self, learned: Learned, work: Work[list[Audit]]) -> Audit:
        """Of as many of the other rows as the check's noise calls for, which may be more once it has seen some."""
        fit, audit = self._stream.state.fit, Audit()
        # The bucket where the stream stopped counts if much of it is left.
        first = end = round(learned.share / self._per_bucket)
        wanted = self._buckets_to_check(learned, fit.audit.bias if fit else None)
        while more := range(end, min(first + wanted, self._count)):
            audits = self.buckets.parts(more).map(work, "Checking")
            audit = reduce(Audit.followed_by, chain.from_iterable(audits), audit)
            end, wanted = more.stop, self._buckets_to_check(learned, audit.bias)
        return audit

    def _buckets_to_check(self, learned: Learned, bias: Bias | None) -> int:
        share = 1.0
        if bias:
            noise = (1 - learned.share) * bias.variances.sum(axis=0).max() / bias.rows
            share = max(noise / (noise + _CHECK_NOISE), _CHECKED_SHARE)
        return math.ceil(share * (1 - learned.share) / self._per_bucket)


def _up_to_each_refit(buckets: Iterator[Drawn], state: StreamState) -> Iterator[Drawn]:
    for left in buckets:
        while len(left):
            size = next_refit(state.fitted) - state.reservoir.end
            yield left[:size]
            left = left[size:]
