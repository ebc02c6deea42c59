"""What a model's buffer gets from it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import unwrap_vec_normalize
from stable_baselines3.her import HerReplayBuffer

from sb3_per._buffers.pickles import BufferAttributes, Pickles
from sb3_per._buffers.serving.served import Served
from sb3_per._buffers.stacking import keys_transposed_by, stack_depth
from sb3_per._datasets.numbering import check_same_labels
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import FUNCTIONS
from sb3_per._store.keeping import scored_by_function
from sb3_per._store.labels import labels_of
from sb3_per._store.options import Blueprint
from sb3_per._store.store import Store

# A model's attribute, so that its file keeps it: whether it has learned from stored steps under a VecNormalize.
WAS_NORMALIZED = "_sb3_per_was_normalized"
LOST_STATISTICS = (
    "this model has learned under a VecNormalize, and its env has none with those statistics, so it would see values "
    "on another scale. Keep them with model.get_vec_normalize_env().save(path), and give the model "
    "VecNormalize.load(path, env)"
)


class OwnsReplay:
    """The base of our own algorithms. They ask more of a buffer than stock ones do, and log its figures."""

    def _buffer_keywords(self) -> dict[str, Any]:
        """Return the user's ``replay_buffer_kwargs``, with those that follow from the model's options."""
        raise NotImplementedError

    def _equip_buffer(self, store: Store) -> None:
        """Declare what a file cannot hold, such as the defaults of the extras that the model stores."""
        raise NotImplementedError

    def _check_loaded_buffer(self, buffer: object) -> None:
        """Refuse a loaded buffer whose data the model could misread."""

    def _store_stopped_step(self) -> None:
        """Store the step at which a callback has stopped training, if there is one."""
        raise NotImplementedError


# What a model says about its buffer


def keywords_of(model: OffPolicyAlgorithm) -> Mapping[str, Any]:
    """Return the keywords with which the model builds a buffer."""
    if isinstance(model, OwnsReplay):
        return model._buffer_keywords()
    return model.replay_buffer_kwargs


def plain_keywords(keywords: Mapping[str, object]) -> dict[str, object]:
    """Return those keywords that can surely be compared and pickled: numbers, text and ``None``."""
    return {name: value for name, value in keywords.items() if value is None or isinstance(value, (int, float, str))}


def returns_of(model: OffPolicyAlgorithm) -> dict[str, Any]:
    """Return the model's ``gamma``, and its ``n_steps`` unless that is 1, which leaves the choice to the buffer."""
    if model.n_steps == 1:
        return {"gamma": model.gamma}
    return {"gamma": model.gamma, "n_steps": model.n_steps}


def checked_returns_of(model: OffPolicyAlgorithm) -> dict[str, Any]:
    """Return ``returns_of(model)``, or raise if ``replay_buffer_kwargs`` says otherwise."""
    settings = returns_of(model)
    for name, value in settings.items():
        given = model.replay_buffer_kwargs.get(name)
        if given is not None and given != value:
            raise ValueError(
                f"the model has {name}={value} but replay_buffer_kwargs has {name}={given}: set it on the model alone"
            )
    return settings


def first_options(model: OffPolicyAlgorithm, given: Mapping[str, object]) -> dict[str, Any]:
    """Return the options of the buffer that a model is building: the given ones, completed from the model.

    A conflict between the two is refused only by ``learn()``, so that any saved model opens.
    """
    options = returns_of(model)
    if model.env is not None:
        depth = stack_depth(model.env)
        if depth > 1:
            options["frame_stack"] = depth
    for name, value in given.items():
        if value is not None or name not in options:
            options[name] = value
    return options


def functions_in(keywords: Mapping[str, Any], blueprint: Blueprint) -> dict[str, Any]:
    """Return the functions among a buffer's keywords, as ``load`` takes them. Only the model's file can hold those."""
    names = SCHEDULED if blueprint.goals is None else SCHEDULED + FUNCTIONS
    functions = {name: keywords[name] for name in names if callable(keywords.get(name))}

    scores = {}
    streams = keywords.get("streams")
    if isinstance(streams, Mapping):
        for name in scored_by_function(blueprint.options.streams):
            settings = streams.get(name) or {}
            if callable(settings.get("keep")):
                scores[name] = settings["keep"]
    if scores:
        functions["keep"] = scores
    return functions


# Giving that to the buffer


def equip(model: OffPolicyAlgorithm, buffer: Served) -> None:
    """Give a buffer what only the model has: its functions, its device, its env, and its extras' defaults."""
    store = buffer._store
    _share_labels(model, buffer)
    if store.is_newly_loaded:
        for name, function in functions_in(model.replay_buffer_kwargs, store.blueprint).items():
            store.assign(name, function)
        store.is_newly_loaded = False
    if store.pickled_device is not None and store.pickled_device != buffer.device.type:
        # Pickling a subclass's attributes and reading them back moves their tensors, however deep those lie.
        attributes = BufferAttributes(Pickles(model, buffer, store.pickled_device))
        store.pickled_device = None
        attributes.load_state_dict(attributes.state_dict())
    if store.blueprint.goals is not None and model.env is not None:
        hindsight = cast(HerReplayBuffer, buffer)
        if hindsight.env is not model.env:
            hindsight.set_env(model.env)
    if store.shifts.shifters:
        store.shifts.note_transposed(keys_transposed_by(model.env))
    if isinstance(model, OwnsReplay):
        model._equip_buffer(store)


def _share_labels(model: OffPolicyAlgorithm, buffer: Served) -> None:
    """Refuse a buffer whose actions have other labels than the model's. One that has none gets the model's."""
    check_same_labels(buffer.action_space, model.action_space)
    if labels_of(model.action_space) is not None and buffer.action_space == model.action_space:
        buffer.action_space = model.action_space
        buffer._store.blueprint.action_space = model.action_space


def hand_over(model: OffPolicyAlgorithm, buffer: Served) -> None:
    """Give a buffer the model's ``gamma`` and ``n_steps``, and while it is empty the depth of the env's stack."""
    store = buffer._store
    for name, value in checked_returns_of(model).items():
        store.assign(name, value)
    is_chosen = "frame_stack" in model.replay_buffer_kwargs or store.options.frame_stack != buffer._default_stack()
    if model.env is not None and store.n_transitions == 0 and not is_chosen:
        depth = stack_depth(model.env)
        if depth not in (1, store.options.frame_stack):
            store.restack_if_empty(depth)


def check_has_statistics(model: BaseAlgorithm) -> None:
    """Refuse a model that has learned from stored steps under a ``VecNormalize``, if its env lacks those statistics.

    That happens after loading: a stock model's file does not hold them, and neither did ours before version 0.3.0.
    """
    if not vars(model).get(WAS_NORMALIZED):
        return
    normalizer = None if model.env is None else unwrap_vec_normalize(model.env)
    # A stock model reaches the buffer only after its first step, which a new normalizer has then seen.
    n_just_played = min(model.num_timesteps - model._num_timesteps_at_start, model.n_envs)
    if normalizer is None or normalizer.ret_rms.count < 1 + max(n_just_played, 0):
        raise ValueError(LOST_STATISTICS)
