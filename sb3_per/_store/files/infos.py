"""Info dicts as blocks of JSON."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
from collections import OrderedDict
from typing import Any

import cloudpickle
import numpy as np

from sb3_per._core import Core
from sb3_per._store.files.container import BlockReader, BlockWriter, array_from
from sb3_per._store.infos import Infos, LostValue, as_info
from sb3_per._util import checks

_INFOS_PER_BLOCK = 1024
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_OBJECT = "object"


def _encoded(value: Any) -> Any:
    """Containers become a pair of their kind and their content. Raises ``TypeError`` for any other object.

    That includes subclasses, such as enums and named tuples, which would come back as something else.
    """
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcU":
        data = np.asarray(value, value.dtype.newbyteorder("<")).tobytes()
        return ["array" if kind is np.ndarray else "scalar", [value.dtype.str[1:], value.shape, _as_text(data)]]
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (dict, OrderedDict):
        return ["dict", [_encoded(item) for item in value.items()]]
    if kind in _CONTAINERS.values():
        return [kind.__name__, list(map(_encoded, value))]
    if kind is bytes:
        return ["bytes", _as_text(value)]
    if kind is complex:
        return ["complex", [value.real, value.imag]]
    raise TypeError


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        checks.choice("a kind of array", np.dtype(dtype).kind, (*"biufcU",))
        array = array_from(base64.b64decode(data), dtype, tuple(shape))
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "complex":
        return complex(*content)
    if kind == "dict":
        return dict(map(_decoded, content))
    return _CONTAINERS[kind](map(_decoded, content))


def _encoded_item(key: Any, value: Any) -> Any:
    try:
        return _encoded((key, value))
    except (TypeError, RecursionError):
        pass
    if isinstance(value, LostValue):
        content = {"name": value.key}
    else:
        content = {"name": repr(key)}
        with contextlib.suppress(Exception):  # whatever an object raises when it cannot be pickled
            content["pickle"] = _as_text(cloudpickle.dumps((key, value)))
    with contextlib.suppress(TypeError, RecursionError):
        content["key"] = _encoded(key)
    return [_OBJECT, content]


def _decoded_item(item: Any) -> tuple[Any, Any]:
    kind, content = item
    if kind != _OBJECT:
        key, value = _decoded(item)
        return key, value
    lost = LostValue(str(content["name"]), base64.b64decode(content["pickle"]) if "pickle" in content else None)
    return _decoded(content["key"]) if "key" in content else lost, lost


def write_infos(writer: BlockWriter, infos: Infos) -> None:
    for kept in infos.streams:
        entries = iter(kept.items())
        while block := list(itertools.islice(entries, _INFOS_PER_BLOCK)):
            encoded = [[index, [_encoded_item(*item) for item in dict.items(info)]] for index, info in block]
            writer.block(json.dumps(encoded).encode())
        writer.block(b"[]")


def read_infos(reader: BlockReader, infos: Infos, core: Core) -> None:
    for kept, stream in zip(infos.streams, core.streams, strict=True):
        while block := json.loads(reader.block()):
            for index, items in block:
                checks.integer("an index", index, stream.first_index, stream.first_index + stream.ring.count - 1)
                kept[index] = as_info(list(map(_decoded_item, items)))
