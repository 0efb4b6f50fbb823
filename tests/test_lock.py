import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def names(requirements):
    return {re.match(r"[\w-]+", line)[0].lower() for line in requirements if not line.startswith("#")}


def test_every_dependency_is_pinned():
    """The lock only constrains, so an install would pass over a missing pin in silence."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    optional = project["project"]["optional-dependencies"] | project["dependency-groups"]
    wanted = names(project["project"]["dependencies"]).union(*map(names, optional.values()))
    assert wanted <= names((ROOT / "requirements.lock").read_text().splitlines()), "run `make lock`"
