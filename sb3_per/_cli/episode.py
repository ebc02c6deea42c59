"""``inspect --episode``: one episode, step by step."""

from __future__ import annotations

import itertools
import json

from sb3_per._cli.opening import opened
from sb3_per._cli.plot import draw_episode
from sb3_per._store.episodes import each_episode, read_episode
from sb3_per._util import checks


def show_episode(file: str, number: int, as_json: bool, plot: str | None) -> None:
    with opened(file) as (store, _, _):
        count = sum(each_episode(store, None, lambda *_: 1))
        if not -count <= number < count:
            raise ValueError(f"--episode counts from 0, or back from -1, and there are {count:,}: got {number}")
        number %= count
        steps, ending = next(itertools.islice(each_episode(store, None, lambda _, *found: found), number, None))
        episode, priorities = read_episode(store, steps, ending), steps.priorities()
        end = "terminated" if episode.terminations[-1] else "truncated" if episode.truncations[-1] else "still open"
        summary = f"{len(steps):,} steps, return {episode.rewards.sum():g}, {end}"
        title = f"Episode {number} in stream {episode.stream}: {summary}"
        written = [] if plot is None else draw_episode(store, episode, priorities, title, checks.path("--plot", plot))
    columns = {
        "indices": episode.indices,
        "actions": episode.actions,
        "rewards": episode.rewards,
        "priorities": priorities,
    }
    if as_json:
        report = {"episode": number, "stream": episode.stream, "end": end}
        print(json.dumps(report | {name: array.tolist() for name, array in columns.items()}))
        return
    print(f"{title}\n\n{'step':>7}{'reward':>12}{'priority':>12}")
    largest = priorities.max()
    for step, (reward, priority) in enumerate(zip(episode.rewards, priorities, strict=True)):
        bar = "#" * round(40 * priority / largest) if priority else ""
        print(f"{step:>7}{reward:>12.4g}{priority:>12.4g}  {bar}".rstrip())
    print(
        f"\nWrote {' and '.join(map(str, written))}"
        if written
        else "\n--plot OUT.png draws it, and writes OUT.gif of images."
    )
