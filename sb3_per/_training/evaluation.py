"""Evaluating a model that needs its env's action masks."""

from __future__ import annotations

from typing import Any

from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from sb3_per._training.masks import MaskReader
from sb3_per._util.patching import Overlay, with_globals
from sb3_per._util.public import public


class MaskingEnv(VecEnvWrapper):
    """Keeps up with its env's masks, once a model has asked for that."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self._reader: MaskReader | None = None

    def serve(self, model: Any) -> Any:
        """A stand-in for the model, whose ``predict`` needs no masks."""
        if not getattr(model, "action_masking", False):
            return model
        reader = self._reader = MaskReader(self.venv)
        return Overlay(
            model, predict=lambda *args, **kwargs: model.predict(*args, action_masks=reader.current, **kwargs)
        )

    def reset(self) -> Any:
        obs = self.venv.reset()
        if self._reader is not None:
            self._reader.after_reset(obs)
        return obs

    def step_wait(self) -> Any:
        obs, rewards, dones, infos = self.venv.step_wait()
        if self._reader is not None:
            self._reader.after_step(obs, dones, infos)
        return obs, rewards, dones, infos


def _evaluate_with_masks(model: Any, env: VecEnv, **kwargs: Any) -> Any:
    masking = MaskingEnv(env)
    return evaluate_policy(masking.serve(model), masking, **kwargs)


@public
class MaskedEvalCallback(EvalCallback):
    """SB3's ``EvalCallback``, with the same arguments, for a model with ``action_masking``.

    It reads the evaluation env's masks from wherever training would.
    """

    def _on_step(self) -> bool:
        if self.eval_freq <= 0 or self.n_calls % self.eval_freq:
            return True
        return with_globals(vars(EvalCallback)["_on_step"], evaluate_policy=_evaluate_with_masks)(self)
