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

_Default = Callable[[Any, int], np.ndarray]  # gives a field's rows for some steps, from those steps and their count


class ModelsBuffer:
    """The attribute ``replay_buffer``. It equips whichever buffer is assigned to take the model's data at once."""

    if TYPE_CHECKING:  # without a __get__, reading the attribute is as quick as reading any other

        def __get__(self, model: object, owner: type | None = None) -> SumTreeReplayBuffer: ...

    def __set__(self, model: Any, buffer: ReplayBuffer | None) -> None:
        vars(model)["replay_buffer"] = buffer
        if isinstance(buffer, SumTreeReplayBuffer):
            equip(model, store_of(buffer))


class _Extra(NamedTuple):
    """A field that a model stores with each step."""

    space: spaces.Space
    default: _Default  # for steps that come without the field
    needed_by: str = ""  # the option that cannot do without the field, if any


def _extras(model: Any) -> dict[str, _Extra]:
    extras = {}
    if model.action_masking:
        form = masks.MaskFormat.of(model)
        space = spaces.MultiBinary(form.n_actions)
        extras[masks.NEXT] = _Extra(space, form.of_stored_steps, needed_by="action_masking=True")
        extras[masks.CURRENT] = _Extra(space, form.unknown)
    if model._is_recurrent:
        states = hidden_states.space_for(model._lstm_hidden_size)
        extras[hidden_states.STATE] = _Extra(states, _filled_with(0, states), needed_by="an LSTM")
    return extras


def _filled_with(value: int, space: spaces.Space) -> _Default:
    shape = space.shape or ()
    return lambda _, count: np.full((count, *shape), value, space.dtype)


def _has(store: Store, name: str, extra: _Extra) -> bool:
    return name in store.extras and store.extras[name].shape == extra.space.shape


def chosen_class(given: type[ReplayBuffer] | str | None) -> type[ReplayBuffer]:
    """Give the class that a model's ``replay_buffer_class`` stands for."""
    if isinstance(given, str):
        return get_buffer_class(given)
    return given or PrioritizedReplayBuffer


def keywords(model: Any, proportional_defaults: dict[str, float]) -> dict[str, Any]:
    """Give the user's keywords for the buffer, with those that follow from the model's options and its env."""
    found = {**model.replay_buffer_kwargs, **handover.checked_returns_of(model)}
    prioritization = found.get("prioritization", "proportional")
    if prioritization == "proportional":
        found = proportional_defaults | found
    if model.priority_signal == "reducible" and prioritization != "lap":
        found.setdefault("epsilon", _REDUCIBLE_EPSILON)
    if model._stack_depth > 1:
        found.setdefault("frame_stack", model._stack_depth)
    needs_all = model._needs_current_masks()
    own_extras = {name: extra.space for name, extra in _extras(model).items() if extra.needed_by or needs_all}
    if own_extras:
        found["extras"] = {**own_extras, **(found.get("extras") or {})}
    if hasattr(model, "_sb3_per_format") and isinstance(found.get("streams"), dict):
        found["streams"] = {name: _for_envs(stream, model.n_envs) for name, stream in found["streams"].items()}
    return found


def _for_envs(stream: dict[str, Any] | None, n_envs: int) -> dict[str, Any] | None:
    """Drop from a stream's settings the envs that a model lacks. One is often loaded with one env, just to play."""
    if not stream or stream.get("envs") is None:
        return stream
    return {**stream, "envs": [env for env in stream["envs"] if env < n_envs]}


def equip(model: Any, store: Store) -> None:
    """Give the store defaults for the steps that come without the model's extras, or without another model's."""
    for name, extra in _extras(model).items():
        if _has(store, name, extra):
            store.default_extra(name, extra.default)
    states = store.options.extras.get(hidden_states.STATE)
    if states is not None and not model._is_recurrent:  # the buffer was a recurrent model's
        store.default_extra(hidden_states.STATE, _filled_with(0, states))
    for name in (masks.NEXT, masks.CURRENT):
        is_left_over = not model.action_masking and name not in (model.replay_buffer_kwargs.get("extras") or {})
        if name in store.extras and is_left_over:  # the buffer was a masked model's
            store.default_extra(name, _filled_with(1, store.options.extras[name]))


def prepare(model: Any, buffer: Any) -> None:
    """Equip a buffer for a model's steps, or raise if it cannot serve the model."""
    store = store_of(buffer) if isinstance(buffer, SumTreeReplayBuffer) else None
    for name, extra in _extras(model).items():
        if extra.needed_by and (store is None or not _has(store, name, extra)):
            raise TypeError(
                f"{extra.needed_by} needs one of sb3-per's buffers with the extra {name!r}, of shape "
                f"{extra.space.shape}: let the model build its own, and copy other data in with add_from()"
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
