"""``inspect``: what a saved buffer holds."""

from __future__ import annotations

import contextlib
import io
import json
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from sb3_per._buffers.buffer import SumTreeReplayBuffer
from sb3_per._cli.runs import newest_checkpoint
from sb3_per._core.engine import Ending
from sb3_per._store.files.header import SavedBuffer
from sb3_per._training.checkpoints import BUFFER
from sb3_per._util.memory import readable

_PICKLE_MARK = b"\x80"


class _Wrapper:
    """Stands in for whatever a pickle names, so that looking into one runs none of its code."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *args: Any) -> None:
        pass

    __setitem__ = append = extend = _ignore


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Wrapper


def _wrapped_file(path: Path, file: Any) -> bytes:
    try:
        return bytes(memoryview(_InertUnpickler(file).load().state["file"]))
    except Exception:
        raise ValueError(
            f"{path} is a pickle, but not a whole one of an sb3-per buffer. A stock SB3 buffer can be converted "
            "with add_from()"
        ) from None


def _load(path: Path, resources: contextlib.ExitStack) -> tuple[SumTreeReplayBuffer, SavedBuffer, str | None]:
    file: Any = resources.enter_context(path.open("rb"))
    if file.peek(1)[:1] == _PICKLE_MARK:
        file = io.BytesIO(_wrapped_file(path, file))
    saved = SavedBuffer(file, str(path))
    directory = saved.options.directory
    # Looking at a file must not create the folders that it names.
    scratch = None if directory is None else resources.enter_context(tempfile.TemporaryDirectory())
    buffer = object.__new__(SumTreeReplayBuffer)
    saved.restore(buffer, "cpu", {"directory": scratch})
    return buffer, saved, directory


def _describe_stream(buffer: SumTreeReplayBuffer, name: str) -> dict[str, Any]:
    stream = buffer._memory.streams[buffer._router.number(name)]
    transitions = buffer._memory.locate(buffer.stored_indices(name))
    _, follows, endings = transitions.episodes()

    def spread(values: np.ndarray) -> dict[str, float] | None:
        values = values.astype(float)
        return {name: float(getattr(values, name)()) for name in ("min", "mean", "max")} if values.size else None

    return {
        "name": name,
        "transitions": stream.ring.count,
        "capacity": stream.ring.capacity,
        "episodes": int((follows == 0).sum()),
        "terminations": int((endings == Ending.TERMINATED).sum()),
        "rewarded": stream.n_rewarded,
        "rewards": spread(transitions.rewards()),
        "priorities": spread(transitions.priorities()),
    }


def _as_text(report: dict[str, Any]) -> str:
    options = ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in report["options"].items()
    )
    lines = [
        f"{report['class']}: {report['transitions']:,} transitions in {report['episodes']:,} episodes",
        f"observations  {report['observation_space']:.200}",
        f"actions       {report['action_space']:.200}",
        f"options       {options}",
        f"size          {readable(report['bytes'])} loaded, {report['bytes_per_transition'] or 0:,.0f} bytes per "
        f"transition; the file has {readable(report['file_bytes'])}",
        "",
    ]
    rows = [("stream", "transitions", "capacity", "episodes", "rewarded", "rewards (min/mean/max)", "priorities")]
    for stream in report["streams"]:
        counts = (f"{stream[key]:,}" for key in ("transitions", "capacity", "episodes", "rewarded"))
        spreads = (" / ".join(f"{x:.3g}" for x in (stream[key] or {}).values()) for key in ("rewards", "priorities"))
        rows.append((stream["name"], *counts, *spreads))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(lines + ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def inspect(file: str, as_json: bool, plot: str | None) -> None:
    path = Path(file)
    if path.is_dir():
        path = newest_checkpoint(path) / BUFFER
    with contextlib.ExitStack() as resources:
        buffer, saved, directory = _load(path, resources)
        streams = [_describe_stream(buffer, name) for name in buffer.stream_names]
        options = buffer._options.keywords() | {"alpha": buffer.alpha, "beta": buffer.beta, "directory": directory}
        del options["streams"]
        nbytes, count = buffer.nbytes + buffer._disk_bytes, buffer.n_transitions
        report = {
            "class": saved.classes[0].rpartition(".")[2] if saved.classes else "unknown",
            "transitions": count,
            "episodes": sum(stream["episodes"] for stream in streams),
            "bytes": nbytes,
            "bytes_per_transition": nbytes / count if count else None,
            "file_bytes": path.stat().st_size,
            "observation_space": " ".join(str(buffer.observation_space).split()),
            "action_space": " ".join(str(buffer.action_space).split()),
            "options": {"n_envs": buffer.n_envs, **options, "extras": list(buffer._extras)},
            "streams": streams,
        }
        if plot is not None:
            from sb3_per._cli.plot import draw

            draw(buffer, f"{path.name}: {count:,} transitions", Path(plot))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
