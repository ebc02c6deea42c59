"""SAC with hindsight replay on FetchReach, at RL Zoo's settings. Kill it at any moment and start it again.

Needs: pip install ".[robotics]"
"""

import argparse

import gymnasium as gym
import gymnasium_robotics
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import AtomicCheckpointCallback, HindsightReplayBuffer, load_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="env steps to train for (default: %(default)s)")
    parser.add_argument("--episodes", type=int, default=200, help="episodes to evaluate (default: %(default)s)")
    parser.add_argument("--directory", default="runs/reach", help="the folder of checkpoints (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()

    gym.register_envs(gymnasium_robotics)
    env = VecNormalize(make_vec_env("FetchReach-v4"), gamma=0.95)
    try:
        model = load_checkpoint(args.directory, env)
        print(f"Resuming at step {model.num_timesteps:,}")
    except FileNotFoundError:
        model = SAC(
            "MultiInputPolicy",
            env,
            replay_buffer_class=HindsightReplayBuffer,
            replay_buffer_kwargs={"n_sampled_goal": 4, "goal_selection_strategy": "future"},
            learning_starts=1_000,
            learning_rate=1e-3,
            gamma=0.95,
            policy_kwargs={"net_arch": [64, 64]},
            seed=args.seed,
        )
    saving = AtomicCheckpointCallback(1_000, args.directory, verbose=1)
    model.learn(args.steps - model.num_timesteps, saving, reset_num_timesteps=False)

    env.training = False
    returns, _ = evaluate_policy(model, env, args.episodes, return_episode_rewards=True)
    error = np.std(returns) / np.sqrt(len(returns))
    print(f"Mean return after {model.num_timesteps:,} steps: {np.mean(returns):.2f} (standard error {error:.2f})")


if __name__ == "__main__":
    main()
