"""Saves and restores the model's env, with all that the model holds for its next step in it."""

from __future__ import annotations

from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch as th
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._checkpoints.resuming import envs
from sb3_per._envs.masks import MaskReader

_OF_ANY_MODEL = ("_last_obs", "_last_original_obs", "action_noise", "lr_schedule", "exploration_schedule")
_OF_AN_LSTM = ("_state", "_next_state")
_OF_GSDE = ("exploration_mat", "exploration_matrices")


class SavedActing(TypedDict):
    env: envs.SavedEnv
    model: dict[str, Any]  # attributes, by name
    gsde: dict[str, np.ndarray]  # the noise that has been drawn, by its attribute's name
    masks: np.ndarray | None  # those of the last observations
    masks_step: int | None  # num_timesteps when they were read; older checkpoints lack it


class Acting(NamedTuple):
    """Saves and restores where a model's acting stands. The model's env must be followed."""

    model: OffPolicyAlgorithm

    def state_dict(self) -> SavedActing:
        model = self.model
        assert model.env is not None
        noise = vars(model.actor.action_dist) if model.use_sde else {}
        state = SavedActing(
            env=envs.state_of(model.env),
            model={name: getattr(model, name) for name in _OF_ANY_MODEL + _OF_AN_LSTM if hasattr(model, name)},
            gsde={name: noise[name].numpy(force=True) for name in _OF_GSDE if name in noise},
            masks=None,
            masks_step=None,
        )
        reader = getattr(model, "_masks", None)
        if isinstance(reader, MaskReader):
            state["masks"] = reader.current
            state["masks_step"] = reader._step
        return state

    def load_state_dict(self, saved: SavedActing) -> None:
        """Restore the state, or raise ``InexactError`` and leave the model as it is if the env cannot be restored."""
        model = self.model
        assert model.env is not None
        envs.restore(model.env, saved["env"])
        vars(model).update(saved["model"])
        model._last_episode_starts = np.zeros(model.n_envs, bool)
        for name, array in saved["gsde"].items():
            setattr(model.actor.action_dist, name, th.tensor(array, device=model.device))
        if saved["masks"] is not None:
            step = saved.get("masks_step")
            reader = MaskReader(model.env)
            reader.set_current(saved["masks"], model.num_timesteps if step is None else step)
            vars(model)["_masks"] = reader
