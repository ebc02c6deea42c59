"""The steps that the benchmarks of replay store, and our buffer filled with them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks import atari_frames
from benchmarks.atari_frames import Step
from sb3_per import PrioritizedReplayBuffer

ALPHA = 0.6
BETA = 0.4
EPISODE_LENGTH = 1_000
SHORTEST_EPISODE = 50


@dataclasses.dataclass
class Workload:
    name: str
    size: int
    batch_size: int
    observation_space: spaces.Box
    action_space: spaces.Space
    steps: list[Step]  # whole episodes, added over and over
    adds_per_cycle: int

    @property
    def is_atari(self) -> bool:
        return len(self.observation_space.shape) == 3

    @property
    def arguments(self) -> tuple[int, spaces.Box, spaces.Space, str]:
        """The first arguments of any SB3 buffer."""
        return self.size, self.observation_space, self.action_space, "cpu"

    @property
    def n_fills(self) -> int:
        """How often `steps` must be added to fill a buffer."""
        return math.ceil(self.size / len(self.steps))

    def columns(self) -> list[np.ndarray]:
        """Join `steps` into one array for each argument of `add` but the infos."""
        names = ("obs", "next_obs", "action", "reward", "done")
        return [np.concatenate([getattr(step, name) for step in self.steps]) for name in names]

    def errors(self) -> Iterator[th.Tensor]:
        """Yield batches of errors that are positive, long-tailed and changing, as TD errors are."""
        errors = np.random.default_rng(0).lognormal(-2, 1, (4_096, self.batch_size)).astype(np.float32)
        return itertools.cycle(th.from_numpy(errors))


def vector_workload(size: int, batch_size: int = 32, n_envs: int = 1) -> Workload:
    rng = np.random.default_rng(0)
    count = max(10 * EPISODE_LENGTH // n_envs, SHORTEST_EPISODE)
    obs = rng.normal(size=(count + 1, n_envs, 17)).astype(np.float32)
    actions = rng.uniform(-1, 1, (count, n_envs, 6)).astype(np.float32)
    rewards = (rng.random((count, n_envs)) < 0.05).astype(np.float32)
    dones = np.zeros((count, n_envs), bool)
    dones[EPISODE_LENGTH - 1 :: EPISODE_LENGTH] = True
    dones[-1] = True
    infos = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
    return Workload(
        name=f"vectors, batch {batch_size}",
        size=size,
        batch_size=batch_size,
        observation_space=spaces.Box(-np.inf, np.inf, (17,)),
        action_space=spaces.Box(-1, 1, (6,)),
        steps=[Step(obs[t], obs[t + 1], actions[t], rewards[t], dones[t], infos) for t in range(count)],
        adds_per_cycle=1,
    )


def pong_workload(size: int) -> Workload:
    steps = list(atari_frames.steps(atari_frames.recording("Pong"), 2_000))
    steps[-1].done[:] = True
    return Workload(
        name="Pong, batch 32",
        size=size,
        batch_size=32,
        observation_space=atari_frames.OBSERVATION_SPACE,
        action_space=atari_frames.ACTION_SPACE,
        steps=steps,
        adds_per_cycle=4,
    )


def filled_buffer(work: Workload, **options: Any) -> PrioritizedReplayBuffer:
    if work.is_atari:
        options["frame_stack"] = 4
    buffer = PrioritizedReplayBuffer(*work.arguments, alpha=ALPHA, beta=BETA, gamma=0.99, seed=0, **options)
    rng = np.random.default_rng(0)
    columns = work.columns()
    truncated = np.zeros(len(work.steps), bool)
    streams = itertools.cycle(buffer.stream_names)
    for _ in range(work.n_fills + len(buffer.stream_names) - 1):
        buffer.add_rollout(*columns, truncated, errors=rng.lognormal(-2, 1, len(work.steps)), stream=next(streams))
    return buffer
