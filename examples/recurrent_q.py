"""An agent with an LSTM remembers a cue for 30 steps, as in bsuite's memory length (Osband et al. 2020)."""

import argparse
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_per import PrioritizedDQN

DELAY = 30


class Cue(gym.Env):
    """It shows the time, and at first a cue of 1 or -1. The last action earns 1 if it names the cue, else -1."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return np.float32([1, 2 * self.cue - 1]), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.t += 1
        is_over = self.t > DELAY
        return np.float32([1 - self.t / DELAY, 0]), is_over * (1.0 if action == self.cue else -1.0), is_over, False, {}


def make_model(policy: str, seed: int) -> PrioritizedDQN:
    # A gradient must reach from the reward back to the cue, so a sequence has to be able to hold a whole episode.
    memory = {"sequence_length": 64, "burn_in": 0} if "Lstm" in policy else {}
    return PrioritizedDQN(
        policy,
        Cue(),
        learning_rate=3e-3,
        batch_size=16,
        n_steps=5,
        train_freq=16,
        target_update_interval=500,
        exploration_fraction=0.1,
        policy_kwargs={"net_arch": [32], **({"lstm_hidden_size": 32} if memory else {})},
        seed=seed,
        device="cpu",
        **memory,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000, help="env steps for each policy (default: %(default)s)")
    steps = parser.parse_args().steps
    for policy in ("MlpLstmPolicy", "MlpPolicy"):
        score, _ = evaluate_policy(make_model(policy, seed=0).learn(steps), Monitor(Cue()), 100)
        print(f"{policy}: a mean return of {score:.2f}, where guessing gets 0")


if __name__ == "__main__":
    main()
