"""``train --run-dir``: one command that a cluster can repeat until it exits 0."""

import gc
import importlib
import os
import re
import shutil
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch as th
from helpers import KILLED, PROCESSES, WINDOWS, assert_same, everything
from models import all_bits
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import load_results

from sb3_per import PrioritizedDQN, Resumable, SumTreeReplayBuffer, load_checkpoint
from sb3_per._cli.main import main
from sb3_per._cli.run_dir import RunDir, described

SMALL = ["learning_starts:50", "train_freq:4", "gradient_steps:1", "batch_size:8", "policy_kwargs:dict(net_arch=[8])"]
TERMINATED = 3 if WINDOWS else -signal.SIGTERM  # the exit code after raising SIGTERM
START = ["train", "--run-dir", "run", "-n", "80", "--eval-freq", "-1", "--verbose", "0", "--hyperparams", *SMALL]


def newest_buffer():
    return SumTreeReplayBuffer.load(max(Path("run/checkpoints").iterdir()) / "replay_buffer.sb3per", directory=None)


def outcome(folder, n_envs):
    model = load_checkpoint(f"{folder}/checkpoints", make_vec_env("CartPole-v1", n_envs, wrapper_class=Resumable))
    best = PrioritizedDQN.load(f"{folder}/best_model", replay_buffer_kwargs={}).policy.state_dict()
    episodes = [pd.read_csv(path, skiprows=1)[["r", "l"]].to_numpy() for path in sorted(Path(folder).glob("*.csv"))]
    return all_bits(model), dict(best), dict(np.load(f"{folder}/evaluations.npz")), tuple(episodes)


def run_until(command, place, step, calls, is_warned):
    """Ends its own process that many calls after the command enters ``place`` from ``step`` on.

    Counting calls makes the moment independent of the machine's speed.
    """
    has_arrived = False

    def count(frame, *_):
        nonlocal has_arrived, calls
        if not has_arrived and frame.f_code.co_name == place:
            has_arrived = getattr(frame.f_locals.get("self"), "num_timesteps", 0) >= step
        calls -= has_arrived
        if calls < 0:
            sys.settrace(None)
            signal.raise_signal(signal.SIGTERM) if is_warned else psutil.Process().kill()

    importlib.import_module("sb3_per._cli.zoo.commands")  # which is slow to trace
    sys.settrace(count)
    sys.exit(main(command))


def attempt(*arguments):
    (child := PROCESSES.Process(target=run_until, args=arguments)).start()
    child.join()
    return child.exitcode


@pytest.mark.slow
@pytest.mark.timeout(900 if WINDOWS else 120)  # there, each attempt imports everything anew
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("n_envs", "exact"), [(1, []), (2, []), (2, ["--exact"])])
def test_a_run_that_is_killed_again_and_again_ends_as_one_that_is_not(run, n_envs, exact):
    replay = "replay_buffer_kwargs:dict(directory='work', compress=True)"
    settings = [
        *SMALL,
        "learning_starts:2000",
        f"n_envs:{n_envs}",
        f"train_freq:{n_envs * 2}",
        "normalize:True",
        replay,
    ]
    command = ["train", "-n", "6000", "--seed", "0", "--eval-freq", "500", "--eval-episodes", "2", *exact]
    command += ["--hyperparams", *settings]
    run(*command, "--run-dir", "undisturbed")
    places = ["setup_experiment", "_save", "collect_rollouts", "_log_success_callback", "_save", "train", "_save"]
    moments = [(place, is_warned) for place in places for is_warned in (False, True)]
    rng, kills = np.random.default_rng(n_envs), len(moments)
    for turn, (place, is_warned) in enumerate(moments):
        step = 400 * max(turn - 1, 0)
        code = attempt([*command, "--run-dir", "run"], place, step, int(rng.integers(2_000)), is_warned)
        assert code == (TERMINATED if is_warned else KILLED)
    run(*command, "--run-dir", "run")

    batch = everything(newest_buffer())
    assert (
        PrioritizedDQN.load("run/CartPole-v1.zip", replay_buffer_kwargs={}).num_timesteps == len(batch.indices) == 6000
    )
    assert len(batch.observations.unique(dim=0)) == 6000
    assert len(batch.actions[:2000, 0].unfold(0, 48, 1).unique(dim=0)) == 2000 - 47
    assert np.load("run/evaluations.npz")["timesteps"].tolist() == list(range(500, 6001, 500))
    episodes = load_results("run")
    assert (
        0 <= len(episodes) - int(newest_buffer().dones[:].sum() - newest_buffer().timeouts[:].sum()) <= kills * n_envs
    )
    assert PrioritizedDQN.load("run/best_model", replay_buffer_kwargs={}).num_timesteps % 500 == 0
    assert sorted(os.listdir("run")) == sorted(os.listdir("undisturbed"))
    if exact:
        assert_same(outcome("run", n_envs), outcome("undisturbed", n_envs))
    assert "is finished" in run(*command, "--run-dir", "run")
    assert [name[:11] for name in os.listdir("run/checkpoints")] == ["checkpoint-"] * 2
    gc.collect()  # the undisturbed run was this process's
    assert not os.listdir("work")


def test_a_finished_run_says_so_and_a_larger_n_goes_on_with_the_runs_settings(run):
    run(*START, "--env", "Acrobot-v1")
    assert "is finished" in run(*START)
    assert "is finished" in run("train", "--run-dir", "run", "--device", "cpu")
    assert "Resuming at step 80 with 80 transitions, for 20 more" in run("train", "--run-dir", "run", "-n", 100)
    assert PrioritizedDQN.load("run/Acrobot-v1.zip").batch_size == 8
    assert "Episode Reward" in run("enjoy", "--run-dir", "run", "--no-render", "-n", 500)
    assert "100 transitions" in run("inspect", "run")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--env Acrobot-v1", "--env 'CartPole-v1', not 'Acrobot-v1'"),
        ("--algo dqn", "--algo"),
        ("--seed 5", "--seed"),
        ("--exact", "--exact False, not True"),
        ("--eval-freq 10", "--eval-freq"),
        ("-n 40", "-n 80, not 40"),
        ("--hyperparams batch_size:16", "batch_size 8, not 16"),
        ("--hyperparams tau:0.5", "tau"),
        ("--optimize", "--storage"),
    ],
)
def test_a_setting_given_differently_is_an_error_that_names_it(run, flags, named):
    run(*START)
    assert named in run("train", "--run-dir", "run", *flags.split(), status=1)
    assert "is finished" in run(*START)


@pytest.mark.parametrize("address", ["0x7f3a5c0e1d00", "0x000001F2A3B4C5D0"], ids=["posix", "windows"])
def test_an_objects_address_is_no_part_of_a_setting(address):
    assert described(f"<function schedule at {address}>") == "'<function schedule>'"


def test_the_run_keeps_the_settings_of_its_file(run):
    Path("mine.yml").write_text("default: {n_timesteps: 8, policy: MlpPolicy, gamma: 0.5}")
    command = ("train", "--run-dir", "run", "--conf-file", "mine.yml")
    run(*command)
    Path("mine.yml").write_text("default: {n_timesteps: 12, policy: MlpPolicy, gamma: 0.5}")
    assert "for 4 more" in run(*command)
    Path("mine.yml").write_text("default: {n_timesteps: 12, policy: MlpPolicy, gamma: 0.9}")
    assert "gamma 0.5, not 0.9" in run(*command, status=1)
    run("train", "--run-dir", "run", "-n", 16)
    assert newest_buffer().gamma == 0.5


def test_a_stock_algorithm_gets_a_buffer_that_can_be_checkpointed(run):
    flags = ("--algo", "td3", "--env", "Pendulum-v1", "--hyperparams", "n_steps:3", "gamma:0.9", "--eval-freq", -1)
    run("train", "--run-dir", "run", "-n", 20, *flags)
    run("train", "--run-dir", "run", "-n", 30, *flags)
    assert (newest_buffer().n_transitions, newest_buffer().n_steps, newest_buffer().gamma) == (30, 3, 0.9)


def test_a_start_that_fails_pins_nothing(run):
    assert "off-policy" in run("train", "--run-dir", "run", "--algo", "ppo", status=1)
    assert "alhpa" in run(*START, "replay_buffer_kwargs:dict(alhpa=1)", status=1)
    run(*START)
    assert newest_buffer().n_transitions == 80


def test_a_folder_that_is_taken(run):
    running = RunDir(Path("run"))
    assert "another process" in run(*START, status=1)
    running.close()
    assert not os.listdir("run")
    run("train", *START[3:], "--save-freq", 99)
    assert "pass it as -i" in run("train", "--run-dir", "logs/per-dqn/CartPole-v1_1", status=1)
    assert "Resuming at step 80" in run(*START, "-n", 100, "-i", "logs/per-dqn/CartPole-v1_1")
    assert "is finished" in run(*START, "-n", 100, "-i", "logs/per-dqn/CartPole-v1_1")


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("left", ["CartPole-v1.zip", "best_model.zip", "evaluations.npz", "0.monitor.csv"])
def test_another_runs_work_is_refused_and_other_files_are_left_alone(run, left):
    run("train", *START[3:], "--eval-freq", 40, "--eval-episodes", 1, "--seed", 0)
    Path("run").mkdir()
    Path("run/notes.zip").write_text("mine")
    Path("logs/per-dqn/CartPole-v1_1", left).rename(Path("run", left))
    before = files_in("run")
    assert f"holds {left}" in run(*START, "--env", "Acrobot-v1", status=1)
    assert files_in("run") == before
    Path("run", left).unlink()
    run(*START)
    assert Path("run/notes.zip").read_text() == "mine"


def test_a_run_whose_checkpoints_were_deleted_does_not_start_again(run):
    run(*START)
    shutil.rmtree("run/checkpoints")
    before = files_in("run")
    assert "-i run/CartPole-v1.zip" in run("train", "--run-dir", "run", "-n", 100, status=1)
    assert files_in("run") == before


def test_a_run_that_saved_nothing_binds_nothing(run):
    run(*START, "learning_starts:0", "batch_size:-1", status=1)
    assert Path("run/run.pkl").exists()
    run(*START)
    assert newest_buffer().n_transitions == 80


@pytest.mark.parametrize("content", [b"", b"\x80\x04K\x01.", b"text"])
def test_a_damaged_record_gets_a_remedy_that_works(run, content):
    run(*START)
    Path("run/run.pkl").write_bytes(content)
    for command in ("train", "enjoy"):
        assert re.search(r"run\.pkl is damaged.*train -i run", run(command, "--run-dir", "run", status=1))
    assert "Resuming at step 80" in run(*START, "-i", "run", "--run-dir", "new")


@pytest.mark.parametrize(
    "flags",
    [
        "--algo td3 --env Pendulum-v1 --hyperparams learning_starts:20 batch_size:4 train_freq:8 gradient_steps:-1",
        "--algo rainbow --hyperparams learning_starts:20 batch_size:4 train_freq:8",
    ],
)
def test_exact_is_remembered_and_finishes_a_rollout_past_the_end(run, flags, monkeypatch):
    def trained(folder):
        with zipfile.ZipFile(next(Path(folder).glob("*-v1.zip"))) as archive:
            weights = th.load(archive.open("policy.pth"))
        return dict(weights), dict(np.load(f"{folder}/evaluations.npz"))

    command = ["train", "--exact", "-n", 42, "--seed", 0, "--eval-freq", 15, "--eval-episodes", 1, *flags.split()]
    run(*command, "--run-dir", "undisturbed")
    update = BaseAlgorithm._update_info_buffer

    def interrupted(model, *args):
        if model.num_timesteps in (27, 44):
            signal.raise_signal(signal.SIGINT)
        update(model, *args)

    monkeypatch.setattr(BaseAlgorithm, "_update_info_buffer", interrupted)
    run(*command, "--run-dir", "run", status=130)
    run("train", "--run-dir", "run", status=130)
    assert "Resuming at step 44" in run("train", "--run-dir", "run")
    assert_same(trained("run"), trained("undisturbed"))


def test_what_exact_cannot_go_with(run):
    assert "--run-dir" in run("train", "--exact", status=1)
    assert "--exact cannot go with --actors" in run(*START, "--exact", "--actors", 1, status=1)
    run(*START, "--exact")
    assert "--exact cannot go with --actors" in run("train", "--run-dir", "run", "-n", 99, "--actors", 1, status=1)
