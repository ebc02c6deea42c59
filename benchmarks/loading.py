"""Loading a million steps beside storing them unchecked, reading a table beside sorting it, and small loads."""

import functools
import statistics
import time

import numpy as np
import pandas as pd

from benchmarks.contenders import vector_workload
from benchmarks.report import Row, at_most, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedReplayBuffer, read_log
from sb3_per._buffers.buffer import store_of
from sb3_per._core import Source, Steps

SIZE = 1_000_000
NAMES = ("observations", "next_observations", "actions", "rewards", "terminals")


def publish_large_loads() -> None:
    work = vector_workload(SIZE, 32)
    columns = [np.concatenate([column] * len(work.fills())) for column in work.columns()]
    log = dict(zip(NAMES, columns, strict=True))
    never = np.zeros(SIZE, bool)
    short_log = {name: column for name, column in log.items() if name != "next_observations"}

    def new() -> PrioritizedReplayBuffer:
        return PrioritizedReplayBuffer(*work.arguments)

    def unchecked() -> None:
        store = store_of(new())
        endings = store.layout.endings(SIZE, log["terminals"], never, None, True)
        store.add_consecutive(Steps(store.layout, SIZE, *columns[:4], endings, None, ()), 0, Source.ROLLOUTS)

    calls = {
        "unchecked": unchecked,
        "`add_rollout`": lambda: new().add_rollout(*columns, never),
        "`add_from` a dict": lambda: new().add_from(log),
        "`add_from` a dict without `next_observations`": lambda: new().add_from(short_log),
    }
    times = microseconds(calls)
    show_targets(*(at_most(f"{name} / unchecked", times[name] / times["unchecked"], 1.5) for name in list(calls)[1:]))
    publish(
        "performance.md",
        "loading",
        table(("a million steps", "ms"), [(name, f"{taken / 1000:,.0f}") for name, taken in times.items()]),
    )


def tables() -> dict[str, pd.DataFrame]:
    """A thousand days of a thousand shops, sorted by day, in the types that tables have."""
    rng = np.random.default_rng(0)
    days, shops = np.divmod(np.arange(SIZE), 1000)
    numbers = pd.DataFrame({"day": days, "shop": shops, "price": rng.random(SIZE), "profit": rng.random(SIZE)})
    numbers = numbers.assign(stock=rng.integers(50, size=SIZE), order=rng.integers(3, size=SIZE))
    dates = pd.Timestamp(2020, 1, 1) + pd.to_timedelta(numbers["day"], "D")
    instants = dates + pd.to_timedelta(numbers["shop"], "s")
    text = numbers.assign(shop="shop " + numbers["shop"].astype(str), order=rng.choice(["few", "many", "none"], SIZE))
    return {
        "numbers": numbers,
        "shuffled numbers": numbers.sample(frac=1, random_state=0),
        "dates": numbers.assign(day=dates),
        "text": text,
        "dates as text": text.assign(day=dates.astype(str)),
        "a million times as text": text.assign(day=instants.astype(str)),
    }


def reading_ratio(name: str, rows: pd.DataFrame) -> Row:
    names = {"observations": ["price", "stock"], "actions": "order", "rewards": "profit"}
    calls = {
        "read": functools.partial(read_log, rows, episode="shop", time="day", **names),
        "sort": functools.partial(rows.sort_values, ["shop", "day"]),
    }
    times = microseconds(calls, rounds=5)
    return at_most(f"`read_log` / pandas' sort, with {name}", times["read"] / times["sort"], 3)


def single_step_ratio() -> Row:
    work = vector_workload(10_000, 32)
    step = [column[:1] for column in work.columns()]
    added = PrioritizedReplayBuffer(*work.arguments)
    rolled = PrioritizedReplayBuffer(*work.arguments)
    calls = {
        "add": functools.partial(added.add, *step, [{}]),
        "add_rollout": functools.partial(rolled.add_rollout, *step, np.zeros(1, bool)),
    }
    times = microseconds(calls)
    return at_most("`add_rollout` of one step / `add`", times["add_rollout"] / times["add"], 5)


def seconds_to_copy(n_streams: int) -> float:
    """Each copy needs an empty buffer, whose building does not count."""
    work = vector_workload(10_000, 32)
    step = [column[:1] for column in work.columns()]
    names = [f"stream {number}" for number in range(n_streams)]
    source = PrioritizedReplayBuffer(*work.arguments, streams=names)
    for name in names:
        source.add(*step, stream=name)
    seconds = []
    for _ in range(9):
        target = PrioritizedReplayBuffer(*work.arguments, streams=names)
        start = time.perf_counter()
        target.add_from(source)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def streams_ratio() -> Row:
    return at_most("`add_from` of 1,000 streams / of 100", seconds_to_copy(1000) / seconds_to_copy(100), 12)


def main() -> None:
    publish_large_loads()
    reading = [reading_ratio(name, rows) for name, rows in tables().items()]
    show_targets(*reading, single_step_ratio(), streams_ratio())


if __name__ == "__main__":
    main()
