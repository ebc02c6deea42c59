"""``inspect --plot``: the charts of a buffer, and those of one episode."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sb3_per._cli.inspect.pictures import largest_key, picture_of, write_gif
from sb3_per._cli.text import printable
from sb3_per._core import Transitions
from sb3_per._store.store import Store
from sb3_per._util.optional import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, SubFigure

_MOST_POINTS = 20_000
_MOST_COLOURS = 10
_N_BIN_EDGES = 60
_N_SURPRISES = 6


def draw_buffer(store: Store, title: str, path: Path) -> None:
    """Draw the buffer's priorities, their ages, and the most surprising transitions."""
    if store.n_transitions == 0:
        raise ValueError("the buffer is empty, so there is nothing to plot")
    figure = _new_figure(title, size=(12, 8))
    top, bottom = figure.subfigures(2, 1, squeeze=False).flat
    histogram, scatter = top.subplots(1, 2)

    indices = store.stored_indices()
    priorities = store.get_priorities(indices)
    positive = priorities[priorities > 0]
    floor = positive.min() / 2 if positive.size else 1e-6  # where a logarithmic axis shows zero
    _draw_histogram(histogram, np.maximum(priorities, floor))
    _draw_ages(scatter, store, floor)

    # Steps not yet replayed all share the largest priority, without having surprised anyone: show one of them.
    _, oldest_of_each_priority = np.unique(priorities, return_index=True)
    most_surprising = oldest_of_each_priority[::-1][:_N_SURPRISES]
    _draw_surprises(bottom, store, indices[most_surprising])
    _save(figure, path)


def draw_episode(store: Store, steps: Transitions, title: str, path: Path) -> list[Path]:
    """Draw an episode's rewards and priorities, with a GIF beside them if it has images. Returns the files."""
    figure = _new_figure(title, size=(10, 5))
    top, bottom = figure.subplots(2, sharex=True)
    _draw_series(top, "reward", steps.rewards()[:, 0])
    _draw_series(bottom, "priority", steps.priorities())
    bottom.set_xlabel("step")
    chart = path.with_suffix(".png") if path.suffix.lower() == ".gif" else path
    _save(figure, chart)
    gif = path.with_suffix(".gif")
    if write_gif(store, steps, gif):
        return [chart, gif]
    return [chart]


def _new_figure(title: str, size: tuple[int, int]) -> Figure:
    figure = require("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def _open_the_frame(ax: Axes) -> None:
    ax.spines[["top", "right"]].set_visible(False)


def _draw_series(ax: Axes, label: str, values: np.ndarray) -> None:
    ax.stairs(values, baseline=None)
    ax.set_ylabel(label)
    _open_the_frame(ax)


def _draw_histogram(ax: Axes, priorities: np.ndarray) -> None:
    edges = np.geomspace(priorities.min() / 1.1, priorities.max() * 1.1, _N_BIN_EDGES)
    ax.hist(priorities, edges.tolist())
    ax.set(xscale="log", title="Priorities", xlabel="priority", ylabel="transitions")
    _open_the_frame(ax)


def _draw_ages(ax: Axes, store: Store, floor: float) -> None:
    names = store.router.names
    stride = math.ceil(store.n_transitions / _MOST_POINTS)
    for name in names:
        newest_first = store.stored_indices(name)[::-1]
        ages = np.arange(0, len(newest_first), stride)
        priorities = np.maximum(store.get_priorities(newest_first[::stride]), floor)
        ax.scatter(ages, priorities, s=5, alpha=0.4, linewidths=0)
    ax.set(yscale="log", title="Age against priority", xlabel="later transitions in the stream", ylabel="priority")
    _open_the_frame(ax)
    if 1 < len(names) <= _MOST_COLOURS:
        # The names are put in afterwards, since matplotlib hides a label that starts with an underscore.
        legend = ax.legend(ax.collections, ["name"] * len(names), markerscale=3)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=printable(name), parse_math=False)


def _draw_surprises(figure: SubFigure, store: Store, indices: np.ndarray) -> None:
    """Draw a column for each of these transitions, with its observation above its next one."""
    with store.locating(indices) as transitions:
        observations, next_observations = transitions.observations(transitions)
        priorities = transitions.priorities()
        rewards = transitions.rewards()[:, 0]
        dones = transitions.dones()[:, 0]
    key = largest_key(store)
    if store.layout.keys is not None:
        observations = observations[store.layout.keys[key]]
        next_observations = next_observations[store.layout.keys[key]]

    figure.suptitle("The most surprising transitions")
    top, bottom = figure.subplots(2, len(indices), squeeze=False, sharey=True)
    top[0].set_ylabel("obs")
    bottom[0].set_ylabel("next_obs")
    for column in range(len(indices)):
        _draw_observation(top[column], observations[column], store.depths[key])
        _draw_observation(bottom[column], next_observations[column], store.depths[key])
        ending = ", terminal" if dones[column] else ""
        top[column].set_title(f"priority {priorities[column]:.3g}\nreward {rewards[column]:.3g}{ending}", fontsize=10)


def _draw_observation(ax: Axes, obs: np.ndarray, depth: int) -> None:
    picture = picture_of(obs, depth)
    if picture is None:
        ax.stairs(obs.reshape(-1).astype(float), fill=True)
    else:
        ax.imshow(picture, cmap="gray")
        ax.set_yticks([])
    ax.set_xticks([])
