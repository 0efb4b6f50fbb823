"""Turns whatever users hand over (dicts, tables, files, request bodies) into a validated `Batch`.

There is one path. `formats`, `frames` and `events` make Arrow columns of the input, `local_dates` and
`local_numbers` rewrite local styles, and `columns` reads them by the `rules`, leaving doubtful values to `cells`.
`single` is a short cut for one event or a few plain ones, by the same rules.
"""

from orthostream.data.readers.files import load
from orthostream.data.readers.reader import Reader

__all__ = ["Reader", "load"]
