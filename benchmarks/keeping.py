"""What a keeping stream adds to the time of `add`, and to the peak of memory. Linux only."""

import functools
import itertools
import multiprocessing
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks import atari_frames
from benchmarks.atari_frames import Step
from benchmarks.report import Row, at_most, show_targets
from sb3_per import PrioritizedReplayBuffer

KEPT = 10_000
N_BLOCKS = 100  # together they offer twenty times what the stream can keep
EPISODE_LENGTH = 100
VECTORS = {"observation_space": spaces.Box(0, 1, (17,)), "action_space": spaces.Discrete(4)}
PONG = {
    "observation_space": atari_frames.OBSERVATION_SPACE,
    "action_space": atari_frames.ACTION_SPACE,
    "frame_stack": 4,
}
COMPRESSED_PONG = PONG | {"compress": True}
RECORDS = "best, each episode a record"  # the worst case, in which every episode is taken
RULES = {"reservoir": "reservoir", "best": "best", RECORDS: "best"}

rng = np.random.default_rng(0)


def vector_steps(n_envs: int) -> list[Step]:
    """Make one episode for each env. They end at different steps."""
    obs = rng.random((EPISODE_LENGTH, n_envs, 17), np.float32)
    actions = np.zeros(n_envs, np.int64)
    rewards = np.zeros(n_envs, np.float32)
    infos = [{"TimeLimit.truncated": False}] * n_envs
    steps = []
    for t in range(EPISODE_LENGTH):
        dones = (t + 1 + 7 * np.arange(n_envs)) % EPISODE_LENGTH == 0
        steps.append(Step(obs[t], obs[(t + 1) % EPISODE_LENGTH], actions, rewards, dones, infos))
    return steps


@functools.cache
def three_games_of_pong() -> list[Step]:
    recorded = atari_frames.recording("Pong")
    ends = np.flatnonzero(recorded["dones"])
    return list(atari_frames.steps(recorded, ends[2] + 1))


def endless(steps: list[Step], are_records: bool) -> Iterator[Step]:
    """Repeat steps, with a last reward that outweighs an episode's others. It is random, or else higher each time."""
    for number, step in enumerate(itertools.cycle(steps)):
        if step.done.any():
            last_reward = number if are_records else 1e4 * rng.random()
            step = step._replace(reward=np.where(step.done, last_reward, 0).astype(np.float32))
        yield step


def new_buffer(keep: str | None, keywords: dict[str, Any]) -> PrioritizedReplayBuffer:
    streams = {"recent": {}, "kept": {"size": KEPT, "keep": keep}}
    return PrioritizedReplayBuffer(KEPT, device="cpu", streams=streams, seed=0, **keywords)


def adds(name: str, steps: list[Step], keywords: dict[str, Any]) -> Iterator[Row]:
    """Compare the mean times from an empty buffer on. The buffers take turns."""
    n_envs = len(steps[0].obs)
    rules = {"none": None} | RULES
    buffers = {rule: new_buffer(keep, keywords | {"n_envs": n_envs}) for rule, keep in rules.items()}
    feeds = {rule: endless(steps, are_records=rule == RECORDS) for rule in rules}
    seconds = dict.fromkeys(rules, 0.0)
    for _ in range(N_BLOCKS):
        for rule, buffer in buffers.items():
            block = list(itertools.islice(feeds[rule], KEPT // 5 // n_envs))
            start = time.perf_counter()
            for step in block:
                buffer.add(*step)
            seconds[rule] += time.perf_counter() - start
    for rule in RULES:
        yield at_most(f"`add` with a keeping stream / without: {name}, {rule}", seconds[rule] / seconds["none"], 1.25)


def peak_of_filling(keywords: dict[str, Any], keep: str | None, later_stream: str) -> int:
    steps = endless(three_games_of_pong(), are_records=True)
    buffer = new_buffer(keep, keywords)
    for stream in ("recent", later_stream):
        for step in itertools.islice(steps, 2 * KEPT):
            buffer.add(*step, stream=stream)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_in_a_fork(keywords: dict[str, Any], keep: str | None, later_stream: str) -> int:
    three_games_of_pong()  # before the fork, since reading them has a peak of its own
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(peak_of_filling, keywords, keep, later_stream).result()


def memory(name: str, keywords: dict[str, Any]) -> Row:
    """Compare the peaks of two processes, each less that of one whose second stream stays empty."""
    empty = peak_in_a_fork(keywords, keep=None, later_stream="recent")
    plain = peak_in_a_fork(keywords, keep=None, later_stream="kept") - empty
    keeping = peak_in_a_fork(keywords, keep="best", later_stream="recent") - empty
    return at_most(f"peak of a keeping stream / a plain one of {plain / 1024:.1f} MiB: {name}", keeping / plain, 2)


def main() -> None:
    th.set_num_threads(1)
    show_targets(
        memory("Pong", PONG),
        memory("compressed Pong", COMPRESSED_PONG),
        *adds("vectors", vector_steps(1), VECTORS),
        *adds("vectors, 16 envs", vector_steps(16), VECTORS),
        *adds("Pong", three_games_of_pong(), PONG),
        *adds("compressed Pong", three_games_of_pong(), COMPRESSED_PONG),
    )


if __name__ == "__main__":
    main()
