"""`fit` of a Spark DataFrame, on two executors that are processes of their own. Run by `make test-spark`."""

import os
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions

from benchmarks.designs import DESIGNS, spec_for
from benchmarks.parts import effect_in_one_stream
from orthostream import InputError, fit
from orthostream.tables import spark as on_spark
from tests.parts.tables import AB, assert_same_report, event_log, in_small_parts, users
from tests.spark.cluster import spark_session

USERS = {"outcomes": ["y", "bought"], "treatment": "arm", "control": "A", "segments": ["country"]}


@pytest.fixture(scope="module")
def spark():
    with spark_session(2) as session:
        yield session


def in_two_files(spark, table, folder):
    for name, half in (("1", table[: len(table) // 2]), ("2", table[len(table) // 2 :])):
        pq.write_table(half, folder / f"{name}.parquet")
    return spark.read.parquet(str(folder))


@pytest.fixture
def stored(spark, tmp_path, monkeypatch):
    """A table as a DataFrame of two files, and its result in one process."""

    def store(table, **spec):
        expected = fit(table, **spec)
        in_small_parts(monkeypatch)
        return in_two_files(spark, table, tmp_path), expected

    return store


def test_raw_events_are_brought_together_by_id_unit_and_cluster(spark, stored):
    spec = AB | {"unit": "user", "time": "time", "window": "3d", "event_id": "id", "cluster": "shop"}
    table, expected = stored(event_log(30_000), **spec)
    assert_same_report(expected, fit(table, **spec))
    assert not spark.sparkContext._jsc.getPersistentRDDs()


def test_a_sorted_observational_table_agrees_within_half_a_standard_error(spark, tmp_path):
    """With the default sizes, since the gap depends on how many rows are learned from and checked."""
    table = pa.table(DESIGNS["smooth"].sample(600_000, 5)).sort_by("d")
    expected = effect_in_one_stream(table, spec_for(5))
    found = fit(in_two_files(spark, table, tmp_path), **spec_for(5))
    assert (found.n, found.status) == (600_000, "ready")
    assert abs(found.effects[0].estimate - expected.estimate) < expected.std_error / 2


def test_a_lost_executor_changes_nothing(stored, tmp_path, monkeypatch):
    spec = AB | {"unit": "user", "time": "time", "window": "3d"}
    table, expected = stored(event_log(30_000), **spec)
    killed, in_parts = tmp_path / "killed", on_spark._SparkParts.map

    def with_a_loss(self, work, activity):
        def fatal(part, items):
            """The first to score kills its own executor, with the cached parts and shuffled files that it holds."""
            if activity == "Scoring":
                try:
                    killed.touch(exist_ok=False)
                except FileExistsError:
                    return work(part, items)
                executor = int(Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(")")[2].split()[1])
                assert b"CoarseGrainedExecutorBackend" in Path(f"/proc/{executor}/cmdline").read_bytes()
                killed.write_text(str(executor))
                os.kill(executor, signal.SIGKILL)
            return work(part, items)

        return in_parts(self, fatal, activity)

    monkeypatch.setattr(on_spark._SparkParts, "map", with_a_loss)
    assert_same_report(expected, fit(table, **spec))
    assert not Path(f"/proc/{int(killed.read_text())}").exists()


def test_rows_that_come_in_another_order_each_time_count_once(stored):
    def shuffled(batches):
        for batch in batches:
            yield batch.take(np.random.default_rng().permutation(len(batch)))

    table, expected = stored(users(40_000).sort_by("arm"), **USERS)
    assert_same_report(expected, fit(table.mapInArrow(shuffled, table.schema), **USERS))


def test_the_sample_is_independent_of_arms_that_spark_drew_with_the_same_seed(spark):
    arm, before = functions.col("arm"), functions.col("before")
    table = spark.range(250_000, numPartitions=2).select(
        (functions.rand(0) < 0.5).cast("int").alias("arm"), functions.randn(100).alias("before")
    )
    table = table.withColumn("y", before * (1 + arm) + functions.randn(200) / 10)
    spec = {"outcomes": ["y"], "treatment": "arm", "allocation": {"0": 0.5, "1": 0.5}}
    effect = fit(table, **spec, covariates=["before"]).effects[0]
    # With each arm's slope learned, what is left is the spread of the effect, which is `before`.
    assert effect.std_error == pytest.approx(1.02 / 250_000**0.5, rel=0.02)
    assert abs(effect.estimate) < 4 * effect.std_error


def test_bad_input_names_the_column_and_the_value(spark):
    number = functions.col("id")
    y = functions.when(number == 30_123, "oops").otherwise(number.cast("string"))
    table = spark.range(40_000, numPartitions=2).select((number % 2).alias("d"), y.alias("order.total"))
    with pytest.raises(InputError, match=r"^column 'order\.total': 'oops' is not a number"):
        fit(table, outcomes=["order.total"], treatment="d")
    with pytest.raises(InputError, match=r"column 'order\.totl'.*did you mean"):
        fit(table, outcomes=["order.totl"], treatment="d")
