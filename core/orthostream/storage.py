"""State as versioned JSON and arrays. Loading builds registered dataclasses only, and runs nothing."""

import dataclasses
import json
import math
import struct
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from orthostream.errors import FormatError

FORMAT_VERSION = 2  # format 1 reads as it is: it only pads a network's heads with unused ones
_MAGIC = b"ORTHOSTR"
_HEADER = struct.Struct("<8sIQ")
_CLASSES: dict[str, type] = {}
Stored = TypeVar("Stored", bound=type)


def stored(cls: Stored) -> Stored:
    """Let a dataclass be saved. Its name and its fields' names become part of the format."""
    if _CLASSES.setdefault(cls.__name__, cls).__module__ != cls.__module__:
        raise TypeError(f"two stored classes are named {cls.__name__}")
    return cls


def dumps(state: object) -> bytes:
    arrays: list[NDArray[Any]] = []
    tree = _flatten(state, arrays)
    text = json.dumps([tree, [(array.dtype.str, array.shape) for array in arrays]]).encode()
    bodies = [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays]
    return b"".join([_HEADER.pack(_MAGIC, FORMAT_VERSION, len(text)), text, *bodies])


def loads(data: bytes | memoryview) -> Any:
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
        return _rebuild(tree, arrays)
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise FormatError("the saved data is damaged or cut short; restore it from a backup") from error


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
    if type(value).__name__ in _CLASSES:
        fields = {
            f.name: _flatten(getattr(value, f.name), arrays) for f in dataclasses.fields(value) if f.init
        }
        return {"class": type(value).__name__, "fields": fields}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be saved as arrays and JSON")


def _rebuild(tree: Any, arrays: list[NDArray[Any]]) -> Any:
    if isinstance(tree, list):
        return [_rebuild(item, arrays) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]]
    if "pairs" in tree:
        return {key: _rebuild(item, arrays) for key, item in tree["pairs"]}
    return _CLASSES[tree["class"]](
        **{name: _rebuild(item, arrays) for name, item in dict(tree["fields"]).items()}
    )
