"""SAC on Pendulum with half of each batch from prior data, as in RLPD (Ball et al. 2023)."""

import argparse

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_per import MultiStreamReplayBuffer

TASK = "Pendulum-v1"


def swing_up(obs: np.ndarray) -> float:
    """A torque that pumps energy in until the pendulum can reach the top, then balances it there."""
    height, side, speed = obs
    if height > 0.9:
        return -10 * side - 2 * speed
    return speed * (15 * (1 - height) - speed**2 / 2)


def prior_episodes(count: int) -> list[tuple]:
    env, rng, steps = gym.make(TASK), np.random.default_rng(0), []
    for episode in range(count):
        obs, _ = env.reset(seed=episode)
        truncated = False
        while not truncated:
            action = np.clip(swing_up(obs) + rng.normal(0, 0.5, 1), -2, 2)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, next_obs, action, reward, terminated, truncated))
            obs = next_obs
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=25, help="episodes of prior data (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=4_000, help="env steps to train for (default: %(default)s)")
    args = parser.parse_args()

    prior = prior_episodes(args.episodes)
    streams = {"online": {}, "prior": {"share": 0.5, "size": len(prior)}}
    model = SAC(
        "MlpPolicy",
        TASK,
        learning_rate=1e-3,
        replay_buffer_class=MultiStreamReplayBuffer,
        replay_buffer_kwargs={"streams": streams, "prioritization": "lap"},
        seed=0,
    )
    # The torques are in the env's units, -2 to 2; SAC's are in -1 to 1.
    model.replay_buffer.add_rollout(*zip(*prior, strict=True), stream="prior", scale_actions=True)
    model.learn(args.steps)

    print(f"Share of the last batch from prior data: {model.replay_buffer.stats()['sampled_share/prior']:.0%}")
    print(f"Return of the prior data: {sum(step[3] for step in prior) / args.episodes:.0f}")
    print(f"Return of SAC after {args.steps} steps: {evaluate_policy(model, make_vec_env(TASK, seed=0))[0]:.0f}")


if __name__ == "__main__":
    main()
