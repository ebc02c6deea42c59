"""Rewards that are known only at an episode's end are written back, and the run is exported to Minari.

Needs: pip install ".[minari]"
"""

import argparse

import gymnasium as gym
import minari
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

from sb3_per import Episode, PrioritizedDQN, SumTreeReplayBuffer


def judge(episode: Episode) -> np.ndarray:
    """Sees a whole episode, and blames the last ten steps before a fall."""
    rewards = np.zeros(len(episode.rewards))
    rewards[-10:] = -0.1 * episode.terminations[-1]
    return rewards


def write_rewards(buffer: SumTreeReplayBuffer, judged: set[int]) -> None:
    for episode in buffer.episodes():
        if (episode.terminations[-1] or episode.truncations[-1]) and episode.indices[-1] not in judged:
            buffer.edit(episode.indices, rewards=judge(episode))
            judged.add(episode.indices[-1])


class Judging(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.judged: set[int] = set()

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:  # the rollout is stored, and training comes next
        write_rewards(self.model.replay_buffer, self.judged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="env steps to train for (default: %(default)s)")
    parser.add_argument(
        "--dataset-id", default="cartpole/judged-v0", help="the Minari dataset to write (default: %(default)s)"
    )
    args = parser.parse_args()

    unrewarded = gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: 0.0)
    model = PrioritizedDQN("MlpPolicy", unrewarded, n_steps=3, seed=0)
    model.learn(args.steps, Judging())
    model.replay_buffer.to_minari(args.dataset_id, env="CartPole-v1", description="Rewards are a judge's")

    dataset = minari.load_dataset(args.dataset_id)
    lengths = [len(episode) for episode in dataset]
    print(f"{dataset.total_steps:,} steps in {len(lengths)} episodes; the first returns {dataset[0].rewards.sum():.1f}")
    print(f"Mean length of the first ten: {np.mean(lengths[:10]):.0f}; of the last ten: {np.mean(lengths[-10:]):.0f}")


if __name__ == "__main__":
    main()
