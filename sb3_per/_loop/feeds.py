"""The loop's feeds that need no other process."""

from __future__ import annotations

from typing import Any, NamedTuple

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.buffer import store_of
from sb3_per._loop.callback_tree import depth_first
from sb3_per._loop.loop import Feed, Loop, collect_rollout, dump_logs, finish_step
from sb3_per._loop.runs import Interruption, Position, Source, Step, run_of
from sb3_per._util.patching import temporarily

_EMPTY_ROLLOUT = RolloutReturn(0, 0, continue_training=True)


class RolloutSettings(NamedTuple):
    """The arguments of SB3's ``collect_rollouts``."""

    env: VecEnv
    callback: BaseCallback
    train_freq: TrainFreq
    replay_buffer: Any
    action_noise: Any = None
    learning_starts: int = 0
    log_interval: int | None = None

    def are_usual(self, model: Any) -> bool:
        """SB3 refuses any others, and says why."""
        length, unit = self.train_freq
        n_envs = self.env.num_envs
        return length > 0 and n_envs == model.n_envs and (n_envs == 1 or unit is TrainFrequencyUnit.STEP)


def is_sb3s(method: Any) -> bool:
    """Whether it is that of ``OffPolicyAlgorithm``, with no override or patch."""
    return getattr(method, "__globals__", None) is vars(off_policy_algorithm)


def is_unfinished(length: TrainFreq, steps: int, episodes: int) -> bool:
    return (steps if length.unit is TrainFrequencyUnit.STEP else episodes) < length.frequency


class EnvFeed(Feed):
    """Plays through the model's own methods, so that a subclass is heard. Each rollout has an instance of its own."""

    source = Source.ENV

    def __init__(self, model: Any, settings: RolloutSettings | None = None) -> None:
        super().__init__(model)
        self.locals: Step = {} if settings is None else {"self": model, "continue_training": True, **settings._asdict()}
        self.drawn: tuple[Any, ...] = ()  # the actions of an interrupted step

    def rollout(self, loop: Loop) -> RolloutReturn:
        model = self.model
        keywords = {
            "callback": loop.callback,
            "train_freq": model.train_freq,
            "replay_buffer": model.replay_buffer,
            "action_noise": model.action_noise,
            "learning_starts": model.learning_starts,
            "log_interval": loop.log_interval,
        }
        interruption = loop.run.interruption
        if interruption is not None:
            loop.run.interruption = None
            return _finish_rollout(model, RolloutSettings(model.env, **keywords), interruption)
        if is_sb3s(model.collect_rollouts):
            settings = RolloutSettings(model.env, **keywords)
            if settings.are_usual(model):
                return play_rollout(model, settings)
        return model.collect_rollouts(model.env, **keywords)

    def prepare_step(self, steps: int, episodes: int) -> bool:
        known = self.locals
        if not is_unfinished(known["train_freq"], steps, episodes):
            return False
        known["actions"], known["buffer_actions"] = self.draw(steps)
        known["num_collected_steps"], known["num_collected_episodes"] = steps + 1, episodes
        return True

    def draw(self, steps: int) -> tuple[Any, ...]:
        model = self.model
        if self.drawn:
            drawn, self.drawn = self.drawn, ()
            return drawn
        if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
            model.actor.reset_noise(model.n_envs)
        return model._sample_action(self.locals["learning_starts"], self.locals["action_noise"], model.n_envs)

    def step(self) -> Step:
        known = self.locals
        known["new_obs"], known["rewards"], known["dones"], known["infos"] = known["env"].step(known["actions"])
        return known

    def store(self, step: Step) -> None:
        outcome = step["new_obs"], step["rewards"], step["dones"], step["infos"]
        self.model._store_transition(step["replay_buffer"], step["buffer_actions"], *outcome)
        step["idx"], step["done"] = len(step["dones"]) - 1, step["dones"][-1]  # SB3 leaves these for the next step

    def end_episode(self, env: int) -> None:
        if (noise := self.locals["action_noise"]) is not None:
            noise.reset(**({"indices": [env]} if self.model.n_envs > 1 else {}))


def play_rollout(model: Any, settings: RolloutSettings) -> RolloutReturn:
    """What SB3's ``collect_rollouts`` does."""
    if model.use_sde:
        model.actor.reset_noise(model.n_envs)
    return _collect(EnvFeed(model, settings), settings, Position())


def _finish_rollout(model: Any, settings: RolloutSettings, interruption: Interruption) -> RolloutReturn:
    position, step = interruption
    feed = EnvFeed(model, settings)
    feed.locals.update(step)
    if "dones" in step:  # the env has played it, and the callbacks have heard of it
        model.num_timesteps += model.n_envs
        for callback in depth_first(settings.callback):
            callback.num_timesteps = model.num_timesteps
        settings.callback.update_locals(feed.locals)
        ended = finish_step(feed, feed.locals, settings.log_interval)
        position = Position(position.steps + 1, position.episodes + ended, is_started=True)
    elif step:
        feed.drawn = step["actions"], step["buffer_actions"]
    return _collect(feed, settings, position)


def _collect(feed: EnvFeed, settings: RolloutSettings, position: Position) -> RolloutReturn:
    model = feed.model
    run = run_of(model)
    if run is not None:
        run.step = feed.locals
    return collect_rollout(feed, settings.callback, settings.log_interval, position)


class OfflineFeed(Feed):
    """Its rollouts are empty. The one gradient step after each is what the model and the callbacks count as a step."""

    source = Source.STORED_DATA

    def __init__(self, model: Any, callback: BaseCallback, stream: str | None, log_interval: int | None) -> None:
        super().__init__(model)
        self._callback, self._log_interval, self._goes_on = callback, log_interval, True
        self._in_stream = temporarily(store_of(model.replay_buffer), only_stream=stream)
        self._as_one_env, self._logged_at = temporarily(model, n_envs=1), model.num_timesteps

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
        with self._as_one_env:
            model._on_step()

    def log(self) -> None:
        if self._log_interval is not None and self._logged_at != self.model.num_timesteps:
            self._logged_at = self.model.num_timesteps
            self.write_log()

    def write_log(self) -> None:
        dump_logs(self.model)
