"""How a model of ours chooses its buffer, and what it asks of one."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.presets import PrioritizedReplayBuffer
from sb3_per._buffers.serving import handover
from sb3_per._envs import masks
from sb3_per._networks import hidden_states
from sb3_per._registry import get_buffer_class
from sb3_per._store.store import Store

_REDUCIBLE_EPSILON = 0.01


class ModelsBuffer:
    """The attribute ``replay_buffer``. Whichever buffer is assigned can take the model's data at once."""

    if TYPE_CHECKING:  # without a __get__, reading the attribute is as quick as reading any other

        def __get__(self, model: object, owner: type | None = None) -> SumTreeReplayBuffer: ...

    def __set__(self, model: Any, buffer: ReplayBuffer | None) -> None:
        vars(model)["replay_buffer"] = buffer
        if isinstance(buffer, SumTreeReplayBuffer):
            equip(model, store_of(buffer))


class _Extra(NamedTuple):
    """One that a model stores with each step."""

    space: spaces.Space
    default: Callable[[Any, int], np.ndarray]  # for steps that come without it
    reason: str = ""  # the option that cannot do without it, if any


def _extras(model: Any) -> dict[str, _Extra]:
    found = {}
    if model.action_masking:
        form = masks.MaskFormat.of(model)
        space = spaces.MultiBinary(form.n_actions)
        found[masks.NEXT] = _Extra(space, form.of_stored_steps, "action_masking=True")
        found[masks.CURRENT] = _Extra(space, form.unknown)
    if model._is_recurrent:
        states = hidden_states.space_for(model._lstm_hidden_size)
        found[hidden_states.STATE] = _Extra(states, _zeros_of(states), "an LSTM")
    return found


def _zeros_of(space: Any) -> Callable[[Any, int], np.ndarray]:
    return lambda _, count: np.zeros((count, *space.shape), space.dtype)


def _ones_of(space: Any) -> Callable[[Any, int], np.ndarray]:
    return lambda _, count: np.ones((count, *space.shape), space.dtype)


def _has(store: Store, name: str, extra: _Extra) -> bool:
    return name in store.extras and store.extras[name].shape == extra.space.shape


def chosen_class(given: Any) -> type[ReplayBuffer]:
    return get_buffer_class(given) if isinstance(given, str) else given or PrioritizedReplayBuffer


def keywords(model: Any, proportional_defaults: dict[str, float]) -> dict[str, Any]:
    """The user's keywords for the buffer, with those that follow from the model's options and its env."""
    found = {**model.replay_buffer_kwargs, **handover.checked_returns_of(model)}
    prioritization = found.get("prioritization", "proportional")
    if prioritization == "proportional":
        found = proportional_defaults | found
    if model.priority_signal == "reducible" and prioritization != "lap":
        found.setdefault("epsilon", _REDUCIBLE_EPSILON)
    if model._stack_depth > 1:
        found.setdefault("frame_stack", model._stack_depth)
    if own := {name: one.space for name, one in _extras(model).items() if one.reason or model._needs_current_masks()}:
        found["extras"] = {**own, **(found.get("extras") or {})}
    if hasattr(model, "_sb3_per_format") and isinstance(found.get("streams"), dict):
        # A model is often loaded with one env, just to play.
        found["streams"] = {
            name: {**settings, "envs": [env for env in settings["envs"] if env < model.n_envs]}
            if settings and settings.get("envs") is not None
            else settings
            for name, settings in found["streams"].items()
        }
    return found


def equip(model: Any, store: Store) -> None:
    """Steps that come without the model's extras get their defaults."""
    for name, extra in _extras(model).items():
        if _has(store, name, extra):
            store.default_extra(name, extra.default)
    states = store.options.extras.get(hidden_states.STATE)
    if states is not None and not model._is_recurrent:  # the buffer was a recurrent model's
        store.default_extra(hidden_states.STATE, _zeros_of(states))
    for name in (masks.NEXT, masks.CURRENT):
        is_left_over = not model.action_masking and name not in (model.replay_buffer_kwargs.get("extras") or {})
        if name in store.extras and is_left_over:  # the buffer was a masked model's
            store.default_extra(name, _ones_of(store.options.extras[name]))


def prepare(model: Any, buffer: Any) -> None:
    """Raises if the buffer cannot serve the model."""
    store = store_of(buffer) if isinstance(buffer, SumTreeReplayBuffer) else None
    for name, extra in _extras(model).items():
        if extra.reason and (store is None or not _has(store, name, extra)):
            raise TypeError(
                f"{extra.reason} needs one of sb3-per's buffers with the extra {name!r}, of shape {extra.space.shape}: "
                "let the model build its own, and copy other data in with add_from()"
            )
    if store is None:
        return
    equip(model, store)
    if model._is_recurrent and store.blueprint.goals is not None:
        raise ValueError(
            "an LSTM policy does not go with hindsight replay, since its stored states have seen the old goals: "
            "use a policy without an LSTM, with stacked frames if it needs a past"
        )
    if model._is_recurrent and type(buffer).sample_sequences is not SumTreeReplayBuffer.sample_sequences:
        raise TypeError(
            f"an LSTM policy reads its own sequences, so {type(buffer).__name__}'s override of sample_sequences() "
            "would not be called. Override sample(): the sequences are read around the steps that it chooses"
        )
    if model.augment_images and store.options.random_shift:
        raise ValueError(
            "augment_images=True already shifts images, and the buffer's random_shift would again: use one"
        )
