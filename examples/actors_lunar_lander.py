"""PrioritizedDQN on LunarLander with actors: in processes, on a Ray cluster, or with --actors 0 by plain learn().

Needs: pip install "gymnasium[box2d]"
"""

import argparse

import gymnasium as gym
import torch as th
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from sb3_per import PrioritizedDQN, learn_with_actors


def make_env(actor: int) -> gym.Env:
    return gym.make("LunarLander-v3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--actors", type=int, default=4, help="how many actors play, or 0 for a plain learn() (default: %(default)s)"
    )
    parser.add_argument("--ray", metavar="ADDRESS", help="put the actors on this running Ray cluster")
    parser.add_argument("--steps", type=int, default=120_000, help="env steps to train for (default: %(default)s)")
    parser.add_argument("--episodes", type=int, default=50, help="episodes to evaluate (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()
    th.set_num_threads(1)  # the actors need the other cores

    model = PrioritizedDQN(
        "MlpPolicy",
        make_env(0),
        learning_rate=lambda left: 1e-3 * left,
        n_steps=5,
        gamma=0.995,
        buffer_size=50_000,
        exploration_fraction=0.12,
        policy_kwargs={"net_arch": [128, 128], "dueling": True},
        seed=args.seed,
    )
    if args.ray is not None:
        import ray

        ray.init(address=args.ray)
    if args.actors:
        learn_with_actors(model, make_env, args.steps, n_actors=args.actors, backend="ray" if args.ray else "process")
    else:
        model.learn(args.steps)
    mean, spread = evaluate_policy(model, Monitor(make_env(0)), args.episodes)
    print(f"Mean return after {model.num_timesteps:,} steps: {mean:.0f} (standard deviation {spread:.0f})")


if __name__ == "__main__":
    main()
