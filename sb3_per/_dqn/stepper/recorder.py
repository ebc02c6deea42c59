"""When a method is recorded, and when its recording may stand in for it."""

from __future__ import annotations

import collections
import threading
from typing import Any

import numpy as np
import torch as th
from torch import nn
from torch.utils._pytree import tree_leaves

from sb3_per._core import Watch, form_of
from sb3_per._dqn.stepper import purity
from sb3_per._dqn.stepper.plain import Task
from sb3_per._dqn.stepper.recording import Array, Recording, arrays_in
from sb3_per._util.settings import names_of_settings

PATIENCE = 20  # calls before a recording, which takes about as long as it saves in so many
_MOST_RECORDINGS = 4
# A recording keeps every intermediate result. Larger work than this has no Python to speak of.
_MOST_BYTES = 2**24
_MOST_BYTES_WITH_GRADIENTS = 2**28
_DEVICES = ("cpu", "cuda")
# Each of these changes or observes what an operation does. One that this torch lacks counts as on.
_MODES = [
    getattr(th._C, name, lambda: True)
    for name in (
        "_len_torch_dispatch_stack",
        "_len_torch_function_stack",
        "_is_any_autocast_enabled",
        "is_inference_mode_enabled",
        "is_anomaly_enabled",
    )
]


class Recorder:
    """Calls a method of tensors, or replays it if it has been called often enough with nothing else changed."""

    def __init__(self, task: Task, owner: type) -> None:
        self._uses = (*task.uses, *names_of_settings(owner))
        self._task = task
        self._lock = threading.Lock()
        self._patience = PATIENCE  # it doubles while recordings go stale before they have paid
        self._start_again()

    def _start_again(self) -> None:
        self._state: list[object] = []  # the settings under which the recordings were made
        self._watch: Watch | None = None
        self._n_calls: collections.Counter[tuple] = collections.Counter()
        self._unchecked: dict[tuple, Recording] = {}
        self._recordings: dict[tuple, Recording] = {}
        self._n_replays = 0

    def run(self, method: Any, arguments: tuple, networks: tuple[nn.Module, ...], settings: object = None) -> Any:
        keep = self._task.keep
        for is_on in _MODES:
            if is_on():
                return keep(method(*arguments))
        if not self._lock.acquire(False):  # another thread is using the recording's memory
            return keep(method(*arguments))
        try:
            owner = method.__self__
            state = [networks, settings, type(owner), *map(owner.__dict__.get, self._uses)]
            if self._watch is not None and (state != self._state or not self._watch.is_unchanged()):
                was_worth_it = self._n_replays >= self._patience
                self._patience = PATIENCE if was_worth_it else 2 * self._patience
                self._start_again()
            inputs: list[Array] = []
            form = form_of(arguments, th.Tensor, inputs)
            recording = self._recordings.get(form)
            if recording is None:
                return keep(self._call_and_prepare(method, arguments, networks, state, form))
            self._n_replays += 1
            return keep(recording.replay(inputs))
        finally:
            self._lock.release()

    def _call_and_prepare(self, method: Any, arguments: tuple, networks: tuple, state: list, form: tuple) -> Any:
        """One call is also recorded, and the next one checks that recording. Neither uses its result."""
        if len(self._n_calls) > 100:
            self._n_calls.clear()
        self._n_calls[form] += 1
        recording = self._unchecked.pop(form, None)
        if recording is not None:
            with _keeping_generators(recording.device):
                replayed = recording.replay(arrays_in(arguments))
            result = method(*arguments)
            if _agree(replayed, result):
                self._recordings[form] = recording
            return result
        n_waits, rest = divmod(self._n_calls[form], self._patience)
        is_due = rest == 0 and n_waits.bit_count() == 1  # after 1, 2, 4, ... waits, since a try may fail
        if is_due and len(self._recordings) + len(self._unchecked) < _MOST_RECORDINGS:
            recording = self._record(method, arguments, networks)
            if recording is not None:
                self._state = state
                self._watch = purity.watch(networks, type(method.__self__), self._task.has_gradients)
                self._unchecked[form] = recording
        return method(*arguments)

    def _record(self, method: Any, arguments: tuple, networks: tuple) -> Recording | None:
        """Gives ``None`` for a call that cannot be recorded safely."""
        owner = method.__self__
        inputs: list[Array] = []
        form_of(arguments, th.Tensor, inputs)
        has_known_containers = list(map(id, arrays_in(arguments))) == list(map(id, inputs))
        is_pure = purity.is_not_overridden(owner, self._uses) and all(map(purity.is_pure, networks))
        if not (is_pure and self._task.suits(owner) and has_known_containers):
            return None
        device = next(networks[0].parameters()).device
        are_plain = all(type(one) is np.ndarray or (type(one) is th.Tensor and not one.requires_grad) for one in inputs)
        if not (are_plain and device.type in _DEVICES):
            return None
        most_bytes = _MOST_BYTES_WITH_GRADIENTS if self._task.has_gradients else _MOST_BYTES
        try:
            with _keeping_generators(device):
                return Recording(method, arguments, device, most_bytes)
        except Exception:  # the call that follows raises any error that is not the recording's own
            return None


def _keeping_generators(device: th.device) -> Any:
    return th.random.fork_rng(devices=[device] if device.type == "cuda" else [])


def _agree(replayed: Any, result: Any) -> bool:
    """On the CPU, to the bit. A GPU may add in another order each time."""
    for one, other in zip(tree_leaves(replayed), tree_leaves(result), strict=True):
        if isinstance(other, th.Tensor):
            tolerance = 0 if other.is_cpu else 1e-4
            if not th.allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=True):
                return False
    return True
