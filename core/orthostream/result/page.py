"""A stream's view as one HTML file that needs no server and makes no request."""

import base64
import hashlib
import html
import json

import msgspec

from orthostream.result import Diagnostics, History, Result
from orthostream.result.assets import view_assets
from orthostream.spec import Spec

_STYLES = ["vendor/uPlot.min.css", "view/base.css", "view/view.css"]


def render(
    name: str,
    spec: Spec,
    result: Result,
    diagnostics: Diagnostics | None,
    history: History,
    at: float | None = None,
) -> str:
    """`at` is when a live stream stood so."""
    contents = {"spec": spec.to_dict(), "result": result, "diagnostics": diagnostics, "history": history}
    # With every "<" escaped, no label can end the element that holds the data.
    data = msgspec.json.encode({"name": name, "at": at, **contents}).decode().replace("<", "\\u003c")
    nonce = hashlib.sha256(data.encode()).hexdigest()  # which the data therefore cannot hold
    policy = f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; img-src data:"
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(name)} · Orthostream</title>
<link rel="icon" href="{_data_url("image/svg+xml", _text("icon.svg"))}">
<style nonce="{nonce}">{"".join(map(_text, _STYLES))}</style>
</head>
<body>
<main><noscript>This report needs JavaScript.</noscript></main>
<script type="application/json" id="data">{data}</script>
<script nonce="{nonce}">/* {_text("vendor/uPlot.LICENSE")} */
{_text("vendor/uPlot.iife.min.js")}</script>
<script nonce="{nonce}" type="importmap">{json.dumps({"imports": _modules()})}</script>
<script nonce="{nonce}" type="module">import "view/report.js";</script>
</body>
</html>
"""


def keep_for_notebook(result: Result, spec: Spec, diagnostics: Diagnostics | None = None) -> Result:
    """Attach what the report needs, outside the result's fields: it is neither compared nor sent."""
    vars(result)["_report"] = spec, diagnostics
    return result


def in_notebook(result: Result) -> str | None:
    if "_report" not in vars(result):
        return None
    spec, diagnostics = vars(result)["_report"]
    return framed(render("Result", spec, result, diagnostics, History([], [], [], [])))


def framed(page: str) -> str:
    """The page in a frame, which keeps its styles and scripts apart from the notebook's."""
    attributes = (
        'title="Orthostream report" sandbox="allow-scripts" style="width:100%; height:720px; border:0"'
    )
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'


def _modules() -> dict[str, str]:
    """The view's modules as data URLs. These have no folder, so they import each other by mapped names."""
    return {
        path: _data_url("text/javascript", _text(path).replace('from "./', 'from "view/'))
        for path in view_assets()
        if path.startswith("view/") and path.endswith(".js")
    }


def _text(path: str) -> str:
    return view_assets()[path].decode()


def _data_url(media_type: str, text: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(text.encode()).decode()}"
