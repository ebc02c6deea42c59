"""A resumed run goes on; it does not start again."""

import contextlib
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from helpers import assert_same, everything
from models import exploring
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_per import (
    AtomicCheckpointCallback,
    PrioritizedDQN,
    PrioritizedReplayBuffer,
    Rainbow,
    load_checkpoint,
)


def draws(model):
    return random.random(), np.random.random(), th.rand(1).item(), model.action_space.np_random.random()


def resume(how, folder, env):
    if how == "load":
        model = PrioritizedDQN.load(folder / "model", env)
        model.load_replay_buffer(folder / "buffer")
        return model
    if how == "released checkpoint":
        for path in (*folder.glob("*/manifest.json"), *folder.glob("*/state.pkl")):
            path.unlink()
    return load_checkpoint(folder, env)


@pytest.mark.parametrize(
    ("how", "cls", "n_envs", "seed"),
    [
        ("checkpoint", PrioritizedDQN, 1, 0),
        ("checkpoint", PrioritizedDQN, 2, None),
        ("checkpoint", SAC, 2, 0),
        ("released checkpoint", PrioritizedDQN, 1, 0),
        ("released checkpoint", SAC, 1, 0),
        ("load", PrioritizedDQN, 2, 0),
    ],
)
def test_no_step_is_played_twice_and_two_resumes_agree(tmp_path, how, cls, n_envs, seed):
    def make_env():
        return make_vec_env("Pendulum-v1" if cls is SAC else "CartPole-v1", n_envs, seed=0)

    model = exploring(
        make_env(), cls, learning_starts=390, batch_size=8, seed=seed, replay_buffer_class=PrioritizedReplayBuffer
    )
    model.learn(200, AtomicCheckpointCallback(999, tmp_path)).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    first, second = (resume(how, tmp_path, make_env()).learn(200, reset_num_timesteps=False) for _ in range(2))
    batch = everything(first.replay_buffer)
    assert len(batch.observations.unique(dim=0)) == 400
    assert not batch.actions[:100].equal(batch.actions[200:300])
    assert_same((batch, first.policy.state_dict()), (everything(second.replay_buffer), second.policy.state_dict()))


def test_each_generator_goes_on_from_where_it_was(tmp_path):
    model = exploring().learn(40, AtomicCheckpointCallback(999, tmp_path))
    expected = draws(model)
    assert draws(load_checkpoint(tmp_path, gym.make("CartPole-v1"))) == expected


class Counting(PrioritizedReplayBuffer):
    def __init__(self, *args, bonus, **kwargs):
        super().__init__(*args, **kwargs)
        self.bonus = bonus
        self.count = 0
        self.guard = threading.Lock()

    def add(self, *step):
        self.count += 1
        super().add(*step)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQN])
def test_a_checkpoint_keeps_what_a_subclass_adds(tmp_path, cls):
    model = exploring(cls=cls, replay_buffer_class=Counting, replay_buffer_kwargs={"bonus": 5.0})
    model.replay_buffer.owner = model
    with pytest.warns(UserWarning, match="attribute 'guard'"):
        model.learn(40, AtomicCheckpointCallback(999, tmp_path))
    resumed = load_checkpoint(tmp_path, gym.make("CartPole-v1"))
    buffer = resumed.learn(8, reset_num_timesteps=False).replay_buffer
    assert (buffer.bonus, buffer.count, buffer.owner, buffer.guard.locked()) == (5.0, 48, resumed, False)


def test_a_buffer_put_in_by_hand_comes_back(tmp_path):
    model = exploring(cls=DQN)
    model.replay_buffer = PrioritizedReplayBuffer(99, model.observation_space, model.action_space, "cpu")
    model.learn(8, AtomicCheckpointCallback(999, tmp_path))
    assert type(load_checkpoint(tmp_path, gym.make("CartPole-v1")).replay_buffer) is PrioritizedReplayBuffer


class KeepsItsBufferElsewhere(DQN):
    def _setup_model(self):
        super()._setup_model()
        self.replay_buffer.device = th.device("meta")


def test_the_buffer_goes_to_the_device_of_the_one_it_replaces(tmp_path):
    model = exploring(cls=KeepsItsBufferElsewhere, replay_buffer_class=PrioritizedReplayBuffer)
    model.learn(8, AtomicCheckpointCallback(999, tmp_path))
    assert load_checkpoint(tmp_path, gym.make("CartPole-v1"), "cpu").replay_buffer.device.type == "meta"


@pytest.mark.parametrize(
    ("cls", "names"),
    [(PrioritizedDQN, "q_net"), (Rainbow, "q_net q_net_target"), (PrioritizedDQN, ""), (DQN, "q_net"), (SAC, "actor")],
)
def test_a_compiled_network_saves_as_a_plain_one(cls, names, tmp_path):
    env = "Pendulum-v1" if cls is SAC else "CartPole-v1"
    model = exploring(env, cls, replay_buffer_class=PrioritizedReplayBuffer, batch_size=4)
    for name in names.split():
        setattr(model, name, th.compile(getattr(model, name), backend="eager"))
        setattr(model.policy, name, getattr(model, name))
    model.policy = model.policy if names else th.compile(model.policy, backend="eager")
    with th.compiler.set_stance("force_eager") if hasattr(th.compiler, "set_stance") else contextlib.nullcontext():
        model.learn(28, AtomicCheckpointCallback(99, tmp_path))
    weights = model.policy.parameters_to_vector()
    assert_same(load_checkpoint(tmp_path, gym.make(env), "cpu").policy.parameters_to_vector(), weights)
    if issubclass(cls, PrioritizedDQN):
        model.save(tmp_path / "model")
        assert_same(cls.load(tmp_path / "model", device="cpu").policy.parameters_to_vector(), weights)
        model.set_parameters(exploring(env, cls, seed=1).get_parameters())
        assert not np.array_equal(model.policy.parameters_to_vector(), weights)
