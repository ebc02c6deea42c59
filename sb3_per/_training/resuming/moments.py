"""The moments of a training loop at which a run can be saved. Any other is unsafe, and a save waits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from sb3_per._training.loop import Position
from sb3_per._training.resuming import envs
from sb3_per._training.resuming.rollout import DRAWN, PLAYED, Interruption
from sb3_per._training.stock.places import Place

# By what collect_rollouts() has called. One of the first kind comes before every env step.
_AGREEING = {"on_rollout_start", "start_rollout", "_sample_action", "prepare_step", "step", "on_rollout_end"}
_COUNTED_BUT_NOT_STORED = {"update_locals", "on_step", "_update_info_buffer"}


class Moment(NamedTuple):
    unstored_steps: int  # by how much the step count is ahead of the buffer
    is_exact: bool = False
    interruption: Interruption | None = None  # of an exact one, unless training has ended
    is_offline: bool = False  # such a moment is exact whether or not the env's state can be kept
    has_env: bool = True


BETWEEN_ROLLOUTS = Moment(0, True, Interruption(Position(), {}))


def agreeing(model: Any, place: Place) -> Moment | None:
    """One at which the model and the buffer agree, whatever the env is doing."""
    if place.loop.f_code.co_name != "collect_rollouts":
        return None
    return (
        Moment(model.n_envs)
        if place.callee in _COUNTED_BUT_NOT_STORED
        else Moment(0)
        if place.callee in _AGREEING
        else None
    )


def exact(model: Any, place: Place) -> Moment | None:
    """One at which the env, its wrappers and all callbacks have also seen the same steps."""
    if place.loop.f_code.co_name != "collect_rollouts":
        return None
    if place.callee == "on_rollout_start" and place.is_entering:
        return BETWEEN_ROLLOUTS
    if place.callee == "step" and (place.is_entering or envs.is_waiting_for_workers(model.env)):
        return _in_rollout(0, place.variables(), DRAWN)
    return None


def is_between_gradient_steps(place: Place) -> bool:
    """Offline: all callbacks have heard of the last one, and of nothing since."""
    return place.is_entering and place.callee in ("rollout", "on_training_end")


def stopped_by_callback(model: Any, step: Mapping[str, Any]) -> Moment | None:
    """``step`` is the callbacks' locals."""
    return _in_rollout(model.n_envs, step, PLAYED)


def _in_rollout(unstored_steps: int, variables: Mapping[str, Any], names: tuple[str, ...]) -> Moment | None:
    if not {*names, "num_collected_steps", "num_collected_episodes"} <= variables.keys():  # a loop of the user's own
        return None
    steps, episodes = variables["num_collected_steps"] - (unstored_steps > 0), variables["num_collected_episodes"]
    step = {name: variables[name] for name in names}
    return Moment(unstored_steps, True, Interruption(Position(steps, episodes, is_started=True), step))
