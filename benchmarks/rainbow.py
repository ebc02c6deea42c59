"""What Rainbow's other parts, and augmentation, add to a gradient step on Pong."""

import functools
from typing import Any

import torch as th

from benchmarks.atari_frames import pong
from benchmarks.report import at_most, publish, show_targets, table
from benchmarks.timing import Call, microseconds
from sb3_per import PrioritizedDQN, Rainbow

BATCH_SIZE = 32
WARM_UP = 30  # gradient steps, after which those that can be recorded have been

PLAIN = "`PrioritizedDQN`, dueling"
AUGMENTED = "the same with `augment_images`"
RAINBOW = "`Rainbow`"


def gradient_step(algorithm: type[PrioritizedDQN], **options: Any) -> Call:
    model = algorithm(
        "CnnPolicy",
        pong(),
        n_steps=3,
        buffer_size=10_000,
        learning_starts=990,
        policy_kwargs={"dueling": True},
        seed=0,
        device="cpu",
        **options,
    )
    model.learn(1_000)
    model.train(WARM_UP, BATCH_SIZE)
    return functools.partial(model.train, 1, BATCH_SIZE)


def main() -> None:
    th.set_num_threads(1)
    calls = {
        PLAIN: gradient_step(PrioritizedDQN),
        AUGMENTED: gradient_step(PrioritizedDQN, augment_images=True),
        RAINBOW: gradient_step(Rainbow),
    }
    times = microseconds(calls, rounds=21)
    rows = [(name, f"{time / 1e3:.1f}") for name, time in times.items()]
    publish("performance.md", "rainbow", table(("a gradient step on Pong", "ms"), rows))
    show_targets(
        at_most("Rainbow / plain", times[RAINBOW] / times[PLAIN], 1.4),
        at_most("augmented / plain", times[AUGMENTED] / times[PLAIN], 1.15),
    )


if __name__ == "__main__":
    main()
