"""``learn_offline``: the loop, with gradient steps in place of env steps."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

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
_Callbacks = BaseCallback | list[BaseCallback] | Callable[..., bool] | None
_MOST_STEPS = 2**62


def learn_offline(
    model: _Model,
    gradient_steps: int,
    callback: _Callbacks = None,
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

    ```python
    from sb3_per import PlaceholderEnv, PrioritizedDQN, learn_offline, read_log

    table = {"stock": [3, 1, 4, 2], "order": ["no", "yes", "no", "yes"], "profit": [2.0, 1.0, 3.0, 1.5]}
    log = read_log(table, observations="stock", actions="order", rewards="profit", terminated=True)
    model = PrioritizedDQN("MlpPolicy", PlaceholderEnv(log.observation_space, log.action_space), conservative_weight=1)
    model.replay_buffer.add_from(log)
    learn_offline(model, 200)
    ```

    :param model: any off-policy model with one of our buffers
    :param gradient_steps: how many to take
    :param callback: as for ``model.learn``
    :param stream: learn from this stream alone
    :param log_interval: write the log after every so many gradient steps, and at the end
    :param tb_log_name: the run's name in TensorBoard
    :param reset_num_timesteps: false to go on counting, as when resuming
    :param progress_bar: whether to show one
    :return: the model
    """
    buffer = our_buffer(model, "learn_offline")
    fewest_steps = 0 if reset_num_timesteps else -_MOST_STEPS  # a resumed run may already be past its end
    gradient_steps = checks.size("gradient_steps", gradient_steps, most=_MOST_STEPS, least=fewest_steps)
    if log_interval is not None:
        log_interval = checks.size("log_interval", log_interval, most=_MOST_STEPS)
    _check_has_data(buffer, stream)
    if gradient_steps <= 0 and not reset_num_timesteps:
        return model  # Whatever a checkpoint has left to restore is for the phase that follows.
    with _with_some_env(model):
        prepare_normalizer(model, store_of(buffer))
        end_exploration(model)
        RunState(model).drop_interrupted_rollout()
        # learning_starts plays no part here, so the set-up must not warn of it.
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
        if progress_bar:
            callback = _with_progress_bar(callback)
        root = model._init_callback(callback)
        first_locals.update(_locals_without_step(model.n_envs), callback=root, stream=stream)
        feed = OfflineFeed(model, root, stream, log_interval)
        Loop(feed, root).learn(first_locals, take_members(model))
    return model


def _check_has_data(buffer: SumTreeReplayBuffer, stream: str | None) -> None:
    if len(buffer.stored_indices(stream, newest=1)):
        return
    place = "the buffer" if stream is None else f"the stream {stream!r}"
    raise ValueError(
        f"learn_offline needs data, but {place} is empty: "
        "load some with model.replay_buffer.add_from() or add_rollout(), or call model.load_replay_buffer()"
    )


def _with_some_env(model: OffPolicyAlgorithm) -> contextlib.AbstractContextManager[None]:
    """Lend a placeholder to a loaded model that has no env, since SB3 and its callbacks ask for one."""
    if model.env is not None:
        return contextlib.nullcontext()
    make_placeholder = functools.partial(PlaceholderEnv, model.observation_space, model.action_space)
    env = with_statistics(DummyVecEnv([make_placeholder] * model.n_envs), statistics_of(model))
    return temporarily(model, env=env, _vec_normalize_env=unwrap_vec_normalize(env))


def _without_reset(model: OffPolicyAlgorithm, reset_num_timesteps: bool) -> contextlib.AbstractContextManager[None]:
    """Keep a resumed run's open episodes open, as in an unbroken run, until the env is really reset."""
    if reset_num_timesteps or model._last_obs is not None:
        return contextlib.nullcontext()
    return temporarily(model, _last_obs=(), _last_episode_starts=None)


def _locals_without_step(n_envs: int) -> dict[str, object]:
    """Return the locals in which callbacks look for the ends of episodes, with nothing in them."""
    return {
        "dones": np.zeros(n_envs, bool),
        "rewards": np.zeros(n_envs, np.float32),
        "infos": [{} for _ in range(n_envs)],
    }


def _with_progress_bar(callback: _Callbacks) -> list[BaseCallback]:
    if isinstance(callback, list):
        return [*callback, _ProgressBar()]
    if isinstance(callback, BaseCallback):
        return [callback, _ProgressBar()]
    return [ConvertCallback(callback), _ProgressBar()]


class _ProgressBar(ProgressBarCallback):
    def _on_step(self) -> bool:
        self.pbar.update(1)  # SB3's moves by the number of envs
        return True
