"""``learn_with_actors``: the calling process learns while others play."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import gymnasium as gym
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._actors.calls import forwarding
from sb3_per._actors.cluster import RayActor, joined_ray
from sb3_per._actors.feed import ActorFeed
from sb3_per._actors.messages import Briefing
from sb3_per._actors.orders import OrderWriter
from sb3_per._actors.processes import ProcessActor
from sb3_per._actors.team import Team
from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving.handover import WAS_NORMALIZED
from sb3_per._buffers.stacking import stack_depth
from sb3_per._checkpoints.state import RunState
from sb3_per._envs.normalizers import STATISTICS
from sb3_per._envs.statistics import check_has_statistics
from sb3_per._loop.joining import take_members
from sb3_per._loop.loop import Loop, set_up_without_env
from sb3_per._loop.own_algorithm import OwnAlgorithm
from sb3_per._networks.weights import save_portably
from sb3_per._util import checks

_Model = TypeVar("_Model", bound=OffPolicyAlgorithm)


def learn_with_actors(
    model: _Model,
    make_env: Callable[[int], gym.Env | VecEnv],
    total_timesteps: int,
    *,
    n_actors: int,
    callback: BaseCallback | list[BaseCallback] | Callable[..., bool] | None = None,
    chunk_steps: int = 50,
    keep_update_ratio: bool = True,
    epsilon_ladder: bool = False,
    backend: Literal["process", "ray"] = "process",
    ray_options: Mapping[str, Any] | None = None,
    actor_timeout: float = 1_800,
    log_interval: int | None = 4,
    tb_log_name: str | None = None,
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
) -> _Model:
    """Train as ``model.learn`` does, on the steps of actors that play without waiting for each other.

    :param model: any off-policy model with one of our buffers. Its own env is neither reset nor stepped.
    :param make_env: runs in an actor, whose number it gets. Returns an env or a ``VecEnv`` with the wrappers of the
        model's env, but for ``VecNormalize``.
    :param total_timesteps: how many steps to take in
    :param n_actors: how many actors play
    :param chunk_steps: how many steps of each of its envs an actor plays before it sends them and takes new weights
    :param keep_update_ratio: whether to keep the model's gradient steps per env step. If not, never wait for data.
    :param epsilon_ladder: give each actor an exploration rate of its own, from 0.4 down to 0.4 ** 8
    :param backend: ``"process"``, or ``"ray"`` for the cluster that you have joined with ``ray.init``
    :param ray_options: for each Ray actor's ``options()``
    :param actor_timeout: after how many seconds without a chunk an actor counts as dead
    :return: the model
    """
    buffer = our_buffer(model, "learn_with_actors")
    if model.env is None:
        raise ValueError("learn_with_actors needs a model with an env, for its spaces: call model.set_env(env) first")
    if not callable(make_env):
        raise TypeError(f"make_env must be a function from an actor's number to its env, got {make_env!r}")
    n_actors = checks.integer("n_actors", n_actors, 1, checks.MAX_ACTOR)
    chunk_steps = checks.integer("chunk_steps", chunk_steps, 1, checks.MAX_SEQUENCE_LENGTH)
    keeps_ratio = checks.flag("keep_update_ratio", keep_update_ratio)
    timeout = checks.number("actor_timeout", actor_timeout)
    if checks.flag("epsilon_ladder", epsilon_ladder) and not hasattr(model, "exploration_schedule"):
        raise ValueError(f"epsilon_ladder needs an epsilon-greedy model, which {type(model).__name__} is not")
    if getattr(buffer.add, "__func__", None) is not SumTreeReplayBuffer.add:
        raise TypeError(
            f"{type(buffer).__name__} overrides add(), which actors' steps do not go through. Do its work in a wrapper "
            "of the envs that make_env returns, or train with model.learn()"
        )
    check_has_statistics(model)
    launch = _launcher(backend, ray_options)

    name = tb_log_name or getattr(inspect.signature(model.learn).parameters.get("tb_log_name"), "default", "run")
    options = {"log_interval": log_interval, "reset_num_timesteps": reset_num_timesteps, "progress_bar": progress_bar}
    # A sequence's error needs the steps of later chunks, so those of a recurrent model get the largest priority.
    sends_errors = (
        isinstance(model, OwnAlgorithm)
        and not model._is_recurrent
        and store_of(buffer).options.prioritization != "uniform"
    )

    @functools.cache
    def briefing() -> Briefing:
        """Made as late as can be, since callbacks adjust the model and its buffer when they are set up."""
        save_portably(model, file := io.BytesIO(), left_out=(STATISTICS, WAS_NORMALIZED))  # they come with the orders
        return Briefing(
            make_env, type(model), file.getvalue(), _chunk_keywords(model, buffer), chunk_steps, sends_errors
        )

    position = RunState(model).leave_own_env()
    first_locals = set_up_without_env(model, total_timesteps, callback, tb_log_name=name, **options)
    with contextlib.ExitStack() as ending:
        ending.callback(take_members, model)
        ending.callback(buffer.end_episodes)
        order_writer = OrderWriter(model, n_actors, chunk_steps, epsilon_ladder, sends_errors)
        team = Team(launch, briefing, order_writer, timeout)
        ending.callback(team.close)
        team.start(n_actors if model.num_timesteps < model._total_timesteps else 0)
        ending.enter_context(forwarding(model.env, team.send))
        first_locals["callback"] = model._init_callback(first_locals["callback"], progress_bar)
        members = take_members(model)
        buffer.end_episodes()
        feed = ActorFeed(model, team, briefing().buffer_keywords, keeps_ratio, position)
        Loop(feed, first_locals["callback"], log_interval).learn(first_locals, members)
    return model


def _launcher(backend: Any, ray_options: Mapping[str, Any] | None) -> Callable[[], Any]:
    if checks.choice("backend", backend, ("process", "ray")) == "ray":
        joined_ray()
        return functools.partial(RayActor, ray_options or {})
    if ray_options is not None:
        raise ValueError("ray_options needs backend='ray'")
    return ProcessActor


def _chunk_keywords(model: Any, buffer: SumTreeReplayBuffer) -> dict[str, Any]:
    """A buffer that holds what the model's does, and gives the same windows, as tightly as can be."""
    options, depth = store_of(buffer).options, stack_depth(model.env)
    same = {name: getattr(options, name) for name in ("epsilon", "n_steps", "gamma", "one_step", "extras")}
    return same | {
        "prioritization": "lap" if options.prioritization == "lap" else "uniform",  # which sets the Huber loss
        "frame_stack": depth if depth > 1 else options.frame_stack,
        "compress": True,
        "handle_timeout_termination": buffer.handle_timeout_termination,
        "seed": 0,
    }
