"""The estimate for a table in parts: learn on a sample, score the other rows where they are, and merge the sums."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from orthostream.data.layout import Batch
from orthostream.data.readers.rules import Rules
from orthostream.engine.anchoring import has_strayed
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.long import Standing
from orthostream.engine.refits.refit import steady_arithmetic
from orthostream.engine.refits.surrogacy import Surrogacy, is_taught
from orthostream.errors import InputError
from orthostream.experiment.periods import Periods, may_ramp
from orthostream.inference.accumulators import Estimation
from orthostream.ingest.admission import Admission
from orthostream.numerics.arrays import Array, reuse_freed_memory
from orthostream.progress import OnProgress
from orthostream.stream import Stream
from orthostream.tables import grouping
from orthostream.tables.admitting import Admitter, Counts, Table, admitted
from orthostream.tables.inputs import Piece, TableInput
from orthostream.tables.learning import Learned, TableSample, only_narrows
from orthostream.tables.moments import Moments
from orthostream.tables.scoring import Scored, Scorer
from orthostream.tables.survey import TableSurvey
from orthostream.tables.whole import Options, check_table, finish

_MOST_FOR_HISTORY = 20_000_000  # values
_MOST_PASSES = 4  # of Newton's method over the whole table; one is the rule


class UnsteadyTable(InputError):
    """A table that gave other rows, or the same in another order, when it was read again."""


@steady_arithmetic()
def fit_in_parts(source: TableInput, fields: Mapping[str, Any], draft: Rules, options: Options) -> Stream:
    reuse_freed_memory()
    survey, until, progress = TableSurvey.of(source, fields, draft), options.until, options.progress
    layout, finds_ramp = survey.layout, options.code.takes_periods and may_ramp(survey.layout)
    events = grouping.events_of(source.parts(), survey, source.rows, finds_ramp)
    if grouping.has_groups(layout):
        events, notes = grouping.grouped(events, layout, source.rows)
    else:
        notes = grouping.notes_of(events) if finds_ramp else grouping.Notes()
    periods = Periods.find(layout, np.concatenate(notes.assignments)) if notes.assignments else None

    stream = options.stream(periods.spec if periods else layout.spec, periods)
    levels = Batch(periods.added_to(survey.sample.values), survey.sample.labels) if periods else survey.sample
    check_table(stream.model, levels)
    stream.state.admission.expect(stream.layout, levels)
    admitter = Admitter(stream.model, periods, deepcopy(stream.state.admission))
    if layout.spec.surrogates:  # the index needs all the taught rows before any event is scored
        taught = all_rows(source, survey, partial(is_taught, layout))
        stream.teach(Batch(periods.added_to(taught) if periods else taught))
        stream.settle()
        admitter.surrogacy = Surrogacy(index=stream.state.surrogacy.index)

    if grouping.has_groups(layout) or layout.spec.quantiles:
        end = notes.timeline.end() if until is None else until
        table, counts = admitted(events, admitter, end)
        if until is None:  # only all the parts together can show that the units fell silent before that end
            counts.admission.find_until(stream.layout, end, notes.timeline)
            if counts.admission.fell_silent:
                end, ending = counts.admission.until, counts.admission.ending
                table, counts = admitted(events, admitter, end)
                counts.admission.until, counts.admission.ending = end, ending
                counts.admission.fell_silent = True
        if counts.admission.deduplicator:
            counts.admission.deduplicator.merge(notes.deduplicator)
        _estimate(stream, table, admitter, progress)
    else:  # each row is an observation, and is admitted on its way to being scored
        table = Table(
            source.parts(), source.rows, survey.reader.read, admitter.observations, survey.reader.unchecked
        )
        counts = Counts(_estimate(stream, table, admitter, progress))
    stream.adopt_counts(counts.admission, counts.early, counts.quantiles)
    stream.close()
    if options.history and layout.time is not None and source.rows * layout.width <= _MOST_FOR_HISTORY:
        # A history is a path through every row in turn, which takes the whole table in memory.
        values = all_rows(source, survey)
        batch = Batch(periods.added_to(values) if periods else values, levels.labels)
        stream.adopt_history(finish(options.stream(stream.spec, periods, history=True), batch, progress))
    return stream


def all_rows(
    source: TableInput, survey: TableSurvey, chosen: Callable[[Array], Array] | None = None
) -> Array:
    def read(part: int, pieces: Iterator[Piece]) -> list[Array]:
        batches = (survey.reader.read(piece, slice(None)) for piece in pieces)
        return [values[chosen(values)] if chosen else values for values in batches]

    return np.concatenate(list(chain.from_iterable(source.parts().map(read, "Reading"))))


def _estimate(stream: Stream, table: Table, admitter: Admitter, progress: OnProgress) -> Admission:
    """Give the stream the scores of every row. Returns the counts of whatever was admitted on the way."""
    counts, sample = admitter.start(), TableSample.of(stream, table, admitter.start())
    learned, model, state = sample.teach(counts, progress), stream.model, stream.state
    if learned.share == 1 or state.fit is None or state.estimation is None:
        return counts
    estimation, trainer = state.estimation, stream.trainer
    scorer = Scorer(
        table.read,
        table.observations,
        admitter,
        trainer,
        state.fit,
        estimation.coordinates,
        estimation.anchor,
        learned.share,
        estimation.overall.sums.clusters,
        table.unchecked and Moments.start(model, estimation, state.fit.encoder),
        table.unchecked,
    )
    if state.fit.folds[0] and only_narrows(model) and (unseen := sample.unseen(admitter.start())) is not None:
        scorer = scorer.without_idle_networks(unseen)
    for _ in range(_MOST_PASSES):
        merged, counts = _score_the_rest(stream, table, scorer, learned)
        merged.mark_refit(model)
        if converged := not has_strayed(model, merged):
            break
        theta = Standing.of(model, merged, converged=True).theta
        scorer = replace(scorer, anchor=theta[..., : estimation.anchor.shape[2]])  # without any later levels
    audit = Audit()
    if trainer.measures_bias:
        audit = sample.audit(learned, scorer.audit).scaled_to(merged.n - estimation.n)
    stream.adopt_estimation(merged, audit, converged)
    return counts


def _score_the_rest(
    stream: Stream, table: Table, scorer: Scorer, learned: Learned
) -> tuple[Estimation, Admission]:
    """The stream's estimation with every part's merged into it, and the parts' counts."""
    merged, counts = deepcopy(stream.state.estimation), scorer.admitter.start()
    sampled, unplaced = 0, list[Array]()
    assert merged
    merged.move_anchor(scorer.anchor)
    for scored in _all_scored(table, scorer):
        merged.merge(scored.estimation)
        counts.merge(scored.admission)
        sampled += scored.sampled
        unplaced += scored.unplaced
    if (sampled - learned.checksum) % 2**64:  # rows would be scored twice, and by what they had taught
        raise UnsteadyTable("the table changed while it was being read; save a copy of it, and fit that")
    for values in unplaced:
        merged.advance(
            stream.model, *scorer.job(values).scored(scorer.fit, merged.coordinates), ordered=False
        )
    return merged, counts


def _all_scored(table: Table, scorer: Scorer) -> Iterator[Scored]:
    moments = deepcopy(scorer.moments)
    for scored in table.parts.map(scorer.score, "Scoring"):
        if moments and scored.moments:
            moments.sums += scored.moments.sums
        yield scored
    if moments:
        yield scorer.score_moments(moments)
