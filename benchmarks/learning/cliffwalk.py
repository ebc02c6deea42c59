"""Blind Cliffwalk (Schaul et al. 2016): updates until tabular Q-learning has found the true values."""

import runpy
from pathlib import Path

import numpy as np
from gymnasium import spaces

from sb3_per import SumTreeReplayBuffer

# By path, because some installed packages claim the name "examples".
IDEAS = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "replay_ideas.py"))
ARMS = ("uniform", "proportional", "rank", "sequence")
SIZES = range(2, 15)
SEEDS = range(10)


def all_transitions(n: int) -> np.ndarray:
    """(state, next state, action, reward, done) of all 2**n action sequences. The right action is state % 2."""
    rows = []
    for state in range(n):
        is_last, right = state == n - 1, state % 2
        each = [(state, min(state + 1, n - 1), right, is_last, is_last), (state, state, 1 - right, 0, 1)]
        rows += each * 2 ** (n - 1 - state)  # the sequences that come this far split evenly
    return np.array(rows)


def all_episodes(n: int, rng: np.random.Generator) -> np.ndarray:
    """The same transitions as whole episodes, in random order. Each begins with so many right actions."""
    right = [(state, min(state + 1, n - 1), state % 2, state == n - 1, state == n - 1) for state in range(n)]
    lengths = rng.permutation([n, *(length for length in range(n) for _ in range(2 ** (n - 1 - length)))])
    return np.array([row for k in lengths for row in (right[:k] + [(k, k, 1 - k % 2, 0, 1)] * int(k < n))])


def updates_needed(n: int, arm: str, seed: int) -> int:
    rng, gamma = np.random.default_rng(seed), 1 - 1 / n
    if arm == "sequence":
        cls, rows, prioritization = IDEAS["SequencePriorities"], all_episodes(n, rng), "proportional"
    else:
        cls, rows, prioritization = SumTreeReplayBuffer, rng.permutation(all_transitions(n)), arm
    buffer = cls(
        len(rows), spaces.Discrete(n), spaces.Discrete(2), "cpu", prioritization=prioritization, beta=0, seed=seed
    )
    buffer.add_rollout(*rows.T, np.ones(len(rows), bool))  # shuffled, so each row is an episode
    true_q = np.zeros((n, 2))
    true_q[np.arange(n), np.arange(n) % 2] = gamma ** np.arange(n)[::-1]
    q, updates = rng.normal(0, 0.1, (n, 2)), 0
    while np.square(q - true_q).mean() >= 1e-3:
        batch = buffer.sample(1)
        state, action = batch.observations.item(), batch.actions.item()
        future = 0 if batch.dones.item() else gamma * q[batch.next_observations.item()].max()
        error = batch.rewards.item() + future - q[state, action]
        q[state, action] += error / 4
        buffer.update_priorities(batch.indices, np.array([error]))
        updates += 1
    return updates


def run(job: tuple[str, str, int]) -> list[tuple[int, float]]:
    _, arm, seed = job
    return [(n, updates_needed(n, arm, seed)) for n in SIZES]


def main() -> None:
    import matplotlib.pyplot as plt

    from benchmarks.learning.runs import Job, complete
    from benchmarks.report import DOCS, publish, table

    curves = complete("cliffwalk", [Job("cliffwalk", arm, seed) for arm in ARMS for seed in SEEDS], run)
    updates = {arm: np.array([curves[Job("cliffwalk", arm, seed)] for seed in SEEDS])[..., 1] for arm in ARMS}
    figure, ax = plt.subplots(figsize=(6, 4), layout="tight")
    for arm, counts in updates.items():
        ax.semilogy(SIZES, np.median(counts, axis=0), marker=".", label=arm)
        ax.fill_between(SIZES, counts.min(axis=0), counts.max(axis=0), alpha=0.15)
    ax.set(xlabel="states", ylabel="updates: median and range of ten seeds", title="Blind Cliffwalk")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend()
    figure.savefig(DOCS / "images" / "cliffwalk.png", dpi=100)
    medians = np.array([np.median(counts, axis=0) for counts in updates.values()]).T
    rows = [
        (n, *(f"{median:,.0f}" for median in row), *(f"{row[0] / median:.1f}" for median in row[1:]))
        for n, row in zip(SIZES, medians, strict=True)
        if n % 2 == 0
    ]
    header = ("states", *ARMS, *(f"uniform / {arm}" for arm in ARMS[1:]))
    publish("results.md", "cliffwalk", f"![Updates against states](images/cliffwalk.png)\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
