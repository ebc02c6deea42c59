"""Blind Cliffwalk (Schaul et al. 2016): updates until tabular Q-learning has found the true values.

Each update takes one transition, without importance weights. Both kinds of priority have their default alpha.
"""

import numpy as np
from gymnasium import spaces

from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import SumTreeReplayBuffer

ARMS = ("uniform", "proportional", "rank")
SIZES = range(2, 15)


def all_transitions(n: int) -> np.ndarray:
    """List (state, next state, action, reward, done) for all 2**n sequences of actions."""
    rows = []
    for state in range(n):
        is_last = state == n - 1
        right_move = (state, min(state + 1, n - 1), state % 2, is_last, is_last)
        wrong_move = (state, state, 1 - state % 2, 0, True)
        rows += [right_move, wrong_move] * 2 ** (n - 1 - state)  # the sequences that come this far split evenly
    return np.array(rows)


def updates_needed(n: int, arm: str, seed: int) -> int:
    rng = np.random.default_rng(seed)
    rows = rng.permutation(all_transitions(n))
    buffer = SumTreeReplayBuffer(
        len(rows), spaces.Discrete(n), spaces.Discrete(2), "cpu", prioritization=arm, beta=0, seed=seed
    )
    buffer.add_rollout(*rows.T, np.ones(len(rows), bool))  # shuffled, so each row is an episode
    gamma = 1 - 1 / n
    true_q = np.zeros((n, 2))
    true_q[np.arange(n), np.arange(n) % 2] = gamma ** np.arange(n)[::-1]
    q = rng.normal(0, 0.1, (n, 2))
    updates = 0
    while np.square(q - true_q).mean() >= 1e-3:
        batch = buffer.sample(1)
        state = batch.observations.item()
        action = batch.actions.item()
        future = 0 if batch.dones.item() else gamma * q[batch.next_observations.item()].max()
        error = batch.rewards.item() + future - q[state, action]
        q[state, action] += error / 4
        buffer.update_priorities(batch.indices, np.array([error]))
        updates += 1
    return updates


def run(job: Job) -> Curve:
    return [(n, updates_needed(n, job.arm, job.seed)) for n in SIZES]


if __name__ == "__main__":
    complete("cliffwalk", all_jobs(["cliffwalk"], ARMS, n_seeds=10), run)
