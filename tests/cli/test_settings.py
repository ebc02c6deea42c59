"""A setting means what the user meant."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import rl_zoo3
import yaml
from rl_zoo3.utils import create_test_env

from sb3_per import DataEfficientCNN
from sb3_per._cli.zoo import enjoying, evaluation
from sb3_per._cli.zoo.settings import read_settings
from sb3_per._cli.zoo.settings_yaml import read_yaml

QUICK = ["--eval-freq", -1, "--seed", 0, "--verbose", 0, "--device", "cpu", "-n", 4]
TINY = ["--hyperparams", "buffer_size:50", "policy_kwargs:dict(features_extractor_class=DataEfficientCNN)"]


def write(*lines):
    Path("mine.yml").write_text("\n  ".join(["default:", "n_timesteps: 4", "policy: MlpPolicy", *lines]), "utf-8")
    return "--conf-file", "mine.yml"


def frames_per_step(env):
    env.reset()
    (ale,), action = env.get_attr("ale"), np.zeros(1, int)
    before = ale.getFrameNumber()
    env.step(action)
    return ale.getFrameNumber() - before


@pytest.mark.parametrize(
    ("flags", "frames"),
    [
        ("--env ALE/Pong-v5", 4),
        ("--env Pong-v4 --algo dqn", 4),
        ("--env ALE/Pong-v5 --preset der --env-kwargs difficulty:1 --eval-env-kwargs difficulty:0", 4),
        ("--env ALE/Pong-v5 --env-kwargs frameskip:2", 8),
    ],
)
def test_frames_are_skipped_once(run, started, monkeypatch, flags, frames):
    run("train", "--run-dir", "run", *flags.split(), *QUICK, "--eval-freq", 99, *TINY)
    run("train", "--run-dir", "run", *flags.split(), *QUICK, "--eval-freq", 99, *TINY, "-n", 8)
    envs = [started[-1][1].env, started[-1][0].callbacks[-2].eval_env]
    monkeypatch.setattr(enjoying, "create_test_env", lambda *a, **k: envs.append(create_test_env(*a, **k)) or envs[-1])
    run("enjoy", "--run-dir", "run", "--no-render", "-n", 1)
    assert [frames_per_step(env) for env in envs] == [frames] * 3
    sticky = [env.get_attr("ale")[0].getFloat("repeat_action_probability") for env in envs]
    assert sticky == [0 if "--preset" in flags or "-v4" in flags else 0.25] * 3


def test_a_presets_evaluation_serves_for_the_agent_as_training_does(run, started):
    run("train", "--preset", "drq", "--env", "BreakoutNoFrameskip-v4", *QUICK, "--eval-freq", 99, *TINY)
    env = started[-1][0].callbacks[-1].eval_env
    env.reset()
    steps = (env.step(np.zeros(1, int)) for _ in range(400))
    assert next(infos[0]["lives"] for _, _, dones, infos in steps if dones[0]) == 0


@pytest.mark.parametrize(
    ("flags", "buffer", "policy"),
    [
        ("--preset drq", {"prioritization": "uniform"}, {}),
        ("--preset der", {}, {"features_extractor_class": DataEfficientCNN}),
        ("", {"alpha": 0.5}, {"dueling": True}),
    ],
)
def test_keywords_are_added_to_ours(run, started, flags, buffer, policy):
    keywords = ("replay_buffer_kwargs:dict(compress=True)", "policy_kwargs:dict(net_arch=[4], activation_fn=nn.ELU)")
    command = ("train", "--run-dir", "run", "--env", "PongNoFrameskip-v4", *flags.split(), *QUICK, *TINY, *keywords)
    run(*command)
    model = started[-1][1]
    assert model.replay_buffer_kwargs.items() >= buffer.items()
    assert model.policy_kwargs.items() >= {**policy, "net_arch": [4]}.items()
    assert "is finished" in run(*command)


@pytest.mark.parametrize(
    ("given", "expected"), [(None, {"alpha": 0.5, "compress": True}), ({"beta": 1}, {"beta": 1}), ({}, {})]
)
def test_keywords_that_come_with_a_buffer_class_replace_ours(run, started, given, expected):
    keywords = ["replay_buffer_class:'prioritized'", *[f"replay_buffer_kwargs:{given}"] * (given is not None)]
    run("train", "--env", "PongNoFrameskip-v4", *QUICK, *TINY, *keywords)
    assert started[-1][1].replay_buffer_kwargs == expected


@pytest.mark.parametrize(("lines", "expected"), [([], {"alpha": 0.3}), (["replay_buffer_kwargs: {}"], {})])
def test_a_resumed_model_keeps_its_buffers_keywords_unless_they_are_cleared(run, started, lines, expected):
    run("train", *write("replay_buffer_kwargs: {alpha: 0.3}"), *QUICK)
    model = "logs/per-dqn/CartPole-v1_1/CartPole-v1.zip"
    run("train", "-i", model, *write("replay_buffer_class: multi-stream", *lines), *QUICK)
    assert started[-1][1].replay_buffer_kwargs == expected


def test_text_stays_text_and_numbers_are_numbers(run):
    write("env_kwargs: {a: '12e3', b: 12e3, c: -1e-3, d: -.5, e: '7', f: 1e3x}", "gamma: '0.5'")
    settings = read_settings("mine.yml", "CartPole-v1", False)
    assert settings["env_kwargs"] == {"a": "12e3", "b": 12_000, "c": -0.001, "d": -0.5, "e": "7", "f": "1e3x"}
    assert settings["gamma"] == 0.5


@pytest.mark.parametrize(("text", "halfway"), [("const_0.5", 0.5), ("lin_0.5", 0.25), ("linear_5e-1", 0.25)])
def test_schedules(run, started, text, halfway):
    command = ("train", "--run-dir", "run", *write(f"learning_rate: {text}"), *QUICK)
    run(*command)
    run(*command, "-n", 8)
    assert [model.lr_schedule(0.5) for _, model in started] == [halfway] * 2


def test_a_run_keeps_what_an_earlier_release_made_of_its_file(run, started):
    flags = ("train", "--run-dir", "run", *QUICK, "--conf-file", "mine.yml")
    write("learning_rate: lin_0.5")
    run(*flags)
    record = pickle.loads(Path("run/run.pkl").read_bytes())
    del record["as_typed"]
    record["settings"]["learning_rate"] = "cos_0.5"
    Path("run/run.pkl").write_bytes(pickle.dumps(record))
    write("learning_rate: cos_0.5")
    run(*flags, "-n", 8)
    assert started[-1][1].lr_schedule(0.5) == 0.25


@pytest.mark.parametrize(
    "line",
    [
        "learning_starts: 1k",
        "n_timesteps: 1M",
        "buffer_size: None",
        "tau: half",
        "double_q: 'false'",
        "learning_rate: exp_0.001",
        "replay_buffer_class: no_such.Buffer",
    ],
)
def test_a_wrong_value_is_named_by_its_key(run, line):
    key = line.partition(":")[0]
    assert f"{key} is " in run("train", "--run-dir", "run", *write(line), status=1)
    assert key in run("train", "--run-dir", "run", "--hyperparams", line.replace(" ", ""), status=1)
    run("train", "--run-dir", "run", *write("learning_starts: 1000"))


def test_a_keeping_function_by_its_dotted_path(run, started, tmp_path, monkeypatch):
    Path("myrule.py").write_text("def shortest(episode): return -len(episode.rewards)")
    monkeypatch.syspath_prepend(tmp_path)
    file = write("replay_buffer_kwargs: {streams: {all: {}, short: {size: 99, keep: myrule.shortest}}}")
    run("train", "--run-dir", "run", *file, *QUICK)
    run("train", "--run-dir", "run", "-n", 90)
    assert started[-1][1].replay_buffer.stats()["stored/short"] > 0


def test_dotted_paths(run, started, tmp_path, monkeypatch):
    Path("myidea.py").write_text(
        "import sb3_per\nclass CER(sb3_per.PrioritizedReplayBuffer): pass\nclass MyDQN(sb3_per.PrioritizedDQN): pass"
    )
    monkeypatch.syspath_prepend(tmp_path)
    file = write("replay_buffer_class: myidea.CER", "policy_kwargs: {activation_fn: torch.nn.ELU}")
    run("train", "--run-dir", "run", "--algo", "myidea.MyDQN", *file, *QUICK)
    run("train", "--run-dir", "run", "-n", 8)
    model = started[-1][1]
    names = [cls.__name__ for cls in (type(model), type(model.replay_buffer), model.policy.activation_fn)]
    assert names == ["MyDQN", "CER", "ELU"]
    run("enjoy", "--run-dir", "run", "--no-render", "-n", 2)
    run("train", "--algo", "myidea.MyDQN", *QUICK, "--hyperparams", "train_freq:4")
    run("enjoy", "--algo", "myidea.MyDQN", "--no-render", "-n", 2)
    assert "no subclass" in run("train", "--algo", "myidea.CER", status=1)
    assert "PYTHONPATH" in run("train", "--algo", "myidea.Other", status=1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("noisy", [True, False])
def test_a_search_for_rainbow_tunes_the_exploration_that_it_uses(run, started, noisy):
    flags = ("--algo", "rainbow", "--storage", "s.log", "--study-name", "s", *QUICK, "--hyperparams", f"noisy:{noisy}")
    output = run("train", "--optimize", "--n-trials", 1, "--no-optim-plots", *flags)
    assert ("    noise_std: " in output, "    exploration_final_eps: " in output) == (noisy, not noisy)
    run("train", "--trial-id", 0, *flags)
    model = started[-1][1]
    assert (model.noise_std != 0.5, model.exploration_final_eps == 0) == (noisy, noisy)


def test_only_a_long_evaluation_reports_its_progress(run, monkeypatch):
    command = ("train", *QUICK, "--eval-freq", 4, "--eval-episodes", 2, "--hyperparams", "train_freq:4")
    assert "Evaluating" not in run(*command)
    monkeypatch.setattr(evaluation, "_SECONDS_BETWEEN_REPORTS", 0)
    assert re.search(r"Evaluating at step 4: 1 of 2 episodes done, \d+ steps played", run(*command))


def test_yaml_as_people_type_it(run):
    write(
        "buffer_size: 010000",
        "learning_starts: !!float 1e5",
        "env_kwargs: {a: no, b: 'no', c: On, d: 1:30, e: 1_000, f: 0.5e1, g: n}",
        "replay_buffer_kwargs: {streams: {directory: {size: '1500', share: '0.5'}, '7': {}}}",
    )
    settings = read_settings("mine.yml", "CartPole-v1", False)
    assert (settings["buffer_size"], repr(settings["learning_starts"])) == (10_000, "100000.0")
    assert settings["env_kwargs"] == {"a": False, "b": "no", "c": True, "d": "1:30", "e": 1000, "f": 5, "g": "n"}
    assert settings["replay_buffer_kwargs"]["streams"] == {"directory": {"size": 1500, "share": 0.5}, "7": {}}


def test_the_zoos_own_files_mean_what_they_mean_to_it():
    files = list(Path(rl_zoo3.__file__).with_name("hyperparams").glob("*.yml"))
    assert len(files) > 9
    for path in files:
        assert read_yaml(str(path)) == yaml.safe_load(path.read_bytes()), path


def test_merged_settings_may_be_overridden_again_and_again(run):
    Path("mine.yml").write_text(
        "a: &a {x: 1, y: 1}\nb: &b {<<: *a, x: 2}\nc: &c {<<: *b}\ndefault: {<<: [*c, *b], y: 3}"
    )
    assert read_settings("mine.yml", "CartPole-v1", False) == {"x": 2, "y": 3}


ALIASES = "".join(f"\n  k{n + 1}: &k{n + 1} [*k{n}, *k{n}, *k{n}]" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tau: 1\n  gamma: 1\n  tau: 2", "in line 6, tau is given twice, first in line 4"),
        ("<<: {gamma: 1}\n  tau: 1\n  tau: 2", "tau is given twice"),
        ("policy_kwargs: {dueling: true, dueling: false}", "dueling is given twice"),
        ("\ndefault: {}", "default is given twice"),
        ("env_kwargs: " + "[" * 5000 + "]" * 5000, "at most 50 levels"),
        ("env_kwargs: " + "{a: " * 5000 + "}" * 5000, "at most 50 levels"),
        ("env_kwargs: &a {a: *a}", "at most 50 levels"),
        ("k0: &k0 []" + ALIASES, "at most 100,000 values"),
        ("env_kwargs:\n\ta: 1", "not tabs"),
        ("tau:1\n  gamma: 1", "a colon and a space"),
        (r'env_kwargs: {a: "C:\Users"}', "single quotes"),
        ("tau:\u00a01\n  gamma: 1", "Line 4 has a no-break space"),
    ],
    ids=lambda text: text[:20],
)
def test_a_file_that_cannot_mean_one_thing_is_refused(run, text, message):
    assert message in run("train", *write(text), status=1)


def test_a_flag_that_is_given_twice_keeps_both(run, started):
    run("train", *QUICK, "--hyperparams", "tau:0.5", "--hyperparams", "train_freq:4")
    assert (started[-1][1].tau, started[-1][1].train_freq.frequency) == (0.5, 4)
