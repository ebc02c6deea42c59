"""``inspect --episode``: one episode, step by step."""

from __future__ import annotations

import itertools
from pathlib import Path

import numpy as np

from sb3_per._cli.inspect.plot import draw_episode
from sb3_per._cli.inspect.summary import strict_json
from sb3_per._cli.opening import opened
from sb3_per._cli.text import printable
from sb3_per._core import Ending
from sb3_per._store.episodes import each_episode
from sb3_per._util import checks

_LONGEST_BAR = 40  # characters


def show_episode(file: str, number: int, as_json: bool, plot: str | None) -> None:
    """Print the rewards and priorities of one episode. A negative ``number`` counts back from the last."""
    with opened(file) as buffer:
        store = buffer.store
        n_episodes = sum(each_episode(store, None, lambda *_: 1))
        if not -n_episodes <= number < n_episodes:
            raise ValueError(f"--episode counts from 0, or back from -1, and there are {n_episodes:,}: got {number}")
        number %= n_episodes
        episodes = each_episode(store, None, lambda _, steps, ending: (steps, ending))
        steps, ending = next(itertools.islice(episodes, number, None))

        # The observations of a long episode may not fit in memory, so only those that are drawn are read.
        _, indices, streams = steps.identities()
        rewards = steps.rewards()[:, 0]
        priorities = steps.priorities()
        action_shape = store.blueprint.action_space.shape or ()
        actions = steps.column(0).reshape(len(steps), *action_shape)
        stream = store.router.names[streams[0]]
        end = _word_for(ending)
        title = f"Episode {number} in stream {printable(stream)}: {len(steps):,} steps, return {rewards.sum():g}, {end}"
        written = [] if plot is None else draw_episode(store, steps, title, checks.path("--plot", plot))

    if as_json:
        report = {
            "episode": number,
            "stream": stream,
            "end": end,
            "indices": indices.tolist(),
            "actions": actions.tolist(),
            "rewards": rewards.tolist(),
            "priorities": priorities.tolist(),
        }
        print(strict_json(report))
    else:
        _print_table(title, rewards, priorities, written)


def _word_for(ending: int) -> str:
    if ending == Ending.TERMINATED:
        return "terminated"
    if ending == Ending.GOES_ON:
        return "still open"
    return "truncated"


def _print_table(title: str, rewards: np.ndarray, priorities: np.ndarray, written: list[Path]) -> None:
    print(f"{title}\n\n{'step':>7}{'reward':>12}{'priority':>12}")
    largest = priorities.max()
    for step, (reward, priority) in enumerate(zip(rewards, priorities, strict=True)):
        bar = "#" * round(_LONGEST_BAR * priority / largest) if priority else ""
        print(f"{step:>7}{reward:>12.4g}{priority:>12.4g}  {bar}".rstrip())
    if written:
        print(f"\nWrote {' and '.join(map(str, written))}")
    else:
        print("\n--plot OUT.png draws it, and writes OUT.gif of images.")
