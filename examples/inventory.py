"""A shop orders six products each day: 15,625 joint orders, but only 30 outputs with a branch for each product."""

import argparse
import itertools
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule

from sb3_per import FlattenNesting, PrioritizedDQN

MEAN_DEMANDS = np.array([0.6, 0.8, 1.0, 1.2, 1.5, 1.8])  # a promotion doubles them
MARGIN, HOLDING_COST, LARGEST_ORDER, SHELF, DAYS = 1.0, 0.3, 4, 8, 50
N = len(MEAN_DEMANDS)


class Shop(gym.Env):
    """An order arrives before the shop opens. Demand that is not met is lost, and what is left over costs."""

    action_space = spaces.MultiDiscrete([LARGEST_ORDER + 1] * N)
    observation_space = spaces.Dict(
        shop=spaces.Dict(stock=spaces.Box(0, SHELF, (N,)), is_promoted=spaces.MultiBinary(N))
    )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock, self.day = np.zeros(N, int), 0
        return self._next_morning(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        offered = np.minimum(self.stock + action, SHELF)
        sold = np.minimum(offered, self.np_random.poisson(MEAN_DEMANDS * (1 + self.is_promoted)))
        self.stock, self.day = offered - sold, self.day + 1
        profits = MARGIN * sold - HOLDING_COST * self.stock
        return self._next_morning(), profits.sum(), False, self.day == DAYS, {"profits": profits}

    def _next_morning(self) -> Any:
        self.is_promoted = (self.np_random.random(N) < 0.2).astype(np.int8)
        return {"shop": {"stock": self.stock.astype(np.float32), "is_promoted": self.is_promoted}}


def make_env() -> gym.Env:
    return FlattenNesting(Shop())  # its keys are shop__stock and shop__is_promoted


def base_stock_profits(usual: Any, promoted: Any, seeds: range) -> np.ndarray:
    """Each product's mean profit in an episode, under the rule that orders up to a level."""
    shop, total = Shop(), np.zeros(N)
    for seed in seeds:
        shop.reset(seed=seed)
        for _ in range(DAYS):
            order = np.clip(np.where(shop.is_promoted, promoted, usual) - shop.stock, 0, LARGEST_ORDER)
            total += shop.step(order)[-1]["profits"]
    return total / len(seeds)


def best_base_stock(knows_promotions: bool, seeds: range) -> float:
    """The levels are chosen for each product on other episodes than those that it is scored on."""
    levels = range(1, 7)
    pairs = list(
        itertools.combinations_with_replacement(levels, 2) if knows_promotions else zip(levels, levels, strict=True)
    )
    best = np.array(pairs)[np.argmax([base_stock_profits(*pair, range(500, 560)) for pair in pairs], axis=0)]
    return base_stock_profits(*best.T, seeds).sum()


def make_model(seed: int) -> PrioritizedDQN:
    return PrioritizedDQN(
        "MultiInputPolicy",
        make_vec_env(make_env, 64),
        gamma=0.5,
        learning_rate=LinearSchedule(5e-3, 0, 1),
        batch_size=512,
        train_freq=1,
        target_update_interval=10_000,
        # A branch's values include the effect of the other branches' choices. If those became less random while old
        # steps stayed in the buffer, its own later choices would take the credit. So exploration stays the same.
        exploration_initial_eps=0.5,
        exploration_final_eps=0.5,
        policy_kwargs={"net_arch": [64], "dueling": True},
        replay_buffer_kwargs={"prioritization": "uniform"},  # the errors are mostly the demand's noise
        seed=64 * seed,
        device="cpu",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=960_000, help="env steps to train for (default: %(default)s)")
    model = make_model(seed=0).learn(parser.parse_args().steps)
    profit, _ = evaluate_policy(model, make_vec_env(make_env, 100, seed=10_000), 100)
    print(f"The agent earns {profit:.1f} in {DAYS} days.")
    for knows, rule in ((False, "one level"), (True, "a second level for promotions")):
        print(f"The base-stock rule with {rule} earns {best_base_stock(knows, range(10_000, 10_100)):.1f}.")


if __name__ == "__main__":
    main()
