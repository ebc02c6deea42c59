"""Scripted players, and the logs that they leave."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

Player = Callable[[np.ndarray, np.random.Generator], Any]  # from the simulator's state to an action


def record(env: gym.Env, players: list[Player], seed: int) -> tuple[dict[str, np.ndarray], float]:
    """One episode for each player, in D4RL's layout, and their mean return."""
    rng, steps = np.random.default_rng(seed), []
    for number, player in enumerate(players):
        obs, _ = env.reset(seed=1_000 * seed + number)
        ended = False
        while not ended:
            action = player(env.unwrapped.state, rng)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, next_obs, action, reward, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
    names = ("observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    log = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    return log, log["rewards"].sum() / len(players)


def balancer(share_of_mistakes: float) -> Player:
    """For CartPole. A mistake is a random action."""

    def play(state: np.ndarray, rng: np.random.Generator) -> int:
        return int(rng.integers(2) if rng.random() < share_of_mistakes else np.dot(state, (0.1, 0.5, 10, 2)) > 0)

    return play


def swinger(strength: float, noise: float) -> Player:
    """For Pendulum: it pumps energy in with a torque of at most ``strength``, and balances near the top."""

    def play(state: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        angle, speed = (state[0] + np.pi) % (2 * np.pi) - np.pi, state[1]
        if abs(angle) < 0.5:
            torque = -10 * angle - 2 * speed
        else:
            torque = np.clip(-speed * (speed**2 / 2 + 15 * (np.cos(angle) - 1)), -strength, strength)
        return np.clip([torque + noise * rng.normal()], -2, 2).astype(np.float32)

    return play
