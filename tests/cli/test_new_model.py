"""A model is one file and one declaration, and then works through every interface."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from orthostream import Client
from tests.processes import Server

MODEL = """
import numpy as np

from orthostream.models.partially_linear import PartialledOut
from orthostream.models.base import linear_score
from orthostream.learners.predictor import Regress


class SemiElasticity(PartialledOut):
    def tasks(self, rows, g, theta):
        return {"outcome": Regress(np.log(rows.y)), "treatment": Regress(rows.d)}

    def score(self, rows, g, theta):
        x = (rows.d - g["treatment"])[None]
        return linear_score(x, x, (np.log(rows.y) - g["outcome"])[:, None], theta)
"""
DECLARATION = """
from orthostream.spec.models import MODELS, Declaration

MODELS["semi_elasticity"] = Declaration(
    title="Semi-elasticity", implementation="elasticity:SemiElasticity", outcome="nonnegative", ratio="Ratio"
)
"""
SPEC = {"model": "semi_elasticity", "outcomes": ["y"], "treatment": "d", "covariates": ["w"]}


@pytest.fixture
def sales(tmp_path, monkeypatch):
    """A table whose effect is 0.3, in a folder where every new process finds the model declared."""
    (tmp_path / "elasticity.py").write_text(MODEL)
    (tmp_path / "sitecustomize.py").write_text(DECLARATION)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    w, own, noise = np.random.default_rng(0).normal(size=(3, 2_000))
    table = pd.DataFrame({"w": w, "d": w + own, "y": np.exp(0.3 * (w + own) + w + noise / 4)})
    table.to_csv(tmp_path / "sales.csv", index=False)
    return table


def test_on_the_command_line(sales, tmp_path):
    line = "fit sales.csv --model semi_elasticity --outcome y --treatment d --covariates w --json"
    command = [sys.executable, "-m", "orthostream_server.cli", *line.split()]
    effect = json.loads(subprocess.check_output(command, cwd=tmp_path))["effects"][0]
    assert (effect["estimate"], effect["scale"]) == (pytest.approx(0.3, abs=0.02), "log")


def test_over_http(sales, tmp_path):
    with Server(tmp_path) as server, Client(server.url) as client:
        assert server.http.put("/v1/streams/s", json=SPEC).is_success
        client.send("s", sales)
        assert client.estimate("s", wait=120).theta == [pytest.approx(0.3, abs=0.02)]
        assert server.http.post("/v1/streams/s/events", json={"w": 0, "d": 0, "y": -1}).status_code == 422
        refused = server.http.put("/v1/streams/t", json=SPEC | {"modifiers": ["v"]})
        assert "does not use modifiers" in refused.text
        assert "Semi-elasticity" in server.http.get("/static/view/models.js").text
