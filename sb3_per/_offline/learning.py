"""``learn_offline``: the loop, with gradient steps in place of env steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback, ProgressBarCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, unwrap_vec_normalize

from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import SumTreeReplayBuffer, store_of
from sb3_per._checkpoints.state import RunState
from sb3_per._envs.normalizers import statistics_of, with_statistics
from sb3_per._envs.placeholder import PlaceholderEnv
from sb3_per._envs.statistics import prepare_normalizer
from sb3_per._loop.feeds import OfflineFeed
from sb3_per._loop.joining import take_members
from sb3_per._loop.loop import Loop
from sb3_per._loop.starting import set_up_without_env
from sb3_per._offline.exploration import end_exploration
from sb3_per._util import checks
from sb3_per._util.patching import temporarily

_Model = TypeVar("_Model", bound=OffPolicyAlgorithm)


def learn_offline(
    model: _Model,
    gradient_steps: int,
    callback: BaseCallback | list[BaseCallback] | Callable[..., bool] | None = None,
    *,
    stream: str | None = None,
    log_interval: int | None = 1_000,
    tb_log_name: str = "offline",
    reset_num_timesteps: bool = True,
    progress_bar: bool = False,
) -> _Model:
    """Train on what the model's buffer holds. The env is neither reset nor stepped.

    Each gradient step counts as one of ``num_timesteps``, so schedules, callbacks and a DQN's
    ``target_update_interval`` count gradient steps. ``learning_starts``, ``train_freq``, ``gradient_steps`` and
    ``n_envs`` of the model play no part. A ``VecNormalize`` that has seen no step first gets the data's statistics.

    The model then plays without a warm-up and at its final exploration rate, unless you have set those yourself.

    :param model: any off-policy model with one of our buffers
    :param gradient_steps: how many to take
    :param callback: as for ``model.learn``
    :param stream: learn from this stream alone
    :param log_interval: write the log after every so many gradient steps, and at the end
    :param reset_num_timesteps: false to go on counting, as when resuming
    :return: the model
    """
    buffer = our_buffer(model, "learn_offline")
    least = 0 if reset_num_timesteps else -(2**62)  # a resumed run may already be past its end
    gradient_steps = checks.size("gradient_steps", gradient_steps, 2**62, least)
    log_interval = None if log_interval is None else checks.size("log_interval", log_interval, 2**62)
    _check_has_data(buffer, stream)
    if gradient_steps <= 0 and not reset_num_timesteps:  # what it has to restore is for the phase that follows
        return model
    with _with_some_env(model):
        prepare_normalizer(model, store_of(buffer))
        end_exploration(model)
        RunState(model).drop_interrupted_rollout()
        # Without a learning_starts, nothing warns of it.
        with temporarily(model, learning_starts=0), _without_reset(model, reset_num_timesteps):
            first_locals = set_up_without_env(
                model,
                gradient_steps,
                callback,
                log_interval=log_interval,
                tb_log_name=tb_log_name,
                reset_num_timesteps=reset_num_timesteps,
                progress_bar=False,
            )
        root = model._init_callback(_with_progress_bar(callback) if progress_bar else callback)
        first_locals |= _no_step(model.n_envs) | {"callback": root, "stream": stream}
        Loop(OfflineFeed(model, root, stream, log_interval), root).learn(first_locals, take_members(model))
    return model


def _check_has_data(buffer: SumTreeReplayBuffer, stream: str | None) -> None:
    if not len(buffer.stored_indices(stream)):
        raise ValueError(
            f"learn_offline needs data, but {'the buffer' if stream is None else f'the stream {stream!r}'} is empty: "
            "load some with model.replay_buffer.add_from() or add_rollout(), or call model.load_replay_buffer()"
        )


def _with_some_env(model: Any) -> contextlib.AbstractContextManager[None]:
    """SB3 and its callbacks ask for one, which a loaded model may lack."""
    if model.env is not None:
        return contextlib.nullcontext()
    spaces = model.observation_space, model.action_space
    env = with_statistics(DummyVecEnv([lambda: PlaceholderEnv(*spaces)] * model.n_envs), statistics_of(model))
    return temporarily(model, env=env, _vec_normalize_env=unwrap_vec_normalize(env))


def _without_reset(model: Any, reset_num_timesteps: bool) -> contextlib.AbstractContextManager[None]:
    """A resumed run's open episodes stay open, as in an unbroken one, until the env is really reset."""
    if reset_num_timesteps or model._last_obs is not None:
        return contextlib.nullcontext()
    return temporarily(model, _last_obs=(), _last_episode_starts=None)


def _no_step(n_envs: int) -> dict[str, Any]:
    """For callbacks that look for episodes' ends."""
    dones, rewards = np.zeros(n_envs, bool), np.zeros(n_envs, np.float32)
    return {"dones": dones, "rewards": rewards, "infos": [{} for _ in range(n_envs)]}


def _with_progress_bar(callback: Any) -> list[BaseCallback]:
    if isinstance(callback, list):
        return [*callback, _ProgressBar()]
    return [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback), _ProgressBar()]


class _ProgressBar(ProgressBarCallback):
    def _on_step(self) -> bool:
        self.pbar.update(1)  # SB3's moves by the number of envs
        return True
