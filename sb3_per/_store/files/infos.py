"""Info dicts as blocks of JSON."""

from __future__ import annotations

import base64
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_per._core import Core
from sb3_per._store.files.container import BlockReader, BlockWriter, array_from
from sb3_per._store.infos import Infos
from sb3_per._util import checks

_INFOS_PER_BLOCK = 1024


def _encoded(value: Any) -> Any:
    """Containers become a pair of their kind and their content. Raises ``TypeError`` for what a file cannot hold."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcU":
        data = np.asarray(value, value.dtype.newbyteorder("<")).tobytes()
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return [kind, [value.dtype.str[1:], value.shape, base64.b64encode(data).decode()]]
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, Mapping):
        return ["dict", [_encoded(item) for item in value.items()]]
    if isinstance(value, (list, tuple)):
        return ["list" if isinstance(value, list) else "tuple", list(map(_encoded, value))]
    raise TypeError


def _decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        checks.choice("a kind of array", np.dtype(dtype).kind, (*"biufcU",))
        array = array_from(base64.b64decode(data), dtype, tuple(shape))
        return array if kind == "array" else array[()]
    return {"dict": dict, "list": list, "tuple": tuple}[kind](map(_decoded, content))


def write_infos(writer: BlockWriter, infos: Infos) -> set[str]:
    """Returns the keys whose values had to be dropped."""
    dropped = set()
    for kept in infos.streams:
        entries = iter(kept.items())
        while block := list(itertools.islice(entries, _INFOS_PER_BLOCK)):
            encoded: list[Any] = []
            for index, info in block:
                encoded.append([index, []])
                for item in info.items():
                    try:
                        encoded[-1][1].append(_encoded(item))
                    except (TypeError, RecursionError):
                        dropped.add(repr(item[0]))
            writer.block(json.dumps(encoded).encode())
        writer.block(b"[]")
    return dropped


def read_infos(reader: BlockReader, infos: Infos, core: Core) -> None:
    for kept, stream in zip(infos.streams, core.streams, strict=True):
        while block := json.loads(reader.block()):
            for index, items in block:
                checks.integer("an index", index, stream.first_index, stream.first_index + stream.ring.count - 1)
                kept[index] = dict(map(_decoded, items))
