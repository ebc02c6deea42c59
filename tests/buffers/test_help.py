"""What ``help()``, ``inspect.signature`` and a type checker tell a user about the buffers' options."""

import ast
import inspect
import pydoc
import re
import subprocess
import sys
import typing

import pytest
from gymnasium import spaces
from helpers import ROOT

import sb3_per
from sb3_per._buffers.buffer import store_of
from sb3_per._store.options import OPTION_NAMES, Keywords

CLASSES = [getattr(sb3_per, name) for name in sb3_per.__all__ if name.endswith("ReplayBuffer")]
STACK = spaces.Box(0, 1, (4, 2))
GOALS = spaces.Dict({"observation": STACK, "achieved_goal": STACK, "desired_goal": STACK})


def shown_defaults(cls):
    parameters = inspect.signature(cls).parameters
    return {name: parameter.default for name, parameter in parameters.items() if name in OPTION_NAMES}


def test_every_option_is_typed():
    assert tuple(Keywords.__annotations__) == OPTION_NAMES


@pytest.mark.parametrize("cls", CLASSES)
def test_the_signature_shows_the_defaults_that_the_class_has(cls):
    defaults = shown_defaults(cls)
    assert tuple(defaults) == OPTION_NAMES
    implicit = cls(10, GOALS, spaces.Discrete(2))
    explicit = cls(10, GOALS, spaces.Discrete(2), **defaults)
    assert store_of(explicit).options.keywords() == store_of(implicit).options.keywords()


@pytest.mark.parametrize("cls", CLASSES)
def test_help_describes_every_argument_with_the_same_defaults(cls):
    text = pydoc.render_doc(cls, renderer=pydoc.plaintext)
    described = {name: ast.literal_eval(default) for name, default in re.findall(r"- ``(\w+)=(.*?)``: \S", text)}
    assert described == shown_defaults(cls)
    for name in inspect.signature(cls).parameters.keys() - described.keys():
        assert f":param {name}: " in cls.__doc__


def test_the_signature_shows_the_choices():
    annotation = inspect.signature(sb3_per.PrioritizedReplayBuffer).parameters["prioritization"].annotation
    assert typing.get_args(annotation) == ("uniform", "proportional", "rank", "lap")


def test_a_subclass_shows_the_options_unless_it_has_a_constructor_of_its_own():
    class Inheriting(sb3_per.PrioritizedReplayBuffer):
        pass

    class Scaled(sb3_per.PrioritizedReplayBuffer):
        def __init__(self, *args, scale=2, **kwargs):
            super().__init__(*args, **kwargs)

    assert shown_defaults(Inheriting)["prioritization"] == "proportional"
    assert str(inspect.signature(Scaled)) == "(*args, scale=2, **kwargs)"


USER_CODE = """
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from sb3_per import HindsightReplayBuffer, PrioritizedReplayBuffer

env = make_vec_env("CartPole-v1")
box, two = spaces.Box(0, 1, (4,)), spaces.Discrete(2)
goals = spaces.Dict({"achieved_goal": box, "desired_goal": box})

buffer = PrioritizedReplayBuffer(100, box, two, prioritization="rank", alpha=0.5, beta=(0.4, 1.0), streams=["a"])
obs = env.reset()
next_obs, rewards, dones, infos = env.step(np.array([0]))
buffer.add(obs, next_obs, [0], rewards, dones, infos)
batch = buffer.sample(4)
buffer.update_priorities(batch.indices, batch.rewards - batch.observations.mean())
HindsightReplayBuffer(100, goals, two, goal_selection_strategy="final", compress=True)

PrioritizedReplayBuffer(100, box, two, alpah=0.5)  # wrong
PrioritizedReplayBuffer(100, box, two, prioritization="ranked")  # wrong
PrioritizedReplayBuffer(100, box, two, normalize_weights="all")  # wrong
HindsightReplayBuffer(100, goals, two, goal_selection_strategy="last")  # wrong
HindsightReplayBuffer(100, goals, two, compres=True)  # wrong
buffer.sample_sequences(4, 2, pad="left")  # wrong
"""


@pytest.mark.slow
@pytest.mark.timeout(600)  # without its cache, mypy reads all of torch first
def test_a_type_checker_flags_just_the_wrong_lines(tmp_path):
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(USER_CODE)
    checked = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True)
    flagged = {int(number) for number in re.findall(r"program\.py:(\d+): error", checked.stdout)}
    wrong = {number for number, line in enumerate(USER_CODE.splitlines(), start=1) if line.endswith("# wrong")}
    assert flagged == wrong, checked.stdout + checked.stderr
