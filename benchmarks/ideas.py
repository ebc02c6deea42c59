"""What the tools for replay ideas cost: queries, keeping streams, the example's four ideas, and random shifts."""

import functools
import itertools
import multiprocessing
import resource
import runpy
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from benchmarks import atari_frames
from benchmarks.atari_frames import Step
from benchmarks.report import Row, at_most, publish, ratios
from benchmarks.timing import microseconds
from sb3_per import PrioritizedReplayBuffer, SumTreeReplayBuffer

IDEAS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "replay_ideas.py"))
SIZE, BATCH_SIZES, EPISODE = 1_000_000, (32, 256), 100
VECTORS = spaces.Box(0, 1, (17,)), spaces.Discrete(4), "cpu"
PONG = atari_frames.OBSERVATION_SPACE, atari_frames.ACTION_SPACE, "cpu"
KEPT = 10_000
RULES = {"none": None, "reservoir": "reservoir", "best": "best", "best, each episode a record": "best"}
timed = functools.partial(microseconds, rounds=7, seconds=0.04)
rng = np.random.default_rng(0)


def vector_steps(n_envs: int) -> list[Step]:
    """One episode of each env. They end at different steps."""
    obs, zeros = rng.random((EPISODE, n_envs, 17), np.float32), np.zeros(n_envs, np.float32)
    ends = [(t + 1 + 7 * np.arange(n_envs)) % EPISODE == 0 for t in range(EPISODE)]
    actions, infos = np.zeros(n_envs, np.int64), [{"TimeLimit.truncated": False}] * n_envs
    return [(obs[t], obs[(t + 1) % EPISODE], actions, zeros, ends[t], infos) for t in range(EPISODE)]


@functools.cache
def pong_steps() -> list[Step]:
    """Three whole games."""
    recorded = atari_frames.recording("Pong")
    return list(atari_frames.steps(recorded, np.flatnonzero(recorded["dones"])[2] + 1))


def with_a_million(cls: type[SumTreeReplayBuffer]) -> SumTreeReplayBuffer:
    buffer, count = cls(SIZE, *VECTORS, beta=0.4), SIZE // 10
    obs, never = rng.random((count + 1, 17), np.float32), np.zeros(count, bool)
    steps = obs[:-1], obs[1:], never, never, np.arange(count) % EPISODE == 0, never
    for _ in range(13):  # so that the ring has wrapped
        buffer.add_rollout(*steps, errors=rng.exponential(size=count))
    return buffer


def queries() -> Iterator[Row]:
    buffer = with_a_million(PrioritizedReplayBuffer)
    buffer.update_priorities([], [])
    for size in BATCH_SIZES:
        draws = {str(k): functools.partial(buffer.sample, size, newest=k) for k in (None, 1, 1_000, 100_000, SIZE - 1)}
        batches = itertools.cycle([buffer.sample(size).indices for _ in range(SIZE // size)])  # not in the cache
        steps = {f"by {k}": lambda k=k, batches=batches: buffer.neighbours(next(batches), k) for k in (-1, 5)}
        plain, *narrowed, near, far = timed(draws | steps).values()
        yield at_most(f"`sample(newest=k)` at the slowest `k` / `sample`, batch {size}", max(narrowed) / plain, 1.5)
        yield at_most(f"`neighbours`, the slower of -1 and 5 / `sample`, batch {size}", max(near, far) / plain, 0.5)


def ideas() -> Iterator[Row]:
    def cycle(buffer: Any, steps: Iterator[Step], errors: Iterator[np.ndarray], size: int) -> None:
        buffer.add(*next(steps))
        batch = buffer.sample(size)
        if isinstance(buffer, PrioritizedReplayBuffer):  # as in our algorithms
            buffer.update_priorities(batch.indices, next(errors))

    names = ("CombinedReplay", "RecentExperience", "SequencePriorities", "LaBER")
    buffers = {"plain": with_a_million(PrioritizedReplayBuffer)} | {name: with_a_million(IDEAS[name]) for name in names}
    for size in BATCH_SIZES:
        buffers["LaBER"].errors_of = lambda _, fresh=th.rand(4 * size, 1): fresh  # noqa: B008
        errors, calls = itertools.cycle(rng.exponential(size=(1_000, size))), {}
        for name, buffer in buffers.items():
            calls[name] = functools.partial(cycle, buffer, itertools.cycle(vector_steps(1)), errors, size)
        times = timed(calls)
        yield from (at_most(f"`{name}` / plain cycle, batch {size}", times[name] / times["plain"], 3) for name in names)


def endless(steps: list[Step], are_records: bool) -> Iterator[Step]:
    """The last reward of an episode outweighs the others. It is random, or else higher each time."""
    for number, (obs, next_obs, action, reward, done, infos) in enumerate(itertools.cycle(steps)):
        last = np.float32(number if are_records else 1e4 * rng.random()) * done if done.any() else reward
        yield obs, next_obs, action, last, done, infos


def keeping_buffer(workload: tuple[Any, ...], n_envs: int, keep: str | None, **options: Any) -> SumTreeReplayBuffer:
    streams = {"recent": {}, "kept": {"size": KEPT, "keep": keep}}
    return PrioritizedReplayBuffer(KEPT, *workload, n_envs, streams=streams, seed=0, **options)


def adds() -> Iterator[Row]:
    """The mean from an empty buffer on, until it has been offered twenty times what it can keep."""
    pong = pong_steps()
    for name, workload, steps, options in (
        ("vectors", VECTORS, vector_steps(1), {}),
        ("vectors, 16 envs", VECTORS, vector_steps(16), {}),
        ("Pong", PONG, pong, {"frame_stack": 4}),
        ("compressed Pong", PONG, pong, {"frame_stack": 4, "compress": True}),
    ):
        n_envs, seconds = len(steps[0][0]), dict.fromkeys(RULES, 0.0)
        buffers = {rule: keeping_buffer(workload, n_envs, keep, **options) for rule, keep in RULES.items()}
        feeds = {rule: endless(steps, "record" in rule) for rule in RULES}
        for _, rule in itertools.product(range(100), RULES):
            block, add = list(itertools.islice(feeds[rule], KEPT // 5 // n_envs)), buffers[rule].add
            start = time.perf_counter()
            for step in block:
                add(*step)
            seconds[rule] += time.perf_counter() - start
        for rule in list(RULES)[1:]:
            yield at_most(
                f"`add` with a keeping stream / without: {name}, {rule}", seconds[rule] / seconds["none"], 1.25
            )


def peak_memory(compress: bool, kind: str) -> int:
    steps = endless(pong_steps(), are_records=True)
    buffer = keeping_buffer(PONG, 1, "best" if kind == "keeping" else None, frame_stack=4, compress=compress)
    for number, step in enumerate(itertools.islice(steps, 4 * KEPT)):
        buffer.add(*step, stream="kept" if kind == "plain" and number >= 2 * KEPT else "recent")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def memory() -> Iterator[Row]:
    """Each peak is that of a new process, less that of one whose second stream stays empty."""
    pong_steps()  # reading them has a peak of its own
    for compress in (False, True):
        peaks = []
        for kind in ("empty", "plain", "keeping"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                peaks.append(pool.submit(peak_memory, compress, kind).result())
        ratio, name = (peaks[2] - peaks[0]) / (peaks[1] - peaks[0]), "compressed " * compress + "Pong"
        plain = f"a full plain one, of {(peaks[1] - peaks[0]) / 1024:.1f} MiB"
        yield at_most(f"peak memory of a keeping stream / {plain}: {name}", ratio, 2)


def shifts() -> Iterator[Row]:
    frames = rng.integers(256, size=(1, 3 * 5_003, 84, 84), dtype=np.uint8)
    for name, channels, depth in (("Pong", 4, 4), ("noise 3x84x84", 3, 1), ("noise 9x84x84", 9, 3)):
        steps: Any = atari_frames.steps(atari_frames.recording("Pong"), 10_000)
        if name != "Pong":
            stacks = [frames[:, 3 * t : 3 * t + channels] for t in range(5_001)]
            steps = [(*pair, [0], [0], [False]) for pair in itertools.pairwise(stacks)]
        space = spaces.Box(0, 255, (channels, 84, 84), np.uint8)
        buffers = [SumTreeReplayBuffer(10_000, space, *PONG[1:], frame_stack=depth, random_shift=k) for k in (0, 4)]
        for step in steps:
            for buffer in buffers:
                buffer.add(*step)
        for size in BATCH_SIZES:
            plain, shifted = timed(
                {str(k): functools.partial(one.sample, size) for k, one in enumerate(buffers)}
            ).values()
            yield at_most(f"`random_shift=4` / plain `sample`: {name}, batch {size}", shifted / plain, 1.5)


PARTS = {"keeping_memory": [memory], "queries": [queries, ideas], "keeping": [adds], "shifts": [shifts]}


def main() -> None:
    th.set_num_threads(1)
    for name in sys.argv[1:] or PARTS:
        rows = [row for part in PARTS[name] for row in part()]
        publish("performance.md", name, ratios(rows))


if __name__ == "__main__":
    main()
