"""An info's replay_action is what the env really did, so it is what is stored."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import everything, make

OBS = np.zeros((2, 1), np.float32)


def add_two(buffer, actions, infos, **more):
    buffer.add(OBS, OBS + 1, np.array(actions), 0.0, more.pop("done", False), infos, **more)
    return everything(buffer).actions.tolist()


@pytest.mark.parametrize(
    ("space", "chosen", "played", "stored"),
    [
        (spaces.Discrete(4), [1, 2], 0, [[1], [0]]),
        (spaces.Discrete(3, start=5), [5, 5], np.int64(7), [[5], [7]]),
        (spaces.MultiDiscrete([3, 3]), [[0, 1], [0, 1]], (2, 0), [[0, 1], [2, 0]]),
        (spaces.MultiBinary(2), [[0, 1], [0, 1]], [True, False], [[0, 1], [1, 0]]),
        (spaces.Box(0, 8, (1,)), [[0.5], [0.5]], 2.0, [[0.5], [-0.5]]),
        (spaces.Box(0, 8, (1, 2)), [[[0, 0]], [[0, 0]]], [[8, 2]], [[0, 0], [1, -0.5]]),
        (spaces.Box(-np.inf, np.inf, (1,)), [[3], [3]], [9], [[3], [9]]),
    ],
)
def test_it_replaces_that_envs_action(space, chosen, played, stored):
    assert add_two(make(n_envs=2, actions=space), chosen, [{}, {"replay_action": played}]) == stored


def test_the_callers_array_is_not_changed():
    actions = np.array([[1], [2]])
    make(n_envs=2).add(OBS, OBS, actions, 0.0, False, [{"replay_action": 3}, {}])
    assert actions.tolist() == [[1], [2]]


def test_gymnasiums_infos():
    infos = {"replay_action": np.array([0, 3]), "_replay_action": np.array([False, True])}
    assert add_two(make(n_envs=2), [1, 1], infos) == [[1], [3]]
    ended = [{}, {"final_obs": OBS[0], "final_info": {"replay_action": 2}}]
    assert add_two(make(n_envs=2), [1, 1], ended, done=np.array([False, True])) == [[1], [2]]


def test_a_skipped_env_may_have_any_value():
    infos = [{"replay_action": 99}, {"replay_action": 2}]
    assert add_two(make(n_envs=2), [np.nan, 1], infos, mask=[False, True]) == [[2]]


@pytest.mark.parametrize("played", [4, 0.5, np.nan, [1, 2], "left"])
def test_what_is_no_action_is_refused(played):
    buffer = make(n_envs=2)
    with pytest.raises(ValueError, match=r"infos\[1\]\['replay_action'\]"):
        add_two(buffer, [1, 1], [{}, {"replay_action": played}])
    assert buffer.n_transitions == 0
