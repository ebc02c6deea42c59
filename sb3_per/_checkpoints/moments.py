"""The phases of the loop in which a run can be saved, and what a save then has to keep."""

from __future__ import annotations

from typing import NamedTuple

from sb3_per._checkpoints.resuming import envs
from sb3_per._loop.runs import Interruption, Phase, Position, Run, Source, Step

_DRAWN = ("actions", "buffer_actions", "train_freq", "learning_starts")  # a rollout keeps the last two from its start
_PLAYED = (*_DRAWN, "new_obs", "rewards", "dones", "infos")


class Moment(NamedTuple):
    unstored_steps: int  # by how much the step count is ahead of the buffer
    is_exact: bool = False
    interruption: Interruption | None = None  # of an exact one in the middle of a rollout
    is_offline: bool = False  # such a moment is exact whether or not the env's state can be kept
    has_env: bool = True


def moment_of(run: Run, follows_env: bool) -> Moment | None:
    """None if a save has to wait. ``follows_env`` says whether the state of the model's env can be kept."""
    is_between = run.phase in (Phase.BETWEEN_ROLLOUTS, Phase.ENDED)
    if run.source is Source.STORED_DATA:  # the env may be played in before and after
        return Moment(0, True, is_offline=True, has_env=follows_env) if is_between else None
    if is_between:
        return Moment(0, follows_env)
    return _exact_in_rollout(run) if follows_env else _agreeing_in_rollout(run)


def _agreeing_in_rollout(run: Run) -> Moment | None:
    """One at which the model and the buffer agree, whatever the env is doing."""
    if run.phase is Phase.BUSY:
        return None
    is_counted = run.phase in (Phase.CALLBACKS, Phase.STOPPED)
    return Moment(run.model.n_envs if is_counted else 0)


def _exact_in_rollout(run: Run) -> Moment | None:
    """One at which the env, its wrappers and all callbacks have also seen the same steps."""
    if run.phase is Phase.STOPPED:
        return _with_step(run.model.n_envs, run.callback.locals, _PLAYED) or Moment(run.model.n_envs)
    if run.phase is Phase.DRAWN or (run.phase is Phase.STEPPING and envs.is_waiting_for_workers(run.model.env)):
        return _with_step(0, run.step, _DRAWN)
    return None


def _with_step(unstored_steps: int, variables: Step, names: tuple[str, ...]) -> Moment | None:
    """``variables`` are a rollout's, by SB3's names. A subclass's own rollout may have others."""
    if not {*names, "num_collected_steps", "num_collected_episodes"} <= variables.keys():
        return None
    position = Position(variables["num_collected_steps"] - 1, variables["num_collected_episodes"], is_started=True)
    return Moment(unstored_steps, True, Interruption(position, {name: variables[name] for name in names}))
