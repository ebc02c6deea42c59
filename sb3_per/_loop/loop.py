"""The one training loop. Its steps come from a feed: an env, actors, or nothing.

The loop tells the model and the callbacks what SB3's loop would, in the same order. It also publishes its phase, so
that a signal's handler can tell whether the run may be saved.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._buffers.access import log_stats
from sb3_per._buffers.serving.handover import OwnsReplay
from sb3_per._loop.refilling import is_refilling
from sb3_per._loop.runs import Member, Phase, Position, Run, Source, Step, run_of, running

Model = TypeVar("Model", bound=OffPolicyAlgorithm)


class Feed(Generic[Model]):
    """Gives the loop its steps. One step of a feed is a step of each of the model's envs.

    The methods stand in the order in which the loop calls them.
    """

    source: Source

    def __init__(self, model: Model) -> None:
        self.model = model

    def has_more(self, total_timesteps: int) -> bool:
        """Return whether training goes on with another rollout."""
        return self.model.num_timesteps < total_timesteps

    def rollout(self, loop: Loop) -> RolloutReturn:
        """Collect one rollout. A feed that has steps does so with ``collect_rollout``, which calls the next six."""
        raise NotImplementedError

    def start_rollout(self) -> None:
        """Get ready for a rollout, of which the callbacks have just heard."""

    def prepare_step(self, steps: int, episodes: int) -> bool:
        """Get the next step ready, or return False if a rollout of so many steps and episodes is complete."""
        return False

    def step(self) -> Step:
        """Take the prepared step, and return what the callbacks see of it."""
        raise NotImplementedError

    def store(self, step: Step) -> None:
        """Put the step into the buffer, with any changes that the callbacks have made to it."""
        raise NotImplementedError

    def after_step(self) -> None:
        """Tell the model of the step. A DQN then moves its target network and its exploration rate."""
        self.model._on_step()

    def end_episode(self, env: int) -> None:
        """React to the end of an episode in the env with this number."""

    def train(self, steps: int) -> None:
        """Take the gradient steps that are due after a rollout of so many timesteps."""
        model = self.model
        gradient_steps = model.gradient_steps if model.gradient_steps >= 0 else steps
        is_warmed_up = model.num_timesteps > max(model.learning_starts, 0)
        if is_warmed_up and gradient_steps > 0 and not is_refilling(model):
            model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)

    def log(self) -> None:
        """Record the feed's own figures, for the logger to write."""


class Loop:
    """One call of ``learn``."""

    def __init__(self, feed: Feed, callback: BaseCallback, log_interval: int | None = None) -> None:
        self.feed = feed
        self.callback = callback
        self.log_interval = log_interval
        self.run = Run(feed.model, callback, feed.source)

    def learn(self, first_locals: dict[str, Any], members: Sequence[Member] = ()) -> None:
        """Train to the model's total of timesteps, and tell the callbacks of the start and the end."""
        model = self.feed.model
        self.callback.on_training_start(first_locals, vars(off_policy_algorithm))
        with self.joined_by(members):
            self.train(model._total_timesteps)
            self.feed.log()
            self.callback.on_training_end()

    @contextlib.contextmanager
    def joined_by(self, members: Sequence[Member]) -> Iterator[None]:
        """Publish the run, and hold each member's context open, for the length of a ``with`` block."""
        with running(self.run), contextlib.ExitStack() as contexts:
            for member in members:
                contexts.enter_context(member(self.run))
            yield

    def train(self, total_timesteps: int) -> None:
        """Collect all rollouts, and take the gradient steps after each."""
        feed = self.feed
        run = self.run
        # A resumed run finishes the step that was under way, even if that was its last.
        while feed.has_more(total_timesteps) or run.has_interrupted_step():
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
    """Take the feed's steps, from ``position`` to the end of the rollout."""
    model = feed.model
    run = run_of(model)
    if run is None:  # the user has called collect_rollouts outside any loop
        run = Run(model, callback, feed.source)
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
        steps += 1

        run.phase = Phase.CALLBACKS
        callback.update_locals(step)
        if not callback.on_step():
            return RolloutReturn(steps * model.n_envs, episodes, continue_training=False)

        run.phase = Phase.BUSY
        episodes += finish_step(feed, step, log_interval)

        run.phase = Phase.ACTING

    callback.on_rollout_end()
    run.phase = Phase.BUSY
    return RolloutReturn(steps * model.n_envs, episodes, continue_training=True)


def _set_acting_mode(model: OffPolicyAlgorithm) -> None:
    """Put the policy into torch's evaluation mode, in the quicker way of our own algorithms if the model has that."""
    if not hasattr(model, "_set_training_mode"):
        model.policy.set_training_mode(False)
    elif model.policy.training:  # a switch walks every module, so it is worth asking first
        model._set_training_mode(False)


def finish_step(feed: Feed, step: Step, log_interval: int | None) -> int:
    """Do all that follows a step's callbacks: store it, move the schedules, and count the episodes that it ended.

    :return: the number of those episodes
    """
    model = feed.model
    model._update_info_buffer(step["infos"], step["dones"])
    feed.store(step)
    model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
    feed.after_step()
    ended_envs = np.asarray(step["dones"]).nonzero()[0].tolist()
    for env in ended_envs:
        model._episode_num += 1
        feed.end_episode(env)
        if log_interval is not None and model._episode_num % log_interval == 0:
            feed.log()
            dump_logs(model)
    return len(ended_envs)


def dump_logs(model: OffPolicyAlgorithm) -> None:
    """Write the model's log, with the buffer's figures in it."""
    if not isinstance(model, OwnsReplay):  # our own algorithms record those themselves
        log_stats(model)
    model.dump_logs()
