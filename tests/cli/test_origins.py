"""Weights keep their meaning when a run is resumed or played."""

import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from sb3_per import PrioritizedDQN, Rainbow
from sb3_per._cli.zoo.manager import Manager

QUICK = ["--eval-freq", -1, "--seed", 0, "--verbose", 0, "--device", "cpu"]
NORMALIZED = ["--hyperparams", "normalize:True", "train_freq:4"]
FIRST = Path("logs/per-dqn/CartPole-v1_1")
RELEASED = ROOT / "tests/data/version-1-3441b12/run"


@pytest.fixture
def started(monkeypatch):
    """The model of each run, and how many observations its statistics had seen when it began."""
    seen, learn = [], Manager.learn

    def spy(self, model):
        normalizer = model.get_vec_normalize_env()
        seen.append((model, normalizer and round(normalizer.obs_rms.count)))
        learn(self, model)

    monkeypatch.setattr(Manager, "learn", spy)
    return seen


@pytest.fixture
def enjoy(run, monkeypatch):
    """Gives the step of the model that played, and how many observations its statistics had seen."""
    seen, stock_load, reset = {}, BaseAlgorithm.load.__func__, VecNormalize.reset

    def load(*args, **kwargs):
        seen["model"] = stock_load(*args, **kwargs)
        return seen["model"]

    def enjoy(*flags):
        with monkeypatch.context() as patch:
            patch.setattr(BaseAlgorithm, "load", classmethod(load))
            patch.setattr(VecNormalize, "reset", lambda self: seen.update(count=self.obs_rms.count) or reset(self))
            run("enjoy", "--no-render", "-n", 2, *flags)
        return seen.pop("model").num_timesteps, round(seen.pop("count"))

    return enjoy


@pytest.mark.filterwarnings("ignore:Training resumes")
@pytest.mark.parametrize(
    ("source", "step"),
    [("", 60), ("checkpoints/*", 60), ("Acrobot-v1.zip", 60), ("rl_model_20_steps.zip", 20), ("best_model.zip", 32)],
)
def test_a_resume_brings_back_the_env_and_the_statistics_of_its_step(run, started, source, step):
    wrapper = "env_wrapper:{'gymnasium.wrappers.FrameStackObservation':dict(stack_size=2)}"
    flags = ("--env", "Acrobot-v1", "--env-kwargs", "render_mode:'rgb_array'", *QUICK, "--eval-freq", 32)
    run("train", "-n", 60, "--save-freq", 20, *flags, "--eval-episodes", 1, *NORMALIZED, wrapper)
    path = max(Path("logs/per-dqn").glob(f"Acrobot-v1_1/{source}".rstrip("/")))
    run("train", "-i", shutil.move(path, "moved.zip") if path.is_file() else path, "-n", 64, *QUICK)
    model, count = started[-1]
    assert (count, model.observation_space.shape, model.env.render_mode) == (step + 1, (2, 6), "rgb_array")


@pytest.mark.filterwarnings("default:.*was trained with")
def test_a_stock_algorithm_keeps_its_wrappers_and_its_own_normalize(run, started, enjoy):
    flags = ("--algo", "ppo", "--env", "Pendulum-v1")
    settings = ("n_envs:1", "n_steps:8", "batch_size:8", "n_epochs:1")
    own = ("normalize:dict(norm_reward=False)", "env_wrapper:'rl_zoo3.wrappers.ActionSmoothingWrapper'")
    run(
        "train",
        *flags,
        "-n",
        24,
        "--save-freq",
        8,
        *QUICK,
        "--env-kwargs",
        "g:2.0",
        "--hyperparams",
        *settings,
        *own,
        "frame_stack:2",
    )
    assert enjoy(*flags, "--load-checkpoint", 8) == (8, 9)
    again = ("train", "-i", "logs/ppo/Pendulum-v1_1/rl_model_16_steps.zip", "-n", 8, *QUICK, "--hyperparams", *settings)
    run(*again)
    model, count = started[-1]
    assert (count, model.get_vec_normalize_env().norm_reward, model.env.get_attr("g")) == (17, False, [2.0])
    assert "ActionSmoothingWrapper" in str(model.env.envs[0])
    assert "was trained with env_kwargs" in run(*again, "--env-kwargs", "g:3.0")
    assert started[-1][0].env.get_attr("g") == [3.0]


@pytest.mark.parametrize(("first", "then"), [("True", "False"), ("False", "True"), ("True", "dict(norm_obs=False)")])
def test_another_normalize_is_refused(run, first, then):
    run("train", "-n", 4, "--save-freq", 9, *QUICK, *NORMALIZED, f"normalize:{first}")
    for source in (FIRST, FIRST / "CartPole-v1.zip"):
        assert "normalize" in run("train", "-i", source, *QUICK, *NORMALIZED, f"normalize:{then}", "-n", 8, status=1)
    assert list(FIRST.parent.iterdir()) == [FIRST]


def test_default_settings_do_not_move_the_atoms(run, started):
    run("train", "--algo", "rainbow", "-n", 4, *QUICK, "--hyperparams", "v_max:10", "gamma:0.9")
    again = ("train", "-i", "logs/rainbow/CartPole-v1_1/CartPole-v1.zip", "-n", 8, *QUICK)
    run(*again)
    model = started[-1][0]
    assert (type(model), model.v_max, model.q_net.support.max(), model.gamma) == (Rainbow, 10, 10, 0.9)
    assert "v_max 10" in run(*again, "--hyperparams", "v_max:50", status=1)


def test_a_released_run_brings_its_statistics(run, started, enjoy):
    shutil.copytree(RELEASED, "run")
    count = round(pickle.loads(next(Path("run").glob("checkpoints/*/vecnormalize.pkl")).read_bytes()).obs_rms.count)
    assert enjoy("--run-dir", "run") == (70, count)
    run("train", "-i", "run", "-n", 74, *QUICK, "--hyperparams", "buffer_size:200", "train_freq:4")
    assert started[-1][1] == count


@pytest.mark.parametrize("where", [[], ["--run-dir", "run"]])
def test_enjoy_uses_the_statistics_of_the_models_step(run, enjoy, where):
    run("train", *where, "-n", 60, "--save-freq", 20, *QUICK, "--eval-freq", 32, *NORMALIZED)
    choices = {"": 60, "--load-best": 32, "--load-checkpoint 20": 20, "--load-last-checkpoint": 60}
    for flags, step in choices.items():
        assert enjoy(*where, *flags.split()) == (step, step + 1)


def test_enjoy_plays_the_newest_checkpoint_of_an_interrupted_run(run, enjoy, monkeypatch):
    run("train", "--run-dir", "run", "-n", 20, *QUICK, *NORMALIZED)
    monkeypatch.setattr(Manager, "save_trained_model", lambda *_: 1 / 0)
    run("train", "--run-dir", "run", "-n", 40, status=1)
    assert enjoy("--run-dir", "run") == (40, 42)
    Path("run/CartPole-v1.zip").unlink()
    for flags in ([], ["--load-last-checkpoint"], ["--load-checkpoint", 40]):
        assert enjoy("--run-dir", "run", *flags) == (40, 42)


def test_a_script_can_load_train_and_save_the_commands_model(run):
    run("train", "-n", 4, *QUICK, *NORMALIZED)
    model = PrioritizedDQN.load(FIRST / "CartPole-v1.zip", gym.make("CartPole-v1"))
    model.learn(4, reset_num_timesteps=False).save("mine.zip")
    run("train", "-i", "mine.zip", "-n", 12, *QUICK, *NORMALIZED)
    continued = PrioritizedDQN.load(FIRST.with_name("CartPole-v1_2") / "CartPole-v1.zip", gym.make("CartPole-v1"))
    assert continued.get_vec_normalize_env().ret_rms.count == pytest.approx(12, abs=0.01)
