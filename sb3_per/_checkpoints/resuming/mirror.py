"""Keeps a copy of the workers' journals in the learner's process.

The signal that asks for a save may have killed the workers, so by then it is too late to ask them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_per._envs.resumable import REPORT, Journal, Report

_ATTRIBUTE = "_sb3_per_mirror"


def mirror_of(base: VecEnv) -> Mirror | None:
    """Return the mirror of an unwrapped ``VecEnv``, if it has one."""
    return vars(base).get(_ATTRIBUTE)


def add_mirror(base: VecEnv) -> None:
    """Start to copy the journals of an unwrapped ``VecEnv`` whose envs are ``Resumable``."""
    mirror = Mirror(base)
    vars(base).update(step_async=mirror.step_async, step_wait=mirror.step_wait, reset=mirror.reset)
    vars(base)[_ATTRIBUTE] = mirror


class Mirror:
    """Stands in for a ``VecEnv``'s methods, and takes each worker's report out of its infos."""

    def __init__(self, base: VecEnv) -> None:
        self.journals: list[Journal] = base.env_method("_give_journal", reports_changes=True)
        self.is_waiting = False  # whether a step has been sent, of which this process has seen nothing yet
        self._base = base
        self._step_async = base.step_async
        self._step_wait = base.step_wait
        self._reset = base.reset

    def step_async(self, actions: np.ndarray) -> None:
        self.is_waiting = True
        self._step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self._step_wait()
        self.is_waiting = False
        self._take_reports(infos)
        # A worker sends the info of its last reset again at every step.
        self._take_reports(self._base.reset_infos, are_new=dones)
        return obs, rewards, dones, infos

    def reset(self) -> VecEnvObs:
        obs = self._reset()
        self._take_reports(self._base.reset_infos)
        return obs

    def _take_reports(self, infos: list[dict[str, Any]], are_new: np.ndarray | None = None) -> None:
        """Remove the report from each env's info, and apply it to the env's journal unless it is an old one."""
        for env, (journal, info) in enumerate(zip(self.journals, infos, strict=True)):
            report: Report | None = info.pop(REPORT, None)
            if report is None or (are_new is not None and not are_new[env]):
                continue
            journal.first_seed, journal.n_resets, journal.digest, n_kept_calls, new_calls = report
            if new_calls is None or journal.calls is None:
                journal.calls = new_calls
            else:
                journal.calls[n_kept_calls:] = new_calls
