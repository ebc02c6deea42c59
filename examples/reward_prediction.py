"""UNREAL's reward prediction (Jaderberg et al. 2017): tell the sign of a reward from the three frames before it.

Pong pays about one step in forty, yet half of the sequences drawn here end in a reward.
"""

import argparse

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_atari_env

from sb3_per import RewardBalancedReplayBuffer

LENGTH = 3


def random_play(game: str, steps: int, seed: int) -> RewardBalancedReplayBuffer:
    env, rng = make_atari_env(f"{game}NoFrameskip-v4", seed=seed), np.random.default_rng(seed)
    buffer = RewardBalancedReplayBuffer(steps, env.observation_space, env.action_space, "cpu", compress=True, seed=seed)
    obs = env.reset()
    for action in rng.integers(env.action_space.n, size=(steps, 1)):
        new_obs, reward, done, infos = env.step(action)
        buffer.add(obs, infos[0].get("terminal_observation", new_obs[0])[None], action, reward, done, infos)
        obs = new_obs
    return buffer


def examples(buffer: RewardBalancedReplayBuffer, count: int, uniform: bool = False) -> tuple[th.Tensor, th.Tensor]:
    """Frames as channels, and the last reward's class: negative, zero or positive."""
    batch = buffer.sample_sequences(count, LENGTH, exact=True, uniform=uniform)
    frames = batch.observations[..., 0] / 255
    return frames - frames.mean(dim=(2, 3), keepdim=True), batch.rewards[:, -1, 0].sign().long() + 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="Pong", help="the Atari game (default: %(default)s)")
    parser.add_argument(
        "--steps", type=int, default=10_000, help="steps of random play to learn from (default: %(default)s)"
    )
    parser.add_argument("--updates", type=int, default=500, help="gradient steps to take (default: %(default)s)")
    args = parser.parse_args()
    gym.register_envs(ale_py)
    th.manual_seed(0)

    training, held_out = random_play(args.game, args.steps, seed=0), random_play(args.game, args.steps // 4, seed=1)
    for uniform in (True, False):  # one memory serves both kinds of draw
        share = (examples(training, 1_000, uniform)[1] != 1).float().mean()
        print(f"{'Uniform' if uniform else 'Balanced'} sequences that end in a reward: {share:.0%}")

    layers = (th.nn.Conv2d(LENGTH, 16, 8, stride=4), th.nn.ReLU(), th.nn.Flatten(), th.nn.Linear(16 * 20 * 20, 3))
    network = th.nn.Sequential(*layers)
    optimizer = th.optim.Adam(network.parameters(), lr=1e-3)
    for _ in range(args.updates):
        frames, classes = examples(training, 32)
        optimizer.zero_grad()
        th.nn.functional.cross_entropy(network(frames), classes).backward()
        optimizer.step()
    frames, classes = examples(held_out, 500)
    print(f"Accuracy on balanced sequences of other games: {(network(frames).argmax(1) == classes).float().mean():.0%}")


if __name__ == "__main__":
    main()
