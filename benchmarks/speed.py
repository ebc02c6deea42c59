"""The cost of replay per gradient step, beside SB3's buffers and the peers'."""

import functools
import itertools
import logging
import warnings
from collections.abc import Callable
from importlib.metadata import version

import torch as th
from stable_baselines3.common.buffers import ReplayBuffer

from benchmarks import contenders
from benchmarks.contenders import ours
from benchmarks.report import Row, at_least, at_most, publish, show_targets, table
from benchmarks.timing import Call, microseconds, time_ratio
from benchmarks.workloads import Workload, pong_workload, vector_workload
from sb3_per import PrioritizedReplayBuffer

Builders = dict[str, Callable[[Workload], Call]]
Times = dict[str, float]

N_VECTORS = 1_000_000
N_PONG_STEPS = 100_000
ENV_COUNTS = (64, 256, 4_096)

OURS = "sb3-per"
N_STEP = "sb3-per, `n_steps=3`"
STREAMS = "sb3-per, two streams and balanced rewards"
RANK = "sb3-per, by rank"
COMPRESSED = "sb3-per, compressed"
SB3 = "SB3, without priorities"
SB3_N_STEP = "SB3's `NStepReplayBuffer`, without priorities"
EXTRA_BUFFERS = "sb3-extra-buffers, compressed, without priorities"
PEERS: Builders = {"cpprb": contenders.cpprb, "Tianshou": contenders.tianshou, "TorchRL": contenders.torchrl}
ON_VECTORS: Builders = {
    N_STEP: functools.partial(ours, n_steps=3),
    SB3_N_STEP: contenders.sb3_n_step,
    STREAMS: functools.partial(ours, rewarded_share=0.5, streams={"a": {"envs": [0]}, "b": {}}),
    RANK: functools.partial(ours, prioritization="rank"),
}
ON_PONG: Builders = {COMPRESSED: functools.partial(ours, compress=True), EXTRA_BUFFERS: contenders.extra_buffers}


def peers_that_load() -> Builders:
    try:
        contenders.torchrl(vector_workload(10_000))()
    except (ImportError, RuntimeError) as error:  # its wheel works only with the torch that it was built for
        print(f"Leaving TorchRL out: {error}")
        return {name: build for name, build in PEERS.items() if name != "TorchRL"}
    return PEERS


def time_cycles(work: Workload, others: Builders) -> Times:
    print(work.name, flush=True)
    builders = {OURS: ours, SB3: contenders.sb3} | others
    # A block must span several refreshes of the ranks, which come every size / 4 writes.
    least_calls = {RANK: work.size // (work.batch_size + 1)}
    return microseconds({name: build(work) for name, build in builders.items()}, least_calls=least_calls)


def lead_targets(work: Workload, times: Times, over_peers: float, over_sb3: float) -> list[Row]:
    fastest = min(PEERS.keys() & times.keys(), key=times.__getitem__)
    return [
        at_least(f"{work.name}: {fastest} / ours", times[fastest] / times[OURS], over_peers),
        at_least(f"{work.name}: SB3 / ours", times[SB3] / times[OURS], over_sb3),
    ]


def cycles_table(columns: dict[str, Times], peers: Builders) -> str:
    rows = []
    for name in (OURS, SB3, *peers, *ON_VECTORS, *ON_PONG):
        cells = [f"{times[name]:,.0f}" if name in times else "" for times in columns.values()]
        rows.append((name, *cells))
    versions = ", ".join(f"{name} {version(name)}" for name in (*peers, "sb3-extra-buffers"))
    text = f"{table(('µs per cycle', *columns), rows)}\n\nThe other libraries are {versions}."
    if "TorchRL" not in peers:
        text += " TorchRL is missing, since its wheel does not load with this torch."
    return text


def report_cycles() -> None:
    peers = peers_that_load()
    small = vector_workload(N_VECTORS, batch_size=32)
    large = vector_workload(N_VECTORS, batch_size=256)
    pong = pong_workload(N_PONG_STEPS)
    on_small = time_cycles(small, peers | ON_VECTORS)
    on_large = time_cycles(large, peers)
    on_pong = time_cycles(pong, peers | ON_PONG)
    columns = {small.name: on_small, large.name: on_large, pong.name: on_pong}
    publish("performance.md", "cycles", cycles_table(columns, peers))
    show_targets(
        *lead_targets(small, on_small, over_peers=6, over_sb3=4),
        *lead_targets(large, on_large, over_peers=4.5, over_sb3=2.5),
        *lead_targets(pong, on_pong, over_peers=5.5, over_sb3=3),
        at_most("n_steps=3 / plain", on_small[N_STEP] / on_small[OURS], 1.15),
        at_most("two streams and balanced rewards / plain", on_small[STREAMS] / on_small[OURS], 1.5),
        at_most("rank / plain", on_small[RANK] / on_small[OURS], 2),
        at_least("Pong: SB3 / ours compressed", on_pong[SB3] / on_pong[COMPRESSED], 1),
        at_least("Pong: sb3-extra-buffers / ours compressed", on_pong[EXTRA_BUFFERS] / on_pong[COMPRESSED], 3),
    )


def adding_when_full(buffer_class: type[ReplayBuffer], n_envs: int) -> Call:
    work = vector_workload(N_VECTORS, n_envs=n_envs)
    buffer = buffer_class(*work.arguments, n_envs)
    steps = itertools.cycle(work.steps)
    for _ in range(work.size // n_envs):
        buffer.add(*next(steps))
    return lambda: buffer.add(*next(steps))


def report_many_envs() -> None:
    rows = []
    targets = []
    for n_envs in ENV_COUNTS:
        calls = {OURS: adding_when_full(PrioritizedReplayBuffer, n_envs), SB3: adding_when_full(ReplayBuffer, n_envs)}
        times = microseconds(calls)
        rows.append((f"{n_envs:,} envs", f"{times[OURS]:,.0f}", f"{times[SB3]:,.0f}"))
        targets.append(at_least(f"`add` of {n_envs:,} envs: SB3 / ours", times[SB3] / times[OURS], 1))
    publish("performance.md", "envs", table(("µs per `add`", OURS, SB3), rows))
    show_targets(*targets)


def report_growth() -> None:
    ratio = time_ratio(ours(vector_workload(10 * N_VECTORS)), ours(vector_workload(N_VECTORS // 10)))
    show_targets(at_most("a cycle with 10M stored / with 100k stored", ratio, 2))


def main() -> None:
    th.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    report_cycles()
    report_many_envs()
    report_growth()


if __name__ == "__main__":
    main()
