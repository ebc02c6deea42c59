"""Several small networks that learn side by side, as one batched product."""

from __future__ import annotations

import numpy as np
import torch as th

from sb3_per._offline.estimate.encoding import as_floats

_WIDTH = 64
N_FEATURES = 1 + 2 * _WIDTH
BATCH_SIZE = 128
_LEARNING_RATE = 0.01
_CAN_FUSE = th.__version__ >= "2.4"  # on the CPU


class Ensemble:
    """``K`` networks with two hidden layers each. They draw nothing from torch's global generator.

    :param inputs: ``(B, inputs)`` typical rows, by whose size the first layer is scaled
    """

    def __init__(self, n_members: int, inputs: th.Tensor, n_outputs: int, rng: np.random.Generator) -> None:
        def uniform(limit: float, rows: int, columns: int) -> th.Tensor:
            return as_floats(rng.uniform(-limit, limit, (n_members, rows, columns))).requires_grad_()

        energy = max(inputs.square().sum(dim=1).mean().item(), 1.0)
        self._weights = [
            uniform((3 / energy) ** 0.5, inputs.shape[1], _WIDTH),
            uniform((3 / _WIDTH) ** 0.5, _WIDTH, _WIDTH),
            uniform(0.01, _WIDTH, n_outputs),
        ]
        self._biases = [uniform(1.0, 1, _WIDTH), uniform(0.1, 1, _WIDTH), uniform(0.0, 1, n_outputs)]
        self._optimizer = th.optim.Adam(self._weights + self._biases, fused=_CAN_FUSE)

    def outputs(self, inputs: th.Tensor) -> th.Tensor:
        """Map ``(K, B, inputs)`` to ``(K, B, outputs)``."""
        first = th.baddbmm(self._biases[0], inputs, self._weights[0]).relu_()
        second = th.baddbmm(self._biases[1], first, self._weights[1]).relu_()
        return th.baddbmm(self._biases[2], second, self._weights[2])

    def learn(self, loss: th.Tensor, progress: float) -> None:
        """Take one gradient step, at a rate that falls as ``progress`` goes from 0 to 1."""
        self._optimizer.param_groups[0]["lr"] = _LEARNING_RATE * (1 - 0.9 * progress)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()

    @th.no_grad()
    def features(self, member: int, inputs: th.Tensor) -> th.Tensor:
        """Return a column of ones and both hidden layers of one member, as ``(B, N_FEATURES)``."""
        first = th.addmm(self._biases[0][member], inputs, self._weights[0][member]).relu_()
        second = th.addmm(self._biases[1][member], first, self._weights[1][member]).relu_()
        return th.cat([inputs.new_ones(len(inputs), 1), second, first], dim=1)

    @th.no_grad()
    def first_head(self, member: int) -> th.Tensor:
        """Return the coefficients that turn a member's ``features`` into its first output."""
        weights = self._weights[2][member, :, 0]
        return th.cat([self._biases[2][member, :, 0], weights, th.zeros_like(weights)])
