"""A Spark DataFrame as parts. Executors run the same work as threads do, and Spark moves its items as bytes."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import count, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import StorageLevel, TaskContext
from pyspark.sql import functions, types

from orthostream.data.layout import Layout
from orthostream.data.readers.frames import Frame
from orthostream.data.readers.names import find_columns, require_columns
from orthostream.data.readers.rules import Rules
from orthostream.errors import InputError
from orthostream.numerics.draws import scrambled
from orthostream.stream import Stream
from orthostream.tables.fitting import UnsteadyTable, fit_in_parts
from orthostream.tables.grouping import has_groups
from orthostream.tables.inputs import Piece, needed_columns, piece_rows
from orthostream.tables.parts import FOR_DRIVER, Buckets, Dealing, Outcome, Parts, Work, gathered
from orthostream.tables.sampling import PART_ROWS
from orthostream.tables.whole import Options

Unpack = Callable[[Iterator[Any]], Iterable[tuple[int, Iterator[Any]]]]  # a partition's batches to its parts
_DRAW = "draw"
_DEALT = "bucket long, part long, place long, item binary"
_REFUSED = FOR_DRIVER - 1  # the bucket for errors in the input, which Spark would take for faults and retry
_MOST_PARTITIONS = 1_024  # the driver holds the sums of all of them at once
_PLAIN = types.NumericType, types.BooleanType, types.DateType, types.TimestampType, types.TimestampNTZType


def fit_on_spark(table: Any, fields: Mapping[str, Any], draft: Rules, options: Options) -> Stream:
    with ExitStack() as kept:
        with suppress(UnsteadyTable):  # as after a shuffle, which delivers a partition's rows in any order
            return fit_in_parts(SparkInput(table, draft, kept), fields, draft, options)
        return fit_in_parts(SparkInput(table, draft, kept, sort=True), fields, draft, options)


class SparkInput:
    from_files = False

    def __init__(self, table: Any, rules: Rules, kept: ExitStack, *, sort: bool = False) -> None:
        """With `sort`, each partition has its rows in one order, however they come. `kept` frees what is cached."""
        if table.isStreaming:
            raise InputError(
                "this DataFrame is a stream; pass a finished one, or send its events to a server"
            )
        self._header, self._rules, self._kept = table.columns, rules, kept
        self._found = find_columns(rules.names, self._header)
        require_columns(rules.names, self._found, self._header)
        # By position, since a name may hold dots or spaces.
        table = table.toDF(*(f"c{at}" for at in range(len(self._header))))
        table = table.select(*(f"c{at}" for at in self._found.values())).coalesce(_MOST_PARTITIONS)
        self._table = table.sortWithinPartitions(*table.columns) if sort else table
        self.rows, self.totals = table.count(), set[int]()

    def parts(self, numeric: Collection[str] | None = None) -> Parts:
        found, header, size = self._found, self._header, piece_rows(self._rules)
        plain = {
            name: isinstance(self._table.schema[f"c{at}"].dataType, _PLAIN) for name, at in found.items()
        }
        needed = needed_columns(self._rules, plain, numeric)

        def pieces(first: int, batches: Iterator[Any]) -> Iterator[Piece]:
            for table in map(pa.Table.from_batches, gathered(batches, len, size)):
                columns = dict.fromkeys(found, pa.nulls(len(table))) | dict(
                    zip(needed, table.columns, strict=False)
                )
                draws = table[_DRAW].to_numpy() if _DRAW in table.column_names else None
                yield Piece(Frame(columns, len(table), header), first, draws=draws)
                first += len(table)

        def unpack(batches: Iterator[Any]) -> Iterator[tuple[int, Iterator[Piece]]]:
            context = TaskContext.get()
            assert context
            yield context.partitionId(), pieces(context.partitionId() * PART_ROWS, batches)

        if not needed:
            return _SparkParts(self._table.select(functions.lit(True)).limit(1), unpack, self._kept)
        table = self._table.select(*(f"c{found[name]}" for name in needed))
        if numeric is None and not has_groups(Layout(self._rules.spec)):
            # Handing rows to Python is most of Spark's work, so it makes the draws, and leaves out rows itself.
            table = table.withColumn(_DRAW, functions.rand(scrambled(self._rules.spec.seed)))
        return _SparkParts(table, unpack, self._kept)


@dataclass
class _SparkParts:
    table: Any
    unpack: Unpack
    kept: ExitStack

    def map(self, work: Work[Outcome], activity: str) -> Iterator[Outcome]:
        dealt = self._dealt(lambda part, items: [(FOR_DRIVER, work(part, items))])
        return _for_driver(dealt)

    def deal(self, work: Dealing, count: int | None, activity: str) -> Buckets:
        dealt = self._dealt(work)
        if count is not None:
            dealt = dealt.repartition(count, "bucket").sortWithinPartitions("bucket", "part", "place")
        self.kept.callback(dealt.persist(StorageLevel.DISK_ONLY).unpersist)
        return _SparkBuckets(dealt, list(_for_driver(dealt.filter(dealt.bucket < 0))), self.kept)

    def for_sample(self, share: float) -> Parts:
        if _DRAW not in self.table.columns:
            return self
        return replace(self, table=self.table.filter(self.table[_DRAW] <= share))

    def _dealt(self, work: Dealing) -> Any:
        unpack = self.unpack

        def on_executor(batches: Iterator[Any]) -> Iterator[Any]:
            for part, items in unpack(batches):
                for place, (bucket, item) in zip(count(), _or_refusal(work, part, items), strict=False):
                    payload = pa.array([pickle.dumps(item, pickle.HIGHEST_PROTOCOL)], pa.binary())
                    yield pa.record_batch(
                        {"bucket": [bucket], "part": [part], "place": [place], "item": payload}
                    )

        return self.table.mapInArrow(on_executor, _DEALT)


@dataclass
class _SparkBuckets:
    dealt: Any
    told: list[Any]
    kept: ExitStack

    def parts(self, buckets: range) -> Parts:
        return _SparkParts(self._only(buckets), _by_bucket, self.kept)

    def fetch(self, buckets: range) -> Iterator[list[Any]]:
        rows = self._only(buckets).orderBy("bucket", "part", "place").toLocalIterator(prefetchPartitions=True)
        for _, own in groupby(rows, itemgetter("bucket")):
            yield [pickle.loads(row["item"]) for row in own]

    def for_driver(self) -> Iterator[Any]:
        return iter(self.told)

    def _only(self, buckets: range) -> Any:
        return self.dealt.filter(self.dealt.bucket.between(buckets.start, buckets.stop - 1))


def _or_refusal(work: Dealing, part: int, items: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    try:
        with np.errstate(all="ignore"):
            yield from work(part, items)
    except InputError as error:
        yield _REFUSED, error


def _for_driver(dealt: Any) -> Iterator[Any]:
    """The items come from this program's own executors, as any result in Spark does."""
    for row in sorted(dealt.collect(), key=itemgetter("bucket", "part", "place")):
        item = pickle.loads(row["item"])
        if row["bucket"] == _REFUSED:
            raise item
        yield item


def _by_bucket(batches: Iterator[Any]) -> Iterator[tuple[int, Iterator[Any]]]:
    rows = (row for batch in batches for row in zip(batch["bucket"].to_pylist(), batch["item"], strict=True))
    for bucket, own in groupby(rows, itemgetter(0)):
        yield bucket, (pickle.loads(item.as_buffer()) for _, item in own)
