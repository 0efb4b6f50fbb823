"""From a source's events to the rows of all the streams that read it. Each event is read once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.readers.arrays import plain
from orthostream.data.readers.columns import read_leniently
from orthostream.ingest.timeline import Timeline
from orthostream.numerics.arrays import Array
from orthostream.numerics.keys import KeyIndex
from orthostream.sources import values
from orthostream.sources.cohort import Cohort
from orthostream.sources.identity import NONE
from orthostream.sources.register import Exclusion, Register
from orthostream.sources.survey import Survey
from orthostream.spec import Spec
from orthostream.spec.filters import NUMBER, RECEIVED
from orthostream.spec.labels import label_text
from orthostream.spec.query import Query
from orthostream.spec.source import Series, Source

Columns = Mapping[str, Any]
_LONGEST_TICK = 600
_NO_ROWS = np.zeros(0, np.int64)


def paths_of(source: Source, queries: Iterable[Query]) -> list[str]:
    """The fields that a projection reads."""
    queries = list(queries)
    paths = [*source.ids, *source.times, *source.names, source.event_id]
    paths += [source.exposure.experiment, source.exposure.arm]
    for series in _series(source, queries):
        paths += [condition.path for condition in series.where] + ([series.value] if series.value else [])
    for query in queries:
        paths += [*query.attributes, *(condition.path for where in query.exclude for condition in where)]
    return list(dict.fromkeys([*paths, *(NUMBER + path for path in number_paths(source, queries))]))


def number_paths(source: Source, queries: Sequence[Query]) -> list[str]:
    """Those of them that it reads as numbers."""
    every = _series(source, queries)
    wheres = [*(series.where for series in every), *(where for query in queries for where in query.exclude)]
    paths = [series.value for series in every if series.value]
    paths += [one.path for where in wheres for one in where if type(one.values[0]) in (int, float)]
    for query in queries:
        spec = query.spec
        labels = {
            *spec.categorical,
            spec.arm_column,
            spec.cluster,
            *set(spec.segments) - set(spec.covariates),
        }
        paths += [path for path in query.attributes if path not in labels]
    return list(dict.fromkeys(paths))


def _series(source: Source | None, queries: Iterable[Query]) -> list[Series]:
    defined = [series for metric in source.metrics.values() for series in metric.series] if source else []
    used = [series for query in queries for measure in query.outcomes for series in measure.steps]
    return list(dict.fromkeys([*defined, *used]))


class Projector:
    """`add` events in order of arrival, and ask any of `cohorts` for its rows at any time."""

    def __init__(self, source: Source, queries: Mapping[str, Query]) -> None:
        self.source, self.survey = source, Survey()
        self._queries = list(queries.values())
        self.paths = paths_of(source, self._queries)
        self._series = _series(source, queries.values())
        self._register = Register(_series(None, queries.values()), [q.exclude for q in queries.values()])
        self._event_ids, self.timeline = KeyIndex(), Timeline()
        self.cohorts = {name: Cohort(query, self._register) for name, query in queries.items()}

    @property
    def nbytes(self) -> int:
        shared = self._register.nbytes + self._event_ids.nbytes
        return shared + sum(cohort.nbytes for cohort in self.cohorts.values())

    def events_with(self, paths: Collection[str]) -> set[str] | None:
        """The names of the events in which these fields matter, or None for all."""
        source, names, paths = self.source, set[str](), {path.removeprefix(NUMBER) for path in paths}
        if not paths.isdisjoint([*source.ids, *source.times, *source.names, source.event_id]):
            return None
        queries = self._queries
        excludes = any(one.path in paths for query in queries for where in query.exclude for one in where)
        for series in self._series:
            if excludes or series.value in paths or any(one.path in paths for one in series.where):
                names.update(series.events)
        of_exposures = {
            source.exposure.experiment,
            source.exposure.arm,
            *(p for q in queries for p in q.attributes),
        }
        return names | ({source.exposure.event} if excludes or not of_exposures.isdisjoint(paths) else set())

    def times(self) -> dict[str, float | None]:
        """The source's time for each stream, in steps so coarse that one with no events is seldom disturbed."""
        now = self.timeline.now()
        steps = {name: _tick(cohort.query.spec) for name, cohort in self.cohorts.items()}
        return {name: None if now is None else now // step * step for name, step in steps.items()}

    def add(self, table: Any) -> None:
        """Take a table with a column of text for each of `paths`."""
        source, survey, register = self.source, self.survey, self._register
        events, received = self._new_events(table)
        times = self._times(events, received)
        dated = np.isfinite(times)
        keys = [values.keys(events[path]) for path in source.ids]
        ids, joins = register.identities.add(keys, np.where(dated, times, np.inf))
        usable = dated & (ids != NONE)
        names = pc.coalesce(*(events[path] for path in source.names))
        rows_of = _rows_by_value(names)

        survey.note_names(names)
        survey.note_unusable("no_id", events, np.flatnonzero(ids == NONE))
        survey.note_unusable("no_time", events, np.flatnonzero(~dated & (ids != NONE)))
        # An event with two ids and no name has done its work.
        alone = sum(~np.isnan(column) for column in keys) == 1
        survey.note_unusable(
            "no_name", events, np.flatnonzero(values.flags(names.is_null()) & usable & alone)
        )
        survey.most_ids = max(survey.most_ids, register.identities.most_ids(joins))
        survey.present.update({path: len(column) - column.null_count for path, column in events.items()})

        facts = self._facts(events, rows_of, usable)
        exposures = self._exposures(events, rows_of.get(source.exposure.event, _NO_ROWS))
        exposed, kept = np.zeros((2, len(ids)), np.bool_)
        exposed[rows_of.get(source.exposure.event, _NO_ROWS)] = True
        self.timeline.add(np.where(dated, times, np.nan), exposed)
        for series in register.numbers:
            kept[facts[series][0]] = True
        for cohort in self.cohorts.values():
            kept[exposures.get(cohort.query.experiment, _NO_ROWS)] = True
        rows = np.flatnonzero(kept & usable)
        span = register.append(rows, ids, times, facts)
        excluded: dict[Exclusion, Array] = {(): np.zeros(len(ids), np.bool_)}
        for exclusion, marks in register.excluded.items():
            excluded[exclusion] = np.zeros(len(ids), np.bool_)
            for where in exclusion:
                excluded[exclusion][values.matching(events, where, np.flatnonzero(kept))] = True
            marks[span] = excluded[exclusion][rows]

        faults: dict[str, list[Array]] = {}
        for cohort in self.cohorts.values():
            cohort.follow(joins)
            own = exposures.get(cohort.query.experiment, _NO_ROWS)
            own = own[~excluded[cohort.query.exclude][own]]
            if not len(own):
                continue
            cohort.exposures += len(own)
            cohort.faults["no_id", source.unit[0]] += int((ids[own] == NONE).sum())
            cohort.faults["no_time", source.time] += int((~dated[own] & (ids[own] != NONE)).sum())
            own = own[usable[own]]
            matrix, whole, faulty = cohort.reader.read(events, own)
            cohort.expose(span.start + np.searchsorted(rows, own[whole]), matrix[whole])
            for fault, faulty_rows in faulty.items():
                cohort.faults[fault] += len(faulty_rows)
                faults.setdefault(fault[0], []).append(faulty_rows)
        for cause, parts in faults.items():
            survey.note_unusable(cause, events, np.unique(np.concatenate(parts)))

    def _new_events(self, table: Any) -> tuple[Columns, Array | None]:
        """Without those whose event id has come before."""
        keys = values.keys(plain(table[self.source.event_id]))
        named, known = np.flatnonzero(~np.isnan(keys)), self._event_ids.size
        places = self._event_ids.add(keys[named])
        table = table.select([name for name in (*self.paths, RECEIVED) if name in table.schema.names])
        if repeats := len(named) - (self._event_ids.size - known):
            new = np.ones(len(keys), np.bool_)
            new[named] = places > np.maximum.accumulate(np.concatenate([[known - 1], places[:-1]]))
            table = table.filter(new)
        self.survey.duplicates += repeats
        self.survey.events += len(table)
        received = table[RECEIVED].to_numpy() if RECEIVED in table.schema.names else None
        return {path: plain(table[path]) for path in self.paths}, received

    def _times(self, events: Columns, received: Array | None) -> Array:
        times = values.times(pc.coalesce(*(events[path] for path in self.source.times)))
        if received is not None and not self.source.given("time"):  # in Segment's API the time is optional
            times = np.where(np.isnan(times), received, times)
        return times

    def _facts(self, events: Columns, rows_of: Mapping[str, Array], usable: Array) -> dict[Series, Any]:
        """Each series' rows, and their values."""
        facts, survey, unreadable = {}, self.survey, np.zeros(len(usable), np.bool_)
        for series in self._series:
            rows = np.concatenate([rows_of.get(name, _NO_ROWS) for name in set(series.events)])
            rows = values.matching(events, series.where, rows) if len(rows) else rows
            survey.matched[series] += len(rows)
            survey.lost[series] += int((~usable[rows]).sum())
            rows = rows[usable[rows]]
            numbers = np.ones(len(rows))
            if series.value and len(rows):
                numbers = read_leniently("number", values.number_texts(events, series.value, rows))
                unreadable[rows[np.isinf(numbers)]] = True
                rows, numbers = rows[~np.isnan(numbers)], numbers[~np.isnan(numbers)]
            survey.valued[series] += len(rows)
            facts[series] = rows, numbers
        survey.note_unusable("not_a_number", events, np.flatnonzero(unreadable))
        return facts

    def _exposures(self, events: Columns, rows: Array) -> dict[str, Array]:
        """Their rows, by experiment."""
        if not len(rows):
            return {}
        experiments = events[self.source.exposure.experiment].take(rows)
        self.survey.note_exposures(experiments, events[self.source.exposure.arm].take(rows))
        self.survey.note_unusable("no_experiment", events, rows[values.flags(experiments.is_null())])
        found: dict[str, Array] = {}
        for text, own in _rows_by_value(experiments).items():
            name = label_text(text)
            found[name] = np.union1d(found[name], rows[own]) if name in found else rows[own]
        return found


def _tick(spec: Spec) -> float:
    return min(_LONGEST_TICK, *(spec.window_of(outcome)[1] / 100 for outcome in spec.outcomes))


def _rows_by_value(texts: Any) -> dict[str, Array]:
    coded = texts.dictionary_encode()
    codes = coded.indices.fill_null(len(coded.dictionary)).to_numpy()
    order = pc.sort_indices(pa.array(codes)).to_numpy().view(np.int64)
    groups = np.split(order, np.cumsum(np.bincount(codes, minlength=len(coded.dictionary))))
    return dict(zip(coded.dictionary.to_pylist(), groups, strict=False))


@cache
def warm_up() -> None:
    """Compile, or load from the disk cache, every kernel."""
    source = Source.parse({"exposure": {"experiment": "event"}, "metrics": {"seen": {"steps": ["Seen"]}}})
    query = Query.parse(source, {"experiment": source.exposure.event, "outcomes": ["seen"]})
    projection = Projector(source, {"": query})
    for user, time, name in [("a", "1", "Seen"), ("a", "2", source.exposure.event), ("b", "3", "Seen")]:
        event = {
            "userId": user,
            "anonymousId": "c",
            "timestamp": time,
            "event": name,
            source.exposure.arm: "1",
        }
        projection.add(
            pa.table({path: pa.array([event.get(path)], pa.string()) for path in projection.paths})
        )
        list(projection.cohorts[""].rows())
