"""The OpenAPI document is true: its examples work, and generated requests find no failure."""

import re
import subprocess
import sys

from tests.server.samples import EXPERIMENT, create, post, table

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_the_examples_work(server, name):
    paths, stream = server.http.get("/openapi.json").json()["paths"], "/v1/streams/{name}"

    def try_examples(method, path, **parameters):
        for media_type, content in paths[path][method]["requestBody"]["content"].items():
            if example := content.get("example"):
                body = {"content" if isinstance(example, str) else "json": example}
                options = {"headers": {"Content-Type": media_type}, "params": parameters, **body}
                yield server.http.request(method, path.format(name=name), **options).raise_for_status().json()

    (created,) = try_examples("put", stream)
    assert [answer["n"] for answer in try_examples("post", f"{stream}/events")] == [2, 4]
    assert len(list(try_examples("patch", stream))) == 1
    partial = paths["/v1/specs/infer"]["post"]["parameters"][0]["examples"]["checkout"]["value"]
    inferred = [spec["categorical"] for spec in try_examples("post", "/v1/specs/infer", spec=partial)]
    assert inferred == [created["spec"]["categorical"]] * 2


def test_the_docs_page_loads_nothing_from_elsewhere(server):
    links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', server.http.get("/docs").text)
    assert sorted(links) == ["docs/swagger.css", "docs/swagger.js"]
    assert all("swagger-ui" in server.http.get(f"/{link}").text for link in links)


def test_schemathesis_finds_no_failure(server, name, tmp_path):
    spec = EXPERIMENT | {"model": "cate", "modifiers": ["w0"], "schedule": "separate"}
    post(server, create(server, name, spec), table(300, randomised=True))
    # Most requests go to that stream. /live never ends, and DELETE would leave the rest nothing to reach.
    (tmp_path / "schemathesis.toml").write_text(f"""
        [parameters]
        "path.name" = "{name}"
        "query.wait" = 0.01
        [[operations]]
        include-operation-id = ["create_stream", "delete_stream", "import_stream", "get_live"]
        parameters = {{ "path.name" = "{name}.other" }}
        [[operations]]
        include-operation-id = "get_live"
        enabled = false
    """)
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{server.url}/openapi.json",
        "--checks",
        CHECKS,
    ]
    command += [
        "--phases",
        "examples,fuzzing",
        "--max-examples",
        "15",
        "--seed",
        "1",
        "--request-timeout",
        "60",
    ]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
