"""Each library's buffer, full, as a function that does one gradient step's work: adds, a sample and an update.

Every contender gets the same steps in SB3's layout, and must return torch tensors.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch as th
from numpy import ndarray
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer

from benchmarks.timing import Call
from benchmarks.workloads import ALPHA, BETA, Workload, filled_buffer


def _cycle(work: Workload, add: Callable[..., object], learn: Callable[[th.Tensor], object]) -> Call:
    steps = itertools.cycle([tuple(step) for step in work.steps])  # a plain tuple is the quickest to unpack
    errors = work.errors()
    adds = range(work.adds_per_cycle)

    def cycle() -> object:
        for _ in adds:
            add(*next(steps))
        return learn(next(errors))

    return cycle


def ours(work: Workload, **options: Any) -> Call:
    buffer = filled_buffer(work, **options)

    def learn(errors: th.Tensor) -> object:
        batch = buffer.sample(work.batch_size)
        buffer.update_priorities(batch.indices, errors)
        return batch

    return _cycle(work, buffer.add, learn)


def _uniform(work: Workload, buffer: ReplayBuffer) -> Call:
    for step in itertools.islice(itertools.cycle(work.steps), work.size):
        buffer.add(*step)
    return _cycle(work, buffer.add, lambda _: buffer.sample(work.batch_size))


def sb3(work: Workload) -> Call:
    return _uniform(work, ReplayBuffer(*work.arguments))


def sb3_n_step(work: Workload) -> Call:
    return _uniform(work, NStepReplayBuffer(*work.arguments, n_steps=3))


def extra_buffers(work: Workload) -> Call:
    from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes

    space = work.observation_space
    dtypes = find_buffer_dtypes(obs_shape=space.shape, elem_dtype=space.dtype, compression_method="zstd-3")
    return _uniform(work, CompressedReplayBuffer(*work.arguments, dtypes=dtypes, compression_method="zstd-3"))


def cpprb(work: Workload) -> Call:
    from cpprb import PrioritizedReplayBuffer

    if work.is_atari:
        # cpprb shares frames along the last axis, which is the layout that SB3's arrays have in memory.
        axes = (0, 2, 3, 1)
        sharing = {"stack_compress": "obs"}
    else:
        axes = (0, 1)
        sharing = {}
    fields = {
        "obs": {"shape": work.steps[0].obs.transpose(axes).shape[1:], "dtype": work.observation_space.dtype},
        "act": {"shape": work.action_space.shape or 1, "dtype": work.action_space.dtype},
        "rew": {},
        "done": {},
    }
    buffer = PrioritizedReplayBuffer(work.size, fields, alpha=ALPHA, next_of="obs", **sharing)

    def add(obs: ndarray, next_obs: ndarray, action: ndarray, reward: ndarray, done: ndarray, _: object = None) -> None:
        buffer.add(obs=obs.transpose(axes), next_obs=next_obs.transpose(axes), act=action, rew=reward, done=done)
        if done[-1]:
            buffer.on_episode_end()

    def learn(errors: th.Tensor) -> object:
        batch = buffer.sample(work.batch_size, BETA)
        buffer.update_priorities(batch.pop("indexes"), errors.numpy())
        return {name: th.from_numpy(array) for name, array in batch.items()}

    columns = work.columns()
    for _ in range(work.n_fills):
        add(*columns)
    return _cycle(work, add, learn)


def tianshou(work: Workload) -> Call:
    from tianshou.data import Batch, PrioritizedReplayBuffer, ReplayBuffer

    sharing = {"stack_num": 4, "ignore_obs_next": True, "save_only_last_obs": True} if work.is_atari else {}
    buffer = PrioritizedReplayBuffer(work.size, ALPHA, BETA, **sharing)

    def as_batch(obs: ndarray, next_obs: ndarray, action: ndarray, reward: ndarray, done: ndarray, _: object) -> Batch:
        return Batch(
            obs=obs[0], obs_next=next_obs[0], act=action[0], rew=reward[0], terminated=done[0], truncated=False
        )

    def learn(errors: th.Tensor) -> object:
        batch, indices = buffer.sample(work.batch_size)
        buffer.update_weight(indices, errors)
        return [th.from_numpy(batch[name]) for name in ("obs", "obs_next", "act", "rew", "terminated", "weight")]

    episodes = ReplayBuffer(len(work.steps), **sharing)
    for step in work.steps:
        episodes.add(as_batch(*step))
    for _ in range(work.n_fills):
        buffer.update(episodes)
    return _cycle(work, lambda *step: buffer.add(as_batch(*step)), learn)


def torchrl(work: Workload) -> Call:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

    buffer = PrioritizedReplayBuffer(alpha=ALPHA, beta=BETA, storage=LazyTensorStorage(work.size))

    def add(obs: ndarray, next_obs: ndarray, action: ndarray, reward: ndarray, done: ndarray, _: object = None) -> None:
        arrays = {"observation": obs, "next_observation": next_obs, "action": action, "reward": reward, "done": done}
        buffer.extend(TensorDict({name: th.from_numpy(array) for name, array in arrays.items()}, [len(obs)]))

    def learn(errors: th.Tensor) -> object:
        batch, info = buffer.sample(work.batch_size, return_info=True)
        buffer.update_priority(info["index"], errors)
        return batch

    columns = work.columns()
    for _ in range(work.n_fills):
        add(*columns)
    return _cycle(work, add, learn)
