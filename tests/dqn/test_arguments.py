"""The constructors, as a user's code and a type checker see them."""

import inspect
import re
import subprocess
import sys

import pytest
from helpers import ROOT
from models import build
from stable_baselines3 import DQN

from sb3_per import DQfD, PrioritizedDQN, Rainbow

pytestmark = pytest.mark.filterwarnings("ignore:DQfD is learning without")
each_algorithm = pytest.mark.parametrize("cls", [PrioritizedDQN, Rainbow, DQfD])
# For each argument, a value that is no algorithm's default
GIVEN = {
    "learning_rate": 0.02,
    "buffer_size": 70,
    "learning_starts": 7,
    "batch_size": 9,
    "tau": 0.3,
    "gamma": 0.7,
    "gradient_steps": 3,
    "replay_buffer_kwargs": {"alpha": 0.1},
    "optimize_memory_usage": True,
    "n_steps": 4,
    "target_update_interval": 11,
    "exploration_fraction": 0.35,
    "exploration_initial_eps": 0.8,
    "exploration_final_eps": 0.15,
    "max_grad_norm": 2,
    "tensorboard_log": "logs",
    "policy_kwargs": {"net_arch": [5]},
    "seed": 6,
    "double_q": False,
    "priority_signal": "reducible",
    "conservative_weight": 0.25,
    "munchausen_weight": 0.45,
    "munchausen_temperature": 0.55,
    "value_rescaling": True,
    "sequence_length": 12,
    "burn_in": 2,
}


def names_of(cls, kind):
    return [name for name, parameter in inspect.signature(cls).parameters.items() if parameter.kind == kind]


@each_algorithm
def test_arguments_by_position_are_dqns(cls):
    by_position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    assert names_of(cls, by_position) == names_of(DQN, by_position)


@each_algorithm
def test_each_keyword_of_its_own_is_documented(cls):
    documented = re.findall(r":param (\w+):", cls.__doc__ + PrioritizedDQN.__doc__)
    assert set(names_of(cls, inspect.Parameter.KEYWORD_ONLY)) <= set(documented)


@each_algorithm
def test_arguments_reach_the_model(cls):
    model = cls("MlpLstmPolicy", "CartPole-v1", **GIVEN)
    assert {name: getattr(model, name) for name in GIVEN} == GIVEN


@each_algorithm
@pytest.mark.parametrize(
    ("keyword", "message"),
    [("alpha", "replay_buffer_kwargs={'alpha': 1}"), ("dueling", "policy_kwargs={'dueling': 1}"), ("gama", "'gama'")],
)
def test_a_misplaced_keyword_is_told_its_place(cls, keyword, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        cls("MlpPolicy", "CartPole-v1", **{keyword: 1})


@each_algorithm
def test_a_subclass_may_pass_its_arguments_on_and_take_a_buffers_name_for_its_own(cls, tmp_path):
    class Own(cls):
        def __init__(self, *args, alpha=0, **kwargs):
            self.alpha = alpha
            super().__init__(*args, **kwargs)

    build(cls=Own, alpha=3, batch_size=5).learn(24).save(tmp_path / "model")
    model = Own.load(tmp_path / "model")
    assert (model.alpha, model.batch_size, model._n_updates) == (3, 5, 1)


USER_CODE = """
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from sb3_per import DQfD, PrioritizedDQN, PrioritizedReplayBuffer, Rainbow, SumTreeReplayBuffer

model = PrioritizedDQN("MlpPolicy", "CartPole-v1", 1e-3, priority_signal="reducible", replay_buffer_class="multi-step")
rainbow = Rainbow("MlpPolicy", "CartPole-v1", distribution="quantile", double_q=False, learning_rate=lambda left: left)
dqfd = DQfD("MlpPolicy", "CartPole-v1", demo_share=0.5, train_freq=(1, "episode"), action_masking=True)
spaces = model.observation_space, model.action_space
model.replay_buffer.add_from(dqfd.learn(10).replay_buffer)
weights = rainbow.replay_buffer.sample(8).weights
width: float = Rainbow.load("model").v_max - rainbow.v_min
DQfD.load("model").pretrain(10).demo_share = 0.1
model.replay_buffer = PrioritizedReplayBuffer(10, *spaces, alpha=0.5, beta=(0.4, 1.0), prioritization="rank")
model.replay_buffer = ReplayBuffer(10, *spaces)
stock: DQN = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=PrioritizedReplayBuffer)
stock = rainbow

PrioritizedDQN("MlpPolicy", "CartPole-v1", learning_rat=1e-3)  # wrong
Rainbow("MlpPolicy", "CartPole-v1", learning_rat=1e-3)  # wrong
DQfD("MlpPolicy", "CartPole-v1", learning_rat=1e-3)  # wrong
PrioritizedDQN("MlpPolicy", "CartPole-v1", n_atoms=5)  # wrong
PrioritizedDQN("MlpPolicy", "CartPole-v1", priority_signal="relo")  # wrong
Rainbow("MlpPolicy", "CartPole-v1", distribution="quantiles")  # wrong
DQfD("MlpPolicy", "CartPole-v1", batch_size="32")  # wrong
model.replay_buffer.add_form({})  # wrong
SumTreeReplayBuffer(10, *spaces, alpah=0.5)  # wrong
PrioritizedReplayBuffer(10, *spaces, prioritization="ranked")  # wrong
"""


@pytest.mark.slow
@pytest.mark.timeout(600)  # without its cache, mypy reads all of torch first
def test_a_type_checker_flags_the_wrong_lines_and_no_others(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "user.py").write_text(USER_CODE)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "user.py")]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    flagged = {int(number) for number in re.findall(r"user\.py:(\d+): error", report)}
    wrong = {number for number, line in enumerate(USER_CODE.splitlines(), 1) if line.endswith("# wrong")}
    assert flagged == wrong, report
