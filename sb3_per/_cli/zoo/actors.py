"""``--actors``, ``--ray`` and ``--ray-options``."""

from __future__ import annotations

import contextlib
import csv
import importlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from sb3_per._actors.learner import learn_with_actors
from sb3_per._cli.zoo.history import start_time_of
from sb3_per._util.optional import require

# What the Zoo's create_envs reads from its manager.
_ENV_ATTRIBUTES = (
    "env_name",
    "env_kwargs",
    "env_wrapper",
    "vec_env_wrapper",
    "vec_env_class",
    "vec_env_kwargs",
    "monitor_kwargs",
    "frame_stack",
    "n_envs",
    "seed",
)


@contextlib.contextmanager
def on_cluster(address: str | None, n_actors: int | None) -> Iterator[None]:
    """Join the Ray cluster at that address for the length of the block, unless this process has joined one."""
    if address is None:
        raise ValueError("--ray-options needs --ray, with the address of a running cluster")
    if n_actors is None or address in ("", "local"):  # Ray would start a cluster for those two
        raise ValueError("--ray takes the address of a running cluster, and needs --actors")
    ray = require("ray", "ray")
    if ray.is_initialized():
        yield
        return
    ray.init(address=address)
    try:
        yield
    finally:
        ray.shutdown()


def learn(
    manager: ExperimentManager,
    model: OffPolicyAlgorithm,
    steps: int,
    callback: Sequence[BaseCallback] = (),
    **options: Any,
) -> None:
    """Train with actors that build their envs as the manager does. ``options`` are those of ``model.learn``."""
    args = manager.args
    episode_writer = _EpisodeWriter(Path(manager.save_path, "0.monitor.csv"))
    learn_with_actors(
        model,
        _EnvMaker(manager),
        steps,
        n_actors=args.actors,
        callback=[episode_writer, *callback],  # first, since a checkpoint notes the size of the monitor file
        backend="process" if args.ray is None else "ray",
        ray_options=args.ray_options,
        **options,
    )


class _EpisodeWriter(BaseCallback):
    """Adds the actors' episodes to the monitor file of the learner's env, since they may play on other machines."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        column_line = path.read_text().splitlines()[1]
        self._path = path
        self._columns = next(csv.reader([column_line]))
        self._start_time = start_time_of(path)

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                row = {**info["episode"], "t": round(time.time() - self._start_time, 6)}
                with self._path.open("a", newline="") as file:
                    csv.DictWriter(file, self._columns, extrasaction="ignore").writerow(row)
        return True


class _EnvMaker(ExperimentManager):
    """As much of a manager as it takes to build an actor's envs, which are as many as the model's."""

    def __init__(self, manager: ExperimentManager) -> None:
        for name in _ENV_ATTRIBUTES:
            setattr(self, name, getattr(manager, name))
        self.verbose = 0
        self._gym_packages = manager.args.gym_packages

    def __call__(self, actor: int) -> VecEnv:
        for package in self._gym_packages:
            importlib.import_module(package)
        return self.create_envs(self.n_envs, no_log=True)

    def _maybe_normalize(self, env: VecEnv, eval_env: bool) -> VecEnv:
        """Add no ``VecNormalize``: the learner keeps the statistics."""
        return env
