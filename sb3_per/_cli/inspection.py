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

from sb3_per._cli.runs import checkpoints_in
from sb3_per._core import Ending
from sb3_per._store.files.saved import SavedStore
from sb3_per._store.store import Fill, Store
from sb3_per._training.checkpoints.folders import BUFFER, newest_whole
from sb3_per._util import checks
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


def _load(path: Path, resources: contextlib.ExitStack) -> tuple[Store, SavedStore]:
    file: Any = resources.enter_context(path.open("rb"))
    if file.peek(1)[:1] == _PICKLE_MARK:
        file = io.BytesIO(_wrapped_file(path, file))
    saved = SavedStore(file, str(path))
    # Looking at a file must not create the folders that it names.
    scratch = (
        None if saved.blueprint.options.directory is None else resources.enter_context(tempfile.TemporaryDirectory())
    )
    return Store.load(saved, {"directory": scratch}), saved


def _describe_stream(store: Store, name: str, fill: Fill) -> dict[str, Any]:
    with store.locating(fill.first_index + np.arange(fill.held)) as transitions:
        (_, follows, endings), rewards, priorities = (
            transitions.episodes(),
            transitions.rewards(),
            transitions.priorities(),
        )

    def spread(values: np.ndarray) -> dict[str, float] | None:
        values = values.astype(float)
        return {name: float(getattr(values, name)()) for name in ("min", "mean", "max")} if values.size else None

    return {
        "name": name,
        "transitions": fill.held,
        "capacity": fill.capacity,
        "episodes": int((follows == 0).sum()),
        "terminations": int((endings == Ending.TERMINATED).sum()),
        "rewarded": fill.rewarded,
        "rewards": spread(rewards),
        "priorities": spread(priorities),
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
    path = checks.path("file", file)
    if path.is_dir():
        path = (newest_whole(found).folder if (found := checkpoints_in(path)) else path) / BUFFER
    with contextlib.ExitStack() as resources:
        store, saved = _load(path, resources)
        blueprint, classes = saved.blueprint, saved.label.classes
        streams = [_describe_stream(store, *stream) for stream in zip(store.router.names, store.fills(), strict=True)]
        options = blueprint.options.keywords() | {"alpha": store.alpha, "beta": store.beta}
        del options["streams"]
        options |= {} if blueprint.goals is None else blueprint.goals.to_json()
        nbytes, count = store.nbytes + store.disk_bytes, store.n_transitions
        report = {
            "class": classes[0].rpartition(".")[2] if classes else "unknown",
            "transitions": count,
            "episodes": sum(stream["episodes"] for stream in streams),
            "bytes": nbytes,
            "bytes_per_transition": nbytes / count if count else None,
            "file_bytes": path.stat().st_size,
            "observation_space": " ".join(str(blueprint.observation_space).split()),
            "action_space": " ".join(str(blueprint.action_space).split()),
            "options": {"n_envs": store.n_envs, **options, "extras": list(store.extras)},
            "streams": streams,
        }
        if plot is not None:
            from sb3_per._cli.plot import draw

            draw(store, f"{path.name}: {count:,} transitions", checks.path("--plot", plot))
    print(json.dumps(report, indent=2) if as_json else _as_text(report))
