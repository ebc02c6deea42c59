"""Where acting was when a run stopped."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_per._buffers.buffer import store_of
from sb3_per._checkpoints.resuming import envs
from sb3_per._envs.masks import MaskReader

_OF_THE_MODEL = ("_last_obs", "_last_original_obs", "action_noise", "lr_schedule", "exploration_schedule")
_OF_AN_LSTM = ("_state", "_next_state")
_OF_RETURNS = ("gamma", "n_steps")
_OF_GSDE = ("exploration_mat", "exploration_matrices")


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
