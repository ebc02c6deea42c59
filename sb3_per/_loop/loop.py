"""The one training loop. Its steps come from a feed: an env, actors, or nothing.

It tells the model and the callbacks what SB3's loop would, in the same order.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._buffers.access import log_stats, start_learning
from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._loop.runs import Member, Phase, Position, Run, Source, Step, run_of, running
from sb3_per._util.patching import temporarily

REFILLS_UNTIL = "_sb3_per_refills_until"  # a model's attribute, so that a checkpoint keeps it


def n_held(buffer: Any) -> int:
    """How many transitions a buffer has, whether it is ours or SB3's."""
    return buffer.n_transitions if hasattr(buffer, "n_transitions") else buffer.size() * buffer.n_envs


def is_refilling(model: Any) -> bool:
    return model.num_timesteps <= vars(model).get(REFILLS_UNTIL, -1)


class Feed:
    """The contract, in the order of the calls. Each step is one of each of the model's envs."""

    source: Source

    def __init__(self, model: Any) -> None:
        self.model = model

    def has_more(self, total_timesteps: int) -> bool:
        return self.model.num_timesteps < total_timesteps

    def rollout(self, loop: Loop) -> RolloutReturn:
        raise NotImplementedError

    def start_rollout(self) -> None:
        pass

    def prepare_step(self, steps: int, episodes: int) -> bool:
        """Whether a rollout that has had so many gets another step. Nothing is counted yet."""
        return False

    def step(self) -> Step:
        raise NotImplementedError

    def store(self, step: Step) -> None:
        raise NotImplementedError

    def after_step(self) -> None:
        """Moves a DQN's target network and its exploration rate."""
        self.model._on_step()

    def end_episode(self, env: int) -> None:
        pass

    def train(self, steps: int) -> None:
        """After a rollout of so many timesteps."""
        model = self.model
        gradient_steps = model.gradient_steps if model.gradient_steps >= 0 else steps
        if model.num_timesteps > max(model.learning_starts, 0) and gradient_steps > 0 and not is_refilling(model):
            model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)

    def log(self) -> None:
        """Record its own figures, for the logger to write."""


def set_up(model: Any, total_timesteps: int, callback: Any, **options: Any) -> dict[str, Any]:
    """Begins a call of ``learn``, with all of its other ``options``. Returns the callbacks' first locals."""
    rest = options["reset_num_timesteps"], options["tb_log_name"], options["progress_bar"]
    total_timesteps, callback = model._setup_learn(total_timesteps, callback, *rest)
    start_learning(model)
    return {"self": model, "total_timesteps": total_timesteps, "callback": callback, **options}


def set_up_without_env(model: Any, *args: Any, **options: Any) -> dict[str, Any]:
    """The same for a feed that does not use the model's env, which is not reset. The callbacks are not set up yet.

    Where SB3 would have reset it, the model is left with no last observation, so that a later ``learn`` does.
    """
    if isinstance(model, OwnsReplay):
        model._store_stopped_step()
    hidden: dict[str, Any] = {"_init_callback": lambda given, *_: given, "_vec_normalize_env": None}
    with temporarily(model, **hidden), temporarily(model.env, reset=lambda: None):
        return set_up(model, *args, **options)


def dump_logs(model: Any) -> None:
    """With the buffer's figures, which a model of ours records itself."""
    if not isinstance(model, OwnsReplay):
        log_stats(model)
    model.dump_logs()


class Loop:
    """One call of ``learn``."""

    def __init__(self, feed: Feed, callback: BaseCallback, log_interval: int | None = None) -> None:
        self.feed = feed
        self.callback = callback
        self.log_interval = log_interval
        self.run = Run(feed.model, callback, feed.source)

    def learn(self, first_locals: dict[str, Any], members: Sequence[Member] = ()) -> None:
        model = self.feed.model
        self.callback.on_training_start(first_locals, vars(off_policy_algorithm))
        with self.joined_by(members):
            self.train(model._total_timesteps)
            self.feed.log()
            self.callback.on_training_end()

    @contextlib.contextmanager
    def joined_by(self, members: Sequence[Member]) -> Iterator[None]:
        with running(self.run), contextlib.ExitStack() as contexts:
            for member in members:
                contexts.enter_context(member(self.run))
            yield

    def train(self, total_timesteps: int) -> None:
        """All rollouts, each with its gradient steps."""
        feed = self.feed
        run = self.run
        while feed.has_more(total_timesteps) or (run.interruption is not None and run.interruption.step):
            if run.interruption is None:
                run.announce(Phase.BETWEEN_ROLLOUTS)
            run.phase = Phase.BUSY
            rollout = feed.rollout(self)
            if not rollout.continue_training:
                run.announce(Phase.STOPPED)
                return
            run.phase = Phase.BUSY
            feed.train(rollout.episode_timesteps)
        run.announce(Phase.ENDED)


def collect_rollout(feed: Feed, callback: BaseCallback, log_interval: int | None, position: Position) -> RolloutReturn:
    """The feed's steps, from ``position`` to the rollout's end."""
    model = feed.model
    run = run_of(model) or Run(model, callback, feed.source)  # a user may call collect_rollouts outside any loop
    steps, episodes, is_started = position
    _set_acting_mode(model)
    run.phase = Phase.ACTING
    if not is_started:
        callback.on_rollout_start()
    feed.start_rollout()
    while feed.prepare_step(steps, episodes):
        run.announce(Phase.DRAWN)
        run.phase = Phase.STEPPING
        step = feed.step()
        run.phase = Phase.BUSY
        model.num_timesteps += model.n_envs
        run.phase = Phase.CALLBACKS
        steps += 1
        callback.update_locals(step)
        if not callback.on_step():
            return RolloutReturn(steps * model.n_envs, episodes, continue_training=False)
        run.phase = Phase.BUSY
        episodes += finish_step(feed, step, log_interval)
        run.phase = Phase.ACTING
    callback.on_rollout_end()
    run.phase = Phase.BUSY
    return RolloutReturn(steps * model.n_envs, episodes, continue_training=True)


def _set_acting_mode(model: Any) -> None:
    if not hasattr(model, "_set_training_mode"):
        model.policy.set_training_mode(False)
    elif model.policy.training:  # switching walks every module
        model._set_training_mode(False)


def finish_step(feed: Feed, step: Step, log_interval: int | None) -> int:
    """All that follows the callbacks. Returns how many episodes the step ended."""
    model = feed.model
    model._update_info_buffer(step["infos"], step["dones"])
    feed.store(step)
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    feed.after_step()
    ended = np.asarray(step["dones"]).nonzero()[0].tolist()
    for env in ended:
        model._episode_num += 1
        feed.end_episode(env)
        if log_interval is not None and model._episode_num % log_interval == 0:
            feed.log()
            dump_logs(model)
    return len(ended)
