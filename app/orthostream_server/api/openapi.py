"""The OpenAPI document and its page. Routes read their own bodies, so they declare them with these."""

from pathlib import Path
from typing import Any

import msgspec
from fastapi import APIRouter, FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi

from orthostream.data.readers.formats import MEDIA_TYPES
from orthostream.result import Diagnostics, History, Result
from orthostream.spec import Spec
from orthostream_server.api import shapes
from orthostream_server.api.answers import Error
from orthostream_server.api.bodies import JSON
from orthostream_server.uploads.columns import FileSketch
from orthostream_server.uploads.preview import FilePreview

BINARY = {"schema": {"type": "string", "format": "binary"}}
TEXT = {"schema": {"type": "string"}}
SPEC_EXAMPLE = {
    "outcomes": ["revenue"],
    "treatment": "variant",
    "control": "A",
    "allocation": {"A": 0.5, "B": 0.5},
    "covariates": ["age", "country"],
    "categorical": ["country"],
}
PARTIAL_SPEC = '{"outcomes":["revenue"],"treatment":"variant","control":"A","covariates":["age","country"]}'
EVENT_EXAMPLES = [
    {"variant": "A", "revenue": 12.5, "age": 34, "country": "DE"},
    {"variant": "B", "revenue": 14.0, "age": 51, "country": "FR"},
]

_REFERENCE = "#/components/schemas/"
_SHAPES = (
    *(shapes.Kept, shapes.SourceInfo, shapes.SourceList, shapes.SourcePositions),
    *(Result, Diagnostics, History, Error, shapes.Accepted, shapes.Predictions),
    *(shapes.StreamInfo, shapes.StreamList, shapes.Health, shapes.AcceptedFile, shapes.FileParts),
    *(shapes.Limits, FileSketch, FilePreview),
)
_ERRORS = {
    401: "The key is missing or wrong",
    403: "The key lacks the scope; or, without keys, the request comes from another site",
    404: "There is no such stream or source",
    409: "The request conflicts with what is stored",
    413: "Past a limit",
    415: "An unknown Content-Type",
    422: "Bad input; nothing has changed",
    429: "Too much work is waiting; retry after Retry-After",
    503: "The store is down or full; retry after Retry-After",
}
_SWAGGER = Path(__file__).with_name("swagger")  # swagger-ui-dist 5.36.0, gzipped


def json_of(shape: type, example: object = None) -> dict[str, Any]:
    examples = {} if example is None else {"example": example}
    return {JSON: {"schema": {"$ref": _REFERENCE + shape.__name__}} | examples}


def tables(examples: list[dict[str, Any]]) -> dict[str, Any]:
    """Rows in each accepted format."""
    row = {"type": "object", "additionalProperties": {"type": ["number", "string", "boolean", "null"]}}
    lines = [examples[0], *(example.values() for example in examples)]
    return dict.fromkeys(MEDIA_TYPES, BINARY) | {
        JSON: {"schema": {"anyOf": [row, {"type": "array", "items": row}]}, "example": examples},
        "text/csv": TEXT | {"example": "".join(",".join(map(str, line)) + "\n" for line in lines)},
    }


def documented(
    answers: dict[int, dict[str, Any]], *errors: int, takes: dict[str, Any] | None = None, **extra: Any
) -> dict[str, Any]:
    """A route's options: its content by status, its errors beyond those that any can give, and its body."""
    responses: dict[int, Any] = {
        status: {"content": content} if content else {} for status, content in answers.items()
    }
    for status in sorted({401, 403, 404, 422, 503, *errors, *((413, 429) if takes else ())}):
        responses[status] = {"description": _ERRORS[status], "content": json_of(Error)}
    extra |= {"requestBody": {"required": True, "content": takes}} if takes else {}
    return {
        "status_code": next(iter(answers)),
        "response_class": Response,
        "responses": responses,
        "openapi_extra": extra | {"security": [{"key": []}, {}]},
    }


def describe(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    spec = Spec.model_json_schema(ref_template=_REFERENCE + "{model}")
    _, schemas = msgspec.json.schema_components(_SHAPES, ref_template=_REFERENCE + "{name}")
    schemas |= spec.pop("$defs")
    # A spec's validators also take a bare name for these, which its schema does not show.
    spec["description"] = "What to estimate, from which columns."
    for field in (spec["properties"]["outcomes"]["items"], spec["properties"]["optimizer"]):
        field["anyOf"] = [{"type": "string"}, {"$ref": field.pop("$ref")}]
    document["components"] = {
        "schemas": schemas | {"Spec": spec},
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return document


router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Orthostream API",
        swagger_js_url="docs/swagger.js",
        swagger_css_url="docs/swagger.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )


@router.get("/docs/swagger.js")
async def docs_script() -> Response:
    return _gzipped("swagger-ui-bundle.js", "text/javascript")


@router.get("/docs/swagger.css")
async def docs_style() -> Response:
    return _gzipped("swagger-ui.css", "text/css")


def _gzipped(name: str, media_type: str) -> Response:
    content = (_SWAGGER / f"{name}.gz").read_bytes()
    return Response(content, media_type=media_type, headers={"Content-Encoding": "gzip"})
