"""A finished export of a product's events, for `fit`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orthostream.data.layout import Batch
from orthostream.data.readers import cells, formats
from orthostream.data.readers.columns import read_leniently
from orthostream.data.readers.files import open_frame, opened
from orthostream.errors import InputError, SpecError
from orthostream.result import Problem
from orthostream.sources import fields, lines, values
from orthostream.sources.flat import Named, tidied, tidied_json
from orthostream.sources.problems import stream_problems
from orthostream.sources.projection import Projector, paths_of
from orthostream.spec import Spec
from orthostream.spec.filters import JSON
from orthostream.spec.labels import label_key, label_text
from orthostream.spec.query import Query
from orthostream.spec.source import Source

_ROWS = 1 << 17  # read at once
_NAME = ""  # of the one stream


class Projected(NamedTuple):
    spec: Spec
    rows: Batch
    latest: float | None  # the time of the export's latest event
    problems: list[Problem]


def project(parts: Iterable[object], spec: Mapping[str, Any], sheet: str | None = None) -> Projected:
    """An export's tables or files as one finished table, for a spec whose `source` is the source's own spec."""
    if isinstance(spec["source"], str):
        raise SpecError('spec: with no server, source is the source\'s own spec, as in {"metrics": {...}}')
    source = Source.parse(spec["source"])
    draft = dict(spec)
    if draft.get("control") is not None and not (draft.get("arms") or draft.get("allocation")):
        draft["arms"] = [draft["control"], "another arm"]
    query = Query.parse(source, draft)
    paths, tables, seen = paths_of(source, [query]), [], dict[str, None]()
    for table in (table for part in parts for table in _tables(part, Named.of(source, [query]), sheet)):
        flat = fields.with_fields(table, paths) if JSON in table.schema.names else table
        tables.append(fields.select(flat, paths))
        seen |= dict.fromkeys(fields.field_names(table, tables[-1][source.event]))
    if not tables:
        raise InputError("there are no events; check that the export has its rows")

    query = Query.parse(source, {**draft, **_found(source, query, pa.concat_tables(tables), draft != spec)})
    projection = Projector(source, {_NAME: query})
    projection.survey.note_fields(seen)
    while tables:
        projection.add(tables.pop(0))
    cohort = projection.cohorts[_NAME]
    if not (batches := list(cohort.rows())):
        causes = [problem.message for problem in stream_problems(projection, cohort)]
        raise InputError(causes[0] if causes else "every exposure is excluded; check exclude")
    batch = Batch(np.concatenate([batch.values for batch in batches]), batches[0].labels)
    return Projected(query.spec, batch, projection.timeline.end(), stream_problems(projection, cohort))


def read_lines(path: str | os.PathLike[str], named: Named, sheet: str | None = None) -> bytes:
    """A file of any format as JSON Lines, each with its line break."""
    events = _open(path, named, sheet)
    return (
        tidied_json(events, named) if isinstance(events, bytes) else lines.ended(lines.from_table(events)[0])
    )


def _open(export: object, named: Named, sheet: str | None) -> Any:
    """JSON Lines, each with its line break, or else an Arrow table."""
    if isinstance(export, list | tuple):
        return lines.ended(lines.from_json(lines.encode(export))[0])
    if is_file := isinstance(export, str | os.PathLike):
        with opened(Path(export)) as file:
            export = formats.unpack(file.read())
        if formats.format_of(export, formats.CSV) == formats.JSON:
            return lines.ended(lines.from_json(export)[0])
    return tidied(open_frame(export, None, sheet, named.paths), named, whole_file=is_file)


def _tables(export: object, named: Named, sheet: str | None) -> Iterator[Any]:
    table = _open(export, named, sheet)
    if isinstance(table, bytes):
        table = pa.table({JSON: lines.as_column(tidied_json(table, named, every_field=False))})
    return (table[start : start + _ROWS] for start in range(0, len(table), _ROWS))


def _found(source: Source, query: Query, events: Any, find_arms: bool) -> dict[str, Any]:
    """The arms, and the covariates that are categories, as the experiment's exposures show them."""
    exposures = events.filter(pc.equal(events[source.event], source.exposure.event))
    named = exposures[source.exposure.experiment].combine_chunks()
    exposures = exposures.filter(
        values.each_distinct(named, lambda t: label_text(t) == query.experiment) == 1
    )
    spec, found = query.spec, {}
    columns = {name: exposures[name].combine_chunks() for name in exposures.column_names}
    found["categorical"] = list(spec.categorical)
    for name in dict.fromkeys([*spec.covariates, *spec.modifiers]):
        if name in query.attributes and name not in spec.categorical:
            read = read_leniently("covariate", values.number_texts(columns, name, np.arange(len(exposures))))
            found["categorical"] += [name] if np.isinf(read).sum() > np.isfinite(read).sum() else []
    if find_arms and len(exposures):
        labels = {
            label_key(text): text for text in exposures[spec.arm_column].drop_null().unique().to_pylist()
        }
        found["arms"] = sorted(text for key, text in labels.items() if key not in cells.NO_VALUE)
    return found
