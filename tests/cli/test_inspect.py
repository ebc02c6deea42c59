import json
import runpy
import sys
from pathlib import Path

import matplotlib
import minari
import numpy as np
import pytest
from gymnasium import spaces
from helpers import LINE, ROOT, add, make
from matplotlib.figure import Figure
from PIL import Image

from sb3_per import HindsightReplayBuffer


def strictly(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"JSON has no {word}"))


def test_numbers_that_are_not_finite_leave_the_json_valid(run):
    space = spaces.Dict(achieved_goal=LINE, desired_goal=LINE)
    buffer, obs = HindsightReplayBuffer(9, space, spaces.Box(-1, 1, (3,)), n_sampled_goal=np.inf), space.sample()
    buffer.add(obs, obs, [np.nan, -np.inf, 0.5], 0, False)
    buffer.save("saved")
    assert strictly(run("inspect", "saved", "--json"))["options"]["n_sampled_goal"] == "Infinity"
    assert strictly(run("inspect", "saved", "--json", "--episode", 0))["actions"] == [["NaN", "-Infinity", 0.5]]


@pytest.mark.parametrize(
    ("count", "shape", "frames", "size"), [(5000, (5, 200), 300, (200, 5)), (2, (30, 900), 3, (300, 10))]
)
def test_a_gif_is_bounded_and_runs_from_the_first_observation_to_the_last(run, count, shape, frames, size):
    buffer, never = make(count, space=spaces.Box(0, 255, shape, np.uint8)), np.zeros(count)
    obs = np.broadcast_to((np.arange(count + 1) % 251).astype(np.uint8)[:, None, None], (count + 1, *shape))
    buffer.add_rollout(obs[:-1], obs[1:], never, never, never, never)
    buffer.save("saved")
    run("inspect", "saved", "--episode", 0, "--plot", "out.png")
    with Image.open("out.gif") as gif:
        assert (gif.n_frames, gif.size, gif.convert("L").getpixel((0, 0))) == (frames, size, 0)
        gif.seek(frames - 1)
        assert gif.convert("L").getpixel((0, 0)) == count % 251


TRAIN = "train --env MountainCar-v0 -n 32 --eval-freq -1 --seed 0 --verbose 0 --device cpu".split()  # noqa: SIM905


@pytest.fixture
def export(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def export(source):
        output = run("export", source, name := f"run-v{len(minari.list_local_datasets())}")
        return output, minari.load_dataset(name)

    return export


@pytest.mark.filterwarnings("default::UserWarning")
def test_export_records_the_env_of_a_run(run, export):
    run(*TRAIN, "--run-dir", "run", "--env-kwargs", "goal_velocity:0.5", "max_episode_steps:7")
    wrapper = "env_wrapper:[{'gymnasium.wrappers.FrameStackObservation':dict(stack_size=2)}]"
    run(*TRAIN, "--save-replay-buffer", "--hyperparams", wrapper)
    for source in ("run", max(Path("run/checkpoints").glob("checkpoint-*"))):
        output, dataset = export(source)
        env = dataset.recover_environment()
        assert (env.unwrapped.goal_velocity, env.spec.max_episode_steps, "warning" in output) == (0.5, 7, False)
    output, dataset = export("logs/per-dqn/MountainCar-v0_1/replay_buffer.pkl")
    assert "without gymnasium.wrappers.FrameStackObservation" in output
    assert dataset.recover_environment().spec.id == "MountainCar-v0"


@pytest.mark.filterwarnings("default::UserWarning")
def test_export_runs_no_code_that_a_runs_notes_name(run, export, tmp_path, monkeypatch):
    run(*TRAIN, "--run-dir", "run")
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_envs.py").touch()
    Path("run/MountainCar-v0/args.yml").write_text("env: my_envs:Mine-v0\nx: !!python/object/apply:os.mkdir [made]")
    output, dataset = export("run")
    assert "pass --env" in output
    assert (dataset.total_steps, "my_envs" in sys.modules, Path("made").exists()) == (32, False, False)


def test_a_run_without_a_buffer_says_how_to_save_one(run):
    run(*TRAIN)
    for command in (["inspect"], ["inspect", "--episode", 0], ["export", "a-v0"]):
        assert "--save-replay-buffer" in run(command[0], "logs/per-dqn/MountainCar-v0_1", *command[1:], status=1)
    run(*TRAIN, "--save-replay-buffer")
    assert "32 transitions" in run("inspect", "logs/per-dqn/MountainCar-v0_2")


def test_names_are_shown_as_text(run):
    name = "a\nb\x1b[2J\u202e"
    buffer = make(streams=[name, "c"])
    add(buffer, 0, stream=name)
    buffer.save("saved")
    for flags in ([], ["--episode", 0]):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            output = run("inspect", "saved", "--plot", "out.svg", *flags)
        for shown in (output, Path("out.svg").read_text("utf-8")):
            assert r"a\nb\x1b[2J\u202e" in shown
            assert "\x1b" not in shown
    assert json.loads(run("inspect", "saved", "--json"))["streams"][0]["name"] == name
    assert "\x1b" not in run("export", "saved", "a-v0", "--stream", "d", status=1)


def test_the_ideas_example_plots_folders_names_as_text(tmp_path, monkeypatch):
    names, figures, save = ["_baseline", "cost_$5_vs_$6"], [], Figure.savefig
    for name in names:
        (tmp_path / name).mkdir()
        np.savez(tmp_path / name / "evaluations.npz", timesteps=[1, 2], results=np.ones((2, 3)))
    monkeypatch.setattr(Figure, "savefig", lambda self, path: figures.append(self) or save(self, path))
    runpy.run_path(str(ROOT / "examples" / "replay_ideas.py"))["plot"](tmp_path)
    assert [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()] == names
