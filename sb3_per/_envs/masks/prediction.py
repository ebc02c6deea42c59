"""Finds the masks for a call of ``predict``, and refuses predictions that would pass them by."""

from __future__ import annotations

from typing import NoReturn, Protocol

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_per._datasets.masks import KEY
from sb3_per._envs.masks.formats import (
    BranchedModel,
    DictObservation,
    MaskFormat,
    is_in,
    scales_masks,
    unreadable_error,
)
from sb3_per._networks.network import n_rows_of
from sb3_per._util import checks

NO_MASKS = (
    "this model has action_masking=True, so it cannot choose without a mask: pass the env's as "
    "model.predict(obs, action_masks=...), or np.ones(n_actions) to allow every action. To evaluate it, use any "
    "EvalCallback in learn(), or sb3-contrib's evaluate_policy for an env with action_masks()"
)


class _PredictingModel(BranchedModel, Protocol):
    observation_space: spaces.Space

    def get_vec_normalize_env(self) -> VecNormalize | None: ...


def for_prediction(model: _PredictingModel, obs: object, given: ArrayLike | None, tensors: PyTorchObs) -> np.ndarray:
    """Return the ``(count, n_actions)`` masks that a prediction has to obey.

    :param obs: the observation, as ``predict`` got it. It must hold the masks if none are given.
    :param given: the argument ``action_masks`` of ``predict``
    :param tensors: the batch that the policy has made of ``obs``, whose length is ``count``
    """
    mask_format = MaskFormat.of(model)
    count = n_rows_of(tensors)
    if given is not None:
        masks = mask_format.checked(given, count, "action_masks")
    else:
        assert is_in(obs)
        masks = _in_observation(model, mask_format, obs, count)
    mask_format.check_allows_some(masks)
    return masks


def _in_observation(model: _PredictingModel, mask_format: MaskFormat, obs: DictObservation, count: int) -> np.ndarray:
    normalizer = model.get_vec_normalize_env()
    if scales_masks(normalizer):
        return mask_format.in_normalized(obs, count, normalizer)
    if not _seems_raw(checks.numeric_array(KEY, obs[KEY]), model.observation_space):
        raise unreadable_error("it seems normalised, and this model has no VecNormalize")
    return mask_format.in_raw(obs, count)


def _seems_raw(values: np.ndarray, observation_space: spaces.Space) -> bool:
    """Return whether an observation's masks are zeros and ones, or other whole numbers that their space allows."""
    if values.dtype.kind != "f" or np.isin(values, (0, 1)).all():
        return True
    assert isinstance(observation_space, spaces.Dict)
    space = observation_space[KEY]
    lowest = np.min(getattr(space, "low", 0))
    highest = np.max(getattr(space, "high", 1))
    return bool((values % 1 == 0).all() and lowest <= values.min() and values.max() <= highest)


def refuse_predictions(policy: DQNPolicy) -> None:
    """Make a masked model's policy and its networks refuse to choose actions, since only the model applies masks."""
    for part in (policy, policy.q_net, policy.q_net_target):
        vars(part)["predict"] = _predict_without_masks
        vars(part)["_predict"] = _predict_without_masks  # which the policy's forward calls, and so torch's exporters


def _predict_without_masks(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError(f"a policy knows no masks, and {NO_MASKS}. To export it, call export_onnx")
