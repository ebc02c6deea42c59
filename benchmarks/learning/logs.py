"""Scripted players, and the logs that they leave."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Player = Callable[[np.ndarray, np.random.Generator], Any]  # from the simulator's state to an action


def record(env: gym.Env, players: list[Player], seed: int) -> tuple[dict[str, np.ndarray], float]:
    """Play one episode for each player. Return the steps in D4RL's layout, and the episodes' mean return."""
    rng = np.random.default_rng(seed)
    columns = defaultdict(list)
    for number, player in enumerate(players):
        obs, _ = env.reset(seed=1_000 * seed + number)
        ended = False
        while not ended:
            action = player(env.unwrapped.state, rng)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            columns["observations"].append(obs)
            columns["next_observations"].append(next_obs)
            columns["actions"].append(action)
            columns["rewards"].append(reward)
            columns["terminals"].append(terminated)
            columns["timeouts"].append(truncated)
            obs = next_obs
            ended = terminated or truncated
    log = {name: np.array(column) for name, column in columns.items()}
    return log, log["rewards"].sum() / len(players)


def balancer(share_of_mistakes: float) -> Player:
    """Make a player of CartPole. A mistake is a random action."""

    def play(state: np.ndarray, rng: np.random.Generator) -> int:
        if rng.random() < share_of_mistakes:
            return int(rng.integers(2))
        return int(np.dot(state, (0.1, 0.5, 10, 2)) > 0)

    return play


def swinger(strength: float, noise: float) -> Player:
    """Make a player of Pendulum, which pumps with a torque of at most ``strength`` and balances near the top."""

    def play(state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        angle = (state[0] + np.pi) % (2 * np.pi) - np.pi
        speed = state[1]
        if abs(angle) < 0.5:
            torque = -10 * angle - 2 * speed
        else:
            torque = np.clip(-speed * (speed**2 / 2 + 15 * (np.cos(angle) - 1)), -strength, strength)
        return np.clip([torque + noise * rng.normal()], -2, 2).astype(np.float32)

    return play
