"""The loop's feeds that need no other process, and the class that gives our algorithms that loop."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._buffers.buffer import store_of
from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._policies.branches import ACTION_SPACES
from sb3_per._training.loop import Feed, Loop, Step, dump_logs, is_refilling, needs_refilling, set_up
from sb3_per._training.nesting import check_not_nested
from sb3_per._training.placeholder import check_can_step
from sb3_per._training.statistics import check_has_statistics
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


def is_unfinished(length: TrainFreq, steps: int, episodes: int) -> bool:
    return (steps if length.unit is TrainFrequencyUnit.STEP else episodes) < length.frequency


class EnvFeed(Feed):
    """Plays through the model's own methods, so that a subclass is heard. Each rollout has an instance of its own."""

    def __init__(self, model: Any, settings: RolloutSettings | None = None) -> None:
        super().__init__(model)
        self.locals: Step = {} if settings is None else {"self": model, "continue_training": True, **settings._asdict()}

    def rollout(self, loop: Loop) -> RolloutReturn:
        model = self.model
        names = ("train_freq", "action_noise", "learning_starts", "replay_buffer")
        settings = {name: getattr(model, name) for name in names}
        return model.collect_rollouts(model.env, callback=loop.callback, log_interval=loop.log_interval, **settings)

    def prepare_step(self, steps: int, episodes: int) -> bool:
        known = self.locals
        if not is_unfinished(known["train_freq"], steps, episodes):
            return False
        known["actions"], known["buffer_actions"] = self.draw(steps)
        known["num_collected_steps"], known["num_collected_episodes"] = steps + 1, episodes
        return True

    def draw(self, steps: int) -> tuple[Any, ...]:
        return self.model._sample_action(self.locals["learning_starts"], self.locals["action_noise"], self.model.n_envs)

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


class OfflineFeed(Feed):
    """Its rollouts are empty. The one gradient step after each is what the model and the callbacks count as a step."""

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


class OwnAlgorithm(off_policy_algorithm.OffPolicyAlgorithm, OwnsReplay):
    """One of ours: it weights its loss and feeds its errors back itself, and it runs in our loop.

    As a base it comes after SB3's algorithm, so every override runs before it does. Where SB3's loop itself has been
    changed, or shortcuts are off, that one runs instead.
    """

    _takes_shortcuts = False
    _is_recurrent = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "supported_action_spaces": ACTION_SPACES})  # DQN asks for Discrete

    @staticmethod
    def _wrap_env(env: Any, *args: Any, **kwargs: Any) -> VecEnv:
        check_not_nested(getattr(env, "observation_space", None))
        return off_policy_algorithm.OffPolicyAlgorithm._wrap_env(env, *args, **kwargs)

    def _may_replace(self, method: Any) -> bool:
        return self._takes_shortcuts and getattr(method, "__globals__", None) is vars(off_policy_algorithm)

    def learn(
        self,
        total_timesteps: int,
        callback: Any = None,
        log_interval: int = 4,
        tb_log_name: str = "run",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Any:
        check_can_step(self.env)
        check_has_statistics(self)
        options: dict[str, Any] = {"log_interval": log_interval, "tb_log_name": tb_log_name}
        options |= {"reset_num_timesteps": reset_num_timesteps, "progress_bar": progress_bar}
        if not self._may_replace(super().learn):
            with self._training_only_when_refilled():
                return super().learn(total_timesteps=total_timesteps, callback=callback, **options)
        first_locals = set_up(self, total_timesteps, callback, **options)
        Loop(EnvFeed(self), first_locals["callback"], log_interval).learn(first_locals)
        return self

    def _training_only_when_refilled(self) -> contextlib.AbstractContextManager[None]:
        """For SB3's loop, which has no place for that question. Ours asks it itself."""
        if not (is_refilling(self) or needs_refilling(self)):
            return contextlib.nullcontext()
        train = self.train
        return temporarily(self, train=lambda *args, **kwargs: None if is_refilling(self) else train(*args, **kwargs))

    def collect_rollouts(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        settings = RolloutSettings(*args, **kwargs)
        (length, unit), n_envs = settings.train_freq, settings.env.num_envs
        is_usual = length > 0 and n_envs == self.n_envs and (n_envs == 1 or unit is TrainFrequencyUnit.STEP)
        if not (is_usual and self._may_replace(super().collect_rollouts)):  # SB3 says what is wrong, if anything is
            return super().collect_rollouts(*args, **kwargs)
        return Loop(EnvFeed(self, settings), settings.callback, settings.log_interval).collect_rollouts()
