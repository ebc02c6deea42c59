"""``--actors``, ``--ray`` and ``--ray-options``."""

from __future__ import annotations

import csv
import importlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._actors.learner import learn_with_actors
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


def join_cluster(address: str | None, n_actors: int | None) -> Callable[[], None]:
    """Returns the way to leave it."""
    if address is None:
        raise ValueError("--ray-options needs --ray, with the address of a running cluster")
    if n_actors is None or address in ("", "local"):  # Ray would start a cluster for those two
        raise ValueError("--ray takes the address of a running cluster, and needs --actors")
    ray = require("ray", "ray")
    if ray.is_initialized():
        return lambda: None
    ray.init(address=address)
    return ray.shutdown


def learn(manager: ExperimentManager, model: Any, steps: int, **options: Any) -> None:
    args, monitor = manager.args, _EpisodeWriter(Path(manager.save_path, "0.monitor.csv"))
    options["callback"] = [monitor, *options.get("callback", ())]  # first, since a checkpoint notes the file's size
    where: dict[str, Any] = {} if args.ray is None else {"backend": "ray", "ray_options": args.ray_options}
    learn_with_actors(model, ActorEnvs(manager), steps, n_actors=args.actors, **where, **options)


class _EpisodeWriter(BaseCallback):
    """Adds the actors' episodes to the monitor file of the learner's env, since they may play on other machines."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        header, columns = path.read_text().splitlines()[:2]
        self._path, self._columns = path, next(csv.reader([columns]))
        self._start_time = json.loads(header.removeprefix("#"))["t_start"]

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                with self._path.open("a", newline="") as file:
                    row = {**info["episode"], "t": round(time.time() - self._start_time, 6)}
                    csv.DictWriter(file, self._columns, extrasaction="ignore").writerow(row)
        return True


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
