"""The command's evaluations: with the env's masks, and with an epsilon of their own."""

from __future__ import annotations

from typing import Any

from rl_zoo3.callbacks import TrialEvalCallback

from sb3_per._training.evaluation import MaskedEvalCallback
from sb3_per._training.stock.patching import temporarily
from sb3_per._util import checks


class Evaluation(MaskedEvalCallback):
    def __init__(self, *args: Any, epsilon: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._epsilon = None if epsilon is None else checks.number("eval_epsilon", epsilon, 0, 1)
        self.deterministic &= epsilon is None

    def _on_step(self) -> bool:
        if self._epsilon is None or not hasattr(self.model, "exploration_rate"):
            return super()._on_step()
        with temporarily(self.model, exploration_rate=self._epsilon):
            return super()._on_step()


class TrialEvaluation(TrialEvalCallback, Evaluation):
    """The Zoo's class reaches ours through ``super()``."""
