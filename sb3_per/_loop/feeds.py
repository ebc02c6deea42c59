"""The loop's two feeds that need no other process: the model's own env, and stored data."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, cast

import numpy as np
from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import store_of
from sb3_per._loop.callback_tree import depth_first
from sb3_per._loop.loop import Feed, Loop, Model, collect_rollout, dump_logs, finish_step
from sb3_per._loop.runs import Interruption, Position, Source, Step, run_of
from sb3_per._util.patching import temporarily

_EMPTY_ROLLOUT = RolloutReturn(0, 0, continue_training=True)
_START_OF_ROLLOUT = Position()


class RolloutSettings(NamedTuple):
    """The arguments of SB3's ``collect_rollouts``."""

    env: VecEnv
    callback: BaseCallback
    train_freq: TrainFreq
    replay_buffer: ReplayBuffer
    action_noise: ActionNoise | None = None
    learning_starts: int = 0
    log_interval: int | None = None

    def are_usual(self, model: OffPolicyAlgorithm) -> bool:
        """Return whether our loop serves these settings. Any others are left to SB3, which says what is wrong."""
        length, unit = self.train_freq
        n_envs = self.env.num_envs
        is_countable = n_envs == 1 or unit is TrainFrequencyUnit.STEP  # episodes are counted in one env only
        return length > 0 and n_envs == model.n_envs and is_countable

    def pass_to(self, collect_rollouts: Callable[..., RolloutReturn]) -> RolloutReturn:
        """Call a model's ``collect_rollouts`` in the way that SB3's ``learn`` does."""
        return collect_rollouts(
            self.env,
            callback=self.callback,
            train_freq=self.train_freq,
            replay_buffer=self.replay_buffer,
            action_noise=self.action_noise,
            learning_starts=self.learning_starts,
            log_interval=self.log_interval,
        )


def is_sb3s(method: Callable[..., object]) -> bool:
    """Return whether a method is that of SB3's ``OffPolicyAlgorithm``, and not an override or a patch."""
    return getattr(method, "__globals__", None) is vars(off_policy_algorithm)


def is_unfinished(length: TrainFreq, steps: int, episodes: int) -> bool:
    """Return whether a rollout that has had so many steps and episodes is still short of its length."""
    if length.unit is TrainFrequencyUnit.STEP:
        return steps < length.frequency
    return episodes < length.frequency


class _GsdeActor(Protocol):
    def reset_noise(self, batch_size: int) -> None: ...


def reset_gsde_noise(model: OffPolicyAlgorithm) -> None:
    """Draw new exploration matrices for a model with ``use_sde``, one for each env."""
    cast(_GsdeActor, model.actor).reset_noise(model.n_envs)


class EnvFeed(Feed[OffPolicyAlgorithm]):
    """Plays in the model's env through the model's own methods, so that a subclass's overrides are called.

    Each rollout has an instance of its own. Its ``locals`` hold the local variables of SB3's ``collect_rollouts``, by
    SB3's names, since callbacks read them.
    """

    source = Source.ENV

    def __init__(self, model: OffPolicyAlgorithm, settings: RolloutSettings | None = None) -> None:
        super().__init__(model)
        self.locals: Step = {}
        if settings is not None:
            self.locals = {"self": model, "continue_training": True, **settings._asdict()}
        self.interrupted_actions: tuple[np.ndarray, np.ndarray] | None = None  # chosen before a checkpoint, not played

    def rollout(self, loop: Loop) -> RolloutReturn:
        model = self.model
        assert model.env is not None
        assert model.replay_buffer is not None
        assert isinstance(model.train_freq, TrainFreq)
        settings = RolloutSettings(
            env=model.env,
            callback=loop.callback,
            train_freq=model.train_freq,
            replay_buffer=model.replay_buffer,
            action_noise=model.action_noise,
            learning_starts=model.learning_starts,
            log_interval=loop.log_interval,
        )
        interruption = loop.run.interruption
        if interruption is not None:
            loop.run.interruption = None
            return _finish_rollout(model, settings, interruption)
        if is_sb3s(model.collect_rollouts) and settings.are_usual(model):
            return play_rollout(model, settings)
        return settings.pass_to(model.collect_rollouts)

    def prepare_step(self, steps: int, episodes: int) -> bool:
        variables = self.locals
        if not is_unfinished(variables["train_freq"], steps, episodes):
            return False
        variables["actions"], variables["buffer_actions"] = self._choose_actions(steps)
        variables["num_collected_steps"] = steps + 1
        variables["num_collected_episodes"] = episodes
        return True

    def _choose_actions(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions for the env, and the same actions as the buffer stores them."""
        if self.interrupted_actions is not None:
            actions = self.interrupted_actions
            self.interrupted_actions = None
            return actions
        model = self.model
        if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
            reset_gsde_noise(model)
        return model._sample_action(self.locals["learning_starts"], self.locals["action_noise"], model.n_envs)

    def step(self) -> Step:
        step = self.locals
        step["new_obs"], step["rewards"], step["dones"], step["infos"] = step["env"].step(step["actions"])
        return step

    def store(self, step: Step) -> None:
        dones = step["dones"]
        self.model._store_transition(
            step["replay_buffer"], step["buffer_actions"], step["new_obs"], step["rewards"], dones, step["infos"]
        )
        # SB3's loop over the envs leaves these two variables behind, where the next step's callbacks see them.
        step["idx"] = len(dones) - 1
        step["done"] = dones[-1]

    def end_episode(self, env: int) -> None:
        noise = self.locals["action_noise"]
        if noise is None:
            return
        if self.model.n_envs > 1:
            noise.reset(indices=[env])
        else:
            noise.reset()


def play_rollout(model: OffPolicyAlgorithm, settings: RolloutSettings) -> RolloutReturn:
    """Play one whole rollout in the env, as SB3's ``collect_rollouts`` does."""
    if model.use_sde:
        reset_gsde_noise(model)
    return _play_from(_START_OF_ROLLOUT, EnvFeed(model, settings), settings)


def _finish_rollout(model: OffPolicyAlgorithm, settings: RolloutSettings, interruption: Interruption) -> RolloutReturn:
    """Play the rest of the rollout in which a checkpoint was saved."""
    position, step = interruption
    feed = EnvFeed(model, settings)
    feed.locals.update(step)
    if interruption.is_played:  # the callbacks have heard of the step, so it only has to be counted and stored
        model.num_timesteps += model.n_envs
        for callback in depth_first(settings.callback):
            callback.num_timesteps = model.num_timesteps
        settings.callback.update_locals(feed.locals)
        ended_episodes = finish_step(feed, feed.locals, settings.log_interval)
        position = Position(position.steps + 1, position.episodes + ended_episodes, is_started=True)
    elif step:
        feed.interrupted_actions = (step["actions"], step["buffer_actions"])
    return _play_from(position, feed, settings)


def _play_from(position: Position, feed: EnvFeed, settings: RolloutSettings) -> RolloutReturn:
    run = run_of(feed.model)
    if run is not None:
        run.step = feed.locals  # where a checkpoint finds the step that is under way
    return collect_rollout(feed, settings.callback, settings.log_interval, position)


class OfflineFeed(Feed[Model]):
    """Trains on stored data alone.

    Its rollouts are empty. One gradient step follows each, and the model and the callbacks count that as a timestep.

    :param stream: the only stream that batches are drawn from, or None for all
    :param log_interval: write the log after every so many gradient steps
    """

    source = Source.STORED_DATA

    def __init__(self, model: Model, callback: BaseCallback, stream: str | None, log_interval: int | None) -> None:
        super().__init__(model)
        self._callback = callback
        self._log_interval = log_interval
        self._goes_on = True  # until a callback stops training
        self._logged_at = model.num_timesteps
        # These two contexts are entered again at each step.
        self._in_stream = temporarily(store_of(our_buffer(model, "Offline training")), only_stream=stream)
        self._as_one_env = temporarily(model, n_envs=1)

    def has_more(self, total_timesteps: int) -> bool:
        return self._goes_on and super().has_more(total_timesteps)

    def rollout(self, loop: Loop) -> RolloutReturn:
        self._callback.on_rollout_start()
        self._callback.on_rollout_end()
        return _EMPTY_ROLLOUT

    def train(self, steps: int) -> None:
        model = self.model
        with self._in_stream:
            model.train(batch_size=model.batch_size, gradient_steps=1)
        model.num_timesteps += 1
        self.after_step()  # before the callbacks, so that one that stops training leaves nothing half done
        self._goes_on = self._callback.on_step()
        if self._log_interval is not None and model.num_timesteps % self._log_interval == 0:
            self.log()

    def after_step(self) -> None:
        model = self.model
        model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
        with self._as_one_env:  # a DQN divides its target_update_interval by the number of envs
            model._on_step()

    def log(self) -> None:
        """Write the log, unless that has been done at this step."""
        if self._log_interval is not None and self._logged_at != self.model.num_timesteps:
            self._logged_at = self.model.num_timesteps
            self.write_log()

    def write_log(self) -> None:
        dump_logs(self.model)
