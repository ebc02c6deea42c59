import json
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, ROOT, add, atari, make, play, posix_only, python, succeeds
from PIL import Image
from stable_baselines3 import SAC
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_per import DQfD, PrioritizedDQN, PrioritizedReplayBuffer, SumTreeReplayBuffer, __version__
from sb3_per._cli.main import main

QUICK = ["--eval-freq", "-1", "--seed", "0", "--verbose", "0", "--device", "cpu"]
SMALL = ["learning_starts:50", "train_freq:4", "gradient_steps:1", "batch_size:8"]
COMMAND = "import sys; from sb3_per._cli.main import main; sys.exit(main())"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            returned = main([*map(str, arguments)])
        except SystemExit as stop:
            returned = stop.code
        output = capsys.readouterr()
        assert returned == status, output.err
        return output.err if status else output.out

    return run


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


@posix_only
def test_a_preempted_run_resumes(run, tmp_path):
    flags = (*QUICK, "--save-freq", 100, "--hyperparams", *SMALL)
    process, folder = python(COMMAND, "train", *flags), tmp_path / "logs" / "per-dqn" / "CartPole-v1_1"
    while process.poll() is None and not any(folder.glob("rl_model*")):
        time.sleep(0.05)
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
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


def test_prioritized_sac_from_yaml_alone(run, tmp_path):
    flags = ("--algo", "sac", "--env", "Pendulum-v1")
    run(
        "train", *flags, "--conf-file", ROOT / "examples" / "prioritized_sac.yml", "-n", 120, "--save-freq", 999, *QUICK
    )
    folder = tmp_path / "logs" / "sac" / "Pendulum-v1_1"
    assert SAC.load(folder / "Pendulum-v1.zip").replay_buffer_class is PrioritizedReplayBuffer
    assert newest_buffer(folder).stats()["priority_max"] > 1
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
    assert "    n_steps: " in output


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


@posix_only
def test_a_reader_that_leaves_is_no_error(run, monkeypatch):
    make().save("buffer.sb3per")
    for command in (["list"], ["inspect", "buffer.sb3per"]):
        reading_end, writing_end = os.pipe()
        os.close(reading_end)
        with open(writing_end, "w", buffering=1) as pipe, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", pipe)
            assert main(command) == 0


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
