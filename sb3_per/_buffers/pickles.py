"""Pickles of things that users own, which may refer to the model or hold tensors."""

from __future__ import annotations

import io
import pickle
from typing import Any, NamedTuple

import cloudpickle
import torch as th

from sb3_per._buffers.state import added_attributes
from sb3_per._util.warn import warn


class Pickles(NamedTuple):
    """Tensors that were on the kind of device that the run was saved on follow it to its new one."""

    model: Any
    buffer: Any
    saved_device: str = "cpu"

    def _surroundings(self) -> dict[str, Any]:
        """What a thing may refer to without taking it along."""
        return {"model": self.model, "env": self.model.env, "buffer": self.buffer, "policy": self.model.policy}

    def dumps(self, value: Any, description: str) -> bytes | None:
        try:
            return _dumps(value, self._surroundings())
        except Exception as error:
            warn(f"Checkpoints leave out {description}, which cannot be pickled: {error}")
            return None

    def loads(self, pickled: bytes) -> Any:
        surroundings = self._surroundings()
        device = self.buffer.device
        if self.saved_device == "cpu" != device.type:
            # A generator's state is a tensor that must stay on the CPU, so generators are set aside before the move.
            value = _loads(pickled, surroundings, self.saved_device, th.device("cpu"))
            pickled = _dumps(value, surroundings, sets_generators_aside=True)
        return _loads(pickled, surroundings, self.saved_device, device)


def _dumps(value: Any, surroundings: dict[str, Any], sets_generators_aside: bool = False) -> bytes:
    """What is set aside joins the surroundings."""
    names = {id(thing): name for name, thing in surroundings.items()}

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, thing: object) -> str | None:
            if sets_generators_aside and isinstance(thing, th.Generator):
                names[id(thing)] = f"generator {id(thing)}"
                surroundings[names[id(thing)]] = thing
            return names.get(id(thing))

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _loads(pickled: bytes, surroundings: dict[str, Any], saved_device: str, device: th.device) -> Any:
    def placed(storage: Any, location: str) -> Any:
        moves = location.partition(":")[0] == saved_device
        return th.serialization.default_restore_location(storage, str(device) if moves else location)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return surroundings[name]

        def find_class(self, module: str, name: str) -> Any:
            if (module, name) == ("torch.storage", "_load_from_bytes"):  # how a pickle holds a tensor's numbers
                return lambda data: th.load(io.BytesIO(data), placed, weights_only=False)
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickled)).load()


class BufferAttributes(NamedTuple):
    """Those that a subclass or the user gave the buffer."""

    pickles: Pickles

    def state_dict(self) -> dict[str, bytes]:
        added = added_attributes(self.pickles.buffer).items()
        pickled = {name: self.pickles.dumps(value, f"the buffer's attribute {name!r}") for name, value in added}
        return {name: data for name, data in pickled.items() if data is not None}

    def load_state_dict(self, saved: dict[str, bytes]) -> None:
        vars(self.pickles.buffer).update({name: self.pickles.loads(data) for name, data in saved.items()})
