import uuid

import pandas as pd
import pytest
from click.testing import CliRunner

from benchmarks.designs import DESIGNS
from orthostream import Client
from orthostream_server.cli import main


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a command line in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)
    for home in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(home, str(tmp_path / "home"))

    def invoke(line, status=0):
        outcome = CliRunner().invoke(main, line, catch_exceptions=False)
        assert outcome.exit_code == status, outcome.output
        return outcome

    return invoke


@pytest.fixture
def table():
    """A confounded treatment `d` whose effect on `y` is 1."""
    return pd.DataFrame(DESIGNS["dense"].sample(1_000, covariates=2, seed=1))


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected


@pytest.fixture
def name():
    return f"test-{uuid.uuid4().hex}"
