"""The dashboard's own files and those of the view that it shares with the report, read once."""

from functools import cache
from pathlib import Path

from orthostream.result.assets import files_under, view_assets


@cache
def assets() -> dict[str, bytes]:
    """Each file's content by its path under /static/. A request can only ever name one of these keys."""
    return view_assets() | files_under(Path(__file__).parent / "static")
