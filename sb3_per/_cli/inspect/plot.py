"""``inspect --plot``: priorities, their ages, and the most surprising transitions."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from sb3_per._cli.text import printable
from sb3_per._core import Transitions
from sb3_per._store.store import Store
from sb3_per._util.optional import require

_MOST_POINTS = 20_000
_MOST_COLOURS = 10
_N_SURPRISES = 6
_SMALLEST_SIDE = 5
_GIF_SIDE = 256  # frames are scaled by a whole factor, to under twice this
_MOST_GIF_FRAMES = 300
_GIF_MILLISECONDS = 70


def draw(store: Store, title: str, path: Path) -> None:
    if store.n_transitions == 0:
        raise ValueError("the buffer is empty, so there is nothing to plot")
    figure = require("matplotlib.figure", "plot").Figure(figsize=(12, 8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    top, bottom = figure.subfigures(2, 1)
    indices = store.stored_indices()
    priorities = store.get_priorities(indices)
    positive = priorities[priorities > 0]
    floor = positive.min() / 2 if positive.size else 1e-6  # where a logarithmic axis shows zero
    histogram, scatter = top.subplots(1, 2)

    shown = np.maximum(priorities, floor)
    histogram.hist(shown, np.geomspace(shown.min() / 1.1, shown.max() * 1.1, 60))
    histogram.set(xscale="log", title="Priorities", xlabel="priority", ylabel="transitions")
    _draw_ages(scatter, store, floor)
    for ax in (histogram, scatter):
        ax.spines[["top", "right"]].set_visible(False)
    # Steps not yet replayed all share the largest priority, without having surprised anyone: show one of them.
    _, oldest_of_each = np.unique(priorities, return_index=True)
    _draw_surprises(bottom, store, indices[oldest_of_each[::-1][:_N_SURPRISES]])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _draw_ages(ax: Any, store: Store, floor: float) -> None:
    names, stride = store.router.names, -(-store.n_transitions // _MOST_POINTS)
    for name in names:
        newest_first = store.stored_indices(name)[::-1]
        priorities = np.maximum(store.get_priorities(newest_first[::stride]), floor)
        ax.scatter(np.arange(0, len(newest_first), stride), priorities, s=5, alpha=0.4, linewidths=0)
    ax.set(yscale="log", title="Age against priority", xlabel="later transitions in the stream", ylabel="priority")
    if 1 < len(names) <= _MOST_COLOURS:
        legend = ax.legend(ax.collections, ["name"] * len(names), markerscale=3)
        for text, name in zip(legend.get_texts(), names, strict=True):  # as a label, "_a" would be hidden
            text.set(text=printable(name), parse_math=False)


def _picture(obs: np.ndarray, depth: int) -> np.ndarray | None:
    """The newest frame, if the observation is an image."""
    if obs.ndim == 4:  # Gymnasium stacks on a new axis
        obs, depth = obs[-1], 1
    if obs.ndim == 3:
        obs = np.moveaxis(obs, 0, -1) if obs.shape[0] < obs.shape[2] else obs
        obs = obs[..., -3:] if obs.shape[2] == 3 * depth and obs.dtype == np.uint8 else obs[..., -1]
    return obs if obs.ndim > 1 and min(obs.shape[:2]) >= _SMALLEST_SIDE else None


def _draw_surprises(figure: Any, store: Store, indices: np.ndarray) -> None:
    with store.locating(indices) as transitions:
        pairs = transitions.observations(transitions)
        figures = transitions.priorities(), transitions.rewards(), transitions.dones()
    largest = _largest_key(store)
    if (keys := store.layout.keys) is not None:
        pairs = pairs[0][keys[largest]], pairs[1][keys[largest]]
    depth = store.depths[largest]

    figure.suptitle("The most surprising transitions")
    axes = figure.subplots(2, len(indices), squeeze=False, sharey=True)
    for row, label, observations in zip(axes, ("obs", "next_obs"), pairs, strict=True):
        row[0].set_ylabel(label)
        for ax, obs in zip(row, observations, strict=True):
            if (picture := _picture(obs, depth)) is not None:
                ax.imshow(picture, cmap="gray")
                ax.set_yticks([])
            else:
                ax.stairs(obs.reshape(-1).astype(float), fill=True)
            ax.set_xticks([])
    for ax, priority, reward, done in zip(axes[0], *figures, strict=True):
        ax.set_title(f"priority {priority:.3g}\nreward {reward[0]:.3g}{', terminal' if done[0] else ''}", fontsize=10)


def draw_episode(store: Store, steps: Transitions, title: str, path: Path) -> list[Path]:
    """A chart, and a GIF beside it if there are images. Returns what it wrote."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplots(2, sharex=True)
    series = {"reward": steps.rewards()[:, 0], "priority": steps.priorities()}
    for ax, (label, values) in zip(axes, series.items(), strict=True):
        ax.stairs(values, baseline=None)
        ax.set_ylabel(label)
        ax.spines[["top", "right"]].set_visible(False)
    axes[1].set_xlabel("step")
    written = [path.with_suffix(".png") if path.suffix.lower() == ".gif" else path]
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(written[0], dpi=100)

    if (frames := _film(store, steps)) is not None:
        first, *rest = map(require("PIL.Image", "plot").fromarray, frames)
        written.append(path.with_suffix(".gif"))
        first.save(written[1], save_all=True, append_images=rest, duration=_GIF_MILLISECONDS, loop=0)
    return written


def _film(store: Store, steps: Transitions) -> np.ndarray | None:
    """Evenly spaced pictures from an episode's first observation to its last, if those are images."""
    key, count, pictures = _largest_key(store), len(steps), []
    for place in np.linspace(0, count, min(count + 1, _MOST_GIF_FRAMES)).round().astype(np.int64):
        obs = steps.take(np.array([min(place, count - 1)], np.int64)).observation(key, place == count)[0]
        if (picture := _picture(obs, store.depths[key])) is None:
            return None
        stride = max(max(picture.shape[:2]) // _GIF_SIDE, 1)
        pictures.append(picture[::stride, ::stride].copy())
    frames = np.array(pictures)
    if frames.dtype != np.uint8:
        frames = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
        frames = (255 * (frames - frames.min()) / (np.ptp(frames) or 1)).astype(np.uint8)
    zoom = max(_GIF_SIDE // max(frames.shape[1:3]), 1)
    return frames.repeat(zoom, 1).repeat(zoom, 2)


def _largest_key(store: Store) -> int:
    return int(np.argmax([field.nbytes for field in store.layout.observations]))
