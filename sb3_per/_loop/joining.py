"""Gets a model into our loop, which unlike SB3's has a ``finally`` and publishes its phase.

A callback that needs our loop calls ``join`` while ``learn()`` sets itself up. That puts a stand-in for
``collect_rollouts`` on the model. When SB3's ``learn`` first calls the stand-in, it removes itself, runs our whole
loop, and then tells SB3's loop to stop. Where our loop is started directly, ``take_members`` removes the stand-in.
"""

from __future__ import annotations

from typing import Any

from stable_baselines3.common import off_policy_algorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._loop.feeds import EnvFeed, RolloutSettings
from sb3_per._loop.loop import Loop
from sb3_per._loop.runs import Member
from sb3_per._loop.stand_ins import put_stand_in, remove_stand_in

_METHOD = "collect_rollouts"
_NO_MORE_ROLLOUTS = RolloutReturn(0, 0, continue_training=False)


class _Entrance:
    """The stand-in for ``collect_rollouts``, with the members that have joined one call of ``learn()``."""

    def __init__(self, model: OffPolicyAlgorithm) -> None:
        self._model = model
        self._start_time = model.start_time  # SB3 sets it anew in each learn()
        self.replaced = vars(model).get(_METHOD)  # a patch of the user's, which is put back afterwards
        self.members: list[Member] = []

    @property
    def is_stale(self) -> bool:
        """Whether this entrance is left from an earlier ``learn()``, which raised before its first rollout."""
        return self._model.start_time != self._start_time

    def __call__(self, *args: Any, **kwargs: Any) -> RolloutReturn:
        model = self._model
        members = take_members(model)
        if self.is_stale:
            return model.collect_rollouts(*args, **kwargs)
        settings = RolloutSettings(*args, **kwargs)
        is_in_sb3s_learn = settings.callback.globals is vars(off_policy_algorithm)
        if not is_in_sb3s_learn:
            raise own_loop_error(model)
        _run_loop(model, settings.callback, settings.log_interval, members)
        return _NO_MORE_ROLLOUTS


def join(model: OffPolicyAlgorithm, member: Member, is_first: bool = False) -> None:
    """Make the ``learn()`` that is setting itself up run in our loop, with ``member`` in it.

    A callback calls this from its ``_init_callback``.

    :param is_first: whether the member's context is entered before those of the others
    """
    entrance = vars(model).get(_METHOD)
    if not isinstance(entrance, _Entrance) or entrance.is_stale:
        take_members(model)
        entrance = _Entrance(model)
        put_stand_in(model, _METHOD, entrance)
    if member in entrance.members:
        return
    if is_first:
        entrance.members.insert(0, member)
    else:
        entrance.members.append(member)


def take_members(model: OffPolicyAlgorithm) -> list[Member]:
    """Remove the stand-in from the model, and return the members that have joined this call of ``learn()``."""
    entrance = vars(model).get(_METHOD)
    if not isinstance(entrance, _Entrance):
        return []
    remove_stand_in(model, _METHOD)
    if entrance.replaced is not None:
        vars(model)[_METHOD] = entrance.replaced
    return [] if entrance.is_stale else entrance.members


def run_if_not_entered(callback: BaseCallback) -> None:
    """Run our loop for a ``learn()`` of no steps, in which SB3 never calls the stand-in.

    A callback that has joined calls this from its ``_on_training_end``.
    """
    model = getattr(callback, "model", None)
    if model is None:  # RL Zoo ends training after an exception too, which may have come before the callback's start
        return
    members = take_members(model)
    if members and model.num_timesteps >= model._total_timesteps:
        root = callback.locals.get("callback", callback)
        _run_loop(model, root, log_interval=None, members=members)


def _run_loop(model: OffPolicyAlgorithm, root: BaseCallback, log_interval: int | None, members: list[Member]) -> None:
    """Run our loop inside SB3's ``learn``, which tells the callbacks of the start and the end itself."""
    loop = Loop(EnvFeed(model), root, log_interval)
    with loop.joined_by(members):
        loop.train(model._total_timesteps)


def own_loop_error(model: OffPolicyAlgorithm) -> TypeError:
    """Return the error for a model whose ``learn()`` has a loop of its own, so that it cannot enter ours."""
    return TypeError(
        f"this {type(model).__name__} is trained by a loop other than SB3's, in which checkpoints, resuming and "
        "cloning have no place. Let its learn() call super().learn(), and move the rest into a callback or train()"
    )
