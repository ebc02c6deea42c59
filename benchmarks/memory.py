"""Bytes per Atari transition, by the buffer's own count and by the process's resident memory."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks import atari_frames
from benchmarks.report import publish, table
from sb3_per import PrioritizedReplayBuffer

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "Qbert", "BeamRider", "Enduro", "SpaceInvaders", "Riverraid")
SPACES = (atari_frames.OBSERVATION_SPACE, atari_frames.ACTION_SPACE)


def resident() -> int:
    return psutil.Process().memory_info().rss


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def peak() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def filled(recorded: dict[str, Any], size: int, **options: Any) -> PrioritizedReplayBuffer:
    buffer = PrioritizedReplayBuffer(size, *SPACES, "cpu", frame_stack=4, seed=0, **options)
    for step in atari_frames.steps(recorded, size + size // 10):  # past full, so that eviction is at work
        buffer.add(*step)
    return buffer


def bytes_per_transition(game: str, size: int, compress: bool) -> tuple[float, float]:
    recorded = atari_frames.recording(game)
    filled(recorded, 100, compress=compress).sample(32)  # loads the code, which is no cost of the data
    before = resident()
    buffer = filled(recorded, size, compress=compress)
    return buffer.nbytes / size, (resident() - before) / size


def extra_while_saving(path: str, size: int, compress: bool) -> tuple[int, int, float]:
    buffer = filled(atari_frames.recording("Pong"), size, compress=compress)
    forget_peak()
    before = resident()
    buffer.save(path)
    return buffer.nbytes, Path(path).stat().st_size, (peak() - before) / buffer.nbytes


def extra_while_loading(path: str) -> float:
    forget_peak()
    before = resident()
    buffer = PrioritizedReplayBuffer.load(path, "cpu")
    return (peak() - before) / buffer.nbytes - 1


def beyond_the_cap() -> tuple[int, int, int]:
    """Cap all the data the process may allocate, then hold four times as much on disk."""
    import resource

    recorded = atari_frames.recording("Pong")
    cap = psutil.Process().memory_info().data + 200_000_000
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    with tempfile.TemporaryDirectory(dir=atari_frames.CACHE) as directory:
        buffer = filled(recorded, 4 * cap // (84 * 84) + 1, directory=directory)
        first = buffer.stored_indices()[0]
        for index, step in enumerate(atari_frames.steps(recorded, first + 2_000)):
            assert index < first or (buffer.get([index]).observations.numpy() == step[0]).all()
        buffer.sample(32)
        return cap, int(buffer.stats()["disk_bytes"]), buffer.nbytes


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--size", type=int, default=200_000, help="transitions per game; Pong also gets five times that"
    )
    size = parser.parse_args().size
    if sys.platform != "linux":
        sys.exit("This benchmark reads Linux's /proc.")
    for game in GAMES:
        atari_frames.recording(game)

    cases = [("Pong", 5 * size, False), ("Pong", 5 * size, True), *((game, size, True) for game in GAMES)]
    results = [in_new_process(bytes_per_transition, *case) for case in cases]
    rows = [
        (game, f"{count:,}", "yes" if compress else "no", f"{counted:,.0f}", f"{measured:,.0f}")
        for (game, count, compress), (counted, measured) in zip(cases, results, strict=True)
    ]
    medians = (f"**{statistics.median(column):,.0f}**" for column in zip(*results[2:], strict=True))
    rows.append(("**median of the nine**", f"{size:,}", "yes", *medians))
    header = ("game", "transitions", "compressed", "B each, by `nbytes`", "B each, by resident memory")
    publish("performance.md", "memory", table(header, rows))

    rows = []
    with tempfile.TemporaryDirectory(dir=atari_frames.CACHE) as directory:
        for count, compress in ((5 * size, True), (3 * size + size // 2, False)):
            held, written, saving = in_new_process(extra_while_saving, f"{directory}/buffer", count, compress)
            loading = in_new_process(extra_while_loading, f"{directory}/buffer")
            sizes = f"{held / 1e6:,.0f} MB", f"{written / 1e6:,.0f} MB"
            rows.append((f"{count:,}", "yes" if compress else "no", *sizes, f"{saving:.1%}", f"{loading:.1%}"))
    header = ("Pong transitions", "compressed", "in memory", "file", "extra memory to save", "to load")
    publish("performance.md", "saving", table(header, rows))

    cap, on_disk, held = in_new_process(beyond_the_cap)
    publish(
        "performance.md",
        "disk",
        f"With all the data of the process capped at {cap / 1e9:.2f} GB (`RLIMIT_DATA`), a Pong buffer held "
        f"{on_disk / 1e9:.2f} GB on disk, {on_disk / cap:.1f} times the cap, and {held / 1e6:.0f} MB in memory.",
    )


if __name__ == "__main__":
    main()
