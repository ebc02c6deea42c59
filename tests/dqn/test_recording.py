"""A run with recordings has the bits of one without, whatever is changed in its course."""

import collections
import concurrent.futures
import copy
import functools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from helpers import Noise, assert_same
from models import PICTURE, all_bits, build, build_with_defaults
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from strict_env import strict
from torch import nn
from torch.nn.utils import prune

from sb3_per import DQfD, PrioritizedDQN, Rainbow, SumTreeReplayBuffer, learn_offline
from sb3_per._core import Watch, form_of
from sb3_per._dqn.stepper import recorder, recording
from sb3_per._networks.layers import NormedReLU

VECTOR = spaces.Box(-1, 1, (3,), np.float64)
SMALL = {"batch_size": 8, "learning_rate": 1e-2, "target_update_interval": 20, "exploration_final_eps": 0.3}
SMALL |= {"train_freq": 2, "gradient_steps": 1, "policy_kwargs": {"net_arch": [16, 16]}}
SOFT = {"munchausen_weight": 0.9, "conservative_weight": 1, "value_rescaling": True}

pytestmark = [
    pytest.mark.usefixtures("early_recordings"),
    pytest.mark.filterwarnings("ignore:.*targets lie outside"),
]


def noise(observations=VECTOR, actions=None):
    return functools.partial(Noise, observations, actions)


def dropping():
    return nn.Dropout(0.2)


MODELS = {
    "plain": {},
    "normed": {"policy_kwargs": {"net_arch": [16], "activation_fn": NormedReLU}},
    "the defaults": {"make": build_with_defaults, "policy_kwargs": None},
    "Rainbow's defaults": {"make": build_with_defaults, "policy_kwargs": None, "cls": Rainbow},
    "dropout": {"policy_kwargs": {"net_arch": [16], "activation_fn": dropping}},
    "dueling": {"policy_kwargs": {"dueling": True, "activation_fn": nn.Tanh}, "n_steps": 3, "max_grad_norm": 0.1},
    "wide": {"policy_kwargs": {"net_arch": [1024, 1024]}, "batch_size": 32, "train_freq": 3},
    "the Zoo's": {"policy_kwargs": {"net_arch": [256, 256]}, "batch_size": 64},
    "uniform": {"replay_buffer_class": SumTreeReplayBuffer, "double_q": False},
    "LAP": {"replay": {"prioritization": "lap"}, "priority_signal": "reducible"},
    "discrete": {"env": noise(spaces.Discrete(5))},
    "several discrete": {"env": noise(spaces.MultiDiscrete([2, 3]))},
    "images": {"env": noise(PICTURE), "augment_images": True},
    "mixed": {"env": noise(PICTURE), "mixed_precision": True, "batch_size": 64},
    "dict": {"env": noise(spaces.Dict(a=PICTURE, b=VECTOR, c=spaces.Discrete(3)))},
    "masks": {"env": functools.partial(strict, "info"), "action_masking": True, **SOFT},
    "branches": {"env": noise(actions=spaces.MultiDiscrete([2, 3, 2], start=[1, 1, 0])), **SOFT},
    "atoms": {"cls": Rainbow, "v_min": -4, "v_max": 4},
    "many rows of noise": {"cls": Rainbow, "batch_size": 64},
    "quantiles": {"cls": Rainbow, "distribution": "quantile", "n_atoms": 5},
    "implicit": {"cls": Rainbow, "distribution": "implicit", "n_atoms": 4},
    "DQfD": {"cls": DQfD},
}


@pytest.fixture
def replays(monkeypatch):
    """How often each kind of recording has been replayed."""
    counts = collections.Counter()
    run = recorder.Recorder.run

    def counted(self, method, *rest):
        before = self._n_replays
        result = run(self, method, *rest)
        counts[method.__name__.strip("_")] += self._n_replays > before
        return result

    monkeypatch.setattr(recorder.Recorder, "run", counted)
    return counts


def started(env=None, make=build, **settings):
    model = make(make_vec_env(env or noise(), 2), **SMALL | settings)
    if isinstance(model, DQfD):
        model.replay_buffer.add_from(started().replay_buffer, stream="demonstrations")
    return model.learn(60)


def go_on(model):
    return model.learn(60, reset_num_timesteps=False)


def assert_as_without_recordings(monkeypatch, run):
    def outcome():
        model = run()
        gradients = tuple(weight.grad for weight in model.q_net.parameters())
        return all_bits(model), gradients, th.rand(1, device=model.device)

    recorded = outcome()
    with monkeypatch.context() as patch:
        patch.setattr(recorder, "PATIENCE", 10**9)
        assert_same(recorded, outcome())


@pytest.mark.parametrize("name", MODELS)
def test_each_kind_of_model_is_recorded_and_keeps_its_bits(name, monkeypatch, replays):
    assert_as_without_recordings(monkeypatch, lambda: go_on(started(**MODELS[name])))
    assert min(replays["backward_pass"], replays["networks_choices"]) > 5


@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu_the_recordings_are_graphs_with_the_same_numbers(name, device, monkeypatch, replays):
    if device != "cuda":
        pytest.skip("only CUDA has graphs")
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    th.use_deterministic_algorithms(
        MODELS[name].get("cls") is Rainbow or name == "branches"
    )  # their additions have no fixed order
    try:
        assert_as_without_recordings(monkeypatch, lambda: go_on(started(**MODELS[name], device=device)))
    finally:
        th.use_deterministic_algorithms(False)
    assert min(replays["backward_pass"], replays["networks_choices"]) > 5


def test_offline_steps_are_recorded(monkeypatch, replays):
    def run():
        model = build(noise()(), **SMALL)
        model.replay_buffer.add_from(started(learning_starts=99).replay_buffer)
        return learn_offline(model, 20)

    assert_as_without_recordings(monkeypatch, run)
    assert replays["backward_pass"] > 10


def halve(module, inputs, outputs):
    return outputs / 2


def assigned(**settings):
    def change(model, _):
        for name, value in settings.items():
            setattr(model, name, value)

    return change


def narrowed(model, _):
    """The weights stay where they are in memory."""
    first, _, second = model.q_net_target.q_net[:3]
    first.weight.data = first.weight.data[:8]
    first.bias.data = first.bias.data[:8]
    second.weight.data = second.weight.data[:, :8]
    model.target_update_interval = 10**6


def with_a_new_layer(model, _):
    model.q_net.q_net[2] = nn.Linear(16, 16)
    model.policy.optimizer = th.optim.Adam(model.q_net.parameters())


def without_the_last_bias(model, _):
    optimizer = model.policy.optimizer
    del optimizer.state[optimizer.param_groups[0]["params"].pop()]


def pruned(model, _):
    prune.l1_unstructured(model.q_net_target.q_net[0], "weight", 0.5)
    model.target_update_interval = 10**6


def with_lap(model, _):
    model.replay_buffer = started(replay={"prioritization": "lap", "epsilon": 0.1}).replay_buffer


def with_scalar_weights(model, patch):
    sample = model.replay_buffer.sample
    patch.setattr("sb3_per._dqn.update.transitions.check_has_weights", lambda *_: None)
    model.replay_buffer.sample = lambda *args, **kwargs: sample(*args, **kwargs)._replace(weights=model._n_updates // 4)


def clamping_gradients(model, _):
    def clamp(*_):
        for weight in model.q_net.parameters():
            weight.grad.data = weight.grad.data.clamp(-0.01, 0.01)

    model.policy.optimizer.register_step_pre_hook(clamp)


def with_a_second_optimizer(model, _):
    without_the_last_bias(model, _)
    second = th.optim.SGD([layer(model, 4).bias], lr=0.1)
    model.policy.optimizer.register_step_post_hook(lambda *_: (second.step(), second.zero_grad()))


class GrowingLoss(nn.Module):
    n_calls = 0

    def forward(self, batch, q_values, targets):
        self.n_calls += 1
        return (q_values[:, :1] - targets).abs() ** (1 + self.n_calls / 100)


class Doubled(nn.ReLU):
    def forward(self, inputs):
        return 2 * inputs.relu()


def layer(model, place):
    return model.q_net.q_net[place]


CHANGES = {
    "a hook": lambda model, _: layer(model, 0).register_forward_hook(halve),
    "a hook on the target": lambda model, _: model.q_net_target.register_forward_hook(halve),
    "a hook on a weight": lambda model, _: layer(model, 0).weight.register_hook(th.neg),
    "a hook after a gradient": lambda model, _: layer(model, 0).bias.register_post_accumulate_grad_hook(
        lambda weight: setattr(weight, "grad", -weight.grad)
    ),
    "a hook on all modules": lambda _, patch: patch.setitem(nn.modules.module._global_forward_hooks, -1, halve),
    "gamma": lambda model, patch: patch.setitem(vars(model), "gamma", 0.5),
    "double_q": assigned(double_q=False),
    "a conservative term": assigned(conservative_weight=1.0),
    "Munchausen": assigned(munchausen_weight=0.9),
    "the priority signal": assigned(priority_signal="reducible"),
    "the gradients' length": assigned(max_grad_norm=1e-3),
    "the batch size": assigned(batch_size=5),
    "a loss of its own": assigned(compute_loss=lambda batch, q, targets: (q[:, :1] - targets).abs()),
    "a patched class": lambda _, patch: patch.setattr(PrioritizedDQN, "compute_target", lambda _, b: b.rewards),
    "a patched layer class": lambda _, patch: patch.setattr(nn.ReLU, "forward", lambda _, inputs: inputs.tanh()),
    "a patched layer": lambda model, _: setattr(layer(model, 1), "forward", th.sin),
    "a layer's class": lambda model, _: setattr(layer(model, 1), "__class__", Doubled),
    "set_parameters": lambda model, _: model.set_parameters(started(seed=1).get_parameters()),
    "policy.to": lambda model, _: model.policy.to(th.float16).to(th.float32),
    "new data": lambda model, _: setattr(layer(model, 2).weight, "data", th.randn(16, 16)),
    "narrower data": narrowed,
    "a new weight": lambda model, _: setattr(model.q_net_target.q_net[0], "bias", nn.Parameter(th.ones(16))),
    "another activation": lambda model, _: model.q_net.q_net.__setitem__(1, nn.Tanh()),
    "a new layer": with_a_new_layer,
    "a new target network": lambda model, _: setattr(model, "q_net_target", copy.deepcopy(model.q_net)),
    "a frozen weight": lambda model, _: layer(model, 0).weight.requires_grad_(False),
    "a weight left out": without_the_last_bias,
    "pruning": pruned,
    "LAP": with_lap,
    "transposed data": lambda model, _: setattr(
        model.q_net_target.q_net[2].weight, "data", model.q_net_target.q_net[2].weight.data.T
    ),
    "the model's class": lambda model, _: setattr(model, "__class__", Remembering),
    "a loss that is a module": lambda model, _: setattr(model, "compute_loss", GrowingLoss()),
    "another model's target": lambda model, _: setattr(model, "compute_target", started(seed=1).compute_target),
    "gamma as a property": lambda _, patch: patch.setattr(
        PrioritizedDQN, "gamma", property(lambda model: 1 / model._n_updates), raising=False
    ),
    "weights that are a number": with_scalar_weights,
    "a hook that replaces gradients": clamping_gradients,
    "a second optimiser": with_a_second_optimizer,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_in_mid_run_has_its_effect_at_once(name, monkeypatch, replays):
    def run():
        model = started()
        with monkeypatch.context() as patch:
            CHANGES[name](model, patch)
            model.train(8, model.batch_size)
            return model if name == "gamma" else go_on(model)

    assert_as_without_recordings(monkeypatch, run)
    assert replays["backward_pass"] > 0


@pytest.mark.parametrize("name", ["plain", "the Zoo's", "wide"])
def test_a_hook_that_only_looks_ends_the_recordings_and_changes_no_bit(name):
    recorded = go_on(started(**MODELS[name]))
    observed = started(**MODELS[name])
    layer(observed, 2).register_forward_hook(lambda *_: None)
    assert_same(all_bits(go_on(observed)), all_bits(recorded))


@pytest.mark.parametrize("name", ["plain", "wide"])
def test_a_gradient_that_is_kept_stays_as_it_is(name):
    model = started(**MODELS[name])
    kept = layer(model, 2).weight.grad.numpy()
    copied = kept.copy()
    model.train(2, model.batch_size)
    assert_same(kept, copied)


def test_shapes_that_take_turns_are_each_recorded(replays):
    model = build(noise()(), **SMALL)
    for _ in range(10):
        for count in (3, 4):
            model.predict(np.zeros((count, 3)), deterministic=True)
    assert replays["networks_choices"] == 14


def test_no_observations_give_no_actions():
    model = build(noise(spaces.Discrete(3))())
    model.exploration_rate = 1
    assert model.predict(np.zeros(0, int))[0].shape == (0,)


def test_a_setting_that_keeps_changing_is_seldom_recorded(monkeypatch):
    model = started()
    made = []
    monkeypatch.setattr(recorder, "Recording", lambda *given: made.append(given) or recording.Recording(*given))
    for step in range(200):
        model.conservative_weight = step + 1
        model.train(1, 8)
    assert 0 < len(made) < 20


class Counting(BaseFeaturesExtractor):
    """It counts and branches in Python."""

    def __init__(self, space):
        super().__init__(space, 3)
        self.n_calls = 0
        self.parts = [1, 2]  # our own networks have a dict of this name
        self.register_buffer("sparse", th.eye(2).to_sparse(), persistent=False)

    def forward(self, obs):
        self.n_calls += 1
        return obs if self.n_calls % 3 else -obs


def normalised_batches():
    return nn.BatchNorm1d(16)


@pytest.mark.parametrize("keywords", [{"features_extractor_class": Counting}, {"activation_fn": normalised_batches}])
def test_a_network_with_a_state_is_never_recorded(keywords, monkeypatch, replays):
    assert_as_without_recordings(monkeypatch, lambda: started(policy_kwargs={"net_arch": [16], **keywords}))
    assert replays.total() == 0


class Remembering(PrioritizedDQN):
    def compute_loss(self, batch, q_values, targets):
        vars(self).setdefault("seen", []).append((targets, targets.clone()))
        return super().compute_loss(batch, q_values, targets) * len(self.seen)


def test_under_an_override_the_rest_is_recorded_and_its_tensors_are_its_own(monkeypatch, replays):
    assert_as_without_recordings(monkeypatch, lambda: started(cls=Remembering))
    assert replays["backward_pass"] == 0
    assert min(replays["target_by_rule"], replays["networks_choices"]) > 2
    model = started(cls=Remembering)
    assert len(model.seen) == model._n_updates
    for kept, copied in model.seen:
        assert_same(kept, copied)


def test_a_recording_that_gives_other_numbers_is_not_used(monkeypatch, replays):
    quickest = recording._quickest_call

    def without_relu(operator, *rest):
        return (lambda: None) if "relu" in str(operator) else quickest(operator, *rest)

    monkeypatch.setattr(recording, "_quickest_call", without_relu)
    started()
    assert replays["backward_pass"] == 0


def test_threads_that_predict_at_once_get_their_own_actions(replays):
    model = started()
    batches = np.random.default_rng(0).normal(0, 3, (400, 500, 3))
    expected = model.q_net(th.as_tensor(batches).flatten(0, 1)).argmax(1).reshape(400, 500)
    replays.clear()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        actions = list(pool.map(lambda obs: model.predict(obs, deterministic=True)[0], batches))
    assert (np.array(actions) != expected.numpy()).mean() < 1e-4  # but for near ties
    assert replays["networks_choices"] > 0


@pytest.mark.parametrize("mode", [th.inference_mode, functools.partial(th.autocast, "cpu")])
def test_torchs_modes_have_their_effect_and_leave_nothing_behind(mode):
    model = started()
    obs = np.random.default_rng(0).normal(0, 3, (3_000, 3))
    for context in [th.no_grad, mode, th.no_grad]:
        with context():
            for _ in range(5):
                assert_same(model.predict(obs, deterministic=True)[0], model.q_net(th.as_tensor(obs)).argmax(1))


def test_the_compiled_checks_refuse_what_they_cannot_read():
    circle = {}
    circle["self"] = circle
    with pytest.raises(RecursionError):
        form_of(circle, th.Tensor, [])
    for call in (lambda: form_of((), 1, []), lambda: Watch([[]], [], [], []), lambda: Watch([], [], [1], [])):
        with pytest.raises(TypeError):
            call()
