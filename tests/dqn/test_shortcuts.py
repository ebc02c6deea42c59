"""The shortcuts give the weights that SB3_PER_SHORTCUTS=0 gives, and step aside for whatever would notice them."""

import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same, everything, fused_only
from models import build
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune as pruning
from torch.optim import optimizer as optimizers

from sb3_per import DataEfficientCNN, DQfD, PrioritizedDQN, Rainbow, SumTreeReplayBuffer
from sb3_per._core import interleaved
from sb3_per._dqn.stepper import products, purity, recorder, shortcuts
from sb3_per._dqn.stepper.plain import Stepper

pytestmark = pytest.mark.usefixtures("early_recordings")
VECTOR, PICTURE = spaces.Box(-1, 1, (3,), np.float64), spaces.Box(0, 255, (36, 36, 4), np.uint8)
SMALL = {"batch_size": 8, "learning_rate": 1e-2, "target_update_interval": 20, "exploration_final_eps": 0.3}


class Regularised(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3))
        self.unused = nn.Linear(1, 1)
        self.register_module("absent", None)

    def forward(self, obs):
        return self.layers(obs.mul_(2))


class Contrary(DQNPolicy):
    def _predict(self, obs, deterministic=True):
        return self.q_net(obs).argmin(dim=1)


class Accumulating(th.optim.Adam):
    n_calls = 0

    def zero_grad(self):
        self.n_calls += 1
        if self.n_calls % 3 == 0:
            super().zero_grad()


def trained(cls=PrioritizedDQN, policy="MlpPolicy", space=VECTOR, prepare=lambda model: None, **settings):
    env = make_vec_env(lambda: Noise(space), 2)
    model = build(env, cls, policy, **SMALL | settings)
    if cls is DQfD:
        model.replay_buffer.add_from(trained().replay_buffer, stream="demonstrations")
    handle = prepare(model)
    try:
        return model.learn(100)
    finally:
        if hasattr(handle, "remove"):
            handle.remove()


def without_shortcuts(monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setenv("SB3_PER_SHORTCUTS", "0")
        return trained(**settings)


def assert_as_the_usual_way(monkeypatch, **settings):
    """Bit for bit, once the plain way is given the two shortcuts that round differently."""
    fast = trained(**settings)
    monkeypatch.setattr(Stepper, "_fuses_adam", shortcuts.FastStepper._fuses_adam)
    monkeypatch.setattr(Stepper, "arranged", shortcuts.FastStepper.arranged)
    monkeypatch.setattr(shortcuts, "_channels_last", lambda images: images.contiguous(memory_format=th.channels_last))
    plain = without_shortcuts(monkeypatch, **settings)
    assert fast._n_updates == plain._n_updates > 5
    for state in (lambda model: model.policy.state_dict(), lambda model: model.policy.optimizer.state_dict()["state"]):
        th.testing.assert_close(state(fast), state(plain), rtol=0, atol=0)
    assert th.equal(everything(fast.replay_buffer).actions, everything(plain.replay_buffer).actions)
    assert [part.training for part in fast.policy.modules()] == [part.training for part in plain.policy.modules()]
    return fast


def set_in_optimizer(**settings):
    return lambda model: model.policy.optimizer.param_groups[0].update(settings)


MODELS = {
    "defaults": {},
    "always clipped": {"max_grad_norm": 1e-3},
    "sometimes clipped": {"max_grad_norm": 0.5},
    "dueling": {"policy_kwargs": {"dueling": True, "activation_fn": nn.Tanh}},
    "discrete": {"space": spaces.Discrete(5)},
    "images": {"policy": "CnnPolicy", "space": PICTURE},
    "raw images": {"policy": "CnnPolicy", "space": PICTURE, "policy_kwargs": {"normalize_images": False}},
    "augmented": {"policy": "CnnPolicy", "space": PICTURE, "augment_images": True},
    "dict": {"policy": "MultiInputPolicy", "space": spaces.Dict(a=PICTURE, b=VECTOR)},
    "regularised": {"policy_kwargs": {"features_extractor_class": Regularised}},
    "own policy": {"policy": Contrary},
    "own optimiser": {"policy_kwargs": {"optimizer_class": th.optim.RMSprop}},
    "accumulating optimiser": {"policy_kwargs": {"optimizer_class": Accumulating}},
    "DQfD": {"cls": DQfD},
    "Rainbow": {"cls": Rainbow},
    "Rainbow, images": {"cls": Rainbow, "policy": "CnnPolicy", "space": PICTURE, "n_atoms": 1},
    "DER": {
        "cls": Rainbow,
        "policy": "CnnPolicy",
        "space": PICTURE,
        "policy_kwargs": {"features_extractor_class": DataEfficientCNN},
    },
}


@pytest.mark.filterwarnings("ignore:The Q-values diverge")  # as they do with raw images
@pytest.mark.parametrize("name", MODELS)
def test_the_weights_are_those_of_the_usual_way(name, monkeypatch):
    assert_as_the_usual_way(monkeypatch, **MODELS[name])


def assert_same_to_rounding(first, second):
    assert_same(everything(first.replay_buffer).actions, everything(second.replay_buffer).actions)
    weights = [{k: v for k, v in one.policy.state_dict().items() if v.is_floating_point()} for one in (first, second)]
    th.testing.assert_close(*weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_with_every_shortcut_off_the_weights_differ_by_rounding(name, monkeypatch):
    # A larger epsilon keeps Adam from blowing the rounding of a tiny gradient up to a whole step.
    settings = MODELS[name] | {"learning_rate": 1e-3, "prepare": set_in_optimizer(eps=1e-4)}
    assert_same_to_rounding(trained(**settings), without_shortcuts(monkeypatch, **settings))


@pytest.mark.parametrize("switch", ["0", "1"])
@pytest.mark.parametrize(
    "name", ["defaults", "always clipped", "images", "dict", "regularised", "own policy", "accumulating optimiser"]
)
def test_a_whole_run_is_stock_dqns_to_rounding(name, switch, monkeypatch):
    monkeypatch.setenv("SB3_PER_SHORTCUTS", switch)
    settings = MODELS[name] | {"learning_rate": 1e-3, "prepare": set_in_optimizer(eps=1e-4)}
    settings |= {"replay_buffer_class": SumTreeReplayBuffer}
    assert_same_to_rounding(trained(double_q=False, **settings), trained(DQN, **settings))


def test_the_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv("SB3_PER_SHORTCUTS", "off")
    with pytest.raises(ValueError, match="SB3_PER_SHORTCUTS cannot be 'off'"):
        trained()


def halve(module, _, outputs):
    return outputs / 2


def halve_each(module, tensors, *_):
    return tuple(None if tensor is None else tensor / 2 for tensor in tensors)


def slow_down(optimizer, *_):
    optimizer.param_groups[0]["lr"] /= 2


def shrink(optimizer, *_):
    optimizer.param_groups[0]["params"][0].data.mul_(0.9)


def split_groups(model):
    (group,) = model.policy.optimizer.param_groups
    model.policy.optimizer.add_param_group({**group, "params": [group["params"].pop()], "eps": 1.0})


def step_twice(model):
    step = model.policy.optimizer.step
    model.policy.optimizer.step = lambda: (step(), step())


CHANGES = {
    "forward hook": lambda model: model.q_net.q_net[0].register_forward_hook(halve),
    "hook on the network": lambda model: model.q_net.register_forward_hook(halve),
    "forward pre-hook": lambda model: model.q_net.q_net[1].register_forward_pre_hook(halve_each),
    "backward hook": lambda model: model.q_net.q_net[2].register_full_backward_hook(halve_each),
    "backward pre-hook": lambda model: model.q_net.q_net[2].register_full_backward_pre_hook(halve_each),
    "hook on all modules": lambda _: nn.modules.module.register_module_forward_hook(halve),
    "hook on a weight": lambda model: model.q_net.q_net[0].weight.register_hook(th.neg),
    "own forward": lambda model: setattr(model.q_net.q_net[1], "forward", th.sin),
    "own features": lambda model: setattr(model.q_net, "extract_features", lambda obs, _: obs.float().sin()),
    "own conversion": lambda model: setattr(model.policy, "obs_to_tensor", lambda obs: (-th.tensor(obs), True)),
    "own choice": lambda model: setattr(model.q_net, "_predict", lambda obs, deterministic: (obs[:, 0] > 0).long()),
    "frozen layer": lambda model: model.q_net.q_net[0].requires_grad_(False),
    "optimiser pre-hook": lambda model: model.policy.optimizer.register_step_pre_hook(slow_down),
    "optimiser post-hook": lambda model: model.policy.optimizer.register_step_post_hook(shrink),
    "hook on all optimisers": lambda _: optimizers.register_optimizer_step_post_hook(shrink),
    "own step": step_twice,
    "own zero_grad": lambda model: setattr(model.policy.optimizer, "zero_grad", lambda: None),
    "two groups": split_groups,
    **{
        name: set_in_optimizer(**{name: value})
        for name, value in {"weight_decay": 0.1, "maximize": True, "amsgrad": True, "betas": (0.5, 0.6)}.items()
    },
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_would_notice_a_shortcut_has_its_usual_effect(name, monkeypatch):
    unchanged = trained().policy.parameters_to_vector()
    changed = assert_as_the_usual_way(monkeypatch, prepare=CHANGES[name])
    assert not np.array_equal(changed.policy.parameters_to_vector(), unchanged)


@pytest.mark.parametrize(("cls", "method"), [(th.optim.Adam, "step"), (nn.Linear, "forward"), (QNetwork, "_predict")])
def test_a_patched_class_is_called(cls, method, monkeypatch):
    model, original, calls = trained(), getattr(cls, method), []
    monkeypatch.setattr(cls, method, lambda *args, **kwargs: (calls.append(1), original(*args, **kwargs))[1])
    model.learn(100)
    assert len(calls) > 5


def test_a_layer_that_keeps_its_own_mode_is_asked(monkeypatch):
    def keep_in_evaluation_mode(model):
        dropout = model.q_net.features_extractor.layers[3]
        dropout.train = lambda mode: nn.Module.train(dropout, False)

    assert_as_the_usual_way(monkeypatch, prepare=keep_in_evaluation_mode, **MODELS["regularised"])


def test_without_torchs_private_things_the_weights_are_the_same(monkeypatch):
    for name in ("_FUSED_ADAM", "_ADD_TO_EACH", "_RUN_BACKWARD"):
        monkeypatch.setattr(shortcuts, name, None)
    monkeypatch.setattr(purity, "_GLOBAL_HOOKS", [{"unknown": None}])
    monkeypatch.setattr(recorder, "_MODES", [lambda: True])
    assert_as_the_usual_way(monkeypatch)


@fused_only
@pytest.mark.parametrize("switch", ["0", "1"])
def test_the_switch_decides_whether_a_loaded_model_takes_shortcuts(switch, monkeypatch, tmp_path):
    trained(**MODELS["images"]).save(tmp_path / "model")
    monkeypatch.setenv("SB3_PER_SHORTCUTS", switch)
    model, called, layouts = PrioritizedDQN.load(tmp_path / "model", Noise(PICTURE), "cpu"), set(), set()
    model._watch = lambda batch, *_: layouts.add(batch.observations.is_contiguous())
    model.learn(80)
    sys.setprofile(lambda frame, *_: called.add((Path(frame.f_code.co_filename).stem, frame.f_code.co_name)))
    try:
        model.learn(40)
    finally:
        sys.setprofile(None)
    plain_ways = {("module", "_call_impl"), ("_tensor", "backward"), ("adam", "_single_tensor_adam")}
    plain_ways |= {("policies", "predict"), ("buffers", "to_torch")}
    plain_ways |= {("off_policy_algorithm", "learn"), ("off_policy_algorithm", "collect_rollouts")}
    assert (called & plain_ways, layouts) == ((plain_ways, {True}) if switch == "0" else (set(), {False}))


@pytest.mark.parametrize("deterministic", [False, True])
def test_predict_draws_and_answers_as_stock_dqn(deterministic):
    ours, answers = trained(), []
    obs = np.random.default_rng(0).uniform(-1, 1, (40, 3, 3))[..., ::-1]
    for predict in (ours.predict, functools.partial(DQN.predict, ours)):
        ours.set_random_seed(1)
        answers.append(np.array([predict(batch, deterministic=deterministic)[0] for batch in obs]))
    np.testing.assert_array_equal(*answers)
    assert answers[0].dtype == answers[1].dtype


def prune(model):
    pruning.l1_unstructured(model.q_net.q_net[0], "weight", 0.5)
    model.q_net.q_net[0].weight_orig.data.neg_()


ACTING = {
    **{name: CHANGES[name] for name in ("forward hook", "hook on the network", "own forward", "own features")},
    "nothing": lambda model: None,
    "new weights": lambda model: setattr(model.q_net.q_net[2].weight, "data", th.randn(64, 64)),
    "a layer twice": lambda model: model.q_net.q_net.insert(2, model.q_net.q_net[2]),
    "no bias": lambda model: setattr(model.q_net.q_net[2], "bias", None),
    "another activation": lambda model: model.q_net.q_net.insert(1, nn.Tanh()),
    "hook on the extractor": lambda model: model.q_net.features_extractor.register_forward_hook(halve),
    "pruning": prune,
    "NaN": lambda model: model.q_net.q_net[0].weight.data.fill_(th.inf),
}


@pytest.mark.parametrize("name", ACTING)
def test_actions_are_the_networks_best_whatever_was_done_to_it(name):
    model, obs = build(Noise(VECTOR)), np.random.default_rng(0).normal(0, 3, (30, 3))
    for _ in range(4):
        model.predict(obs, deterministic=True)
    ACTING[name](model)
    assert_same(model.predict(obs, deterministic=True)[0], model.q_net(th.as_tensor(obs)).argmax(1))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:There is a performance drop")
@pytest.mark.filterwarnings("ignore:`torch.jit.trace.*` is deprecated")
@pytest.mark.parametrize("name", ["DER", "Rainbow, images", "images"])
def test_our_networks_are_plain_modules_to_torchs_transforms(name):
    network = trained(**{"policy_kwargs": {"dueling": True}} | MODELS[name]).q_net
    images = first, second = th.randint(256, (2, 1, 4, 36, 36), dtype=th.uint8)
    for transformed in (th.jit.trace(network, first), make_fx(network)(first)):
        th.testing.assert_close(transformed(second), network(second))
    th.testing.assert_close(th.vmap(network)(images)[1], network(second))


@pytest.mark.parametrize("then", ["goes on", "has a hook", "is loaded"])
def test_a_new_memory_layout_in_mid_run_gives_stock_adams_result(then, monkeypatch, tmp_path):
    def relaid(switch):
        monkeypatch.setenv("SB3_PER_SHORTCUTS", switch)
        model = trained(**MODELS["images"], learning_rate=1e-3, prepare=set_in_optimizer(eps=1e-4))
        model.policy.to(memory_format=th.channels_last)
        if then == "has a hook":
            model.policy.optimizer.register_step_pre_hook(lambda *_: None)
        model.train(2, 8)
        if then == "is loaded":  # into weights of the usual layout
            model.policy.to(memory_format=th.contiguous_format)
            model.save(tmp_path / "model")
            model.set_parameters(tmp_path / "model")
            model.train(2, 8)
        return model

    assert_same_to_rounding(relaid("1"), relaid("0"))


class Spectral(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 8))
        self.register_buffer("calls", th.zeros((), dtype=th.int64))
        self.register_buffer("floor", th.tensor(-th.inf))

    def forward(self, obs):
        self.calls = self.calls + self.training
        return self.layer(obs).clamp(min=self.floor)


@pytest.mark.parametrize("cls", [PrioritizedDQN, DQfD])
def test_the_target_network_follows_every_buffer(cls):
    model = trained(cls, policy_kwargs={"features_extractor_class": Spectral})
    model.gradient_steps = 0
    model = model.pretrain(3) if cls is DQfD else model.learn(20)
    assert model.q_net.features_extractor.calls > 0
    assert_same(dict(model.q_net_target.state_dict()), dict(model.q_net.state_dict()))


@pytest.mark.parametrize("shape", [(2, 4, 5, 7), (1, 4, 1, 3), (3, 3, 4, 4), (2, 9, 2, 2), (0, 4, 2, 2), (2, 0, 2, 2)])
def test_interleaving_is_a_transposition(shape):
    images = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    np.testing.assert_array_equal(interleaved(images), images.transpose(0, 2, 3, 1))


@pytest.mark.skipif(not products.ARE_QUICKER, reason="this shortcut is for AMD's processors")
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("width", [500, 512])
def test_a_large_product_and_its_gradients_are_torchs(transposed, width):
    weight = th.randn(width, 2048, requires_grad=True)
    bias = th.randn(width, requires_grad=True)
    inputs = (th.randn(2048, 5).T if transposed else th.randn(5, 2048)).requires_grad_()

    def results(linear):
        outputs = linear(inputs, weight, bias)
        first = th.autograd.grad(outputs.square().mean(), (inputs, weight, bias), retain_graph=True)
        (slope,) = th.autograd.grad(outputs.mean(), inputs, create_graph=True)
        return outputs, first, th.autograd.grad(slope.square().sum(), weight)

    quick = results(products.InOneDNN()._linear)
    usual = results(nn.functional.linear)
    assert type(quick[0].grad_fn) is not type(usual[0].grad_fn)
    th.testing.assert_close(quick, usual, rtol=1e-4, atol=1e-3)
