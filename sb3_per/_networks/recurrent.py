"""The policies with an LSTM between the features extractor and ``net_arch``."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_per._networks import policies
from sb3_per._networks.branches import branches_of
from sb3_per._networks.network import HeadedQNetwork
from sb3_per._networks.noisy import fresh_noise
from sb3_per._util import checks

_SIZE = "lstm_hidden_size"
_LARGEST_SIZE = 8_192  # at which the two networks and their optimiser take 5 GB
States = tuple[np.ndarray, ...]  # h and c, each (1, n_envs, lstm_hidden_size)


class RecurrentPolicy(policies.BranchingPolicy):
    q_net: HeadedQNetwork

    def __init__(self, *args: Any, lstm_hidden_size: int = 128, **kwargs: Any) -> None:
        self.lstm_hidden_size = checks.integer("lstm_hidden_size", lstm_hidden_size, 1, _LARGEST_SIZE)
        super().__init__(*args, **kwargs)

    def _build(self, lr_schedule: Any) -> None:
        is_for_arrays = self.features_extractor_class in (FlattenExtractor, NatureCNN)
        if isinstance(self.observation_space, spaces.Dict) and is_for_arrays:
            raise ValueError(f"Dict observations need 'MultiInputLstmPolicy', not {type(self).__name__}")
        super()._build(lr_schedule)

    def _more_parts(self) -> dict[str, Any]:
        return {**super()._more_parts(), "lstm_hidden_size": self.lstm_hidden_size}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "lstm_hidden_size": self.lstm_hidden_size}

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: States | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, States]:
        """The best action, and the state to pass with the next observation."""
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        values, state = self.step(obs, state, episode_start, deterministic)
        actions = branches_of(self.action_space).best_actions(values, self.action_space.dtype).numpy(force=True)
        return actions if is_batch else actions.squeeze(0), state

    def step(self, obs: PyTorchObs, state: Any, episode_start: Any, deterministic: bool) -> tuple[th.Tensor, States]:
        """The expected values, and the next state."""
        some = next(iter(obs.values())) if isinstance(obs, dict) else obs
        shape = (2, 1, len(some), self.lstm_hidden_size)
        before = np.zeros(shape, np.float32) if state is None else checks.numeric_array("state", state)
        starts = np.zeros(len(some), bool) if episode_start is None else np.asarray(episode_start, bool).reshape(-1)
        if before.shape != shape or len(starts) != len(some):
            raise ValueError(
                f"for {len(some)} observation(s), state must be None or the pair of {shape[1:]} arrays that predict() "
                f"returned, and episode_start must have a flag for each; got {before.shape} and {len(starts)} flag(s)"
            )
        if state is None and episode_start is not None and not starts.all():
            before = self._forgotten_state(shape)
        h, c = th.from_numpy(np.where(starts[:, None], 0, before).astype(np.float32, copy=False)).to(some.device)
        with th.no_grad(), fresh_noise(() if deterministic else self.q_net.noisy_layers):
            values, after = self.q_net.step(obs, (h, c))
        next_state = tuple(one.numpy(force=True) for one in after)
        vars(self)["_unclaimed_state"] = next_state if state is None else ()
        return values, next_state

    def _forgotten_state(self, shape: tuple[int, ...]) -> np.ndarray:
        """For a caller that says where episodes start, but never passes the state, as sb3-contrib's evaluation does."""
        state = np.asarray(vars(self).get("_unclaimed_state", ()))
        if state.shape != shape:
            raise ValueError(
                "predict() got no state in the middle of an episode, so the agent would forget its past: pass the "
                "state that the last call returned"
            )
        return state


def hidden_size_of(policy_class: type, keywords: Mapping[str, Any]) -> int:
    """For the buffer, which is built before the policy. A subclass may have a default of its own."""
    found = (
        inspect.signature(vars(cls).get("__init__", lambda: 0)).parameters.get(_SIZE) for cls in policy_class.__mro__
    )
    return checks.integer(_SIZE, keywords.get(_SIZE, next(filter(None, found)).default), 1, _LARGEST_SIZE)


class _PlainByDefault(RecurrentPolicy):
    def __init__(self, *args: Any, dueling: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, dueling=dueling, **kwargs)


class MlpLstmPolicy(_PlainByDefault, policies.DuelingMlpPolicy):
    """DQN's ``MlpPolicy`` with an LSTM. It takes the same arguments, ``lstm_hidden_size=128`` and ``dueling=False``."""


class CnnLstmPolicy(_PlainByDefault, policies.DuelingCnnPolicy):
    """The same for DQN's ``CnnPolicy``."""


class MultiInputLstmPolicy(_PlainByDefault, policies.DuelingMultiInputPolicy):
    """The same for DQN's ``MultiInputPolicy``."""


class RainbowMlpLstmPolicy(RecurrentPolicy, policies.RainbowMlpPolicy):
    """``Rainbow``'s ``MlpLstmPolicy``. It takes the arguments of its ``MlpPolicy``, and ``lstm_hidden_size=128``."""


class RainbowCnnLstmPolicy(RecurrentPolicy, policies.RainbowCnnPolicy):
    """The same for ``CnnLstmPolicy``."""


class RainbowMultiInputLstmPolicy(RecurrentPolicy, policies.RainbowMultiInputPolicy):
    """The same for ``MultiInputLstmPolicy``."""
