import pytest

import orthostream
from orthostream import InputError, Spec

BASE = {"outcomes": ["y"], "treatment": "d"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"covariats": ["x"]}, "did you mean 'covariates'"),
        ({"optimizer": {"name": "sgd", "learning_rte": 1}}, "did you mean 'learning_rate'"),
        ({"model": "plmm"}, "did you mean 'plm'"),
        ({"instrument": "z"}, "does not use instrument"),
        ({"model": "plm", "modifiers": ["x"]}, "does not use modifiers"),
        ({"model": "robust_regression", "covariates": ["x"]}, "does not use covariates"),
        ({"optimizer": {"name": "newton", "learning_rate": 0.1}}, "does not use learning_rate"),
        ({"model": "iv"}, "needs instrument"),
        ({"model": "logistic_plm", "gradient": "orthogonal"}, "not orthogonal"),
        ({"allocation": {"old": 0.5, "new": 0.5}}, "one of 'old', 'new'"),
        ({"allocation": {"0": 0.5, "1": 0.4}}, "add up to 0.9"),
        ({"control": "A"}, "give arms or allocation"),
        ({"covariates": ["y"]}, "both an outcome and a covariate"),
        ({"outcomes": [{"name": "y", "cap": 0.99}]}, '"percentile": 99'),
        ({"window": 60}, "needs both unit and time"),
    ],
)
def test_a_bad_spec_is_refused_with_the_mend(fields, words):
    with pytest.raises(InputError, match=words):
        orthostream.Estimator(**BASE | fields)


def test_labels_are_compared_as_text_and_the_control_comes_first():
    spec = Spec.parse(BASE | {"control": 2.0, "arms": ["0", 1, "2"]})
    assert spec.arms == ["2", "0", "1"]
    assert spec.shares({0.0: 0.25, "2": 0.75}) == [0.75, 0.25, 0]


def test_a_spec_survives_its_own_dict():
    outcomes = [{"name": "r", "numerator": "a", "denominator": "b", "cap": 9}]
    spec = Spec.parse(
        BASE | {"outcomes": outcomes, "optimizer": "adam", "allocation": {True: 0.5, False: 0.5}}
    )
    assert Spec.parse(spec.to_dict()) == spec
