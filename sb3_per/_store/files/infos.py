"""Info dicts as blocks of JSON."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
from collections import OrderedDict
from typing import Any, TypeAlias

import cloudpickle
import numpy as np

from sb3_per._core import Core
from sb3_per._store.files.container import BlockReader, BlockWriter, array_from, bytes_of
from sb3_per._store.infos import Infos, LostValue, as_info
from sb3_per._util import checks

_INFOS_PER_BLOCK = 1024
_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_ARRAY_KINDS = ("b", "i", "u", "f", "c", "U")  # NumPy's codes for flags, numbers and text
_OBJECT = "object"

# A plain value of JSON, or a list of a kind and its content. The kind says what the content is.
_Encoded: TypeAlias = Any


def _encoded(value: Any) -> _Encoded:
    """Encode a number, a string, an array or a container of those, and raise ``TypeError`` for any other object.

    Subclasses, such as enums and named tuples, are refused too, since they would come back as something else.
    """
    kind = type(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _ARRAY_KINDS:
        dtype = value.dtype.str[1:]  # without its byte order
        content = [dtype, value.shape, _as_text(bytes_of(np.asarray(value)))]
        return ["array" if kind is np.ndarray else "scalar", content]
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (dict, OrderedDict):
        return ["dict", [_encoded(item) for item in value.items()]]
    if kind in _CONTAINERS.values():
        return [kind.__name__, [_encoded(item) for item in value]]
    if kind is bytes:
        return ["bytes", _as_text(value)]
    if kind is complex:
        return ["complex", [value.real, value.imag]]
    raise TypeError


def _as_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _decoded(value: _Encoded) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        checks.choice("a kind of array", np.dtype(dtype).kind, _ARRAY_KINDS)
        array = array_from(base64.b64decode(data), dtype, tuple(shape))
        return array if kind == "array" else array[()]
    if kind == "bytes":
        return base64.b64decode(content)
    if kind == "complex":
        return complex(*content)
    if kind == "dict":
        return dict(_decoded(item) for item in content)
    return _CONTAINERS[kind](_decoded(item) for item in content)


def _encoded_item(key: object, value: object) -> _Encoded:
    """Encode one item of an info. One that holds an object gets a name for messages, and a pickle if it can."""
    with contextlib.suppress(TypeError, RecursionError):
        return _encoded((key, value))
    if isinstance(value, LostValue):
        content = {"name": value.key}
    else:
        content = {"name": repr(key)}
        with contextlib.suppress(Exception):  # whatever an object raises when it cannot be pickled
            content["pickle"] = _as_text(cloudpickle.dumps((key, value)))
    with contextlib.suppress(TypeError, RecursionError):
        content["key"] = _encoded(key)
    return [_OBJECT, content]


def _decoded_item(item: _Encoded) -> tuple[object, object]:
    """Decode one item of an info. This runs no code, so an object becomes a ``LostValue`` that holds its pickle."""
    kind, content = item
    if kind != _OBJECT:
        key, value = _decoded(item)
        return key, value
    pickled = base64.b64decode(content["pickle"]) if "pickle" in content else None
    lost = LostValue(str(content["name"]), pickled)
    key = _decoded(content["key"]) if "key" in content else lost
    return key, lost


def write_infos(writer: BlockWriter, infos: Infos) -> None:
    """Write each stream's infos as blocks of entries, and then an empty block."""
    for kept in infos.streams:
        entries = iter(kept.items())
        for _ in range(0, len(kept), _INFOS_PER_BLOCK):
            block = []
            for index, info in itertools.islice(entries, _INFOS_PER_BLOCK):
                # A PartialInfo's own items() would refuse its lost values.
                block.append([index, [_encoded_item(key, value) for key, value in dict.items(info)]])
            writer.block(json.dumps(block).encode())
        writer.block(b"[]")


def read_infos(reader: BlockReader, infos: Infos, core: Core) -> None:
    """Read what ``write_infos`` wrote, for a core whose transitions have been read."""
    for kept, stream in zip(infos.streams, core.streams, strict=True):
        last_index = stream.first_index + stream.ring.count - 1
        while True:
            block = json.loads(reader.block())
            if not block:
                break
            for index, items in block:
                checks.integer("an index", index, stream.first_index, last_index)
                kept[index] = as_info([_decoded_item(item) for item in items])
