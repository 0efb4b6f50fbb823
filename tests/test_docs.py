"""The examples in README.md and docs/ run as written.

A page's `python` blocks share a namespace and its `sh` blocks a shell. They run in the page's order, in an
empty folder, with a fresh server in place of 127.0.0.1:8000. Other blocks, such as `bash`, are not run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = "127.0.0.1:8000"
# Each block gets a new shell, which takes up the variables and the folder of the one before.
SHELL = """
set -e -o pipefail
curl() {{ command curl --fail-with-body --silent --show-error "$@"; }}
[ ! -f "$0" ] || source "$0"
set -a
{code}
{{ export -p; printf 'cd %q\\n' "$PWD"; }} >"$0"
"""


def examples(page):
    text = page.read_text(encoding="utf-8")
    return [
        (block[1], block[2], text.count("\n", 0, block.start(2)))
        for block in BLOCK.finditer(text)
        if block[1] in ("python", "sh")
    ]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if examples(page)]


def run_page(page, address, shell_state):
    namespace = {"__name__": "__main__"}
    for language, code, lines_above in examples(page):
        code = code.replace(ADDRESS, address)
        if language == "python":
            exec(compile("\n" * lines_above + code, str(page), "exec"), namespace)
        else:
            command = ["bash", "-c", SHELL.format(code=code), shell_state]
            shell = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
            )
            assert shell.returncode == 0, (
                f"{page.name}, line {lines_above + 1}:\n{shell.stdout}{shell.stderr}"
            )


@pytest.fixture
def shell_state(tmp_path_factory, monkeypatch):
    home = tmp_path_factory.mktemp("home")
    monkeypatch.chdir(tmp_path_factory.mktemp("page"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    return home / "shell-state"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, start_server, shell_state, monkeypatch):
    uses_server = any(ADDRESS in code or "--stream" in code for _, code, _ in examples(page))
    url = start_server().url if uses_server else "http://unused"
    monkeypatch.setenv("ORTHOSTREAM_URL", url)
    run_page(page, url.removeprefix("http://"), shell_state)


def test_blocks_share_their_state_and_a_refused_request_fails_the_page(server, shell_state):
    page = Path("page.md")
    blocks = [
        ("python", "from pathlib import Path"),
        ("sh", f"URL={ADDRESS}"),
        ("bash", "exit 1"),
        ("python", "Path('name').write_text('absent')"),
        ("sh", "curl $URL/v1/streams/$(cat name) | cat"),
    ]
    page.write_text("".join(f"```{language}\n{code}\n```\n" for language, code in blocks))
    with pytest.raises(AssertionError, match=r"(?s)line 14.*absent.*404"):
        run_page(page, server.url.removeprefix("http://"), shell_state)
