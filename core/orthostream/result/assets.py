"""The files that draw a result in a browser. The report holds them, and the dashboard serves them."""

import dataclasses
import json
from functools import cache
from pathlib import Path

from orthostream.spec.models import MODELS, OWN_LOSS, Declaration


@cache
def view_assets() -> dict[str, bytes]:
    return files_under(Path(__file__).parent / "static") | {"view/models.js": _declarations().encode()}


def files_under(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _declarations() -> str:
    """The models' declarations as a module, so that no script has to know a model by name."""

    def plain(declaration: Declaration) -> dict[str, object]:
        fields = dataclasses.asdict(declaration) | {"fields": sorted(declaration.fields)}
        return {name: value for name, value in fields.items() if name != "implementation"}

    models = json.dumps({name: plain(declaration) for name, declaration in MODELS.items()})
    return f"export const MODELS = {models};\nexport const OWN_LOSS = {json.dumps(plain(OWN_LOSS))};\n"
