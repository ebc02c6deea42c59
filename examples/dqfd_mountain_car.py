"""Solve MountainCar, whose reward random play almost never finds, from a scripted expert's demonstrations."""

import argparse

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_per import DQfD

TASK = "MountainCar-v0"
PRETRAINING_STEPS = 5_000
LEFT, RIGHT = 0, 2


def make_model(seed: int) -> DQfD:
    return DQfD(
        "MlpPolicy",
        TASK,
        learning_rate=4e-3,
        buffer_size=10_000,
        gamma=0.98,
        target_update_interval=600,
        train_freq=16,
        gradient_steps=8,
        policy_kwargs={"net_arch": [256, 256]},
        seed=seed,
    )


def record_expert(model: DQfD, seed: int, episodes: int = 10) -> None:
    """The expert pushes the way the car is already going."""
    env = gym.make(TASK)
    for episode in range(episodes):
        obs, _ = env.reset(seed=1_000 * seed + episode)
        steps, ended = [], False
        while not ended:
            action = RIGHT if obs[1] >= 0 else LEFT
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, next_obs, action, reward, terminated, truncated))
            obs, ended = next_obs, terminated or truncated
        model.replay_buffer.add_rollout(*zip(*steps, strict=True), stream="demonstrations")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--pretraining-steps",
        type=int,
        default=PRETRAINING_STEPS,
        help="gradient steps on the demonstrations alone (default: %(default)s)",
    )
    parser.add_argument("--steps", type=int, default=10_000, help="env steps after that (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args()

    model, evaluation_env = make_model(args.seed), make_vec_env(TASK, seed=args.seed)
    record_expert(model, args.seed)
    print(f"Recorded {model.replay_buffer.n_transitions} steps. A return of -200 means the flag was not reached.")
    model.pretrain(args.pretraining_steps)
    print(f"Return after pretraining: {evaluate_policy(model, evaluation_env)[0]:.0f}")
    model.learn(args.steps)
    print(f"Return after {args.steps} env steps: {evaluate_policy(model, evaluation_env)[0]:.0f}")


if __name__ == "__main__":
    main()
