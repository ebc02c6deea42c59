"""What a model tells its buffer. Our algorithms and the callback share it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack

from sb3_per._buffers.buffer import SumTreeReplayBuffer, options_of, store_of
from sb3_per._buffers.hindsight import HindsightReplayBuffer
from sb3_per._store.exponents import SCHEDULED
from sb3_per._store.goals import FUNCTIONS, Goals
from sb3_per._store.keeping import scored_by_function
from sb3_per._store.layout import can_be_stack, subspaces
from sb3_per._store.options import OPTION_NAMES, Blueprint
from sb3_per._training.feeds import OwnAlgorithm
from sb3_per._training.pickles import BufferAttributes, Pickles
from sb3_per._training.stock.resets import has_reset_its_env
from sb3_per._util.warn import warn


def our_buffer(model: object, caller: str) -> SumTreeReplayBuffer:
    if not isinstance(buffer := getattr(model, "replay_buffer", None), SumTreeReplayBuffer):
        raise TypeError(
            f"{caller} needs an off-policy model with one of sb3-per's buffers, such as "
            f"replay_buffer_class=sb3_per.SumTreeReplayBuffer; this one has {type(buffer).__name__}"
        )
    return buffer


def return_settings(model: OffPolicyAlgorithm) -> dict[str, Any]:
    """The model's ``gamma``, and its ``n_steps`` unless that is 1, which defers to the buffer."""
    settings = {"gamma": model.gamma, **({} if model.n_steps == 1 else {"n_steps": model.n_steps})}
    for name, value in settings.items():
        given = model.replay_buffer_kwargs.get(name)
        if given is not None and given != value:
            raise ValueError(
                f"the model has {name}={value} but replay_buffer_kwargs has {name}={given}: set it on the model alone"
            )
    return settings


def functions_in(keywords: Mapping[str, Any], blueprint: Blueprint) -> dict[str, Any]:
    """The buffer's keywords that its file cannot hold, though the model's can."""
    names = SCHEDULED if blueprint.goals is None else SCHEDULED + FUNCTIONS
    streams = keywords["streams"] if isinstance(keywords.get("streams"), Mapping) else {}
    rules = {name: (streams.get(name) or {}).get("keep") for name in scored_by_function(blueprint.options.streams)}
    keep = {name: rule for name, rule in rules.items() if callable(rule)}
    return {name: keywords[name] for name in names if callable(keywords.get(name))} | ({"keep": keep} if keep else {})


def hand_over(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer, keywords: Mapping[str, Any]) -> None:
    """Make ``buffer`` serve ``model``, which would build a buffer of its own with ``keywords``."""
    settings, store = return_settings(model), store_of(buffer)
    if store.is_newly_loaded:
        settings |= functions_in(keywords, store.blueprint)
        store.assign("keep", settings.pop("keep", {}))
        store.is_newly_loaded = False
        _warn_about_differences(
            model, buffer, keywords, ignored={*settings, "seed", *{"frame_stack"} - keywords.keys()}
        )
    if store.pickled_device is not None and store.pickled_device != buffer.device.type:
        attributes, store.pickled_device = BufferAttributes(Pickles(model, buffer, store.pickled_device)), None
        attributes.load_state_dict(attributes.state_dict())
    for name, value in settings.items():
        setattr(buffer, name, value)
    give_env(model, buffer)


def hand_over_for_stock(model: Any) -> None:
    """SB3 gives a custom buffer neither ``gamma`` nor ``n_steps``. Our algorithms do that themselves."""
    if isinstance(model.replay_buffer, SumTreeReplayBuffer) and not isinstance(model, OwnAlgorithm):
        hand_over(model, model.replay_buffer, model.replay_buffer_kwargs)


def give_env(model: OffPolicyAlgorithm, buffer: object) -> None:
    if isinstance(buffer, HindsightReplayBuffer) and model.env is not None and buffer.env is not model.env:
        buffer.set_env(model.env)


def _kind_of(cls: type) -> tuple[bool, list[str]]:
    """Our own classes differ only in their options, but for hindsight. A class that was unpickled may be a twin."""
    users = [one for one in cls.__mro__ if issubclass(one, SumTreeReplayBuffer) and one.__module__ != "sb3_per"]
    return issubclass(cls, HindsightReplayBuffer), [one.__name__ for one in users]


def _warn_about_differences(
    model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer, keywords: Mapping[str, Any], ignored: set[str]
) -> None:
    cls = model.replay_buffer_class
    if cls is None or not issubclass(cls, SumTreeReplayBuffer):
        return
    if _kind_of(cls) != _kind_of(type(buffer)):
        warn(
            f"The loaded replay buffer stays a {type(buffer).__name__}, though the model has {cls.__name__}. "
            "To use that instead, copy the data into a new buffer with add_from()."
        )
        return
    timeouts = keywords.get("handle_timeout_termination", True)
    wanted = {name: value for name, value in keywords.items() if name in OPTION_NAMES}  # the rest are a subclass's
    wanted = {**options_of(cls, wanted, buffer.n_envs).keywords(), "handle_timeout_termination": timeouts}
    kept = {**store_of(buffer).options.keywords(), "handle_timeout_termination": buffer.handle_timeout_termination}
    if abs(model.buffer_size - store_of(buffer).blueprint.buffer_size) > max(
        model.n_envs, model.buffer_size // 100
    ):  # not rounding
        wanted["buffer_size"], kept["buffer_size"] = model.buffer_size, store_of(buffer).blueprint.buffer_size
    if store_of(buffer).blueprint.has_assigned_shares:  # no keyword was meant to match those
        for options in (wanted, kept):
            options["streams"] = {name: {**one, "share": None} for name, one in options["streams"].items()}
    if (goals := store_of(buffer).blueprint.goals) is not None:
        planned = Goals(keywords.get("copy_info_dict", False))
        for name in keywords.keys() & {"n_sampled_goal", "goal_selection_strategy", *FUNCTIONS}:
            planned.assign(name, keywords[name])
        wanted |= {name: value for name, value in vars(planned).items() if name != "her_ratio"}
        kept |= vars(goals)
    for name in keywords.keys() & vars(buffer).keys() - wanted.keys() - set(OPTION_NAMES):  # a subclass's own
        if all(isinstance(one, (int, float, str)) for one in (keywords[name], vars(buffer)[name])):
            wanted[name], kept[name] = keywords[name], vars(buffer)[name]
    differences = [
        f"{name}={kept[name]!r:.80} (the model has {wanted[name]!r:.80})"
        for name in wanted
        if name not in ignored and kept[name] != wanted[name]
    ]
    if differences:
        warn(
            f"The loaded replay buffer keeps its own options: {', '.join(differences)}. "
            "To use the model's instead, copy the data into a new buffer with add_from()."
        )


def start_learning(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer) -> None:
    """Call once ``learn()`` has set itself up."""
    if has_reset_its_env(model):
        buffer.end_episodes()
    if buffer.n_transitions == 0 and model.num_timesteps > model.learning_starts:
        warn(
            f"Training resumes at step {model.num_timesteps:,}, past learning_starts, with an empty replay buffer, so "
            "it will overfit the first few steps. Call load_replay_buffer() first, or use load_checkpoint()."
        )


def tell_stack_depth(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer) -> None:
    """For a stock model, which has built its buffer without it."""
    store, depth = store_of(buffer), stack_depth(cast(VecEnv, model.env))
    is_default = store.options.frame_stack == options_of(type(buffer), {}, 1).frame_stack
    if depth > 1 and is_default and "frame_stack" not in model.replay_buffer_kwargs:
        store.restack_if_empty(depth)


def layers_of(env: VecEnv) -> list[VecEnv]:
    """From the outermost inwards. A third party's wrapper may hold something that is no VecEnv."""
    return [env, *layers_of(env.venv)] if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VecEnv) else [env]


def stack_depth(env: VecEnv) -> int:
    """How many frames the env's wrappers stack, or 1 if the observations do not show it."""
    depth, layers = 1, layers_of(env)
    inner = next((layer for layer in layers if isinstance(layer, VecFrameStack)), layers[-1])
    if isinstance(inner, VecFrameStack):
        depth = inner.stacked_obs.n_stack
    else:
        try:
            if all(inner.env_is_wrapped(FrameStackObservation)):
                depth = inner.get_attr("stack_size", indices=0)[0]
        except (NotImplementedError, AttributeError, TypeError):  # a third-party VecEnv need not answer
            pass
    return depth if any(can_be_stack(space, depth) for space in subspaces(env.observation_space).values()) else 1
