"""Loading a million steps of a log, with all its checks, beside storing them unchecked."""

import numpy as np

from benchmarks.contenders import vector_workload
from benchmarks.report import at_most, publish, show_targets, table
from benchmarks.timing import microseconds
from sb3_per import PrioritizedReplayBuffer
from sb3_per._buffers.buffer import store_of
from sb3_per._core import Source, Steps

SIZE = 1_000_000
NAMES = ("observations", "next_observations", "actions", "rewards", "terminals")


def main() -> None:
    work = vector_workload(SIZE, 32)
    columns = [np.concatenate([column] * len(work.fills())) for column in work.columns()]
    log, never = dict(zip(NAMES, columns, strict=True)), np.zeros(SIZE, bool)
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
        table(("a million steps", "ms"), [(name, f"{time / 1000:,.0f}") for name, time in times.items()]),
    )


if __name__ == "__main__":
    main()
