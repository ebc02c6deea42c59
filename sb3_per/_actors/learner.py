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
from sb3_per._actors.handle import ActorHandle
from sb3_per._actors.messages import Briefing
from sb3_per._actors.orders import OrderWriter
from sb3_per._actors.processes import ProcessActor
from sb3_per._actors.team import Team
from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._buffers.serving.handover import WAS_NORMALIZED, check_has_statistics
from sb3_per._buffers.stacking import stack_depth
from sb3_per._checkpoints.state import RunState
from sb3_per._envs.normalizers import STATISTICS
from sb3_per._loop.joining import take_members
from sb3_per._loop.loop import Loop
from sb3_per._loop.own_algorithm import OwnAlgorithm
from sb3_per._loop.starting import set_up_without_env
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

    Each actor is a process with an env and a copy of the policy. The calling process learns, and keeps the buffer.

    ```python
    import gymnasium as gym

    from sb3_per import PrioritizedDQN, learn_with_actors


    def make_env(actor):
        return gym.make("CartPole-v1")


    if __name__ == "__main__":  # each actor's process imports this script
        model = PrioritizedDQN("MlpPolicy", make_env(0))
        learn_with_actors(model, make_env, 500, n_actors=2)
    ```

    The actors of our algorithms send each step's TD error as its first priority, unless the policy has an LSTM.

    A callback may change ``locals["rewards"]`` in place, or set an info's ``replay_stream`` or ``replay_action``, and
    the buffer stores the step so. Under ``VecNormalize`` a changed reward is ignored, as in ``learn``. Changes to
    ``dones`` or to extras are not stored, and the infos lack ``terminal_observation``. Changes to ``action_noise``,
    ``exploration_schedule``, ``learning_starts`` and gSDE's settings reach each actor for its next chunk, though each
    actor's noise keeps its own state. A change to a few single weights of a large tensor may reach the actors only
    after the next gradient step.

    In a callback's ``set_attr``, ``get_attr`` and ``env_method``, the actors' envs take the model's env indices in
    turn: if the model has two envs, index 1 means the second, the fourth, and so on. ``set_attr`` does not wait, and
    the other two return one answer for each index. The model's own env gets the changes too, and it alone answers
    ``has_attr``, ``compute_reward``, ``stack_size``, ``action_masks``, ``render`` and ``render_mode``. An actor that
    replaces another first repeats the latest 100 kB of calls of each name.

    :param model: any off-policy model with one of our buffers. Its own env is neither reset nor stepped. A stream's
        ``envs`` are numbers of actors, so to list actor 3, the model needs at least four envs.
    :param make_env: runs in an actor, whose number it gets. Returns an env, or a ``VecEnv`` of up to 4,096, with the
        wrappers of the model's env, but for ``VecNormalize``.
    :param total_timesteps: how many steps to take in
    :param n_actors: how many actors play
    :param callback: as for ``model.learn``. Its calls on the model's env reach the actors' envs.
    :param chunk_steps: how many steps of each of its envs an actor plays before it sends them and takes new weights
    :param keep_update_ratio: whether to keep the model's gradient steps per env step. If not, the learner never waits
        for data, and target updates follow the gradient steps.
    :param epsilon_ladder: give each actor an exploration rate of its own, from 0.4 down to 0.4 ** 8
    :param backend: ``"process"``, or ``"ray"`` for the cluster that you have joined with ``ray.init``. A Ray whose
        runtime context lacks ``is_canceled`` cannot interrupt a chunk, so an env there may be killed without closing.
    :param ray_options: for each Ray actor's ``options()``, such as ``{"num_cpus": 1}``
    :param actor_timeout: after how many seconds without a chunk an actor counts as dead
    :param log_interval: after how many episodes the logger writes its figures, or None for never
    :param tb_log_name: the run's name in TensorBoard. By default, it is the one that ``model.learn`` would use.
    :param reset_num_timesteps: whether to count steps from 0. Pass False to go on with a run.
    :param progress_bar: whether to show one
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
    sends_errors = _can_use_actors_errors(model, buffer)

    # The briefing is made as late as can be, since callbacks adjust the model and its buffer when they are set up.
    @functools.cache
    def make_briefing() -> Briefing:
        return Briefing(
            make_env=make_env,
            algorithm=type(model),
            model=_file_for_actors(model),
            buffer_keywords=_chunk_keywords(model, buffer),
            chunk_steps=chunk_steps,
            sends_errors=sends_errors,
        )

    position = RunState(model).leave_own_env()
    first_locals = set_up_without_env(
        model,
        total_timesteps,
        callback,
        tb_log_name=tb_log_name or _default_tb_log_name(model),
        log_interval=log_interval,
        reset_num_timesteps=reset_num_timesteps,
        progress_bar=progress_bar,
    )
    with contextlib.ExitStack() as ending:
        ending.callback(take_members, model)  # so that none is left over for a later learn()
        ending.callback(buffer.end_episodes)
        order_writer = OrderWriter(
            model, n_actors=n_actors, chunk_steps=chunk_steps, epsilon_ladder=epsilon_ladder, sends_errors=sends_errors
        )
        team = Team(launch, make_briefing, order_writer, timeout)
        ending.callback(team.close)
        if model.num_timesteps < model._total_timesteps:
            team.start(n_actors)

        # Callbacks are set up after this, since they may make calls on the env.
        ending.enter_context(forwarding(model.env, team.send))
        root_callback = model._init_callback(first_locals["callback"], progress_bar)
        first_locals["callback"] = root_callback
        members = take_members(model)

        buffer.end_episodes()
        feed = ActorFeed(model, team, make_briefing().buffer_keywords, keeps_ratio=keeps_ratio, position=position)
        Loop(feed, root_callback, log_interval).learn(first_locals, members)
    return model


def _launcher(backend: str, ray_options: Mapping[str, Any] | None) -> Callable[[], ActorHandle]:
    """Check the choice of back end, and return the function that starts an actor there."""
    if checks.choice("backend", backend, ("process", "ray")) == "ray":
        joined_ray()
        return functools.partial(RayActor, ray_options or {})
    if ray_options is not None:
        raise ValueError("ray_options needs backend='ray'")
    return ProcessActor


def _can_use_actors_errors(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer) -> bool:
    """Say whether new steps get their priorities from TD errors that the actors compute, or else the largest one."""
    # A sequence's error would need the steps of later chunks.
    has_errors = isinstance(model, OwnAlgorithm) and not model._is_recurrent
    return has_errors and store_of(buffer).options.prioritization != "uniform"


def _default_tb_log_name(model: OffPolicyAlgorithm) -> str:
    parameter = inspect.signature(model.learn).parameters.get("tb_log_name")
    return "run" if parameter is None else parameter.default


def _file_for_actors(model: OffPolicyAlgorithm) -> bytes:
    file = io.BytesIO()
    save_portably(model, file, left_out=(STATISTICS, WAS_NORMALIZED))  # the statistics come with the orders
    return file.getvalue()


def _chunk_keywords(model: OffPolicyAlgorithm, buffer: SumTreeReplayBuffer) -> dict[str, Any]:
    """Return the keywords of a buffer that holds what the model's does, with the same windows, as tightly as can be."""
    options = store_of(buffer).options
    assert model.env is not None
    depth = stack_depth(model.env)
    return {
        "epsilon": options.epsilon,
        "n_steps": options.n_steps,
        "gamma": options.gamma,
        "one_step": options.one_step,
        "extras": options.extras,
        "handle_timeout_termination": buffer.handle_timeout_termination,
        "prioritization": "lap" if options.prioritization == "lap" else "uniform",  # LAP sets the Huber loss
        "frame_stack": depth if depth > 1 else options.frame_stack,
        "compress": True,
        "seed": 0,
    }
