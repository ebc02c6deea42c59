"""The cost of replay per gradient step, beside SB3's buffers and the peers'."""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable
from importlib.metadata import version

import matplotlib.pyplot as plt
import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import contenders
from benchmarks.contenders import Cycle, Workload, ours, pong_workload, vector_workload
from benchmarks.report import DOCS, Row, at_least, at_most, publish, ratios, table
from benchmarks.timing import microseconds
from sb3_per import MultiStreamReplayBuffer, PrioritizedReplayBuffer

MILLION = 1_000_000
PEERS = {"cpprb": contenders.cpprb, "Tianshou": contenders.tianshou, "TorchRL": contenders.torchrl}
OURS, SB3 = "sb3-per", "SB3 uniform"


def peers_that_load() -> dict[str, Callable[[Workload], Cycle]]:
    try:
        contenders.torchrl(vector_workload(10_000, 32))()
    except (ImportError, RuntimeError) as error:  # its wheel works only with the torch it was built for
        print(f"Leaving TorchRL out: {error}")
        return {name: build for name, build in PEERS.items() if name != "TorchRL"}
    return PEERS


def compare(
    work: Workload, peers: dict[str, Callable[[Workload], Cycle]], others: dict[str, Callable[[Workload], Cycle]]
) -> dict[str, float]:
    print(work.name, flush=True)
    builders = {OURS: ours, SB3: contenders.sb3, **peers, **others}
    # A block must span several refreshes of the ranks, which come every size / 4 writes.
    least = {f"{OURS}, rank": work.size // (work.batch_size + 1)}
    return microseconds({name: build(work) for name, build in builders.items()}, least_calls=least)


def variant(**options: object) -> Callable[[Workload], Cycle]:
    return functools.partial(ours, **options)


def cycles(peers: dict[str, Callable[[Workload], Cycle]]) -> tuple[dict[str, dict[str, float]], list[Row]]:
    small, large, pong = vector_workload(MILLION, 32), vector_workload(MILLION, 256), pong_workload(100_000)
    mixed = variant(rewarded_share=0.5, streams={"a": {"envs": [0]}, "b": {}})
    variants = {
        "SB3 n-step": contenders.sb3_n_step,
        f"{OURS}, n_steps=3": variant(n_steps=3),
        f"{OURS}, balance + 2 streams": mixed,
        f"{OURS}, rank": variant(prioritization="rank"),
    }
    compressing = {f"{OURS}, compressed": variant(compress=True), "sb3-extra-buffers": contenders.extra_buffers}
    times = {
        work.name: compare(work, peers, others)
        for work, others in ((small, variants), (large, {}), (pong, compressing))
    }
    rows = []
    for (name, found), (over_peer, over_sb3) in zip(times.items(), ((6, 4), (4.5, 2.5), (5.5, 3)), strict=True):
        fastest = min(peers, key=found.__getitem__)
        rows.append(at_least(f"{name}: {fastest} / ours", found[fastest] / found[OURS], over_peer))
        rows.append(at_least(f"{name}: SB3 / ours", found[SB3] / found[OURS], over_sb3))
    for option, target in (("n_steps=3", 1.15), ("balance + 2 streams", 1.5), ("rank", 2)):
        rows.append(
            at_most(f"{option} / plain", times[small.name][f"{OURS}, {option}"] / times[small.name][OURS], target)
        )
    for other, target in ((SB3, 1), ("sb3-extra-buffers", 3)):
        ratio = times[pong.name][other] / times[pong.name][f"{OURS}, compressed"]
        rows.append(at_least(f"Pong: {other} / ours compressed", ratio, target))
    return times, rows


def scaling() -> Row:
    times = microseconds({str(size): ours(vector_workload(size, 32)) for size in (100_000, 10 * MILLION)})
    return at_most("10M stored / 100k stored", times[str(10 * MILLION)] / times["100000"], 2)


def many_envs(n_envs: int) -> dict[str, float]:
    work = vector_workload(MILLION, 32, n_envs)

    def adding(buffer: ReplayBuffer) -> Cycle:
        steps = itertools.cycle(work.steps)
        for _ in range(MILLION // n_envs):
            buffer.add(*next(steps))
        return lambda: buffer.add(*next(steps))

    buffers = {
        SB3: ReplayBuffer(*work.arguments, n_envs),
        OURS: PrioritizedReplayBuffer(*work.arguments, n_envs),
    }
    if n_envs == 256:
        buffers["streams"] = MultiStreamReplayBuffer(*work.arguments, n_envs)
    calls = {name: adding(buffer) for name, buffer in buffers.items()}
    return microseconds(calls | {f"{name} sample": functools.partial(b.sample, 256) for name, b in buffers.items()})


def bulk_loads() -> list[Row]:
    work = vector_workload(MILLION, 32)
    columns = [np.concatenate([column] * len(work.fills())) for column in work.columns()]
    stock = ReplayBuffer(*work.arguments)

    def step_by_step() -> None:
        for step in itertools.islice(itertools.cycle(work.steps), MILLION):
            stock.add(*step)

    calls = {
        SB3: step_by_step,
        "add_rollout": lambda: PrioritizedReplayBuffer(*work.arguments).add_rollout(*columns, np.zeros(MILLION, bool)),
        "add_from": lambda: PrioritizedReplayBuffer(*work.arguments).add_from(stock),
    }
    times = microseconds(calls, rounds=3)
    return [at_least(f"1M steps: SB3's `add` / `{name}`", times[SB3] / times[name], 20) for name in list(calls)[1:]]


def beside_memcpy() -> str:
    work = pong_workload(100_000)
    buffer = contenders.filled_buffer(work)
    source, target = np.ones((1_000, 64, 4, 84, 84), np.uint8), np.ones((64, 4, 84, 84), np.uint8)
    blocks = itertools.cycle(source)
    times = microseconds(
        {
            "sample": lambda: buffer.sample(32),
            "cold": lambda: np.copyto(target, next(blocks)),
            "cached": lambda: np.copyto(target, source[0]),
        }
    )
    return (
        f"A Pong sample of 32 takes {times['sample']:.0f} µs. A plain `memcpy` of the {target.nbytes / 1e6:.1f} MB it "
        f"returns takes {times['cold']:.0f} µs from main memory, and {times['cached']:.0f} µs from the cache."
    )


def draw_chart(times: dict[str, dict[str, float]]) -> None:
    heights = [len(found) + 1 for found in times.values()]
    figure, axes = plt.subplots(len(times), figsize=(8, 0.33 * sum(heights) + 1), height_ratios=heights, layout="tight")
    for ax, (workload, found) in zip(axes, times.items(), strict=True):
        names = sorted(found, key=found.__getitem__, reverse=True)
        colours = ["tab:blue" if name.startswith(OURS) else "silver" for name in names]
        ax.bar_label(ax.barh(names, [found[name] for name in names], color=colours), fmt="{:,.0f}", padding=3)
        ax.set_title(workload, loc="left", fontsize=11)
        ax.margins(x=0.1)
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("µs per cycle: adds, one sample, one priority update (less is better)")
    figure.savefig(DOCS / "images" / "speed.png", dpi=110)


def main() -> None:
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    peers = peers_that_load()
    times, rows = cycles(peers)
    wide = {n_envs: many_envs(n_envs) for n_envs in (64, 256, 4_096)}
    rows += [at_least(f"`add` of {n:,} envs: SB3 / ours", adds[SB3] / adds[OURS], 1) for n, adds in wide.items()]
    rows += [scaling(), *bulk_loads()]
    streams = wide[256]

    names = list(dict.fromkeys(name for found in times.values() for name in found))
    cells = [(name, *(f"{found[name]:,.0f}" if name in found else "" for found in times.values())) for name in names]
    versions = ", ".join(f"{name} {version(name)}" for name in (*peers, "sb3-extra-buffers"))
    missing = "" if "TorchRL" in peers else " TorchRL is missing: its wheel does not load with this torch."
    publish(
        "performance.md", "cycles", f"{table(('µs per cycle', *times), cells)}\n\nThe peers are {versions}.{missing}"
    )
    publish("performance.md", "ratios", ratios(rows, "ratio of times"))
    publish(
        "performance.md",
        "notes",
        f"{beside_memcpy()}\n\nWith 256 envs, an `add` takes {streams[OURS]:.0f} µs into one stream and "
        f"{streams['streams']:.0f} µs into a stream per env (SB3: {streams[SB3]:.0f} µs). A sample of 256 then takes "
        f"{streams[f'{OURS} sample']:.0f} and {streams['streams sample']:.0f} µs "
        f"(SB3: {streams[f'{SB3} sample']:.0f} µs).",
    )
    draw_chart(times)


if __name__ == "__main__":
    main()
