"""Losses that a user writes, against known truths."""

import jax.numpy as jnp
import numpy as np
import pytest

from orthostream import Estimator, InputError, Loss, fit
from tests.core.samples import codes

SPEC = {"outcomes": ["y"], "treatment": "d", "covariates": ["x"]}


def table(n, effect, unit=1):
    rng = np.random.default_rng(0)
    x, v, noise = rng.normal(size=(3, n))
    plan = rng.choice(["free", "Pro"], n)
    d = x + rng.normal(size=n)
    return {"x": x, "v": v, "plan": plan, "d": d, "y": unit * (effect(v, plan) * d + x + noise)}


def residuals(theta, z):
    return jnp.array([z.y, z.d[0]])


def test_a_loss_with_a_target_does_not_depend_on_the_units():
    loss = Loss(lambda theta, g, z: (z.y - g[0] - (z.d[0] - g[1]) * theta[0]) ** 2, target=residuals)
    small, large = (fit(table(2_000, lambda *_: 2, unit), model=loss, **SPEC).effects[0] for unit in (1, 1e6))
    assert small.estimate == pytest.approx(2, abs=0.08)
    assert [large.estimate, large.std_error] == pytest.approx(
        [1e6 * small.estimate, 1e6 * small.std_error], 0.05
    )


def test_a_loss_reads_numeric_and_categorical_modifiers():
    def r_loss(theta, g, z):
        effect = theta[0] + theta[1] * z["v"] + theta[2] * (z["plan"] == "pro")
        return (z.y - g[0] - (z.d[0] - g[1]) * effect) ** 2

    loss = Loss(r_loss, target=residuals, terms=["a", "v", "pro"])
    rows = table(4_000, lambda v, plan: 1 + 0.5 * v - (plan == "Pro"))
    result = fit(rows, model=loss, **SPEC, modifiers=["v", "plan"])
    assert (result.status, result.theta) == ("ready", pytest.approx([1, 0.5, -1], abs=0.12))
    with pytest.raises(InputError, match="list that column in modifiers"):
        Estimator(model=loss, **SPEC, modifiers=["plan"])


def test_a_loss_with_no_curvature_is_refused_as_that():
    with pytest.raises(InputError, match="no curvature"):
        Estimator(model=Loss(lambda theta, g, z: jnp.abs(z.y - theta @ z.d - g)), **SPEC)


def test_a_loss_that_is_flat_on_these_rows_says_so():
    def huber(theta, g, z):
        size = jnp.abs(z.y - g[0] - (z.d[0] - g[1]) * theta[0])
        return jnp.where(size < 1, size**2 / 2, size - 0.5)

    result = fit(table(1_000, lambda *_: 2, unit=1e9), model=Loss(huber, target=residuals), **SPEC)
    assert (result.status, codes(result)) == ("unreliable", {"no_curvature"})
