"""Stored dataclasses to bytes and back: a header with the format's version, a JSON tree, and its arrays."""

import dataclasses
import json
import math
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from orthostream.errors import FormatError
from orthostream.storage.migrations import STEPS
from orthostream.storage.record import Record

FORMAT_VERSION = max(STEPS)
_MAGIC = b"ORTHOSTR"
_HEADER = struct.Struct("<8sIQ")
_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
Stored = TypeVar("Stored", bound=type)


def stored(tag: str) -> Callable[[Stored], Stored]:
    """Let a dataclass be saved. The tag and the fields' names are part of the format; the class's name is not."""

    def register(cls: Stored) -> Stored:
        if _CLASSES.setdefault(tag, cls) is not cls:
            raise TypeError(f"two stored classes have the tag {tag!r}")
        _TAGS[cls] = tag
        return cls

    return register


def schema() -> dict[str, list[str]]:
    """The saved fields of each stored class that has been imported, by tag."""
    return {tag: _saved_fields(cls) for tag, cls in sorted(_CLASSES.items())}


def dumps(state: object) -> bytes:
    arrays: list[NDArray[Any]] = []
    tree = _flatten(state, arrays)
    text = json.dumps([tree, [(array.dtype.str, array.shape) for array in arrays]]).encode()
    bodies = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    return b"".join([_HEADER.pack(_MAGIC, FORMAT_VERSION, len(text)), text, *bodies])


def loads(data: bytes | memoryview) -> Any:
    """What `dumps` was given, in this release or in any earlier one."""
    if len(data) < _HEADER.size or data[: len(_MAGIC)] != _MAGIC:
        raise FormatError("this is not data saved by Orthostream")
    _, version, size = _HEADER.unpack_from(data)
    if version > FORMAT_VERSION:
        raise FormatError(f"the data has format {version}, newer than {FORMAT_VERSION}; upgrade Orthostream")
    try:
        offset = _HEADER.size + size
        tree, shapes = json.loads(bytes(data[_HEADER.size : offset]))
        arrays = []
        for dtype, shape in shapes:
            arrays.append(np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape).copy())
            offset += arrays[-1].nbytes
        root = _to_records(tree, arrays)
        for later in range(version + 1, FORMAT_VERSION + 1):
            for step in STEPS[later]:
                step(root)
        return _to_objects(root)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        raise FormatError("the saved data is damaged or cut short; restore it from a backup") from error


def _saved_fields(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls) if field.init]


def _flatten(value: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple):
        return [_flatten(item, arrays) for item in value]
    if isinstance(value, dict):
        return {"pairs": [[_flatten(key, arrays), _flatten(item, arrays)] for key, item in value.items()]}
    if type(value) in _TAGS:
        fields = {name: _flatten(getattr(value, name), arrays) for name in _saved_fields(type(value))}
        return {"class": _TAGS[type(value)], "fields": fields}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be saved as arrays and JSON")


def _to_records(tree: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(tree, list):
        return [_to_records(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]]
    if "pairs" in tree:
        return {key: _to_records(item, arrays) for key, item in tree["pairs"]}
    return Record(tree["class"], {name: _to_records(item, arrays) for name, item in tree["fields"].items()})


def _to_objects(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_objects(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_objects(item) for key, item in value.items()}
    if not isinstance(value, Record):
        return value
    cls = _CLASSES[value.tag]
    # A default must not stand in for a field that a migration forgot.
    if value.fields.keys() != set(_saved_fields(cls)):
        raise ValueError(f"{value.tag} has the fields {sorted(value.fields)}")
    return cls(**_to_objects(value.fields))
