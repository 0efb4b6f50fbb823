"""A table in parts gives what one stream gives for the whole of it."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks.designs import DESIGNS, spec_for
from orthostream import Estimator, fit
from orthostream.data.layout import Layout
from orthostream.data.ordering import table_order
from orthostream.data.readers import load
from orthostream.engine.refits import training
from orthostream.engine.refits.check import audit_unseen
from orthostream.errors import InputError
from orthostream.estimator import fit_stream
from orthostream.numerics.draws import drawn
from orthostream.tables import learning, moments, parts, scoring
from tests.core import lives
from tests.parts.tables import AB, DAY, assert_same_report, event_log, in_small_parts, users


def both(table, monkeypatch, **spec):
    whole = fit(table, **spec)
    in_small_parts(monkeypatch)
    return whole, fit(table, **spec)


@pytest.mark.parametrize("order", ["arm", "y", "country"])
def test_a_sorted_test_without_covariates_gives_the_same_report(order, monkeypatch):
    outcomes = [
        "y",
        {"name": "bought", "role": "guardrail"},
        {"name": "rate", "numerator": "y", "denominator": "visits"},
    ]
    spec = {"outcomes": outcomes, "treatment": "arm", "control": "A", "segments": ["country"]}
    whole, in_parts = both(users(50_000).sort_by(order), monkeypatch, **spec)
    assert_same_report(whole, in_parts)
    assert len(in_parts.segments) == 5
    assert in_parts.skipped > 0


@pytest.mark.parametrize(
    "more", [{}, {"event_id": "id"}, {"cluster": "shop"}, {"event_id": "id", "cluster": "shop"}], ids=str
)
def test_raw_events_give_the_same_report(more, monkeypatch):
    outcomes = ["y", {"name": "first day", "column": "y", "window": "1d"}]
    spec = AB | {
        "outcomes": outcomes,
        "unit": "user",
        "time": "time",
        "window": "7d",
        "segments": ["country"],
    }
    whole, in_parts = both(event_log(16_000), monkeypatch, **spec, **more)
    assert_same_report(whole, in_parts)
    assert {"unfinished_windows", "several_arms"} <= {problem.code for problem in in_parts.problems}
    assert in_parts.effects[0].early


@pytest.mark.parametrize("covariates", [[], ["before"]])
def test_the_short_cut_by_moments_changes_nothing(covariates, monkeypatch):
    in_small_parts(monkeypatch)
    table = users(60_000).to_pandas()
    table.loc[::500, "before"], table.loc[777, "y"], table.loc[::3, "arm"] = np.nan, 900, "C"
    table["before"] += 1e9 + 0.5 * (table["arm"] == "C")
    outcomes = ["y", "bought", {"name": "rate", "numerator": "y", "denominator": "visits"}]
    spec = AB | {"outcomes": outcomes, "covariates": covariates, "learner": "linear"}
    spec["allocation"] = dict.fromkeys("ABC", 1 / 3)
    taken, stand_ins = [], moments.Moments.stand_ins
    monkeypatch.setattr(moments.Moments, "stand_ins", lambda self: taken.append(self) or stand_ins(self))
    short = fit(table, **spec)
    monkeypatch.setattr(moments, "_MOST_SERIES", 0)
    assert_same_report(fit(table, **spec), short)
    assert len(taken) == 1
    assert taken[0].sums[:, -1, -1].sum() > 25_000
    assert ("unbalanced_covariate" in [problem.code for problem in short.problems]) == bool(covariates)


def test_the_short_cut_takes_a_nuisance_that_the_user_gives(monkeypatch):
    given = {"outcome": lambda columns: [columns["before"], columns["before"] + 0.4]}
    assert_same_report(
        *(
            result.effects[0]
            for result in both(users(50_000), monkeypatch, **AB, covariates=["before"], nuisances=given)
        )
    )


@pytest.mark.parametrize(("column", "bad"), [("arm", "C"), ("y", np.inf), ("before", -1e200)])
def test_the_short_cut_refuses_a_bad_value_in_its_row(column, bad, monkeypatch):
    in_small_parts(monkeypatch)
    table = users(60_000).to_pandas()
    places = drawn(0, len(table), seed=0, share=0.9)[0]
    row = np.setdiff1d(np.arange(40_000, 41_000), places)[0]  # one that no sample has read first
    table.loc[row, column] = bad
    with pytest.raises(InputError) as refusal:
        fit(table, **AB, covariates=["before"], learner="linear")
    assert (refusal.value.row, refusal.value.column) == (row + 1, column)


@pytest.mark.parametrize(
    "more",
    [{"covariates": ["before"]}, {"unit": "user", "time": "time", "window": "3d", "cluster": "shop"}],
    ids=str,
)
def test_quantiles_agree_on_a_table_sorted_by_the_outcome(more, monkeypatch):
    table = event_log(25_000) if "unit" in more else users(50_000)
    spec = AB | {"outcomes": [{"name": "y", "quantile": 0.9}], "learner": "linear"} | more
    whole, in_parts = (result.effects[0] for result in both(table.sort_by("y"), monkeypatch, **spec))
    assert in_parts.n == whole.n
    assert in_parts.estimate == pytest.approx(whole.estimate, abs=whole.std_error / 4)
    assert in_parts.std_error == pytest.approx(whole.std_error, rel=0.05)


def test_a_surrogate_index_is_taught_before_any_part_is_scored(monkeypatch):
    rng = np.random.default_rng(9)
    arm, is_past = rng.integers(0, 2, 50_000), np.arange(50_000) >= 45_000
    early = 0.2 * arm * ~is_past + rng.normal(size=len(arm))
    late = np.where(is_past, 2 * early + rng.normal(size=len(arm)), np.nan)
    table = {"d": np.where(is_past, np.nan, arm), "early": early, "y": late}
    spec = {
        "outcomes": ["y"],
        "treatment": "d",
        "model": "surrogate",
        "surrogates": ["early"],
        "learner": "linear",
    }
    whole, in_parts = both(table, monkeypatch, **spec)
    assert (in_parts.n, in_parts.counts, in_parts.status) == (45_000, whole.counts, "ready")
    assert in_parts.effects[0].estimate == pytest.approx(whole.effects[0].estimate, abs=0.002)
    assert in_parts.effects[0].std_error == pytest.approx(whole.effects[0].std_error, rel=0.05)


def test_until_cuts_off_every_part(monkeypatch):
    spec = AB | {"unit": "user", "time": "time", "window": "2d", "until": 1_700_000_000 + 9 * DAY}
    whole, in_parts = both(event_log(8_000), monkeypatch, **spec)
    assert_same_report(whole, in_parts)
    assert in_parts.counts["after_close"] > 0


def test_the_parts_together_show_where_the_units_fell_silent(monkeypatch):
    table = pa.Table.from_pandas(lives.misdated("rows").sample(frac=1, random_state=0), preserve_index=False)
    whole, in_parts = both(table, monkeypatch, **lives.SPEC)
    assert_same_report(whole, in_parts)
    assert 0 < in_parts.effects[0].n <= lives.complete(table.to_pandas(), lives.END)


def test_clusters_are_whole_whether_or_not_the_sample_has_met_them(monkeypatch):
    table = users(60_000)
    cluster = np.random.default_rng(1).integers(0, 15_000, len(table))
    arm = np.where(np.random.default_rng(2).random(15_000) < 0.5, "A", "B")[cluster]
    table = table.drop_columns("arm").append_column("arm", [arm]).append_column("c", [cluster])
    whole, in_parts = both(table, monkeypatch, **AB, cluster="c", segments=["country"])
    assert_same_report(whole, in_parts)
    assert in_parts.counts["clusters"] > 14_000


def test_the_checks_of_a_split_see_all_the_parts(monkeypatch):
    table = users(50_000).to_pydict()
    rng, treated = np.random.default_rng(3), np.array(table["arm"]) == "B"
    table["after"] = 1e6 + rng.normal(size=len(treated)) + 0.1 * treated
    table["town"] = rng.zipf(1.3, len(treated)).astype(
        str
    )  # balanced, with more levels than the test has places
    table["y"] = np.where(treated & (rng.random(len(treated)) < 0.02), np.nan, np.array(table["y"], float))
    spec = AB | {
        "allocation": {"A": 0.48, "B": 0.52},
        "covariates": ["after", "town"],
        "categorical": ["town"],
    }
    whole, in_parts = both(pa.table(table).sort_by("arm"), monkeypatch, **spec, learner="linear")
    assert in_parts.problems == whole.problems
    assert {p.code for p in whole.problems} == {
        "sample_ratio_mismatch",
        "unbalanced_covariate",
        "uneven_missingness",
    }


def test_an_undeclared_ramp_is_found_and_adjusted_for(monkeypatch):
    rng = np.random.default_rng(4)
    day = np.sort(rng.random(60_000)) * 10
    arm = rng.random(len(day)) < np.where(day < 5, 0.1, 0.5)
    table = {"t": 1.7e9 + DAY * day, "d": arm, "y": day + rng.normal(size=len(day))}
    whole, in_parts = both(table, monkeypatch, outcomes=["y"], treatment="d", time="t", learner="linear")
    assert [problem.code for problem in in_parts.problems] == ["ramp_adjusted"]
    assert in_parts.problems == whole.problems
    assert abs(in_parts.effects[0].estimate - whole.effects[0].estimate) < whole.effects[0].std_error / 2


@pytest.mark.parametrize("ring", [False, True])
def test_a_tests_parts_drop_the_network_only_where_it_explains_nothing(ring, monkeypatch):
    in_small_parts(monkeypatch)
    rng, n, names = np.random.default_rng(3), 60_000, ["a", "b", "c"]
    x, arm = rng.normal(size=(3, n)), rng.integers(2, size=n)
    signal = 3 * np.cos(2 * np.linalg.norm(x, axis=0)) if ring else x.sum(axis=0)
    table = dict(zip(names, x, strict=True)) | {
        "arm": np.array(["A", "B"])[arm],
        "y": signal + rng.normal(size=n),
    }
    kept, choose = [], scoring.Scorer.without_idle_networks

    def choosing(self, unseen):
        kept.append((chosen := choose(self, unseen)) is self)
        return chosen

    monkeypatch.setattr(scoring.Scorer, "without_idle_networks", choosing)
    effect = fit(table, **AB, covariates=names).effects[0]
    assert kept == [ring]
    assert effect.std_error == pytest.approx(2 / n**0.5, rel=0.1 if ring else 0.01)


def confounded(n):
    table = DESIGNS["smooth"].sample(n, 5, seed=5)
    rng = np.random.default_rng(6)
    table["bought"] = (rng.random(n) < 1 / (1 + np.exp(2 - table["y"] / 2))).astype(float)
    table["z"] = np.where(rng.random(n) < 0.8, table["d"], rng.integers(0, 2, n))
    table["plan"] = np.where(np.arange(n) < 3, "rare", rng.choice(["free", "paid"], n))
    return pa.table(table).sort_by([("d", "ascending"), ("w0", "ascending")])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"model": "cate", "modifiers": ["w1", "plan"]},
        {"model": "logistic_plm", "outcomes": ["bought"]},
        {"model": "ato", "weights": "w4"},
        {"model": "late", "instrument": "z"},
        {"model": "plm", "optimizer": "averaged", "learner": "linear"},
    ],
    ids=str,
)
def test_observational_models_agree_within_half_a_standard_error(fields, monkeypatch):
    whole, in_parts = both(confounded(60_000), monkeypatch, **spec_for(5) | fields)
    assert (in_parts.n, in_parts.status, in_parts.settled) == (whole.n, whole.status, True)
    theirs = {effect.term: effect for effect in whole.effects}
    assert theirs.keys() == {effect.term for effect in in_parts.effects}
    for effect in in_parts.effects:
        if (other := theirs[effect.term]).std_error:
            allowed = 2 if "optimizer" in fields else 0.5  # its path depends on the order
            assert abs(effect.estimate - other.estimate) < allowed * other.std_error
    # The allowance for bias is measured, and may be larger for nuisances that have learned from a third of the rows.
    own, others = (vars(result)["_report"][1].effects for result in (in_parts, whole))
    errors = {health.term: health.sampling_error for health in others}
    for effect, health in zip(in_parts.effects, own, strict=True):
        if error := theirs[effect.term].std_error:
            assert health.sampling_error == pytest.approx(errors[effect.term], rel=0.1)
            assert 0.9 * error < effect.std_error < 1.3 * error


def test_no_part_scores_a_row_that_the_nuisances_learned_from(monkeypatch):
    in_small_parts(monkeypatch)
    learned, scored, learn, add = set(), [], training.learn, scoring.Scorer._add

    def learning_(task, features, *rest):
        learned.update(features.column(0).tolist())
        return learn(task, features, *rest)

    def scoring_(self, outcome, values):
        scored.extend(values[:, 0].tolist())
        add(self, outcome, values)

    monkeypatch.setattr(training, "learn", learning_)
    monkeypatch.setattr(scoring.Scorer, "_add", scoring_)
    stream = fit_stream(confounded(60_000), spec_for(5, learner="linear"))
    assert learned.isdisjoint(scored)
    assert len(scored) > 20_000
    assert len(learned) + len(scored) == stream.n == stream.state.fit.audit.bias.rows == 60_000


def test_a_bias_check_that_proves_noisy_goes_on_to_more_rows(monkeypatch):
    in_small_parts(monkeypatch)
    monkeypatch.setattr(learning, "_CHECKED_ROWS", 100_000)

    def rows_checked(noise):
        checked = []

        def audit(*arguments):
            found = audit_unseen(*arguments)
            found.bias.variances *= noise
            checked.append(found.bias.rows)
            return found

        monkeypatch.setattr(scoring, "audit_unseen", audit)
        fit(confounded(100_000), **spec_for(5))
        return sum(checked)

    assert rows_checked(noise=0) < 50_000 < 65_000 < rows_checked(noise=1_000)


def test_the_result_does_not_depend_on_the_number_of_threads(monkeypatch):
    in_small_parts(monkeypatch)
    table, spec = users(50_000), AB | {"covariates": ["before"], "learner": "linear"}
    several = fit(table, **spec)
    monkeypatch.setattr(parts, "_MOST_THREADS", 1)
    assert fit(table, **spec).effects == several.effects


def test_the_sample_grows_where_most_rows_are_no_observations(monkeypatch):
    in_small_parts(monkeypatch)
    table = DESIGNS["dense"].sample(150_000, 2, seed=7)
    table["y"][np.random.default_rng(8).random(150_000) < 0.7] = np.nan
    stream = fit_stream(table, spec_for(2, learner="linear"))
    assert stream.state.fitted == 30_000 < stream.n == np.isfinite(table["y"]).sum()


@pytest.mark.parametrize("more", [{}, {"event_id": "id"}], ids=str)
def test_a_long_observational_file_enters_a_stream_in_the_order_that_fit_learns_in(more, monkeypatch):
    in_small_parts(monkeypatch)
    table = pa.table(DESIGNS["smooth"].sample(21_000, 5, 0) | {"id": np.arange(21_000)}).sort_by("d")
    fields = spec_for(5) | {"learner": "linear"} | more
    spec, batch = load(table, fields)
    estimator = Estimator(**fields)
    estimator.update(table.take(table_order(Layout(spec), batch.values)))
    in_parts, streamed = fit(table, **fields).effects[0], estimator.estimate().effects[0]
    assert streamed.estimate == pytest.approx(in_parts.estimate, abs=1e-3 * in_parts.std_error)
