"""Rainbow with action masks learns PettingZoo's Connect Four against an opponent who plays at random.

Needs: pip install pettingzoo pygame-ce
"""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from pettingzoo.classic.connect_four import connect_four

from sb3_per import Rainbow


class ConnectFour(gym.Env):
    """Observations are a Dict with the board and an "action_mask", which is where the model finds it."""

    def __init__(self) -> None:
        self.game = connect_four.env()
        self.observation_space = self.game.observation_space("player_0")
        self.action_space = self.game.action_space("player_0")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.game.reset()
        self.player = self.np_random.choice(self.game.agents)
        return self._after_the_opponent()[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self.game.observe(self.player)["action_mask"][action]:
            raise ValueError(f"column {action} is full")
        self.game.step(int(action))
        return *self._after_the_opponent(), False, {}

    def _after_the_opponent(self) -> tuple[Any, float, bool]:
        if self.game.agent_selection != self.player and not self.game.terminations[self.player]:
            self.game.step(int(self.np_random.choice(np.flatnonzero(self.game.last()[0]["action_mask"]))))
        return self.game.observe(self.player), self.game.rewards[self.player], self.game.terminations[self.player]


def share_won(model: Rainbow | None, games: int) -> float:
    env, wins = ConnectFour(), 0
    for seed in range(games):
        obs, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            at_random = env.np_random.choice(np.flatnonzero(obs["action_mask"]))
            obs, reward, is_over, *_ = env.step(model.predict(obs, deterministic=True)[0] if model else at_random)
        wins += reward > 0
    return wins / games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="env steps to train for (default: %(default)s)")
    parser.add_argument("--games", type=int, default=500, help="games to evaluate (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()
    model = Rainbow("MultiInputPolicy", ConnectFour(), action_masking=True, seed=args.seed).learn(args.steps)
    ours, at_random = share_won(model, args.games), share_won(None, args.games)
    print(f"Rainbow wins {ours:.0%} of its games, and random play {at_random:.0%}.")


if __name__ == "__main__":
    main()
