"""The policies' constructors."""

import inspect
import typing

import pytest
from stable_baselines3.dqn.policies import DQNPolicy

import sb3_per
from sb3_per._networks.policies import DQNOptions, RainbowOptions, RainbowPolicy

POLICIES = [name for name in sb3_per.__all__ if name.endswith("Policy")]


def options_of(cls):
    """The arguments that follow ``lr_schedule``."""
    return list(inspect.signature(cls).parameters)[3:]


def test_the_typed_options_are_those_that_the_constructors_take():
    assert list(typing.get_type_hints(DQNOptions)) == options_of(DQNPolicy)
    taken = {*options_of(DQNPolicy), *options_of(RainbowPolicy)} - {"options"}
    assert typing.get_type_hints(RainbowOptions).keys() == taken


@pytest.mark.parametrize("name", POLICIES)
def test_help_describes_each_option(name):
    cls = getattr(sb3_per, name)
    assert options_of(cls)
    for option in options_of(cls):
        assert f":param {option}:" in cls.__init__.__doc__
