"""The work of loading grows no faster than the job, and the short cut for one step changes nothing."""

import cProfile
import itertools
import warnings

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import add, make

from sb3_per import SumTreeReplayBuffer


def count_calls(function):
    """The calls that ``function`` makes, of Python's functions and of built-in ones."""
    with cProfile.Profile() as profile:
        function()
    return sum(entry.callcount for entry in profile.getstats())


def test_add_from_is_linear_in_the_streams():
    def work(n_streams):
        names = [f"stream {number}" for number in range(n_streams)]
        source = make(2 * n_streams, streams=names)
        for name in names:
            add(source, 0, stream=name)
        target = make(2 * n_streams, streams=names)
        count = count_calls(lambda: target.add_from(source))
        assert target.n_transitions == n_streams
        return count

    assert work(200) < 11 * work(20)


VECTOR = spaces.Box(-5, 5, (2,))
PAIR = spaces.Dict({"x": VECTOR, "kind": spaces.Discrete(3, start=1)})
# Each space has an ordinary value first, then others that the checks convert, doubt or refuse.
OBSERVATIONS = [
    (VECTOR, [np.float32([[1, 2]]), [[0.1, 9.0]], [0.5, 1.0], [[1, 2]], [[np.nan, 0]], [[1e300, 0]], [[1.0]], None]),
    (spaces.Discrete(3, start=1), [np.array([1]), 3, [0], [4], [1.0], [1.5], np.int8([[2]])]),
    (spaces.MultiDiscrete([[2, 3], [4, 5]]), [np.array([[[1, 2], [3, 4]]]), [[[1, 3], [0, 0]]], [[1, 2, 3, 4]]]),
    (spaces.Box(0, 255, (1, 2, 2), np.uint8), [np.full((1, 1, 2, 2), 9, np.uint8), np.ones((1, 1, 2, 2))]),
    (spaces.Box(0, 1, (1, 2, 2)), [np.ones((1, 1, 2, 2)), np.full((1, 1, 2, 2), 9, np.uint8), np.ones((1, 2, 2, 1))]),
    (PAIR, [{"x": [[1.0, 2.0]], "kind": [1]}, [{"x": [1, 2], "kind": 2}], {"x": [[1.0, 2.0]], "kind": [0]}, {}]),
]
ACTIONS = [
    (spaces.Discrete(2, start=-1), [np.array([0]), [-1], [1], [0.0], [0.5], [[0, 0]], th.zeros(1, requires_grad=True)]),
    (spaces.MultiBinary(2), [np.int8([[0, 1]]), [[True, False]], [[0, 2]], [[0, 256]]]),
    (spaces.Box(-1, 1, (2,)), [np.float32([[0.1, -1]]), [[1.005, 0]], [[1.5, 0]], [[9.0, 0]], [[np.nan, 0]]]),
    (
        spaces.Box(np.float32([0.1, 3]), np.float32([7.3, 3])),
        [np.float32([[0.7, 3]]), [[0.7, 3]], [[0.3, 0.9]], [[8.0, 3]], [[1e300, 3]], [[1, 3]], [[0.7]]],
    ),
    (spaces.Box(-np.inf, np.inf, (1,)), [np.float32([[50]]), [[np.inf]], [[1e300]]]),
    (spaces.Box(0, 9, (1,), int), [np.array([[4]]), [[4.5]], [[40]]]),
]
OTHERS = [
    *({"rewards": value} for value in (1.0, [1], [[1.0]], [np.inf], [1e300], np.float32([np.nan]), ["1"])),
    *({"terminated": value} for value in (True, [1], [2], None)),
    *({"truncated": value} for value in ([True], [0.5], None, [True, True])),
    *({"errors": value} for value in ([3.0], [np.nan], [1.0, 2.0])),
    *({"extras": value} for value in ({"cost": [2.0]}, {"cost": [[1.0, 2.0]]}, {"cost": [2.0], "other": [1]}, [1])),
]
ORDINARY = {
    "obs": np.float32([[1, 2]]),
    "actions": np.array([0]),
    "rewards": np.float32([1]),
    "terminated": np.array([False]),
    "truncated": np.array([False]),
}


def outcome(observation_space=VECTOR, action_space=ACTIONS[0][0], options=None, **changes):
    """What adding one step raises, warns of and stores."""
    buffer = SumTreeReplayBuffer(4, observation_space, action_space, "cpu", **options or {})
    step = ORDINARY | changes
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            buffer.add_rollout(next_obs=step["obs"], **step)
        except (TypeError, ValueError) as error:
            return repr(error), buffer.n_transitions
    return [str(one.message) for one in caught], buffer._store.packed()


def test_one_step_fares_as_under_the_checks_of_a_whole_log(monkeypatch):
    cases = [{"observation_space": space, "obs": value} for space, values in OBSERVATIONS for value in values]
    for (space, values), scale in itertools.product(ACTIONS, [None, True, False, 1]):
        cases += [{"action_space": space, "actions": value, "scale_actions": scale} for value in values]
    all_options = [{"alpha": 0.5}, {"handle_timeout_termination": False}, {"extras": {"cost": spaces.Box(0, 9, ())}}]
    cases += [{"options": options, **changes} for options in all_options for changes in OTHERS]
    outcomes = [outcome(**case) for case in cases]
    monkeypatch.setattr("sb3_per._datasets.rollouts.ordinary_step", lambda *arguments: None)
    for case, found in zip(cases, outcomes, strict=True):
        assert found == outcome(**case), case


@pytest.mark.parametrize(("observation_space", "observations"), OBSERVATIONS)
@pytest.mark.parametrize(("action_space", "actions"), [ACTIONS[0], ACTIONS[3]])
def test_an_ordinary_step_takes_the_short_cut(monkeypatch, observation_space, observations, action_space, actions):
    monkeypatch.delattr("sb3_per._datasets.rollouts.Log")
    warned, _ = outcome(observation_space, action_space, obs=observations[0], actions=actions[0], scale_actions=True)
    assert warned == []
