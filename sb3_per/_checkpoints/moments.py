"""Says in which phases of the loop a run can be saved, and what a save then has to keep.

Any save needs a model and a buffer that agree. An *exact* save, from which the run goes on as if it had never stopped,
also needs the env, its wrappers and all callbacks to have seen the same steps.
"""

from __future__ import annotations

from typing import NamedTuple

from sb3_per._checkpoints.resuming import envs
from sb3_per._loop.runs import Interruption, Phase, Position, Run, Source, Step

# The variables of a rollout, by SB3's names, that it takes to finish a step whose action has been drawn, or played.
# A rollout keeps the train_freq and the learning_starts that it started with.
_OF_A_DRAWN_STEP = ("actions", "buffer_actions", "train_freq", "learning_starts")
_OF_A_PLAYED_STEP = (*_OF_A_DRAWN_STEP, "new_obs", "rewards", "dones", "infos")
_OF_THE_POSITION = ("num_collected_steps", "num_collected_episodes")


class Moment(NamedTuple):
    """A point in the loop at which the run can be saved."""

    unstored_steps: int = 0  # by how much num_timesteps is ahead of the buffer
    is_exact: bool = False
    interruption: Interruption | None = None  # set for an exact moment in the middle of a rollout
    is_offline: bool = False  # an offline moment is exact whether or not the env's state can be saved
    has_env: bool = True  # whether an exact save holds the env's state


def moment_of(run: Run, follows_env: bool) -> Moment | None:
    """Return the moment that the run is at, or None if a save has to wait.

    :param follows_env: whether the state of the model's env can be saved
    """
    is_between_rollouts = run.phase in (Phase.BETWEEN_ROLLOUTS, Phase.ENDED)
    if run.source is Source.STORED_DATA:
        if not is_between_rollouts:
            return None
        # The env's state matters even here, since the model may play in it before and after.
        return Moment(is_exact=True, is_offline=True, has_env=follows_env)
    if is_between_rollouts:
        return Moment(is_exact=follows_env)
    if follows_env:
        return _exact_moment_in_rollout(run)
    return _inexact_moment_in_rollout(run)


def _inexact_moment_in_rollout(run: Run) -> Moment | None:
    if run.phase is Phase.BUSY:
        return None
    if run.phase in (Phase.CALLBACKS, Phase.STOPPED):
        return Moment(unstored_steps=run.model.n_envs)
    return Moment()


def _exact_moment_in_rollout(run: Run) -> Moment | None:
    if run.phase is Phase.STOPPED:
        interruption = _interruption_in(run.callback.locals, _OF_A_PLAYED_STEP)
        # No later moment will come, so an inexact one has to do if the step cannot be kept.
        return Moment(unstored_steps=run.model.n_envs, is_exact=interruption is not None, interruption=interruption)
    if _is_before_env_step(run):
        interruption = _interruption_in(run.step, _OF_A_DRAWN_STEP)
        if interruption is not None:
            return Moment(is_exact=True, interruption=interruption)
    return None


def _is_before_env_step(run: Run) -> bool:
    """Return whether an action has been drawn, and this process has seen nothing of its outcome yet."""
    if run.phase is Phase.STEPPING:
        assert run.model.env is not None
        return envs.is_waiting_for_workers(run.model.env)
    return run.phase is Phase.DRAWN


def _interruption_in(variables: Step, names: tuple[str, ...]) -> Interruption | None:
    """Return a rollout's position and its named variables, or None if a subclass's own rollout lacks some of them."""
    if not all(name in variables for name in (*names, *_OF_THE_POSITION)):
        return None
    finished_steps = variables["num_collected_steps"] - 1  # that count includes the step under way
    position = Position(finished_steps, variables["num_collected_episodes"], is_started=True)
    return Interruption(position, {name: variables[name] for name in names})
