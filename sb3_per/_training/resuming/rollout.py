"""Where acting was when a run stopped, and finishing the rollout from there."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import RolloutReturn

from sb3_per._buffers.buffer import store_of
from sb3_per._training.feeds import EnvFeed, RolloutSettings
from sb3_per._training.loop import Loop, Position, Step
from sb3_per._training.masks import MaskReader
from sb3_per._training.resuming import envs
from sb3_per._training.resuming.callbacks import depth_first

DRAWN = ("actions", "buffer_actions", "train_freq", "learning_starts")  # a rollout keeps the last two from its start
PLAYED = (*DRAWN, "new_obs", "rewards", "dones", "infos")
_OF_THE_MODEL = ("_last_obs", "_last_original_obs", "action_noise", "lr_schedule", "exploration_schedule")
_OF_AN_LSTM = ("_state", "_next_state")
_OF_RETURNS = ("gamma", "n_steps")
_OF_GSDE = ("exploration_mat", "exploration_matrices")


class Interruption(NamedTuple):
    """``step`` is empty at the start of a rollout, and otherwise has the names in ``DRAWN`` or in ``PLAYED``."""

    position: Position
    step: Step


class Acting(NamedTuple):
    """The env, and all that the model holds for its next step in it."""

    model: Any

    def state_dict(self) -> dict[str, Any]:
        model, masks = self.model, getattr(self.model, "_masks", None)
        noise = vars(model.actor.action_dist) if model.use_sde else {}
        return {
            "env": envs.state_of(model.env),
            "model": {name: getattr(model, name) for name in _OF_THE_MODEL + _OF_AN_LSTM if hasattr(model, name)},
            "gsde": {name: noise[name].numpy(force=True) for name in _OF_GSDE if name in noise},
            "masks": masks.current if isinstance(masks, MaskReader) else None,
            "masks_step": masks._step if isinstance(masks, MaskReader) else None,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        model = self.model
        envs.restore(model.env, saved["env"])
        vars(model).update(saved["model"], _last_episode_starts=np.zeros(model.n_envs, bool))
        for name, array in saved["gsde"].items():
            setattr(model.actor.action_dist, name, th.tensor(array, device=model.device))
        if saved["masks"] is not None:
            model._masks = MaskReader(model.env)
            model._masks.set_current(saved["masks"], saved.get("masks_step", model.num_timesteps))


class ReplaySettings(NamedTuple):
    """Those that a callback may have assigned to the buffer, and that starting ``learn()`` would overwrite."""

    model: Any

    def _exponents(self) -> dict[str, Any]:
        options = store_of(self.model.replay_buffer).options
        return {"alpha": options.alpha.setting, "beta": options.beta.setting}

    def state_dict(self) -> dict[str, Any]:
        pairs = {name: (getattr(self.model, name), getattr(self.model.replay_buffer, name)) for name in _OF_RETURNS}
        return {"returns": pairs, "exponents": self._exponents()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, (of_model, of_buffer) in saved["returns"].items():
            if getattr(self.model, name) == of_model:  # or else the user has changed it since loading
                setattr(self.model.replay_buffer, name, of_buffer)
        for name, setting in saved["exponents"].items():
            if callable(setting) or callable(self._exponents()[name]):  # the buffer's file has all other kinds
                setattr(self.model.replay_buffer, name, setting)


class _Remainder(EnvFeed):
    """It serves stock algorithms too, so it renews gSDE's noise."""

    drawn: tuple[Any, ...] = ()

    def draw(self, steps: int) -> tuple[Any, ...]:
        if self.drawn:
            drawn, self.drawn = self.drawn, ()
            return drawn
        model = self.model
        if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
            model.actor.reset_noise(model.n_envs)
        return super().draw(steps)


def finish(model: Any, interruption: Interruption, settings: RolloutSettings) -> RolloutReturn:
    (position, step), feed = interruption, _Remainder(model, settings)
    loop = Loop(feed, settings.callback, settings.log_interval)
    feed.locals.update(step)
    if "dones" in step:  # the callbacks have heard of it
        model.num_timesteps += model.n_envs
        for callback in depth_first(settings.callback):
            callback.num_timesteps = model.num_timesteps
        settings.callback.update_locals(feed.locals)
        position = Position(position.steps + 1, position.episodes + loop.finish_step(feed.locals), is_started=True)
    elif step:
        feed.drawn = step["actions"], step["buffer_actions"]
    return loop.collect_rollouts(position)
