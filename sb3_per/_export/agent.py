"""All that lies between raw observations and the env's actions, as one torch module that an exporter can capture."""

from __future__ import annotations

from typing import cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_per._datasets.masks import KEY as MASK
from sb3_per._envs.masks import MaskFormat
from sb3_per._export.interface import STATE, Interface, Observed
from sb3_per._networks.branches import branches_of
from sb3_per._networks.recurrent import RecurrentPolicy


class Agent(nn.Module):
    """Does in torch what ``VecNormalize`` and a deterministic ``predict`` do in NumPy."""

    def __init__(self, policy: BasePolicy, interface: Interface) -> None:
        super().__init__()
        self.policy = policy
        self.interface = interface

    def forward(self, inputs: dict[str, th.Tensor]) -> tuple[th.Tensor, ...]:
        """Return the actions, followed by an LSTM's next state."""
        obs = self._observations(inputs)
        if isinstance(self.policy, RecurrentPolicy):
            h, c = (inputs[name] for name in STATE)
            values, next_state = self.policy.q_net.step(obs, (h, c))
            return self._best_actions(values, inputs), *next_state
        if self.interface.mask_format is not None:
            values = cast(DQNPolicy, self.policy).q_net(obs)
            return (self._best_actions(values, inputs),)
        return (self._in_env_units(self.policy._predict(obs, deterministic=True)),)

    def _observations(self, inputs: dict[str, th.Tensor]) -> PyTorchObs:
        parts = self.interface.observed
        if not self.interface.is_dict:
            return self._normalized(parts[0], inputs[parts[0].name])
        return {cast(str, part.key): self._normalized(part, inputs[part.name]) for part in parts}

    def _normalized(self, part: Observed, raw: th.Tensor) -> th.Tensor:
        """Scale in float64, as ``VecNormalize`` does: float32 would lose a small spread around a large mean."""
        normalizer = self.interface.normalizer
        if normalizer is None or part.moments is None:
            return raw
        mean = th.tensor(part.moments.mean, device=raw.device)
        deviation = th.tensor(np.sqrt(part.moments.var + normalizer.epsilon), device=raw.device)
        scaled = ((raw.double() - mean) / deviation).float()
        limit = float(normalizer.clip_obs)
        return scaled.clamp(-limit, limit)

    def _best_actions(self, values: th.Tensor, inputs: dict[str, th.Tensor]) -> th.Tensor:
        space = self.policy.action_space
        branches = branches_of(space)
        mask_format = self.interface.mask_format
        if mask_format is not None:
            allowed = inputs[MASK]
            if not self.interface.takes_separate_mask:
                allowed = _observed_masks(allowed, mask_format)
            values = branches.without_forbidden(values, allowed)
        return branches.best_actions(values, space.dtype)

    def _in_env_units(self, actions: th.Tensor) -> th.Tensor:
        space = self.policy.action_space
        actions = actions.reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        dtype = np.result_type(np.float32, space.dtype)  # that of predict's arithmetic
        low = th.tensor(space.low.astype(dtype), device=actions.device)
        if self.policy.squash_output:
            span = th.tensor((space.high - space.low).astype(dtype), device=actions.device)
            return low + (0.5 * (actions + 1.0)).to(low.dtype) * span
        high = th.tensor(space.high.astype(dtype), device=actions.device)
        return actions.to(low.dtype).maximum(low).minimum(high)


def _observed_masks(raw: th.Tensor, mask_format: MaskFormat) -> th.Tensor:
    """Read ``(B, n_actions)`` booleans from a Dict's masks. Of a stack of them, the newest counts."""
    n_actions = mask_format.n_actions
    depth = mask_format.depth
    allowed = raw.float() > 0.5
    is_stacked_by_columns = depth != n_actions and raw.shape[1:][-2:] == (n_actions, depth)
    if is_stacked_by_columns:
        allowed = allowed[..., -1]
    return allowed.reshape(raw.shape[0], -1)[:, -n_actions:]
