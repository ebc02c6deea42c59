"""``--actors`` and ``--ray``."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._util.optional import require

_OF_THE_ENV = (
    "env_name",
    "env_kwargs",
    "env_wrapper",
    "vec_env_wrapper",
    "vec_env_class",
    "vec_env_kwargs",
    "monitor_kwargs",
    "frame_stack",
    "seed",
)


def join_cluster(address: str, n_actors: int | None) -> Callable[[], None]:
    """Returns the way to leave it."""
    if n_actors is None or address in ("", "local"):  # Ray would start a cluster for those two
        raise ValueError("--ray takes the address of a running cluster, and needs --actors")
    ray = require("ray", "ray")
    if ray.is_initialized():
        return lambda: None
    ray.init(address=address)
    return ray.shutdown


class ActorEnvs(ExperimentManager):
    """As much of a manager as it takes to build an actor's envs, which are as wide as the model's."""

    def __init__(self, manager: ExperimentManager) -> None:
        vars(self).update({name: getattr(manager, name) for name in _OF_THE_ENV}, verbose=0, n_envs=manager.n_envs)
        self._packages = manager.args.gym_packages

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        return env

    def __call__(self, actor: int) -> Any:
        for package in self._packages:
            importlib.import_module(package)
        return self.create_envs(self.n_envs, no_log=True)
