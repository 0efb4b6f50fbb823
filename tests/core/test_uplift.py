"""Effects that vary: `uplift`, and what `cate` says beside its terms."""

from itertools import pairwise

import numpy as np
import pytest

import orthostream
from benchmarks.uplift import predicted
from benchmarks.uplift_designs import OWN
from orthostream import Estimator, InputError
from orthostream.models.uplift import EffectModel
from tests.core.samples import codes, errors_off, message, part, streamed

SQUARE, HALVES = OWN["square"], {"0": 0.5, "1": 0.5}
CATE = SQUARE.spec | {"model": "cate"}


def test_a_curved_effect_is_learned_ranked_and_credited_to_its_modifier():
    estimator = Estimator(**SQUARE.spec)
    estimator.update(SQUARE.sample(6000, 0))
    result, new = estimator.estimate(), SQUARE.sample(1000, 1)
    assert [effect.term for effect in result.effects] == [
        "average",
        *(f"fifth {k}" for k in range(1, 6)),
        "policy",
    ]
    assert np.sqrt(np.mean((predicted(estimator, new) - new["effect"]) ** 2)) < 0.25
    assert errors_off(result, 0) < 3
    assert result.effects[1].cs[1] < 0 < result.effects[5].cs[0]
    (found,) = result.targeting
    assert (found.varies, result.problems) == (True, [])
    assert found.importance["x0"] > 0.9
    assert found.share_treated == pytest.approx(0.32, abs=0.06)


def test_where_lower_is_better_the_policy_treats_those_whose_outcome_it_lowers():
    rng = np.random.default_rng(0)
    tenure, offer = rng.uniform(-1, 1, 4000), rng.integers(2, size=4000)
    spec = {
        "model": "uplift",
        "treatment": "offer",
        "allocation": HALVES,
        "covariates": ["tenure"],
        "cost": 1,
    }
    estimator = Estimator(outcomes=[{"name": "loss", "direction": "down"}], learner="linear", **spec)
    estimator.update(
        {"tenure": tenure, "offer": offer, "loss": offer * (4 * tenure - 2) + rng.normal(size=4000)}
    )
    result = estimator.estimate()
    # The saving net of cost is 1 − 4·tenure, which is positive for 5/8 of the rows, where it averages 2.5.
    assert result.targeting[0].share_treated == pytest.approx(5 / 8, abs=0.05)
    assert result.effects[-1].cs[0] < 2.5 * 5 / 8 < result.effects[-1].cs[1]
    with pytest.raises(InputError, match="needs the events again"):
        estimator.revise(outcomes=["loss"])


def test_the_policy_is_worth_what_the_served_decisions_earned_net_of_cost():
    design = OWN["corner"]
    estimator, table, earned = Estimator(**design.spec, cost=0.5), design.sample(32_000, 2), []
    ends = [0, 125, 1000, 4000, 20_000, 30_000, 32_000]
    for batch in (part(table, slice(*pair)) for pair in pairwise(ends)):
        earned += list((predicted(estimator, batch) > 0.5) * (batch["effect"] - 0.5))
        estimator.update(batch)
    result = estimator.estimate()
    assert errors_off(result, np.mean(earned), at=6) < 3
    assert result.targeting[0].over_everyone.estimate == pytest.approx(
        result.theta[6] - result.theta[0] + 0.5, abs=0.005
    )


def test_no_row_is_judged_by_a_model_that_saw_it_or_any_that_it_taught(monkeypatch):
    """A row's first modifier names it. The graph from teachers to the judged must have no pair of opposite edges."""
    learn, predict, taught, edges = EffectModel.learn.__func__, EffectModel.predict, {}, []

    def learning(cls, layout, values, *rest):
        model = learn(cls, layout, values, *rest)
        taught[id(model)] = model, set(values[:, 0])
        return model

    def predicting(self, features):
        edges.append((taught[id(self)][1], set(features.column(0))))
        return predict(self, features)

    monkeypatch.setattr(EffectModel, "learn", classmethod(learning))
    monkeypatch.setattr(EffectModel, "predict", predicting)
    for more in ({}, {"cluster": "shop"}):
        edges.clear()
        table = OWN["none"].sample(1500, 0) | {"shop": np.arange(1500) % 100}
        orthostream.fit(table, **SQUARE.spec, **more, allocation=HALVES, learner="linear")
        assert len(set().union(*(judged for _, judged in edges))) >= 1375
        assert not any(a & judged_b and b & judged_a for a, judged_a in edges for b, judged_b in edges)


def test_with_one_effect_for_all_it_says_so():
    result = streamed(OWN["constant"].sample(3000, 0), **SQUARE.spec)
    assert (result.status, codes(result)) == ("ready", {"no_variation_found"})
    assert (result.targeting[0].varies, result.targeting[0].importance) == (False, {})


def test_a_cost_that_nobody_repays_leaves_a_policy_worth_nothing():
    result = streamed(OWN["constant"].sample(1000, 0), **SQUARE.spec, cost=50, learner="linear")
    assert (result.status, codes(result), result.effects[6].cs) == ("ready", {"no_variation_found"}, None)
    assert result.theta[6] == pytest.approx(0, abs=1e-12)


def test_tied_rows_are_shared_among_fifths_and_modifiers_may_have_gaps():
    rng = np.random.default_rng(0)
    plan, arm = rng.choice(np.array(["free", None]), 6000), rng.choice(["A", "B", "C"], 6000)
    table = {"plan": plan, "arm": arm, "y": 2.0 * (arm == "C") * (plan != "free") + rng.normal(size=6000)}
    spec = {
        "outcomes": "y",
        "treatment": "arm",
        "control": "A",
        "arms": ["A", "B", "C"],
        "categorical": "plan",
    }
    estimator = Estimator(model="uplift", modifiers="plan", **spec)
    estimator.update(table)
    result = estimator.estimate()
    assert (result.n, [found.varies for found in result.targeting]) == (6000, [False, True])
    assert result.theta[8:13] == pytest.approx([0, 0, 1, 2, 2], abs=0.35)
    assert [e.estimate for e in estimator.predict({"plan": None})[0].effects] == pytest.approx(
        [0, 2], abs=0.2
    )
    with pytest.raises(InputError, match="'plan'"):
        estimator.predict({"plna": "free"})


def test_the_result_does_not_depend_on_batches_or_on_saving(tmp_path):
    table, spec = SQUARE.sample(23_000, 0), SQUARE.spec | {"learner": "linear"}
    estimator = Estimator(**spec)
    for rows in (slice(700), slice(700, 21_000), slice(21_000, None)):
        estimator.update(part(table, rows))
        estimator.estimate()
        estimator.save(tmp_path / "saved")
        estimator = Estimator.load(tmp_path / "saved")
    assert estimator.estimate().theta == pytest.approx(streamed(table, **spec).theta, rel=1e-9)


def test_a_refit_leaves_the_model_in_force_alone_under_fixed_nuisances():
    estimator = Estimator(**SQUARE.spec, schedule="fixed", learner="linear")
    estimator.teach(SQUARE.sample(31_000, 0))
    estimator.update(SQUARE.sample(16_000, 1))
    stream = estimator._stream
    stream.add(estimator._reader.read(SQUARE.sample(24_000, 2)))
    before = stream.to_bytes()
    refit = stream.plan_refit(settle=False)()
    assert stream.to_bytes() == before
    assert refit.fit.folds[0]["effect"].predictors[0].seen > 16_000


@pytest.mark.parametrize("loss", ["doubly_robust", "r"])
def test_cates_average_is_the_average_effect(loss):
    table = SQUARE.sample(3000, 0) | {"plan": np.resize(["paid", "Free", "trial"], 3000)}
    spec = CATE | {"covariates": ["x0", "x1", "plan"], "categorical": "plan"}
    result = orthostream.fit(table, **spec, modifiers=["x0", "plan"], loss=loss)
    (average,), (plain,) = result.averages, orthostream.fit(table, **spec | {"model": "ate"}).effects
    assert (average.term, result.base_levels, len(result.theta)) == ("average", {"plan": "Free"}, 4)
    assert average.estimate == pytest.approx(plain.estimate, abs=0.3 * plain.std_error)
    assert average.std_error == pytest.approx(plain.std_error, rel=0.05)


@pytest.mark.parametrize(
    ("design", "modifiers", "words"),
    [
        ("square", ["x3", "x0"], "bends with 'x0'"),
        ("wave", ["x1", "x2"], "'x1' and 'x2' together"),
        ("faint slope", ["x0", "x3"], None),
    ],
)
def test_cate_says_when_its_line_misfits(design, modifiers, words):
    result = orthostream.fit(OWN[design].sample(5000, 0), **CATE, modifiers=modifiers)
    assert words in message(result, "nonlinear_effect") if words else not result.problems
