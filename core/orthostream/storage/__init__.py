"""State as versioned JSON and arrays. Loading builds registered dataclasses only, and runs nothing."""

from orthostream.storage.codec import FORMAT_VERSION, dumps, loads, schema, stored

__all__ = ["FORMAT_VERSION", "dumps", "loads", "schema", "stored"]
