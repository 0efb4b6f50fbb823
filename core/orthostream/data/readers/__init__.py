"""Turns whatever users hand over (dicts, tables, files, request bodies) into a validated `Batch`.

There is one path. `formats` and `frames` make Arrow columns of the input, `local_dates` and `local_numbers`
rewrite local styles, and `columns` reads them by the `rules`, leaving each doubtful value to `cells`.
`single` is a short cut for one event or a few plain ones, by the same rules.
"""

from orthostream.data.readers.files import load, read_arrow
from orthostream.data.readers.reader import Reader

__all__ = ["Reader", "load", "read_arrow"]
