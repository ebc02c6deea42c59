"""What a released version saved opens whole, draws what it would have drawn, and goes on training."""

import os
import pickle
import pkgutil
import shutil

import numpy as np
import pytest
import torch as th
from helpers import ROOT, assert_same, fused_only
from snapshots import cart_pole, pendulums, snapshot_of_buffer, snapshot_of_model, snapshot_of_policy, stacked_step

import sb3_per

DATA = ROOT / "tests" / "data" / "version-1"


def assert_as_saved(name, snapshot):
    with np.load(DATA / "expected.npz") as file:
        expected = {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}
    assert_same(snapshot, expected)


def assert_trains(model, callbacks=()):
    steps, held = model.num_timesteps, model.replay_buffer.n_transitions
    weights = model.policy.parameters_to_vector()
    model.learn(16, [sb3_per.PrioritizedReplayCallback(), *callbacks], reset_num_timesteps=False)
    assert (model.num_timesteps, model.replay_buffer.n_transitions) == (steps + 16, held + 16)
    assert 0 < np.abs(model.policy.parameters_to_vector() - weights).max() < 0.1


def open_buffer(name):
    path = DATA / name
    return pickle.loads(path.read_bytes()) if path.suffix == ".pkl" else sb3_per.SumTreeReplayBuffer.load(path, "cpu")


@pytest.mark.parametrize("suffix", ["sb3per", "pkl"])
@pytest.mark.parametrize("name", ["stacks", "ranks", "extras"])
def test_buffers(name, suffix):
    buffer = open_buffer(f"{name}.{suffix}")
    assert_as_saved(name, snapshot_of_buffer(buffer))
    indices = buffer.sample(1).indices
    buffer.update_priorities(indices, [77])
    assert buffer.get_priorities(indices) == pytest.approx([77])


def test_open_episodes_go_on():
    buffer = open_buffer("stacks.sb3per")
    buffer.add(*stacked_step(130))
    assert_same(buffer.get(buffer.stored_indices()[-6:-3]).next_observations, stacked_step(130)[1])


def test_a_batch():
    assert pickle.loads((DATA / "batch.pkl").read_bytes()).one_step.rewards.shape == (4, 1)


@pytest.mark.parametrize(("name", "cls"), [("dqn", sb3_per.PrioritizedDQN), ("dqfd", sb3_per.DQfD)])
def test_models(name, cls):
    model = cls.load(DATA / name, cart_pole(), "cpu")
    model.load_replay_buffer(DATA / f"{name}-buffer")
    assert_as_saved(name, snapshot_of_model(model))
    assert_trains(model)


@pytest.mark.parametrize("how", ["policy", pytest.param("torch", marks=fused_only)])  # that pickle holds a fused Adam
def test_dueling_policies(how):
    path, model = DATA / f"dueling-by-{how}-save.pt", sb3_per.PrioritizedDQN.load(DATA / "dqn", device="cpu")
    policy = th.load(path, weights_only=False) if how == "torch" else type(model.policy).load(path, "cpu")
    assert_as_saved("dueling", snapshot_of_policy(policy))
    assert_same(policy.q_net(th.eye(4)), model.q_net(th.eye(4)))
    policy.q_net(th.eye(4)).sum().backward()
    policy.optimizer.param_groups[0]["lr"] = 0.1  # policy.save keeps no learning rate
    policy.optimizer.step()
    assert not policy.q_net(th.eye(4)).equal(model.q_net(th.eye(4)))


@pytest.mark.parametrize(("name", "make_env"), [("dqn", cart_pole), ("sac", pendulums)])
def test_checkpoints_load_and_are_pruned(name, make_env, tmp_path):
    folder = shutil.copytree(DATA / f"{name}-checkpoints", tmp_path / "checkpoints")
    released = set(os.listdir(folder))
    model = sb3_per.load_checkpoint(folder, make_env(), "cpu")
    assert_as_saved(name, snapshot_of_model(model))
    assert_trains(model, [sb3_per.AtomicCheckpointCallback(4, folder)])
    assert len(os.listdir(folder)) == 2
    assert not released & set(os.listdir(folder))


@pytest.mark.parametrize(
    "path",
    [
        *(f"_algorithms.dueling:{name}" for name in ("_blank_policy", "DuelingQNetwork", "DuelingHead")),
        "_samples:OneStep",
        "_core.engine:UnknownIndexError",
    ],
)
def test_private_paths_that_released_files_name(path):
    assert callable(pkgutil.resolve_name(f"sb3_per.{path}"))
