"""What a model's buffer gets from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_normalize

from sb3_per._buffers.pickles import BufferAttributes, Pickles
from sb3_per._buffers.stacking import keys_transposed_by, stack_depth
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import FUNCTIONS
from sb3_per._store.keeping import scored_by_function
from sb3_per._store.options import Blueprint
from sb3_per._store.store import Store

# A model's attribute, so that its file keeps it: whether it has learned from stored steps under a VecNormalize.
WAS_NORMALIZED = "_sb3_per_was_normalized"
LOST_STATISTICS = (
    "this model has learned under a VecNormalize, and its env has none with those statistics, so it would see values "
    "on another scale. Keep them with model.get_vec_normalize_env().save(path), and give the model "
    "VecNormalize.load(path, env)"
)


class Served(Protocol):
    """As much of ``SumTreeReplayBuffer`` as this package uses."""

    device: th.device
    _store: Store

    @property
    def beta(self) -> float: ...
    def end_episodes(self) -> None: ...
    def set_progress(self, progress_remaining: float) -> None: ...
    def stats(self) -> dict[str, float]: ...
    def update_priorities(self, indices: Any, errors: Any) -> None: ...
    def _changes_batches(self) -> bool: ...
    def _default_stack(self) -> int: ...
    def _huber_threshold(self) -> float | None: ...
    def _overrides_sample(self) -> bool: ...
    def _takes_errors(self) -> bool: ...


class OwnsReplay:
    """A model of ours. It asks more of its buffer than a stock one does, and logs the buffer's figures itself."""

    def _buffer_keywords(self) -> dict[str, Any]:
        """The user's, with those that follow from the model's options."""
        raise NotImplementedError

    def _equip_buffer(self, store: Store) -> None:
        """Declare what a file cannot hold, such as the defaults of the extras that the model stores."""
        raise NotImplementedError

    def _check_loaded_buffer(self, buffer: object) -> None:
        """Raise for one whose data the model could misread."""

    def _store_stopped_step(self) -> None:
        """Store the step at which a callback has stopped training, if there is one."""
        raise NotImplementedError


def keywords_of(model: OffPolicyAlgorithm) -> Mapping[str, Any]:
    """Those with which the model builds a buffer."""
    return model._buffer_keywords() if isinstance(model, OwnsReplay) else model.replay_buffer_kwargs


def plain_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those that can be compared and pickled."""
    return {name: value for name, value in keywords.items() if isinstance(value, (int, float, str, type(None)))}


def returns_of(model: OffPolicyAlgorithm) -> dict[str, Any]:
    """The model's ``gamma``, and its ``n_steps`` unless that is 1, which defers to the buffer."""
    return {"gamma": model.gamma} if model.n_steps == 1 else {"gamma": model.gamma, "n_steps": model.n_steps}


def checked_returns_of(model: OffPolicyAlgorithm) -> dict[str, Any]:
    settings = returns_of(model)
    for name, value in settings.items():
        given = model.replay_buffer_kwargs.get(name)
        if given is not None and given != value:
            raise ValueError(
                f"the model has {name}={value} but replay_buffer_kwargs has {name}={given}: set it on the model alone"
            )
    return settings


def first_options(model: OffPolicyAlgorithm, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the buffer that a model is building. A conflict waits for ``learn()``, so that any file opens."""
    found = returns_of(model)
    depth = 1 if model.env is None else stack_depth(model.env)
    if depth > 1:
        found["frame_stack"] = depth
    return found | {name: value for name, value in given.items() if value is not None or name not in found}


def functions_in(keywords: Mapping[str, Any], blueprint: Blueprint) -> dict[str, Any]:
    """The buffer's keywords that its file cannot hold, though the model's can."""
    names = SCHEDULED if blueprint.goals is None else SCHEDULED + FUNCTIONS
    found = {name: keywords[name] for name in names if callable(keywords.get(name))}
    streams = keywords["streams"] if isinstance(keywords.get("streams"), Mapping) else {}
    rules = {name: (streams.get(name) or {}).get("keep") for name in scored_by_function(blueprint.options.streams)}
    keep = {name: rule for name, rule in rules.items() if callable(rule)}
    return found | {"keep": keep} if keep else found


def equip(model: OffPolicyAlgorithm, buffer: Served) -> None:
    """Give a buffer what only the model has: its functions, its env, its device, and its extras' defaults."""
    store = buffer._store
    if store.is_newly_loaded:
        for name, function in functions_in(model.replay_buffer_kwargs, store.blueprint).items():
            store.assign(name, function)
        store.is_newly_loaded = False
    if store.pickled_device is not None and store.pickled_device != buffer.device.type:
        attributes = BufferAttributes(Pickles(model, buffer, store.pickled_device))
        store.pickled_device = None
        attributes.load_state_dict(attributes.state_dict())
    if store.blueprint.goals is not None and model.env is not None:
        hindsight: Any = buffer
        if hindsight.env is not model.env:
            hindsight.set_env(model.env)
    if store.shifts.shifters:
        store.shifts.note_transposed(keys_transposed_by(model.env))
    if isinstance(model, OwnsReplay):
        model._equip_buffer(store)


def check_has_normalizer(model: OffPolicyAlgorithm) -> None:
    if vars(model).get(WAS_NORMALIZED) and (model.env is None or unwrap_vec_normalize(model.env) is None):
        raise ValueError(LOST_STATISTICS)


def hand_over(model: OffPolicyAlgorithm, buffer: Served) -> None:
    """Give a buffer the model's ``gamma``, ``n_steps`` and, while it is empty, the depth of its env's stack."""
    store = buffer._store
    for name, value in checked_returns_of(model).items():
        store.assign(name, value)
    is_chosen = "frame_stack" in model.replay_buffer_kwargs or store.options.frame_stack != buffer._default_stack()
    if model.env is not None and store.n_transitions == 0 and not is_chosen:
        depth = stack_depth(model.env)
        if depth not in (1, store.options.frame_stack):
            store.restack_if_empty(depth)
