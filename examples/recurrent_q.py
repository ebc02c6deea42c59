"""A recurrent Q-learner in R2D2's manner (Kapturowski et al. 2019), on a task that needs memory.

The network's state before each step is stored as an extra. A sampled sequence starts from the stored state, burns in
for a few steps, and gets one priority from all its errors.
"""

import argparse
import copy
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_per import PrioritizedDQN, PrioritizedReplayBuffer, SequenceSamples

N_SYMBOLS, DELAY, EPISODE_LENGTH = 4, 3, 50
HIDDEN, BURN_IN, LENGTH, GAMMA = 64, 4, 20, 0.5


class Echo(gym.Env):
    """Name the symbol that was shown three steps ago. A perfect episode returns 1, and guessing 0.25."""

    observation_space, action_space = spaces.Box(0, 1, (N_SYMBOLS,)), spaces.Discrete(N_SYMBOLS)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.symbols, self.t = self.np_random.integers(N_SYMBOLS, size=EPISODE_LENGTH + 1), 0
        return self._shown(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_right = self.t >= DELAY and action == self.symbols[self.t - DELAY]
        self.t += 1
        return self._shown(), is_right / (EPISODE_LENGTH - DELAY), False, self.t == EPISODE_LENGTH, {}

    def _shown(self) -> np.ndarray:
        return np.eye(N_SYMBOLS, dtype=np.float32)[self.symbols[self.t]]


class RecurrentQ(th.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory, self.head = th.nn.GRU(N_SYMBOLS, HIDDEN, batch_first=True), th.nn.Linear(HIDDEN, N_SYMBOLS)

    def forward(self, obs: th.Tensor, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Values ``(B, T, n_actions)`` and the last state, from ``(B, T, ...)`` and ``(B, HIDDEN)``."""
        outputs, last = self.memory(obs, state[None].contiguous())
        return self.head(outputs), last[0]

    def predict(self, obs: np.ndarray, state: Any, episode_start: np.ndarray, **_: Any) -> tuple[np.ndarray, Any]:
        """As SB3's models do, so that evaluate_policy can play it."""
        state = th.zeros(len(obs), HIDDEN) if state is None else state * th.as_tensor(~episode_start[:, None])
        with th.no_grad():
            values, state = self(th.as_tensor(obs)[:, None], state)
        return values[:, 0].argmax(1).numpy(), state


def td_errors(online: RecurrentQ, target: RecurrentQ, batch: SequenceSamples) -> th.Tensor:
    """``(B, LENGTH)``. With pad="end", position 0 is a real step, so its stored state is too."""
    obs, state = th.cat((batch.observations[:, :1], batch.next_observations), 1), batch.extras["state"][:, 0]
    values = online(obs, state)[0]
    with th.no_grad():
        following = target(obs, state)[0][:, 1:].gather(2, values[:, 1:].argmax(2, keepdim=True))
    rewards = batch.rewards * (EPISODE_LENGTH - DELAY)
    return (rewards + GAMMA * (1 - batch.dones) * following - values[:, :-1].gather(2, batch.actions))[..., 0]


def train(steps: int, seed: int) -> RecurrentQ:
    th.manual_seed(seed)
    env, rng, online = Echo(), np.random.default_rng(seed), RecurrentQ()
    target, optimizer = copy.deepcopy(online), th.optim.Adam(online.parameters(), lr=3e-3)
    extras = {"state": spaces.Box(-1, 1, (HIDDEN,))}
    buffer = PrioritizedReplayBuffer(
        10_000, env.observation_space, env.action_space, "cpu", alpha=0.9, beta=0.6, extras=extras, seed=seed
    )

    obs, state = env.reset(seed=seed)[0], th.zeros(1, HIDDEN)
    for step in range(1, steps + 1):
        action, next_state = online.predict(obs[None], state, np.array([False]))
        if rng.random() < max(1 - 2 * step / steps, 0.05):
            action = rng.integers(N_SYMBOLS, size=1)
        next_obs, reward, terminated, truncated, _ = env.step(action[0])
        buffer.add(obs, next_obs, action, reward, terminated, truncated=truncated, extras={"state": state})
        obs, state = (env.reset()[0], th.zeros(1, HIDDEN)) if terminated or truncated else (next_obs, next_state)
        if step < 200 or step % 4:
            continue

        batch = buffer.sample_sequences(32, LENGTH, pad="end")
        errors, counts = td_errors(online, target, batch), batch.mask.clone()
        # The stored state has aged, so the first steps only refresh it. A short sequence starts with its episode.
        counts[batch.mask[:, -1], :BURN_IN] = False
        optimizer.zero_grad()
        ((batch.weights * errors.square())[counts]).mean().backward()
        optimizer.step()
        buffer.update_priorities(batch.indices, errors, mask=counts)
        if step % 200 == 0:
            target.load_state_dict(online.state_dict())
    return online


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8_000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    th.set_num_threads(1)
    for seed in range(args.seeds):
        scaled = gym.wrappers.TransformReward(Echo(), lambda reward: reward * (EPISODE_LENGTH - DELAY))
        settings = {"gamma": GAMMA, "learning_rate": 3e-3, "target_update_interval": 200, "exploration_fraction": 0.5}
        memoryless = PrioritizedDQN("MlpPolicy", scaled, seed=seed, device="cpu", **settings).learn(args.steps)
        env = Monitor(Echo())
        env.reset(seed=1_000 + seed)
        with_memory, without = (evaluate_policy(agent, env, 50)[0] for agent in (train(args.steps, seed), memoryless))
        print(f"Seed {seed}: {with_memory:.2f} with memory, {without:.2f} for PrioritizedDQN without")


if __name__ == "__main__":
    main()
