"""Reads what `send` of formats 1 and 2 noted on this machine, since their streams do not remember files."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from orthostream.errors import InputError


def first_unsent_row(stream: Mapping[str, Any], values: NDArray[np.float64], path: Path) -> int | None:
    """None if no earlier release sent this file to the stream from here."""
    folder = Path(click.get_app_dir("orthostream"), "sent", _fingerprint(stream["name"], stream["created"]))
    rows = []
    for file in folder.glob("*.json"):
        entry = json.loads(file.read_bytes())
        covered = max(entry["offered"], entry.get("sorted_to", 0))
        fits = covered and hashlib.sha256(values[:covered].tobytes()).hexdigest() == entry["digest"]
        if fits and entry["sent"] == covered:
            rows.append(covered + 1)
        elif fits or (covered and file.stem == _fingerprint(str(path.resolve()))):
            raise InputError(
                "an earlier release sent part of this file, or another version of it; check the stream's count,"
                " and give --from-row with the first row that it lacks"
            )
    return max(rows, default=None)


def _fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
