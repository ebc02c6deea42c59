"""Exports a model, and compares its file with ``predict`` on observations that the export's own check never saw."""

import copy

import numpy as np
import onnxruntime
import pytest
from helpers import EXPORTS

from sb3_per import export_onnx

needs_exporter = pytest.mark.skipif(not EXPORTS, reason="export_onnx needs torch 2.7")


def exported(model, folder):
    export_onnx(model, folder / "agent.onnx")
    assert [path.name for path in folder.glob("*agent*")] == ["agent.onnx"]
    return onnxruntime.InferenceSession(folder / "agent.onnx")


def observations(space, rows=200):
    space = copy.deepcopy(space)
    space.seed(1)
    drawn = [space.sample() for _ in range(rows)]
    if isinstance(drawn[0], dict):
        return {key: np.array([one[key] for one in drawn]) for key in drawn[0]}
    return np.array(drawn)


def as_inputs(obs):
    return obs if isinstance(obs, dict) else {"obs": obs}


def assert_same_actions(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def assert_gives(session, inputs, expected):
    """For all rows at once, and for the first alone. A model that always plays one action would prove nothing."""
    assert len(np.unique(expected, axis=0)) > 1
    assert {one.name for one in session.get_inputs()} == inputs.keys()
    assert_same_actions(session.run(["action"], inputs)[0], expected)
    first = {name: array[:1] for name, array in inputs.items()}
    assert_same_actions(session.run(["action"], first)[0], expected[:1])


def assert_exports(model, folder):
    obs = observations(model.observation_space)
    assert_gives(exported(model, folder), as_inputs(obs), model.predict(obs, deterministic=True)[0])


def lively(model):
    """Give a model random weights, under which its actions depend on what it sees."""
    for name, weight in model.policy.named_parameters():
        if weight.ndim > 1:
            weight.detach().normal_(0, 1.5 / weight[0].numel() ** 0.5)
            weight.detach().sub_(weight.detach().mean(dim=tuple(range(1, weight.ndim)), keepdim=True))
        elif "bias" in name:
            weight.detach().mul_(0.1)
    return model
