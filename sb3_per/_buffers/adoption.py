"""``load_replay_buffer``: a saved buffer's data goes into the buffer that the model asks for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per._buffers import state
from sb3_per._buffers.attributes import StockAttributes
from sb3_per._buffers.serving import handover
from sb3_per._datasets.actions import are_stored_alike
from sb3_per._datasets.buffers import check_same_spaces
from sb3_per._datasets.loading import load_from
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import ASSIGNABLE
from sb3_per._store.options import OPTION_NAMES, Blueprint, parse_options
from sb3_per._store.routing import StreamSettings
from sb3_per._store.store import Store

_NEED_NO_COPY = (*SCHEDULED, "n_steps", "gamma", "seed")


def asks_for_ours(model: Any) -> bool:
    return isinstance(model.replay_buffer_class, type) and issubclass(model.replay_buffer_class, StockAttributes)


@contextlib.contextmanager
def _keeping_numpys_state() -> Iterator[None]:
    """A new store takes its seed from there, which would change a seeded run."""
    generator = np.random.get_state()
    try:
        yield
    finally:
        np.random.set_state(generator)


def new_buffer(model: Any, other_size: int = 0) -> Any:
    """An empty one, as the model builds it. It has the other size if that differs only by SB3's rounding to rows."""
    is_rounded = 0 < other_size - model.buffer_size // model.n_envs * model.n_envs < model.n_envs
    size = model.buffer_size + model.n_envs if is_rounded else model.buffer_size
    settings = {name: getattr(model, name) for name in ("device", "n_envs", "optimize_memory_usage")}
    spaces = model.observation_space, model.action_space
    keywords = handover.first_options(model, handover.keywords_of(model))
    return model.replay_buffer_class(size, *spaces, **settings, **keywords)


def copy_of_stock_buffer(model: Any, stock: ReplayBuffer) -> Any:
    buffer = new_buffer(model, stock.buffer_size * stock.n_envs)
    buffer._link.meet(model, buffer)
    store: Store = buffer._store
    if store.router.fallback is None:
        raise ValueError("a stock buffer has no streams: unpickle it, and call replay_buffer.add_from(it, stream=...)")
    load_from(stock, store, store.router.names[store.router.fallback], is_restoring=True)
    store.was_loaded = True
    return buffer


def adopt(model: Any, buffer: Any) -> None:
    """Turn a loaded buffer into the model's. It keeps those of its options that the model says nothing about."""
    check_same_spaces(buffer, model)
    if asks_for_ours(model):
        with _keeping_numpys_state():
            _become(model, buffer, new_buffer(model, buffer._store.blueprint.buffer_size))
    elif buffer.n_envs != model.n_envs:
        buffer._attach(state.store_with_n_envs(buffer, model.n_envs), model.device, buffer.optimize_memory_usage)
    buffer._link.meet(model, buffer)
    for name, value in handover.returns_of(model).items():
        buffer._store.assign(name, value)


def _become(model: Any, buffer: Any, template: Any) -> None:
    keywords = handover.keywords_of(model)
    loaded: Store = buffer._store
    asked = _asked_options(template, keywords)
    wanted = _wanted_blueprint(loaded.blueprint, template._store.blueprint, asked, keywords)
    needs_copy = _structure_of(wanted, loaded) != _structure_of(loaded.blueprint, loaded)
    needs_copy |= not are_stored_alike(buffer.action_space, model.action_space)
    if needs_copy:
        store = _copied(model, loaded, wanted)
    else:
        store = loaded if loaded.n_envs == model.n_envs else state.store_with_n_envs(buffer, model.n_envs)
        _assign(store, wanted, keywords)

    attributes = _merged_attributes(buffer, template, keywords)
    store.is_newly_loaded = True
    store.was_loaded = True
    store.pickled_device = loaded.pickled_device
    buffer.__class__ = type(template)
    vars(buffer).pop("sample", None)
    vars(buffer).update(attributes)
    buffer._keywords = handover.plain_keywords(keywords)
    buffer._attach(store, model.device, buffer.optimize_memory_usage)


def _merged_attributes(buffer: Any, template: Any, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """A subclass's attributes are kept, unless its constructor made them for other keywords or another size."""
    fresh = state.added_attributes(template)
    kept = state.added_attributes(buffer)
    asked = handover.plain_keywords(keywords)
    # A buffer that no model of this version has built shows its keywords only in attributes of their names.
    had = handover.plain_keywords(kept) if buffer._keywords is None else buffer._keywords
    is_changed = any(had[name] != asked[name] for name in (had.keys() & asked.keys()) - set(OPTION_NAMES))
    if is_changed or type(buffer).__name__ != type(template).__name__:
        return kept | fresh
    resized = {
        name: value
        for name, value in fresh.items()
        if getattr(value, "shape", ()) != getattr(kept.get(name), "shape", ())
    }
    is_resized = buffer._store.capacities != template._store.capacities
    return fresh | kept | (resized if is_resized else {})


def _asked_options(template: Any, keywords: Mapping[str, Any]) -> set[str]:
    """A subclass's constructor may pass some that are in no keywords."""
    options = template._store.options.keywords()
    usual = parse_options({"prioritization": options["prioritization"]}, 1).keywords()
    return {"prioritization", *(name for name in OPTION_NAMES if name in keywords or options[name] != usual[name])}


def _wanted_blueprint(loaded: Blueprint, own: Blueprint, asked: set[str], keywords: Mapping[str, Any]) -> Blueprint:
    if own.options.prioritization != loaded.options.prioritization:  # each kind has defaults of its own
        asked = asked | {*SCHEDULED, "epsilon"}
    changes = {name: getattr(own.options, name) for name in asked}
    changes["extras"] = loaded.options.extras | own.options.extras
    is_rounding = abs(own.buffer_size - loaded.buffer_size) < own.n_envs + loaded.n_envs
    goals = own.goals
    if goals is not None and goals.copy_info_dict and not (loaded.goals and loaded.goals.copy_info_dict):
        raise ValueError(
            "the model has copy_info_dict=True, but the saved buffer holds no infos for its rewards: build the model "
            "without that option, or go on without this buffer"
        )
    if goals is not None and loaded.goals is not None:
        named = {name: getattr(goals, name) for name in ASSIGNABLE if name in keywords}
        ratio: dict[str, Any] = {"her_ratio": goals.her_ratio} if "n_sampled_goal" in named else {}
        goals = dataclasses.replace(loaded.goals, **named, **ratio)
    return dataclasses.replace(
        own,
        buffer_size=loaded.buffer_size if is_rounding else own.buffer_size,
        handle_timeout_termination=keywords.get("handle_timeout_termination", loaded.handle_timeout_termination),
        options=dataclasses.replace(loaded.options, **changes),
        goals=goals,
    )


def _structure_of(blueprint: Blueprint, loaded: Store) -> dict[str, Any]:
    """What a store cannot change once it is built."""
    options = {name: value for name, value in vars(blueprint.options).items() if name not in _NEED_NO_COPY}
    options["streams"] = _comparable(blueprint.options.streams, has_shares=not loaded.blueprint.has_assigned_shares)
    return options | {"size": blueprint.buffer_size, "has_goals": blueprint.goals is not None}


def _comparable(streams: StreamSettings, has_shares: bool) -> StreamSettings:
    """Functions count as alike. Shares that were assigned have replaced those of the keywords."""
    comparable = {}
    for name, settings in streams.items():
        keep = settings.get("keep", "")
        share = settings.get("share") if has_shares else None
        comparable[name] = settings | {"keep": keep if isinstance(keep, str) else "function", "share": share}
    return comparable


def _assign(store: Store, wanted: Blueprint, keywords: Mapping[str, Any]) -> None:
    """A schedule that stays the same keeps its progress. The model's functions come when it meets the buffer."""
    for name in SCHEDULED:
        setting = getattr(wanted.options, name).setting
        if not callable(setting) and setting != getattr(store.options, name).setting:
            store.assign(name, setting)
    store.assign("n_steps", wanted.options.n_steps)
    store.blueprint.handle_timeout_termination = wanted.handle_timeout_termination
    for name in keywords.keys() & set(ASSIGNABLE):
        store.assign(name, keywords[name])


def _copied(model: Any, loaded: Store, wanted: Blueprint) -> Store:
    store = Store(wanted)
    store.random.bit_generator.state = loaded.random.bit_generator.state
    for name in SCHEDULED:
        schedule = getattr(store.options, name)
        if schedule.setting == getattr(loaded.options, name).setting:
            schedule.calls = getattr(loaded.options, name).calls
    store.set_progress(loaded.progress_remaining)
    if isinstance(model, handover.OwnsReplay):
        model._equip_buffer(store)
    # Streams go by their names. One without a name in the model's buffer is taken for played steps.
    is_unnamed = len(loaded.router.takers) == 1 and loaded.router.takers[0] not in store.router.takers
    fallback = store.router.fallback if is_unnamed and len(store.router.takers) > 1 else None
    try:
        load_from(loaded, store, None if fallback is None else store.router.names[fallback], is_restoring=True)
    except ValueError as error:
        raise ValueError(f"the saved data does not go into the buffer that this model asks for: {error}") from error
    if loaded.blueprint.has_assigned_shares and loaded.router.names == store.router.names:
        store.assign_shares(loaded.shares)
    return store
