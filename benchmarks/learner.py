"""What the learner's options cost: offline training, sequences, branches and quantiles, each beside a plain case."""

import copy
import functools
from collections.abc import Iterator

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import SAC
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from benchmarks.atari_frames import pong
from benchmarks.learning.settings import SB3_DEFAULTS, ZOO_QUANTILES, qrdqn_settings, quantile_head_settings
from benchmarks.report import Row, at_least, at_most, show_targets
from benchmarks.timing import Call, time_ratio
from benchmarks.training import STEADY
from sb3_per import PrioritizedDQN, Rainbow, SumTreeReplayBuffer, learn_offline

SETTINGS = SB3_DEFAULTS | STEADY
N_PONG_STEPS = 4_000
LENGTH = 20
BURN_IN = 10
N_STEPS = 5
BATCH = 32
HIDDEN = 128


def fill(model: OffPolicyAlgorithm, steps: int) -> None:
    """Fill a model's buffer by its warm-up, so without training."""
    model.set_logger(Logger(None, []))
    model.learning_starts = steps
    model.learn(steps)


def offline_ratio(model: OffPolicyAlgorithm, steps: int) -> Row:
    fill(model, 5_000)
    in_the_loop = functools.partial(learn_offline, model, steps)
    at_once = functools.partial(model.train, steps, model.batch_size)
    what = f"`learn_offline` / one `train()` with all of its steps, {type(model).__name__}"
    return at_most(what, time_ratio(in_the_loop, at_once), 1.1)


def offline() -> Iterator[Row]:
    dqn = PrioritizedDQN("MlpPolicy", "CartPole-v1", **SETTINGS)
    yield offline_ratio(dqn, steps=1_000)
    sac = SAC("MlpPolicy", "Pendulum-v1", replay_buffer_class=SumTreeReplayBuffer, device="cpu")
    yield offline_ratio(sac, steps=40)


def by_hand(model: PrioritizedDQN) -> Call:
    """Make the same passes and the optimiser's step, on one fixed batch of whole sequences in time order."""
    online = copy.deepcopy(model.q_net)
    target = copy.deepcopy(model.q_net_target)
    optimizer = th.optim.Adam(online.parameters(), fused=True)
    obs = th.randn(BURN_IN + LENGTH + N_STEPS, BATCH, *model.observation_space.shape)
    state = (th.zeros(1, BATCH, HIDDEN), th.zeros(1, BATCH, HIDDEN))
    actions = th.zeros(LENGTH, BATCH, 1, dtype=th.long)

    def unrolled(network: th.nn.Module) -> th.Tensor:
        with th.no_grad():
            _, refreshed = network.lstm(obs[:BURN_IN], state)
        outputs, _ = network.lstm(obs[BURN_IN:], refreshed)
        return outputs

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


def recurrent_step() -> Row:
    # Acrobot's random episodes last 500 steps, so nearly all sequences are whole, as those by hand are.
    settings = SETTINGS | {"policy_kwargs": {"net_arch": [64, 64], "lstm_hidden_size": HIDDEN}}
    model = PrioritizedDQN(
        "MlpLstmPolicy", "Acrobot-v1", n_steps=N_STEPS, sequence_length=LENGTH, burn_in=BURN_IN, **settings
    )
    fill(model, 5_000)
    ratio = time_ratio(functools.partial(model.train, 1, BATCH), by_hand(model))
    return at_most("a recurrent gradient step, replay included / the same passes by hand", ratio, 1.3)


def pong_sequences() -> Iterator[Row]:
    player = PrioritizedDQN("CnnPolicy", pong(), buffer_size=N_PONG_STEPS, **STEADY)
    fill(player, N_PONG_STEPS)

    def with_those_steps(policy: str, compress: bool) -> PrioritizedDQN:
        replay = {"compress": compress, "prioritization": "uniform"}
        model = PrioritizedDQN(policy, pong(), buffer_size=N_PONG_STEPS, replay_buffer_kwargs=replay, device="cpu")
        model.replay_buffer.add_from(player.replay_buffer)
        return model

    for compress in (False, True):
        plain = with_those_steps("CnnPolicy", compress)
        recurrent = with_those_steps("CnnLstmPolicy", compress)
        learners_batch = functools.partial(recurrent._make_memory().sample, BATCH)
        users_batch = functools.partial(plain.replay_buffer.sample_sequences, BATCH, BURN_IN + LENGTH)
        ratio = time_ratio(learners_batch, users_batch)
        yield at_most(f"the learner's batch of Pong sequences / `sample_sequences`, {compress=}", ratio, 0.6)
    state_bytes = recurrent.replay_buffer.nbytes - plain.replay_buffer.nbytes
    yield at_most("bytes of stored state per step, compressed Pong", state_bytes / N_PONG_STEPS, 600)


class Decisions(gym.ActionWrapper):
    """CartPole with another action space."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self.action_space = space

    def action(self, action: np.ndarray) -> int:
        return int(action.sum() % 2)


def learning(model: OffPolicyAlgorithm, steps: int) -> Call:
    model.learn(1_024)
    return functools.partial(model.learn, steps, reset_num_timesteps=False)


def branches() -> Row:
    one = PrioritizedDQN("MlpPolicy", Decisions(spaces.Discrete(500)), **SETTINGS)
    fifty = PrioritizedDQN("MlpPolicy", Decisions(spaces.MultiDiscrete([10] * 50)), **SETTINGS)
    ratio = time_ratio(learning(one, 1_024), learning(fifty, 1_024))
    return at_least("speed of training with fifty decisions of ten / one of 500", ratio, 0.5)


def quantiles() -> Iterator[Row]:
    for task in ZOO_QUANTILES:
        theirs = QRDQN("MlpPolicy", task, **qrdqn_settings(task) | STEADY)
        ours = Rainbow("MlpPolicy", task, **quantile_head_settings(task) | STEADY)
        ratio = time_ratio(learning(theirs, 256), learning(ours, 256))
        yield at_least(f"speed of the quantile head / sb3-contrib's `QRDQN`, {task}", ratio, 1.3)


def main() -> None:
    th.set_num_threads(1)
    show_targets(*offline(), recurrent_step(), *pong_sequences(), branches(), *quantiles())


if __name__ == "__main__":
    main()
