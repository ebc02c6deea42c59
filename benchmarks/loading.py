"""Loading a million steps, reading a table beside sorting it, and small loads."""

import functools
import itertools
import statistics
import time

import numpy as np
import pandas as pd
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks.report import Row, at_least, at_most, publish, show_targets, table
from benchmarks.timing import microseconds, time_ratio
from benchmarks.workloads import vector_workload
from sb3_per import PrioritizedReplayBuffer, read_log
from sb3_per._buffers.buffer import store_of
from sb3_per._core import Source, Steps

SIZE = 1_000_000

ONE_BY_ONE = "SB3's `add`, step by step"
ROLLOUT = "`add_rollout`"
FROM_DICT = "`add_from` a dict of arrays"
FROM_SHORT_DICT = "`add_from` a dict without `next_observations`"
FROM_STOCK = "`add_from` SB3's buffer"


def report_large_loads() -> None:
    work = vector_workload(SIZE)
    columns = [np.concatenate([column] * work.n_fills) for column in work.columns()]
    obs, next_obs, actions, rewards, terminated = columns
    truncated = np.zeros(SIZE, bool)
    short_log = {"observations": obs, "actions": actions, "rewards": rewards, "terminals": terminated}
    log = short_log | {"next_observations": next_obs}
    stock = ReplayBuffer(*work.arguments)

    def new() -> PrioritizedReplayBuffer:
        return PrioritizedReplayBuffer(*work.arguments)

    def step_by_step() -> None:
        for step in itertools.islice(itertools.cycle(work.steps), SIZE):
            stock.add(*step)

    def unchecked() -> None:
        store = store_of(new())
        endings = store.layout.endings(SIZE, terminated, truncated, None, True)
        steps = Steps(store.layout, SIZE, obs, next_obs, actions, rewards, endings, None, ())
        store.add_consecutive(steps, 0, Source.ROLLOUTS)

    calls = {
        ONE_BY_ONE: step_by_step,  # first, since it fills SB3's buffer
        ROLLOUT: lambda: new().add_rollout(*columns, truncated),
        FROM_DICT: lambda: new().add_from(log),
        FROM_STOCK: lambda: new().add_from(stock),
        FROM_SHORT_DICT: lambda: new().add_from(short_log),
        "unchecked": unchecked,
    }
    times = microseconds(calls, rounds=5)
    rows = [(name, f"{times[name] / 1000:,.0f}") for name in (ONE_BY_ONE, ROLLOUT, FROM_DICT, FROM_STOCK)]
    publish("performance.md", "loading", table(("a million steps", "ms"), rows))
    targets = []
    for name in (ROLLOUT, FROM_STOCK):
        targets.append(at_least(f"SB3's `add` / {name}", times[ONE_BY_ONE] / times[name], 20))
    for name in (ROLLOUT, FROM_DICT, FROM_SHORT_DICT):
        targets.append(at_most(f"{name} / unchecked", times[name] / times["unchecked"], 1.5))
    show_targets(*targets)


def tables() -> dict[str, pd.DataFrame]:
    """Make a thousand days of a thousand shops, sorted by day, in the types that tables have."""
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
    read = functools.partial(read_log, rows, episode="shop", time="day", **names)
    sort = functools.partial(rows.sort_values, ["shop", "day"])
    return at_most(f"`read_log` / pandas' sort, with {name}", time_ratio(read, sort, rounds=5), 3)


def single_step_ratio() -> Row:
    work = vector_workload(10_000)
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
    """Time `add_from`. Each copy needs an empty buffer, whose building does not count."""
    work = vector_workload(10_000)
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
    report_large_loads()
    reading = [reading_ratio(name, rows) for name, rows in tables().items()]
    show_targets(*reading, single_step_ratio(), streams_ratio())


if __name__ == "__main__":
    main()
