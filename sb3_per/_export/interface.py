"""What an exported file takes and gives, by name."""

from __future__ import annotations

import dataclasses

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per._datasets.masks import KEY as MASK
from sb3_per._dqn.dqn import PrioritizedDQN
from sb3_per._envs.masks import MaskFormat
from sb3_per._envs.statistics import normalizer_of
from sb3_per._networks.recurrent import RecurrentPolicy
from sb3_per._networks.weights import uncompiled
from sb3_per._store.layout import subspaces

OBS = "obs"
ACTION = "action"
STATE = ("h", "c")
NEXT_STATE = ("next_h", "next_c")

Arrays = dict[str, np.ndarray]  # a file's inputs or outputs


@dataclasses.dataclass(frozen=True)
class Observed:
    """The whole observation, or one part of a Dict."""

    key: str | None  # in the Dict
    name: str  # of the file's input
    space: spaces.Space
    moments: RunningMeanStd | None  # by which VecNormalize scales it


@dataclasses.dataclass(frozen=True)
class Interface:
    """The inputs and outputs of a model's file."""

    observed: list[Observed]
    normalizer: VecNormalize | None
    mask_format: MaskFormat | None  # None for a model without masks
    lstm_hidden_size: int  # 0 for a model without an LSTM

    @property
    def is_dict(self) -> bool:
        return self.observed[0].key is not None

    @property
    def takes_separate_mask(self) -> bool:
        """Whether the mask is an input of its own, and no part of the observation."""
        return self.mask_format is not None and all(part.key != MASK for part in self.observed)

    @property
    def output_names(self) -> list[str]:
        return [ACTION, *NEXT_STATE] if self.lstm_hidden_size else [ACTION]


def interface_of(model: OffPolicyAlgorithm) -> Interface:
    """Work out what a model's file takes and gives."""
    reserved_names = {ACTION}
    lstm_hidden_size = 0
    policy = uncompiled(model.policy)
    if isinstance(policy, RecurrentPolicy):
        lstm_hidden_size = policy.lstm_hidden_size
        reserved_names.update(STATE, NEXT_STATE)

    mask_format = None
    if isinstance(model, PrioritizedDQN) and model.action_masking:
        mask_format = MaskFormat.of(model)

    normalizer = normalizer_of(model)
    parts = subspaces(model.observation_space)
    observed = []
    for key, space in parts.items():
        name = OBS if key is None else str(key)
        # No two of a file's inputs and outputs can have the same name.
        while name in reserved_names or (name != key and name in parts):
            name = f"{OBS}_{name}"
        observed.append(Observed(key, name, space, _moments_for(normalizer, key, space)))
    return Interface(observed, normalizer, mask_format, lstm_hidden_size)


def _moments_for(normalizer: VecNormalize | None, key: str | None, space: spaces.Space) -> RunningMeanStd | None:
    if normalizer is None or not normalizer.norm_obs:
        return None
    if not isinstance(normalizer.obs_rms, dict):
        moments = normalizer.obs_rms
    elif key in (normalizer.norm_obs_keys or ()):
        moments = normalizer.obs_rms[key]
    else:
        return None
    if moments.mean.shape != space.shape:
        raise ValueError(
            f"VecNormalize scales observations of shape {moments.mean.shape}, and a wrapper outside it then gives them "
            f"the shape {space.shape}, which the file cannot do in that order: train with VecNormalize as the "
            "outermost wrapper, as in VecNormalize(VecFrameStack(env, 4))"
        )
    return moments
