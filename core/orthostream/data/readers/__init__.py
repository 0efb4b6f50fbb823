"""Turns whatever users hand over (dicts, tables, files, request bodies) into a validated `Batch`."""

from orthostream.data.readers.files import infer_spec, load, open_file
from orthostream.data.readers.formats import FORMAT_OF, MEDIA_TYPES
from orthostream.data.readers.reader import Reader, read_modifiers

__all__ = ["FORMAT_OF", "MEDIA_TYPES", "Reader", "infer_spec", "load", "open_file", "read_modifiers"]
