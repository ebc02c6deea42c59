"""Our shipped settings, and RL Zoo 2.9's for DQN as the number of steps and the model's arguments."""

import copy
import math
from importlib.resources import files
from typing import Any

import yaml


def shipped_settings(algorithm: str, task: str) -> dict[str, Any]:
    return yaml.safe_load((files("sb3_per") / "_cli" / "zoo" / "hyperparams" / f"{algorithm}.yml").read_text())[task]


def _dqn(*values: float) -> dict[str, Any]:
    names = ("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma", "target_update_interval")
    names += ("train_freq", "gradient_steps", "exploration_fraction", "exploration_final_eps")
    return {**dict(zip(names, values, strict=True)), "policy_kwargs": {"net_arch": [256, 256]}}


# Without images our algorithms have other defaults, so a comparison with SB3's DQN names these.
SB3_DEFAULTS = {
    "learning_rate": 1e-4,
    "batch_size": 32,
    "target_update_interval": 10_000,
    "exploration_fraction": 0.1,
    "policy_kwargs": {"net_arch": [64, 64]},
}
ZOO_DQN = {
    "CartPole-v1": (50_000, _dqn(2.3e-3, 64, 100_000, 1_000, 0.99, 10, 256, 128, 0.16, 0.04)),
    "Acrobot-v1": (100_000, _dqn(6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1)),
    "MountainCar-v0": (120_000, _dqn(4e-3, 128, 10_000, 1_000, 0.98, 600, 16, 8, 0.2, 0.07)),
}
ZOO_LUNAR_LANDER = (100_000, _dqn(6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.12, 0.1))
ZOO_QUANTILES = {"CartPole-v1": 10, "Acrobot-v1": 25, "MountainCar-v0": 25}  # its QR-DQN otherwise has DQN's settings


def quantile_settings(algorithm: type, task: str) -> dict[str, Any]:
    """For sb3-contrib's QRDQN, or for Rainbow with nothing that QRDQN lacks."""
    settings = copy.deepcopy(ZOO_DQN[task][1])
    if algorithm.__name__ == "QRDQN":
        settings["policy_kwargs"]["n_quantiles"] = ZOO_QUANTILES[task]
        return settings
    settings["policy_kwargs"]["dueling"], settings["max_grad_norm"] = False, math.inf
    plain = {"noisy": False, "double_q": False, "n_steps": 1, "replay_buffer_kwargs": {"prioritization": "uniform"}}
    return settings | plain | {"distribution": "quantile", "n_atoms": ZOO_QUANTILES[task]}
