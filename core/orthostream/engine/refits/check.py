"""Checking the bias of a long stream's latest rows between refits, so that a settled estimate leaves none unchecked."""

import math
from dataclasses import dataclass

import numpy as np

from orthostream.data.observations import Coordinates, Rows, without_taught
from orthostream.engine.refits.audit import Audit
from orthostream.engine.refits.bias import FEWEST_TO_CHECK
from orthostream.engine.refits.long import judge
from orthostream.engine.refits.refit import Fit, Job, steady_arithmetic
from orthostream.engine.reservoir import joined
from orthostream.inference.allowance import Bias
from orthostream.numerics.arrays import Array
from orthostream.storage import stored


@stored("check")
@dataclass
class Check:
    """Of the reservoir's rows from the last refit, at `start`, to `end`. The next check or refit replaces it."""

    start: int
    end: int
    bias: Bias | None  # None if too few of them were events
    theta: Array  # the solution when it was planned
    n: int  # and the observations in that solution


def checkable_end(fitted: int, stepped: int) -> int:
    """Checks end every √n rows, since fewer cannot move an estimate by much."""
    return stepped - (stepped - fitted) % math.isqrt(fitted)


@steady_arithmetic()
def check_latest(job: Job, fit: Fit, coordinates: Coordinates, anchor: Array, theta: Array, n: int) -> Check:
    return Check(fit.rows, job.end, audit_unseen(job, fit, coordinates, anchor).bias, theta, n)


def audit_unseen(job: Job, fit: Fit, coordinates: Coordinates, theta: Array) -> Audit:
    """Of the job's events, which `fit` has not learned from."""
    model = job.trainer.model
    values = without_taught(model.layout, joined(job.parts))
    if len(values) < FEWEST_TO_CHECK:
        return Audit()
    order = np.random.default_rng([model.spec.seed, job.end]).permutation(len(values))
    rows = Rows(model.layout, values, coordinates, fit.caps.limits, job.allocations)
    features = job.extended(fit.encoder, values).encode(values, order)
    features.catalogue = job.catalogue(rows)
    return judge(job, fit, rows.take(order), features, theta)
