import argparse
import itertools
import re
import runpy
import signal
import sys

import numpy as np
import onnxruntime
import pytest
from helpers import EXPORTS, ROOT, atari
from models import priorities
from PIL import Image
from stable_baselines3 import DQN

from sb3_per import PrioritizedDQN, load_checkpoint
from sb3_per._cli.main import main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(command):
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("examples/*.py")))
def test_every_flag_has_help(run, script, monkeypatch):
    parsers = []
    print_help = argparse.ArgumentParser.print_help

    def print_and_keep(parser):
        parsers.append(parser)
        print_help(parser)

    monkeypatch.setattr(argparse.ArgumentParser, "print_help", print_and_keep)
    with pytest.raises(SystemExit, match="0"):
        run(f"{script} --help")
    (parser,) = parsers
    assert parser.description
    assert [action.dest for action in parser._actions if not action.help] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("reward_prediction.py --steps 600 --updates 3", r"Uniform .* \d%\nBalanced .* 50%\nAccuracy"),
        ("sac_with_prior_data.py --episodes 2 --steps 110", r"prior data: 50%(?s:.*)after 110 steps: -\d+"),
        ("own_loop.py --iterations 200", r"800 steps: mean return \d+, beta 0\.70"),
        ("own_loop.py --iterations 200 --n-steps 1", r"800 steps: mean return \d+"),
        ("masked_connect_four.py --steps 520 --games 20", r"Rainbow wins \d+% .* random play [3-7]\d%"),
        ("recurrent_q.py --steps 300", r"MlpLstmPolicy: a mean return of -?\d\.\d+(?s:.*)MlpPolicy: a mean"),
        ("inventory.py --steps 320", r"agent earns -?\d+(?s:.*)one level earns \d{3}(?s:.*)promotions earns \d{3}"),
        ("replay_ideas.py --steps 256", r"(\w+: \d+ after 256 steps\n){4}LaBER: \d+"),
        ("delayed_rewards.py --steps 512", r"512 steps in \d+ episodes; the first returns -(1\.0|0\.[89])"),
        ("dqfd_mountain_car.py --pretraining-steps 5 --steps 16", r"Recorded 1\d\d\d steps(?s:.*)after 16 env steps"),
    ],
)
@pytest.mark.slow
def test_short_examples(run, command, expected):
    assert re.search(expected, run(command))


@pytest.mark.slow
@pytest.mark.skipif(not EXPORTS, reason="torch's exporter is too old")
@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # torch's exporter warns of its own code
def test_a_log_becomes_a_judged_and_exported_agent(run):
    output = run("offline_from_csv.py --steps 1000")
    assert re.search(r"probably better(?s:.*)agent.onnx takes .* \['buy', 'sell', 'wait'\]", output)
    cheap_and_dear = np.float32([[18, 940, 2], [6, 1_060, 2]])
    (actions,) = onnxruntime.InferenceSession("agent.onnx").run(["action"], {"obs": cheap_and_dear})
    assert actions.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        (lambda text: text.replace(",", ";"), "sep=.;."),
        (lambda text: text.replace(",", "\t"), r"sep=.\\t."),
        (lambda text: f"The battery's log\n\n{text}", "a title"),
    ],
    ids=["semicolons", "tabs", "title"],
)
def test_a_log_in_another_layout_is_refused_with_the_cause(run, tmp_path, change, remedy):
    (tmp_path / "saved.csv").write_text(change((ROOT / "examples" / "battery.csv").read_text()))
    with pytest.raises(ValueError, match=remedy):
        run("offline_from_csv.py saved.csv")


@pytest.mark.slow
def test_ideas_run_from_the_command_and_are_plotted(run, tmp_path):
    for idea, seed in itertools.product(("CombinedReplay", "SequencePriorities"), (1, 2)):
        flags = f"--env CartPole-v1 -n 600 --seed {seed} --eval-freq 300 --run-dir runs/{idea}/{seed} --hyperparams"
        assert not main(["train", *flags.split(), f"replay_buffer_class:'replay_ideas.{idea}'", "learning_starts:100"])
    assert not main(["train", "--run-dir", "runs/CombinedReplay/1", "-n", "900"])
    (tmp_path / "runs" / "NeverStarted").mkdir()
    assert len(re.findall(r"\w+: [\d.]+ at step 600, over 2 seeds", run("replay_ideas.py --plot runs"))) == 2
    assert (tmp_path / "runs" / "comparison.png").stat().st_size


def test_hindsight_resumes_on_a_real_robotics_env(run):
    assert "after 50 steps" in run("hindsight_reach.py --steps 50 --episodes 1")
    assert re.search(
        r"Resuming at step 50(?s:.*)after 1,010 steps: -\d", run("hindsight_reach.py --steps 1010 --episodes 1")
    )


@pytest.mark.slow
def test_the_demo_scores_whole_games_beside_blind_players(run):
    output = run("demo.py --steps 1040 --games 1")
    assert "Replay memory for 1,040 transitions" in output
    rows = re.findall(r"^  (\w.*?) +([\d,]+) +\2 +\2$", output, re.MULTILINE)
    scores = {player: int(score.replace(",", "")) for player, score in rows}
    assert list(scores) == [
        "the agent",
        "its actions in random order",
        "random play",
        "the best of 14 constant actions",
    ]
    assert scores["random play"] >= 100  # Clipped rewards would count 1 for each foe.
    assert scores["the best of 14 constant actions"] == 0
    with Image.open("runs/demo.gif") as gif:
        assert gif.n_frames > 100


@pytest.mark.slow
def test_atari_is_interrupted_resumed_and_played(run, monkeypatch):
    train, command = (
        PrioritizedDQN.train,
        "train_atari.py --game Breakout --data-efficient --steps 240 --learning-starts 200",
    )

    def interrupted(self, *args, **kwargs):
        if self.num_timesteps == 210:
            signal.raise_signal(signal.SIGINT)
        train(self, *args, **kwargs)

    monkeypatch.setattr(PrioritizedDQN, "train", interrupted)
    with pytest.raises(SystemExit, match="130"):
        run(command)
    with pytest.raises(SystemExit, match="--resume"):
        run(command)
    output = run(f"{command} --resume --evaluate-every 20 --evaluation-games 1")
    assert re.search(r"episode_reward=(?s:.*)for 240 transitions: 0\.\d MB .* would have used 13\.5 MB .*\n$", output)
    play = "play_atari.py runs/Breakout/model.zip --game Breakout --games 1 --exploration-rate 1 --gif-seconds 2"
    assert "Mean score" in run(play)
    run(f"{play} --gif-of end --gif end.gif")
    with Image.open("runs/Breakout/play.gif") as start, Image.open("end.gif") as end:
        assert 20 < start.n_frames <= 30
        assert start.convert("RGB").tobytes() != end.convert("RGB").tobytes()
    with pytest.raises(SystemExit, match="no Atari game"):
        run("train_atari.py --game Pang")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Loading a stock DQN")
def test_train_atari_with_sb3s_own_dqn(run):
    run("train_atari.py --stock --game Breakout --data-efficient --steps 240 --learning-starts 200")
    model = load_checkpoint("runs/Breakout/checkpoints", atari("Breakout"))
    assert (type(model), model.replay_buffer.n_steps) == (DQN, 5)
    assert len(set(priorities(model))) > 100
    assert "Mean score" in run("play_atari.py runs/Breakout/model.zip --game Breakout --games 1 --exploration-rate 1")
