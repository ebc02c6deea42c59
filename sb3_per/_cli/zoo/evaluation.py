"""The command's evaluations, which may have an exploration rate of their own, and report their progress."""

from __future__ import annotations

import time
from typing import Any

from rl_zoo3.callbacks import TrialEvalCallback
from stable_baselines3.common.callbacks import EvalCallback

from sb3_per._util import checks
from sb3_per._util.patching import temporarily

_SECONDS_BETWEEN_REPORTS = 10.0


class Evaluation(EvalCallback):
    """SB3's callback, with one more keyword.

    :param epsilon: the setting ``eval_epsilon``, which is the model's exploration rate while it is evaluated
    """

    def __init__(self, *args: Any, epsilon: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._epsilon = None
        if epsilon is not None:
            self._epsilon = checks.number("eval_epsilon", epsilon, 0, 1)
            self.deterministic = False
        self._steps = 0  # of the evaluation under way
        self._reported_at = 0.0

    def _on_step(self) -> bool:
        self._steps = 0
        self._reported_at = time.monotonic()
        if self._epsilon is None or not hasattr(self.model, "exploration_rate"):
            return super()._on_step()
        with temporarily(self.model, exploration_rate=self._epsilon):
            return super()._on_step()

    def _log_success_callback(self, locals_: dict[str, Any], globals_: dict[str, Any]) -> None:
        """Report the progress now and then. SB3 calls this at each step of an evaluation."""
        super()._log_success_callback(locals_, globals_)
        self._steps += 1
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            # A line, unlike a bar, also reaches the file in which a cluster keeps a job's output.
            done = f"{len(locals_['episode_rewards'])} of {self.n_eval_episodes} episodes"
            print(f"Evaluating at step {self.num_timesteps:,}: {done} done, {self._steps:,} steps played", flush=True)
            self._reported_at = time.monotonic()


class TrialEvaluation(TrialEvalCallback, Evaluation):
    """The evaluation of a search's trial. The Zoo's class reaches ours through ``super()``."""
