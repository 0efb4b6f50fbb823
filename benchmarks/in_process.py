"""The library and its peers, each timed after imports and a small warm-up run."""

import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import orthostream
from benchmarks.measuring import Measurement, Workload, repeatedly, stopwatch

_WARM_UP_ROWS = 2_000


def compile_kernels() -> None:
    from orthostream.stream import warm_up

    warm_up()


def _time_fit(fit: Callable, work: Workload, n: int) -> Measurement:
    """Everybody starts from the same pandas table, and ends with an estimate and its standard error."""
    import pandas as pd

    fit(pd.DataFrame(work.sample(_WARM_UP_ROWS, part=1)))
    table = pd.DataFrame(work.sample(n))
    return repeatedly(n, lambda: fit(table))


def our_fit(work: Workload, n: int) -> Measurement:
    def fit(table):
        effect = orthostream.fit(table, **work.spec).effects[0]
        return effect.estimate, effect.std_error

    compile_kernels()
    return _time_fit(fit, work, n)


def many_estimators(work: Workload, streams: int, events: int) -> Measurement:
    """What `service.many_streams` does, with an `Estimator` for each stream."""

    def estimate(table: dict) -> None:
        estimator = orthostream.Estimator(**work.spec)
        estimator.update(table)
        estimator.estimate()

    tables = [work.sample(events, index) for index in range(streams)]
    compile_kernels()
    estimate(work.sample(_WARM_UP_ROWS, part=999_999))
    with stopwatch(streams * events) as measurement:
        for table in tables:
            estimate(table)
    return measurement


def _lightgbm_learners() -> tuple:
    from lightgbm import LGBMClassifier, LGBMRegressor

    warnings.simplefilter("ignore")  # about feature names, once a fold
    return LGBMRegressor(verbose=-1), LGBMClassifier(verbose=-1)


def econml_fit(work: Workload, n: int) -> Measurement:
    from econml.dr import LinearDRLearner

    def fit(table):
        regressor, classifier = _lightgbm_learners()
        learner = LinearDRLearner(model_regression=regressor, model_propensity=classifier, random_state=0)
        inference = learner.fit(table["y"], table["d"], W=table[work.names]).intercept__inference(1)
        return inference.point_estimate, inference.stderr

    return _time_fit(fit, work, n)


def doubleml_fit(work: Workload, n: int) -> Measurement:
    from doubleml import DoubleMLData, DoubleMLIRM

    def fit(table):
        model = DoubleMLIRM(DoubleMLData(table, "y", "d", work.names), *_lightgbm_learners()).fit()
        return model.coef[0], model.se[0]

    np.random.seed(0)  # its folds
    return _time_fit(fit, work, n)


def _use_one_core() -> None:
    threadpool_limits(1)  # BLAS has started its threads already; only later ones inherit the affinity
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def our_fixed_steps(work: Workload, n: int) -> Measurement:
    """Validate, predict the nuisances and step, on one core, from Arrow batches."""
    import pyarrow as pa

    _use_one_core()
    compile_kernels()
    estimator = orthostream.Estimator(**work.spec, schedule="fixed")
    estimator.teach(work.sample(max(n // 4, _WARM_UP_ROWS), part=999_999))
    estimator.estimate()
    batches = [pa.table(part) for part in work.parts(n, 50_000)]
    with stopwatch(n) as measurement:
        for batch in batches:
            estimator.update(batch)
        measurement.note(estimator.estimate())
    return measurement


def vowpal_wabbit(work: Workload, n: int) -> Measurement:
    """A linear model from its binary cache. Its two threads run faster on one core than on two."""
    from vowpalwabbit import Workspace

    _use_one_core()
    passes = 10
    columns = work.sample(n // passes)
    features = ["d", *work.names]
    line = "%.6g | " + " ".join(f"{name}:%.6g" for name in features)
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "events.txt")
        np.savetxt(text, np.column_stack([columns[name] for name in ["y", *features]]), fmt=line)
        options = ["--data", str(text), "--cache", "--quiet", "--holdout_off"]
        Workspace(arg_list=options).finish()  # writes the cache
        with stopwatch(n // passes * passes) as measurement:
            Workspace(arg_list=[*options, "--passes", str(passes)]).finish()
    return measurement


def _time_dicts(work: Workload, n: int, prepare: Callable, consume: Callable) -> Measurement:
    """Dicts are made a few thousand at a time, off the clock, in the form that each learner takes."""
    measurement = Measurement(n)
    for part in work.parts(n, 5_000):
        rows = zip(*(column.tolist() for column in part.values()), strict=True)
        calls = [prepare(dict(zip(part, row, strict=True))) for row in rows]
        start = time.perf_counter()
        for arguments in calls:
            consume(*arguments)
        measurement.seconds += time.perf_counter() - start
    return measurement


def our_updates(work: Workload, n: int) -> Measurement:
    compile_kernels()
    estimator = orthostream.Estimator(**work.spec)
    measurement = _time_dicts(work, n, lambda row: (row,), estimator.update)
    start = time.perf_counter()
    measurement.note(estimator.estimate())
    measurement.seconds += time.perf_counter() - start
    return measurement


def onlinecml(work: Workload, n: int) -> Measurement:
    from onlinecml.reweighting import OnlineAIPW

    learner = OnlineAIPW()
    measurement = _time_dicts(work, n, lambda row: (row, int(row.pop("d")), row.pop("y")), learner.learn_one)
    lower, upper = learner.predict_ci()
    measurement.estimate, measurement.std_error = learner.predict_ate(), (upper - lower) / (2 * 1.96)
    return measurement


def river(work: Workload, n: int) -> Measurement:
    from river.linear_model import LinearRegression

    return _time_dicts(work, n, lambda row: (row, row.pop("y")), LinearRegression().learn_one)


def step_loop() -> Measurement:
    from benchmarks.step_loop import measure

    return Measurement(round(measure()), seconds=1)
