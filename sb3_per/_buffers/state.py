"""A buffer's whole state, taken out and put back: for loading, pickling and copying."""

from __future__ import annotations

import copy
import inspect
import io
import pickle
from collections.abc import Mapping
from typing import Any, TypedDict, cast

import cloudpickle
import torch as th
from stable_baselines3.her import HerReplayBuffer

from sb3_per._buffers import saving
from sb3_per._buffers.attributes import StockAttributes
from sb3_per._buffers.overrides import AfterOverrides
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Store


class State(TypedDict):
    """All of a buffer but its functions."""

    file: bytes  # what save() would write
    device: str
    attributes: dict[str, object]  # those that a subclass or a user has set


class Pickled(State, total=False):
    """What a pickle of a buffer holds. Those of earlier releases lack these two keys."""

    functions: dict[str, bytes]
    keywords: Mapping[str, object] | None


def refill(buffer: StockAttributes, saved: SavedStore, device: th.device | str, changes: Mapping[str, Any]) -> None:
    """Give ``buffer`` a file's store in place of its own. The ``changes`` are the options of ``load``."""
    store_changes = dict(changes)
    takes_env = saved.blueprint.goals is not None and "env" in changes
    if takes_env:
        del store_changes["env"]
    buffer._attach(Store.load(saved, store_changes), device, saved.label.optimize_memory_usage)
    if takes_env:
        cast(HerReplayBuffer, buffer).set_env(changes["env"])


def added_attributes(buffer: StockAttributes) -> dict[str, object]:
    """Return the attributes that a subclass or a user has set: all that our classes do not annotate."""
    ours: set[str] = set()
    for cls in type(buffer).__mro__:
        if cls.__module__.startswith("sb3_per."):
            ours.update(inspect.get_annotations(cls))
    attributes = vars(buffer).items()
    return {name: value for name, value in attributes if name not in ours and not isinstance(value, AfterOverrides)}


def state_of(buffer: StockAttributes) -> State:
    file = io.BytesIO()
    buffer._store.save(file, saving.label_of(buffer))
    return {"file": file.getvalue(), "device": str(buffer.device), "attributes": added_attributes(buffer)}


def restore(buffer: StockAttributes, state: State, changes: Mapping[str, object]) -> None:
    """Fill a blank buffer from what ``state_of`` returned. The ``changes`` are the options of ``load``."""
    saved = SavedStore(io.BytesIO(state["file"]), "the pickled buffer")
    refill(buffer, saved, state["device"], changes)
    buffer._store.unpickle_infos()
    vars(buffer).update(state["attributes"])
    buffer._store.pickled_device = th.device(state["device"]).type


def copy_into(twin: StockAttributes, original: StockAttributes, memo: dict[int, object]) -> None:
    """Make a blank buffer a deep copy of another. The two share their functions."""
    with original._store.lock:
        restore(twin, copy.deepcopy(state_of(original), memo), changes={})
        options = original._store.options
        twin._store.options.alpha = copy.copy(options.alpha)
        twin._store.options.beta = copy.copy(options.beta)
        twin._store.options.streams = options.streams
        twin._store.is_newly_loaded = original._store.is_newly_loaded


def store_with_n_envs(buffer: StockAttributes, n_envs: int) -> Store:
    """Return a copy of the buffer's store that takes another number of envs."""
    twin = object.__new__(type(buffer))
    restore(twin, state_of(buffer), changes={"n_envs": n_envs, **buffer._store.functions()})
    return twin._store


def pickled_functions(buffer: StockAttributes) -> dict[str, bytes]:
    """Pickle the buffer's functions with cloudpickle, which can hold a lambda. One that still fails is left out."""
    pickled = {}
    for name, function in buffer._store.functions().items():
        try:
            pickled[name] = cloudpickle.dumps(function)
        except Exception:
            saving.warn_about_functions([name])
    return pickled


def unpickled_functions(pickled: Mapping[str, bytes]) -> dict[str, object]:
    """Unpickle a buffer's functions. One whose module is missing is left out, so that the data still opens."""
    functions = {}
    for name, data in pickled.items():
        try:
            functions[name] = pickle.loads(data)
        except (ImportError, AttributeError):
            saving.warn_about_functions([name])
    return functions
