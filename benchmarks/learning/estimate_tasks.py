"""Four tasks for the study of ``estimate_return``, each with a logger and five hand-written policies.

The truth needs millions of steps, so the tasks step many states at once. ``check_against_envs`` compares their steps
with those of the real envs.
"""

import functools
import types
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.learning.runs import example

inventory = types.SimpleNamespace(**example("inventory"))

Rule = Callable[[np.ndarray], np.ndarray]  # from observations to actions
Step = tuple[np.ndarray, np.ndarray, np.ndarray]  # the next observations, the rewards and the terminations
ROWS = 20_000
GAMMAS = (0.9, 0.99)


class Policy:
    def __init__(self, task: "Task", rule: Rule) -> None:
        self.observation_space = task.observation_space
        self.action_space = task.action_space
        self.rule = rule

    def predict(self, obs: np.ndarray, **_: object) -> tuple[np.ndarray, None]:
        return self.rule(obs), None


class Task:
    observation_space: spaces.Space
    action_space: spaces.Space
    time_limit: int

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def starts(self, count: int) -> np.ndarray:
        raise NotImplementedError

    def step(self, obs: np.ndarray, actions: np.ndarray) -> Step:
        raise NotImplementedError

    def logger(self, obs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def rules(self) -> list[Rule]:
        raise NotImplementedError

    def log(self, rows: int = ROWS) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return whole episodes of the logger, with about so many rows, and their first observations."""
        obs = self.starts(rows // 10)
        steps = []
        for _ in range(self.time_limit):
            actions = self.logger(obs)
            next_obs, rewards, terminals = self.step(obs, actions)
            steps.append((obs, actions, rewards, next_obs, terminals))
            obs = next_obs
        names = ("observations", "actions", "rewards", "next_observations", "terminals")
        log = {name: np.stack(column, axis=1) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
        log["timeouts"] = ~log["terminals"] & (np.arange(self.time_limit) == self.time_limit - 1)
        is_played = log["terminals"].cumsum(axis=1) - log["terminals"] == 0
        n_episodes = np.searchsorted(is_played.sum(axis=1).cumsum(), rows) + 1
        is_played[n_episodes:] = False
        return {name: column[is_played] for name, column in log.items()}, log["observations"][:n_episodes, 0]

    def true_values(self, rule: Rule, starts: np.ndarray) -> dict[float, float]:
        """Return the value at each discount, from at least 2,000 rollouts of 800 steps."""
        obs = np.repeat(starts, -(-2_000 // len(starts)), axis=0)
        goes_on = np.ones(len(obs), bool)
        means = []
        for _ in range(800):
            obs, rewards, terminals = self.step(obs, rule(obs))
            means.append(np.mean(rewards * goes_on))
            goes_on &= ~terminals
        return {gamma: float(np.polyval(means[::-1], gamma)) for gamma in GAMMAS}


class Tabular(Task):
    """Each seed has its own 30 states and 4 actions. An action leads to one of three states, and rewards are noisy."""

    observation_space = spaces.Discrete(30)
    action_space = spaces.Discrete(4)
    time_limit = 50

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.successors = self.rng.integers(30, size=(30, 4, 3))
        self.means = self.rng.uniform(0, 1, (30, 4))
        self.ends = 0.05 * (self.rng.random((30, 4)) < 0.1)
        self.habits = self.rng.dirichlet(np.full(4, 2), 30)
        self.orders = self.rng.permutation(30)

    def starts(self, count: int) -> np.ndarray:
        return self.rng.integers(5, size=count)

    def step(self, obs: np.ndarray, actions: np.ndarray) -> Step:
        next_obs = self.successors[obs, actions, self.rng.integers(3, size=len(obs))]
        rewards = self.rng.normal(self.means[obs, actions], 0.5)
        return next_obs, rewards, self.rng.random(len(obs)) < self.ends[obs, actions]

    def logger(self, obs: np.ndarray) -> np.ndarray:
        return (self.rng.random((len(obs), 1)) > self.habits[obs].cumsum(axis=1)[:, :3]).sum(axis=1)

    def rules(self) -> list[Rule]:
        """Each takes the best reward in some states, and the worst in the others."""
        best = self.means.argmax(axis=1)
        worst = self.means.argmin(axis=1)
        return [np.where(self.orders < count, best, worst).take for count in (30, 24, 18, 12, 0)]

    def true_values(self, rule: Rule, starts: np.ndarray) -> dict[float, float]:
        """Solve the Bellman equation."""
        probabilities = self.habits if rule == self.logger else np.eye(4)[rule(np.arange(30))]
        moves = np.einsum("sa,sat->st", probabilities * (1 - self.ends), np.eye(30)[self.successors].mean(axis=2))
        rewards = (probabilities * self.means).sum(axis=1)
        return {gamma: np.linalg.solve(np.eye(30) - gamma * moves, rewards)[starts].mean() for gamma in GAMMAS}


class CartPole(Task):
    """The policies are linear. The logger is the best of them, with 60% of random actions."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Discrete(2)
    time_limit = 500
    gains = ((0.05, 0.2, 3, 1), (0, 0, 1, 0), (0, 0.5, 3, 0.3), (0, -0.4, 1, 0.3), (0, 0.3, 1, 0))

    def starts(self, count: int) -> np.ndarray:
        return self.rng.uniform(-0.05, 0.05, (count, 4))

    def step(self, obs: np.ndarray, actions: np.ndarray) -> Step:
        _, speed, angle, spin = obs.T
        push = (20 * actions - 10 + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turning = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - 0.05 * np.cos(angle) ** 2 / 1.1)
        acceleration = push - 0.05 * turning * np.cos(angle) / 1.1
        # Those that have fallen are stepped on, and must stay finite.
        next_obs = (obs + 0.02 * np.column_stack([speed, acceleration, spin, turning])).clip(-50, 50)
        has_fallen = (abs(next_obs[:, 0]) > 2.4) | (abs(next_obs[:, 2]) > np.radians(12))
        return next_obs, np.ones(len(obs)), has_fallen

    def logger(self, obs: np.ndarray) -> np.ndarray:
        explores = self.rng.random(len(obs)) < 0.6
        return np.where(explores, self.rng.integers(2, size=len(obs)), self.push(self.gains[0], obs))

    def rules(self) -> list[Rule]:
        return [functools.partial(self.push, gains) for gains in self.gains]

    @staticmethod
    def push(gains: tuple[float, ...], obs: np.ndarray) -> np.ndarray:
        return (obs @ np.array(gains) > 0).astype(int)


class Pendulum(Task):
    """The policies pump energy and then balance, with more or less torque. The logger is a noisy one of them."""

    observation_space = spaces.Box(-8, 8, (3,))
    action_space = spaces.Box(-2, 2, (1,))
    time_limit = 200

    def starts(self, count: int) -> np.ndarray:
        return self.observed(self.rng.uniform(-np.pi, np.pi, count), self.rng.uniform(-1, 1, count))

    def step(self, obs: np.ndarray, actions: np.ndarray) -> Step:
        angle = np.arctan2(obs[:, 1], obs[:, 0])
        torque = actions[:, 0]
        rewards = -(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * torque**2)
        spin = (obs[:, 2] + 0.05 * (15 * obs[:, 1] + 3 * torque)).clip(-8, 8)
        return self.observed(angle + 0.05 * spin, spin), rewards, np.zeros(len(obs), bool)

    def logger(self, obs: np.ndarray) -> np.ndarray:
        return self.rng.normal(self.swing(1, obs), 1.2).clip(-2, 2)

    def rules(self) -> list[Rule]:
        return [functools.partial(self.swing, torque) for torque in (2, 1, 0.5, 0, -0.5)]

    @staticmethod
    def observed(angle: np.ndarray, spin: np.ndarray) -> np.ndarray:
        return np.column_stack([np.cos(angle), np.sin(angle), spin])

    @staticmethod
    def swing(torque: float, obs: np.ndarray) -> np.ndarray:
        height, side, spin = obs.T
        lacking_energy = 15 * (1 - height) - spin**2 / 2
        wanted = np.where(height > 0.9, -5 * side - spin, lacking_energy * spin)
        return torque * wanted.clip(-1, 1)[:, None]


class Inventory(Task):
    """The policies order up to levels. The logger does so too, but makes 30% of its decisions at random."""

    observation_space = spaces.Box(0, inventory.SHELF, (2 * inventory.N,))
    action_space = inventory.Shop.action_space
    time_limit = inventory.DAYS

    def starts(self, count: int) -> np.ndarray:
        return self.mornings(np.zeros((count, inventory.N)))

    def step(self, obs: np.ndarray, actions: np.ndarray) -> Step:
        stock, is_promoted = np.hsplit(obs, 2)
        offered = np.minimum(stock + actions, inventory.SHELF)
        sold = np.minimum(offered, self.rng.poisson(inventory.MEAN_DEMANDS * (1 + is_promoted)))
        profits = inventory.MARGIN * sold - inventory.HOLDING_COST * (offered - sold)
        return self.mornings(offered - sold), profits.sum(axis=1), np.zeros(len(obs), bool)

    def mornings(self, stock: np.ndarray) -> np.ndarray:
        return np.hstack([stock, self.rng.random(stock.shape) < 0.2])

    def logger(self, obs: np.ndarray) -> np.ndarray:
        orders = self.order(2, 2, obs)
        explores = self.rng.random(orders.shape) < 0.3
        return np.where(explores, self.rng.integers(inventory.LARGEST_ORDER + 1, size=orders.shape), orders)

    def rules(self) -> list[Rule]:
        return [functools.partial(self.order, *levels) for levels in ((2, 3), (2, 2), (3, 4), (1, 1), (4, 4))]

    @staticmethod
    def order(usual: int, promoted: int, obs: np.ndarray) -> np.ndarray:
        stock, is_promoted = np.hsplit(obs, 2)
        return (np.where(is_promoted, promoted, usual) - stock).clip(0, inventory.LARGEST_ORDER).astype(int)


TASKS = {"tabular": Tabular, "CartPole": CartPole, "Pendulum": Pendulum, "inventory": Inventory}


def check_against_envs() -> None:
    for task, env in ((CartPole(0), gym.make("CartPole-v1")), (Pendulum(0), gym.make("Pendulum-v1"))):
        obs, _ = env.reset(seed=0)
        is_over = False
        while not is_over:
            actions = task.logger(obs[None])
            expected = task.step(obs[None], actions)
            obs, reward, terminated, truncated, _ = env.step(actions[0])
            np.testing.assert_allclose(np.hstack([obs, reward, terminated]), np.column_stack(expected)[0], atol=1e-4)
            is_over = terminated or truncated
    task = Inventory(0)
    profit = task.log()[0]["rewards"].mean()
    shop = inventory.Shop()
    rewards = []
    for episode in range(ROWS // inventory.DAYS):
        shop.reset(seed=episode)
        for _ in range(inventory.DAYS):
            (orders,) = task.logger(np.hstack([shop.stock, shop.is_promoted])[None])
            rewards.append(shop.step(orders)[1])
    np.testing.assert_allclose(profit, np.mean(rewards), rtol=0.02)
