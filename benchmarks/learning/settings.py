"""The settings that several studies and benchmarks share: SB3's for DQN, RL Zoo 2.9's, and those that we ship."""

import math
from importlib.resources import files
from typing import Any, NamedTuple

import yaml
from stable_baselines3.common.utils import LinearSchedule

Settings = dict[str, Any]


class Recipe(NamedTuple):
    steps: int
    settings: Settings


# Without images our algorithms have other defaults, so an experiment that rests on SB3's names these.
SB3_DEFAULTS = {
    "learning_rate": 1e-4,
    "learning_starts": 100,
    "batch_size": 32,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "policy_kwargs": {"net_arch": [64, 64]},
}
_CART_POLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1_000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
_ACROBOT = {
    "learning_rate": 6.3e-4,
    "batch_size": 128,
    "buffer_size": 50_000,
    "learning_starts": 0,
    "gamma": 0.99,
    "target_update_interval": 250,
    "train_freq": 4,
    "gradient_steps": -1,
    "exploration_fraction": 0.12,
    "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}
_MOUNTAIN_CAR = {
    "learning_rate": 4e-3,
    "batch_size": 128,
    "buffer_size": 10_000,
    "learning_starts": 1_000,
    "gamma": 0.98,
    "target_update_interval": 600,
    "train_freq": 16,
    "gradient_steps": 8,
    "exploration_fraction": 0.2,
    "exploration_final_eps": 0.07,
    "policy_kwargs": {"net_arch": [256, 256]},
}
ZOO_DQN = {
    "CartPole-v1": Recipe(50_000, _CART_POLE),
    "Acrobot-v1": Recipe(100_000, _ACROBOT),
    "MountainCar-v0": Recipe(120_000, _MOUNTAIN_CAR),
}
ZOO_LUNAR_LANDER = Recipe(100_000, _ACROBOT)  # the Zoo has the same settings for both
ZOO_QUANTILES = {"CartPole-v1": 10, "Acrobot-v1": 25, "MountainCar-v0": 25}  # its QR-DQN otherwise has DQN's settings


def shipped_settings(algorithm: str, task: str) -> Settings:
    """Read the settings of `sb3-per train` for a task, in the notation of RL Zoo's YAML files."""
    path = files("sb3_per") / "_cli" / "zoo" / "hyperparams" / f"{algorithm}.yml"
    return yaml.safe_load(path.read_text())[task]


def as_schedule(rate: str) -> LinearSchedule:
    """Read a learning rate that falls to 0, which RL Zoo writes as `lin_0.001`."""
    return LinearSchedule(float(rate.removeprefix("lin_")), 0, 1)


def qrdqn_settings(task: str) -> Settings:
    settings = ZOO_DQN[task].settings
    return settings | {"policy_kwargs": settings["policy_kwargs"] | {"n_quantiles": ZOO_QUANTILES[task]}}


def quantile_head_settings(task: str) -> Settings:
    """Give the settings for a `Rainbow` with nothing that sb3-contrib's `QRDQN` lacks."""
    settings = ZOO_DQN[task].settings
    return settings | {
        "distribution": "quantile",
        "n_atoms": ZOO_QUANTILES[task],
        "noisy": False,
        "double_q": False,
        "n_steps": 1,
        "max_grad_norm": math.inf,
        "replay_buffer_kwargs": {"prioritization": "uniform"},
        "policy_kwargs": settings["policy_kwargs"] | {"dueling": False},
    }
