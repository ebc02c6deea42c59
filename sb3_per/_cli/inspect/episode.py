"""``inspect --episode``: one episode, step by step."""

from __future__ import annotations

import itertools

from sb3_per._cli.inspect.plot import draw_episode
from sb3_per._cli.inspect.summary import strict_json
from sb3_per._cli.opening import opened
from sb3_per._cli.text import printable
from sb3_per._core import Ending
from sb3_per._store.episodes import each_episode
from sb3_per._util import checks


def show_episode(file: str, number: int, as_json: bool, plot: str | None) -> None:
    with opened(file) as (store, _, _):
        count = sum(each_episode(store, None, lambda *_: 1))
        if not -count <= number < count:
            raise ValueError(f"--episode counts from 0, or back from -1, and there are {count:,}: got {number}")
        number %= count
        steps, ending = next(itertools.islice(each_episode(store, None, lambda _, *found: found), number, None))
        # The observations of a long episode may not fit in memory, so only those that are drawn are read.
        (_, indices, streams), rewards, priorities = steps.identities(), steps.rewards()[:, 0], steps.priorities()
        actions = steps.column(0).reshape(len(steps), *(store.blueprint.action_space.shape or ()))
        stream = store.router.names[streams[0]]
        end = "terminated" if ending == Ending.TERMINATED else "still open" if ending == Ending.GOES_ON else "truncated"
        title = f"Episode {number} in stream {printable(stream)}: {len(steps):,} steps, return {rewards.sum():g}, {end}"
        written = [] if plot is None else draw_episode(store, steps, title, checks.path("--plot", plot))
    if as_json:
        report = {"episode": number, "stream": stream, "end": end}
        columns = {"indices": indices, "actions": actions, "rewards": rewards, "priorities": priorities}
        print(strict_json(report | {name: array.tolist() for name, array in columns.items()}))
        return
    print(f"{title}\n\n{'step':>7}{'reward':>12}{'priority':>12}")
    largest = priorities.max()
    for step, (reward, priority) in enumerate(zip(rewards, priorities, strict=True)):
        bar = "#" * round(40 * priority / largest) if priority else ""
        print(f"{step:>7}{reward:>12.4g}{priority:>12.4g}  {bar}".rstrip())
    if written:
        print(f"\nWrote {' and '.join(map(str, written))}")
    else:
        print("\n--plot OUT.png draws it, and writes OUT.gif of images.")
