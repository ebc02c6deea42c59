"""Gymnasium spaces as JSON."""

from __future__ import annotations

import base64
import math
import zlib
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_per._store.files.container import array_from
from sb3_per._util import checks

_DTYPES = ("bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
_DTYPES += ("float16", "float32", "float64")


def space_to_json(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, space_to_json(part)] for key, part in space.spaces.items()]}
    described: dict[str, Any] = {"dtype": np.dtype(space.dtype).name, "shape": list(map(int, space.shape or ()))}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **described, "low": _encode(space.low), "high": _encode(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **described, "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", **described, "nvec": _encode(space.nvec), "start": _encode(space.start)}
    assert isinstance(space, spaces.MultiBinary)
    return {"type": "MultiBinary", **described, "n": np.asarray(space.n).tolist()}


def space_from_json(described: dict[str, Any]) -> spaces.Space:
    kind = checks.choice("a space", described["type"], ("Dict", "Box", "Discrete", "MultiDiscrete", "MultiBinary"))
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(part)) for key, part in described["items"]])
    dtype: Any = np.dtype(checks.choice("a dtype", described["dtype"], _DTYPES))
    shape = tuple(checks.integer("an axis", size, 0, checks.MAX_FIELD_BYTES) for size in described["shape"][:64])
    nbytes = checks.integer("a space's size", math.prod(shape) * dtype.itemsize, 0, checks.MAX_FIELD_BYTES)

    def decode(name: str) -> np.ndarray:
        return array_from(zlib.decompressobj().decompress(base64.b64decode(described[name]), nbytes + 1), dtype, shape)

    if kind == "Box":
        return spaces.Box(decode("low"), decode("high"), shape, dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(decode("nvec"), dtype, start=decode("start"))
    if kind == "MultiBinary":
        return spaces.MultiBinary(described["n"])
    # Older versions of Gymnasium have no dtype argument here.
    return spaces.Discrete(described["n"], start=described["start"], **({} if dtype == np.int64 else {"dtype": dtype}))


def _encode(array: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(array.astype(array.dtype.newbyteorder("<")).tobytes())).decode()
