"""Gymnasium spaces as JSON."""

from __future__ import annotations

import base64
import math
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._store.files.container import array_from, bytes_of
from sb3_per._store.hints import Json
from sb3_per._store.labels import labelled, labels_of
from sb3_per._util import checks

_KINDS = ("Dict", "Box", "Discrete", "MultiDiscrete", "MultiBinary")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_DTYPES = ("bool", *_INTEGERS, "float16", "float32", "float64")
_MOST_AXES = 64  # NumPy's limit


def space_to_json(space: spaces.Space) -> Json:
    """Describe a space that a buffer can hold."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, space_to_json(part)] for key, part in space.spaces.items()]}
    common: Json = {"dtype": np.dtype(space.dtype).name, "shape": [int(size) for size in space.shape or ()]}
    if labels_of(space) is not None:
        common["labels"] = labels_of(space)
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _encode(space.low), "high": _encode(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **common, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **common, "nvec": _encode(space.nvec), "start": _encode(space.start)}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", **common, "n": np.asarray(space.n).tolist()}


def space_from_json(description: Json) -> spaces.Space:
    """Build the space that ``space_to_json`` described. A size beyond the limits is refused before it takes memory."""
    space = _space_without_labels(description)
    return labelled(space, description["labels"]) if "labels" in description else space


def _space_without_labels(description: Json) -> spaces.Space:
    kind = checks.choice("a space", description["type"], _KINDS)
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(part)) for key, part in description["items"]])
    dtype: Any = np.dtype(checks.choice("a dtype", description["dtype"], _DTYPES))  # Gymnasium's hints want a class
    sizes = description["shape"][:_MOST_AXES]
    shape = tuple(checks.integer("an axis", size, 0, checks.MAX_FIELD_BYTES) for size in sizes)
    nbytes = checks.integer("a space's size", math.prod(shape) * dtype.itemsize, 0, checks.MAX_FIELD_BYTES)

    def decode(name: str) -> np.ndarray:
        compressed = base64.b64decode(description[name])
        data = zlib.decompressobj().decompress(compressed, max_length=nbytes + 1)  # one more shows that it is too long
        return array_from(data, dtype, shape)

    if kind == "Box":
        return spaces.Box(decode("low"), decode("high"), shape, dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(decode("nvec"), dtype, start=decode("start"))
    if kind == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    if dtype == np.int64:  # older versions of Gymnasium have no argument for another
        return spaces.Discrete(description["n"], start=description["start"])
    return spaces.Discrete(description["n"], start=description["start"], dtype=dtype)


def _encode(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(bytes_of(array))).decode()
