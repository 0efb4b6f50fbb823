"""Turns whatever users hand over (dicts, tables, files, request bodies) into a validated `Batch`."""

from orthostream.tables.files import infer_spec, load, open_file
from orthostream.tables.formats import FORMAT_OF, MEDIA_TYPES
from orthostream.tables.reader import Reader, read_modifiers

__all__ = ["FORMAT_OF", "MEDIA_TYPES", "Reader", "infer_spec", "load", "open_file", "read_modifiers"]
