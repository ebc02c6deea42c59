"""How a callback gets a model into our loop, which unlike SB3's has a ``finally`` and says what it is doing."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._loop.feeds import EnvFeed, RolloutSettings
from sb3_per._loop.loop import Loop
from sb3_per._loop.runs import Member
from sb3_per._loop.stand_ins import put_stand_in, remove_stand_in

_METHOD = "collect_rollouts"
_NO_MORE_ROLLOUTS = RolloutReturn(0, 0, continue_training=False)


class _Entrance:
    """Stands in for ``collect_rollouts``. When SB3's ``learn`` first calls it, it runs all of our loop."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.start_time = model.start_time  # tells this call of learn() from a later one
        self.replaced = vars(model).get(_METHOD)
        self.members: list[Member] = []

    def __call__(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        model = self._model
        members = take_members(model)
        if model.start_time != self.start_time:  # that call raised before its first rollout
            return model.collect_rollouts(*args, **kwargs)
        settings = RolloutSettings(*args, **kwargs)
        if settings.callback.globals is not vars(off_policy_algorithm):
            raise has_own_loop(model)
        _run_loop(model, settings.callback, settings.log_interval, members)
        return _NO_MORE_ROLLOUTS


def _run_loop(model: Any, callback: BaseCallback, log_interval: int | None, members: list[Member]) -> None:
    """SB3's ``learn`` tells the callbacks of the start and the end."""
    loop = Loop(EnvFeed(model), callback, log_interval)
    with loop.joined_by(members):
        loop.train(model._total_timesteps)


def run_if_not_entered(callback: BaseCallback) -> None:
    """For a member's ``_on_training_end``: in a call of no steps, SB3 has never called the stand-in.

    RL Zoo also ends training after an exception, which may have come before the callback was given its model.
    """
    model = getattr(callback, "model", None)
    if model is None:
        return
    members = take_members(model)
    if members and model.num_timesteps >= model._total_timesteps:
        _run_loop(model, callback.locals.get("callback", callback), None, members)


def has_own_loop(model: object) -> TypeError:
    return TypeError(
        f"this {type(model).__name__} is trained by a loop other than SB3's, in which checkpoints, resuming and "
        "cloning have no place. Let its learn() call super().learn(), and move the rest into a callback or train()"
    )


def join(model: Any, member: Member, is_first: bool = False) -> None:
    """Call this while ``learn()`` sets itself up, as from a callback's ``_init_callback``."""
    entrance = vars(model).get(_METHOD)
    if not isinstance(entrance, _Entrance) or entrance.start_time != model.start_time:
        take_members(model)
        entrance = _Entrance(model)
        put_stand_in(model, _METHOD, entrance)
    if member not in entrance.members:
        entrance.members.insert(0 if is_first else len(entrance.members), member)


def take_members(model: Any) -> list[Member]:
    """Those that have joined this call of ``learn()``. The model is then as it was before."""
    entrance = vars(model).get(_METHOD)
    if not isinstance(entrance, _Entrance):
        return []
    remove_stand_in(model, _METHOD)
    if entrance.replaced is not None:
        vars(model)[_METHOD] = entrance.replaced
    return entrance.members if entrance.start_time == model.start_time else []
