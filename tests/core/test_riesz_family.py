"""`shift`, `ato`, `surrogate` and the second-order moment. `test_models` checks that each conforms."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import orthostream
from benchmarks.model_designs import CASES
from orthostream import Estimator, InputError
from tests.core.samples import codes, errors_off, message, streamed

SHIFT, SURROGATE = CASES["shift"], CASES["surrogate"]


@pytest.mark.parametrize("learner", ["network", "trees"])
def test_the_learner_finds_a_representer_that_no_residual_shows(learner):
    """The dose is skewed one way or the other by a covariate, with the same mean and spread."""
    rng, n = np.random.default_rng(0), 6000
    side, kind = rng.choice([-1.0, 1.0], n), rng.random(n) < 0.25
    d = side * np.where(kind, 1.5, -0.5) + 0.4 * rng.normal(size=n)

    def density(at):
        return sum(
            p * np.exp(-((at - side * centre) ** 2) / 0.32) for p, centre in ((0.25, 1.5), (0.75, -0.5))
        )

    alpha = density(d - 0.3) / density(d) - 1
    spec = {"model": "shift", "by": 0.3, "outcomes": "y", "treatment": "d", "covariates": "side"}
    table = {"side": side, "d": d, "y": d + rng.normal(size=n)}
    learned, smooth = (
        orthostream.scores(table, **spec, learner=each)["representer"] for each in (learner, "linear")
    )
    assert np.mean((learned - alpha) ** 2) < 0.7 * np.mean((smooth - alpha) ** 2)


def test_a_shift_beyond_the_treatments_names_the_column():
    table, spec = SHIFT.table(1500, 0), SHIFT.spec | {"learner": "linear"}
    with pytest.raises(InputError, match=r"column 'd'.*outside the treatments seen"):
        orthostream.fit(table, **spec | {"by": 20})
    for by in (20, -2.5):
        result = streamed(table, **spec | {"by": by})
        assert result.status == "unreliable"
        assert "'d'" in message(result, "poor_overlap")
    for by in (0, "much", "-100%", None):
        with pytest.raises(InputError, match="by"):
            Estimator(**spec | {"by": by})


def test_a_shift_past_the_highest_price_follows_the_slope():
    rng, n = np.random.default_rng(0), 4000
    x, price = rng.normal(size=n), rng.uniform(10, 20, n)
    table = {"x": x, "d": price, "y": x - 2 * price - np.maximum(price - 14, 0) + rng.normal(size=n)}
    result = orthostream.fit(table, model="shift", outcomes=["y"], treatment="d", covariates=["x"], by=1)
    assert result.effects[0].estimate == pytest.approx(-2.65, abs=0.06)


def test_a_shift_must_not_move_a_heap_of_rows_to_where_few_are():
    rng = np.random.default_rng(0)
    x, spent = rng.normal(size=3000), rng.gamma(2, 50, 3000)
    with_zeros = spent * (rng.random(3000) > 0.4)

    def fitted(d, by):
        table = {"x": x, "d": d, "y": np.log1p(d / 20) + x + rng.normal(size=3000)}
        return orthostream.fit(
            table, model="shift", by=by, outcomes="y", treatment="d", covariates="x", learner="linear"
        )

    result = fitted(with_zeros, 5)
    assert result.status == "unreliable"
    assert "'d'" in message(result, "poor_overlap")
    for d, by in [(with_zeros, 60), (with_zeros, "5%"), (spent.round(-1), 1), (spent.round(-1), "-2%")]:
        assert not fitted(d, by).problems


def test_the_slope_at_a_heap_of_rows_is_not_guessed():
    rng = np.random.default_rng(0)
    x, spent = rng.normal(size=3000), rng.gamma(2, 50, 3000)
    for d, status in [(spent * (rng.random(3000) > 0.4), "unreliable"), (spent.round(-1), "ready")]:
        table = {"x": x, "d": d, "y": np.log1p(d / 20) + x + rng.normal(size=3000)}
        result = orthostream.fit(
            table, model="average_derivative", outcomes="y", treatment="d", covariates="x", learner="linear"
        )
        assert result.status == status
        assert any(problem.code == "poor_overlap" for problem in result.problems) == (status != "ready")


def test_a_gaussian_residual_has_no_second_order_moment():
    result = orthostream.fit(
        SHIFT.table(4000, 0) | {"d": CASES["plm"].table(4000, 0)["d"]}, **CASES["plm, second order"].spec
    )
    assert result.status == "unreliable"
    assert "'d' cannot be told from a Gaussian" in message(result, "weak_instrument")


def test_the_second_order_moment_bears_wrong_nuisances():
    case = CASES["plm, second order"]
    wrong = {
        "treatment": lambda w: 0.4 * w["w0"] + 0.5 * np.tanh(2 * w["w1"]) - 0.15,
        "outcome": lambda w: 0 * w["w0"],
    }
    table = case.table(15_000, 0)
    first, second = (
        orthostream.fit(table, **case.spec | {"gradient": g}, nuisances=wrong)
        for g in ("orthogonal", "second_order")
    )
    assert errors_off(second, 3) < 3 < 10 < errors_off(first, 3)


def test_poor_overlap_offers_ato_which_needs_only_some():
    case = CASES["ato"]
    table = case.table(4000, 0)
    assert "'ato'" in message(orthostream.fit(table, **case.spec | {"model": "ate"}), "poor_overlap")
    assert orthostream.fit(table, **case.spec).status == "ready"
    assert "poor_overlap" in codes(orthostream.fit(table | {"d": table["w0"] > 0}, **case.spec))


def taught_and_events(n):
    table = pd.DataFrame(SURROGATE.table(n, 0))
    return table[table.d.isna()].drop(columns="d"), table[table.y.isna()].drop(columns="y")


def surrogate_result(*steps):
    estimator = Estimator(**SURROGATE.spec, learner="linear")
    for rows in steps:
        (estimator.teach if "y" in rows else estimator.update)(rows)
        result = estimator.estimate()
    return result


def test_a_surrogates_interval_includes_the_error_of_its_index():
    taught, events = taught_and_events(28_000)
    few, many = (surrogate_result(rows, events) for rows in (taught[:400], taught))
    assert few.effects[0].std_error > 1.5 * many.effects[0].std_error
    later = surrogate_result(taught[:400], events, taught[400:])
    assert later.effects[0].std_error < 0.7 * few.effects[0].std_error
    assert max(errors_off(result, 0.545) for result in (few, many, later)) < 3
    assert many.n == len(events)


def test_a_short_stream_may_be_taught_at_any_time():
    taught, events = taught_and_events(3000)
    assert "untrained_nuisances" in codes(surrogate_result(events))
    assert surrogate_result(events[:900], taught[:200], events[900:], taught[200:]) == surrogate_result(
        taught, events
    )


def test_useless_surrogates_and_unfamiliar_ones_are_reported():
    taught, events = taught_and_events(8000)
    noise = np.random.default_rng(1).normal(size=(2, len(taught)))
    useless = surrogate_result(taught.assign(s0=taught.w0 + noise[0], s1=noise[1]), events)
    unfamiliar = surrogate_result(taught, events.assign(s1=events.s1 + 4))
    assert useless.status == unfamiliar.status == "unreliable"
    assert "'s0', 's1' predict nothing of 'y'" in message(useless, "weak_surrogates")
    assert "'s1' outside the taught range" in message(unfamiliar, "surrogates_out_of_range")


def test_a_released_average_derivative_opens_unchanged_and_takes_up_the_learned_representer():
    estimator = Estimator.load(Path(__file__).parent / "saved/riesz/2-long-derivative.ostream")
    (effect,) = estimator.estimate().effects
    assert (effect.estimate, effect.std_error) == pytest.approx((1.0230737881671326, 0.04223991086210976))
    w, own, noise = np.random.default_rng(1).normal(size=(3, 26_000))
    estimator.update({"w": w, "d": w + own, "y": w + own + (w + own) ** 2 / 4 + np.sin(w) + noise})
    assert errors_off(estimator.estimate(), 1) < 3
    assert "representer" in [nuisance.name for nuisance in estimator.diagnostics().nuisances]
