"""Finished A/B tests, beside what analysts use: tea-tasting on polars, after DuckDB's roll-up for raw events."""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

import orthostream
from benchmarks.in_process import compile_kernels
from benchmarks.measuring import Measurement, repeatedly

EFFECT = 0.5
_WARM_UP_ROWS = 1_000_000  # enough to take the path of a large table
_DAY, _START = 86_400, 1_735_689_600
_TEST = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
_ROLL_UP = """
    with events as (select * from read_parquet('{path}')),
    exposures as (
        select user_id, arg_min(variant, time) as variant, min(time) as time
        from events where variant is not null group by user_id)
    select any_value(x.variant) as variant, coalesce(sum(e.revenue), 0) as revenue
    from exposures x left join (select * from events where revenue is not null) e
        on e.user_id = x.user_id and e.time between x.time and x.time + interval 7 day
    group by x.user_id
"""


def users(n: int, seed: int) -> pl.DataFrame:
    """A row for each user, with skewed revenue that the last month's foretells."""
    rng = np.random.default_rng(seed)
    arm, habit = rng.integers(0, 2, n), rng.lognormal(2, 0.8, n)
    before, after = habit * rng.gamma(4, 0.25, (2, n))
    return pl.DataFrame(
        {"variant": pl.Series(["A", "B"]).gather(arm), "before": before, "revenue": after + EFFECT * arm}
    )


def events(n: int, seed: int) -> pl.DataFrame:
    """A log in order of time: an exposure for each user, and nine orders on average, some after the window."""
    rng, count = np.random.default_rng(seed), n // 10
    arm, exposed = rng.integers(0, 2, count), _START + rng.integers(0, 14 * _DAY, count)
    buyer = rng.integers(0, count, n - count)
    ordered = exposed[buyer] + rng.integers(0, 9 * _DAY, len(buyer))
    revenue = rng.exponential(3, len(buyer)) + EFFECT / 7 * arm[buyer]
    log = pl.concat(
        [
            pl.DataFrame(
                {"user": np.arange(count), "time": exposed, "variant": pl.Series(["A", "B"]).gather(arm)}
            ),
            pl.DataFrame({"user": buyer, "time": ordered, "revenue": revenue}),
        ],
        how="diagonal",
    )
    user_id = pl.format("user-{}", pl.col("user")).alias("user_id")
    return log.sort("time").select(user_id, pl.from_epoch("time"), "variant", "revenue")


def _ours(table: object, **spec: object) -> tuple[float, float]:
    effect = orthostream.fit(table, **_TEST, **spec).effects[0]
    return effect.estimate, effect.std_error


def _tea_tasting(table: object, covariate: str | None = None) -> tuple[float, float]:
    import tea_tasting

    found = tea_tasting.Experiment(revenue=tea_tasting.Mean("revenue", covariate)).analyze(table)["revenue"]
    return found.effect_size, found.effect_size / found.statistic


def _timed(analyse: Callable, make: Callable, n: int, seed: int) -> Measurement:
    analyse(make(min(n, _WARM_UP_ROWS), seed + 1))
    table = make(n, seed)
    return replace(repeatedly(n, lambda: analyse(table)), truth=EFFECT)


def _in_parquet(analyse: Callable, n: int, seed: int) -> Measurement:
    with tempfile.TemporaryDirectory() as folder:

        def write(n: int, seed: int) -> Path:
            events(n, seed).write_parquet(path := Path(folder, f"{seed}.parquet"))
            return path

        return _timed(analyse, write, n, seed)


def our_users(n: int, seed: int, covariate: str | None) -> Measurement:
    compile_kernels()
    return _timed(lambda table: _ours(table, covariates=[covariate] if covariate else []), users, n, seed)


def their_users(n: int, seed: int, covariate: str | None) -> Measurement:
    return _timed(lambda table: _tea_tasting(table, covariate), users, n, seed)


def our_events(n: int, seed: int) -> Measurement:
    compile_kernels()
    return _in_parquet(lambda path: _ours(path, unit="user_id", time="time", window="7d"), n, seed)


def their_events(n: int, seed: int) -> Measurement:
    import duckdb

    duckdb.sql("set enable_progress_bar = false")
    return _in_parquet(
        lambda path: _tea_tasting(pl.DataFrame(duckdb.sql(_ROLL_UP.format(path=path)))), n, seed
    )
