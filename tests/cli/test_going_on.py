"""``train -i`` keeps the run's settings, and no run takes another's folder or dies without its model."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, WINDOWS
from stable_baselines3 import SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_per import AtomicCheckpointCallback, PrioritizedDQN, PrioritizedReplayBuffer, SumTreeReplayBuffer
from sb3_per._cli import runs
from sb3_per._cli.zoo import history
from sb3_per._cli.zoo.manager import Manager

QUICK = ["--eval-freq", -1, "--seed", 0, "--verbose", 0, "--device", "cpu"]
FIRST = Path("logs/per-dqn/CartPole-v1_1")
ALGORITHMS = {
    "per-dqn": "--env Acrobot-v1 --hyperparams n_steps:7 learning_starts:99",
    "rainbow": "--hyperparams n_steps:7",
    "td3": "--env Pendulum-v1 --hyperparams n_steps:7 noise_std:0.7 buffer_size:99",
    "ppo": "--hyperparams n_steps:7 n_epochs:1",
}


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_finished_run_keeps_its_settings_but_for_those_given(run, started, algo, is_moved):
    settings = ("learning_rate:1e-5", "n_envs:2", "train_freq:2" if algo != "ppo" else "batch_size:7")
    run("train", "--algo", algo, "-n", 8, *QUICK, "--eval-episodes", 3, *ALGORITHMS[algo].split(), *settings)
    (source,) = Path("logs", algo).iterdir()
    if is_moved:
        source = shutil.move(next(source.glob("*.zip")), "moved.zip")
    run("train", "-i", source, "--hyperparams", "batch_size:14")
    run("train", "-i", started[-1][0].save_path)
    for manager, model in started[1:]:
        assert (model.lr_schedule(0.5), model.n_steps, model.n_envs, model.batch_size) == (1e-5, 7, 2, 14)
        assert (manager.algo, manager.n_timesteps, manager.n_eval_episodes, manager.eval_freq) == (algo, 8, 3, -1)
        assert algo != "td3" or model.action_noise.base_noise._sigma == [0.7]


def test_a_file_changes_only_what_it_names_and_keywords_are_added(run, started):
    callback = "stable_baselines3.common.callbacks.StopTrainingOnMaxEpisodes: {max_episodes: 99}"
    Path("first.yml").write_text(
        f"Acrobot-v1: {{n_timesteps: 4, policy: MlpPolicy, tau: 0.5, callback: [{callback}], normalize: true, "
        "replay_buffer_kwargs: {alpha: 0.3}}"
    )
    run("train", "--env", "Acrobot-v1", "--conf-file", "first.yml", *QUICK)
    Path("second.yml").write_text("default: {batch_size: 5}")
    run("train", "-i", started[-1][0].save_path, "--conf-file", "second.yml", "--run-dir", "run")
    run("train", "-i", "logs/per-dqn/Acrobot-v1_1", "--hyperparams", "replay_buffer_kwargs:dict(beta=0.9)")
    for manager, model in started[1:]:
        assert (model.tau, manager.callbacks[0].max_episodes, model.replay_buffer.alpha) == (0.5, 99, 0.3)
    assert (started[1][1].batch_size, started[2][1].replay_buffer.beta) == (5, 0.9)
    assert "Did you mean 'tau'" in run("train", "-i", "run", "--hyperparams", "tua:1", status=1)


@pytest.mark.parametrize("where", [[], ["--run-dir", "second"]])
@pytest.mark.parametrize("first", [[], ["--run-dir", "first"], ["--save-replay-buffer"]])
def test_a_stock_algorithms_returns_follow_the_command(run, started, first, where):
    flags = ("--algo", "td3", "--env", "Pendulum-v1", "--hyperparams", "buffer_size:99", "n_steps:3", "gamma:0.9")
    run("train", "-n", 2, *QUICK, *first, *flags)
    run("train", "-i", started[0][0].save_path, *where, "--hyperparams", "gamma:0.5")
    run("train", "-i", started[1][0].save_path, "--hyperparams", "n_steps:5")
    returns = [(model.replay_buffer.n_steps, model.replay_buffer.gamma) for _, model in started]
    assert returns == [(3, 0.9), (3, 0.5), (5, 0.5)]


@pytest.mark.parametrize(("change", "returns"), [("gamma:0.5", (3, 0.5)), ("n_steps:1", (1, 0.9))])
def test_returns_that_a_release_gave_to_the_buffer_follow_the_command(run, started, change, returns):
    keywords = {"replay_buffer_class": SumTreeReplayBuffer, "replay_buffer_kwargs": {"n_steps": 3, "gamma": 0.9}}
    SAC("MlpPolicy", "Pendulum-v1", gamma=0.9, buffer_size=99, **keywords).learn(4, AtomicCheckpointCallback(9, "old"))
    run("train", "--algo", "sac", "--env", "Pendulum-v1", "-i", "old", "-n", 8, *QUICK, "--hyperparams", change)
    buffer = started[-1][1].replay_buffer
    assert (buffer.n_transitions, buffer.n_steps, buffer.gamma) == (8, *returns)


def test_a_released_run_keeps_its_settings(run, started):
    shutil.copytree(ROOT / "tests/data/version-1-3441b12/run", "run")
    run("train", "-i", "run")
    model = started[-1][1]
    assert (model.lr_schedule(0.5), model.batch_size, model.num_timesteps) == (0.001, 8, 120)


@pytest.mark.parametrize("where", [[], ["--run-dir", "run"]])
def test_a_scripts_model_keeps_its_own_settings(run, started, where):
    options = {"replay_buffer_class": PrioritizedReplayBuffer, "buffer_size": 99, "gamma": 0.5}
    SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-5, **options).save("mine.zip")
    run("train", "--algo", "sac", "--env", "Pendulum-v1", "-i", "mine.zip", "-n", 2, *QUICK, *where)
    model = started[-1][1]
    assert (model.lr_schedule(1), model.gamma, type(model.replay_buffer)) == (1e-5, 0.5, PrioritizedReplayBuffer)


@pytest.mark.parametrize(("flags", "more"), [((), 6), (("-n", 6), 6), (("-n", 4), 4), (("-n", 9), 3)])
def test_a_finished_run_goes_on_in_a_run_dir_with_its_stock_buffer(run, flags, more):
    run("train", "--algo", "td3", "--env", "Pendulum-v1", "-n", 6, *QUICK, "--save-replay-buffer")
    command = ("train", "-i", "logs/td3/Pendulum-v1_1", "--run-dir", "run", *flags)
    assert f"step 6 with 6 transitions, for {more} more" in run(*command)
    assert "is finished" in run(*command)
    assert f"for {14 - more} more" in run("train", "--run-dir", "run", "-n", 20)


def test_a_final_model_finds_its_checkpoint_without_the_envs_name(run):
    run("train", "--env", "Acrobot-v1", "-n", 8, "--save-freq", 99, *QUICK, "--hyperparams", "learning_starts:9")
    model = Path("logs/per-dqn/Acrobot-v1_1/Acrobot-v1.zip")
    assert "with 8 transitions" in run("train", "-i", model, "-n", 9)


def test_a_killed_run_without_checkpoints_goes_on_from_its_last_model(run, started):
    flags = ("--hyperparams", "n_envs:1", "n_steps:4", "batch_size:4", "n_epochs:1")
    run("train", "--algo", "ppo", "-n", 12, "--save-freq", 4, *QUICK, *flags)
    Path("logs/ppo/CartPole-v1_1/CartPole-v1.zip").unlink()
    run("train", "-i", "logs/ppo/CartPole-v1_1")
    assert started[-1][0].trained_agent.endswith("rl_model_12_steps.zip")


def test_a_lambda_among_the_settings_stops_neither_resuming_nor_playing(run, started):
    streams = "replay_buffer_kwargs:dict(streams=dict(all={}, kept=dict(size=99, keep=lambda episode: 1)))"
    run("train", "-n", 4, *QUICK, "--hyperparams", "train_freq:4", streams)
    run("train", "-i", FIRST, "-n", 80)
    assert started[-1][1].replay_buffer.stats()["stored/kept"] > 0
    assert "Episode Reward" in run("enjoy", "--no-render", "-n", 500)


def test_brackets_in_a_folders_name_are_no_pattern(run):
    flags = ("--algo", "a2c", "-f", "logs[1]")
    for steps in (5, 10):
        run("train", *flags, "-tb", "tb[1]", "-n", steps, "--save-freq", 5, *QUICK, "--hyperparams", "n_envs:1")
    assert [runs.data_of(path)["num_timesteps"] for path in sorted(Path("logs[1]").glob("*/*/Cart*.zip"))] == [5, 10]
    assert sorted(path.name for path in Path("tb[1]/CartPole-v1").iterdir()) == ["A2C_1", "A2C_2"]
    output = run("enjoy", *flags, "--no-render", "-n", 1, "--load-last-checkpoint")
    assert str(Path("CartPole-v1_2/rl_model_10_steps.zip")) in output


def test_runs_that_start_together_get_a_folder_each(run, monkeypatch):
    read = Manager.read_hyperparameters
    monkeypatch.setattr(Manager, "read_hyperparameters", lambda self: FIRST.mkdir(parents=True) or read(self))
    run("train", "-n", 4, *QUICK)
    assert not list(FIRST.iterdir())
    assert FIRST.with_name("CartPole-v1_2").joinpath("CartPole-v1.zip").exists()


@pytest.fixture
def terminations():
    """The handler that the command finds, in place of the one that would end this process."""
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(sorted(Path().glob("logs/*/*/CartPole-v1.zip"))))
    yield seen
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.skipif(WINDOWS, reason="there, a process that is terminated gets no signal")
@pytest.mark.parametrize("flags", ["", "--save-freq 999", "--algo dqn --save-replay-buffer", "--algo ppo"])
def test_sigterm_saves_the_model_and_then_takes_effect(run, monkeypatch, terminations, flags):
    update, save = BaseAlgorithm._update_info_buffer, history.save_model

    def terminated(model, *args):
        if model.num_timesteps == 16:
            signal.raise_signal(signal.SIGTERM)
        update(model, *args)

    monkeypatch.setattr(BaseAlgorithm, "_update_info_buffer", terminated)
    monkeypatch.setattr(history, "save_model", lambda *args: signal.raise_signal(signal.SIGTERM) or save(*args))
    run("train", *flags.split(), *QUICK, status=130)
    ((model,),) = terminations
    assert runs.data_of(model)["num_timesteps"] == 16
    assert any(model.parent.rglob("replay_buffer.*")) == ("--save" in flags)


def test_sigterm_during_the_last_save_waits_for_it(run, monkeypatch, terminations):
    save = history.save_model
    monkeypatch.setattr(history, "save_model", lambda *args: signal.raise_signal(signal.SIGTERM) or save(*args))
    run("train", "-n", 4, *QUICK)
    assert np.isfinite(PrioritizedDQN.load(terminations[0][0]).policy.parameters_to_vector()).all()
