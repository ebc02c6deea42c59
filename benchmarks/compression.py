"""What `compress=True` costs and saves on frames that are not Atari's, and what a second thread gains beside it."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import ale_py
import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

from benchmarks.contenders import filled_buffer, pong_workload
from benchmarks.report import at_most, hardware, publish, table
from benchmarks.timing import microseconds
from sb3_per import SumTreeReplayBuffer

N_FRAMES, STORED = 1_000, 20_000


def camera_frames() -> np.ndarray:
    """Moving waves with noise of 0.8 levels, except on the third of the pixels where the sensor saturates."""
    time, channel, y, x = np.ogrid[:N_FRAMES, :3, :96, :96]
    waves = 128 + 150 * np.sin((x + y / 2 + time) / 15 + channel)
    return (waves + np.random.default_rng(0).normal(0, 0.8, waves.shape)).round().clip(0, 255).astype(np.uint8)


def rendered_frames() -> np.ndarray:
    env = gym.make("CarRacing-v3", continuous=False)
    frames, rng = [env.reset(seed=0)[0]], np.random.default_rng(0)
    while len(frames) < N_FRAMES:
        frame, _, terminated, truncated, _ = env.step(rng.choice(4, p=[0.3, 0.15, 0.15, 0.4]))  # 3 is the gas
        frames.append(env.reset()[0] if terminated or truncated else frame)
    return np.transpose(frames, (0, 3, 1, 2))


def beside_raw(frames: np.ndarray) -> tuple[float, float, float]:
    """The µs of a sample of 32, raw and compressed, and the share of the bytes that is kept."""
    spaces = gym.spaces.Box(0, 255, frames.shape[1:], np.uint8), gym.spaces.Discrete(2)
    buffers = {name: SumTreeReplayBuffer(STORED, *spaces, "cpu", compress=name == "on") for name in ("off", "on")}
    zeros = np.zeros(N_FRAMES - 1, int)
    for buffer in buffers.values():
        while not buffer.full:
            buffer.add_rollout(frames[:-1], frames[1:], zeros, zeros, zeros, zeros)
    times = microseconds({name: functools.partial(buffer.sample, 32) for name, buffer in buffers.items()})
    return times["off"], times["on"], buffers["on"].nbytes / buffers["off"].nbytes


def second_thread() -> str:
    gym.register_envs(ale_py)
    env = VecTransposeImage(VecFrameStack(make_atari_env("PongNoFrameskip-v4", 4, seed=0), 4))
    buffer, actions = filled_buffer(pong_workload(100_000), compress=True), np.zeros(4, int)
    env.reset()
    step, sample = functools.partial(env.step, actions), functools.partial(buffer.sample, 256)
    with ThreadPoolExecutor(1) as pool:

        def together() -> None:
            batch = pool.submit(sample)
            step()
            batch.result()

        times = microseconds({"in turn": lambda: (sample(), step()), "together": together})
    return (
        f"A step of four Pong envs and a compressed sample of 256 take {times['in turn'] / 1_000:.1f} ms in turn, and "
        f"{times['together'] / 1_000:.1f} ms in two threads: {times['in turn'] / times['together']:.2f} times as fast."
    )


def main() -> None:
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    scenes = {"camera": camera_frames(), "CarRacing": rendered_frames()}
    found = {name: beside_raw(frames) for name, frames in scenes.items()}
    rows = [(name, f"{raw:.0f}", f"{packed:.0f}", f"{kept:.2f}") for name, (raw, packed, kept) in found.items()]
    raw, packed, kept = found["camera"]
    ratios = [at_most("camera: time / raw", packed / raw, 4), at_most("camera: bytes / raw", kept, 0.7)]
    tables = (
        table(("3x96x96 frames", "µs per sample, raw", "compressed", "share of bytes kept"), rows),
        table(("ratio", "measured", "target", "met"), ratios),
    )
    publish("performance.md", "compression", "\n\n".join([*tables, second_thread(), f"{hardware()}."]))


if __name__ == "__main__":
    main()
