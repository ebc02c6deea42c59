"""Writes the tables and charts of docs/results.md from the studies' CSVs. It trains nothing."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.learning.estimates import judged
from benchmarks.learning.pong import recorded_games
from benchmarks.learning.runs import read
from benchmarks.learning.settings import ZOO_DQN
from benchmarks.learning.summary import TIE, Arm, Study, over_seeds, verdict
from benchmarks.report import DOCS, publish, table

ACTORS = Study("actors", n_seeds=5)
CLASSIC = Study("classic", n_seeds=5)
CLIFFWALK = Study("cliffwalk", n_seeds=10)
CLONING = Study("cloning", n_seeds=3)
CONSERVATIVE = Study("conservative", n_seeds=3)
CONTINUOUS = Study("continuous", n_seeds=5)
CUE = Study("cue", n_seeds=3)
DEMONSTRATIONS = Study("demonstrations", n_seeds=5)
HIDDEN_VELOCITIES = Study("hidden_velocities", n_seeds=3)
HINDSIGHT = Study("hindsight", n_seeds=5)
INVENTORY = Study("inventory", n_seeds=3)
KEEPING = Study("keeping", n_seeds=5)
LUNAR_LANDER = Study("lunar_lander", n_seeds=5)
MINATAR = Study("minatar", n_seeds=3)
MINATAR_PAPER = Study("minatar_paper", n_seeds=3)
MUNCHAUSEN = Study("munchausen", n_seeds=3)
PIXELS = Study("pixels", n_seeds=3)
QUANTILES = Study("quantiles", n_seeds=3)
TUNED = Study("tuned", n_seeds=5)

OFFLINE_STEPS = 10_000  # of the study `cloning`


def compared(study: Study, task: str, before: str, after: str, decimals: int = 0) -> tuple[str, str, str]:
    """Give the final scores of two arms, and the verdict on the second."""
    first = study.arm(task, before)
    second = study.arm(task, after)
    return first.at_the_end().text(decimals), second.at_the_end().text(decimals), verdict(first, second)


def new_chart(n_panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(1.5 + 4.5 * n_panels, 4), layout="constrained")
    panels = list(figure.subplots(1, n_panels, squeeze=False).flat)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, panels


def count_thousands(panel: Axes) -> None:
    panel.xaxis.set_major_formatter(lambda step, _: f"{step / 1000:g}k")


def draw_curves(panel: Axes, arms: Mapping[str, Arm]) -> None:
    for label, arm in arms.items():
        score = over_seeds(arm.scores)
        panel.plot(arm.steps[0], score.value, label=label)
        panel.fill_between(arm.steps[0], score.low, score.high, alpha=0.12)
    count_thousands(panel)


def save(figure: Figure, name: str) -> None:
    figure.savefig(DOCS / "images" / f"{name}.png", dpi=100)


def priorities() -> str:
    rows = [
        ("MinAtar Breakout", *compared(MINATAR_PAPER, "Breakout", "uniform", "proportional", decimals=1)),
        ("Breakout, fewer updates", *compared(MINATAR, "Breakout", "uniform", "proportional", decimals=1)),
        ("Freeway, fewer updates", *compared(MINATAR, "Freeway", "uniform", "proportional", decimals=1)),
        ("LunarLander, `Rainbow`", *compared(LUNAR_LANDER, "LunarLander-v3", "Rainbow, uniform", "Rainbow")),
        ("Pendulum, TD3", *compared(CONTINUOUS, "Pendulum-v1", "uniform", "proportional")),
        ("FetchReach, SAC with hindsight", *compared(HINDSIGHT, "FetchReach-v4", "ours", "ours, priorities", 2)),
    ]
    return table(("final score", "uniform", "with priorities", "result"), rows)


def draw_cliffwalk() -> None:
    figure, (panel,) = new_chart(1)
    for name in ("uniform", "rank", "proportional"):
        states, updates = CLIFFWALK.arm("cliffwalk", name)
        panel.semilogy(states[0], np.median(updates, axis=0), marker=".", label=name)
        panel.fill_between(states[0], updates.min(axis=0), updates.max(axis=0), alpha=0.15)
    panel.set(title="Blind Cliffwalk", xlabel="states", ylabel="updates: median and range of ten seeds")
    panel.legend(frameon=False)
    save(figure, "cliffwalk")


def classic() -> str:
    arms = {
        "stock DQN": (CLASSIC, "DQN"),
        "stock DQN, `n_steps=3`": (CLASSIC, "DQN, 3-step"),
        "`PrioritizedDQN`": (CLASSIC, "PrioritizedDQN"),
        "`PrioritizedDQN`, `n_steps=3`": (CLASSIC, "PrioritizedDQN, 3-step"),
        "`sb3-per train`": (TUNED, "sb3-per train"),
    }
    rows = []
    for label, (study, arm) in arms.items():
        cells = [study.arm(task, arm).over_training().text(decimals=0) for task in ZOO_DQN]
        rows.append((label, *cells))
    return table(("mean return over training", *ZOO_DQN), rows)


def draw_classic() -> None:
    names = ("DQN", "DQN, 3-step", "PrioritizedDQN", "PrioritizedDQN, 3-step")
    figure, panels = new_chart(len(ZOO_DQN))
    for panel, task in zip(panels, ZOO_DQN, strict=True):
        draw_curves(panel, {name: CLASSIC.arm(task, name) for name in names})
        panel.set(title=task, xlabel="env steps")
    panels[0].set_ylabel("return of the greedy policy")
    figure.legend(panels[0].lines, names, loc="outside lower center", ncols=len(names), frameon=False)
    save(figure, "classic")


def offline() -> str:
    rows = []
    for label, study, task, arms in (
        ("CartPole, `conservative_weight=1`", CONSERVATIVE, "CartPole-v1", ("the log", "plain", "conservative")),
        ("Pendulum, `CloningCallback`", CLONING, "Pendulum-v1", ("the log", "TD3", "TD3 with cloning")),
    ):
        cells = [study.arm(task, arm).at_the_end().text(decimals=0) for arm in arms]
        rows.append((label, *cells))
    return table(("final return", "the log's", "without the option", "with it"), rows)


def draw_offline() -> None:
    figure, (left, right) = new_chart(2)
    draw_curves(left, {arm: CONSERVATIVE.arm("CartPole-v1", arm) for arm in ("plain", "conservative", "the log")})
    left.set(title="CartPole, PrioritizedDQN", xlabel="gradient steps", ylabel="return of the greedy policy")
    draw_curves(right, {arm: CLONING.arm("Pendulum-v1", arm) for arm in ("TD3", "TD3 with cloning", "the log")})
    right.axvline(OFFLINE_STEPS, color="grey", linestyle="dotted", label="online from here")
    right.set(title="Pendulum, TD3", xlabel="gradient steps")
    for panel in (left, right):
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), ncols=4, frameon=False, columnspacing=1)
    save(figure, "offline")


def estimates() -> str:
    found = judged(list(read("estimates").values()))
    if found.n_refused:
        raise ValueError("estimate_return refused a policy, which this page does not say")
    n_verdicts = found.n_right_verdicts + found.n_wrong_verdicts
    return (
        f"The median error was {np.median(found.errors):.0%} of the log's value, "
        f"and the worst {found.errors.max():.0%}. "
        f"The estimates ranked {np.mean(found.is_ranked_rightly):.0%} of the pairs of policies rightly. "
        f"Of {len(found.errors)} intervals, {found.holds_gain.mean():.0%} held the true gain. "
        f"Of the {n_verdicts} that excluded zero, {found.n_right_verdicts} had the right sign."
    )


def demonstrations() -> str:
    arms = {
        "`DQfD`": "DQfD",
        "`PrioritizedDQN`, `n_steps=10`": "PrioritizedDQN, 10-step",
        "`PrioritizedDQN`": "PrioritizedDQN",
    }
    rows = [
        (label, over_seeds(DEMONSTRATIONS.arm("MountainCar-v0", arm).steps[:, -1]).text(decimals=0))
        for label, arm in arms.items()
    ]
    return table(("agent", "env steps until solved"), rows)


def gains() -> str:
    no_velocities = compared(HIDDEN_VELOCITIES, "CartPoleNoVel-v1", "no memory", "LSTM")
    cue = compared(CUE, "A cue for 30 steps", "no memory", "LSTM", decimals=2)
    reservoir = compared(KEEPING, "three tasks in turn", "FIFO", "FIFO and reservoir", decimals=2)
    munchausen = compared(MUNCHAUSEN, "Breakout", "implicit", "implicit with Munchausen", decimals=1)
    rows = [
        ("an LSTM, on CartPole without velocities", *no_velocities),
        ("an LSTM, to recall a cue after 30 steps", *cue),
        ('a `"reservoir"` stream, on three grid tasks in turn', *reservoir),
        ("`munchausen_weight=0.9`, on Breakout", *munchausen),
    ]
    return table(("final score", "without", "with", "result"), rows)


class Tie(NamedTuple):
    """Arms that the page says tie with a baseline, on each of some tasks."""

    what: str
    command: str
    study: Study
    tasks: Sequence[str]
    baseline: str
    arms: Sequence[str]


TIES = (
    Tie(
        "LAP and uniform replay, with TD3 on Pendulum",
        command="continuous",
        study=CONTINUOUS,
        tasks=["Pendulum-v1"],
        baseline="uniform",
        arms=["lap"],
    ),
    Tie(
        "`Rainbow` and RL Zoo's stock DQN, on LunarLander",
        command="lunar_lander",
        study=LUNAR_LANDER,
        tasks=["LunarLander-v3"],
        baseline="stock DQN",
        arms=["Rainbow"],
    ),
    Tie(
        "our hindsight buffer and SB3's, on FetchReach",
        command="hindsight",
        study=HINDSIGHT,
        tasks=["FetchReach-v4"],
        baseline="SB3's buffer",
        arms=["ours"],
    ),
    Tie(
        "an LSTM, four stacked frames and `RecurrentPPO`, on CartPole without velocities",
        command="recurrent",
        study=HIDDEN_VELOCITIES,
        tasks=["CartPoleNoVel-v1"],
        baseline="LSTM",
        arms=["four frames", "RecurrentPPO"],
    ),
    Tie(
        "our quantile head and sb3-contrib's `QRDQN`, on the three classic tasks",
        command="quantiles",
        study=QUANTILES,
        tasks=list(ZOO_DQN),
        baseline="QRDQN",
        arms=["quantile head"],
    ),
    Tie(
        "`learn()` and four actors, in processes or on Ray, on LunarLander",
        command="actors",
        study=ACTORS,
        tasks=["LunarLander-v3"],
        baseline="plain `learn()`",
        arms=["four processes", "four actors on Ray"],
    ),
    Tie(
        "SAC with and without `random_shift` or cloning, on Pendulum from pixels with demonstrations",
        command="offline",
        study=PIXELS,
        tasks=["Pendulum from pixels"],
        baseline="SAC",
        arms=["shift", "cloning", "shift and cloning"],
    ),
    Tie(
        'uniform replay with and without priorities or a `"best"` stream, on a grid with one reward',
        command="keeping",
        study=KEEPING,
        tasks=["sparse reward"],
        baseline="uniform",
        arms=["uniform and best", "PER", "PER and best"],
    ),
)


def ties() -> str:
    for tie in TIES:
        for task, arm in itertools.product(tie.tasks, tie.arms):
            found = verdict(tie.study.arm(task, tie.baseline), tie.study.arm(task, arm))
            if found != TIE:
                raise ValueError(f"On {task}, {arm!r} {found} than {tie.baseline!r}, so this is no tie: {tie.what}")
    return table(("these tie", "study"), [(tie.what, f"`{tie.command}`") for tie in TIES])


def plain_mean(study: Study, task: str, arm: str, decimals: int = 0) -> tuple[str, int]:
    """Give the mean final score, as papers report it, and the number of seeds."""
    return f"{study.arm(task, arm).scores[:, -1].mean():,.{decimals}f}", study.n_seeds


def published() -> str:
    der = plain_mean(Study("atari_100k", n_seeds=3), "MsPacman", "der")
    drq = plain_mean(Study("atari_100k", n_seeds=2), "Boxing", "drq", decimals=1)
    rainbow = plain_mean(LUNAR_LANDER, "LunarLander-v3", "Rainbow")
    walker = plain_mean(Study("walker", n_seeds=1), "BipedalWalker-v3", "four branches of nine")
    rows = [
        ("MsPacman, the preset `der`", *der, "1,204, van Hasselt et al. (2019)"),
        ("Boxing, the preset `drq`", *drq, "9.0, Dopamine's DrQ(eps)"),
        ("LunarLander, `Rainbow`", *rainbow, "about 160, Obando-Ceron and Castro (2021)"),
        ("BipedalWalker, four decisions of nine", *walker, "about 300, Tianshou"),
    ]
    return table(("task and agent", "mean final score", "seeds", "published"), rows)


def inventory() -> str:
    agent = INVENTORY.arm("Six products", "agent").at_the_end()
    # A rule has no randomness, so all of its seeds have one score.
    plain = INVENTORY.arm("Six products", "base stock").scores[0, -1]
    informed = INVENTORY.arm("Six products", "base stock, with promotions").scores[0, -1]
    return (
        f"The agent earns {agent.text(decimals=1)}. A rule that orders each product up to a tuned level earns "
        f"{plain:.1f}, and one with a second level for promotions earns {informed:.1f}."
    )


def draw_pong() -> None:
    steps, scores = np.transpose(recorded_games())
    figure, (panel,) = new_chart(1)
    panel.plot(steps, scores, ".", alpha=0.4, color="C0", label="a game")
    panel.plot(steps[9:], np.convolve(scores, np.full(10, 0.1), "valid"), color="C0", label="mean of ten")
    panel.set(title="Pong, one seed", xlabel="env steps", ylabel="score in training")
    count_thousands(panel)
    panel.legend(frameon=False)
    save(figure, "pong")


def main() -> None:
    for write in (priorities, classic, offline, estimates, demonstrations, inventory, gains, ties, published):
        publish("results.md", write.__name__, write())
    for draw in (draw_cliffwalk, draw_classic, draw_offline, draw_pong):
        draw()


if __name__ == "__main__":
    main()
