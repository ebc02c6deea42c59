"""The policies with an LSTM between the features extractor and ``net_arch``."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from typing_extensions import Unpack

from sb3_per._networks import policies
from sb3_per._networks.branches import branches_of
from sb3_per._networks.hidden_states import States
from sb3_per._networks.network import HeadedQNetwork
from sb3_per._networks.noisy import fresh_noise
from sb3_per._networks.policies import DQNOptions, RainbowOptions
from sb3_per._util import checks

_SIZE = "lstm_hidden_size"
_LARGEST_SIZE = 8_192  # at which the two networks and their optimiser take 5 GB
# A policy's attribute: the state that it last returned to a caller who had passed none.
_UNCLAIMED_STATE = "_unclaimed_state"


class RecurrentPolicy(policies.BranchingPolicy):
    """The base of all policies with an LSTM. It carries the LSTM's state from one ``predict`` to the next."""

    q_net: HeadedQNetwork
    lstm_hidden_size: int

    def _build(self, lr_schedule: Schedule) -> None:
        is_for_arrays = self.features_extractor_class in (FlattenExtractor, NatureCNN)
        if isinstance(self.observation_space, spaces.Dict) and is_for_arrays:
            raise ValueError(f"Dict observations need 'MultiInputLstmPolicy', not {type(self).__name__}")
        super()._build(lr_schedule)

    def _more_parts(self) -> dict[str, Any]:
        return {**super()._more_parts(), _SIZE: self.lstm_hidden_size}

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), _SIZE: self.lstm_hidden_size}

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: States | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, States]:
        """Return the best action, and the state to pass with the next observation."""
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        values, next_state = self.step(obs, state, episode_start, deterministic)
        actions = branches_of(self.action_space).best_actions(values, self.action_space.dtype).numpy(force=True)
        if not is_batch:
            actions = actions.squeeze(0)
        return actions, next_state

    def step(
        self, obs: PyTorchObs, state: States | None, episode_start: npt.ArrayLike | None, deterministic: bool
    ) -> tuple[th.Tensor, States]:
        """Run the network for one step. Return its ``(B, n_actions)`` expected values and the next state."""
        some_obs = next(iter(obs.values())) if isinstance(obs, dict) else obs
        before = self._state_before(len(some_obs), state, episode_start)
        h, c = th.from_numpy(before).to(some_obs.device)
        noisy_layers = () if deterministic else self.q_net.noisy_layers
        with th.no_grad(), fresh_noise(noisy_layers):
            values, after = self.q_net.step(obs, (h, c))
        next_state = tuple(part.numpy(force=True) for part in after)
        vars(self)[_UNCLAIMED_STATE] = next_state if state is None else ()
        return values, next_state

    def _state_before(self, rows: int, state: States | None, episode_start: npt.ArrayLike | None) -> np.ndarray:
        """Return ``h`` and ``c`` as one float32 array, with zeros in the rows that start an episode."""
        shape = (2, 1, rows, self.lstm_hidden_size)
        before = np.zeros(shape, np.float32) if state is None else checks.numeric_array("state", state)
        starts = np.zeros(rows, bool) if episode_start is None else np.asarray(episode_start, bool).reshape(-1)
        if before.shape != shape or len(starts) != rows:
            raise ValueError(
                f"for {rows} observation(s), state must be None or the pair of {shape[1:]} arrays that predict() "
                f"returned, and episode_start must have a flag for each; got {before.shape} and {len(starts)} flag(s)"
            )
        is_in_mid_episode = episode_start is not None and not starts.all()
        if state is None and is_in_mid_episode:
            before = self._last_returned_state(shape)
        return np.where(starts[:, None], 0, before).astype(np.float32, copy=False)

    def _last_returned_state(self, shape: tuple[int, ...]) -> np.ndarray:
        """Serve a caller that says where episodes start but never passes a state, as sb3-contrib's evaluation does."""
        state = np.asarray(vars(self).get(_UNCLAIMED_STATE, ()))
        if state.shape != shape:
            raise ValueError(
                "predict() got no state in the middle of an episode, so the agent would forget its past: pass the "
                "state that the last call returned"
            )
        return state


def hidden_size_of(policy_class: type, keywords: Mapping[str, object]) -> int:
    """Return the size that such a policy's LSTM will have. The buffer needs it, and is built before the policy."""
    if _SIZE in keywords:
        return _checked_size(keywords[_SIZE])
    constructors = [vars(cls)["__init__"] for cls in policy_class.__mro__ if "__init__" in vars(cls)]
    for constructor in constructors:  # a subclass may have a default of its own
        parameters = inspect.signature(constructor).parameters
        if _SIZE in parameters:
            return _checked_size(parameters[_SIZE].default)
    raise TypeError(f"{policy_class.__name__} takes no {_SIZE}: derive it from a policy such as MlpLstmPolicy")


def _checked_size(size: object) -> int:
    return checks.integer(_SIZE, size, 1, _LARGEST_SIZE)


class _DQNWithLstm(RecurrentPolicy, policies.DuelingPolicy):
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        lstm_hidden_size: int = 128,
        dueling: bool = False,
        **options: Unpack[DQNOptions],
    ) -> None:
        """Build the two networks and the optimiser.

        :param lstm_hidden_size: the LSTM's size, at most 8,192
        :param dueling: whether the state's value and the actions' advantages get separate streams of layers
        :param options: those of SB3's ``DQNPolicy``: ``net_arch``, ``activation_fn``, ``features_extractor_class``,
            ``features_extractor_kwargs``, ``normalize_images``, ``optimizer_class`` and ``optimizer_kwargs``
        """
        self.lstm_hidden_size = _checked_size(lstm_hidden_size)
        super().__init__(observation_space, action_space, lr_schedule, dueling=dueling, **options)


class MlpLstmPolicy(_DQNWithLstm, policies.DuelingMlpPolicy):
    """DQN's ``MlpPolicy`` with an LSTM, which ``PrioritizedDQN`` builds for ``"MlpLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=False`` and those of DQN's policies, such as ``net_arch``.
    The LSTM reads the extractor's features, and not the last action or reward. The buffer stores its state in float16,
    as the extra ``lstm_state``, which is zeros for data that comes without one. ``q_net(obs)`` treats each observation
    as the first of an episode, except in a gradient step.

    ```python
    from sb3_per import MlpLstmPolicy, PrioritizedDQN

    model = PrioritizedDQN(MlpLstmPolicy, "CartPole-v1", policy_kwargs={"lstm_hidden_size": 64})
    obs = model.observation_space.sample()
    action, state = model.predict(obs)
    action, state = model.predict(obs, state)
    ```
    """


class CnnLstmPolicy(_DQNWithLstm, policies.DuelingCnnPolicy):
    """DQN's ``CnnPolicy`` with an LSTM, which ``PrioritizedDQN`` builds for ``"CnnLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=False`` and those of DQN's policies, such as ``net_arch``.

    ```python
    from stable_baselines3.common.envs import FakeImageEnv

    from sb3_per import CnnLstmPolicy, PrioritizedDQN

    model = PrioritizedDQN(CnnLstmPolicy, FakeImageEnv(), buffer_size=10_000, policy_kwargs={"dueling": True})
    ```
    """


class MultiInputLstmPolicy(_DQNWithLstm, policies.DuelingMultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with an LSTM, which ``PrioritizedDQN`` builds for ``"MultiInputLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=False`` and those of DQN's policies, such as ``net_arch``.

    ```python
    from stable_baselines3.common.envs import BitFlippingEnv

    from sb3_per import MultiInputLstmPolicy, PrioritizedDQN

    model = PrioritizedDQN(MultiInputLstmPolicy, BitFlippingEnv(), policy_kwargs={"lstm_hidden_size": 64})
    ```
    """


class _RainbowWithLstm(RecurrentPolicy, policies.RainbowPolicy):
    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        lstm_hidden_size: int = 128,
        **options: Unpack[RainbowOptions],
    ) -> None:
        """Build the two networks and the optimiser.

        :param lstm_hidden_size: the LSTM's size, at most 8,192
        :param options: those of ``RainbowMlpPolicy``
        """
        self.lstm_hidden_size = _checked_size(lstm_hidden_size)
        super().__init__(observation_space, action_space, lr_schedule, **options)


class RainbowMlpLstmPolicy(_RainbowWithLstm, policies.RainbowMlpPolicy):
    """``RainbowMlpPolicy`` with an LSTM, which ``Rainbow`` builds for ``"MlpLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=True`` and those of DQN's policies, such as ``net_arch``.

    ```python
    from sb3_per import Rainbow, RainbowMlpLstmPolicy

    model = Rainbow(RainbowMlpLstmPolicy, "CartPole-v1", policy_kwargs={"lstm_hidden_size": 64})
    ```
    """


class RainbowCnnLstmPolicy(_RainbowWithLstm, policies.RainbowCnnPolicy):
    """``RainbowCnnPolicy`` with an LSTM, which ``Rainbow`` builds for ``"CnnLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=True`` and those of DQN's policies, such as ``net_arch``.

    ```python
    from stable_baselines3.common.envs import FakeImageEnv

    from sb3_per import Rainbow, RainbowCnnLstmPolicy

    model = Rainbow(RainbowCnnLstmPolicy, FakeImageEnv(), buffer_size=10_000, policy_kwargs={"lstm_hidden_size": 256})
    ```
    """


class RainbowMultiInputLstmPolicy(_RainbowWithLstm, policies.RainbowMultiInputPolicy):
    """``RainbowMultiInputPolicy`` with an LSTM, which ``Rainbow`` builds for ``"MultiInputLstmPolicy"``.

    Its options are ``lstm_hidden_size=128``, ``dueling=True`` and those of DQN's policies, such as ``net_arch``.

    ```python
    from stable_baselines3.common.envs import BitFlippingEnv

    from sb3_per import Rainbow, RainbowMultiInputLstmPolicy

    model = Rainbow(RainbowMultiInputLstmPolicy, BitFlippingEnv(), policy_kwargs={"lstm_hidden_size": 64})
    ```
    """
