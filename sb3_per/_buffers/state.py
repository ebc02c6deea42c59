"""A buffer's whole state, taken out and put back: for loading, pickling and copying."""

from __future__ import annotations

import inspect
import io
import pickle
from collections.abc import Mapping
from typing import Any, cast

import cloudpickle
import torch as th
from stable_baselines3.her import HerReplayBuffer

from sb3_per._buffers import saving
from sb3_per._buffers.attributes import StockAttributes
from sb3_per._buffers.overrides import AfterOverrides
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Store


def refill(buffer: StockAttributes, saved: SavedStore, device: th.device | str, changes: Mapping[str, Any]) -> None:
    """Give ``buffer`` a file's store in place of its own."""
    takes_env = saved.blueprint.goals is not None and "env" in changes
    store = Store.load(saved, {name: value for name, value in changes.items() if name != "env" or not takes_env})
    buffer._attach(store, device, saved.label.optimize_memory_usage)
    if takes_env:
        cast(HerReplayBuffer, buffer).set_env(changes["env"])


def added_attributes(buffer: StockAttributes) -> dict[str, Any]:
    """Those that a subclass or a user has set."""
    our_classes = [cls for cls in type(buffer).__mro__ if cls.__module__.startswith("sb3_per.")]
    own = {name for cls in our_classes for name in inspect.get_annotations(cls)}
    attributes = vars(buffer).items()
    return {name: value for name, value in attributes if name not in own and not isinstance(value, AfterOverrides)}


def store_with_n_envs(buffer: StockAttributes, n_envs: int) -> Store:
    twin = object.__new__(type(buffer))
    restore(twin, state_of(buffer), n_envs=n_envs, **buffer._store.functions())
    return twin._store


def state_of(buffer: StockAttributes) -> dict[str, Any]:
    buffer._store.save(file := io.BytesIO(), saving.label_of(buffer))
    return {"file": file.getvalue(), "device": str(buffer.device), "attributes": added_attributes(buffer)}


def pickled_functions(buffer: StockAttributes) -> dict[str, bytes]:
    """Python's own pickle cannot hold a lambda. One that even cloudpickle cannot hold is missed when it is needed."""
    pickled = {}
    for name, function in buffer._store.functions().items():
        try:
            pickled[name] = cloudpickle.dumps(function)
        except Exception:
            saving.warn_about_functions([name])
    return pickled


def unpickled_functions(pickled: Mapping[str, bytes]) -> dict[str, Any]:
    """The data must open even where a function's module is missing."""
    functions = {}
    for name, data in pickled.items():
        try:
            functions[name] = pickle.loads(data)
        except (ImportError, AttributeError):
            saving.warn_about_functions([name])
    return functions


def restore(buffer: StockAttributes, state: dict[str, Any], **changes: Any) -> None:
    refill(buffer, SavedStore(io.BytesIO(state["file"]), "the pickled buffer"), state["device"], changes)
    buffer._store.unpickle_infos()
    vars(buffer).update(state["attributes"])
    buffer._store.pickled_device = th.device(state["device"]).type
