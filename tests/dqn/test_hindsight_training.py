"""A script for SB3's HerReplayBuffer needs only another class name."""

import contextlib
import copy
import enum
import functools

import numpy as np
import pytest
from gymnasium import spaces
from helpers import IN_PROCESSES, assert_same, everything
from models import build
from sb3_contrib import TQC
from stable_baselines3 import DDPG, DQN, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import (
    AtomicCheckpointCallback,
    DQfD,
    HindsightReplayBuffer,
    PrioritizedDQN,
    PrioritizedReplayCallback,
    load_checkpoint,
)


def bits(cls, n_envs=1, n_bits=4, in_processes=False, **kwargs):
    where = IN_PROCESSES if in_processes else {}
    return make_vec_env(functools.partial(BitFlippingEnv, n_bits, not issubclass(cls, DQN), **kwargs), n_envs, **where)


def model_of(cls, env, replay=None, **settings):
    defaults = {"learning_starts": 0, "batch_size": 8, "policy_kwargs": {"net_arch": [8]}}
    return build(env, cls, replay=replay, **defaults | {"replay_buffer_class": HindsightReplayBuffer} | settings)


@pytest.mark.parametrize("cls", [SAC, TD3, DDPG, TQC, DQN, PrioritizedDQN])
def test_training_from_the_first_step_saving_and_going_on(cls, tmp_path):
    replay = {"n_sampled_goal": 2, "goal_selection_strategy": "episode", "copy_info_dict": True}
    model = model_of(cls, bits(cls, 2, in_processes=cls is SAC), replay).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    model.env.close()
    resumed = cls.load(tmp_path / "model", bits(cls, 2))
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same(everything(resumed.replay_buffer), everything(model.replay_buffer))
    assert resumed.learn(16, reset_num_timesteps=False)._n_updates > model._n_updates > 0


@pytest.mark.parametrize("kind", [{}, {"discrete_obs_space": True}, {"image_obs_space": True}])
def test_batches_are_sb3s_where_nothing_is_left_to_chance(kind):
    env = bits(DQN, **kind)
    env = env if kind else VecNormalize(env, norm_obs=False)
    rows = []
    for cls in (HerReplayBuffer, HindsightReplayBuffer):
        replay = {"n_sampled_goal": np.inf, "goal_selection_strategy": "final"}
        if cls is HindsightReplayBuffer:
            replay |= {"compress": True, "compute_terminated": lambda achieved, *_: np.zeros(len(achieved))}
        model = model_of(DQN, env, replay, replay_buffer_class=cls, learning_starts=99).learn(20)
        rows.append(model.replay_buffer)
    with pytest.warns(UserWarning, match="truncated") if not rows[0].dones[19, 0] else contextlib.nullcontext():
        rows[0].truncate_last_trajectory()

    def distinct(buffer):
        batch = buffer.sample(400, model.get_vec_normalize_env())
        fields = [*batch.observations.values(), batch.actions, *batch.next_observations.values(), *batch[3:5]]
        return {tuple((field[row] + 0).numpy().tobytes() for field in fields) for row in range(400)}

    assert distinct(rows[0]) == distinct(rows[1])


@pytest.mark.parametrize("kind", [{}, {"discrete_obs_space": True}, {"image_obs_space": True}])
def test_relabelled_rows_are_terminal_just_where_they_reach_their_goal(kind):
    batch = model_of(DQN, bits(DQN, 2, n_bits=3, **kind), learning_starts=99).learn(80).replay_buffer.sample(500)
    assert 100 < batch.dones.sum() < 400
    assert_same(batch.dones == 1, batch.rewards == 0)


class Ground(enum.Enum):
    HOT = 1


class WithHazards(BitFlippingEnv):
    def step(self, action):
        *step, info = super().step(action)
        return *step, {**info, "hazards": {"lava"}, "ground": Ground.HOT}

    def compute_reward(self, achieved, desired, infos):
        if infos is None:
            return super().compute_reward(achieved, desired, infos)
        burns = ["lava" in info.get("hazards", ()) and info.get("ground") is Ground.HOT for info in infos]
        return np.where(burns, -10, -2)


def test_sets_and_objects_in_the_infos_pass_through_a_checkpoint_and_a_pickle(tmp_path):
    replay = {"copy_info_dict": True, "n_sampled_goal": np.inf}
    model_of(PrioritizedDQN, WithHazards(4), replay).learn(20, AtomicCheckpointCallback(99, tmp_path))
    model = load_checkpoint(tmp_path, WithHazards(4))
    assert model.replay_buffer.sample(50).rewards.mean() == -10
    model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert copy.deepcopy(model.replay_buffer).sample(50).rewards.mean() == -10


def test_vec_normalize_comes_after_relabelling():
    class Floats(BitFlippingEnv):
        def __init__(self):
            super().__init__(4)
            self.observation_space = spaces.Dict({key: spaces.Box(0, 1, (4,)) for key in self.observation_space})

    env = VecNormalize(make_vec_env(Floats), gamma=0.5)
    buffer = model_of(PrioritizedDQN, env, n_steps=2, gamma=1).learn(60).replay_buffer
    raw, normalized = copy.deepcopy(buffer).sample(50), buffer.sample(50, env)
    expected = env.normalize_obs({key: tensor.numpy() for key, tensor in raw.observations.items()})
    assert_same(normalized.observations, expected)
    assert normalized.rewards.numpy() == pytest.approx(env.normalize_reward(raw.rewards.numpy()), rel=1e-5)


def doubled(achieved, desired, infos):
    return -2.0 * (achieved != desired).any(axis=1)


@pytest.mark.parametrize("cls", [SAC, PrioritizedDQN])
@pytest.mark.parametrize("how", ["checkpoint", "files"])
def test_the_model_supplies_its_functions_and_its_env(cls, how, tmp_path):
    replay = {"compute_reward": doubled, "n_sampled_goal": np.inf, "prioritization": "proportional"}
    replay |= {"compute_terminated": lambda *given: doubled(*given) == 0, "directory": tmp_path, "compress": True}
    model = model_of(cls, bits(cls), replay)
    model.learn(20, [PrioritizedReplayCallback(), AtomicCheckpointCallback(99, tmp_path)]).save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    if how == "checkpoint":
        model = load_checkpoint(tmp_path, bits(cls))
        model.replay_buffer.sample(1)
    else:
        model = cls.load(tmp_path / "model", bits(cls))
        model.load_replay_buffer(tmp_path / "buffer")
    model.set_env(bits(cls))
    buffer = model.learn(8, PrioritizedReplayCallback(), reset_num_timesteps=False).replay_buffer
    batch = buffer.sample(99)
    assert (set(batch.rewards.flatten().tolist()), buffer.env) == ({0, -2}, model.env)
    assert len(set(buffer.get_priorities(buffer.stored_indices()))) > 5


def test_ours_loads_without_an_env_and_converts_sb3s_buffer(tmp_path):
    stock = model_of(DQN, bits(DQN), replay_buffer_class=HerReplayBuffer, learning_starts=99).learn(20)
    stock.save_replay_buffer(tmp_path / "stock")
    ours = model_of(PrioritizedDQN, bits(DQN)).learn(8)
    ours.save(tmp_path / "model")
    ours.save_replay_buffer(tmp_path / "ours")
    model = PrioritizedDQN.load(tmp_path / "model")
    for name, count in (("ours", 8), ("stock", 20)):
        model.load_replay_buffer(tmp_path / name)
        assert (type(model.replay_buffer), model.replay_buffer.n_transitions) == (HindsightReplayBuffer, count)
    model.set_env(bits(DQN))
    assert model.replay_buffer.sample(5).extras["is_relabelled"].sum() == 4


def test_demonstrations_are_relabelled_too():
    model = model_of(DQfD, bits(DQN), demo_size=50)
    model.replay_buffer.add_from(model_of(DQN, bits(DQN)).learn(20).replay_buffer, stream="demonstrations")
    batch = model.pretrain(2).learn(20).replay_buffer.sample(200)
    assert batch.extras["is_relabelled"][batch.streams == 1].any()
    assert_same(batch.one_step.next_observations["desired_goal"], batch.observations["desired_goal"])


@pytest.mark.slow
def test_it_learns_to_flip_bits():
    settings = {"learning_rate": 3e-3, "gamma": 0.9, "target_update_interval": 200, "batch_size": 64, "train_freq": 2}
    model = model_of(PrioritizedDQN, bits(DQN, n_bits=8), buffer_size=9999, policy_kwargs=None, **settings).learn(5000)
    assert np.mean(model.ep_success_buffer) > 0.6
