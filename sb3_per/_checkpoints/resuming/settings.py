"""Saves and restores the buffer's settings that a callback may have assigned, and that ``learn()`` would overwrite."""

from __future__ import annotations

from typing import NamedTuple, TypedDict

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from sb3_per._buffers.access import our_buffer
from sb3_per._buffers.buffer import store_of

_OF_RETURNS = ("gamma", "n_steps")


class SavedSettings(TypedDict):
    returns: dict[str, tuple[object, object]]  # for gamma and n_steps: the model's value and the buffer's
    exponents: dict[str, object]  # for alpha and beta: a number or a schedule


class ReplaySettings(NamedTuple):
    """Saves and restores ``gamma``, ``n_steps``, ``alpha`` and ``beta`` of a model's buffer."""

    model: OffPolicyAlgorithm

    def state_dict(self) -> SavedSettings:
        buffer = self.model.replay_buffer
        returns = {name: (getattr(self.model, name), getattr(buffer, name)) for name in _OF_RETURNS}
        return SavedSettings(returns=returns, exponents=self._exponents())

    def load_state_dict(self, saved: SavedSettings) -> None:
        buffer = self.model.replay_buffer
        for name, (of_model, of_buffer) in saved["returns"].items():
            if getattr(self.model, name) == of_model:  # or else the user has changed it since loading
                setattr(buffer, name, of_buffer)
        for name, setting in saved["exponents"].items():
            # The buffer's file has held any setting but a function, and the model may have put a function in its place.
            if callable(setting) or callable(self._exponents()[name]):
                setattr(buffer, name, setting)

    def _exponents(self) -> dict[str, object]:
        options = store_of(our_buffer(self.model, "a checkpoint")).options
        return {"alpha": options.alpha.setting, "beta": options.beta.setting}
