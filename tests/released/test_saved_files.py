"""What a released version saved opens whole, draws what it would have drawn, and goes on training."""

import io
import os
import pickle
import shutil

import numpy as np
import pytest
import torch as th
from helpers import FUSES, ROOT, assert_same, fused_only
from seeded_runs import RUNS, normalized, outcome
from snapshots import (
    cart_pole,
    flipping_bits,
    pendulums,
    snapshot_of_buffer,
    snapshot_of_model,
    snapshot_of_policy,
    stacked_step,
    taxi,
    two_decisions,
)
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results
from stock_runs import STOCK_RUNS, numbers_of, resumable, short_pendulum, stock_outcome

import sb3_per
from sb3_per._cli.main import main
from sb3_per._store.routing import source_of

DATA, LATER = (ROOT / "tests" / "data" / name for name in ("version-1", "version-1-3441b12"))
THIRD = ROOT / "tests" / "data" / "version-1-c5cb8b1"
# The third release's pickles hold NumPy 2's arrays and a fused Adam.
third_release = pytest.mark.skipif(np.__version__ < "2" or not FUSES, reason="needs NumPy 2 and torch 2.4")


def recorded(name, folder=LATER):
    with np.load(folder / "expected.npz") as file:
        return {key.partition("/")[2]: file[key] for key in file if key.startswith(f"{name}/")}


def assert_as_saved(name, snapshot, folder=DATA):
    assert_same(snapshot, recorded(name, folder))


def assert_trains(model, callbacks=()):
    steps, held = model.num_timesteps, model.replay_buffer.n_transitions
    weights = model.policy.parameters_to_vector()
    model.learn(16, list(callbacks), reset_num_timesteps=False)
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


@pytest.mark.parametrize("name", (ROOT / "tests/released/pickled_names.txt").read_text().split())
def test_a_name_that_pickles_hold_can_be_found(name):
    """If this fails after a move, add the old place to ``_former_homes.py``."""
    module, _, attribute = name.partition(":")
    assert callable(pickle.loads(f"c{module}\n{attribute}\n.".encode()))


def test_frames_packed_one_by_one():
    buffer = sb3_per.SumTreeReplayBuffer.load(LATER / "camera.sb3per", "cpu")
    log = buffer._store._core.streams[0].writer(source_of(0)).logs[0]
    assert 2 in {log.block(number)[1] for number in range(log.n_blocks)}
    assert_as_saved("camera", snapshot_of_buffer(buffer), LATER)


@pytest.mark.parametrize(
    ("name", "cls", "make_env", "buffer"),
    [
        ("rainbow", sb3_per.Rainbow, cart_pole, "rainbow-buffer"),
        ("masks", sb3_per.PrioritizedDQN, taxi, "masks-buffer"),
        ("hindsight", sb3_per.PrioritizedDQN, flipping_bits, "hindsight-buffer"),
        ("hindsight", sb3_per.PrioritizedDQN, flipping_bits, "hindsight.sb3per"),
        ("actors", sb3_per.PrioritizedDQN, cart_pole, "actors-buffer"),
    ],
)
def test_later_models(name, cls, make_env, buffer):
    model = cls.load(LATER / name, make_env(), "cpu")
    model.load_replay_buffer(LATER / buffer, truncate_last_traj=False)
    assert_as_saved(name, snapshot_of_model(model), LATER)
    assert model.action_masking == (name == "masks")
    assert_trains(model)


@pytest.mark.parametrize("how", ["zip", "policy", "network", pytest.param("torch", marks=fused_only)])
def test_rainbows_networks(how):
    model = sb3_per.Rainbow.load(LATER / "rainbow", cart_pole(), "cpu")
    if how == "policy":
        model.policy = sb3_per.RainbowMlpPolicy.load(LATER / "rainbow-by-policy-save.pt", "cpu")
    elif how == "torch":
        model.policy = th.load(LATER / "rainbow-by-torch-save.pt", weights_only=False)
    elif how == "network":
        model.policy.q_net = type(model.q_net).load(LATER / "rainbow-network.pt", "cpu")
    model._create_aliases()
    assert_as_saved("rainbow policy", snapshot_of_policy(model.policy), LATER)
    outputs = {"values": model.q_net(th.eye(4)), "distribution": model.q_net.distribution(th.eye(4))}
    th.testing.assert_close(outputs, {name: th.tensor(array) for name, array in recorded("rainbow outputs").items()})
    model.policy.save(io.BytesIO())
    if how != "network":  # which has no optimiser
        model.load_replay_buffer(LATER / "rainbow-buffer")
        assert_trains(model)


@fused_only
def test_a_whole_pickled_model():
    model = th.load(LATER / "whole-model-by-torch-save.pt", weights_only=False)
    model.set_env(cart_pole())
    assert_trains(model)


def test_the_base_class_reads_a_rainbows_values():
    values = sb3_per.PrioritizedDQN.load(LATER / "rainbow", device="cpu").q_net(th.eye(4))
    th.testing.assert_close(values, th.tensor(recorded("rainbow outputs")["values"]))


def test_a_checkpoint_with_its_list_of_files(tmp_path):
    folder = shutil.copytree(LATER / "listed-checkpoints", tmp_path / "checkpoints")
    model = sb3_per.load_checkpoint(folder, normalized(), "cpu")
    assert_as_saved("generators", {"numpy": np.random.random(3), "torch": th.rand(3).numpy()}, LATER)
    assert_as_saved("listed", snapshot_of_model(model), LATER)
    assert model.replay_buffer.note == "added by the user"
    assert_trains(model, [sb3_per.AtomicCheckpointCallback(99, folder)])  # which must know the run as its own


def test_an_unfinished_run_goes_on_by_the_same_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(LATER / "run", "run")
    episodes, evaluations = load_results("run")["l"].tolist(), np.load("run/evaluations.npz")["results"].tolist()
    assert_as_saved("run", snapshot_of_model(sb3_per.load_checkpoint("run/checkpoints", cart_pole(), "cpu")), LATER)
    assert main((LATER / "run" / "CartPole-v1" / "command.txt").read_text().split()[1:]) == 0
    model = sb3_per.load_checkpoint("run/checkpoints", cart_pole(), "cpu")
    assert (model.num_timesteps, model.replay_buffer.n_transitions, model._n_updates) == (120, 120, 25)
    with np.load("run/evaluations.npz") as file:
        assert (file["timesteps"].tolist(), file["results"][:2].tolist()) == ([30, 60, 90, 120], evaluations)
    assert load_results("run")["l"].tolist()[: len(episodes)] == episodes


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_gives_the_releases_numbers(name):
    now, then = outcome(name), recorded(f"seeded {name}")
    assert_same(now["actions"], then["actions"])
    assert now["weights"] == pytest.approx(then["weights"], abs=2e-5)
    assert now["priorities"] == pytest.approx(then["priorities"], rel=1e-3, abs=1e-5)


def assert_same_numbers(now, then, slack=1):
    assert now["actions"] == pytest.approx(then["actions"], abs=1e-4 * slack)
    assert now["discounts"] == pytest.approx(then["discounts"])
    assert now["weights"] == pytest.approx(then["weights"], abs=2e-5 * slack)
    assert now["priorities"] == pytest.approx(then["priorities"], rel=1e-3 * slack, abs=1e-4 * slack)


@pytest.mark.parametrize("make_callback", [list, sb3_per.PrioritizedReplayCallback])
@pytest.mark.parametrize("name", STOCK_RUNS)
def test_a_stock_algorithm_gives_the_releases_numbers(name, make_callback):
    slack = 50 if name == "CrossQ" else 1  # its batch norms magnify the rounding of another torch or system
    assert_same_numbers(stock_outcome(name, make_callback), recorded(f"stock {name}", THIRD), slack)


def test_predicted_frames_and_a_keeping_stream():
    buffer = sb3_per.SumTreeReplayBuffer.load(THIRD / "footage.sb3per", "cpu")
    log = buffer._store._core.streams[0].writer(0).logs[0]
    assert 3 in {log.block(number)[1] for number in range(log.n_blocks)}
    assert_as_saved("footage", snapshot_of_buffer(buffer), THIRD)
    frame = np.zeros((1, 32, 32), np.uint8)
    buffer.add(frame, frame, [0], 9_999, True)
    assert buffer.get(buffer.stored_indices("best")).rewards.max() == 9_999


@third_release
@pytest.mark.parametrize(
    ("name", "cls", "make_env"),
    [
        ("lstm", sb3_per.PrioritizedDQN, cart_pole),
        ("branches", sb3_per.PrioritizedDQN, two_decisions),
        ("conservative", sb3_per.PrioritizedDQN, taxi),
        ("quantile", sb3_per.Rainbow, cart_pole),
        ("implicit", sb3_per.Rainbow, cart_pole),
    ],
)
def test_models_of_the_third_release(name, cls, make_env):
    model = cls.load(THIRD / name, make_env(), "cpu")
    model.load_replay_buffer(THIRD / f"{name}-buffer", truncate_last_traj=False)
    assert_as_saved(name, snapshot_of_model(model), THIRD)
    assert_trains(model)


@third_release
@pytest.mark.parametrize(("name", "make_env"), [("exact-dqn", cart_pole), ("exact-sde", short_pendulum)])
def test_a_checkpoint_from_mid_rollout_ends_as_the_unbroken_run(name, make_env):
    model = sb3_per.load_checkpoint(THIRD / name, resumable(make_env), "cpu")
    model.learn(96 - model.num_timesteps, reset_num_timesteps=False)
    assert_same_numbers(numbers_of(model), recorded(f"{name}, at the end", THIRD))
    assert_as_saved(name, snapshot_of_model(sb3_per.load_checkpoint(THIRD / name, resumable(make_env), "cpu")), THIRD)


@third_release
def test_a_whole_pickled_model_with_masks():
    model = th.load(THIRD / "whole-model-with-masks.pt", weights_only=False)
    assert_as_saved("whole", snapshot_of_model(model), THIRD)
    assert_trains(model)
    assert model.replay_buffer.actions[:56, 0, 1].max() == 1


@third_release
def test_an_unfinished_run_of_a_stock_algorithm_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(THIRD / "run", "run")

    def newest():
        env = make_vec_env(short_pendulum, wrapper_class=sb3_per.Resumable)
        return sb3_per.load_checkpoint("run/checkpoints", env, "cpu")

    assert_as_saved("run", snapshot_of_model(newest()), THIRD)
    assert main((THIRD / "run" / "Pendulum-v1" / "command.txt").read_text().split()[1:]) == 0
    buffer = newest().replay_buffer
    assert (buffer.n_transitions, buffer.n_steps, buffer.gamma) == (120, 3, 0.9)
    assert np.load("run/evaluations.npz")["timesteps"].tolist() == [30, 60, 90, 120]
