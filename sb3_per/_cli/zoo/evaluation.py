"""The command's evaluations: with an epsilon of their own, and reports of their progress."""

from __future__ import annotations

import time
from typing import Any

from rl_zoo3.callbacks import TrialEvalCallback
from stable_baselines3.common.callbacks import EvalCallback

from sb3_per._util import checks
from sb3_per._util.patching import temporarily

_SECONDS_BETWEEN_REPORTS = 10.0


class Evaluation(EvalCallback):
    def __init__(self, *args: Any, epsilon: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._epsilon = None if epsilon is None else checks.number("eval_epsilon", epsilon, 0, 1)
        self.deterministic &= epsilon is None
        self._steps, self._reported_at = 0, 0.0

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """SB3 calls this at each step of an evaluation. Lines, unlike a bar, also reach a cluster's log file."""
        super()._log_success_callback(locals_, globals_)
        self._steps += 1
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            done = f"{len(locals_['episode_rewards'])} of {self.n_eval_episodes} episodes"
            print(f"Evaluating at step {self.num_timesteps:,}: {done} done, {self._steps:,} steps played", flush=True)
            self._reported_at = time.monotonic()

    def _on_step(self) -> bool:
        self._steps, self._reported_at = 0, time.monotonic()
        if self._epsilon is None or not hasattr(self.model, "exploration_rate"):
            return super()._on_step()
        with temporarily(self.model, exploration_rate=self._epsilon):
            return super()._on_step()


class TrialEvaluation(TrialEvalCallback, Evaluation):
    """The Zoo's class reaches ours through ``super()``."""
