"""Storing a step of Taxi with its action masks, beside storing it without."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np

from benchmarks.report import at_most, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedDQN

TAXI = next(name for name in gym.registry if name.startswith("Taxi"))
SETTINGS = {
    "no masks": {},
    "masks": {"action_masking": True},
    "masks with CQL": {"action_masking": True, "conservative_weight": 1.0},  # which stores two masks for each step
}
TARGET = 5.8  # 15 microseconds, on a machine where a step without masks takes 2.6


def ways_to_store(settings: dict[str, object]) -> dict[str, Callable[[], None]]:
    """Return two calls that store one step: the buffer's alone, and the model's, which first reads the env's masks."""
    model = PrioritizedDQN("MlpPolicy", TAXI, buffer_size=100_000, device="cpu", seed=0, **settings).learn(4)
    buffer = model.replay_buffer
    obs = model._last_obs
    action = np.array([0])
    next_obs, reward, done, infos = model.env.step(action)
    # The model hands its masks to the buffer in the infos, as booleans.
    mask = infos[0]["action_mask"].astype(bool)
    infos_with_masks = [infos[0] | dict.fromkeys(buffer.sample(1).extras or (), mask)]
    return {
        "`add`": lambda: buffer.add(obs, next_obs, action, reward, done, infos_with_masks),
        "the model's step": lambda: model._store_transition(buffer, action, next_obs, reward, done, infos),
    }


def main() -> None:
    calls = {name: ways_to_store(settings) for name, settings in SETTINGS.items()}
    times = {way: microseconds({name: calls[name][way] for name in SETTINGS}) for way in calls["no masks"]}
    rows = [(way, *(f"{times[way][name]:.1f}" for name in SETTINGS)) for way in times]
    print(table(("µs", *SETTINGS), rows))
    targets = [
        at_most(f"{way}: masks with CQL / no masks", times[way]["masks with CQL"] / times[way]["no masks"], TARGET)
        for way in times
    ]
    show_targets(*targets)


if __name__ == "__main__":
    main()
