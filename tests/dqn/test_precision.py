"""Mixed precision rounds the products of large layers in a gradient step, and nothing else."""

import collections
import copy
import functools
import pickle

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same
from models import build, priorities
from torch.utils._python_dispatch import TorchDispatchMode

from sb3_per import DataEfficientCNN, DQfD, PrioritizedDQN, Rainbow
from sb3_per._dqn.stepper import precision

VECTOR, PICTURE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (4, 68, 68), np.uint8)
WIDE = {"net_arch": [1024, 1024]}
MODELS = {
    "MLP": (PrioritizedDQN, "MlpPolicy", VECTOR, WIDE, {}),
    "CNN": (PrioritizedDQN, "CnnPolicy", PICTURE, {"dueling": True}, {"augment_images": True}),
    "Dict": (PrioritizedDQN, "MultiInputPolicy", spaces.Dict(a=PICTURE, b=VECTOR), {}, {}),
    "LSTM": (PrioritizedDQN, "CnnLstmPolicy", PICTURE, {}, {"sequence_length": 2, "burn_in": 1}),
    "atoms": (Rainbow, "CnnPolicy", PICTURE, {"features_extractor_class": DataEfficientCNN}, {}),
    "quantiles": (Rainbow, "MlpPolicy", VECTOR, WIDE, {"distribution": "quantile", "n_atoms": 4}),
    "implicit": (Rainbow, "CnnPolicy", PICTURE, {}, {"distribution": "implicit", "n_atoms": 2}),
    "DQfD": (DQfD, "MlpPolicy", VECTOR, WIDE, {"demo_size": 10}),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*targets lie outside")


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    """Without the instructions torch is slow, but right."""
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)


def filled(name, **more):
    cls, policy, space, network, settings = MODELS[name]
    settings = {"policy_kwargs": dict(network), "batch_size": 8, "buffer_size": 50, **settings, **more}
    model = build(Noise(space), cls, policy, **settings)
    if cls is DQfD:
        model.replay_buffer.add_from(build(Noise(space)).learn(8).replay_buffer, stream="demonstrations")
    return model.learn(20)


class Products(TorchDispatchMode):
    """Counts them by dtype."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (th.ops.aten.mm, th.ops.aten.addmm, th.ops.aten.convolution):
            self.counts[args[1].dtype] += 1
        return function(*args, **kwargs or {})


def n_rounded(work):
    with Products() as seen:
        work()
    return seen.counts[th.bfloat16]


def gradient_of(model):
    th.manual_seed(0)
    model.train(1, 8)
    return th.cat([weight.grad.flatten() for weight in model.q_net.parameters()])


@pytest.mark.parametrize("name", MODELS)
def test_a_gradient_step_is_that_of_float32_to_rounding(name):
    plain, mixed, dtypes = filled(name), filled(name, mixed_precision=True), set()
    usual = mixed.compute_priority
    mixed.compute_priority = lambda batch, *rest: dtypes.update(one.dtype for one in rest) or usual(batch, *rest)
    expected, found = gradient_of(plain), gradient_of(mixed)
    assert 0 < (found - expected).norm() < 0.15 * expected.norm()
    assert priorities(mixed) == pytest.approx(priorities(plain), abs=0.03, rel=0.03)
    moments = [one for state in mixed.policy.optimizer.state.values() for one in state.values()]
    assert dtypes | {one.dtype for one in (*mixed.policy.parameters(), *moments)} == {th.float32}


@pytest.mark.parametrize("name", ["MLP", "atoms"])
def test_only_gradient_steps_round(name):
    model = filled(name, mixed_precision=True)
    assert n_rounded(lambda: model.train(1, 8)) >= 3
    assert n_rounded(lambda: model.predict(model._last_obs, deterministic=True)) == 0
    model.compute_loss = lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        model.train(1, 8)
    assert n_rounded(lambda: copy.deepcopy(model.q_net)(th.as_tensor(model._last_obs))) == 0


def test_a_small_network_trains_as_without():
    plain, mixed = (build(mixed_precision=choice).learn(60) for choice in (False, True))
    assert_same(plain.policy.state_dict(), mixed.policy.state_dict())


def test_the_target_networks_newest_weights_are_used():
    model, seen = filled("MLP", mixed_precision=True, gamma=1, n_steps=1), []
    usual = model.compute_target
    model.compute_target = lambda batch: seen.append(model.q_net_target(batch.observations)) or usual(batch)
    model.train(1, 8)
    for weight in model.q_net_target.q_net[2].parameters():
        weight.data.zero_()  # as SB3 moves them: torch does not count this as a change
    model.train(1, 8)
    assert_same(seen[1], model.q_net_target.q_net[4].bias.detach().expand(8, -1))


def frozen(model, usual, batch):
    model.q_net.requires_grad_(False)
    targets = usual(batch)
    model.q_net.requires_grad_(True)
    return targets


def in_inference_mode(model, usual, batch):
    with th.inference_mode():
        targets = usual(batch)
    return targets.clone()


def shrunk(model, usual, batch):
    targets = usual(batch)
    model.q_net.q_net[2].weight.data.mul_(0.5)
    return targets


@pytest.mark.parametrize("hook", [frozen, in_inference_mode, shrunk])
def test_a_hook_may_do_what_it_does_in_float32(hook):
    plain, mixed = models = filled("MLP"), filled("MLP", mixed_precision=True)
    for model in models:
        model.compute_target = functools.partial(hook, model, model.compute_target)
    expected = gradient_of(plain)
    assert (gradient_of(mixed) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", ["MLP", "CNN"])
def test_a_network_that_a_hook_copies_is_an_ordinary_one(name):
    model, copies = filled(name, mixed_precision=True), []
    usual = model.compute_target
    model.compute_target = lambda batch: copies.append(copy.deepcopy(model.q_net_target)) or usual(batch)
    model.train(1, 8)
    obs = model.replay_buffer.sample(8).observations
    assert_same(copies[0](obs), model.q_net_target(obs))


def test_hooks_on_a_rounded_layer_see_float32():
    model, seen = filled("CNN", mixed_precision=True), set()
    for layer in model.q_net.features_extractor.modules():
        layer.register_forward_hook(lambda _, inputs, outputs: seen.update((inputs[0].dtype, outputs.dtype)))
    model.train(1, 8)
    assert seen == {th.float32}


def test_the_option_is_saved_and_can_be_changed(tmp_path):
    model = filled("MLP", mixed_precision=True, policy_kwargs={"net_arch": [1024, 1024, 4]})
    model.train(1, 8)
    model.save(tmp_path / "model")
    for change, rounds in (({}, True), ({"mixed_precision": False}, False)):
        loaded = PrioritizedDQN.load(tmp_path / "model", Noise(VECTOR), "cpu", **change)
        loaded.replay_buffer = pickle.loads(pickle.dumps(model.replay_buffer))
        assert (n_rounded(lambda: loaded.learn(24)) > 0) == rounds  # noqa: B023


def test_without_fast_bfloat16_it_warns_once_and_uses_float32(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: False)
    model = filled("MLP", mixed_precision=True)
    with pytest.warns(UserWarning, match="bfloat16") as heard:
        assert n_rounded(lambda: [model.train(1, 8) for _ in range(2)]) == 0
    assert len(heard) == 1
