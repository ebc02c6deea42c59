"""Pickles of things that users own, which may refer to the model or hold tensors."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.state import added_attributes
from sb3_per._util.warn import warn

_Surroundings = dict[str, object]  # what a pickle refers to by name, and does not take along


class Pickles(NamedTuple):
    """Pickles and unpickles a user's objects for one run.

    A reference to the model, its env, its buffer or its policy comes back as one to this run's. Tensors that were on
    the kind of device that the run was saved on follow it to its new one.
    """

    model: OffPolicyAlgorithm
    buffer: Any
    saved_device: str = "cpu"

    def dumps(self, value: object, description: str) -> bytes | None:
        """Return the pickle, or warn and return ``None`` if there can be none."""
        try:
            return _dumps(value, self._surroundings())
        except Exception as error:
            warn(f"Checkpoints leave out {description}, which cannot be pickled: {error}")
            return None

    def loads(self, pickled: bytes) -> Any:
        surroundings = self._surroundings()
        device = self.buffer.device
        if self.saved_device == "cpu" and device.type != "cpu":
            # A generator's state is a tensor that must stay on the CPU, so generators are set aside before the move.
            on_cpu = _Unpickler(pickled, surroundings, self.saved_device, th.device("cpu")).load()
            pickled = _dumps(on_cpu, surroundings, sets_generators_aside=True)
        return _Unpickler(pickled, surroundings, self.saved_device, device).load()

    def _surroundings(self) -> _Surroundings:
        return {"model": self.model, "env": self.model.env, "buffer": self.buffer, "policy": self.model.policy}


class BufferAttributes(NamedTuple):
    """The part of a run's state that a subclass or the user has put into attributes of the buffer."""

    pickles: Pickles

    def state_dict(self) -> dict[str, bytes]:
        saved = {}
        for name, value in added_attributes(self.pickles.buffer).items():
            pickled = self.pickles.dumps(value, f"the buffer's attribute {name!r}")
            if pickled is not None:
                saved[name] = pickled
        return saved

    def load_state_dict(self, saved: dict[str, bytes]) -> None:
        attributes = {name: self.pickles.loads(pickled) for name, pickled in saved.items()}
        vars(self.pickles.buffer).update(attributes)


def _dumps(value: object, surroundings: _Surroundings, sets_generators_aside: bool = False) -> bytes:
    """Pickle a value without its surroundings. A generator that is set aside is added to those."""
    names_by_id = {id(thing): name for name, thing in surroundings.items()}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: object) -> str | None:
            if sets_generators_aside and isinstance(thing, th.Generator):
                name = f"generator {id(thing)}"
                surroundings[name] = thing
                return name
            return names_by_id.get(id(thing))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """Looks the surroundings up by name, and moves tensors from the saved kind of device to ``device``."""

    def __init__(self, pickled: bytes, surroundings: _Surroundings, saved_device: str, device: th.device) -> None:
        super().__init__(io.BytesIO(pickled))
        self._surroundings = surroundings
        self._saved_device = saved_device
        self._device = device

    def persistent_load(self, name: str) -> object:
        return self._surroundings[name]

    def find_class(self, module: str, name: str) -> object:
        if module == "torch.storage" and name == "_load_from_bytes":  # this is how a pickle holds a tensor's numbers
            return self._load_storage
        return super().find_class(module, name)

    def _load_storage(self, data: bytes) -> object:
        return th.load(io.BytesIO(data), map_location=self._place, weights_only=False)

    def _place(self, storage: th.types.Storage, location: str) -> th.types.Storage:
        kind, _, _ = location.partition(":")
        if kind == self._saved_device:
            location = str(self._device)
        return th.serialization.default_restore_location(storage, location)
