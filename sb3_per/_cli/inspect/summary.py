"""``inspect``: what a saved buffer holds."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from sb3_per._cli.inspect.plot import draw_buffer
from sb3_per._cli.opening import OpenedBuffer, opened
from sb3_per._cli.text import printable
from sb3_per._core import Ending
from sb3_per._store.store import Fill, Store
from sb3_per._util import checks
from sb3_per._util.memory import readable

_Spread = dict[str, float] | None  # the least, the mean and the largest of some values, or None if there are none
_HEADINGS = ["stream", "transitions", "capacity", "episodes", "rewarded", "rewards (min/mean/max)", "priorities"]


class _StreamReport(TypedDict):
    name: str
    transitions: int
    capacity: int
    episodes: int
    terminations: int
    rewarded: int
    rewards: _Spread
    priorities: _Spread


def show_summary(file: str, as_json: bool, plot: str | None) -> None:
    """Print a report on the buffer and each of its streams, and draw the buffer if ``plot`` names a file."""
    with opened(file) as buffer:
        report = _report(buffer)
        if plot is not None:
            title = f"{printable(buffer.path.name)}: {buffer.store.n_transitions:,} transitions"
            draw_buffer(buffer.store, title, checks.path("--plot", plot))
    print(strict_json(report, indent=2) if as_json else _as_text(report))


def strict_json(report: Mapping[str, object], indent: int | None = None) -> str:
    """Return valid JSON, in which numbers that are not finite are the strings "Infinity", "-Infinity" and "NaN"."""
    with_strings = json.loads(json.dumps(report), parse_constant=str)
    return json.dumps(with_strings, indent=indent)


def _report(buffer: OpenedBuffer) -> dict[str, Any]:
    """Return what ``--json`` prints."""
    store = buffer.store
    blueprint = buffer.saved.blueprint
    classes = buffer.saved.label.classes
    streams = [_stream_report(store, name, fill) for name, fill in zip(store.router.names, store.fills(), strict=True)]
    n_bytes = store.nbytes + store.disk_bytes

    options = blueprint.options.keywords() | {"alpha": store.alpha, "beta": store.beta}
    del options["streams"]  # each has a report of its own
    if blueprint.goals is not None:
        options |= blueprint.goals.to_json()

    return {
        "class": classes[0].rpartition(".")[2] if classes else "unknown",
        "transitions": store.n_transitions,
        "episodes": sum(stream["episodes"] for stream in streams),
        "bytes": n_bytes,
        "bytes_per_transition": n_bytes / store.n_transitions if store.n_transitions else None,
        "file_bytes": buffer.path.stat().st_size,
        "observation_space": " ".join(str(blueprint.observation_space).split()),
        "action_space": " ".join(str(blueprint.action_space).split()),
        "options": {"n_envs": store.n_envs, **options, "extras": list(store.extras)},
        "streams": streams,
    }


def _stream_report(store: Store, name: str, fill: Fill) -> _StreamReport:
    with store.locating(store.stored_indices(name)) as transitions:
        _, follows_another, endings = transitions.episodes()
        rewards = transitions.rewards()
        priorities = transitions.priorities()
    return {
        "name": name,
        "transitions": fill.held,
        "capacity": fill.capacity,
        "episodes": int((follows_another == 0).sum()),
        "terminations": int((endings == Ending.TERMINATED).sum()),
        "rewarded": fill.rewarded,
        "rewards": _spread(rewards),
        "priorities": _spread(priorities),
    }


def _spread(values: np.ndarray) -> _Spread:
    if values.size == 0:
        return None
    values = values.astype(float)
    return {"min": float(values.min()), "mean": float(values.mean()), "max": float(values.max())}


def _as_text(report: dict[str, Any]) -> str:
    options = ", ".join(_option_as_text(name, value) for name, value in report["options"].items())
    lines = [
        f"{report['class']}: {report['transitions']:,} transitions in {report['episodes']:,} episodes",
        f"observations  {report['observation_space']:.200}",
        f"actions       {report['action_space']:.200}",
        f"options       {options}",
        f"size          {readable(report['bytes'])} loaded, {report['bytes_per_transition'] or 0:,.0f} bytes per "
        f"transition; the file has {readable(report['file_bytes'])}",
        "",
    ]
    rows = [_HEADINGS] + [_cells_of(stream) for stream in report["streams"]]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(printable(line) for line in lines)


def _option_as_text(name: str, value: object) -> str:
    return f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"


def _cells_of(stream: _StreamReport) -> list[str]:
    return [
        printable(stream["name"]),
        f"{stream['transitions']:,}",
        f"{stream['capacity']:,}",
        f"{stream['episodes']:,}",
        f"{stream['rewarded']:,}",
        _spread_as_text(stream["rewards"]),
        _spread_as_text(stream["priorities"]),
    ]


def _spread_as_text(spread: _Spread) -> str:
    if spread is None:
        return ""
    return " / ".join(f"{value:.3g}" for value in spread.values())
