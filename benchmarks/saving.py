"""The memory that saving and loading take besides the buffer's own, and a buffer larger than memory. Linux only."""

import resource
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks import atari_frames
from benchmarks.memory import filled, in_new_process, resident
from benchmarks.report import table
from sb3_per import PrioritizedReplayBuffer

N_COMPRESSED = 1_000_000
N_RAW = 200_000
TIMES_THE_CAP = 4


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak() -> int:
    kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kilobytes) * 1024


def save(path: Path, size: int, compress: bool) -> tuple[int, int]:
    """Return the bytes of a full buffer, and the most bytes that saving it adds."""
    buffer = filled(atari_frames.recording("Pong"), size, compress=compress)
    forget_peak()
    before = resident()
    buffer.save(path)
    return buffer.nbytes, peak() - before


def load(path: Path) -> int:
    """Return the most bytes that loading takes besides the buffer's own."""
    forget_peak()
    before = resident()
    buffer = PrioritizedReplayBuffer.load(path, "cpu")
    return peak() - before - buffer.nbytes


def saving_row(size: int, compress: bool) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory(dir=atari_frames.CACHE) as directory:
        path = Path(directory, "buffer.sb3per")
        held, to_save = in_new_process(save, path, size, compress)
        to_load = in_new_process(load, path)
        cells = [f"{count / 1e6:,.1f}" for count in (held, path.stat().st_size, to_save, to_load)]
    return f"{size:,}, {compress=}", *cells


def beyond_the_cap(times_the_cap: float) -> str:
    """Cap all the data that the process may allocate, hold several times as much on disk, and read some back."""
    recorded = atari_frames.recording("Pong")
    cap = psutil.Process().memory_info().data + 200_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with tempfile.TemporaryDirectory(dir=atari_frames.CACHE) as directory:
        buffer = filled(recorded, int(times_the_cap * cap / (84 * 84)), directory=directory)
        oldest = buffer.stored_indices()[0]
        for index, step in enumerate(atari_frames.steps(recorded, oldest + 2_000)):
            if index >= oldest:
                np.testing.assert_array_equal(buffer.get([index]).observations.numpy(), step.obs)
        buffer.sample(32)
        return (
            f"With the process's data capped at {cap / 1e9:.2f} GB, a Pong buffer held "
            f"{buffer.stats()['disk_bytes'] / 1e9:.2f} GB on disk and {buffer.nbytes / 1e6:.0f} MB in memory."
        )


def main() -> None:
    atari_frames.recording("Pong")  # here, since playing would leave free memory in the process that measures
    rows = [saving_row(N_COMPRESSED, compress=True), saving_row(N_RAW, compress=False)]
    print(table(("MB for Pong transitions", "in memory", "file", "more to save", "more to load"), rows))
    print(in_new_process(beyond_the_cap, TIMES_THE_CAP))


if __name__ == "__main__":
    main()
