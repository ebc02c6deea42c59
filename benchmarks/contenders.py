"""Each library's buffer, full, as a function that does one gradient step's work: adds, a sample, an update.

Every contender gets the same steps in SB3's layout, and must return torch tensors.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from benchmarks import atari_frames
from benchmarks.atari_frames import Step
from sb3_per import PrioritizedReplayBuffer

Cycle = Callable[[], object]

ALPHA, BETA = 0.6, 0.4
EPISODE_LENGTH, SHORTEST_EPISODE = 1_000, 50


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
    def arguments(self) -> tuple[Any, ...]:
        return self.size, self.observation_space, self.action_space, "cpu"

    def columns(self) -> list[np.ndarray]:
        """obs, next_obs, actions, rewards and dones of `steps`."""
        return [np.concatenate(column) for column in list(zip(*self.steps, strict=True))[:5]]

    def fills(self) -> range:
        """How often to add `steps` to fill a buffer."""
        return range(-(-self.size // len(self.steps)))

    def errors(self) -> Iterator[th.Tensor]:
        """Positive, long-tailed and changing, as TD errors are."""
        errors = np.random.default_rng(0).lognormal(-2, 1, (4_096, self.batch_size)).astype(np.float32)
        return itertools.cycle(th.from_numpy(errors))


def vector_workload(size: int, batch_size: int, n_envs: int = 1) -> Workload:
    rng, count = np.random.default_rng(0), max(10 * EPISODE_LENGTH // n_envs, SHORTEST_EPISODE)
    obs = rng.normal(size=(count + 1, n_envs, 17)).astype(np.float32)
    actions = rng.uniform(-1, 1, (count, n_envs, 6)).astype(np.float32)
    rewards = (rng.random((count, n_envs)) < 0.05).astype(np.float32)
    dones = np.zeros((count, n_envs), bool)
    dones[EPISODE_LENGTH - 1 :: EPISODE_LENGTH] = dones[-1] = True
    infos = [{"TimeLimit.truncated": False} for _ in range(n_envs)]
    steps = [(*step, infos) for step in zip(obs, obs[1:], actions, rewards, dones, strict=False)]
    name = f"float32[17], {size:,} stored, batch {batch_size}"
    return Workload(name, size, batch_size, spaces.Box(-np.inf, np.inf, (17,)), spaces.Box(-1, 1, (6,)), steps, 1)


def pong_workload(size: int) -> Workload:
    steps = list(atari_frames.steps(atari_frames.recording("Pong"), 2_000))
    steps[-1][4][:] = True
    name = f"Pong 4x84x84, {size:,} stored, batch 32"
    return Workload(name, size, 32, atari_frames.OBSERVATION_SPACE, atari_frames.ACTION_SPACE, steps, 4)


def _cycle(work: Workload, add: Callable[..., object], learn: Callable[[th.Tensor], object]) -> Cycle:
    steps, errors, adds = itertools.cycle(work.steps), work.errors(), range(work.adds_per_cycle)

    def cycle() -> object:
        for _ in adds:
            add(*next(steps))
        return learn(next(errors))

    return cycle


def filled_buffer(work: Workload, **options: Any) -> PrioritizedReplayBuffer:
    stack = {"frame_stack": 4} if work.is_atari else {}
    buffer = PrioritizedReplayBuffer(*work.arguments, alpha=ALPHA, beta=BETA, gamma=0.99, seed=0, **stack, **options)
    columns, names, rng = work.columns(), buffer.stream_names, np.random.default_rng(0)
    for number in range(len(work.fills()) + len(names) - 1):
        errors = rng.lognormal(-2, 1, len(work.steps))
        buffer.add_rollout(*columns, np.zeros(len(errors), bool), errors=errors, stream=names[number % len(names)])
    return buffer


def ours(work: Workload, **options: Any) -> Cycle:
    buffer = filled_buffer(work, **options)

    def learn(errors: th.Tensor) -> object:
        batch = buffer.sample(work.batch_size)
        buffer.update_priorities(batch.indices, errors)
        return batch

    return _cycle(work, buffer.add, learn)


def _uniform(work: Workload, buffer: ReplayBuffer) -> Cycle:
    for step in itertools.islice(itertools.cycle(work.steps), work.size):
        buffer.add(*step)
    return _cycle(work, buffer.add, lambda _: buffer.sample(work.batch_size))


def sb3(work: Workload) -> Cycle:
    return _uniform(work, ReplayBuffer(*work.arguments))


def sb3_n_step(work: Workload) -> Cycle:
    return _uniform(work, NStepReplayBuffer(*work.arguments, n_steps=3))


def extra_buffers(work: Workload) -> Cycle:
    from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

    space = work.observation_space
    dtypes = find_buffer_dtypes(obs_shape=space.shape, elem_dtype=space.dtype, compression_method="zstd-3")
    return _uniform(work, CompressedReplayBuffer(*work.arguments, dtypes=dtypes, compression_method="zstd-3"))


def cpprb(work: Workload) -> Cycle:
    from cpprb import PrioritizedReplayBuffer

    # For Atari, cpprb shares frames along the last axis: the layout that SB3's arrays have in memory.
    order = (0, 2, 3, 1) if work.is_atari else (0, 1)
    fields = {
        "obs": {"shape": work.steps[0][0].transpose(order).shape[1:], "dtype": work.observation_space.dtype},
        "act": {"shape": work.action_space.shape or 1, "dtype": work.action_space.dtype},
        "rew": {},
        "done": {},
    }
    sharing = {"stack_compress": "obs"} if work.is_atari else {}
    buffer = PrioritizedReplayBuffer(work.size, fields, alpha=ALPHA, next_of="obs", **sharing)

    def add(obs: np.ndarray, next_obs: np.ndarray, action: Any, reward: Any, done: Any, _: Any = None) -> None:
        buffer.add(obs=obs.transpose(order), next_obs=next_obs.transpose(order), act=action, rew=reward, done=done)
        if done[-1]:
            buffer.on_episode_end()

    def learn(errors: th.Tensor) -> object:
        batch = buffer.sample(work.batch_size, BETA)
        buffer.update_priorities(batch.pop("indexes"), errors.numpy())
        return {name: th.from_numpy(array) for name, array in batch.items()}

    columns = work.columns()
    for _ in work.fills():
        add(*columns)
    return _cycle(work, add, learn)


def tianshou(work: Workload) -> Cycle:
    from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

    sharing = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if work.is_atari else {}
    buffer = PrioritizedReplayBuffer(work.size, ALPHA, BETA, **sharing)

    def add(
        obs: np.ndarray, next_obs: np.ndarray, action: Any, reward: Any, done: Any, _: Any, to: Any = buffer
    ) -> None:
        to.add(
            Batch(obs=obs[0], obs_next=next_obs[0], act=action[0], rew=reward[0], terminated=done[0], truncated=False)
        )

    def learn(errors: th.Tensor) -> object:
        batch, indices = buffer.sample(work.batch_size)
        buffer.update_weight(indices, errors)
        return [th.from_numpy(batch[name]) for name in ("obs", "obs_next", "act", "rew", "terminated", "weight")]

    episodes = ReplayBuffer(len(work.steps), **sharing)
    for step in work.steps:
        add(*step, to=episodes)
    for _ in work.fills():
        buffer.update(episodes)
    return _cycle(work, add, learn)


def torchrl(work: Workload) -> Cycle:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=LazyTensorStorage(work.size))

    def add(*arrays: Any) -> None:
        names = ("observation", "next_observation", "action", "reward", "done")
        buffer.extend(TensorDict(dict(zip(names, map(th.from_numpy, arrays[:5]), strict=True)), [len(arrays[0])]))

    def learn(errors: th.Tensor) -> object:
        batch, info = buffer.sample(work.batch_size, return_info=True)
        buffer.update_priority(info["index"], errors)
        return batch

    columns = work.columns()
    for _ in work.fills():
        add(*columns)
    return _cycle(work, add, learn)
