"""torch's own tracers and exporters give a policy's real actions, or an error, and leave the model working."""

import io
import itertools

import numpy as np
import onnxruntime
import pytest
import torch as th
from exporting import lively, needs_exporter, observations
from gymnasium import spaces
from helpers import Noise, assert_same
from models import build
from torch.fx.experimental.proxy_tensor import make_fx

from sb3_per import Rainbow

pytestmark = pytest.mark.filterwarnings("ignore")  # the tracers have many remarks, which differ by torch's version
VECTOR = spaces.Box(-1, 1, (5,))
_UNUSED_SIZES = itertools.count(20)


def by_onnx(module, example, **options):
    file = io.BytesIO()
    program = th.onnx.export(module, (example,), None if options["dynamo"] else file, input_names=["obs"], **options)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString() if program else file.getvalue())
    return lambda obs: session.run(None, {"obs": obs.numpy()})[0]


def by_fake_tensors(module, example):
    return make_fx(module, tracing_mode="fake", _allow_non_fake_inputs=True)(example)


def slow(exporter, name):
    return pytest.param(exporter, id=name, marks=[pytest.mark.slow, needs_exporter])


EXPORTERS = [
    pytest.param(th.jit.trace, id="jit.trace"),
    slow(lambda module, example: th.export.export(module, (example,)).module(), "export"),
    slow(lambda module, example: by_onnx(module, example, dynamo=True, verbose=False), "onnx"),
    slow(lambda module, example: by_onnx(module, example, dynamo=False), "onnx by TorchScript"),
]


def with_new_branches():
    """Branches are shared, so only those of a new size are first used under the tracer."""
    space = spaces.MultiDiscrete([3, next(_UNUSED_SIZES), 3], start=[1, 0, -4])
    return lively(build(Noise(VECTOR, space), Rainbow, n_atoms=3))


def assert_traced_rightly(exporter, model):
    obs = observations(VECTOR, 50)
    traced = exporter(model.policy.eval(), th.zeros(50, 5))
    expected = model.predict(obs, deterministic=True)[0]
    assert (expected != expected[0]).any()
    assert_same(traced(th.tensor(obs)), expected)
    assert model.learn(28)._n_updates > 0


@pytest.mark.parametrize("exporter", [*EXPORTERS, slow(by_fake_tensors, "make_fx")])
def test_several_decisions(exporter):
    assert_traced_rightly(exporter, with_new_branches())


@pytest.mark.parametrize("space", [spaces.MultiBinary(3), spaces.Discrete(4, start=2)], ids=str)
def test_a_trace_of_switches_or_of_a_start(space):
    assert_traced_rightly(th.jit.trace, lively(build(Noise(VECTOR, space))))


def test_a_trace_takes_any_number_of_rows():
    model = with_new_branches()
    obs = observations(VECTOR)
    traced = th.jit.trace(model.policy.eval(), th.zeros(1, 5))
    assert_same(traced(th.tensor(obs)), model.predict(obs, deterministic=True)[0])


@pytest.mark.slow
@needs_exporter
@pytest.mark.parametrize("strict", [False, True])
def test_the_model_works_after_its_network_was_exported(strict):
    model = with_new_branches()
    obs = th.tensor(observations(VECTOR, 4))
    program = th.export.export(model.q_net.eval(), (obs,), strict=strict)
    th.testing.assert_close(program.module()(obs), model.q_net(obs))
    assert model.action_space.contains(model.predict(obs[0].numpy())[0])
    assert model.learn(28)._n_updates > 0


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_masked_policy_is_not_exported_without_its_masks(exporter):
    env = Noise(VECTOR)
    env.action_masks = lambda: np.ones(3, bool)
    with pytest.raises((ValueError, RuntimeError), match="export_onnx"):
        exporter(build(env, action_masking=True).policy.eval(), th.zeros(2, 5))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("part", ["policy", "q_net"])
def test_an_lstm_is_not_exported_without_its_memory(exporter, part):
    model = build(Noise(VECTOR), policy="MlpLstmPolicy", batch_size=2, policy_kwargs={"lstm_hidden_size": 4})
    obs = th.ones(2, 5)
    values = model.q_net(obs)
    with pytest.raises(RuntimeError, match="export_onnx"):
        exporter(getattr(model, part).eval(), obs)
    assert_same(model.q_net(obs), values)
    assert model.learn(28)._n_updates > 0


@pytest.mark.slow
def test_compiling_an_lstm_is_no_export():
    network = build(Noise(VECTOR), policy="MlpLstmPolicy").q_net
    assert_same(th.compile(network, backend="eager")(th.ones(2, 5)), network(th.ones(2, 5)))
