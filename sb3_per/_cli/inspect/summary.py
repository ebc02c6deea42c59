"""``inspect``: what a saved buffer holds."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from sb3_per._cli.opening import opened
from sb3_per._cli.text import printable
from sb3_per._core import Ending
from sb3_per._store.store import Fill, Store
from sb3_per._util import checks
from sb3_per._util.memory import readable


def _describe_stream(store: Store, name: str, fill: Fill) -> dict[str, Any]:
    with store.locating(store.stored_indices(name)) as transitions:
        _, follows, endings = transitions.episodes()
        rewards, priorities = transitions.rewards(), transitions.priorities()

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
        rows.append((printable(stream["name"]), *counts, *spreads))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(map(printable, lines))


def strict_json(report: dict[str, Any], indent: int | None = None) -> str:
    """JSON has no numbers that are not finite, so those become the strings "Infinity", "-Infinity" and "NaN"."""
    return json.dumps(json.loads(json.dumps(report), parse_constant=str), indent=indent)


def inspect(file: str, as_json: bool, plot: str | None) -> None:
    with opened(file) as (store, saved, path):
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
            from sb3_per._cli.inspect.plot import draw

            draw(store, f"{printable(path.name)}: {count:,} transitions", checks.path("--plot", plot))
    print(strict_json(report, indent=2) if as_json else _as_text(report))
