"""The files under static/, read once."""

from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parent / "static"


@cache
def assets() -> dict[str, bytes]:
    """Each file's content by its path under static/. A request can only ever name one of these keys."""
    files = (path for path in sorted(_FOLDER.rglob("*")) if path.is_file())
    return {path.relative_to(_FOLDER).as_posix(): path.read_bytes() for path in files}
