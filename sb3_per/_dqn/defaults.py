"""The values of the arguments that a user leaves out. benchmarks/learning/defaults.py measures them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn.policies import DQNPolicy, MultiInputPolicy

from sb3_per._networks import policies, recurrent
from sb3_per._networks.layers import NormedReLU, StandardizingDictExtractor, StandardizingExtractor
from sb3_per._store.layout import subspaces

SB3S = {
    "learning_rate": 1e-4,
    "learning_starts": 100,
    "batch_size": 32,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "exploration_initial_eps": 1.0,
    "exploration_final_eps": 0.05,
}

# A user's own policy class may have a network of its own in mind, so only these get ours.
_ARRAY_POLICIES = (
    DQNPolicy,
    policies.DuelingMlpPolicy,
    policies.RainbowMlpPolicy,
    recurrent.MlpLstmPolicy,
    recurrent.RainbowMlpLstmPolicy,
)
_DICT_POLICIES = (
    MultiInputPolicy,
    policies.DuelingMultiInputPolicy,
    policies.RainbowMultiInputPolicy,
    recurrent.MultiInputLstmPolicy,
    recurrent.RainbowMultiInputLstmPolicy,
)
_NETWORK_KEYWORDS = {"net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs"}


@dataclasses.dataclass
class LateDecay:
    """A learning rate that stays at ``start``, and falls to ``end`` late in a call of ``learn``.

    At a constant rate, a policy that has been learned is often lost again. A rate that falls all along learns less.
    Saved models name this class.
    """

    start: float
    end: float
    last_share: float
    first_step: int = 0
    last_step: int = 1

    def __call__(self, progress_remaining: float) -> float:
        share_of_call = 1 - self.first_step / self.last_step  # SB3 counts progress over all calls together
        rate = self.start * min(progress_remaining / (self.last_share * share_of_call), 1.0)
        return max(rate, self.end)

    def begin_call(self, first_step: int, last_step: int) -> None:
        """Note the steps of a call. One that resumes another has the same last step, and changes nothing."""
        is_resumed = first_step > 0 and last_step == self.last_step
        if first_step < last_step and not is_resumed:
            self.first_step = first_step
            self.last_step = last_step


def has_images(space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> bool:
    """Tell whether any observation is an image: to SB3, or by its three axes where the policy is set up for that."""
    takes_any_planes = "features_extractor_class" in policy_kwargs or not policy_kwargs.get("normalize_images", True)
    return any(is_image_space(part, normalized_image=takes_any_planes) for part in subspaces(space).values())


def for_small_tasks(is_recurrent: bool) -> dict[str, Any]:
    """Give the settings that replace the published ones where no observation is an image."""
    settings = {
        "learning_rate": LateDecay(start=1e-3, end=5e-5, last_share=0.3),
        "learning_starts": 100,
        "target_update_interval": 250,
        "exploration_fraction": 0.2,
    }
    if not is_recurrent:  # an LSTM's batch counts whole sequences
        settings["batch_size"] = 128
    return settings


def small_network(policy_class: type, space: spaces.Space, policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Give the policy's keywords for our default network, or none if the user has chosen any part of a network."""
    is_dict = isinstance(space, spaces.Dict)
    suited = _DICT_POLICIES if is_dict else _ARRAY_POLICIES
    if policy_class not in suited or _NETWORK_KEYWORDS & policy_kwargs.keys():
        return {}
    return {
        "net_arch": [128, 128],
        "activation_fn": NormedReLU,
        "features_extractor_class": StandardizingDictExtractor if is_dict else StandardizingExtractor,
    }


def n_steps_or(default: int, n_steps: int | None, replay_buffer_kwargs: Mapping[str, Any] | None) -> int:
    """Choose a model's ``n_steps``. An algorithm's default yields to the buffer's keyword, to which 1 defers."""
    if n_steps is not None:
        return n_steps
    if "n_steps" in (replay_buffer_kwargs or {}):
        return 1
    return default
