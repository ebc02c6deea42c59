"""Puts a saved buffer's data into the buffer that a model asks for, as ``load_replay_buffer`` does.

The *template* is an empty buffer as the model builds it. The loaded buffer takes on the template's class, and those of
its options that the model asks for. Its store is kept if it can take those options, and is otherwise copied.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers import state
from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._buffers.serving import handover
from sb3_per._datasets.actions import are_stored_alike
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._datasets.loading import load_from
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import ASSIGNABLE, Goals
from sb3_per._store.options import OPTION_NAMES, Blueprint, parse_options
from sb3_per._store.routing import StreamSettings
from sb3_per._store.store import Store

_OPTIONS_THAT_NEED_NO_COPY = (*SCHEDULED, "n_steps", "gamma", "seed")


def asks_for_ours(model: OffPolicyAlgorithm) -> bool:
    """Return whether the model's ``replay_buffer_class`` is one of ours."""
    cls = model.replay_buffer_class
    return isinstance(cls, type) and issubclass(cls, SumTreeReplayBuffer)


def new_buffer(model: OffPolicyAlgorithm, saved_size: int = 0) -> SumTreeReplayBuffer:
    """Return an empty buffer, as the model builds it.

    :param saved_size: that of a buffer to be loaded. If it is larger by less than a row, the new one gets a row more.
    """
    size = model.buffer_size
    size_in_whole_rows = size // model.n_envs * model.n_envs
    if size_in_whole_rows < saved_size < size_in_whole_rows + model.n_envs:
        size += model.n_envs
    cls = cast(type[SumTreeReplayBuffer], model.replay_buffer_class)
    return cls(
        size,
        model.observation_space,
        model.action_space,
        device=model.device,
        n_envs=model.n_envs,
        optimize_memory_usage=model.optimize_memory_usage,
        **handover.first_options(model, handover.keywords_of(model)),
    )


def copy_of_stock_buffer(model: OffPolicyAlgorithm, stock: ReplayBuffer) -> SumTreeReplayBuffer:
    """Return a buffer as the model builds it, with the transitions of one of SB3's."""
    buffer = new_buffer(model, saved_size=stock.buffer_size * stock.n_envs)
    buffer._link.meet(model, buffer)
    store = buffer._store
    if store.router.fallback is None:
        raise ValueError("a stock buffer has no streams: unpickle it, and call replay_buffer.add_from(it, stream=...)")
    load_from(stock, store, store.router.names[store.router.fallback], is_restoring=True)
    store.was_loaded = True
    return buffer


def adopt(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer) -> None:
    """Turn a loaded buffer into the model's. The buffer keeps those options that the model says nothing about."""
    check_same_spaces(buffer, model)
    if asks_for_ours(model):
        with _keeping_numpys_state():
            template = new_buffer(model, saved_size=buffer._store.blueprint.buffer_size)
            _become(model, buffer, template)
    elif buffer.n_envs != model.n_envs:
        buffer._attach(state.store_with_n_envs(buffer, model.n_envs), model.device, buffer.optimize_memory_usage)
    buffer._link.meet(model, buffer)
    for name, value in handover.returns_of(model).items():
        buffer._store.assign(name, value)


@contextlib.contextmanager
def _keeping_numpys_state() -> Iterator[None]:
    """Undo draws from NumPy's global generator. A new store takes its seed there, which would change a seeded run."""
    generator = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(generator)


def _become(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer, template: SumTreeReplayBuffer) -> None:
    """Give a loaded buffer the template's class, and a store with the options that the model asks for."""
    keywords = handover.keywords_of(model)
    loaded = buffer._store
    wanted = _wanted_blueprint(loaded.blueprint, template._store.blueprint, keywords)
    has_same_structure = _structure_of(wanted, loaded) == _structure_of(loaded.blueprint, loaded)
    has_same_actions = are_stored_alike(buffer.action_space, model.action_space)
    if has_same_structure and has_same_actions:
        store = loaded if loaded.n_envs == model.n_envs else state.store_with_n_envs(buffer, model.n_envs)
        _assign_options(store, wanted, keywords)
    else:
        store = _copied(model, loaded, wanted)
    store.is_newly_loaded = True
    store.was_loaded = True
    store.pickled_device = loaded.pickled_device

    attributes = _merged_attributes(buffer, template, keywords)
    buffer.__class__ = type(template)
    vars(buffer).update(attributes)
    buffer._keywords = handover.plain_keywords(keywords)
    buffer._attach(store, model.device, buffer.optimize_memory_usage)


# A subclass's own attributes


def _merged_attributes(
    buffer: SumTreeReplayBuffer, template: SumTreeReplayBuffer, keywords: Mapping[str, object]
) -> dict[str, object]:
    """Return a subclass's attributes. Saved ones win, unless they were made for other keywords or another size."""
    fresh = state.added_attributes(template)
    saved = state.added_attributes(buffer)
    if _has_other_keywords(buffer, keywords) or type(buffer).__name__ != type(template).__name__:
        return saved | fresh

    merged = fresh | saved
    if buffer._store.capacities != template._store.capacities:
        for name, value in fresh.items():
            if getattr(value, "shape", ()) != getattr(saved.get(name), "shape", ()):
                merged[name] = value
    return merged


def _has_other_keywords(buffer: SumTreeReplayBuffer, keywords: Mapping[str, object]) -> bool:
    """Return whether a keyword of the subclass's own differs from the one that the loaded buffer was built with."""
    saved = buffer._keywords
    if saved is None:
        # A buffer from an earlier release, or one built by hand, shows its keywords only in attributes of their names.
        saved = handover.plain_keywords(state.added_attributes(buffer))
    asked = handover.plain_keywords(keywords)
    return any(saved[name] != asked[name] for name in asked if name in saved and name not in OPTION_NAMES)


# The store that the model wants


def _wanted_blueprint(loaded: Blueprint, template: Blueprint, keywords: Mapping[str, Any]) -> Blueprint:
    """Return the loaded blueprint, changed wherever the model asks for something."""
    asked = _asked_options(template, keywords)
    if template.options.prioritization != loaded.options.prioritization:  # each kind has defaults of its own
        asked |= {*SCHEDULED, "epsilon"}
    changes = {name: getattr(template.options, name) for name in asked}
    changes["extras"] = loaded.options.extras | template.options.extras
    differs_only_by_rounding = abs(template.buffer_size - loaded.buffer_size) < template.n_envs + loaded.n_envs
    return dataclasses.replace(
        template,
        buffer_size=loaded.buffer_size if differs_only_by_rounding else template.buffer_size,
        handle_timeout_termination=keywords.get("handle_timeout_termination", loaded.handle_timeout_termination),
        options=dataclasses.replace(loaded.options, **changes),
        goals=_wanted_goals(loaded.goals, template.goals, keywords),
    )


def _asked_options(template: Blueprint, keywords: Mapping[str, object]) -> set[str]:
    """Return the options that the model asks for: by a keyword, or through the constructor of its buffer's class."""
    options = template.options.keywords()
    defaults = parse_options({"prioritization": options["prioritization"]}, n_envs=1).keywords()
    asked = {name for name in OPTION_NAMES if name in keywords or options[name] != defaults[name]}
    return asked | {"prioritization"}


def _wanted_goals(loaded: Goals | None, template: Goals | None, keywords: Mapping[str, object]) -> Goals | None:
    """Return the loaded settings of hindsight, changed wherever the model's keywords name one."""
    if template is None:
        return None
    has_infos = loaded is not None and loaded.copy_info_dict
    if template.copy_info_dict and not has_infos:
        raise ValueError(
            "the model has copy_info_dict=True, but the saved buffer holds no infos for its rewards: build the model "
            "without that option, or go on without this buffer"
        )
    if loaded is None:
        return template
    changes = {name: getattr(template, name) for name in ASSIGNABLE if name in keywords}
    if "n_sampled_goal" in changes:
        changes["her_ratio"] = template.her_ratio
    return dataclasses.replace(loaded, **changes)


def _structure_of(blueprint: Blueprint, loaded: Store) -> dict[str, object]:
    """Return the parts of a blueprint that a store cannot change once it is built."""
    options = vars(blueprint.options).items()
    structure = {name: value for name, value in options if name not in _OPTIONS_THAT_NEED_NO_COPY}
    # Shares that were assigned have replaced those of the keywords.
    structure["streams"] = _comparable(blueprint.options.streams, has_shares=not loaded.blueprint.has_assigned_shares)
    structure["size"] = blueprint.buffer_size
    structure["has_goals"] = blueprint.goals is not None
    return structure


def _comparable(streams: StreamSettings, has_shares: bool) -> dict[str, object]:
    """Return the streams' settings in a form in which all functions are equal, and shares may be left out."""
    comparable: dict[str, object] = {}
    for name, settings in streams.items():
        keep = settings.get("keep", "")
        if not isinstance(keep, str):
            keep = "function"
        share = settings.get("share") if has_shares else None
        comparable[name] = {**settings, "keep": keep, "share": share}
    return comparable


# The two ways to get that store


def _assign_options(store: Store, wanted: Blueprint, keywords: Mapping[str, object]) -> None:
    """Change a loaded store's options in place. The model's functions come later, when it meets the buffer."""
    for name in SCHEDULED:
        setting = getattr(wanted.options, name).setting
        is_unchanged = setting == getattr(store.options, name).setting  # the schedule then keeps its progress
        if not (is_unchanged or callable(setting)):
            store.assign(name, setting)
    store.assign("n_steps", wanted.options.n_steps)
    store.blueprint.handle_timeout_termination = wanted.handle_timeout_termination
    for name in ASSIGNABLE:
        if name in keywords:
            store.assign(name, keywords[name])


def _copied(model: OffPolicyAlgorithm, loaded: Store, wanted: Blueprint) -> Store:
    """Return a new store with the loaded one's transitions, priorities, generator and progress."""
    store = Store(wanted)
    store.random.bit_generator.state = loaded.random.bit_generator.state
    for name in SCHEDULED:
        schedule = getattr(store.options, name)
        loaded_schedule = getattr(loaded.options, name)
        if schedule.setting == loaded_schedule.setting:
            schedule.calls = loaded_schedule.calls
    store.set_progress(loaded.progress_remaining)
    if isinstance(model, handover.OwnsReplay):
        model._equip_buffer(store)
    try:
        load_from(loaded, store, _stream_for_all(loaded, store), is_restoring=True)
    except ValueError as error:
        raise ValueError(f"the saved data does not go into the buffer that this model asks for: {error}") from error
    if loaded.blueprint.has_assigned_shares and loaded.router.names == store.router.names:
        store.assign_shares(loaded.shares)
    return store


def _stream_for_all(loaded: Store, store: Store) -> str | None:
    """Return the stream that takes all the loaded steps, or ``None`` if streams go by their names.

    A single loaded stream whose name the new store lacks is taken for played steps.
    """
    router = store.router
    is_unknown = len(loaded.router.takers) == 1 and loaded.router.takers[0] not in router.takers
    if is_unknown and len(router.takers) > 1 and router.fallback is not None:
        return router.names[router.fallback]
    return None
