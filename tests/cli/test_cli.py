import gc
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import matplotlib
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, ROOT, WINDOWS, add, atari, make, play, python, succeeds
from PIL import Image
from stable_baselines3 import SAC
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per import DQfD, PrioritizedDQN, PrioritizedReplayBuffer, Rainbow, SumTreeReplayBuffer, __version__
from sb3_per._cli.main import main

QUICK = ["--eval-freq", "-1", "--seed", "0", "--verbose", "0", "--device", "cpu"]
SMALL = ["learning_starts:50", "train_freq:4", "gradient_steps:1", "batch_size:8"]
COMMAND = "import sys; from sb3_per._cli.main import main; sys.exit(main())"


def newest_buffer(folder):
    return SumTreeReplayBuffer.load(max(folder.glob("checkpoints/*")) / "replay_buffer.sb3per")


@pytest.mark.parametrize(
    ("flags", "shown"), [("--help", "inspect"), ("--version", __version__), ("train -h", "--save-freq")]
)
def test_help_loads_nothing_heavy(flags, shown):
    program = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {COMMAND}"
    output = succeeds(python(program, *flags.split()))
    assert shown in output
    assert not {"numpy", "torch", "gymnasium"} & set(output.split())


@pytest.mark.parametrize("start", ["", "CartPole-v1.zip", "rl_model_400_steps.zip"])
def test_train_resume_and_enjoy(run, tmp_path, start):
    flags = (*QUICK, "--save-freq", 200, "--hyperparams", *SMALL, "replay_buffer_kwargs:dict(compress=True)")
    run("train", "-n", 400, *flags)
    first, second = (tmp_path / "logs" / "per-dqn" / f"CartPole-v1_{number}" for number in (1, 2))
    assert "Resuming at step 400 with 400 transitions" in run("train", "-n", 800, "-i", first / start, *flags)
    model = PrioritizedDQN.load(second / "CartPole-v1.zip")
    assert (model.num_timesteps, newest_buffer(second).n_transitions, newest_buffer(second).n_steps) == (800, 800, 3)
    assert SumTreeReplayBuffer.load(min(second.glob("checkpoints/*")) / "replay_buffer.sb3per").beta == pytest.approx(
        0.85
    )
    assert "Mean reward" in run("enjoy", "--no-render", "-n", 600, "--load-checkpoint", 600)


def test_a_preempted_run_resumes(run, tmp_path):
    flags = (*QUICK, "--save-freq", 100, "--hyperparams", *SMALL)
    process, folder = python(COMMAND, "train", *flags), tmp_path / "logs" / "per-dqn" / "CartPole-v1_1"
    while process.poll() is None and not any(folder.glob("rl_model*")):
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == (1 if WINDOWS else -signal.SIGTERM)  # on Windows, it gets no time to save
    steps = newest_buffer(folder).n_transitions
    assert f"step {steps} with {steps} transitions, for 40 more" in run("train", "-i", folder, "-n", steps + 40, *flags)


def test_atari(run, tmp_path):
    run(
        "train",
        "--env",
        "PongNoFrameskip-v4",
        "-n",
        200,
        "--save-freq",
        999,
        *QUICK,
        "--hyperparams",
        "learning_starts:190",
    )
    assert newest_buffer(tmp_path / "logs" / "per-dqn" / "PongNoFrameskip-v4_1").nbytes < 200 * 1500


@pytest.fixture
def manuals_yaml(tmp_path):
    sample = (ROOT / "docs" / "command-line.md").read_text("utf-8").partition("```yaml")[2].partition("```")[0]
    (path := tmp_path / "sac.yml").write_text(sample)
    return path


@pytest.mark.parametrize("where", [[], ["--run-dir", "logs/sac/Pendulum-v1_1"]])
def test_prioritized_sac_from_yaml_alone(run, tmp_path, manuals_yaml, where):
    flags = ("--algo", "sac", "--env", "Pendulum-v1")
    run("train", *flags, *where, "--conf-file", manuals_yaml, "-n", 120, "--save-freq", 999, *QUICK)
    folder = tmp_path / "logs" / "sac" / "Pendulum-v1_1"
    assert "callback" not in manuals_yaml.read_text()
    assert SAC.load(folder / "Pendulum-v1.zip").replay_buffer_class is PrioritizedReplayBuffer
    priorities = newest_buffer(folder).get_priorities(range(100))
    assert len(set(priorities)) > 50
    run("train", *(where or ["-i", folder]), "-n", 130)
    assert (newest_buffer(max(folder.parent.iterdir())).get_priorities(range(100)) != priorities).sum() > 50
    assert "Episode Reward" in run("enjoy", *flags, "--no-render", "-n", 200)


@pytest.mark.parametrize("name", ["multi-step", "MultiStepReplayBuffer", "sb3_per.MultiStepReplayBuffer"])
def test_a_users_own_settings(run, tmp_path, name):
    (tmp_path / "mine.yml").write_text(
        f"default: {{n_timesteps: 2e1, learning_rate: 1e-3, policy: MlpPolicy, replay_buffer_class: {name}}}"
    )
    run("train", "--conf-file", "mine.yml", "--save-freq", 99, *QUICK)
    assert type(newest_buffer(tmp_path / "logs" / "per-dqn" / "CartPole-v1_1")).__name__ == "MultiStepReplayBuffer"


def test_dqfd_from_a_prepared_model(run, tmp_path):
    model = DQfD("MlpPolicy", "CartPole-v1")
    model.replay_buffer.add_rollout(*np.zeros((2, 5, 4)), *np.zeros((4, 5)), stream="demonstrations")
    model.pretrain(2).save(tmp_path / "prepared.zip")
    model.save_replay_buffer(tmp_path / "replay_buffer.pkl")
    run("train", "--algo", "dqfd", "-i", "prepared.zip", "-n", 20, "--save-freq", 99, *QUICK)
    assert newest_buffer(tmp_path / "logs" / "dqfd" / "CartPole-v1_1").stats()["stored/demonstrations"] == 5


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_optimize(run):
    output = run("train", "--optimize", "--n-trials", 2, "-n", 100, "--sampler", "random", "--no-optim-plots", *QUICK)
    assert "Number of finished trials:  2" in output
    assert all(f"    {name}: " in output for name in ("n_steps", "alpha", "prioritization"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_search_keeps_the_other_keywords_and_its_trials_can_be_trained(run, tmp_path, monkeypatch):
    built, learn = [], PrioritizedDQN.learn
    monkeypatch.setattr(
        PrioritizedDQN, "learn", lambda self, *args, **more: built.append(self) or learn(self, *args, **more)
    )
    flags = ("-n", 20, "--storage", "study.log", "--study-name", "s", *QUICK, "--conf-file", "mine.yml")
    (tmp_path / "mine.yml").write_text(
        "default: {n_timesteps: 9, policy: MlpPolicy, policy_kwargs: dict(dueling=True), "
        "replay_buffer_kwargs: {alpha: 0.5, compress: true}}"
    )
    run("train", "--optimize", "--n-trials", 4, "--sampler", "random", "--no-optim-plots", *flags)
    run("train", "--trial-id", 0, *flags)
    assert all(model.policy_kwargs["dueling"] and model.replay_buffer_kwargs["compress"] for model in built)
    assert len({model.replay_buffer.alpha for model in built}) == 4
    assert any("beta" in model.replay_buffer_kwargs for model in built)
    assert (built[-1].replay_buffer_kwargs, built[-1].policy_kwargs) == (
        built[0].replay_buffer_kwargs,
        built[0].policy_kwargs,
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("conf.YML", "CartPole-v1: {%s, learning_rate: 0.0005}", None),
        ("a.yml", "CartPole-v1: {%s, learning_rate: '0.0005', batch_size: '8'}", None),
        ("a.yaml", "\ufeffCartPole-v1: {%s, learning_rate: 5e-4}\r\n", None),
        ("a.yml", "CartPole-v1:\n  <<: {%s}\n  learning_rate: 0,0005", "in a.yml, learning_rate is '0,0005'"),
        ("a.yml", "CartPole-v1:\n  <<: {%s}\n  buffer_size: 10,000", "in a.yml, buffer_size is '10,000'"),
        ("a.yml", "CartPole-v1: {%s, learning_rate: linear}", "in a.yml, learning_rate is 'linear'"),
        (
            "a.yml",
            "cartpole-v1: {}\ndefault: {%s}",
            "a.yml has no settings for CartPole-v1 under the key 'cartpole-v1'",
        ),
        ("a.yml", "CartPole-v1:\ndefault: {%s}", "indent"),
    ],
)
def test_settings_as_users_type_them(run, tmp_path, name, text, message):
    (tmp_path / name).write_text(text % "n_timesteps: 4, policy: MlpPolicy", "utf-8")
    if message is None:
        run("train", "--conf-file", name, *QUICK)
        assert PrioritizedDQN.load("logs/per-dqn/CartPole-v1_1/CartPole-v1.zip").lr_schedule(1) == 0.0005
    else:
        assert message in run("train", "--conf-file", name, *QUICK, status=1)


@pytest.mark.filterwarnings("default:Using an older checkpoint")
def test_a_copy_of_an_early_model_resumes_from_that_model(run, tmp_path):
    flags, first = (*QUICK, "--save-freq", 20, "--hyperparams", *SMALL), tmp_path / "logs/per-dqn/CartPole-v1_1"
    run("train", "-n", 80, *flags)
    shutil.copy(first / "rl_model_20_steps.zip", first / "good.zip")
    assert "Resuming at step 20 with 0 transitions" in run("train", "-i", first / "good.zip", "-n", 24, *flags)
    shutil.copy(first / "rl_model_60_steps.zip", first / "good.zip")
    assert "Resuming at step 60 with 60 transitions" in run("train", "-i", first / "good.zip", "-n", 64, *flags)
    (max(first.glob("checkpoints/*")) / "algorithm.pkl").unlink()
    output = run("train", "-i", first, "-n", 64, *flags)
    assert "Resuming at step 60 with 60" in output
    assert "sb3-per: warning: Using an older checkpoint" in output


@pytest.mark.filterwarnings("ignore:.*will hardly be updated")  # the search draws any interval
def test_ctrl_c_saves_the_model_and_exits_with_130(run, tmp_path, monkeypatch):
    monkeypatch.setattr(PrioritizedDQN, "train", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    run("train", *QUICK, "--hyperparams", *SMALL, status=130)
    assert PrioritizedDQN.load(tmp_path / "logs/per-dqn/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 52
    run("train", "--optimize", "--n-trials", 2, "--sampler", "random", *QUICK, "--hyperparams", *SMALL, status=130)


@pytest.mark.slow
def test_ctrl_c_exits_with_130_though_it_has_ended_the_workers(run, monkeypatch):
    def interrupt(model, **_):
        for process in model.env.processes:
            process.kill()
            process.join()
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(PrioritizedDQN, "train", interrupt)
    run("train", "--run-dir", "run", "--vec-env", "subproc", *QUICK, "--hyperparams", *SMALL, status=130)
    assert newest_buffer(Path("run")).n_transitions == 52


def test_enjoy_builds_no_training_buffer(run, tmp_path):
    run("train", "-n", 4, *QUICK, "--hyperparams", "buffer_size:10**6", "replay_buffer_kwargs:dict(directory='work')")
    gc.collect()  # Windows deletes no folder that a buffer still uses
    shutil.rmtree(tmp_path / "work")
    assert "Episode Reward" in run("enjoy", "--no-render", "-n", 500)
    assert not (tmp_path / "work").exists()


def test_n_steps_reaches_the_buffer_without_a_word(run, tmp_path, manuals_yaml):
    flags = ("--algo", "sac", "--env", "Pendulum-v1", "--conf-file", manuals_yaml)
    run("train", *flags, "-n", 4, "--save-freq", 99, *QUICK, "--hyperparams", "n_steps:20")
    assert newest_buffer(tmp_path / "logs" / "sac" / "Pendulum-v1_1").n_steps == 20


def test_inspect_plots_names_as_text(run):
    buffer = make(streams=["$a_b_c$", "_b"])
    add(buffer, 0, stream="_b")
    buffer.save("$x_y_z$")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        run("inspect", "$x_y_z$", "--plot", "out.svg")
    assert all(f">{text}" in Path("out.svg").read_text("utf-8") for text in ("$a_b_c$", "_b", "$x_y_z$"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "invalid choice"),
        ("train --algo per-dqm", "invalid choice"),
        ("train --env CartPol-v1", "CartPole-v1"),
        ("train --env Pendulum-v1", "Discrete"),
        ("train --conf-file missing.yml", "missing.yml"),
        ("train --conf-file broken.yml", "not valid YAML"),
        ("train --hyperparams replay_buffer_kwargs:dict(alhpa=1)", "Did you mean 'alpha'"),
        ("train --hyperparams replay_buffer_class:'prioritised'", "Did you mean 'prioritized'"),
        ("train --hyperparams policy:'MlpPolicy.'", "policy is MlpPolicy."),
        ("train --preset dre", "invalid choice"),
        ("train --preset der", "for Atari games"),
        ("train --preset der --algo dqn", "its own settings"),
        ("train -i .", "no checkpoint"),
        ("enjoy", "not found"),
        ("inspect missing", "missing"),
        ("inspect broken.yml", "not a replay buffer"),
        ("inspect stock.pkl", "add_from"),
    ],
)
def test_a_mistake_gets_one_line(run, tmp_path, arguments, message):
    (tmp_path / "broken.yml").write_text("a: [")
    (tmp_path / "stock.pkl").write_bytes(pickle.dumps(ReplayBuffer(9, LINE, spaces.Discrete(2))))
    (line,) = run(*arguments.split(), status=2 if message == "invalid choice" else 1).splitlines()
    assert line.startswith("sb3-per: error: ")
    assert message in line


def test_a_missing_extra_names_the_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "rl_zoo3", None)
    assert 'pip install ".[zoo]"' in run("train", status=1)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("pickled", [False, True])
def test_inspect(run, tmp_path, pickled):
    buffer = make(cls=PrioritizedReplayBuffer, streams={"a": {}, "empty": {"size": 3}})
    for t in range(6):
        add(buffer, t, reward=t, done=t == 1, timeout=t == 3)
    buffer.attribute = MakesAFolder()
    (tmp_path / "saved").write_bytes(pickle.dumps(buffer)) if pickled else buffer.save("saved")
    report = json.loads(run("inspect", "saved", "--json", "--plot", "out.png"))
    assert (report["class"], report["transitions"], report["episodes"]) == ("PrioritizedReplayBuffer", 6, 3)
    assert report["streams"][0]["rewards"] == {"min": 0, "mean": 2.5, "max": 5}
    assert "6 transitions in 3 episodes" in run("inspect", "saved")
    assert sorted(os.listdir(tmp_path)) == ["out.png", "saved"]


def test_a_reader_that_leaves_is_no_error(run, monkeypatch):
    make().save("buffer.sb3per")
    for command in (["list"], ["inspect", "buffer.sb3per"]):
        reading_end, writing_end = os.pipe()
        os.close(reading_end)
        with open(writing_end, "w", buffering=1) as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            assert main(command) == 0


def test_a_name_that_the_output_cannot_encode_stops_nothing(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", log := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        for steps in (8, 12):
            run("train", "--run-dir", "\u8a66", "-n", steps, *QUICK, "--hyperparams", *SMALL)
    assert rb"Saving to \u8a66" in log.buffer.getvalue()
    assert "12 transitions" in run("inspect", "\u8a66")


def test_inspect_draws_frames(run):
    env = atari()
    buffer = make(space=env.observation_space, frame_stack=4)
    play(env, [buffer], 30)
    buffer.update_priorities(np.arange(30), np.arange(30.0))
    buffer.save("saved")
    run("inspect", "saved", "--plot", "out.png")
    assert np.asarray(Image.open("out.png").convert("L"))[450:].mean() < 200  # mostly Pong's dark field


PLUGIN = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "third-party"
version = "1"
entry-points."sb3_per.buffers" = { long = "third_party:Long", broken = "no_such_module:Buffer" }
entry-points."sb3_per.algorithms" = { mine = "third_party:Mine", wrong = "third_party:Long" }
"""


@pytest.mark.filterwarnings("default:the algorithm 'wrong'")
def test_a_really_installed_plugin(run, tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    (source / "pyproject.toml").write_text(PLUGIN)
    (source / "third_party.py").write_text(
        "import sb3_per\nclass Long(sb3_per.PrioritizedReplayBuffer): pass\nclass Mine(sb3_per.PrioritizedDQN): pass"
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-build-isolation", "--target", "site", source], check=True
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    listed = dict(line.split(maxsplit=1) for line in run("list").splitlines() if line.startswith(" "))
    assert (listed["long"], listed["per-dqn"]) == ("third_party:Long", "sb3_per:PrioritizedDQN")
    assert "no_such_module" in listed["broken"]
    assert "not a subclass" in listed["wrong"]
    run("train", "--algo", "mine", "-n", 20, "--save-freq", 999, *QUICK, "--hyperparams", "replay_buffer_class:'long'")
    assert type(newest_buffer(tmp_path / "logs" / "mine" / "CartPole-v1_1")).__name__ == "Long"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_hindsight_from_yaml(run, tmp_path):
    (tmp_path / "her.yml").write_text(
        "default: {n_timesteps: 60, policy: MultiInputPolicy, learning_starts: 50, normalize: true, batch_size: 8, "
        "replay_buffer_class: hindsight, replay_buffer_kwargs: {goal_selection_strategy: final}}"
    )
    flags = ("--algo", "sac", "--env", "FetchReach-v4", "--conf-file", "her.yml", *QUICK)
    flags += ("--gym-packages", "gymnasium_robotics")
    run("train", "--run-dir", "run", *flags)
    assert "Resuming at step 60" in run("train", "--run-dir", "run", "-n", 70)
    assert "goal_selection_strategy=final" in run("inspect", "run")
    assert "Success rate" in run("enjoy", "--run-dir", "run", "--no-render", "-n", 50)
    assert "    n_sampled_goal: " in run("train", "--optimize", "--n-trials", 1, "-n", 20, "--no-optim-plots", *flags)


@pytest.mark.parametrize(("preset", "env"), [("der", "MsPacmanNoFrameskip-v4"), ("drq", "ALE/MsPacman-v5")])
def test_presets_follow_the_protocol_and_resume(run, preset, env, monkeypatch):
    evaluated = []

    def evaluate(model, env, **_):
        evaluated.append((model.exploration_rate, env.env_is_wrapped(EpisodicLifeEnv), env.get_attr("ale")[0]))
        return [0.0], [1]

    monkeypatch.setattr("stable_baselines3.common.callbacks.evaluate_policy", evaluate)
    flags = (
        "--preset",
        preset,
        "--env",
        env,
        "--run-dir",
        "run",
        "--eval-freq",
        64,
        "--hyperparams",
        "learning_starts:60",
    )
    run("train", "-n", 62, *flags)
    assert "Resuming at step 62" in run("train", "-n", 64, *flags)
    ((epsilon, ends_at_lost_life, ale),) = evaluated
    assert (epsilon, ends_at_lost_life, ale.getFloat("repeat_action_probability")) == (0.001, [False], 0)
    assert ale.getInt("max_num_frames_per_episode") == 4 * 27_000
    model = Rainbow.load(f"run/{env.replace('/', '-')}.zip")
    found = model._n_updates, model.n_steps, model.noisy, model.augment_images, model.q_net.features_dim
    assert found == {"der": (4, 20, True, False, 576), "drq": (4, 10, False, True, 512)}[preset]
    run("enjoy", "--run-dir", "run", "--no-render", "-n", 5)


@pytest.mark.parametrize("env", ["CartPole-v1", "Acrobot-v1", "PongNoFrameskip-v4"])
def test_rainbows_settings(run, env):
    run("train", "--algo", "rainbow", "--env", env, "-n", 12, *QUICK, "--hyperparams", "learning_starts:8")
    assert Rainbow.load(f"logs/rainbow/{env}_1/{env}.zip")._n_updates == 1


def test_export_a_runs_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    run("train", "--run-dir", "run", "-n", 60, *QUICK, "--hyperparams", *SMALL)
    assert "Wrote 60 steps in" in run("export", "run", "cartpole/run-v0", "--env", "CartPole-v1")
    assert minari.load_dataset("cartpole/run-v0").recover_environment().spec.id == "CartPole-v1"
    assert "exists" in run("export", "run", "cartpole/run-v0", status=1)


def test_inspect_one_episode(run):
    buffer = make(space=(env := atari()).observation_space, frame_stack=4)
    play(env, [buffer], 30)
    buffer.dones[9] = True
    buffer.update_priorities(np.arange(30), np.arange(30.0))
    buffer.save("saved")
    report = json.loads(run("inspect", "saved", "--episode", -1, "--json", "--plot", "out.png"))
    assert (report["episode"], report["end"], report["priorities"]) == (1, "still open", pytest.approx(range(10, 30)))
    with Image.open("out.gif") as gif:
        assert (gif.size, gif.n_frames > 10, Path("out.png").exists()) == ((252, 252), True, True)
    assert "10 steps, return 0, terminated" in run("inspect", "saved", "--episode", 0)
    assert "there are 2" in run("inspect", "saved", "--episode", 2, status=1)
