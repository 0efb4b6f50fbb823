"""What an analyst meets in a session or a notebook."""

import ast
import pickle
from collections import Counter
from importlib.metadata import version
from pathlib import Path
from statistics import NormalDist

import pytest

import orthostream
from orthostream import Estimator, InputError, Spec, fit
from orthostream.spec.keywords import SpecKeywords
from tests.core.samples import confounded

PLAIN = {"outcomes": ["y"], "treatment": "d"}


def test_the_keywords_are_the_fields_of_the_spec():
    assert set(SpecKeywords.__annotations__) - {"nuisances"} == set(Spec.model_fields)


def test_the_version_is_the_installed_one():
    assert orthostream.__version__ == version("orthostream")


@pytest.mark.parametrize(
    ("given", "seconds"), [("90s", 90), ("30m", 1800), ("1.5h", 5400), ("14D", 1209600), ("7", 7)]
)
def test_a_duration_may_be_written_with_its_unit(given, seconds):
    assert Spec.parse(PLAIN | {"unit": "u", "time": "t", "window": given}).window == seconds


@pytest.mark.parametrize("given", ["1M", "two days", "-1d"])
def test_an_unclear_duration_is_refused(given):
    with pytest.raises(InputError, match="window"):
        Spec.parse(PLAIN | {"unit": "u", "time": "t", "window": given})


def test_the_classical_p_value_is_the_level_at_which_the_one_look_interval_touches_zero():
    table = confounded(300, seed=1)
    table["y"] = table["other"] + 0.4 * table["d"]
    effect = fit(table, **PLAIN).effects[0]
    assert effect.fixed_p_value == pytest.approx(
        2 * NormalDist().cdf(-abs(effect.estimate) / effect.std_error)
    )
    assert effect.fixed_p_value < effect.p_value
    at_that_level = fit(table, **PLAIN, alpha=effect.fixed_p_value).effects[0]
    assert min(map(abs, at_that_level.ci)) == pytest.approx(0, abs=1e-9)


def test_effects_name_their_scale_with_and_without_data():
    table = confounded(500, seed=1)
    table["y"] = abs(table["y"])
    assert fit(table, **PLAIN).effects[0].scale == "difference"
    assert fit(table, **PLAIN, model="relative_risk").effects[0].scale == "log"
    assert Estimator(**PLAIN, model="logistic_plm").estimate().effects[0].scale == "log"


def test_a_result_reads_as_text_and_as_a_table_and_can_be_pickled():
    result = fit(confounded(500, seed=1), **PLAIN, alpha=0.1)
    effect = result.effects[0]
    assert "90% interval" in str(result)
    assert f"{effect.estimate:+.2f}"[:4] in str(result)
    assert result.to_frame().loc[0, ["estimate", "cs_lower", "cs_upper"]].tolist() == [
        effect.estimate,
        *effect.cs,
    ]
    assert result.to_frame("polars")["status"].to_list() == ["ready"]
    assert Estimator(**PLAIN).estimate().to_frame("pyarrow").schema == result.to_frame("pyarrow").schema
    assert pickle.loads(pickle.dumps(result)) == result
    assert "_report" not in result.to_dict()


def test_no_two_classes_share_a_name():
    root = Path(orthostream.__file__).parents[2]
    trees = [
        ast.parse(path.read_text()) for folder in ("core", "app") for path in (root / folder).rglob("*.py")
    ]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100
    assert [name for name, count in names.items() if count > 1] == []
