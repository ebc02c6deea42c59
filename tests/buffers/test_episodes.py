import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import add, make, with_priorities


def test_adds_may_go_on_meanwhile():
    buffer = make(12, 2)
    for t in range(6):
        add(buffer, t, 0)
    buffer.dones[[1, 3], 1] = buffer.timeouts[[1, 3], 1] = True
    episodes = buffer.episodes()
    add(buffer, 6)  # after the call, and evicts the first steps
    assert next(episodes).observations[:, 0].tolist() == [1, 2, 3, 4, 5, 6]
    for t in (7, 8):  # these evict one episode, a part of another, and the start of the one just given
        add(buffer, t)
    rest = [(one.observations[:, 0].tolist(), one.truncations[-1]) for one in episodes]
    assert rest == [([1003, 1004], True), ([1004, 1005, 1006], False)]


def test_shapes_are_the_spaces_own():
    buffer = make(space=spaces.Dict(a=spaces.Discrete(5)), actions=spaces.Box(-1, 1, (2, 3)), streams=["x", "y"])
    buffer.add({"a": 1}, {"a": 2}, np.zeros((2, 3)), 0, True, stream="y")
    (episode,) = buffer.episodes("y")
    assert (episode.observations["a"].tolist(), episode.actions.shape, list(buffer.episodes("x"))) == (
        [1, 2],
        (1, 2, 3),
        [],
    )
    buffer.edit(episode.indices, actions=episode.actions + 1)
    assert pickle.loads(pickle.dumps(next(buffer.episodes()))).actions.min() == 1
    with pytest.raises(ValueError, match="no stream"):
        buffer.episodes("z")


def test_a_sequences_priority_mixes_the_steps_that_count():
    buffer = with_priorities([7, 7, 7])
    mask = th.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 1]], dtype=th.bool)
    errors = th.tensor([[1, -3, np.nan], [np.inf, 1, 1], [9, 9, -2]], requires_grad=True)
    buffer.update_priorities([0, 1, 2], errors, mask=mask, eta=0.75)
    assert buffer.get_priorities([0, 1, 2]).tolist() == [0.75 * 3 + 0.25 * 2, 7, 2]
    for more, message in (
        ({}, "need mask="),
        ({"mask": mask[:, :2]}, "must both have shape"),
        ({"mask": ~mask}, "finite"),
        ({"mask": mask * 2}, "booleans"),
        ({"mask": mask, "eta": 2}, "eta"),
    ):
        with pytest.raises(ValueError, match=message):
            buffer.update_priorities([0, 1, 2], errors, **more)
    assert buffer.get_priorities([0, 1, 2]).tolist() == [2.75, 7, 2]
    with pytest.raises(ValueError, match="pad"):
        buffer.sample_sequences(1, 2, pad="left")
