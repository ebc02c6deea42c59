"""What Rainbow's other parts, and augmentation, add to a gradient step on Pong."""

import functools

import ale_py
import gymnasium as gym
import torch as th
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from benchmarks.report import at_most, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedDQN, Rainbow

SHARED = {"n_steps": 3, "buffer_size": 10_000, "learning_starts": 990, "seed": 0, "device": "cpu"}
ARMS = {
    "`PrioritizedDQN`, dueling": (PrioritizedDQN, {}),
    "the same with `augment_images`": (PrioritizedDQN, {"augment_images": True}),
    "`Rainbow`": (Rainbow, {}),
}


def main() -> None:
    th.set_num_threads(1)
    gym.register_envs(ale_py)
    steps = {}
    for name, (cls, options) in ARMS.items():
        env = VecFrameStack(make_atari_env("PongNoFrameskip-v4"), 4)
        model = cls("CnnPolicy", env, policy_kwargs={"dueling": True}, **SHARED, **options).learn(1_000)
        steps[name] = functools.partial(model.train, 1, 32)
    times = microseconds(steps, rounds=21)
    plain, augmented, rainbow = times.values()
    show_targets(
        at_most("Rainbow / plain", rainbow / plain, 1.4), at_most("augmented / plain", augmented / plain, 1.15)
    )
    publish(
        "performance.md",
        "rainbow",
        table(("a gradient step on Pong", "ms"), [(name, f"{time / 1e3:.1f}") for name, time in times.items()]),
    )


if __name__ == "__main__":
    main()
