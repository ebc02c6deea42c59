"""Keeping streams on small grids: a reservoir against forgetting, and the best episodes against a sparse reward."""

import itertools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.learning.runs import Curve, Job, all_jobs, complete
from sb3_per import PrioritizedDQN

Place = tuple[int, int]

FORGETTING = "three tasks in turn"
SPARSE = "sparse reward"
MEMORY = 4_000
RESERVOIR = {"recent": {}, "kept": {"size": 3_000, "keep": "reservoir", "share": 0.5}}
BEST = {"recent": {}, "kept": {"size": 1_000, "keep": "best", "share": 0.25}}
# The buffer's size, and its keywords.
ARMS: dict[str, dict[str, tuple[int, dict[str, Any]]]] = {
    FORGETTING: {
        "FIFO": (MEMORY, {"prioritization": "uniform"}),
        "FIFO and reservoir": (MEMORY - 3_000, {"prioritization": "uniform", "streams": RESERVOIR}),
        "nothing evicted": (24_000, {"prioritization": "uniform"}),
    },
    SPARSE: {
        "uniform": (MEMORY, {"prioritization": "uniform"}),
        "uniform and best": (MEMORY - 1_000, {"prioritization": "uniform", "streams": BEST}),
        "PER": (MEMORY, {}),
        "PER and best": (MEMORY - 1_000, {"streams": BEST}),
    },
}
INTERVAL = 2_000
MOVES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Grid(gym.Env):
    """Walk to a goal, which pays 1. The observation is the position and the task, which changes after so many steps."""

    action_space = spaces.Discrete(len(MOVES))

    def __init__(
        self, side: int, goals: Sequence[Place], starts: Sequence[Place], limit: int, steps_per_task: int
    ) -> None:
        self.side = side
        self.goals = np.array(goals)
        self.starts = np.array([start for start in starts if start not in goals])
        self.limit = limit
        self.steps_per_task = steps_per_task
        self.observation_space = spaces.Box(-1, 1, (2 + len(goals),))
        self.n_steps = 0

    def observe(self, places: np.ndarray, task: int) -> np.ndarray:
        tasks = np.eye(len(self.goals))[np.full(places.shape[:-1], task)]
        return np.concatenate([2 * places / (self.side - 1) - 1, tasks], axis=-1, dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.task = min(self.n_steps // self.steps_per_task, len(self.goals) - 1)
        self.age = 0
        self.place = self.np_random.choice(self.starts)
        return self.observe(self.place, self.task), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.place = (self.place + MOVES[action]).clip(0, self.side - 1)
        self.age += 1
        self.n_steps += 1
        has_arrived = bool((self.place == self.goals[self.task]).all())
        return self.observe(self.place, self.task), float(has_arrived), has_arrived, self.age == self.limit, {}

    def success(self, model: PrioritizedDQN) -> float:
        """Measure the share of all starts and tasks from which the greedy policy arrives in time."""
        arrived = np.zeros((len(self.goals), len(self.starts)), bool)
        for task, goal in enumerate(self.goals):
            places = self.starts
            for _ in range(self.limit):
                actions, _ = model.predict(self.observe(places, task), deterministic=True)
                places = (places + MOVES[actions]).clip(0, self.side - 1)
                arrived[task] |= (places == goal).all(axis=1)
        return float(arrived.mean())


def run(job: Job) -> Curve:
    if job.task == FORGETTING:
        everywhere = list(itertools.product(range(7), repeat=2))
        env = Grid(side=7, goals=[(1, 1), (5, 1), (3, 5)], starts=everywhere, limit=30, steps_per_task=8_000)
        exploration = {"exploration_initial_eps": 0.3, "exploration_final_eps": 0.3, "exploration_fraction": 0.1}
    else:
        env = Grid(side=12, goals=[(10, 10)], starts=[(0, 0)], limit=60, steps_per_task=30_000)
        exploration = {"exploration_initial_eps": 1.0, "exploration_final_eps": 0.1, "exploration_fraction": 0.7}
    size, keywords = ARMS[job.task][job.arm]
    model = PrioritizedDQN(
        "MlpPolicy",
        env,
        learning_rate=1e-3,
        buffer_size=size,
        batch_size=64,
        gamma=0.95,
        n_steps=3,
        target_update_interval=250,
        replay_buffer_kwargs=keywords,
        policy_kwargs={"net_arch": [64, 64]},
        seed=job.seed,
        device="cpu",
        **exploration,
    )
    curve: Curve = []

    def evaluate(*_: object) -> bool:
        if model.num_timesteps % INTERVAL == 0:
            curve.append((model.num_timesteps, env.success(model)))
        return True

    model.learn(env.steps_per_task * len(env.goals), evaluate)
    return curve


if __name__ == "__main__":
    jobs = all_jobs([FORGETTING], ARMS[FORGETTING], n_seeds=5) + all_jobs([SPARSE], ARMS[SPARSE], n_seeds=5)
    complete("keeping", jobs, run)
