"""What the learner's options cost: offline training, sequences, branches and quantiles, each beside a plain case."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger

from benchmarks.learning.settings import SB3_DEFAULTS, ZOO_QUANTILES, quantile_settings
from benchmarks.report import Row, at_least, at_most, publish, ratios
from benchmarks.timing import microseconds
from benchmarks.training import STEADY, pong
from sb3_per import PrioritizedDQN, Rainbow, SumTreeReplayBuffer, learn_offline

LENGTH, BURN_IN, N_STEPS, BATCH, HIDDEN = 20, 10, 5, 32, 128


def ratio(first: Callable[[], object], second: Callable[[], object], rounds: int = 9) -> float:
    one, other = microseconds({"first": first, "second": second}, rounds).values()
    return one / other


def filled(model: Any, steps: int) -> Any:
    """By its warm-up, so without training."""
    model.set_logger(Logger(None, []))
    model.learning_starts = steps
    return model.learn(steps)


def offline() -> Iterator[Row]:
    for name, model, steps in (
        ("`PrioritizedDQN`", PrioritizedDQN("MlpPolicy", "CartPole-v1", **SB3_DEFAULTS | STEADY), 1_000),
        ("SAC", SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=SumTreeReplayBuffer, device="cpu"), 40),
    ):
        train = functools.partial(filled(model, 5_000).train, steps, model.batch_size)
        cost = ratio(functools.partial(learn_offline, model, steps), train)
        yield at_most(f"`learn_offline` / one `train()` with all of its steps, {name}", cost, 1.1)


def by_hand(model: PrioritizedDQN) -> Callable[[], None]:
    """The same passes and the optimiser's step, on one fixed batch of whole sequences that is ready in time order."""
    online, target = copy.deepcopy(model.q_net), copy.deepcopy(model.q_net_target)
    optimizer = th.optim.Adam(online.parameters(), fused=True)
    obs = th.randn(BURN_IN + LENGTH + N_STEPS, BATCH, *model.observation_space.shape)
    state, actions = tuple(th.zeros(2, 1, BATCH, HIDDEN)), th.zeros(LENGTH, BATCH, 1, dtype=th.long)

    def unrolled(network: Any) -> th.Tensor:
        with th.no_grad():
            _, refreshed = network.lstm(obs[:BURN_IN], state)
        return network.lstm(obs[BURN_IN:], refreshed)[0]

    def step() -> None:
        outputs = unrolled(online)
        with th.no_grad():
            best = online.q_net(outputs[N_STEPS:]).argmax(2, keepdim=True)
            targets = 1 + 0.99 * target.q_net(unrolled(target)[N_STEPS:]).gather(2, best)
        optimizer.zero_grad()
        th.nn.functional.huber_loss(online.q_net(outputs[:LENGTH]).gather(2, actions), targets).backward()
        th.nn.utils.clip_grad_norm_(online.parameters(), 10)
        optimizer.step()

    return step


def sequences() -> Iterator[Row]:
    """Acrobot's random episodes last 500 steps, so nearly all sequences are whole, as those by hand are."""
    model = filled(PrioritizedDQN("MlpLstmPolicy", "Acrobot-v1", n_steps=N_STEPS, **SB3_DEFAULTS | STEADY), 5_000)
    cost = ratio(functools.partial(model.train, 1, BATCH), by_hand(model))
    yield at_most("a recurrent gradient step, replay included / the same passes by hand", cost, 1.3)
    for name, compress in (("raw", False), ("compressed", True)):
        recorded = filled(PrioritizedDQN("CnnPolicy", pong(), buffer_size=4_000, **STEADY), 4_000).replay_buffer
        buffers, replay = [], {"compress": compress, "prioritization": "uniform"}
        for policy in ("CnnPolicy", "CnnLstmPolicy"):
            model = PrioritizedDQN(policy, pong(), buffer_size=4_000, replay_buffer_kwargs=replay)
            model.replay_buffer.add_from(recorded)
            buffers.append(model.replay_buffer)
        released = functools.partial(buffers[0].sample_sequences, BATCH, BURN_IN + LENGTH)
        cost = ratio(functools.partial(model._make_memory().sample, BATCH), released)
        yield at_most(f"the learner's batch of Pong sequences / `sample_sequences`, {name}", cost, 0.6)
    yield at_most(
        "bytes of stored state per step, compressed Pong", (buffers[1].nbytes - buffers[0].nbytes) / 4_000, 600
    )


class Decisions(gym.ActionWrapper):
    """CartPole with another action space."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = space

    def action(self, action: np.ndarray) -> int:
        return int(action.sum() % 2)


def learning(model: Any, steps: int = 1_024) -> Callable[[], object]:
    return functools.partial(model.learn(1_024).learn, steps, reset_num_timesteps=False)


def branches() -> Iterator[Row]:
    one, fifty = (
        learning(PrioritizedDQN("MlpPolicy", Decisions(space), **SB3_DEFAULTS | STEADY))
        for space in (spaces.Discrete(500), spaces.MultiDiscrete([10] * 50))
    )
    yield at_least("speed of training with fifty decisions of ten / one of 500", ratio(one, fifty), 0.5)


def quantiles() -> Iterator[Row]:
    for task in ZOO_QUANTILES:
        theirs, ours = (
            learning(cls("MlpPolicy", task, **quantile_settings(cls, task) | STEADY), 256) for cls in (QRDQN, Rainbow)
        )
        yield at_least(f"speed of the quantile head / sb3-contrib's `QRDQN`, {task}", ratio(theirs, ours), 1.3)


if __name__ == "__main__":
    th.set_num_threads(1)
    parts = [one for one in (offline, sequences, branches, quantiles) if one.__name__ in (sys.argv[1:] or one.__name__)]
    figures = ratios([row for part in parts for row in part()])
    if not sys.argv[1:]:
        publish("performance.md", "learner", figures)
